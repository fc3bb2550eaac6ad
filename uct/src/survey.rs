//! Which transports and devices `UCX_TLS`, `UCX_NET_DEVICES` and `UCX_SHM_DEVICES` allow.

use std::sync::Arc;

use ucs::{
    Error, Result, Settings, Status,
    log::{self, Level},
    settings::{NameList, nearest},
};

use crate::{Component, Device, Md, Medium, Network, Place};

bitflags::bitflags! {
    /// What a transport may be used for.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Usage: u8 {
        /// Carrying data.
        const DATA = 1 << 0;
        /// Setting up a transport that cannot connect by itself.
        const AUX = 1 << 1;
    }
}

/// The [ways to move GPU memory](crate::gpu::Allowed). They serve other transports' lanes.
const GPU: [&str; 2] = ["cuda_copy", "cuda_ipc"];

/// Names that stand for other transports. UCX's accelerated ones map to our nearest.
const ALIASES: &[(&[&str], &[&str])] = &[
    (&["sm", "shm"], &["posix", "cma"]),
    (&["mm", "sysv", "xpmem"], &["posix"]),
    (&["ib"], &["rc_verbs", "ud_verbs", "srd"]),
    (&["rc", "rc_v", "rc_x", "rc_mlx5", "dc", "dc_x", "dc_mlx5"], &["rc_verbs", "ud_verbs:aux"]),
    (&["ud", "ud_v", "ud_x", "ud_mlx5"], &["ud_verbs"]),
    (&["efa"], &["srd"]),
    (&["cuda"], &GPU),
];

/// The aliases above that in UCX name only transports that we lack.
const STOOD_IN_FOR: &[&str] =
    &["sysv", "xpmem", "rc_x", "rc_mlx5", "dc", "dc_x", "dc_mlx5", "ud_x", "ud_mlx5"];

/// UCX's transports and aliases that have no counterpart here, and are passed over in silence.
const FOREIGN: &str = "gdr_copy rocm rocm_copy rocm_ipc rocm_gdr ze ze_copy \
    ze_ipc ze_gdr gaudi gaudi_gdr knem ugni ugni_smsg ugni_udt ugni_rdma gga gga_mlx5 rc_gda \
    rdmacm sockcm cm";

/// A device of a transport, or a transport without one.
#[non_exhaustive]
pub struct Found {
    /// The transport.
    pub component: Arc<dyn Component>,
    /// The device. Empty if the transport is ruled out as a whole.
    pub device: String,
    /// What the settings allow it for, or why it cannot be used.
    pub usage: Result<Usage>,
    /// Where it lies in the host, if that matters.
    pub place: Option<Place>,
    /// Of one transport's devices, those with a lower rank are wanted more.
    pub(crate) rank: usize,
    /// The devices that it stands for, if [`fit`](crate::fit) has made one of many.
    pub(crate) members: Vec<String>,
}

impl Found {
    /// Its network, if that has more devices than a worker takes.
    pub fn network(&self) -> Option<&Network> {
        self.place.as_ref()?.network.as_ref()
    }

    /// Opens the device.
    pub fn open(&self, settings: &Settings) -> Result<Arc<dyn Md>> {
        match &self.members[..] {
            [] => self.component.open(&self.device, settings),
            members => crate::tcp::open_together(members, settings),
        }
    }
}

/// Lists every device of `transports` with its verdict. A transport that `UCX_TLS` leaves out is
/// listed without its devices.
///
/// Each of the [`misgivings`] is a warning. Where a misspelt name leaves nothing to use, it is the
/// error. So is a bad setting of a transport that would be used.
pub fn survey(transports: &[Arc<dyn Component>], settings: &Settings) -> Result<Vec<Found>> {
    let mut all = Vec::new();
    for component in transports {
        let mut add = |device: &str, usage, place| {
            let (component, device) = (Arc::clone(component), device.into());
            all.push(Found { component, device, usage, place, rank: 0, members: Vec::new() });
        };
        let usage = usage(&settings.tls, component.name());
        if usage.is_empty() {
            let remedy = format!("use UCX_TLS={}", with(&settings.tls, component.name()));
            add(
                "",
                Err(Error::new(Status::Unsupported, "not in UCX_TLS").with_remedy(remedy)),
                None,
            );
            continue;
        }
        match component.devices(settings) {
            Err(error) => add("", Err(error), None),
            Ok(devices) if devices.is_empty() => {
                add("", Err(Error::new(Status::NoDevice, "no device")), None)
            }
            Ok(devices) => {
                for device in devices {
                    let fault =
                        excluded(settings, component.medium(), &device.name).or(device.fault);
                    add(&device.name, fault.map_or(Ok(usage), Err), device.place);
                }
            }
        }
    }
    let mut usable = all.iter().filter(|found| found.usage.is_ok());
    if let Some(refusal) = usable.find_map(|found| settings.refusal(found.component.name())) {
        return Err(refusal.clone());
    }
    let mut misgivings = misgivings(&all, settings).into_iter();
    if all.iter().any(|found| found.usage.as_ref().is_ok_and(|it| it.contains(Usage::DATA))) {
        let level = if settings.warn_invalid_config { Level::Warn } else { Level::Info };
        let first = misgivings.next().or_else(|| of_path(&all));
        first.into_iter().chain(misgivings).for_each(|misgiving| log::once(level, misgiving));
    } else if let Some(slip) = misgivings.find(|it| it.status() == Status::InvalidSetting) {
        return Err(slip);
    } else if let Some(lack) = only_gpus(&settings.tls) {
        return Err(lack);
    }
    Ok(all)
}

/// A list with nothing but the ways to move GPU memory, which carry no message by themselves.
fn only_gpus(tls: &NameList) -> Option<Error> {
    let is_gpu = |entry: &String| {
        expand(entry).iter().all(|(name, _)| GPU.contains(name) || *name == "gdr_copy")
    };
    (!tls.negated && !tls.names.is_empty() && tls.names.iter().all(is_gpu)).then(|| {
        let cause = format!("UCX_TLS={tls} moves GPU memory, but has no transport for messages");
        Error::new(Status::NoDevice, cause).with_remedy(format!("use UCX_TLS={tls},sm,tcp"))
    })
}

/// What the lists name and the [`survey`] does not give: misspelt names, as
/// [`Status::InvalidSetting`], and transports and devices that cannot be used.
pub fn misgivings(all: &[Found], settings: &Settings) -> Vec<Error> {
    let mut misgivings: Vec<_> =
        settings.tls.names.iter().filter_map(|entry| of_transport(all, settings, entry)).collect();
    misgivings.extend(
        [Medium::Memory, Medium::Rdma].map(|it| of_loss(all, settings, it)).into_iter().flatten(),
    );
    misgivings
        .extend([Medium::Socket, Medium::Memory].map(|it| of_devices(all, settings, it)).concat());
    misgivings
}

/// A partition or a GID that no device has would move a job to TCP in silence.
fn of_path(all: &[Found]) -> Option<Error> {
    let rdma = all.iter().filter(|found| found.component.medium() == Medium::Rdma);
    let faults: Option<Vec<_>> = rdma.map(|found| found.usage.as_ref().err()).collect();
    let fault = faults?.into_iter().find(|fault| fault.status() == Status::InvalidSetting)?;
    Some(fault.clone().context("no RDMA device is used"))
}

/// The devices of a transport that the survey lists without any, as it does one that is left out.
fn unlisted_devices(found: &Found, settings: &Settings) -> Vec<Device> {
    if found.device.is_empty() {
        found.component.devices(settings).unwrap_or_default()
    } else {
        vec![]
    }
}

/// UCX has several transports on a medium where we have one. So a list of those to avoid may leave
/// us none, and traffic on sockets, where UCX would take another.
fn of_loss(all: &[Found], settings: &Settings, medium: Medium) -> Option<Error> {
    // Each of UCX's others, with the names that avoid it.
    let (ours, what, alias, others): (_, _, _, &[_]) = match medium {
        Medium::Memory => ("posix", "shared memory", "sm", &[("sysv", "mm sm shm")]),
        _ => (
            "rc_verbs",
            "RDMA",
            "ib",
            &[("dc_mlx5", "dc dc_x ib"), ("rc_mlx5", "rc rc_x ib"), ("ud_mlx5", "ud ud_x ib")],
        ),
    };
    let tls = &settings.tls;
    let is_avoided =
        |name: &str| tls.names.iter().any(|it| it.trim_start_matches('\\') == name || it == "all");
    let (other, _) = others
        .iter()
        .find(|(name, aliases)| !is_avoided(name) && !aliases.split(' ').any(is_avoided))?;
    let serves = |it: &Found| {
        it.component.medium() == medium
            && it.usage.as_ref().is_ok_and(|it| it.contains(Usage::DATA))
    };
    if !tls.negated
        || !usage(tls, ours).is_empty()
        || medium == Medium::Rdma && all.iter().any(serves)
    {
        return None;
    }
    let fits = |device: &Device| {
        device.fault.is_none()
            && excluded(settings, medium, &device.name).is_none()
            && (medium == Medium::Memory || device.name.starts_with("mlx5"))
    };
    let found = all.iter().find(|found| found.component.name() == ours)?;
    unlisted_devices(found, settings).iter().any(fits).then(|| {
        let cause = format!("UCX_TLS={tls} leaves rucx no {what}, so that traffic takes a slower transport, such as TCP; UCX would still have {other}");
        let remedy = format!("use UCX_TLS={}, or {tls},{alias} to do without", with(tls, ours));
        Error::new(Status::InvalidSetting, cause).with_remedy(remedy)
    })
}

fn of_transport(all: &[Found], settings: &Settings, entry: &str) -> Option<Error> {
    let name = entry.trim_start_matches('\\').trim_end_matches(":aux");
    let ours = || all.iter().map(|found| found.component.name()).chain(["all"]);
    let aliases = ALIASES.iter().flat_map(|(aliases, _)| aliases.iter().copied());
    let known = || ours().chain(aliases.clone()).chain(GPU).chain(FOREIGN.split(' '));
    if !known().any(|it| it == name) {
        let mut transports: Vec<_> = ours().collect();
        transports.dedup();
        let remedy = match nearest(name.split(':').next().unwrap_or(name), known()) {
            Some(near) if name.contains(':') => format!("did you mean {near}:aux?"),
            Some(near) => format!("did you mean {near}?"),
            None => format!("use {}", transports.join(", ")),
        };
        let cause = format!("UCX_TLS={}: {name} is not a transport", settings.tls);
        return Some(Error::new(Status::InvalidSetting, cause).with_remedy(remedy));
    }
    let wanted = expand(entry);
    let asked_for = |found: &&Found| {
        wanted.contains(&(found.component.name(), entry.ends_with(":aux")))
            && excluded(settings, found.component.medium(), &found.device)
                .is_none_or(|_| found.device.is_empty())
    };
    let fault = common_fault(all.iter().filter(asked_for)).filter(|_| !settings.tls.negated)?;
    Some(fault.context(format_args!("UCX_TLS asks for {name}, which cannot be used")))
}

/// The misgivings about the list of devices that governs `medium`.
fn of_devices(all: &[Found], settings: &Settings, medium: Medium) -> Vec<Error> {
    const SHOWN: usize = 4;
    let Some((variable, list)) = device_list(settings, medium) else { return vec![] };
    let governed = all.iter().filter(|found| {
        device_list(settings, found.component.medium()).is_some_and(|it| it.0 == variable)
    });
    let devices: Vec<_> = governed.clone().filter(|it| !it.device.is_empty()).collect();
    let (mut misgivings, mut missing) = (Vec::new(), Vec::new());
    for name in &list.names {
        let mut asked_for = devices.iter().copied().filter(|it| names(name, &it.device)).peekable();
        if devices.iter().flat_map(|it| &it.members).any(|member| names(name, member)) {
            continue;
        } else if asked_for.peek().is_none() {
            missing.push(name.as_str());
        } else if let Some(fault) = common_fault(asked_for).filter(|_| !list.negated) {
            let context = format_args!("{variable} asks for {name}, which cannot be used");
            misgivings.push(fault.context(context));
        }
    }
    if !missing.is_empty() && !devices.is_empty() && !list.negated {
        // One list serves jobs on all transports.
        let others: Vec<_> = governed.flat_map(|it| unlisted_devices(it, settings)).collect();
        let is_in_use = devices.iter().any(|found| found.usage.is_ok());
        missing.retain(|name| !is_in_use || !others.iter().any(|it| names(name, &it.name)));
    }
    let mut here: Vec<_> = devices.iter().map(|found| found.device.as_str()).collect();
    here.sort_unstable();
    here.dedup();
    let unlisted = here.iter().filter(|device| !list.names.iter().any(|name| names(name, device)));
    let unlisted: Vec<_> = unlisted.flat_map(|&device| [device, portless(device)]).collect();
    let near = missing.iter().take(SHOWN).find_map(|name| nearest(name, unlisted.iter().copied()));
    let remedy = match near {
        Some(near) => format!("did you mean {near}?"),
        // What is to be avoided need not exist.
        None if list.negated || missing.is_empty() || here.is_empty() => return misgivings,
        None => format!("the transports in UCX_TLS have {}", some(&here, 4 * SHOWN, "and")),
    };
    let cause = format!("{variable}: there is no device {}", some(&missing, SHOWN, "nor"));
    misgivings.push(Error::new(Status::InvalidSetting, cause).with_remedy(remedy));
    misgivings
}

/// The first few names, and after the word `joint` how many more there are.
fn some(names: &[&str], most: usize, joint: &str) -> String {
    match names.split_at_checked(most) {
        Some((first, rest @ [_, _, ..])) => {
            format!("{} {joint} {} others", first.join(", "), rest.len())
        }
        _ => names.join(", "),
    }
}

/// If none of `found` can be used, the most telling reason: not that it is the wrong kind of device.
fn common_fault<'a>(found: impl Iterator<Item = &'a Found>) -> Option<Error> {
    let faults: Option<Vec<_>> = found.map(|found| found.usage.as_ref().err()).collect();
    faults?.into_iter().min_by_key(|fault| fault.status() == Status::Unsupported).cloned()
}

/// What to do when a transport needs an auxiliary one and has none.
pub fn auxiliary_advice(settings: &Settings) -> String {
    if usage(&settings.tls, "tcp").contains(Usage::AUX) {
        "name a network interface that reaches the peer in UCX_NET_DEVICES, on both sides".into()
    } else if settings.tls.negated {
        format!("use UCX_TLS={} on both sides", with(&settings.tls, "tcp"))
    } else {
        format!("add tcp on both sides: UCX_TLS={}", with(&settings.tls, "tcp:aux"))
    }
}

/// The text of `list`, changed to allow `name`.
fn with(list: &NameList, name: &str) -> String {
    if !list.negated {
        return [&list.names[..], &[name.into()]].concat().join(",");
    }
    let avoids = |entry: &&str| expand(entry).iter().any(|(avoided, _)| *avoided == name);
    let rest: Vec<_> =
        list.names.iter().map(String::as_str).filter(|entry| !avoids(entry)).collect();
    if rest.is_empty() { "all".into() } else { format!("^{}", rest.join(",")) }
}

/// The transports that one entry of `UCX_TLS` names, each with whether only for wireup.
fn expand(entry: &str) -> Vec<(&str, bool)> {
    fn split(entry: &str) -> (&str, bool) {
        entry.strip_suffix(":aux").map_or((entry, false), |name| (name, true))
    }
    let (name, aux) = split(entry);
    let members = |name| ALIASES.iter().find(|(aliases, _)| aliases.contains(&name));
    match (name.strip_prefix('\\'), members(name)) {
        (Some(exact), _) if STOOD_IN_FOR.contains(&exact) => {
            vec![(members(exact).map_or(exact, |(_, members)| members[0]), aux)]
        }
        (Some(exact), _) => vec![(exact, aux)],
        (None, None) => vec![(name, aux)],
        (None, Some((_, members))) => members
            .iter()
            .map(|member| split(member))
            .map(|(name, only)| (name, only || aux))
            .collect(),
    }
}

/// What a list of transports, such as `UCX_TLS`, allows `transport` for.
pub fn usage(list: &NameList, transport: &str) -> Usage {
    let (mut named, has_rc) = (Usage::empty(), || !usage(list, "rc_verbs").is_empty());
    for entry in list.names.iter().map(|entry| entry.to_lowercase()) {
        for (name, aux) in expand(&entry) {
            // Avoiding `rc` must not take away the `ud_verbs` that it would only have borrowed.
            let borrowed = list.negated && aux && !entry.ends_with(":aux");
            // Nor must avoiding a transport that only UCX has take away the one that stands in.
            let absent = list.negated && STOOD_IN_FOR.contains(&entry.trim_start_matches('\\'));
            if (name == transport || name == "all") && !borrowed && !absent {
                named |= match aux {
                    true => Usage::AUX,
                    // Avoiding `ud` leaves RC its way to connect, unless RC is avoided with it.
                    false if list.negated && name == "ud_verbs" && has_rc() => Usage::DATA,
                    false => Usage::all(),
                };
            }
        }
    }
    if list.negated { named.complement() } else { named }
}

fn device_list(settings: &Settings, medium: Medium) -> Option<(&'static str, &NameList)> {
    match medium {
        Medium::Loopback => None,
        Medium::Memory => Some(("UCX_SHM_DEVICES", &settings.shm_devices)),
        Medium::Rdma | Medium::Socket => Some(("UCX_NET_DEVICES", &settings.net_devices)),
    }
}

fn portless(device: &str) -> &str {
    device.rsplit_once(':').map_or(device, |(name, _)| name)
}

/// Whether an entry of a device list stands for `device`.
fn names(entry: &str, device: &str) -> bool {
    [device, portless(device), "all"].iter().any(|it| it.eq_ignore_ascii_case(entry))
}

pub(crate) fn excluded(settings: &Settings, medium: Medium, device: &str) -> Option<Error> {
    let (variable, list) = device_list(settings, medium)?;
    (list.names.iter().any(|entry| names(entry, device)) == list.negated).then(|| {
        let mut allowing = list.clone();
        allowing.names.retain(|entry| !names(entry, device));
        allowing.names.extend((!list.negated).then(|| device.into()));
        Error::new(Status::Unsupported, format!("not in {variable}"))
            .with_remedy(format!("use {variable}={allowing}"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(name: &str, value: &str) -> Settings {
        let mut settings = Settings::default();
        settings.set(name, value).unwrap();
        settings
    }

    #[test]
    fn the_grammar_of_ucx_tls() {
        for (tls, expected) in [
            ("all", "self posix cma tcp rc_verbs ud_verbs srd"),
            ("sm,self", "self posix cma"),
            ("mm", "posix"),
            ("rc", "rc_verbs ud_verbs:aux"),
            ("rc,ud_v", "rc_verbs ud_verbs"),
            ("rc_verbs,tcp:aux", "tcp:aux rc_verbs"),
            ("\\rc_verbs,\\sm", "rc_verbs"),
            ("ib:aux,TCP", "tcp rc_verbs:aux ud_verbs:aux srd:aux"),
            ("^rc,shm", "self tcp ud_verbs srd"),
            ("^ud", "self posix cma tcp rc_verbs ud_verbs:aux srd"),
            ("^ud,ud:aux", "self posix cma tcp rc_verbs srd"),
            ("^ud,rc", "self posix cma tcp srd"),
            ("rc,ud,sm,^cuda_ipc", "posix cma rc_verbs ud_verbs"),
            ("xpmem,self", "self posix"),
            ("^ib,tcp:aux", "self posix cma tcp:data"),
            ("efa,cuda_copy", "srd"),
            ("rc_x,sysv,knem", "posix rc_verbs ud_verbs:aux"),
            ("\\rc_mlx5,\\sysv", "posix rc_verbs"),
            ("^dc,rc_mlx5,sysv,cma", "self posix tcp rc_verbs ud_verbs srd"),
        ] {
            let list = settings("TLS", tls).tls;
            let allowed =
                ["self", "posix", "cma", "tcp", "rc_verbs", "ud_verbs", "srd"].map(|name| {
                    [None, Some(":data"), Some(":aux"), Some("")]
                        [usize::from(usage(&list, name).bits())]
                    .map(|suffix| format!("{name}{suffix}"))
                });
            assert_eq!(
                allowed.into_iter().flatten().collect::<Vec<_>>().join(" "),
                expected,
                "{tls}"
            );
        }
    }

    #[test]
    fn advice_is_a_setting_that_would_work() {
        assert!(
            auxiliary_advice(&settings("TLS", "rc_verbs")).ends_with("UCX_TLS=rc_verbs,tcp:aux")
        );
        assert!(auxiliary_advice(&settings("TLS", "^tcp,sm")).contains("UCX_TLS=^sm "));
        let only = settings("NET_DEVICES", "mlx5_0");
        assert!(excluded(&only, Medium::Rdma, "mlx5_0:1").is_none());
        let error = excluded(&only, Medium::Socket, "eth0").unwrap();
        assert_eq!(error.remedy(), Some("use UCX_NET_DEVICES=mlx5_0,eth0"));
    }

    struct Invented(&'static str, Medium, &'static [&'static str]);

    #[allow(unsafe_code)]
    // SAFETY: it opens nothing.
    unsafe impl Component for Invented {
        fn name(&self) -> &'static str {
            self.0
        }

        fn medium(&self) -> Medium {
            self.1
        }

        fn devices(&self, _: &Settings) -> Result<Vec<crate::Device>> {
            let down = || Error::new(Status::NoDevice, "it is down");
            Ok(self
                .2
                .iter()
                .map(|&it| crate::Device::new(it, it.ends_with('1').then(down)))
                .collect())
        }

        fn open(&self, _: &str, _: &Settings) -> Result<Arc<dyn crate::Md>> {
            unreachable!("a survey opens nothing")
        }
    }

    #[test]
    fn losing_rdma_where_ucx_would_keep_it_is_said() {
        let transports: [Arc<dyn Component>; _] = [
            Arc::new(Invented("tcp", Medium::Socket, &["lo"])),
            Arc::new(Invented("rc_verbs", Medium::Rdma, &["mlx5_0:2"])),
        ];
        for (tls, is_said) in
            [("^rc,ud", true), ("^rc,ud,dc", false), ("^ib", false), ("^ud", false)]
        {
            let settings = settings("TLS", tls);
            let said = misgivings(&survey(&transports, &settings).unwrap(), &settings);
            assert_eq!(
                said.iter().any(|it| it.cause().ends_with("have dc_mlx5")),
                is_said,
                "{tls}"
            );
        }
    }

    #[test]
    fn slips_get_their_nearest_match_and_foreign_names_pass() {
        let transports: [Arc<dyn Component>; _] = [
            Arc::new(Invented("posix", Medium::Memory, &["memory"])),
            Arc::new(Invented("tcp", Medium::Socket, &["eth0", "lo"])),
            Arc::new(Invented("rc_verbs", Medium::Rdma, &["mlx5_0:1"])),
        ];
        for (tls, devices, expected) in [
            ("all", "all", ""),
            ("tcp,cuda_copy,knem,xpmem,sysv", "all", ""),
            ("^cuda,rc", "^docker0", ""),
            ("sm,cuda,cuda_ipc,gdr_copy", "all", ""),
            ("cuda_copy,cuda_ipc", "all", "for messages; use UCX_TLS=cuda_copy,cuda_ipc,sm,tcp"),
            ("sm,cuda_icp", "all", "did you mean cuda_ipc?"),
            ("tcp", "eth0,mlx5_0:1", ""),
            ("tcp", "eth0,ib0", "there is no device ib0; the transports in UCX_TLS have eth0, lo"),
            (
                "all",
                "lo,eth[0-9]",
                "there is no device eth1, eth2, eth3, eth4 nor 5 others; the transports in UCX_TLS have eth0, lo, mlx5_0:1",
            ),
            ("^posix", "all", "have sysv; use UCX_TLS=all, or ^posix,sm to do without"),
            ("^posix,sysv", "all", ""),
            ("^sm", "all", ""),
            ("^rc_verbs", "all", ""),
            ("tpc,sm", "all", "UCX_TLS=tpc,sm: tpc is not a transport; did you mean tcp?"),
            ("^rc_verb", "all", "did you mean rc_verbs?"),
            ("sm,tcp:axu", "all", "did you mean tcp:aux?"),
            ("sm,pigeon", "all", "use posix, tcp, rc_verbs, all"),
            ("tpc", "all", "refused: UCX_TLS=tpc: tpc is not a transport; did you mean tcp?"),
            ("rc,tcp", "all", "UCX_TLS asks for rc, which cannot be used: it is down"),
            (
                "all",
                "lo,mlx5_0",
                "UCX_NET_DEVICES asks for mlx5_0, which cannot be used: it is down",
            ),
            ("all", "eht0", "there is no device eht0; did you mean eth0?"),
            (
                "tcp",
                "ib0",
                "refused: UCX_NET_DEVICES: there is no device ib0; the transports in UCX_TLS have eth0, lo",
            ),
        ] {
            let mut settings = settings("TLS", tls);
            settings.set("NET_DEVICES", devices).unwrap();
            let said = match survey(&transports, &settings) {
                Ok(all) => misgivings(&all, &settings).iter().map(Error::to_string).collect(),
                Err(error) => format!("refused: {error}"),
            };
            assert!(
                said.ends_with(expected) && said.is_empty() == expected.is_empty(),
                "{tls}: {said}"
            );
        }
    }
}
