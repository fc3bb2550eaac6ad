//! One interface, and a sink that holds it to the rules which apply in every case.

use std::{
    cell::{RefCell, RefMut},
    collections::{HashMap, HashSet, VecDeque},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use ucs::{Error, Result, Settings, Span};
use uct::{
    Armed, EpId, Event, Flow, Identity, Iface, IfaceId, Md, Peer, Posted, Refused, Sink, Token,
    Worker,
};

use crate::{readable, subject, subject::pinned};

#[derive(Clone, Debug)]
pub enum State {
    Connecting,
    Open,
    Failed(Error),
}

pub struct Arrival {
    pub ep: EpId,
    pub id: u8,
    pub data: Vec<u8>,
}

/// What an interface has reported.
#[derive(Default)]
pub struct Seen {
    /// The endpoints that have not been closed.
    pub eps: HashMap<EpId, State>,
    pub accepted: VecDeque<EpId>,
    pub messages: VecDeque<Arrival>,
    pub in_flight: HashSet<Token>,
    pub completed: HashMap<Token, Result<u64>>,
    /// Whether to answer each message with [`Flow::Enough`].
    pub reluctant: bool,
    tokens: u64,
}

impl Seen {
    pub fn add(&mut self, ep: EpId, state: State) {
        assert!(self.eps.insert(ep, state).is_none(), "{ep:?} was reused before it was closed");
    }
}

impl Sink for Seen {
    fn am(&mut self, ep: EpId, id: u8, data: Span<'_>) -> Flow {
        let state = self.eps.get(&ep);
        assert!(matches!(state, Some(State::Open)), "a message on {ep:?}, which is {state:?}");
        self.messages.push_back(Arrival { ep, id, data: data.to_vec() });
        if self.reluctant { Flow::Enough } else { Flow::More }
    }

    fn event(&mut self, event: Event) {
        match event {
            Event::Accepted(ep) => {
                self.add(ep, State::Open);
                self.accepted.push_back(ep);
            }
            Event::Connected(ep) => match self.eps.insert(ep, State::Open) {
                Some(State::Connecting) => {}
                before => panic!("{ep:?} connected, but was {before:?}"),
            },
            Event::Failed(ep, error) => match self.eps.insert(ep, State::Failed(error.clone())) {
                Some(State::Connecting | State::Open) => assert!(!error.cause().is_empty()),
                before => panic!("{ep:?} failed ({error}), but was {before:?}"),
            },
            Event::Completed(token, result) => {
                assert!(self.in_flight.remove(&token), "{token:?} was not in flight: {result:?}");
                self.completed.insert(token, result);
            }
            other => panic!("no case expects {other:?}"),
        }
    }
}

/// How to reach an interface.
#[derive(Clone)]
pub struct Contact {
    pub identity: Identity,
    pub address: Vec<u8>,
}

impl Contact {
    /// How errors must call any peer.
    pub const NAME: &str = "the-other-side";

    pub fn peer(&self) -> Peer<'_> {
        Peer { identity: &self.identity, address: &self.address, name: Self::NAME }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        [&self.identity.id.to_le_bytes()[..], &self.identity.secret, &self.address].concat()
    }

    pub fn from_bytes(bytes: &[u8]) -> Self {
        let (id, rest) = bytes.split_first_chunk().unwrap();
        let (&secret, address) = rest.split_first_chunk().unwrap();
        Self { identity: Identity { id: u64::from_le_bytes(*id), secret }, address: address.into() }
    }
}

enum Driver {
    /// Nothing happens but in [`Node::step`].
    Bare(Box<dyn Iface>),
    Worker(Worker, IfaceId),
}

pub struct Node {
    driver: Driver,
    seen: Rc<RefCell<Seen>>,
    pub contact: Contact,
    pub md: Arc<dyn Md>,
}

impl Node {
    /// An interface on a memory domain of its own, with or without a worker around it.
    pub fn new(settings: &Settings, in_worker: bool) -> Self {
        let md = pinned(subject().component().open(&subject().device(), settings));
        let seen = Rc::<RefCell<Seen>>::default();
        let (identity, driver) = if in_worker {
            let mut worker = Worker::new(settings).unwrap();
            let iface = pinned(worker.open(&*md));
            for id in 0..=u8::MAX {
                let seen = seen.clone();
                worker.on_am(id, move |it| _ = seen.borrow_mut().am(it.ep, id, it.data)).unwrap();
            }
            let seen = seen.clone();
            worker.on_event(move |_, event| seen.borrow_mut().event(event));
            (*worker.identity(), Driver::Worker(worker, iface))
        } else {
            let identity = Identity::random().unwrap();
            (identity, Driver::Bare(pinned(md.open_iface(&identity))))
        };
        let mut node = Self { driver, seen, contact: Contact { identity, address: vec![] }, md };
        node.contact.address = node.with(|iface| iface.address());
        node
    }

    pub fn with<R>(&mut self, call: impl FnOnce(&mut dyn Iface) -> R) -> R {
        match &mut self.driver {
            Driver::Bare(iface) => call(&mut **iface),
            Driver::Worker(worker, iface) => worker.with(*iface, call).unwrap(),
        }
    }

    pub fn worker(&mut self) -> (&mut Worker, IfaceId) {
        match &mut self.driver {
            Driver::Bare(_) => panic!("this node has no worker"),
            Driver::Worker(worker, iface) => (worker, *iface),
        }
    }

    pub fn seen(&self) -> RefMut<'_, Seen> {
        self.seen.borrow_mut()
    }

    pub fn wants_control(&mut self) -> bool {
        self.with(|iface| iface.control_fd().is_some_and(|fd| readable(fd, Duration::ZERO)))
    }

    /// Whether the event descriptor is readable within `limit`.
    pub fn has_event(&mut self, limit: Duration) -> bool {
        self.with(|iface| iface.event_fd().is_some_and(|fd| readable(fd, limit)))
    }

    /// Serves the control descriptor, if it is readable.
    pub fn control(&mut self) {
        let seen = self.seen.clone();
        if matches!(self.driver, Driver::Bare(_)) && self.wants_control() {
            self.with(|iface| iface.control(&mut *seen.borrow_mut()));
        }
    }

    pub fn progress(&mut self) -> usize {
        match &mut self.driver {
            Driver::Bare(iface) => iface.progress(&mut *self.seen.borrow_mut()),
            Driver::Worker(worker, _) => worker.progress().unwrap(),
        }
    }

    /// One turn of control and progress. True if progress did anything.
    pub fn step(&mut self) -> bool {
        self.control();
        self.progress() > 0
    }

    pub fn arm(&mut self) -> Armed {
        self.with(|iface| iface.arm(true))
    }

    pub fn close(&mut self, ep: EpId) {
        self.seen().eps.remove(&ep);
        match &mut self.driver {
            Driver::Bare(iface) => iface.close(ep),
            Driver::Worker(worker, iface) => worker.close(*iface, ep).unwrap(),
        }
    }

    /// Closes `ep`, on a node without a worker. The token gives the count of writes in doubt.
    pub fn sever(&mut self, ep: EpId) -> Token {
        self.seen().eps.remove(&ep);
        self.try_post(|iface, token| Ok(iface.sever(ep, token))).unwrap()
    }

    /// Tries an operation once, under a new token that uses all 64 bits.
    pub fn try_post(
        &mut self,
        op: impl FnOnce(&mut dyn Iface, Token) -> Result<Posted, Refused>,
    ) -> Result<Token, Refused> {
        self.seen().tokens += 1;
        let token = Token(self.seen().tokens.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        match self.with(|iface| op(iface, token))? {
            Posted::Done(value) => _ = self.seen().completed.insert(token, Ok(value)),
            Posted::Pending => _ = self.seen().in_flight.insert(token),
        }
        Ok(token)
    }
}
