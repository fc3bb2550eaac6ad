//! `tcp`: one socket per endpoint, and one device per network interface.
//!
//! Everything travels as [`frame`]s, in order. Puts, gets and atomics are served by the target's
//! interface from the registrations of its memory domain. Between hosts the frames are [`sealed`].
#![allow(unsafe_code)]

mod address;
mod buffer;
mod conn;
mod device;
mod frame;
mod iface;
mod liveness;
mod monitor;
mod netlink;
mod outbox;
mod pace;
mod privacy;
mod receive;
mod sealed;
mod sys;

use std::{collections::VecDeque, sync::Arc};

use ucs::{Error, Result, Settings, Status, engine::Seat};

use crate::{
    Access, Caps, Component, Device, Event, Identity, Iface, IfaceAttr, Limits, Md, MdAttr, Medium,
    Memory, Rkey, host::Host, registry::Registry, socket::Connector,
};
use address::{Binding, DeviceConfig};
use buffer::Spares;
use device::Interface;
use frame::{MAX_LEN, MAX_MESSAGE};
use monitor::Monitor;
use privacy::Privacy;

const CAPS: Caps = Caps::of([
    Caps::AM_SHORT,
    Caps::AM_BCOPY,
    Caps::AM_ZCOPY,
    Caps::CPU_RMA,
    Caps::CONNECT_TO_IFACE,
    Caps::CB_SYNC,
    Caps::CB_ASYNC,
    Caps::EVENT_RECV,
    Caps::EVENT_SEND,
    Caps::BATCH,
]);
const MAX_BCOPY: usize = (64 << 10) + 128;
const LIMITS: Limits = Limits {
    am_short: 8192,
    am_bcopy: MAX_BCOPY,
    am_zcopy: MAX_MESSAGE,
    put_short: MAX_BCOPY,
    put_bcopy: MAX_BCOPY,
    put_zcopy: MAX_LEN,
    get_bcopy: MAX_LEN,
    get_zcopy: MAX_LEN,
};

/// What the endpoints of one interface share.
struct Common {
    registry: Registry,
    spares: Spares,
    /// Completions that came about outside `progress`, or have yet to be delivered.
    events: VecDeque<Event>,
}

pub(crate) struct Tcp;

// SAFETY: a span stays with its token, and registered bytes are reached under the registry's lock.
unsafe impl Component for Tcp {
    fn name(&self) -> &'static str {
        "tcp"
    }

    fn medium(&self) -> Medium {
        Medium::Socket
    }

    fn devices(&self, settings: &Settings) -> Result<Vec<Device>> {
        let mut all = Interface::all(settings.tcp_af_prio)?;
        all.sort_by_cached_key(Interface::rank);
        Ok(all.iter().map(|found| Device::new(&found.name, found.fault())).collect())
    }

    fn open(&self, device: &str, settings: &Settings) -> Result<Arc<dyn Md>> {
        let all = Interface::all(settings.tcp_af_prio)?;
        let interface = all.into_iter().find(|found| found.name == device).ok_or_else(|| {
            Error::new(Status::NoDevice, format!("there is no network interface {device}"))
                .with_remedy("`rucx info -d` lists them")
        })?;
        interface.fault().map_or(Ok(()), Err)?;
        Domain::open(&interface, None, settings)
    }
}

/// Opens many usable devices as one, on a host that has [too many](crate::fit) to open each.
pub(crate) fn open_together(devices: &[String], settings: &Settings) -> Result<Arc<dyn Md>> {
    let mut all = Interface::all(settings.tcp_af_prio)?;
    // A link-local address does not say which of the links it is on.
    all.retain(|found| devices.contains(&found.name) && found.routable().is_some());
    let first = all.first().ok_or_else(|| {
        Error::new(Status::Unsupported, "the other interfaces have only link-local addresses")
            .with_remedy("to use one of them, name it in UCX_NET_DEVICES")
    })?;
    Domain::open(first, Some(&all), settings)
}

struct Domain {
    attr: IfaceAttr,
    config: Arc<DeviceConfig>,
    registry: Registry,
}

impl Domain {
    /// With `shared` it serves all those networks, and takes `interface` to be typical of them.
    fn open(
        interface: &Interface,
        shared: Option<&[Interface]>,
        settings: &Settings,
    ) -> Result<Arc<dyn Md>> {
        let attr = IfaceAttr {
            medium: Medium::Socket,
            caps: CAPS,
            limits: LIMITS,
            cost: interface.cost(),
        };
        let config = DeviceConfig {
            index: interface.index(),
            device: interface.name.clone(),
            is_shared: shared.is_some(),
            members: shared.into_iter().flatten().map(|it| it.name.clone()).collect(),
            nets: shared.map_or_else(
                || interface.nets.clone(),
                |all| all.iter().filter_map(Interface::routable).collect(),
            ),
            families: settings.tcp_af_prio,
            network: Host::current().network,
            privacy: Privacy::new(settings)?,
            ports: settings.tcp_port_range.clone(),
            keepalive: settings.keepalive_interval,
            outage_limit: settings.tcp_outage_limit(),
            send_buffer: settings.tcp_sndbuf,
            receive_buffer: settings.tcp_rcvbuf,
        };
        Ok(Arc::new(Self { attr, config: Arc::new(config), registry: Registry::default() }))
    }
}

impl Md for Domain {
    fn attr(&self) -> MdAttr {
        Registry::attr()
    }

    fn open_iface(&self, identity: &Identity) -> Result<Box<dyn Iface>> {
        self.open_seated(identity, Seat::alone()?)
    }

    fn open_seated(&self, identity: &Identity, seat: Seat) -> Result<Box<dyn Iface>> {
        let mut monitor = Monitor::new(&self.config, &seat);
        let current = monitor.survey(&self.config);
        let (binding, listeners) = Binding::open(current.as_ref().unwrap_or(&self.config))?;
        let connector = Connector::new(identity, listeners, seat)?.with_events()?;
        let connector = connector.with_admission(self.config.privacy.admission(identity));
        let registry = self.registry.clone();
        let common = Common { registry, spares: Spares::default(), events: VecDeque::new() };
        Ok(Box::new(iface::TcpIface::new(self.attr, common, connector, monitor, binding)))
    }

    unsafe fn register(&self, address: *mut u8, len: usize, access: Access) -> Result<Memory> {
        // SAFETY: the caller's promise is the same.
        Ok(unsafe { self.registry.register(address, len, access) })
    }

    fn unpack(&self, key: &[u8]) -> Result<Rkey> {
        Registry::unpack(key)
    }
}
