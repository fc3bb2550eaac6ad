//! Making and ending endpoints, and the packets that carry no message.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use smallvec::SmallVec;
use ucs::{Result, Span};
use zerocopy::IntoBytes;

use super::{
    iface::{Datagram, Endpoint, Stage},
    link::{Control, Header, Hello, Kind, Link, Route},
    outbox::CONTROL_SIZE,
    rma::Flushes,
};
use crate::{
    EpId, Event, Flow, Identity, Peer, Sink,
    direct::queue::{Address, Destination},
    iface::closed,
    verbs,
    verbs::Packet,
};

/// Connects that are remembered beyond one for each endpoint, so that a late copy of one makes no
/// second endpoint.
const REMEMBERED: usize = 1 << 10;
/// How long dropping an interface waits for its last packets to leave.
const LAST_WORDS: Duration = Duration::from_millis(100);

/// Who may connect, and who has.
pub struct Admissions {
    identity: Identity,
    /// This host and process.
    name: String,
    generation: u16,
    granted: HashMap<u64, Route>,
    oldest_first: VecDeque<u64>,
    /// The user has yet to be told that buffers are short.
    shortage: bool,
    /// The interface is being dropped.
    leaving: bool,
}

impl Admissions {
    pub fn new(identity: &Identity, shortage: bool) -> Result<Self> {
        Ok(Self {
            identity: *identity,
            name: format!("{} pid {}", ucs::log::host_name(), std::process::id()),
            generation: ucs::random()?,
            granted: HashMap::new(),
            oldest_first: VecDeque::new(),
            shortage,
            leaving: false,
        })
    }

    /// What follows the fixed part of a packet.
    pub fn tail(
        &self,
        kind: Kind,
        address: &Address,
        hello: Option<&Hello>,
    ) -> SmallVec<[u8; CONTROL_SIZE - Control::SIZE]> {
        let mut tail = SmallVec::new();
        if kind != Kind::Status {
            tail.extend_from_slice(address.as_bytes());
        }
        if let (Kind::Connect, Some(hello)) = (kind, hello) {
            tail.extend_from_slice(hello.as_bytes());
            tail.extend_from_slice(self.name.as_bytes());
        }
        tail
    }

    fn is_for_us(&self, hello: &Hello) -> bool {
        // In constant time, so that a refusal tells nothing about the secret.
        let pairs = hello.secret.iter().zip(self.identity.secret);
        pairs.fold(0, |differ, (a, b)| differ | (a ^ b)) == 0 && hello.worker == self.identity.id
    }

    fn remember(&mut self, nonce: u64, route: Route, endpoints: usize) {
        self.granted.insert(nonce, route);
        self.oldest_first.push_back(nonce);
        while self.oldest_first.len() > REMEMBERED + endpoints {
            self.oldest_first.pop_front().map(|nonce| self.granted.remove(&nonce));
        }
    }
}

impl<const RELIABLE: bool> Datagram<RELIABLE> {
    pub fn start_connect(&mut self, peer: Peer<'_>) -> Result<EpId> {
        self.broken.clone().map_or(Ok(()), Err)?;
        let address = Address::parse(peer.address)?;
        let to = self.out.destination(&address)?;
        let (Identity { id, secret }, nonce) = (*peer.identity, ucs::random::<u64>()?);
        let link = Link::connect(self.config, self.next_route(), self.clock.now());
        let unresolved = to.is_none().then_some(address);
        let to = to.unwrap_or_else(Destination::unresolved);
        let slot = self.add(link, to, format!("{} ({address})", peer.name));
        self.endpoints[slot as usize].unresolved = unresolved;
        self.endpoints[slot as usize].hello =
            Some(Hello { worker: id.into(), secret, nonce: nonce.into() });
        self.settle(slot);
        Ok(EpId(slot))
    }

    fn next_route(&mut self) -> Route {
        let generation = &mut self.admissions.generation;
        *generation = generation.checked_add(1).unwrap_or(1);
        Route { slot: self.endpoints.vacant_key() as u32, generation: *generation }
    }

    fn add(&mut self, link: Link<Packet>, to: Destination, peer: String) -> u32 {
        if std::mem::take(&mut self.admissions.shortage) {
            let (device, count) = (&self.out.queue.port.name, self.inbox.count());
            let remedy = verbs::memlock_remedy();
            ucs::log!(
                Warn,
                "{} on {device} has only {count} receive buffers; {remedy}",
                Self::NAME
            );
        }
        let slot = self.endpoints.insert(Endpoint {
            link,
            to,
            unresolved: None,
            stage: Stage::InUse,
            peer,
            hello: None,
            fault: None,
            flushes: Flushes::default(),
            timed: false,
            unsettled: false,
            contends: false,
            controls: 0,
            completions: 0,
            writes: Default::default(),
            severed: None,
            has_other_path: false,
            watchdog: None,
        });
        self.inbox.expect(self.endpoints.len());
        self.plan_sweep(self.clock.now());
        slot as u32
    }

    pub fn on_control(&mut self, header: &Header, rest: Span<'_>, sink: &mut dyn Sink) {
        let Some((mut control, tail)) = Control::read(header, rest) else { return };
        let sender = tail.read::<Address>();
        if control.kind == Kind::Connect {
            let Some((address, tail)) = sender else { return };
            let Some((hello, name)) = tail.read::<Hello>() else { return };
            if !self.admissions.is_for_us(&hello) || self.admissions.leaving {
                return self.answer(&control, Kind::Refuse, &address);
            }
            match self.admissions.granted.get(&hello.nonce.get()) {
                Some(&route) => control.to = route,
                None => return self.accept(&control, (&address, &hello, name), sink),
            }
        }
        let now = self.clock.now();
        let known = self.find(control.to).filter(|it| it.unresolved.is_none()).map(|endpoint| {
            endpoint.link.on_control(&control, now);
            endpoint.link.is_in_touch()
        });
        if known.is_some() {
            self.deliver_held(control.to.slot, sink);
        }
        let unknown = known != Some(true) && matches!(control.kind, Kind::Connect | Kind::Poll);
        if let Some((address, _)) = sender.filter(|_| unknown || control.kind == Kind::Close) {
            self.answer(&control, Kind::Reset, &address);
        }
    }

    fn accept(
        &mut self,
        connect: &Control,
        (address, hello, name): (&Address, &Hello, Span<'_>),
        sink: &mut dyn Sink,
    ) {
        let name = ucs::log::one_line(String::from_utf8_lossy(&name.take(CONTROL_SIZE).to_vec()));
        let to = match self.out.destination(address) {
            Ok(Some(to)) => to,
            // The peer asks again.
            Ok(None) => return,
            Err(error) => {
                // With no way back, the peer can only time out. Its further tries go unlogged.
                self.admissions.remember(hello.nonce.get(), Route::default(), self.endpoints.len());
                return ucs::log!(Warn, "{} cannot accept {name}: {error}", Self::NAME);
            }
        };
        let route = self.next_route();
        let link = Link::accept(self.config, route, connect, self.clock.now());
        self.add(link, to, format!("{name} ({address})"));
        self.admissions.remember(hello.nonce.get(), route, self.endpoints.len());
        sink.event(Event::Accepted(EpId(route.slot)));
        self.settle(route.slot);
    }

    /// Answers without an endpoint. If there is no room, the peer asks again.
    fn answer(&mut self, request: &Control, kind: Kind, address: &Address) {
        if let Ok(Some(to)) = self.out.destination(address)
            && self.out.make_ready_for_control()
        {
            self.out.send_control(&request.answer(kind), &[], &to, Route::default());
        }
    }

    pub fn close_endpoint(&mut self, slot: u32) {
        let Some(endpoint) = self.endpoints.get_mut(slot as usize) else { return };
        self.out.uncork();
        endpoint.link.close();
        if self.broken.is_some() {
            endpoint.link.fail(super::link::End::Device);
        }
        endpoint.link.tx.free_all(|packet| self.out.messages.release(packet));
        self.events.retain(|event| !matches!(event, Event::Failed(ep, _) if ep.0 == slot));
        endpoint.flushes.fail(&closed(), &mut self.events);
        (endpoint.stage, endpoint.watchdog) = (Stage::Closed, None);
        self.settle(slot);
    }
}

struct Deaf;

impl Sink for Deaf {
    fn am(&mut self, _: EpId, _: u8, _: Span<'_>) -> Flow {
        Flow::More
    }

    fn event(&mut self, _: Event) {}
}

impl<const RELIABLE: bool> Drop for Datagram<RELIABLE> {
    /// Tells the peers, who would otherwise wait for the timeout. Nobody stays to hear their
    /// answers, so on UD they are told more than once.
    fn drop(&mut self) {
        if self.out.queue.port.hca.is_inherited() {
            return;
        }
        self.admissions.leaving = true;
        let deadline = self.clock.now() + LAST_WORDS;
        for _copy in 0..if RELIABLE { 1 } else { 4 } {
            self.slots().into_iter().for_each(|slot| self.close_endpoint(slot));
            while self.broken.is_none()
                && !(self.unsettled.is_empty() && self.out.controls.is_idle())
            {
                // The turn comes first: the time may have passed while this thread did not run.
                let count = self.turn(&mut Deaf);
                if self.clock.now() >= deadline {
                    break;
                }
                if count == 0 {
                    std::thread::sleep(Duration::from_micros(20));
                }
            }
        }
    }
}
