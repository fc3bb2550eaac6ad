//! Which transports and devices `UCX_TLS`, `UCX_NET_DEVICES` and `UCX_SHM_DEVICES` allow.

use std::sync::Arc;

use ucs::{Error, Result, Settings, Status, settings::NameList};

use crate::{Component, Medium};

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

/// Names that stand for other transports. UCX's accelerated ones map to our nearest.
const ALIASES: &[(&[&str], &[&str])] = &[
    (&["sm", "shm"], &["posix", "cma"]),
    (&["mm", "sysv"], &["posix"]),
    (&["ib"], &["rc_verbs", "ud_verbs", "srd"]),
    (&["rc", "rc_v", "rc_x", "rc_mlx5", "dc", "dc_x", "dc_mlx5"], &["rc_verbs", "ud_verbs:aux"]),
    (&["ud", "ud_v", "ud_x", "ud_mlx5"], &["ud_verbs"]),
    (&["efa"], &["srd"]),
];

/// A device of a transport, or a transport without one.
#[non_exhaustive]
pub struct Found {
    /// The transport.
    pub component: Arc<dyn Component>,
    /// The device. Empty if the transport is ruled out as a whole.
    pub device: String,
    /// What the settings allow it for, or why it cannot be used.
    pub usage: Result<Usage>,
}

/// Lists every device of `transports` with its verdict. A transport that `UCX_TLS` leaves out is
/// not asked for its devices.
pub fn survey(transports: &[Arc<dyn Component>], settings: &Settings) -> Result<Vec<Found>> {
    let mut all = Vec::new();
    for component in transports {
        let mut add = |device: &str, usage| {
            all.push(Found { component: Arc::clone(component), device: device.into(), usage });
        };
        let usage = usage(&settings.tls, component.name());
        if usage.is_empty() {
            let remedy = format!("use UCX_TLS={}", with(&settings.tls, component.name()));
            add("", Err(Error::new(Status::Unsupported, "not in UCX_TLS").with_remedy(remedy)));
            continue;
        }
        match component.devices(settings) {
            Err(error) => add("", Err(error)),
            Ok(devices) if devices.is_empty() => {
                add("", Err(Error::new(Status::NoDevice, "no device")))
            }
            Ok(devices) => {
                for device in devices {
                    let fault =
                        excluded(settings, component.medium(), &device.name).or(device.fault);
                    add(&device.name, fault.map_or(Ok(usage), Err));
                }
            }
        }
    }
    Ok(all)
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
    match (name.strip_prefix('\\'), ALIASES.iter().find(|(aliases, _)| aliases.contains(&name))) {
        (Some(exact), _) => vec![(exact, aux)],
        (None, None) => vec![(name, aux)],
        (None, Some((_, members))) => members
            .iter()
            .map(|member| split(member))
            .map(|(name, only)| (name, only || aux))
            .collect(),
    }
}

fn usage(list: &NameList, transport: &str) -> Usage {
    let mut named = Usage::empty();
    for entry in list.names.iter().map(|entry| entry.to_lowercase()) {
        for (name, aux) in expand(&entry) {
            // Avoiding `rc` must not take away the `ud_verbs` that it would only have borrowed.
            let borrowed = list.negated && aux && !entry.ends_with(":aux");
            if (name == transport || name == "all") && !borrowed {
                named |= if aux { Usage::AUX } else { Usage::all() };
            }
        }
    }
    if list.negated { named.complement() } else { named }
}

fn excluded(settings: &Settings, medium: Medium, device: &str) -> Option<Error> {
    let (variable, list) = match medium {
        Medium::Loopback => return None,
        Medium::Memory => ("UCX_SHM_DEVICES", &settings.shm_devices),
        Medium::Rdma | Medium::Socket => ("UCX_NET_DEVICES", &settings.net_devices),
    };
    let portless = device.rsplit_once(':').map_or(device, |(name, _)| name);
    let names =
        |name: &String| [device, portless, "all"].iter().any(|it| it.eq_ignore_ascii_case(name));
    (list.names.iter().any(names) == list.negated).then(|| {
        Error::new(Status::NoDevice, format!("not in {variable}"))
            .with_remedy(format!("use {variable}={}", with(list, device)))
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
            ("^ib,tcp:aux", "self posix cma tcp:data"),
            ("efa,cuda_copy", "srd"),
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
}
