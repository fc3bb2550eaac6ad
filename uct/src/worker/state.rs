//! What the owner and the async thread take turns at: the interfaces, and the backlog of
//! deliveries that only the owner may make.

use std::collections::VecDeque;

use ucs::{
    Doorbell, Error, Ready, Result, Settings, Span,
    engine::{Driven, Watched},
    log,
    settings::AsyncProgress,
};

use super::{IfaceId, Message};
use crate::{Armed, Caps, EpId, Event, Flow, Identity, Iface, Ifaces, Md, Sink};

type Handler = Box<dyn FnMut(Message<'_>)>;
type AsyncHandler = Box<dyn FnMut(Message<'_>) + Send>;
type Table<H> = Box<[Option<H>; 256]>;

/// The handlers that stay with the owner.
pub(super) struct Handlers {
    pub am: Table<Handler>,
    pub event: Option<Box<dyn FnMut(IfaceId, Event)>>,
}

impl Default for Handlers {
    fn default() -> Self {
        Self { am: Box::new([const { None }; 256]), event: None }
    }
}

enum Delivery {
    Am(EpId, u8, Vec<u8>),
    Event(Event),
}

#[derive(Default)]
struct Backlog {
    queue: VecDeque<(IfaceId, Delivery)>,
    bytes: usize,
}

pub(super) struct State {
    ifaces: Ifaces,
    anywhere: Table<AsyncHandler>,
    backlog: Backlog,
    /// The stand-in moves no data once the backlog has this many bytes, so senders find no room.
    budget: usize,
    /// The owner's request for events stands, and nobody else may clear them unnoticed.
    armed: bool,
    doorbell: Doorbell,
}

impl State {
    pub fn new(settings: &Settings, watched: Watched) -> Result<Self> {
        let moves_data = settings.async_progress == AsyncProgress::All;
        Ok(Self {
            ifaces: Ifaces::new(watched),
            anywhere: Box::new([const { None }; 256]),
            backlog: Backlog::default(),
            budget: if moves_data { settings.max_unexpected.0.max(1) } else { 0 },
            armed: false,
            doorbell: Doorbell::new()?,
        })
    }

    /// Rings when the async thread has done something that the owner may be waiting for.
    pub fn doorbell(&self) -> &Doorbell {
        &self.doorbell
    }

    pub fn open(&mut self, md: &dyn Md, identity: &Identity) -> Result<IfaceId> {
        self.armed = false;
        let index = self.ifaces.end();
        self.ifaces.open(index, md, identity).map(|_| IfaceId(index))
    }

    #[inline(always)]
    pub fn iface(&mut self, id: IfaceId) -> Option<&mut (dyn Iface + 'static)> {
        self.armed = false;
        self.ifaces.get_mut(id.0)
    }

    pub fn close(&mut self, id: IfaceId, ep: EpId) -> Option<()> {
        self.iface(id)?.close(ep);
        // The id may be reused before the backlog is drained.
        self.backlog.queue.retain(|(iface, delivery)| match *delivery {
            Delivery::Am(about, ..)
            | Delivery::Event(Event::Connected(about) | Event::Failed(about, _)) => {
                (*iface, about) != (id, ep)
            }
            Delivery::Event(_) => true,
        });
        Some(())
    }

    pub fn set_async(&mut self, id: u8, handler: Option<AsyncHandler>) -> Option<AsyncHandler> {
        std::mem::replace(&mut self.anywhere[usize::from(id)], handler)
    }

    #[inline(always)]
    pub fn progress(&mut self, handlers: &mut Handlers) -> usize {
        self.armed = false;
        let mut sink = Deliver { iface: IfaceId(0), handlers, anywhere: &mut self.anywhere };
        let mut count = if self.backlog.bytes == 0 { 0 } else { self.backlog.drain(&mut sink) };
        for (index, iface) in self.ifaces.iter_mut() {
            sink.iface = IfaceId(index);
            count += iface.progress(&mut sink);
        }
        count
    }

    pub fn arm(&mut self) -> Armed {
        self.doorbell.take();
        if !self.backlog.queue.is_empty() {
            return Armed::Busy;
        }
        let armed = self.ifaces.arm(true, |_| true);
        self.armed = armed == Armed::Yes;
        armed
    }

    /// Runs `work` on each interface in the owner's absence, and then wakes the owner if need be.
    fn visit(&mut self, mut work: impl FnMut(&mut dyn Iface, &mut Defer<'_>)) {
        let before = self.backlog.bytes;
        for (index, iface) in self.ifaces.iter_mut() {
            let (backlog, anywhere) = (&mut self.backlog, &mut self.anywhere);
            work(iface, &mut Defer { iface: IfaceId(index), backlog, anywhere });
        }
        if std::mem::take(&mut self.armed) || (before == 0 && self.backlog.bytes > 0) {
            self.doorbell.ring();
        }
    }
}

impl Driven for State {
    fn control(&mut self) {
        self.visit(|iface, sink| iface.control(sink));
    }

    fn stand_in(&mut self) -> Armed {
        let quiet = || self.ifaces.watched().events.ready(&mut [Ready::empty()]).is_empty();
        if self.backlog.bytes >= self.budget || (self.armed && quiet()) {
            return Armed::Yes;
        }
        let mut worst = Armed::Yes;
        self.visit(|iface, sink| {
            if iface.attr().caps.contains(Caps::CB_ASYNC) {
                let busy = iface.progress(sink) > 0;
                worst = worst.max(if busy { Armed::Busy } else { iface.arm(false) });
            }
        });
        worst
    }

    fn fail(&mut self, _: &Error) -> bool {
        self.ifaces.close();
        self.doorbell.ring();
        false
    }
}

impl Backlog {
    fn push(&mut self, iface: IfaceId, delivery: Delivery, payload: usize) {
        self.bytes += size_of::<(IfaceId, Delivery)>() + payload;
        self.queue.push_back((iface, delivery));
    }

    #[cold]
    fn drain(&mut self, sink: &mut Deliver<'_>) -> usize {
        let count = self.queue.len();
        while let Some((iface, delivery)) = self.queue.pop_front() {
            sink.iface = iface;
            match delivery {
                Delivery::Am(ep, id, data) => _ = sink.am(ep, id, data[..].into()),
                Delivery::Event(event) => sink.event(event),
            }
        }
        *self = Self::default();
        count
    }
}

/// The owner's sink.
struct Deliver<'a> {
    iface: IfaceId,
    handlers: &'a mut Handlers,
    anywhere: &'a mut Table<AsyncHandler>,
}

impl Sink for Deliver<'_> {
    fn am(&mut self, ep: EpId, id: u8, data: Span<'_>) -> Flow {
        let message = Message { iface: self.iface, ep, data };
        if let Some(handler) = &mut self.handlers.am[usize::from(id)] {
            handler(message);
        } else if let Some(handler) = &mut self.anywhere[usize::from(id)] {
            handler(message);
        } else {
            unhandled(id, data.len());
        }
        Flow::More
    }

    fn event(&mut self, event: Event) {
        match (&mut self.handlers.event, event) {
            (Some(handler), event) => handler(self.iface, event),
            (None, Event::Failed(_, error) | Event::Completed(_, Err(error))) => {
                log!(Warn, "{error}");
            }
            (None, _) => {}
        }
    }
}

#[cold]
fn unhandled(id: u8, len: usize) {
    log!(Warn, "dropped a message of {len} bytes: id {id} has no handler");
}

/// The sink in the owner's absence.
struct Defer<'a> {
    iface: IfaceId,
    backlog: &'a mut Backlog,
    anywhere: &'a mut Table<AsyncHandler>,
}

impl Sink for Defer<'_> {
    fn am(&mut self, ep: EpId, id: u8, data: Span<'_>) -> Flow {
        match &mut self.anywhere[usize::from(id)] {
            Some(handler) => handler(Message { iface: self.iface, ep, data }),
            None => self.backlog.push(self.iface, Delivery::Am(ep, id, data.to_vec()), data.len()),
        }
        Flow::More
    }

    fn event(&mut self, event: Event) {
        self.backlog.push(self.iface, Delivery::Event(event), 0);
    }
}
