//! Puts, gets and atomics, at their initiator.

use std::sync::Arc;

use ucs::{Error, Key, Result, Span, Status};
use uct::{
    Access as Rights, Atomic, Caps, LocalKey, Memory, Posted, Refused, Remote, Rkey, Token,
    gpu::MemoryKind,
};
use wireup::Link;

use super::{Path, Peer, Rma, What, gpu, refused};
use crate::{
    conn::{Conn, Halt, Net, Op, OpId, Ports, Rail, RangeTokens, Step},
    event::{EndpointId, Events},
    memory::{self, Context, RemoteKey, Source},
    request::{Done, Ticket},
    transfer::{
        Plan, Ranges, Stripe, WINDOW, frame_room, pays_in_place, rails_for, rails_to_register,
        send_piece,
    },
    wire::{self, Amo, Data, Get, Place, Violation},
};

/// A put, get or atomic that could not finish in its call.
pub struct Access {
    what: What,
    key: RemoteKey,
    address: u64,
    may_stripe: bool,
    /// It is a copy between GPUs, and has no plan.
    is_copying: bool,
    /// Empty until its first step.
    plan: Plan<Way>,
    pins: Vec<Arc<Memory>>,
    /// The path on which it waits for data.
    reading: Option<Path>,
    /// What an emulated get has got, or the word that an atomic has fetched.
    got: u64,
}

struct Way {
    link: Link,
    /// The peer's domain, if the lane does it by itself.
    native: Option<u8>,
    local: Local,
}

/// How the lane reaches our buffer.
enum Local {
    Copied,
    Whole(LocalKey),
    Ranges(Box<Ranges>),
}

/// What a step works with.
struct Lane<'a> {
    context: &'a Context,
    events: &'a Events,
    ports: &'a mut Ports,
    conn: &'a mut Conn,
    tokens: &'a mut RangeTokens,
}

/// The key for a rail, if that offers `caps`.
#[inline]
fn native<'a>(rail: &Rail, key: &'a RemoteKey, caps: Caps) -> Option<&'a Rkey> {
    let basic =
        if rail.direct.contains(Caps::ATOMIC_ALL) { Caps::ATOMIC_BASIC } else { Caps::empty() };
    (rail.direct | basic).contains(caps).then(|| key.native(rail.lane.remote))?
}

#[inline]
fn path(conn: &Conn, key: &RemoteKey, caps: Caps) -> Path {
    if native(&conn.rails()[0], key, caps).is_some() { Path::Native } else { Path::Emulated }
}

/// Puts a copy of `data`, or if that is too long of its start. Returns how much.
#[inline]
fn put_copy(
    ports: &mut Ports,
    link: Link,
    data: Span<'_>,
    to: Remote<'_>,
) -> Result<usize, Refused> {
    let (limits, iface) = (ports.attr(link.iface).limits, ports.iface(link.iface)?);
    if data.len() <= limits.put_short {
        return iface.put_short(link.ep, data, to).map(|()| data.len());
    }
    let data = data.take(limits.put_bcopy);
    iface.put_bcopy(link.ep, data, to).map(|()| data.len())
}

impl Access {
    /// Deals it to the rails that can take it in the same way as the main lane.
    fn plan(&mut self, context: &Context, conn: &Conn, is_alone: bool) {
        let ((len, _), caps, from) =
            (self.what.needs(), self.what.caps(conn, &self.key), conn.protocols().rma_zcopy);
        let is_native = path(conn, &self.key, caps) == Path::Native;
        let (access, zcopy) = match self.what {
            What::Get(_) => (Rights::LOCAL_WRITE, Caps::GET_ZCOPY),
            _ => (Rights::empty(), Caps::PUT_ZCOPY),
        };
        let may_zcopy = is_native && len >= from.lasting;
        let whole = may_zcopy.then(|| self.what.piece(0)).filter(|piece| piece.1 == len);
        let mut most = if self.may_stripe { rails_for(len) } else { 1 };
        for (place, rail) in conn.rails().iter().enumerate() {
            let fits = || rail.has_messages && native(rail, &self.key, caps).is_some() == is_native;
            let Some(link) = rail.link.filter(|_| place == 0 || fits()) else { continue };
            let mut local = Local::Copied;
            if self.what.on_gpu().is_some() {
                let is_reached = context.0.domains[usize::from(link.iface)].seems_to_reach_gpus();
                let is_short_put = zcopy == Caps::PUT_ZCOPY && !may_zcopy && !is_reached;
                if is_native && rail.direct.contains(zcopy) && !is_short_put {
                    local =
                        Local::Ranges(Ranges::new(link.iface, access, from, rail.bandwidth).into());
                }
            } else if may_zcopy && rail.direct.contains(zcopy) {
                let lasting =
                    |(address, _)| memory::lasting(context, link.iface, (address, len, access));
                if !context.0.domains[usize::from(link.iface)].attr.pins {
                    local = whole.map_or(local, |_| Local::Whole(LocalKey::default()));
                } else if let Some(memory) = whole.and_then(lasting) {
                    local = Local::Whole(memory.local_key());
                    self.pins.push(memory);
                } else if pays_in_place((context, link.iface), (len, access, from), |at| {
                    self.what.piece(at)
                }) {
                    local =
                        Local::Ranges(Ranges::new(link.iface, access, from, rail.bandwidth).into());
                    most = most.min(rails_to_register(context, conn.rails(), len, from));
                }
            }
            let native = is_native.then_some(rail.lane.remote);
            self.plan.add(rail.bandwidth, Way { link, native, local });
            if self.plan.stripes().len() >= most {
                break;
            }
        }
        self.plan.deal(len);
        let is_alone = is_alone && self.what.on_gpu().is_none();
        for stripe in self.plan.stripes_mut() {
            if let Local::Ranges(ranges) = &mut stripe.way.local {
                ranges.cut(context, stripe.end - stripe.start, len, is_alone);
            }
        }
    }

    /// Posts the next range on each rail.
    fn step(
        &mut self,
        lane: Lane<'_>,
        peer: &mut Peer,
        op: &mut Op,
        id: OpId,
    ) -> Result<Step, Halt> {
        let Self { what, key, reading, got, .. } = self;
        let Lane { context, events, ports, conn, tokens } = lane;
        let (is_striped, mut is_slow) = (self.plan.stripes().len() > 1, false);
        let is_done = self.plan.step(|stripe: &mut Stripe<Way>| {
            let (link, offset, left) = (stripe.way.link, stripe.next, stripe.left());
            let (left, zcopy) = match &mut stripe.way.local {
                Local::Copied => (left, None),
                Local::Whole(key) => (left, Some(*key)),
                Local::Ranges(ranges) => {
                    if ranges.ready(offset).is_none() {
                        ranges.release(offset, what.writer(), || ());
                        ranges.has_room().then_some(()).ok_or(Refused::Full)?;
                    }
                    if ranges.ready(offset).is_none() && what.on_gpu().is_some() {
                        // What has been posted must travel meanwhile.
                        conn.cork(ports, false);
                        let wanted = offset..offset + left;
                        gpu::extend(ranges, what, ((context, link.iface), wanted), &peer.staged)?;
                    } else if ranges.ready(offset).is_none() {
                        let (address, len) = what.piece(offset);
                        // What has been posted must travel meanwhile.
                        let uncork = || _ = conn.cork(ports, false);
                        is_slow |=
                            ranges.extend(context, (offset, (address, len.min(left))), uncork);
                    }
                    ranges.ready(offset).ok_or(Refused::Invalid)?
                }
            };
            let on_gpu = match &stripe.way.local {
                Local::Ranges(ranges) => {
                    ranges.on_gpu().map(|it| (it.span(offset), it.room(offset)))
                }
                _ => None,
            };
            let (gpu_data, mut gpu_room) = on_gpu.unzip();
            let mut track =
                |op: &mut Op, post: &mut dyn FnMut(Token) -> Result<Posted, Refused>| {
                    let Local::Ranges(ranges) = &mut stripe.way.local else {
                        return op.track(post(id.token())).map(drop);
                    };
                    tokens.track((op, id), offset, post)?.then(|| ranges.on_posted(offset));
                    Ok(())
                };
            let (address, limits) =
                (self.address.wrapping_add(offset as u64), ports.attr(link.iface).limits);
            let remote =
                stripe.way.native.and_then(|it| key.native(it)).map(|key| Remote { address, key });
            let place = Place { region: key.0.region, address };
            let count = match (&mut *what, remote) {
                (What::Put(source), Some(to)) => match zcopy {
                    Some(local) => {
                        let data = gpu_data.unwrap_or_else(|| source.lasting_piece(offset));
                        let data = data.take(left.min(limits.put_zcopy));
                        let iface = ports.iface(link.iface)?;
                        track(op, &mut |token| iface.put_zcopy(link.ep, data, local, to, token))?;
                        data.len()
                    }
                    None if let Some(data) = gpu_data => put_copy(ports, link, data, to)?,
                    None => {
                        let most = left.min(limits.put_bcopy);
                        source.prepare(offset, most, events.owner_is_here())?.ok_or(Halt::Owner)?;
                        put_copy(ports, link, source.piece(offset).take(left), to)?
                    }
                },
                (What::Put(source), None) => {
                    let is_part = key.kind() != MemoryKind::Host
                        && frame_room(ports, link, size_of::<Place>(), left) < left;
                    let frame = if is_part { wire::PUT_PART } else { wire::PUT };
                    send_piece((ports, events), (link, frame, &place), source, offset, left)?
                }
                (What::Get(target), Some(from)) => {
                    let most =
                        left.min(if zcopy.is_some() { limits.get_zcopy } else { limits.get_bcopy });
                    let (iface, mut count) = (ports.iface(link.iface)?, 0);
                    track(op, &mut |token| {
                        let room = gpu_room.take().or_else(|| target.piece(offset));
                        let room = room.ok_or(Refused::Invalid)?.take(most);
                        count = room.len();
                        match zcopy {
                            Some(local) => iface.get_zcopy(link.ep, room, local, from, token),
                            None => iface.get_bcopy(link.ep, room, from, token),
                        }
                    })?;
                    count
                }
                (What::Get(target), None) => {
                    // A generic datatype asks for a range when it has unpacked the one before.
                    let count = if target.as_generic().is_some() { left.min(WINDOW) } else { left };
                    if offset > 0 && (*got < offset as u64 || events.has_unpacks()) {
                        return Err(Halt::Window);
                    }
                    peer.may_ask()?;
                    let get = Get {
                        place,
                        len: count as u64,
                        reply: Data { op: id.0, offset: offset as u64 },
                    };
                    ports.send_whole(link, wire::GET, &get, Span::EMPTY)?;
                    if offset == 0 {
                        op.expect();
                    }
                    count
                }
                (&mut What::Atomic { atomic, fetch }, Some(at)) => {
                    let posted = ports.iface(link.iface)?.atomic(
                        link.ep,
                        atomic,
                        at,
                        fetch.then(|| id.token()),
                    );
                    *got = op.track(posted)?.unwrap_or(0);
                    peer.has_atomics |= !fetch;
                    left
                }
                (&mut What::Atomic { atomic, fetch }, None) => {
                    if fetch {
                        peer.may_ask()?;
                    }
                    let (Atomic { value, compare, .. }, code, width) =
                        (atomic, atomic.op as u32, left as u32);
                    let amo = Amo {
                        place,
                        value,
                        compare,
                        op: if fetch { id.0 } else { 0 },
                        code,
                        width,
                    };
                    ports.send_whole(link, wire::ATOMIC, &amo, Span::EMPTY)?;
                    if fetch {
                        op.expect();
                    }
                    left
                }
            };
            let path = if remote.is_some() { Path::Native } else { Path::Emulated };
            if let What::Put(_) | What::Atomic { fetch: false, .. } = what {
                peer.written[path as usize] += 1;
                peer.written[Path::Striped as usize] += u64::from(is_striped);
            } else if reading.is_none() {
                peer.reading
                    [*reading.insert(if is_striped { Path::Striped } else { path }) as usize] += 1;
            }
            op.start();
            Ok(stripe.advance(count))
        })?;
        Ok(match (is_done, is_slow) {
            (true, _) => Step::Done,
            (_, true) => Step::Yields,
            _ => Step::Again,
        })
    }
}

impl Rma {
    /// A connection on which all travels as frames has moved, and has this main link now.
    pub fn relink(&mut self, conn: Key, link: Link) {
        self.accesses.change_all(conn, |it| {
            it.plan.stripes_mut().iter_mut().for_each(|it| it.way.link = link)
        });
    }

    /// Whether an access to mapped memory may pass whatever an endpoint has pending.
    #[inline]
    pub fn may_touch(&self, net: &Net, id: EndpointId) -> bool {
        net.endpoints.get(id.0).is_some_and(|endpoint| {
            endpoint.route() != Key::NONE
                && self.peers.get(endpoint.route()).is_none_or(|it| !it.is_fenced && it.queued == 0)
        })
    }

    /// Puts a copy of `data` now, or does nothing.
    #[inline]
    pub fn put_now(
        &mut self,
        (net, ports): (&mut Net, &mut Ports),
        id: EndpointId,
        key: &RemoteKey,
        address: u64,
        data: Span<'_>,
    ) -> bool {
        let Some(window) = key.window() else {
            return self.put_on_lane((net, ports), id, key, address, data).is_some();
        };
        self.may_touch(net, id)
            && window.target(address, data.len()).map(|room| room.put(data)).is_some()
    }

    #[inline(never)]
    fn put_on_lane(
        &mut self,
        (net, ports): (&mut Net, &mut Ports),
        id: EndpointId,
        key: &RemoteKey,
        address: u64,
        data: Span<'_>,
    ) -> Option<()> {
        let is_allowed = key.allows(address, data.len(), Rights::REMOTE_WRITE) && !data.is_empty();
        let route = net
            .endpoints
            .get(id.0)
            .map(|it| it.route())
            .filter(|it| is_allowed && *it != Key::NONE)?;
        let peer = self.peers.entry(route);
        if peer.bypass.has_budget() && peer.put_directly((net, ports, route), key, address, data) {
            return Some(());
        }
        let conn = net.conns.admitting(route, data.len())?;
        let (link, rkey) = (conn.main(), native(&conn.rails()[0], key, Caps::PUT_BCOPY));
        let (path, limits) = (
            if rkey.is_some() { Path::Native } else { Path::Emulated },
            ports.attr(link.iface).limits,
        );
        match rkey {
            _ if peer.needs_barrier(conn, Some(path)) => return None,
            Some(key)
                if data.len() < conn.protocols().rma_zcopy.fresh
                    && data.len() <= limits.put_bcopy.max(limits.put_short) =>
            {
                put_copy(ports, link, data, Remote { address, key }).ok()?;
            }
            None if size_of::<Place>() + data.len() <= limits.am_bcopy => ports
                .send_whole(link, wire::PUT, &Place { region: key.0.region, address }, data)
                .ok()?,
            _ => return None,
        }
        peer.written[path as usize] += 1;
        net.conns.touch(route);
        Some(())
    }

    /// Queues the barrier that a fence calls for before any access, since nothing else would tell
    /// a caller that only tries when the way is clear. True if there is one.
    pub fn settle_fence(&mut self, net: &mut Net, conn: Key, key: &RemoteKey) -> bool {
        let it = &net.conns[conn];
        let is_on_lane = it.is_ready() && key.window().is_none();
        let path =
            is_on_lane.then(|| path(it, key, Caps::PUT_BCOPY)).filter(|it| *it == Path::Native);
        let is_needed = self.peers.entry(conn).needs_barrier(it, path);
        is_needed.then(|| self.barrier(net, conn, path.is_some())).is_some()
    }

    /// Does an access on mapped memory, if it may. Otherwise it comes back.
    #[inline(always)]
    pub fn on_window(
        &self,
        net: &Net,
        id: EndpointId,
        key: &RemoteKey,
        address: u64,
        mut what: What,
    ) -> Result<Done, What> {
        match (key.window().is_some() && self.may_touch(net, id))
            .then(|| what.on_window(key, address))
        {
            Some(Some(Ok(value))) => Ok(what.done(value, None)),
            Some(Some(Err(error))) => Ok(Done::new(Some(error))),
            _ => Err(what),
        }
    }

    /// Checks an access, and makes it an operation, to which the caller gives its steps. One of no
    /// bytes ends here.
    pub fn add_access(
        &mut self,
        net: &mut Net,
        (id, ticket): (EndpointId, Ticket),
        (key, address): (&RemoteKey, u64),
        mut what: What,
    ) -> Result<Option<OpId>> {
        let (conn_key, (len, rights)) = (net.endpoints.route(id)?, what.needs());
        if len == 0 {
            net.events.complete(ticket, what.done(0, None));
            return Ok(None);
        } else if !key.allows(address, len, rights) {
            return Err(key.refusal(address, len, rights));
        } else if rights == Rights::REMOTE_ATOMIC && !address.is_multiple_of(len as u64) {
            let cause =
                format!("an atomic of {len} bytes at {address:#x} is not aligned to its size");
            return Err(Error::new(Status::InvalidParam, cause));
        } else if key.kind() != MemoryKind::Host {
            gpu::check_atomic(&what, key)?;
        }
        let (conn, is_put) = (&net.conns[conn_key], rights == Rights::REMOTE_WRITE);
        let may_be_copied = what.may_be_copied(conn, key);
        let path = (conn.is_ready() && key.window().is_none() && !may_be_copied)
            .then(|| path(conn, key, what.caps(conn, key)));
        // The answers to an emulated get come on the main lane, before that to a flush.
        let may_stripe = conn.rails().get(1).is_some_and(|rail| rail.has_messages)
            && rails_for(len) > 1
            && (path == Some(Path::Native)
                || (path.is_some()
                    && is_put
                    && key.kind() == MemoryKind::Host
                    && what.on_gpu().is_none()))
            && !what.is_generic();
        let path = path.filter(|_| !may_stripe);
        if self.peers.entry(conn_key).needs_barrier(conn, path) {
            self.barrier(net, conn_key, path.is_some());
        }
        let peer = self.peers.entry(conn_key);
        peer.queued += 1;
        let holds_messages = (may_stripe || may_be_copied) && is_put;
        peer.has_striped |= holds_messages;
        net.begin(conn_key, id.0);
        net.conns.touch(conn_key);
        let key = key.clone();
        let access = move || {
            let (plan, pins, reading, got) = Default::default();
            Access { what, key, address, may_stripe, is_copying: false, plan, pins, reading, got }
        };
        if holds_messages {
            net.conns[conn_key].set_fenced(true);
        }
        Ok(Some(self.accesses.add(Op::new(ticket, conn_key, id.0), access)))
    }

    pub fn step_access(
        &mut self,
        net: &mut Net,
        ports: &mut Ports,
        id: OpId,
    ) -> Result<Step, Refused> {
        let Some((op, access)) = self.accesses.live(id) else { return Ok(Step::Done) };
        let is_mapped = access.key.window().is_some();
        let step = if is_mapped && !net.events.owner_is_here() && access.what.is_generic() {
            Err(Halt::Owner)
        } else if is_mapped && let Some(result) = access.what.on_window(&access.key, access.address)
        {
            result.map(|value| access.got = value).map(|()| Step::Done).map_err(Halt::Failed)
        } else if access.plan.stripes().is_empty()
            && access.what.may_be_copied(&net.conns[op.conn()], &access.key)
            && gpu::copy(net, (op, id), &mut access.what, (&access.key, access.address))
        {
            access.is_copying = true;
            self.peers.entry(op.conn()).copying += 1;
            Ok(Step::Done)
        } else {
            let (context, conn) = (&net.context, &mut net.conns[op.conn()]);
            if access.plan.stripes().is_empty() {
                access.plan(context, conn, self.peers.entry(op.conn()).queued == 1);
            }
            let lane =
                Lane { context, events: &net.events, ports, conn, tokens: &mut net.range_tokens };
            access.step(lane, self.peers.entry(op.conn()), op, id)
        };
        let has_ended = match step {
            Ok(Step::Done) => op.release(),
            Ok(step) => return Ok(step),
            Err(Halt::Refused(refused)) => return Err(refused),
            Err(Halt::Failed(error)) => op.abort(Some(error)),
            Err(Halt::Window) => return Ok(Step::Blocks),
            Err(Halt::Owner) => {
                net.events.want_owner();
                return Ok(Step::Blocks);
            }
        };
        if has_ended {
            self.complete_access(net, id);
        }
        Ok(Step::Done)
    }

    /// The part of an access that starts at `offset` has ended.
    pub fn on_range_finished(&mut self, id: OpId, offset: usize) {
        let Some((_, access)) = self.accesses.get(id) else { return };
        for stripe in access.plan.stripes_mut() {
            if let Local::Ranges(ranges) = &mut stripe.way.local {
                ranges.on_finished(offset);
                ranges.release(stripe.next, access.what.writer(), || ());
            }
        }
    }

    /// One of an access's copies between GPUs has ended.
    pub fn on_copied(&mut self, net: &mut Net, id: OpId, error: Option<Error>) {
        let Some((op, _)) = self.accesses.get(id) else { return };
        op.fail(error);
        if matches!(op.untrack(None), Ok(true)) {
            self.complete_access(net, id);
        }
    }

    /// A transport has fetched this value for an access.
    pub fn on_value(&mut self, id: OpId, value: u64) {
        if let Some((_, Access { what: What::Atomic { .. }, got, .. })) = self.accesses.get(id) {
            *got = value;
        }
    }

    /// A piece of the answer to an emulated get.
    pub fn on_data(
        &mut self,
        net: &mut Net,
        conn: Key,
        head: Data,
        bytes: Span<'_>,
    ) -> Result<(), Violation> {
        let id = OpId(head.op);
        let Some((
            op,
            Access { what: What::Get(target), reading: Some(Path::Emulated), got, plan, .. },
        )) = self.accesses.named(conn, id)
        else {
            return self.has_abandoned.then_some(()).ok_or("data for no get");
        };
        let (offset, Stripe { next: asked, end, .. }) = (*got as usize, &plan.stripes()[0]);
        if head.offset != *got || !(1..=asked - offset).contains(&bytes.len()) {
            return Err("data that was not asked for");
        }
        ucs::Copier::fill_part(*end, bytes.len(), || net.events.write(target, offset, bytes));
        *got += bytes.len() as u64;
        if *got < *end as u64 {
            if *got == *asked as u64 {
                net.schedule(conn);
            }
        } else if op.release() {
            self.complete_access(net, id);
        }
        Ok(())
    }

    /// The target's answer to an emulated atomic, or with `None` its refusal of that or a get.
    pub fn on_fetched(
        &mut self,
        net: &mut Net,
        conn: Key,
        id: OpId,
        value: Option<u64>,
    ) -> Result<(), Violation> {
        let found =
            self.accesses.named(conn, id).filter(|(_, it)| it.reading == Some(Path::Emulated));
        let has_ended = match (found, value) {
            (Some((op, _)), None) => op.abort(Some(refused())),
            (Some((op, Access { what: What::Atomic { .. }, got, .. })), Some(value)) => {
                *got = value;
                op.release()
            }
            _ if self.has_abandoned => false,
            _ => return Err("an answer to no get or atomic"),
        };
        if has_ended {
            self.complete_access(net, id);
        }
        Ok(())
    }

    /// Reports an access that has ended.
    pub fn complete_access(&mut self, net: &mut Net, id: OpId) {
        let Some((op, access)) = self.accesses.get(id) else { return };
        let (conn, (ticket, mut error)) = (op.conn(), net.end(op));
        if let Some(peer) = self.peers.get_mut(conn) {
            peer.queued -= 1;
            if access.is_copying {
                peer.copying -= 1;
            }
            if let Some(path) = access.reading {
                peer.reading[path as usize] -= 1;
            }
            peer.lift_fence(&mut net.conns[conn]);
        }
        if let Some(writer) = access.what.writer().filter(|_| error.is_none()) {
            // A lane may have finished the last ranges within their calls.
            for stripe in access.plan.stripes_mut() {
                if let Local::Ranges(ranges) = &mut stripe.way.local {
                    ranges.release(stripe.next, Some(writer), || ());
                }
            }
            error = writer.finish().err();
        }
        // Nothing else would report these, if there is no request.
        let fault = error.take_if(|it| {
            ticket.is_none()
                && (it.status() == Status::RemoteAccess
                    || (access.what.on_gpu().is_some() && it.status() != Status::Canceled))
        });
        let value = if let What::Atomic { .. } = access.what { access.got } else { 0 };
        let what = std::mem::replace(&mut access.what, What::Put(Source::span(Span::EMPTY)));
        self.accesses.discard(id);
        if fault.is_some() {
            self.keep_fault(net, conn, fault);
        }
        net.events.complete(ticket, what.done(value, error));
    }

    /// The accesses with a generic datatype, which a worker that leaves may no longer call, and
    /// now aborts.
    pub fn abandon_generic(&mut self) -> Vec<OpId> {
        let mut ids: Vec<_> = self.accesses.ops().map(|(id, _)| id).collect();
        ids.retain(|&id| self.accesses.get(id).is_some_and(|(_, it)| it.what.is_generic()));
        self.has_abandoned = !ids.is_empty();
        ids
    }
}
