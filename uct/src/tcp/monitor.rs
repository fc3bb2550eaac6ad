//! Watches the paths of one interface: its own link and addresses, and the hosts that owe it an
//! answer. While nothing fails, it looks only at sockets that were written to lately.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use ucs::{Clock, Error, Status, engine::Seat};

use super::{
    address::{Binding, DeviceConfig},
    conn::Conn,
    device::Interface,
    liveness::{Timing, local_ip},
    netlink::{self, Subscription},
};
use crate::{EpId, socket::Connector};

/// How soon the host's interfaces are listed again, if that has failed or no watch tells when.
const RELIST_AFTER: Duration = Duration::from_secs(1);

/// What has become of one of our addresses.
enum Loss {
    /// Its link is down, and may come back.
    Link(Error),
    Address(Error),
}

pub(super) struct Monitor {
    /// As it was when the device was opened.
    config: Arc<DeviceConfig>,
    timing: Timing,
    /// The checks to come. An entry holds only while its socket has the same time.
    checks: BTreeSet<(Duration, EpId)>,
    /// The patience of calls that are under way.
    calls: HashMap<EpId, Duration>,
    watch: Option<Subscription>,
    /// The host's interfaces. There is no need of them on loopback.
    listing: Option<Arc<[Interface]>>,
    /// When they may be listed again without news.
    relist_at: Duration,
    /// Whether to compare the endpoints with them even without news.
    is_stale: bool,
}

impl Monitor {
    pub fn new(config: &Arc<DeviceConfig>, seat: &Seat) -> Self {
        let watch = (!config.is_loopback()).then(|| Subscription::new(config.network, seat));
        Self {
            config: Arc::clone(config),
            timing: Timing::new(config.keepalive, config.outage_limit),
            checks: BTreeSet::new(),
            calls: HashMap::new(),
            watch: watch.flatten(),
            listing: None,
            relist_at: Duration::ZERO,
            is_stale: false,
        }
    }

    /// Lists the host's interfaces, and gives the device as it is now.
    pub fn survey(&mut self, known: &Arc<DeviceConfig>) -> Option<Arc<DeviceConfig>> {
        let (config, families) = (&self.config, self.config.families);
        self.listing = Some(match &self.watch {
            _ if config.is_loopback() => return None,
            Some(watch) => watch.list(families, |all| config.find(all).map(Interface::index))?,
            None => netlink::list(config.network, families)?,
        });
        Some(known.updated(self.listing.as_deref()?))
    }

    /// Why the device is of no use for now.
    pub fn link_fault(&self) -> Option<Error> {
        self.config.find(self.listing.as_deref()?)?.fault()
    }

    fn loss(&self, local: IpAddr) -> Option<Loss> {
        let all = self.listing.as_deref()?;
        let has_it = |it: &&Interface| it.nets.iter().any(|net| net.ip == local);
        match self.config.find(all).filter(has_it).or_else(|| all.iter().find(has_it)) {
            Some(interface) => interface.fault().map(Loss::Link),
            None => Some(Loss::Address(self.link_fault().unwrap_or_else(|| {
                Error::new(Status::NoDevice, format!("this host no longer has the address {local}"))
            }))),
        }
    }

    /// Notes that bytes have been written to a socket.
    #[inline(always)]
    pub fn sent(&mut self, ep: EpId, conn: &mut Conn, connector: &mut Connector) {
        if conn.liveness.due.is_none() {
            self.schedule(ep, conn, connector);
        }
    }

    #[cold]
    fn schedule(&mut self, ep: EpId, conn: &mut Conn, connector: &mut Connector) {
        let due = conn.liveness.next_check(Clock::default().now(), self.timing);
        conn.liveness.due = Some(due);
        self.checks.insert((due, ep));
        connector.remind_by(due);
    }

    /// Notes a new call. Without a watch, that is the moment to look at the links.
    pub fn called(&mut self, connector: &mut Connector) {
        if self.watch.is_none() && !self.config.is_loopback() {
            self.is_stale = true;
            connector.remind_by(self.relist_at);
        }
    }

    /// Takes up a socket that has just connected.
    pub fn adopt(&mut self, ep: EpId, conn: &mut Conn, connector: &mut Connector) {
        if let Some(patience) = self.calls.remove(&ep) {
            let _hasty_probes_serve_too = self.config.keep_alive(&conn.wire.socket);
            conn.liveness.set_patience(&conn.wire.socket, patience);
        }
        self.doubt(conn.liveness.local, connector);
        // Keepalive rests until the greeting is acknowledged.
        self.schedule(ep, conn, connector);
    }

    /// `conn` is the endpoint's socket, unless its call is still under way.
    pub fn set_patience(
        &mut self,
        (ep, conn): (EpId, Option<&mut Conn>),
        patience: Duration,
        connector: &mut Connector,
    ) {
        let local = if let Some(conn) = conn {
            conn.liveness.set_patience(&conn.wire.socket, patience);
            self.schedule(ep, conn, connector);
            conn.liveness.local
        } else {
            self.calls.insert(ep, patience);
            connector.set_patience(ep, patience).and_then(local_ip)
        };
        self.doubt(local, connector);
    }

    /// Asks for a review if `local` is lost, as far as we know. News to the contrary may be unread.
    fn doubt(&mut self, local: Option<IpAddr>, connector: &mut Connector) {
        if local.and_then(|it| self.loss(it)).is_some() {
            self.is_stale = true;
            connector.remind_by(Duration::ZERO);
        }
    }

    /// Gives the error of a call that has failed its final status.
    pub fn call_failed(&mut self, ep: EpId, error: Error) -> Error {
        let is_silence = self.calls.remove(&ep).is_some() && error.status() == Status::TimedOut;
        self.link_fault().filter(|_| is_silence).unwrap_or(error)
    }

    pub fn close(&mut self, ep: EpId) {
        self.calls.remove(&ep);
    }

    /// Whether to review although the connector has not reminded.
    pub fn has_news(&self) -> bool {
        self.watch.as_ref().is_some_and(Subscription::was_told)
    }

    /// Does what is due, and returns the sockets that it has found broken.
    pub fn review(
        &mut self,
        conns: &mut [Option<Box<Conn>>],
        connector: &mut Connector,
        binding: &mut Binding,
    ) -> Vec<EpId> {
        let (now, mut broken) = (Clock::default().now(), Vec::new());
        let has_news = match &self.watch {
            Some(watch) => watch.take_news(),
            None => now >= self.relist_at,
        };
        if (self.is_stale || has_news) && !self.config.is_loopback() {
            let config = self.survey(binding.config());
            if config.is_some() {
                self.end_calls(connector);
                broken = self.end_sockets(conns);
            }
            self.relist_at = now + RELIST_AFTER;
            self.is_stale = !config.is_some_and(|config| binding.follow(config, connector));
            if self.is_stale {
                connector.remind_by(self.relist_at);
            }
        }
        while let Some(&(due, ep)) = self.checks.first().filter(|(due, _)| *due <= now) {
            self.checks.pop_first();
            let conn = conns.get_mut(ep.0 as usize).and_then(Option::as_mut);
            let Some(conn) = conn.filter(|conn| conn.liveness.due == Some(due)) else { continue };
            conn.liveness.due = None;
            match conn.liveness.check((&conn.wire.socket, &conn.name), now, self.timing) {
                Ok(true) => self.schedule(ep, conn, connector),
                Ok(false) => {}
                Err(error) => _ = (conn.abort(error), broken.push(ep)),
            }
        }
        self.checks.first().inspect(|(due, _)| connector.remind_by(*due));
        broken
    }

    /// Breaks the sockets whose address is gone, and those with patience whose link is down.
    fn end_sockets(&self, conns: &mut [Option<Box<Conn>>]) -> Vec<EpId> {
        let end = |(ep, conn): (_, &mut Option<Box<Conn>>)| {
            let conn = conn.as_mut()?;
            match self.loss(conn.liveness.local?)? {
                Loss::Link(_) if !conn.liveness.has_patience() => return None,
                Loss::Link(error) | Loss::Address(error) => conn.abort(error),
            }
            Some(EpId(ep))
        };
        (0..).zip(conns).filter_map(end).collect()
    }

    /// Fails the calls that cannot succeed from the address that they have.
    fn end_calls(&mut self, connector: &mut Connector) {
        let verdict = |(ep, socket)| match (self.loss(local_ip(socket)?)?, self.calls.get(&ep)) {
            (Loss::Link(error) | Loss::Address(error), Some(_)) => Some((ep, error)),
            // With this status, the layer above calls again if it has no other path.
            (Loss::Address(error), None) => Some((ep, Error::new(Status::TimedOut, error.cause()))),
            (Loss::Link(_), None) => None,
        };
        for (ep, error) in connector.calls().filter_map(verdict).collect::<Vec<_>>() {
            connector.abort(ep, error);
        }
    }
}
