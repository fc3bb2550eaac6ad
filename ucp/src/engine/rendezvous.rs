//! Moving the payload of an offered message, once a receive has matched it.
//!
//! ```text
//! get:   offer with keys ->  the receiver reads          <- taken
//! put:   offer ->  <- ask with keys     the sender writes, and on each rail: wrote ->
//! copy:  offer ->  <- ask               data, data, ... ->
//! ```
//! Either side falls back to copying if its buffer is in pieces or cannot be registered.

use std::sync::Arc;

use ucs::{Copier, Error, Span};
use uct::{Access, LocalKey, Memory, Refused, Remote, Rkey};
use wireup::Link;

use super::{
    Key, State,
    conn::Conn,
    op::{Kind, Op, token, track},
    port::{Ports, piece_of},
    protocols::Scheme,
    pump::Step,
    receive::Matched,
    wire::{self, Ask, Breach, Data, Note, read},
};
use crate::{Context, memory, raw::Source};

/// A rail gets no less of a transfer than this.
const MIN_STRIPE: usize = 32 << 10;

/// A copied payload is cut no finer than this by choice.
const MIN_PIECE: usize = 8 << 10;

/// A buffer's address and length, and the access that a transfer needs.
type Buffer = (*const u8, usize, Access);

/// One rail's share of a transfer.
struct Stripe {
    link: Link,
    local: LocalKey,
    remote: Rkey,
    /// The peer's address of the whole buffer.
    base: u64,
    start: usize,
    next: usize,
    end: usize,
    finished: bool,
}

impl Stripe {
    fn remote(&self) -> Remote<'_> {
        Remote { address: self.base.wrapping_add(self.next as u64), key: &self.remote }
    }
}

/// The sender's side, after the receiver has asked.
pub struct Push {
    source: Source,
    receive: u64,
    len: usize,
    /// Empty when it copies.
    stripes: Vec<Stripe>,
    copied: usize,
}

/// The receiver's gets.
pub struct Fetch {
    send: u64,
    stripes: Vec<Stripe>,
    pub posted: bool,
    pub fault: Option<Error>,
}

impl Conn {
    /// Lets the peer reach a buffer on each rail that `scheme` can use.
    pub fn expose(
        &self,
        context: &Context,
        scheme: Scheme,
        buffer: Buffer,
        pins: &mut Vec<Arc<Memory>>,
    ) -> Vec<u8> {
        let (address, len, access) = buffer;
        let mut exposure = Vec::with_capacity(64);
        let rails =
            self.rails.iter().enumerate().filter(|(_, rail)| rail.direct.contains(scheme.caps()));
        for (number, rail) in rails.take((len / MIN_STRIPE).max(1)) {
            if let Some(memory) = memory::register(context, rail.lane.local, address, len, access)
                && exposure.len() + memory.key().len() + 10 <= wire::MAX_EXPOSURE
            {
                if exposure.is_empty() {
                    exposure.extend((address.addr() as u64).to_le_bytes());
                }
                exposure.extend([number as u8, memory.key().len() as u8]);
                exposure.extend(memory.key());
                pins.push(memory);
            }
        }
        exposure
    }

    /// Shares a transfer among the rails of the peer's exposure, by their bandwidth.
    fn stripe(
        &self,
        context: &Context,
        scheme: Scheme,
        exposure: Span<'_>,
        (address, len, access): Buffer,
        pins: &mut Vec<Arc<Memory>>,
    ) -> Vec<Stripe> {
        let mut stripes = Vec::new();
        let Some((base, mut rest)) = exposure.read::<u64>() else { return stripes };
        while let Some(([number, key_len], keys)) = rest.read::<[u8; 2]>() {
            rest = keys.skip(key_len.into());
            let mut add = || {
                let rail = self
                    .rails
                    .get(usize::from(number))
                    .filter(|rail| rail.direct.contains(scheme.caps()))?;
                let (link, domain) = (rail.link?, &context.0.domains[usize::from(rail.lane.local)]);
                let remote = domain.md.unpack(&keys.take(key_len.into()).to_vec()).ok()?;
                let mut local = LocalKey::default();
                if domain.attr.pins {
                    let memory = memory::register(context, link.iface, address, len, access)?;
                    local = memory.local_key();
                    pins.push(memory);
                }
                // `end` holds the rail's weight until the shares are known.
                Some(Stripe {
                    link,
                    local,
                    remote,
                    base,
                    start: 0,
                    next: 0,
                    end: rail.bandwidth as usize,
                    finished: false,
                })
            };
            stripes.extend(add());
        }
        let total: u128 = stripes.iter().map(|stripe| stripe.end as u128).sum();
        let (mut weight, mut start) = (0, 0);
        for stripe in &mut stripes {
            weight += stripe.end as u128;
            let end = ((len as u128 * weight / total) as usize).next_multiple_of(4096).min(len);
            (stripe.start, stripe.next, stripe.end, start) = (start, start, end, end);
        }
        stripes.retain(|stripe| stripe.start < stripe.end);
        stripes
    }
}

/// Takes one step on each unfinished stripe. It is refused only if all of them are.
fn step_stripes(
    stripes: &mut [Stripe],
    mut step: impl FnMut(&mut Stripe) -> Result<(), Refused>,
) -> Result<bool, Refused> {
    let mut outcome = Err(Refused::Full);
    for stripe in stripes.iter_mut().filter(|stripe| !stripe.finished) {
        match step(stripe) {
            Err(Refused::Invalid) => return Err(Refused::Invalid),
            result => outcome = outcome.or(result),
        }
    }
    outcome.map(|()| stripes.iter().all(|stripe| stripe.finished))
}

/// Sends the next piece of `left` bytes for the peer's operation `op`.
#[inline]
pub fn send_data(
    ports: &mut Ports,
    link: Link,
    header: Data,
    left: usize,
    fill: impl FnMut(ucs::SpanMut<'_>),
) -> Result<usize, Refused> {
    if left < 4096 {
        return ports.send(link, wire::DATA, &header, piece_of(left), fill);
    }
    let padded: [u64; wire::BULK_START / 8] = [header.op, header.offset, 0, 0, 0, 0, 0, 0];
    ports.send(link, wire::BULK, &padded, piece_of(left), fill)
}

impl State {
    /// Starts to move the payload of the peer's offer `send` into the receive `key`.
    pub(super) fn take_offer(&mut self, conn_key: Key, key: Key, send: u64, exposure: Span<'_>) {
        let (conn, op) = (&mut self.conns[conn_key], &mut self.ops[key]);
        let Kind::Receive(matched) = &mut op.kind else { return };
        let (len, mut ours) = (matched.expected, Vec::new());
        if let Some(address) = matched.target.whole().map(|room| room.as_ptr().cast_const()) {
            let buffer = (address, len, Access::LOCAL_WRITE);
            let stripes = conn.stripe(&self.context, Scheme::Get, exposure, buffer, &mut op.pins);
            if !stripes.is_empty() {
                matched.fetch = Some(Box::new(Fetch { send, stripes, posted: false, fault: None }));
                conn.bulk.push_back(key);
                return self.schedule(conn_key);
            }
            if conn.protocols.scheme == Scheme::Put && len >= conn.protocols.direct {
                let buffer = (address, len, Access::LOCAL_WRITE | Access::REMOTE_WRITE);
                ours = conn.expose(&self.context, Scheme::Put, buffer, &mut op.pins);
                matched.exposed = !ours.is_empty();
            }
        }
        self.ask(conn_key, Ask { send, receive: key.bits(), len: len as u64 }, ours);
    }

    pub(super) fn step_fetch(&mut self, _: Key, key: Key) -> Result<Step, Refused> {
        let Op { kind: Kind::Receive(Matched { target, fetch: Some(fetch), .. }), tokens, .. } =
            &mut self.ops[key]
        else {
            return Err(Refused::Invalid);
        };
        fetch.posted = step_stripes(&mut fetch.stripes, |stripe| {
            let count =
                (stripe.end - stripe.next).min(self.ports.attr(stripe.link.iface).limits.get_zcopy);
            let room = target.whole().ok_or(Refused::Invalid)?.skip(stripe.next).take(count);
            let iface = self.ports.iface(stripe.link.iface)?;
            track(
                tokens,
                iface.get_zcopy(stripe.link.ep, room, stripe.local, stripe.remote(), token(key)),
            )?;
            stripe.next += count;
            stripe.finished = stripe.next == stripe.end;
            Ok(())
        })?;
        let posted = fetch.posted;
        if posted && *tokens == 0 {
            self.chore(super::links::Chore::Fetched(key));
        }
        Ok(if posted { Step::Parked } else { Step::Again })
    }

    /// All the gets of a receive have ended, well or badly.
    pub(super) fn fetched(&mut self, key: Key) {
        let Some(Op { kind: Kind::Receive(matched), conn, aborted: false, .. }) =
            self.ops.get_mut(key)
        else {
            return;
        };
        let (conn, len, Some(fetch)) = (*conn, matched.expected as u64, matched.fetch.take())
        else {
            return;
        };
        let (link, main) = (fetch.stripes[0].link, self.conns[conn].main);
        let checked = self.context.0.domains[usize::from(link.iface)].attr.checks_keys;
        if !checked {
            // Nothing kept the sender from reusing its buffer, but it hangs up before it does.
            self.control_port(main.iface);
        }
        let is_lost = |(lost, _): &(Link, Error)| *lost == main || (checked && *lost == link);
        match fetch.fault {
            Some(_) if self.links.lost.iter().any(is_lost) => {}
            None if !checked && self.links.lost.iter().any(is_lost) => {}
            Some(error) => {
                if link != main && !checked {
                    self.give_up_rail(conn, link, &error);
                }
                self.ask(conn, Ask { send: fetch.send, receive: key.bits(), len }, Vec::new());
            }
            None => {
                self.note(conn, Note::TAKEN, fetch.send, 0);
                self.release(key);
            }
        }
    }

    pub(super) fn on_ask(&mut self, conn_key: Key, frame: Span<'_>) -> Result<(), Breach> {
        let (Ask { send, receive, len }, exposure) = read(frame)?;
        let (key, len) = (Key::from_bits(send), len as usize);
        let op = self.ops.get_mut(key).filter(|op| op.conn == conn_key && !op.aborted);
        let Some(Op { kind, pins, .. }) = op else { return Err("an ask for no send") };
        let source = match kind {
            Kind::Send(send) if send.is_offered() && (1..=send.source.len()).contains(&len) => {
                std::mem::replace(&mut send.source, Source::span(Span::EMPTY))
            }
            _ => return Err("an ask for something that was not offered"),
        };
        let conn = &mut self.conns[conn_key];
        let stripes = source.whole().map_or(Vec::new(), |data| {
            conn.stripe(
                &self.context,
                Scheme::Put,
                exposure,
                (data.as_ptr(), len, Access::empty()),
                pins,
            )
        });
        // What it had waited for was this answer; now it waits for its turn in the queue.
        *kind = Kind::Push(Push { source, receive, len, stripes, copied: 0 });
        conn.bulk.push_back(key);
        self.schedule(conn_key);
        Ok(())
    }

    pub(super) fn step_push(&mut self, conn: Key, key: Key) -> Result<Step, Refused> {
        let Op { kind: Kind::Push(push), tokens, .. } = &mut self.ops[key] else {
            return Err(Refused::Invalid);
        };
        let Some(data) = push.source.whole().filter(|_| !push.stripes.is_empty()) else {
            // With no transfer behind it, short pieces let the receiver start and finish sooner.
            let mut left = push.len - push.copied;
            if self.conns[conn].ops == 1 {
                left = left.min((push.len / 8).max(1).next_multiple_of(MIN_PIECE));
            }
            let header = Data { op: push.receive, offset: push.copied as u64 };
            let fill = |room: ucs::SpanMut<'_>| push.source.read(push.copied, room);
            push.copied += send_data(&mut self.ports, self.conns[conn].main, header, left, fill)?;
            return Step::finished_if(push.copied == push.len);
        };
        Step::finished_if(step_stripes(&mut push.stripes, |stripe| {
            let count =
                (stripe.end - stripe.next).min(self.ports.attr(stripe.link.iface).limits.put_zcopy);
            if count == 0 {
                let wrote =
                    Note::new(Note::WROTE, push.receive, (stripe.end - stripe.start) as u64);
                self.ports.send_note(stripe.link, &wrote)?;
                stripe.finished = true;
                return Ok(());
            }
            let (data, iface) =
                (data.skip(stripe.next).take(count), self.ports.iface(stripe.link.iface)?);
            track(
                tokens,
                iface.put_zcopy(stripe.link.ep, data, stripe.local, stripe.remote(), token(key)),
            )?;
            stripe.next += count;
            Ok(())
        })?)
    }

    /// Counts `len` more bytes for the receive that a frame names, after `write` has seen it.
    #[inline(always)]
    fn credit(
        &mut self,
        conn: Key,
        id: u64,
        len: usize,
        write: impl FnOnce(&mut Matched) -> bool,
    ) -> Result<(), Breach> {
        let Some((key, Op { kind: Kind::Receive(matched), .. })) = self.op_named(conn, id) else {
            return Err("data for no receive");
        };
        if len == 0
            || len > matched.expected - matched.got
            || matched.fetch.is_some()
            || !write(matched)
        {
            return Err("data that was not asked for");
        }
        matched.got += len;
        if matched.got == matched.expected {
            self.release(key);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn on_data(
        &mut self,
        conn: Key,
        header: Data,
        bytes: Span<'_>,
    ) -> Result<(), Breach> {
        self.credit(conn, header.op, bytes.len(), |matched| {
            let in_order = header.offset == matched.got as u64;
            let write = || matched.target.write(matched.got, bytes);
            in_order.then(|| Copier::fill_part(matched.expected, bytes.len(), write)).is_some()
        })
    }

    pub(super) fn on_wrote(&mut self, conn: Key, id: u64, len: u64) -> Result<(), Breach> {
        self.credit(conn, id, len as usize, |matched| matched.exposed)
    }
}
