//! Everything that the queue pairs of a process share.

use crate::abi::codes::{event, port};
use crate::abi::{AhAttr, AsyncEvent, GidEntry, Handle, IbvAh, IbvPd, Public, VerbsContext};
use crate::address::{self, Port, Route};
use crate::atomics::Atomics;
use crate::cq::{Channel, Cq};
use crate::events::EventQueue;
use crate::fabric::Fabric;
use crate::memory::Memory;
use crate::model::Model;
use crate::profile::{Link, MAX_DEVICES, Profile};
use crate::qp::Srq;
use crate::report::{self, refuse};
use crate::settings::Settings;
use nix::errno::Errno;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::Duration;

pub struct Context {
    pub _public: Public<VerbsContext>,
    pub device: u8,
    pub events: EventQueue<AsyncEvent>,
    /// Its device has died. Whatever was made from it can only be destroyed, even after the device is back.
    pub is_dead: bool,
}

pub struct Pd {
    pub _public: Public<IbvPd>,
    pub context: Handle,
    pub device: u8,
    /// The ports that its address handles lead to.
    pub known: BTreeMap<Port, Known>,
    pub last_ah_number: u16,
}

impl Pd {
    pub fn handles(&self) -> u32 {
        self.known.values().map(|known| known.handles).sum()
    }
}

#[derive(Clone, Copy)]
pub struct Known {
    pub handles: u32,
    /// What EFA calls the entry that they share.
    pub number: u16,
}

pub struct Ah {
    pub _public: Public<IbvAh>,
    pub pd: Handle,
    pub route: Route,
}

/// The objects of one kind.
pub type Table<T> = BTreeMap<Handle, T>;

pub fn unknown(kind: &str, handle: Handle) -> Errno {
    refuse!(
        EINVAL,
        "{:#x} is not a live {kind}: it was destroyed, never made, or inherited across fork",
        handle.0
    )
}

pub fn lookup<'a, T>(
    table: &'a mut Table<T>,
    kind: &str,
    handle: Handle,
) -> Result<&'a mut T, Errno> {
    table.get_mut(&handle).ok_or_else(|| unknown(kind, handle))
}

thread_local! {
    /// How long this thread's call must wait for a lost neighbour lookup, once it has left the lock.
    pub static LOOKUP_WAIT: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

pub struct Adapter {
    pub settings: Settings,
    pub fabric: Fabric,
    pub memory: Memory,
    pub atomics: Atomics,
    pub model: Option<Model>,
    pub contexts: Table<Context>,
    pub pds: Table<Pd>,
    pub ahs: Table<Ah>,
    pub channels: Table<Channel>,
    pub cqs: Table<Cq>,
    pub srqs: Table<Srq>,
    /// Events that the caller has fetched and not acknowledged, by object.
    pub unacknowledged: Table<u32>,
    /// Locked bytes by object, and their sum.
    pub pinned: Table<u64>,
    pinned_total: u64,
    pub last_attempt: u64,
    /// Neighbour lookups that have timed out since one succeeded.
    lost_lookups: u64,
    /// That of each device's latest address vector.
    pub traffic_classes: [u8; MAX_DEVICES as usize],
}

impl Adapter {
    pub fn new(settings: Settings, fabric: Fabric) -> Self {
        let mut memory = Memory::default();
        // Keys differ between processes, so using the wrong peer's key fails.
        memory.last_number = u32::from(fabric.node) << 9;
        Self {
            settings,
            fabric,
            memory,
            atomics: Atomics::default(),
            model: None,
            contexts: Table::new(),
            pds: Table::new(),
            ahs: Table::new(),
            channels: Table::new(),
            cqs: Table::new(),
            srqs: Table::new(),
            unacknowledged: Table::new(),
            pinned: Table::new(),
            pinned_total: 0,
            last_attempt: 0,
            lost_lookups: 0,
            traffic_classes: Default::default(),
        }
    }

    pub fn profile(&self) -> &'static Profile {
        self.settings.profile
    }

    pub fn reorders(&self) -> bool {
        self.profile().reorders
    }

    pub fn device_of(&mut self, context: Handle) -> Result<u8, Errno> {
        let context = lookup(&mut self.contexts, "context", context)?;
        if context.is_dead { Err(Errno::EIO) } else { Ok(context.device) }
    }

    pub fn is_dead(&self, context: Handle) -> bool {
        self.contexts.get(&context).is_some_and(|context| context.is_dead)
    }

    /// The context and the device of a protection domain.
    pub fn owner_of(&mut self, pd: Handle) -> Result<(Handle, u8), Errno> {
        let context = lookup(&mut self.pds, "PD", pd)?.context;
        Ok((context, self.device_of(context)?))
    }

    pub fn port(&self, device: u8) -> Port {
        Port { node: self.fabric.node, device }
    }

    pub fn gids(&self, device: u8) -> Vec<GidEntry> {
        self.settings.gids(self.fabric.node, device)
    }

    pub fn route(&mut self, device: u8, attr: &AhAttr) -> Result<Route, Errno> {
        let route = address::resolve(self.profile().link, &self.gids(device), attr)?;
        if self.profile().link == Link::Ethernet && route.to.node != self.fabric.node {
            if self.lost_lookups < self.settings.faults(device).arp_loss {
                self.lost_lookups += 1;
                LOOKUP_WAIT.set(Duration::from_millis(self.settings.faults(device).arp_wait));
                return Err(Errno::ETIMEDOUT);
            }
            self.lost_lookups = 0;
        }
        self.traffic_classes[usize::from(device)] = attr.grh.traffic_class;
        Ok(route)
    }

    pub fn raise(&mut self, context: Handle, event_type: u32, element: Handle) {
        if let Some(context) = self.contexts.get_mut(&context) {
            context.events.push(AsyncEvent { element, event_type });
        }
    }

    /// Applies a change of settings, and raises the port events that follow from it.
    pub fn reconfigure(&mut self, change: impl FnOnce(&mut Settings)) {
        let ports = |settings: &Settings| -> [_; MAX_DEVICES as usize] {
            std::array::from_fn(|device| {
                let faults = settings.faults(device as u8);
                let gids = (faults.sparse_gids, faults.no_gids, faults.subnet.of(device as u8));
                (faults.port == port::ACTIVE, gids)
            })
        };
        let before = ports(&self.settings);
        change(&mut self.settings);
        if let Err(why) = self.settings.publish() {
            report::print("error", format_args!("{why}"));
        }
        let after = ports(&self.settings);
        for context in self.contexts.values_mut().filter(|context| !context.is_dead) {
            context.is_dead = self.settings.faults(context.device).fatal;
            let (before, after) =
                (before[usize::from(context.device)], after[usize::from(context.device)]);
            let mut raise =
                |event_type| context.events.push(AsyncEvent { element: Handle(1), event_type });
            if context.is_dead {
                raise(event::DEVICE_FATAL);
                continue;
            }
            if before.0 != after.0 {
                raise(if after.0 { event::PORT_ACTIVE } else { event::PORT_ERR });
            }
            if before.1 != after.1 {
                raise(event::GID_CHANGE);
            }
        }
    }

    pub fn count_send(&mut self) {
        if self.settings.faults.iter().any(|faults| faults.after == self.settings.sends + 1) {
            self.reconfigure(|settings| settings.sends += 1);
        } else {
            self.settings.sends += 1;
        }
    }

    /// Makes an object that locks `bytes` of memory, if the budget allows.
    pub fn pinning(
        &mut self,
        device: u8,
        bytes: u64,
        make: impl FnOnce(&mut Self) -> Result<Handle, Errno>,
    ) -> Result<Handle, Errno> {
        let budget = self.settings.faults(device).memlock;
        if bytes != 0 && self.pinned_total.saturating_add(bytes) > budget {
            return Err(Errno::ENOMEM);
        }
        let handle = make(self)?;
        self.pinned.insert(handle, bytes);
        self.pinned_total += bytes;
        Ok(handle)
    }

    pub fn unpin(&mut self, handle: Handle) {
        self.pinned_total -= self.pinned.remove(&handle).unwrap_or(0);
    }

    /// Drops what refers to a CQ, QP or SRQ that is going away.
    pub fn forget(&mut self, handle: Handle) {
        self.unpin(handle);
        self.unacknowledged.remove(&handle);
        self.contexts
            .values_mut()
            .for_each(|context| context.events.discard(|event| event.element == handle));
        self.channels.values_mut().for_each(|channel| channel.events.discard(|&cq| cq == handle));
    }
}
