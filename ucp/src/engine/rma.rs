//! Starting puts, gets and atomics, by the shortest of three paths: loads and stores on mapped
//! memory, the main lane's own operations, or messages that the target serves.

use ucs::{Error, Result, Span, Status};
use uct::{Access as Rights, Atomic, AtomicOp, Caps, LocalKey, Refused, Remote, Rkey, Width};

use super::{
    Key, State,
    conn::Conn,
    flush::Path,
    op::{Kind, Op, done_now, token, track},
    port::{Ports, piece_of},
    pump::Step,
    receive::Matched,
    wire::{self, Amo, Breach, Get, Place},
};
use crate::{
    memory,
    raw::{Done, EndpointId, Posted, RemoteKey, Source, Target, Ticket},
};

enum What {
    Put(Source),
    Get(Target),
    Atomic { atomic: Atomic, fetch: bool },
}

/// A put, get or atomic that could not finish in its call.
pub struct Access {
    what: What,
    key: RemoteKey,
    address: u64,
    done: usize,
    /// The registration of its buffer, if it goes without a copy.
    zcopy: Option<LocalKey>,
    /// The path on which it waits for data.
    pub reading: Option<Path>,
    pub fetched: u64,
}

impl What {
    #[inline(always)]
    fn needs(&self) -> (usize, Rights) {
        match self {
            Self::Put(source) => (source.len(), Rights::REMOTE_WRITE),
            Self::Get(target) => (target.capacity(), Rights::REMOTE_READ),
            Self::Atomic { atomic, .. } => (atomic.width.bytes(), Rights::REMOTE_ATOMIC),
        }
    }

    /// What the lane must offer to do it by itself.
    #[inline(always)]
    fn caps(&self) -> Caps {
        match self {
            Self::Put(_) => Caps::PUT_BCOPY,
            Self::Get(target) if target.is_contiguous() => Caps::GET_BCOPY,
            Self::Get(_) => Caps::all(),
            Self::Atomic { atomic, .. } => atomic_caps(*atomic),
        }
    }

    /// Does it on mapped memory. `None` if the window does not allow it.
    #[inline(always)]
    fn on_window(&mut self, key: &RemoteKey, address: u64) -> Option<u64> {
        let window = key.window()?;
        match self {
            Self::Put(source) => source.read(0, window.target(address, source.len())?),
            Self::Get(target) => target.write(0, window.source(address, target.capacity())?),
            Self::Atomic { atomic, .. } => return window.atomic(address, *atomic),
        }
        Some(0)
    }

    #[inline(always)]
    fn finish(self, value: u64, done: &mut Done) {
        done.value = value;
        if let Self::Get(target) = self {
            (done.len, done.staged) = (target.capacity(), target.into_staged());
        }
    }
}

/// Every party must use the processor's atomics, or ones that agree with them.
fn atomic_caps(atomic: Atomic) -> Caps {
    let basic =
        atomic.width == Width::U64 && matches!(atomic.op, AtomicOp::Add | AtomicOp::CompareSwap);
    Caps::ATOMIC_CPU | if basic { Caps::ATOMIC_BASIC } else { Caps::ATOMIC_ALL }
}

impl Access {
    pub fn finish(self, done: &mut Done) {
        self.what.finish(self.fetched, done);
    }
}

pub fn refused() -> Error {
    Error::new(Status::RemoteAccess, "the peer has refused an access: its key is stale or wrong")
        .with_remedy("keep memory mapped for as long as peers use its key")
}

impl Conn {
    /// The key for the main lane, if that offers `caps`.
    #[inline(always)]
    fn native<'a>(&self, key: &'a RemoteKey, caps: Caps) -> Option<&'a Rkey> {
        let rail = self.rails.first()?;
        let offered = rail.direct
            | if rail.direct.contains(Caps::ATOMIC_ALL) {
                Caps::ATOMIC_BASIC
            } else {
                Caps::empty()
            };
        offered.contains(caps).then(|| key.native(rail.lane.remote))?
    }

    #[inline(always)]
    fn path(&self, key: &RemoteKey, caps: Caps) -> Path {
        if self.native(key, caps).is_some() { Path::Native } else { Path::Emulated }
    }

    /// Puts a copy of `data`: with `whole` all of it or nothing, and otherwise a first piece.
    #[inline]
    fn put_copy(
        &mut self,
        ports: &mut Ports,
        key: &RemoteKey,
        address: u64,
        data: Span<'_>,
        whole: bool,
    ) -> Result<usize, Refused> {
        let (link, limits) = (self.main, ports.attr(self.main.iface).limits);
        let Some(rkey) = self.native(key, Caps::PUT_BCOPY) else {
            let fits = size_of::<Place>() + data.len() <= limits.am_bcopy;
            (fits || !whole).then_some(()).ok_or(Refused::Full)?;
            let (place, len) = (Place { region: key.0.region, address }, data.len());
            let room = if whole { len..=len } else { piece_of(len) };
            let count = ports.send(link, wire::PUT, &place, room, |room| _ = room.put(data))?;
            self.rma.wrote(Path::Emulated);
            return Ok(count);
        };
        let (iface, to) = (ports.iface(link.iface)?, Remote { address, key: rkey });
        match data.len() {
            len if len <= limits.put_short => iface.put_short(link.ep, data, to)?,
            len if len > limits.put_bcopy && whole => return Err(Refused::Full),
            _ => iface.put_bcopy(link.ep, data.take(limits.put_bcopy), to)?,
        }
        self.rma.wrote(Path::Native);
        Ok(data.len().min(limits.put_bcopy.max(limits.put_short)))
    }
}

impl State {
    pub fn check_key(&self, id: EndpointId, key: &RemoteKey) -> Result<()> {
        self.route(id)?;
        match &self.endpoints[id.0].peer {
            Some(peer) if peer.context != key.0.context => {
                let cause = format!(
                    "the key is not from this endpoint's peer {peer}, or from before it restarted"
                );
                Err(Error::new(Status::InvalidParam, cause))
            }
            _ => Ok(()),
        }
    }

    /// Whether an access to mapped memory may pass whatever the endpoint has pending.
    #[inline(always)]
    fn may_touch(&self, id: EndpointId) -> bool {
        let conn = self.endpoints.get(id.0).and_then(|endpoint| self.conns.get(endpoint.route));
        conn.is_some_and(|conn| !conn.rma.fenced && conn.rma.queued == 0)
    }

    #[inline(always)]
    pub fn put_quick(
        &mut self,
        id: EndpointId,
        key: &RemoteKey,
        address: u64,
        data: Span<'_>,
    ) -> bool {
        match key.window() {
            Some(window) => {
                self.may_touch(id)
                    && window.target(address, data.len()).map(|room| room.put(data)).is_some()
            }
            None => self.put_quick_on_lane(id, key, address, data),
        }
    }

    #[inline(never)]
    fn put_quick_on_lane(
        &mut self,
        id: EndpointId,
        key: &RemoteKey,
        address: u64,
        data: Span<'_>,
    ) -> bool {
        if !key.allows(address, data.len(), Rights::REMOTE_WRITE) || data.is_empty() {
            return false;
        }
        if self.bypass(id, key, address, data) {
            return true;
        }
        let sent = self.send_quick(id, data.len(), |ports, conn| {
            let clear = !conn.needs_barrier(Some(conn.path(key, Caps::PUT_BCOPY)));
            (clear && data.len() < conn.protocols.rma_zcopy).then_some(()).ok_or(Refused::Full)?;
            conn.put_copy(ports, key, address, data, true).map(drop)
        });
        if sent {
            self.touch(self.endpoints[id.0].conn);
        }
        sent
    }

    pub fn put(
        &mut self,
        id: EndpointId,
        key: &RemoteKey,
        to: u64,
        source: Source,
        ticket: Ticket,
    ) -> Result<Posted> {
        if source.whole().is_some_and(|data| self.put_quick(id, key, to, data)) {
            return done_now(ticket);
        }
        self.access(id, key, to, What::Put(source), ticket)
    }

    #[inline]
    pub fn get(
        &mut self,
        id: EndpointId,
        key: &RemoteKey,
        from: u64,
        target: Target,
        ticket: Ticket,
    ) -> Result<Posted> {
        self.access(id, key, from, What::Get(target), ticket)
    }

    #[inline]
    pub fn atomic(
        &mut self,
        id: EndpointId,
        key: &RemoteKey,
        at: u64,
        atomic: Atomic,
        fetch: bool,
        ticket: Ticket,
    ) -> Result<Posted> {
        self.access(id, key, at, What::Atomic { atomic, fetch }, ticket)
    }

    #[inline(always)]
    fn access(
        &mut self,
        id: EndpointId,
        key: &RemoteKey,
        address: u64,
        mut what: What,
        ticket: Ticket,
    ) -> Result<Posted> {
        if self.may_touch(id)
            && let Some(value) = what.on_window(key, address)
        {
            let mut done = Done::new(ticket, None);
            what.finish(value, &mut done);
            return Ok(Posted::Done(done));
        }
        self.queue_access(id, key, address, what, ticket)
    }

    #[inline(never)]
    fn queue_access(
        &mut self,
        id: EndpointId,
        key: &RemoteKey,
        address: u64,
        what: What,
        ticket: Ticket,
    ) -> Result<Posted> {
        let (conn_key, (len, rights)) = (self.route(id)?, what.needs());
        if len == 0 {
            let mut done = Done::new(ticket, None);
            what.finish(0, &mut done);
            return Ok(Posted::Done(done));
        }
        if !key.allows(address, len, rights) {
            return Err(key.refusal(address, len, rights));
        }
        if rights == Rights::REMOTE_ATOMIC && !address.is_multiple_of(len as u64) {
            let cause =
                format!("an atomic of {len} bytes at {address:#x} is not aligned to its size");
            return Err(Error::new(Status::InvalidParam, cause));
        }
        let conn = &mut self.conns[conn_key];
        let path = (conn.is_ready() && key.window().is_none()).then(|| conn.path(key, what.caps()));
        if conn.needs_barrier(path) {
            self.barrier(conn_key);
        }
        self.conns[conn_key].rma.queued += 1;
        let leaving = if rights == Rights::REMOTE_WRITE { len } else { 0 };
        let access = Access {
            what,
            key: key.clone(),
            address,
            done: 0,
            zcopy: None,
            reading: None,
            fetched: 0,
        };
        self.post(Op::new(Kind::Access(access), ticket, conn_key, id.0), leaving)
    }

    pub(super) fn step_access(&mut self, conn_key: Key, key: Key) -> Result<Step, Refused> {
        let (conn, op) = (&mut self.conns[conn_key], &mut self.ops[key]);
        let Kind::Access(access) = &mut op.kind else { return Err(Refused::Invalid) };
        if let Some(value) = access.what.on_window(&access.key, access.address) {
            access.fetched = value;
            return Ok(Step::Finished);
        }
        let (link, address) = (conn.main, access.address.wrapping_add(access.done as u64));
        let (len, limits) = (access.what.needs().0, self.ports.attr(link.iface).limits);
        let native =
            conn.native(&access.key, access.what.caps()).map(|key| Remote { address, key });
        let place = Place { region: access.key.0.region, address };
        if native.is_some()
            && !op.started
            && access.zcopy.is_none()
            && len >= conn.protocols.rma_zcopy
        {
            let (buffer, rights, cap) = match &mut access.what {
                What::Put(source) => {
                    (source.whole().map(Span::as_ptr), Rights::empty(), Caps::PUT_ZCOPY)
                }
                What::Get(target) => (
                    target.whole().map(|it| it.as_ptr().cast_const()),
                    Rights::LOCAL_WRITE,
                    Caps::GET_ZCOPY,
                ),
                What::Atomic { .. } => (None, Rights::empty(), Caps::empty()),
            };
            access.zcopy =
                buffer.filter(|_| conn.rails[0].direct.contains(cap)).and_then(|buffer| {
                    if self.context.0.domains[usize::from(link.iface)].attr.pins {
                        op.pins.push(memory::register(
                            &self.context,
                            link.iface,
                            buffer,
                            len,
                            rights,
                        )?);
                    }
                    Some(op.pins.last().map_or(LocalKey::default(), |memory| memory.local_key()))
                });
        }
        let mut reads = None;
        access.done += match (&mut access.what, native, access.zcopy) {
            (What::Put(source), Some(to), Some(local)) => {
                let data = source
                    .whole()
                    .ok_or(Refused::Invalid)?
                    .skip(access.done)
                    .take(limits.put_zcopy);
                track(
                    &mut op.tokens,
                    self.ports.iface(link.iface)?.put_zcopy(link.ep, data, local, to, token(key)),
                )?;
                conn.rma.wrote(Path::Native);
                data.len()
            }
            (What::Put(source), ..) => conn.put_copy(
                &mut self.ports,
                &access.key,
                address,
                source.piece(access.done),
                false,
            )?,
            (What::Get(target), Some(from), zcopy) => {
                let most = if zcopy.is_some() { limits.get_zcopy } else { limits.get_bcopy };
                let room = target.whole().ok_or(Refused::Invalid)?.skip(access.done).take(most);
                let (count, iface) = (room.len(), self.ports.iface(link.iface)?);
                let posted = match zcopy {
                    Some(local) => iface.get_zcopy(link.ep, room, local, from, token(key)),
                    None => iface.get_bcopy(link.ep, room, from, token(key)),
                };
                track(&mut op.tokens, posted)?;
                reads = Some(Path::Native);
                count
            }
            (What::Get(target), None, _) => {
                conn.rma.may_ask()?;
                self.ports.send_whole(
                    link,
                    wire::GET,
                    &Get { place, len: len as u64, op: key.bits() },
                    Span::EMPTY,
                )?;
                // From here on it is a receive of the target's data frames.
                let target = std::mem::replace(target, Target::list(Vec::new()));
                op.kind =
                    Kind::Receive(Matched { is_get: true, ..Matched::new(target, 0, len, len) });
                op.started = true;
                conn.rma.reading[Path::Emulated as usize] += 1;
                return Ok(Step::Parked);
            }
            (&mut What::Atomic { atomic, fetch }, at, _) => {
                let path = if let Some(at) = at {
                    let posted = self.ports.iface(link.iface)?.atomic(
                        link.ep,
                        atomic,
                        at,
                        fetch.then(|| token(key)),
                    );
                    access.fetched = track(&mut op.tokens, posted)?.unwrap_or(0);
                    Path::Native
                } else {
                    if fetch {
                        conn.rma.may_ask()?;
                    }
                    let (Atomic { value, compare, .. }, id) =
                        (atomic, if fetch { key.bits() } else { 0 });
                    let frame = Amo {
                        place,
                        value,
                        compare,
                        op: id,
                        code: atomic.op as u32,
                        width: len as u32,
                    };
                    self.ports.send_whole(link, wire::ATOMIC, &frame, Span::EMPTY)?;
                    op.waits += u32::from(fetch);
                    Path::Emulated
                };
                if fetch {
                    reads = Some(path)
                } else {
                    conn.rma.wrote(path)
                }
                len
            }
        };
        if let (Some(path), None) = (reads, access.reading) {
            access.reading = Some(path);
            conn.rma.reading[path as usize] += 1;
        }
        op.started = true;
        Step::finished_if(access.done == len)
    }

    /// The target's answer to an emulated atomic, or with `None` its refusal of that or a get.
    pub(super) fn on_fetched(
        &mut self,
        conn: Key,
        id: u64,
        value: Option<u64>,
    ) -> Result<(), Breach> {
        match (self.op_named(conn, id), value) {
            (
                Some((
                    key,
                    Op {
                        kind: Kind::Access(access @ Access { reading: Some(Path::Emulated), .. }),
                        ..
                    },
                )),
                Some(value),
            ) => {
                access.fetched = value;
                self.release(key);
            }
            (
                Some((
                    key,
                    Op {
                        kind:
                            Kind::Access(Access { reading: Some(Path::Emulated), .. })
                            | Kind::Receive(Matched { is_get: true, .. }),
                        ..
                    },
                )),
                None,
            ) => {
                self.abort(key, Some(refused()));
            }
            _ => return Err("an answer to no get or atomic"),
        }
        Ok(())
    }
}
