//! `-p`, `-w` and `-e`: a real context, worker and endpoint under the present settings.

use std::time::Duration;

use serde_json::{Value, json};
use ucp::{
    Config, Context, EndpointInfo, MemoryKind, Protocol, ProtocolRange, Region, Resource, Rights,
    Role, Worker,
};
use ucs::{Result, Settings, settings::Bytes};
use uct::Medium;

use super::{Args, DeviceKind, Page, Place};

pub fn describe(page: &mut Page, settings: Settings, args: &Args) -> Result<()> {
    let mut config = Config::new(settings);
    config.transports.retain(|it| match args.kind {
        DeviceKind::All => true,
        DeviceKind::Itself => it.medium() == Medium::Loopback,
        DeviceKind::Shm => it.medium() == Medium::Memory,
        DeviceKind::Net => it.medium() > Medium::Memory,
    });
    let context = Context::new(config.clone())?;
    if args.context {
        page.heading("UCP context");
        for (n, resource) in context.resources().enumerate() {
            page.line(format_args!(
                "#      resource {n:<2} :  md {n:<2} dev {n:<2} flags -- {resource}"
            ));
        }
        page.member("context", json!({ "resources": list(context.resources()) }));
    }
    if !(args.worker || args.endpoint) {
        return Ok(());
    }
    let mut worker = Worker::new(&context)?;
    if args.worker {
        let (size, resources) = (worker.address()?.len(), worker.info()?.resources);
        page.heading(format_args!("UCP worker '{}:{}'", ucs::log::host_name(), std::process::id()));
        page.field("address", format_args!("{size} bytes"));
        resources.iter().for_each(|resource| page.field("interface", resource));
        page.member("worker", json!({ "address_bytes": size, "interfaces": list(&resources) }));
    }
    if args.endpoint {
        // The peer makes no call: its stand-in serves the wireup.
        let peer = (args.peer != Place::Itself).then(|| Worker::new(&context)).transpose()?;
        let mut address = peer.as_ref().unwrap_or(&worker).address()?;
        if args.peer == Place::Inter {
            address = as_if_remote(&address, &config)?;
        }
        let endpoint = worker.connect_timeout(&address, Duration::from_secs(30))?;
        worker.wait(endpoint.flush()).result?;
        let mut info = endpoint.info()?;
        if context.memory_kinds().len() == 1 {
            info.gpu_protocols.clear();
        } else if info.gpu_protocols.iter().any(|it| it.protocol == Protocol::RendezvousGpuDirect) {
            // Only a try tells whether the adapter takes GPU memory. A refusal is logged.
            let _no_gpu_otherwise =
                Region::allocate_on(&context, MemoryKind::Cuda, 0, 4096, Rights::READ);
            info = endpoint.info()?;
        }
        describe_endpoint(page, &info, &args.features);
        worker.wait(endpoint.close()).result?;
    }
    Ok(())
}

/// An address with only the interfaces that another host could use, or loopback for want of any.
fn as_if_remote(address: &[u8], config: &Config) -> Result<Vec<u8>> {
    let mut address = wireup::Address::unpack(address)?;
    (address.host, address.kernel) = ("another-host".into(), !address.kernel);
    let networks = || config.transports.iter().filter(|it| it.medium() > Medium::Memory);
    address.ifaces.retain(|iface| networks().any(|it| it.name() == iface.transport));
    if address.ifaces.iter().any(|iface| iface.transport == "tcp" && iface.device != "lo") {
        address.ifaces.retain(|iface| iface.device != "lo");
    }
    Ok(address.pack())
}

fn list<'a>(resources: impl IntoIterator<Item = &'a Resource>) -> Vec<Value> {
    let one = |it: &Resource| json!({ "transport": it.transport, "device": it.device });
    resources.into_iter().map(one).collect()
}

fn by_size(page: &mut Page, memory: &str, ranges: &[ProtocolRange]) -> Vec<Value> {
    let row = |(n, range): (usize, &ProtocolRange)| {
        let to = ranges.get(n + 1).map(|next| next.from - 1);
        let sizes = format!("{memory}{}..{}", Bytes(range.from), Bytes(to.unwrap_or(usize::MAX)));
        page.field(sizes, range.protocol);
        json!({ "from": range.from, "to": to, "protocol": range.protocol.to_string() })
    };
    ranges.iter().enumerate().map(row).collect()
}

fn describe_endpoint(page: &mut Page, info: &EndpointInfo, features: &str) {
    let wanted = |role| match role {
        Role::Rndv => features.contains(['t', 'm']),
        Role::Rma => features.contains('r'),
        Role::Amo => features.contains('a'),
        _ => true,
    };
    let lanes: Vec<_> = info.lanes.iter().filter(|lane| wanted(lane.role)).collect();
    page.heading("UCP endpoint");
    page.field("peer", &info.peer);
    let same_lane = lanes.chunk_by(|a, b| (&a.transport, &a.device) == (&b.transport, &b.device));
    for (n, roles) in same_lane.enumerate() {
        let names: Vec<_> = roles.iter().map(|lane| lane.role.to_string()).collect();
        let (transport, device) = (&roles[0].transport, &roles[0].device);
        page.field(format!("lane[{n}]"), format!(" {n}:{transport}/{device} {}", names.join(" ")));
    }
    page.line("#");
    let [protocols, gpu_protocols] =
        [("", &info.protocols), ("cuda ", &info.gpu_protocols)].map(|(memory, ranges)| {
            by_size(page, memory, if wanted(Role::Rndv) { ranges } else { &[] })
        });
    page.line("#");
    info.rejected.iter().for_each(|reason| page.field("not used", reason));
    let lanes: Vec<_> = (lanes.iter())
        .map(|it| json!({ "role": it.role.to_string(), "transport": it.transport, "device": it.device }))
        .collect();
    page.member(
        "endpoint",
        json!({ "lanes": lanes, "protocols": protocols, "gpu_protocols": gpu_protocols, "rejected": info.rejected }),
    );
}
