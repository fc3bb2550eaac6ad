//! Puts, gets and atomics at their initiator, from their calls to their ends.

use ucs::{Error, Key, Result, Span, Status};
use uct::{Access as Rights, Caps, Refused, Remote, gpu::MemoryKind};

use super::{
    Path, Rma, What, gpu,
    lanes::{Access, Lane, native, path, put_copy},
    refused,
    share::Share,
};
use crate::{
    conn::{Halt, Net, Op, OpId, Ports, Step},
    event::EndpointId,
    memory::{RemoteKey, Source},
    request::{Done, Ticket},
    transfer::{Stripe, rails_for},
    wire::{self, Data, Place, Violation},
};

impl Rma {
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
        let place = Place { region: key.0.region, address };
        let (link, rkey) = (conn.main(), native(&conn.rails()[0], key, Caps::PUT_BCOPY));
        let (path, limits) = (
            if rkey.is_some() { Path::Native } else { Path::Emulated },
            ports.attr(link.iface).limits,
        );
        match rkey {
            _ if peer.replays > 0 || peer.needs_barrier(conn, Some(path)) => return None,
            Some(key)
                if data.len() < conn.protocols().rma_zcopy.fresh
                    && data.len() <= limits.put_bcopy.max(limits.put_short) =>
            {
                put_copy(ports, link, data, Remote { address, key }).ok()?;
                peer.keep((conn, ports), link, place, data);
            }
            // A lane that can take it from where it lies does that.
            None if conn.has_session()
                && data.len() >= conn.protocols().rma_zcopy.lasting
                && native(&conn.rails()[0], key, Caps::PUT_ZCOPY).is_some() =>
            {
                return None;
            }
            None if size_of::<Place>() + data.len() <= limits.am_bcopy => {
                conn.main_outlet(ports).send_whole(wire::PUT, &place, data).ok()?
            }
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
            let (is_copying, plan, pins, reading, got, shared, posted_at) = Default::default();
            Access {
                what,
                key,
                address,
                may_stripe,
                is_copying,
                plan,
                pins,
                reading,
                got,
                shared,
                posted_at,
                unproven: 0,
            }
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
        if access.posted_at.is_none() && self.peers.entry(op.conn()).replays > 0 {
            return Ok(Step::Blocks);
        }
        let (is_mapped, mut share) = (access.key.window().is_some(), Share::Theirs);
        if let What::Get(target) = &access.what
            && let Some(room) = target.whole().filter(|_| access.plan.stripes().is_empty())
        {
            let (peer, from) = (self.peers.entry(op.conn()), (&access.key, access.address));
            (share, access.shared) = peer.share((net, ports, op.conn()), from, room);
        }
        let step = if share != Share::Theirs {
            Ok(if share == Share::Ours { Step::Done } else { Step::Yields })
        } else if is_mapped && !net.events.owner_is_here() && access.what.is_generic() {
            Err(Halt::Owner)
        } else if is_mapped && let Some(result) = access.what.on_window(&access.key, access.address)
        {
            result.map(|value| access.got = value).map(|()| Step::Done).map_err(Halt::Failed)
        } else if access.plan.stripes().is_empty()
            && access.what.may_be_copied(&net.conns[op.conn()], &access.key)
            && gpu::copy(net, (op, id), &mut access.what, (&access.key, access.address))
        {
            access.is_copying = true;
            let peer = self.peers.entry(op.conn());
            peer.copying += 1;
            gpu::probe(net, op.conn(), peer);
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
    pub fn on_range_finished(&mut self, id: OpId, offset: usize, is_ok: bool) {
        if let Some((_, access)) = self.accesses.get(id) {
            access.release(Some(offset), is_ok);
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
        self.peers.entry(conn).sharing.on_data();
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
            peer.sharing.on_end(access.shared, peer.queued == 0);
            if access.is_copying {
                peer.copying -= 1;
            }
            if let Some(path) = access.reading {
                peer.reading[path as usize] -= 1;
            }
            peer.lift_fence(&mut net.conns[conn]);
        }
        if error.is_none() && access.what.writer().is_some() {
            // A lane may have finished the last ranges within their calls.
            access.release(None, true);
            error = access.what.writer().and_then(|writer| writer.finish().err());
        }
        // These leave the connection up, so only a flush can tell an owner that reads no request.
        let fault = error.as_ref().filter(|it| {
            (ticket.is_none() || self.repeats_faults)
                && (it.status() == Status::RemoteAccess
                    || (access.what.on_gpu().is_some() && it.status() != Status::Canceled))
        });
        let fault = fault.cloned();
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
