//! Which transport, device and data layout a UCT test uses where its flags leave that open.

use std::sync::Arc;

use ucs::{Error, Result, Status};
use uct::{Caps, Component, Found, Identity, IfaceAttr, Md, Medium, Usage};

use crate::{
    catalog::Op,
    drive::{End, Job},
    params::{Layout, Params, usage},
};

pub struct Choice {
    pub transport: &'static str,
    pub device: String,
    pub md: Arc<dyn Md>,
    pub attr: IfaceAttr,
    pub layout: Layout,
}

/// The client chooses the transport, and each end its own device. Both ends get the inner error.
pub fn agree(job: &Job<'_>) -> Result<Result<Choice>> {
    if job.end == End::Server {
        return match job.link.swap(job.thread, None::<String>)? {
            Some(name) => job.at_both_ends(choose(job, Some(&name))),
            None => Ok(Err(unfit("the client has no transport for it"))),
        };
    }
    let choice = choose(job, job.params.flags.transport.as_deref());
    job.link.swap(job.thread, choice.as_ref().ok().map(|it| it.transport.to_owned()))?;
    if choice.is_ok() { job.at_both_ends(choice) } else { Ok(choice) }
}

fn choose(job: &Job<'_>, transport: Option<&str>) -> Result<Choice> {
    let (flags, mut settings) = (&job.params.flags, job.settings.clone());
    let mut components = uct::components();
    if let Some(name) = transport {
        let names: Vec<_> = components.iter().map(|it| it.name()).collect();
        settings.set("TLS", name)?;
        components.retain(|it| uct::usage(&settings.tls, it.name()).contains(Usage::DATA));
        if components.is_empty() {
            return Err(usage(format!("-x {name} is not a transport of rucx"))
                .with_remedy(format!("use one of {}", names.join(", "))));
        }
    }
    let nearest = match job.end {
        End::Both => Medium::Loopback,
        _ if job.near => Medium::Memory,
        _ => Medium::Rdma,
    };
    if flags.device.is_some() {
        settings.set("NET_DEVICES", "all")?;
        settings.set("SHM_DEVICES", "all")?;
    }
    let mut found = uct::survey(&uct::components(), &settings)?;
    found.retain(|it| match transport {
        Some(_) => components.iter().any(|named| named.name() == it.component.name()),
        None => it.component.medium() >= nearest,
    });
    // Loopback comes first for a peer on this host, and otherwise last.
    found.sort_by_key(|it| (it.component.medium(), (it.device == "lo") != job.near));
    let mut reasons = Vec::new();
    for Found { component, device, usage, .. } in found {
        let named = |name: &String| *name == device || device == format!("{name}:1");
        let opened = usage.and_then(|usage| match &flags.device {
            Some(name) if !named(name) => Err(unfit(format!("it is not -d {name}"))),
            _ if !usage.contains(Usage::DATA) => Err(unfit("UCX_TLS allows it only for wireup")),
            _ => open(job, &*component, &device),
        });
        match opened {
            Ok(choice) => return Ok(choice),
            Err(error) => {
                let resource = format!("{}/{device}", component.name());
                reasons.push(error.context(resource.trim_end_matches('/')));
            }
        }
    }
    let Params { test, size, .. } = job.params;
    let reasons: String = reasons.iter().map(|reason| format!("\n  {reason}")).collect();
    Err(unfit(format!(
        "no transport can run {} with {size} bytes to this peer{reasons}",
        test.name
    )))
}

fn unfit(cause: impl Into<String>) -> Error {
    Error::new(Status::Unsupported, cause)
}

fn open(job: &Job<'_>, component: &dyn Component, device: &str) -> Result<Choice> {
    let md = component.open(device, job.settings)?;
    let attr = *md.open_iface(&Identity::random()?)?.attr();
    let layouts = job.params.layout.as_ref().map_or(&Layout::ALL[..], std::slice::from_ref);
    let mut reasons = Vec::new();
    for &layout in layouts {
        match fits(job.params, &attr, layout) {
            Ok(()) => {
                return Ok(Choice {
                    transport: component.name(),
                    device: device.into(),
                    md,
                    attr,
                    layout,
                });
            }
            Err(reason) => reasons.push(reason),
        }
    }
    reasons.dedup();
    Err(unfit(reasons.join(", ")))
}

fn fits(params: &Params, attr: &IfaceAttr, layout: Layout) -> Result<(), String> {
    let (limits, header) = (attr.limits, params.flags.header.unwrap_or(8));
    let (needs, sizes) = match (params.test.op, layout) {
        (Op::Am, Layout::Short) => (Caps::AM_SHORT, 8..=limits.am_short.saturating_add(8)),
        (Op::Am, Layout::Bcopy) => (Caps::AM_BCOPY, 1..=limits.am_bcopy),
        (Op::Am, Layout::Zcopy) => (Caps::AM_ZCOPY, header..=limits.am_zcopy),
        (Op::Put, Layout::Short) => (Caps::PUT_SHORT, 1..=limits.put_short),
        (Op::Put, Layout::Bcopy) => (Caps::PUT_BCOPY, 1..=limits.put_bcopy),
        (Op::Put, Layout::Zcopy) => (Caps::PUT_ZCOPY, 1..=limits.put_zcopy),
        (Op::Get, Layout::Short) => return Err("a get is never short".into()),
        (Op::Get, Layout::Bcopy) => (Caps::GET_BCOPY, 1..=limits.get_bcopy),
        (Op::Get, Layout::Zcopy) => (Caps::GET_ZCOPY, 1..=limits.get_zcopy),
        (op, _) => {
            let basic = op != Op::Swap && params.size == 8;
            let has = attr.caps.contains(Caps::ATOMIC_ALL)
                || basic && attr.caps.contains(Caps::ATOMIC_BASIC);
            return if has { Ok(()) } else { Err("it lacks this atomic".into()) };
        }
    };
    let name: String = needs.iter_names().map(|(name, _)| name.to_lowercase()).collect();
    match (attr.caps.contains(needs), sizes.contains(&params.size)) {
        (true, true) => Ok(()),
        (true, false) => Err(format!("{name} takes {} to {} bytes", sizes.start(), sizes.end())),
        (false, _) => Err(format!("it lacks {name}")),
    }
}
