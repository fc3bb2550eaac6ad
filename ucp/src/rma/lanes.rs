//! One access on a connection's lanes: dealing it to rails, and posting it a range at a time.

use std::sync::Arc;

use ucs::Span;
use uct::{
    Access as Rights, Atomic, Caps, LocalKey, Memory, Posted, Refused, Remote, Rkey, Token,
    gpu::MemoryKind,
};
use wireup::Link;

use super::{Path, Peer, What, doubt::Position, gpu};
use crate::{
    conn::{Conn, Halt, Op, OpId, Ports, Rail, RangeTokens, Step},
    event::Events,
    memory::{self, Context, RemoteKey},
    transfer::{
        Plan, Ranges, Stripe, WINDOW, pays_in_place, rails_for, rails_to_register, send_piece,
    },
    wire::{self, Amo, Data, Get, Note, Place},
};

/// A put, get or atomic that could not finish in its call.
pub struct Access {
    pub what: What,
    pub key: RemoteKey,
    pub address: u64,
    pub may_stripe: bool,
    /// It is a copy between GPUs, and has no plan.
    pub is_copying: bool,
    /// Empty until its first step.
    pub plan: Plan<Way>,
    pub pins: Vec<Arc<Memory>>,
    /// The path on which it waits for data.
    pub(super) reading: Option<Path>,
    /// What an emulated get has got, or the word that an atomic has fetched.
    pub got: u64,
    /// What the window of shared gets counts of it.
    pub shared: usize,
    /// Where it stood when a lane had all of it to do by itself, on a connection with a session.
    pub posted_at: Option<Position>,
    /// The pings behind its stripes that the target has yet to answer.
    pub unproven: u8,
}

pub struct Way {
    pub link: Link,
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
pub struct Lane<'a> {
    pub context: &'a Context,
    pub events: &'a Events,
    pub ports: &'a mut Ports,
    pub conn: &'a mut Conn,
    pub tokens: &'a mut RangeTokens,
}

/// The key for a rail, if that offers `caps`.
#[inline]
pub(super) fn native<'a>(rail: &Rail, key: &'a RemoteKey, caps: Caps) -> Option<&'a Rkey> {
    let basic =
        if rail.direct.contains(Caps::ATOMIC_ALL) { Caps::ATOMIC_BASIC } else { Caps::empty() };
    (rail.direct | basic).contains(caps).then(|| key.native(rail.lane.remote))?
}

#[inline]
pub(super) fn path(conn: &Conn, key: &RemoteKey, caps: Caps) -> Path {
    if native(&conn.rails()[0], key, caps).is_some() { Path::Native } else { Path::Emulated }
}

/// Puts a copy of `data`, or if that is too long of its start. Returns how much.
#[inline]
pub(super) fn put_copy(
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
    pub(super) fn plan(&mut self, context: &Context, conn: &Conn, is_alone: bool) {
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

    /// Whether it has a plan, by which the lanes do it themselves.
    pub(super) fn is_native(&self) -> bool {
        self.plan.stripes().first().is_some_and(|it| it.way.native.is_some())
    }

    /// Has such an access go on as frames on a new main lane. Only copies are not sent again, since
    /// the connection keeps those that are in doubt.
    pub(super) fn go_on_as_frames(&mut self, link: Link) {
        let way = || Way { link, native: None, local: Local::Copied };
        let is_copied = |it: &Stripe<Way>| matches!(it.way.local, Local::Copied);
        if matches!(self.what, What::Put(_)) && self.plan.stripes().iter().all(is_copied) {
            return self.plan.stripes_mut().iter_mut().for_each(|it| it.way = way());
        }
        (self.plan, self.got) = (Plan::new(self.what.needs().0, [(1, way())].into_iter()), 0);
    }

    /// Lets go of the ranges that the lanes are done with, among them any that starts at `finished`.
    /// Staged ones go on to the GPU if they `are_filled`.
    pub(super) fn release(&mut self, finished: Option<usize>, are_filled: bool) {
        for stripe in self.plan.stripes_mut() {
            if let Local::Ranges(ranges) = &mut stripe.way.local {
                finished.into_iter().for_each(|offset| ranges.on_finished(offset));
                ranges.release(stripe.next, self.what.writer().filter(|_| are_filled), || ());
            }
        }
    }

    /// Posts the next range on each rail.
    pub(super) fn step(
        &mut self,
        lane: Lane<'_>,
        peer: &mut Peer,
        op: &mut Op,
        id: OpId,
    ) -> Result<Step, Halt> {
        let Self { what, key, reading, got, posted_at, unproven, .. } = self;
        let Lane { context, events, ports, conn, tokens } = lane;
        let (is_striped, mut is_slow) = (self.plan.stripes().len() > 1, false);
        let is_done = self.plan.step(|stripe: &mut Stripe<Way>| {
            let (link, offset, left) = (stripe.way.link, stripe.next, stripe.left());
            // It may have to be repeated, and only the target can say that it has landed.
            let needs_proof = conn.has_session()
                && matches!((&*what, stripe.way.native), (What::Put(_), Some(_)))
                && !ports.attr(link.iface).caps.contains(Caps::SEVER);
            if left == 0 {
                let ping = Note::new(Note::PING, id.0, 0);
                conn.outlet(ports, link).perishing(true).send_note(&ping)?;
                op.expect();
                *unproven += 1;
                return Ok(true);
            }
            let (left, zcopy) = match &mut stripe.way.local {
                Local::Copied => (left, None),
                Local::Whole(key) => (left, Some(*key)),
                Local::Ranges(ranges) => {
                    if ranges.ready(offset).is_none() {
                        ranges.release(offset, what.writer(), || ());
                        ranges.has_room().then_some(()).ok_or(Refused::Full)?;
                        if what.on_gpu().is_some() {
                            // What has been posted must travel meanwhile.
                            conn.cork(ports, false);
                            let wanted = offset..offset + left;
                            gpu::extend(
                                ranges,
                                what,
                                ((context, link.iface), wanted),
                                &peer.staged,
                            )?;
                        } else {
                            let (address, len) = what.piece(offset);
                            // What has been posted must travel meanwhile.
                            let uncork = || _ = conn.cork(ports, false);
                            is_slow |=
                                ranges.extend(context, (offset, (address, len.min(left))), uncork);
                        }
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
                    None => {
                        let data = match gpu_data {
                            Some(data) => data,
                            None => {
                                let (most, is_here) =
                                    (left.min(limits.put_bcopy), events.owner_is_here());
                                source.prepare(offset, most, is_here)?.ok_or(Halt::Owner)?;
                                source.piece(offset).take(left)
                            }
                        };
                        let count = put_copy(ports, link, data, to)?;
                        peer.keep((conn, ports), link, place, data.take(count));
                        count
                    }
                },
                (What::Put(source), None) => {
                    let outlet = conn.outlet(ports, link);
                    let is_part = key.kind() != MemoryKind::Host
                        && outlet.room(size_of::<Place>(), left) < left;
                    let frame = if is_part { wire::PUT_PART } else { wire::PUT };
                    send_piece((outlet, events), (frame, &place), source, offset, left)?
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
                    if posted_at.is_none() {
                        peer.may_ask()?;
                    }
                    let get = Get {
                        place,
                        len: count as u64,
                        reply: Data { op: id.0, offset: offset as u64 },
                    };
                    conn.outlet(ports, link).send_whole(wire::GET, &get, Span::EMPTY)?;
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
                    if !fetch {
                        peer.has_atomics = true;
                        peer.keep((conn, ports), link, place, Span::EMPTY);
                    }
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
                    conn.outlet(ports, link).send_whole(wire::ATOMIC, &amo, Span::EMPTY)?;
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
            Ok(stripe.advance(count) && !needs_proof)
        })?;
        if is_done && conn.has_session() && self.is_native() {
            // A put has been counted by now, and so has its ping.
            let Position { frames, writes } = peer.position(conn);
            let frames = frames - u64::from(self.unproven > 0 && !is_striped);
            self.posted_at = Some(Position { frames, writes: writes.saturating_sub(1) });
            peer.unproven.extend((self.unproven > 0).then_some(id));
        }
        Ok(match (is_done, is_slow) {
            (true, _) => Step::Done,
            (_, true) => Step::Yields,
            _ => Step::Again,
        })
    }
}
