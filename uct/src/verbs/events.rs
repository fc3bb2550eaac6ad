//! Asynchronous device events. One descriptor carries them for the whole context, so whichever
//! interface reads it hands each event to the interfaces concerned, and rings their doorbells.
#![allow(unsafe_code)]

use std::{
    collections::HashMap,
    ffi::c_void,
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, MutexGuard, PoisonError, atomic::Ordering::Relaxed},
};

use ucs::{Doorbell, Error, Interest, Poller, Result, Status};

use super::{Hca, Port, explain, hca::silence, sys};

/// How many interfaces watch the device's descriptor at a time. The kernel refuses to let one
/// descriptor wake more than 100 sets that are nested as deeply as a worker's.
const READERS: usize = 8;

/// What an interface may have to act on.
#[derive(Clone, Debug)]
pub(crate) enum DeviceEvent {
    /// The queue pair of this number is in the error state.
    QpFailed(u32, Error),
    /// The queue pair of this number will take no more buffers from its shared receive queue.
    LastReceive(u32),
    /// The device, a completion queue or a shared receive queue is lost, and the interface with it.
    Fatal(Error),
    /// The port has gone down or come up, or its tables have changed: see [`Events::follow_port`].
    Port,
}

/// Who must hear of an event.
enum Audience {
    Everybody,
    /// The subscriber with this tag.
    Owner(*mut c_void),
    UsersOf(i32),
}

struct Subscriber {
    port: u8,
    inbox: Vec<DeviceEvent>,
    bell: Arc<Doorbell>,
    /// Its set, once it has promised to serve that.
    poller: Option<Arc<Poller>>,
    /// The set holds the device's descriptor.
    reads: bool,
}

#[derive(Default)]
pub(super) struct Subscribers {
    last_id: usize,
    by_id: HashMap<usize, Subscriber>,
}

impl Subscribers {
    /// Has one more interface watch the device, if too few do.
    fn add_reader(&mut self, hca: &Hca) -> Result<()> {
        if self.by_id.values().filter(|it| it.reads).count() < READERS
            && let Some(Subscriber { poller: Some(poller), reads, .. }) =
                self.by_id.values_mut().find(|it| it.poller.is_some() && !it.reads)
        {
            poller.add(hca.async_fd(), Interest::EPOLLIN, 0)?;
            *reads = true;
        }
        Ok(())
    }
}

/// One interface's share of the events. After `listen`, its descriptor is readable when `take`
/// has work.
pub(crate) struct Events {
    id: usize,
    poller: Arc<Poller>,
    bell: Arc<Doorbell>,
    pub port: Arc<Port>,
    /// The port could carry no traffic at its latest event.
    was_down: bool,
}

impl Events {
    pub fn new(port: &Arc<Port>) -> Result<Self> {
        if port.hca.is_inherited() {
            return Err(explain::inherited(&port.hca));
        }
        let (poller, bell) = (Arc::new(Poller::new()?), Arc::new(Doorbell::new()?));
        poller.add(&*bell, Interest::EPOLLIN, 0)?;
        let mut subscribers = lock(port);
        subscribers.last_id += 1;
        let id = subscribers.last_id;
        let subscriber = Subscriber {
            port: port.number,
            inbox: vec![],
            bell: Arc::clone(&bell),
            poller: None,
            reads: false,
        };
        subscribers.by_id.insert(id, subscriber);
        drop(subscribers);
        let mut events = Self { id, poller, bell, port: Arc::clone(port), was_down: false };
        if port.hca.has_changed.load(Relaxed) {
            let _nothing_uses_the_old_address = events.follow_port();
        }
        Ok(events)
    }

    /// Brings `port` up to date. If it has moved to another address, this gives the error for
    /// the connections that have the old one.
    pub fn follow_port(&mut self) -> Option<Error> {
        let present = self.port.present();
        self.was_down = present.is_err();
        let old = std::mem::replace(&mut self.port, present.ok()?);
        (!Arc::ptr_eq(&old, &self.port)).then(|| {
            let (name, new) = (&old.name, self.port.address);
            Error::new(Status::NoDevice, format!("port {name} had {}, and now {new}", old.address))
                .with_remedy("connect again")
        })
    }

    /// Why the port carries no traffic, if an event has told so. Otherwise this costs nothing.
    pub fn outage(&self) -> Option<Error> {
        self.was_down.then(|| self.port.present().err())?
    }

    /// Promises to call `take` whenever the descriptor is readable. Others may rely on that.
    pub fn listen(&self) -> Result<()> {
        let mut subscribers = lock(&self.port);
        subscribers.by_id.entry(self.id).and_modify(|own| own.poller = Some(self.poller.clone()));
        subscribers.add_reader(&self.port.hca)
    }

    /// Makes `fd`, such as a timer, part of this descriptor.
    pub fn watch(&self, fd: impl AsFd) -> Result<()> {
        self.poller.add(fd, Interest::EPOLLIN, 0)
    }

    /// Makes this descriptor readable when it is rung, until the next `take`.
    pub(super) fn bell(&self) -> Arc<Doorbell> {
        Arc::clone(&self.bell)
    }

    /// Drops the events of a queue pair that was destroyed, whose number the next one may get.
    pub fn forget(&self, number: u32) {
        use DeviceEvent::{LastReceive, QpFailed};
        if let Some(own) = lock(&self.port).by_id.get_mut(&self.id) {
            own.inbox
                .retain(|it| !matches!(it, QpFailed(of, _) | LastReceive(of) if *of == number));
        }
    }

    /// The user context by which a queue's events find their way here.
    pub(super) fn tag(&self) -> *mut c_void {
        std::ptr::without_provenance_mut(self.id)
    }

    /// The events since the last call.
    pub fn take(&self) -> Vec<DeviceEvent> {
        let hca = &self.port.hca;
        let mut subscribers = lock(&self.port);
        let mut raw = sys::AsyncEvent::default();
        // SAFETY: the descriptor does not block, and each event is acknowledged once, after use.
        unsafe {
            while (hca.verbs.ibv_get_async_event)(hca.context(), &mut raw) == 0 {
                let routed = self.read(&raw, &subscribers);
                (hca.verbs.ibv_ack_async_event)(&mut raw);
                if raw.event_type == sys::EVENT_DEVICE_FATAL {
                    hca.is_lost.store(true, Relaxed);
                    silence(hca.async_fd());
                }
                let Some((audience, event)) = routed else { continue };
                for (&id, subscriber) in &mut subscribers.by_id {
                    let is_concerned = match audience {
                        Audience::Everybody => true,
                        Audience::Owner(tag) => tag.addr() == id,
                        Audience::UsersOf(port) => port == subscriber.port.into(),
                    };
                    // One look at the port answers any number of its events.
                    let is_repeated = matches!(
                        (subscriber.inbox.last(), &event),
                        (Some(DeviceEvent::Port), DeviceEvent::Port)
                    );
                    if is_concerned && !is_repeated {
                        subscriber.inbox.push(event.clone());
                        subscriber.bell.ring();
                    }
                }
            }
        }
        self.bell.take();
        subscribers.by_id.get_mut(&self.id).map_or(vec![], |own| std::mem::take(&mut own.inbox))
    }

    /// What an event means, and to whom.
    ///
    /// # Safety
    /// The event is not acknowledged yet, which keeps the queue that it names alive.
    unsafe fn read(
        &self,
        raw: &sys::AsyncEvent,
        subscribers: &Subscribers,
    ) -> Option<(Audience, DeviceEvent)> {
        let device = &self.port.hca.name;
        let fatal = |what: &str| DeviceEvent::Fatal(explain::fatal(&self.port.hca, what));
        let of_qp = |event: &dyn Fn(u32) -> DeviceEvent| {
            let qp = raw.element.cast::<sys::Qp>();
            // SAFETY: only called for events about a queue pair.
            unsafe { Some((Audience::Owner((*qp).qp_context), event((*qp).qp_num))) }
        };
        let qp_failed = |status, cause: &str| {
            of_qp(&|number| DeviceEvent::QpFailed(number, Error::new(status, cause)))
        };
        let of_port = |what: &str| {
            // SAFETY: for an event about a port, the element starts with its number.
            let port = unsafe { (&raw const raw.element).cast::<i32>().read() };
            if subscribers.by_id.values().any(|user| i32::from(user.port) == port) {
                ucs::log!(Info, "{device}:{port} {what}");
            }
            self.port.hca.has_changed.store(true, Relaxed);
            Some((Audience::UsersOf(port), DeviceEvent::Port))
        };
        match raw.event_type {
            sys::EVENT_DEVICE_FATAL => Some((Audience::Everybody, fatal("a fatal error"))),
            sys::EVENT_CQ_ERR => {
                // SAFETY: the event is about a completion queue.
                let owner = unsafe { (*raw.element.cast::<sys::Cq>()).cq_context };
                Some((Audience::Owner(owner), fatal("a broken completion queue")))
            }
            sys::EVENT_SRQ_ERR => {
                // SAFETY: the event is about a shared receive queue.
                let owner = unsafe { (*raw.element.cast::<sys::Srq>()).srq_context };
                Some((Audience::Owner(owner), fatal("a broken shared receive queue")))
            }
            sys::EVENT_QP_FATAL => qp_failed(Status::Io, "the device stopped the queue pair"),
            sys::EVENT_QP_REQ_ERR => {
                qp_failed(Status::Protocol, "the peer sent an invalid request")
            }
            sys::EVENT_QP_ACCESS_ERR => qp_failed(
                Status::RemoteAccess,
                "the peer used a wrong or stale key, or went outside the memory that it covers",
            ),
            sys::EVENT_QP_LAST_WQE_REACHED => of_qp(&DeviceEvent::LastReceive),
            sys::EVENT_PORT_ERR => of_port("has lost its link"),
            sys::EVENT_PORT_ACTIVE => of_port("is active"),
            sys::EVENT_LID_CHANGE => of_port("has a new LID"),
            sys::EVENT_GID_CHANGE => of_port("has a changed GID table"),
            sys::EVENT_PKEY_CHANGE => of_port("has a changed partition table"),
            _ => None,
        }
    }
}

fn lock(port: &Port) -> MutexGuard<'_, Subscribers> {
    port.hca.subscribers.lock().unwrap_or_else(PoisonError::into_inner)
}

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        if !self.port.hca.is_inherited() {
            let (mut subscribers, hca) = (lock(&self.port), &self.port.hca);
            subscribers.by_id.remove(&self.id);
            if let Err(error) = subscribers.add_reader(hca) {
                ucs::log!(Warn, "events of {} may go unnoticed: {error}", hca.name);
            }
        }
    }
}
