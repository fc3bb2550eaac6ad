//! Sends that leave within their call or not at all, for callers that take no request.

use ucs::{Error, Result, Span, Status};
use uct::Refused;

use super::{
    Key, State,
    conn::{Conn, Detour},
    port::Ports,
    wire::{self, Envelope},
};
use crate::{
    flow::Part,
    raw::{AmSend, EndpointId, RemoteKey},
};

impl State {
    /// Sends what is queued for an endpoint. Gives its connection if nothing is left in the way.
    fn clear_way(&mut self, endpoint: EndpointId) -> Result<Option<Key>> {
        let key = self.route(endpoint)?;
        if self.pump(key) > 0 {
            self.pace.rouse();
        }
        let conn = &mut self.conns[key];
        conn.detour.set(Detour::FENCED, conn.fence_holds_messages());
        Ok((conn.detour - Detour::BURST).is_empty().then_some(key))
    }

    /// Runs `send` for a frame with `len` bytes behind its first word, if the way is clear.
    fn try_send(
        &mut self,
        endpoint: EndpointId,
        len: usize,
        send: impl FnOnce(&mut Ports, &mut Conn) -> Result<(), Refused>,
    ) -> Result<bool> {
        if !self.conns[self.route(endpoint)?].credit.may_send(Part::First) {
            self.look_for_credit();
            self.pace.rouse();
        }
        let conn = &self.conns[self.route(endpoint)?];
        if conn.is_ready() && len >= conn.protocols.frame_below {
            let most = conn.protocols.frame_below - 1;
            let cause =
                format!("{len} bytes are more than the {most} that this lane takes at once");
            return Err(
                Error::new(Status::ExceedsLimit, cause).with_remedy("use a send that can wait")
            );
        }
        let Some(key) = self.clear_way(endpoint)? else { return Ok(false) };
        Ok(send(&mut self.ports, &mut self.conns[key]).is_ok())
    }

    pub fn try_tag_send(&mut self, endpoint: EndpointId, tag: u64, data: Span<'_>) -> Result<bool> {
        self.try_send(endpoint, data.len(), |ports, conn| {
            conn.send_word(ports, wire::TAG, tag, data).map(|()| conn.count_sent(data.len()))
        })
    }

    pub fn try_am_send(&mut self, to: EndpointId, am: AmSend<'_>, data: Span<'_>) -> Result<bool> {
        self.route(to)?;
        let envelope = Envelope {
            word: self.endpoints[to.0].peer_channel(),
            len: data.len() as u64,
            flags: Envelope::ACTIVE | if am.reply { Envelope::REPLY } else { 0 },
            am_id: am.id,
            header_len: am.header.len() as u16,
            ..Envelope::default()
        };
        let len = size_of::<Envelope>() - 8 + am.header.len() + data.len();
        let sent = am.rendezvous != Some(true)
            && self.try_send(to, len, |ports, conn| {
                (conn.send_body(ports, wire::FIRST, &envelope, am.header, data))
                    .map(|()| conn.count_sent(data.len()))
            })?;
        if !sent {
            self.tell_if_blocked(to);
        }
        Ok(sent)
    }

    /// An active message or a put that is tried again and again waits as a queued one does.
    fn tell_if_blocked(&mut self, endpoint: EndpointId) {
        if let Ok(key) = self.route(endpoint)
            && self.conns[key].credit.blocks()
        {
            self.note(key, wire::Note::BLOCKED, 0, 0);
            self.follow_up_for_owner();
        }
    }

    pub fn try_stream_send(&mut self, endpoint: EndpointId, data: Span<'_>) -> Result<bool> {
        self.route(endpoint)?;
        let channel = self.endpoints[endpoint.0].peer_channel();
        Ok(data.is_empty()
            || self.try_send(endpoint, data.len(), |ports, conn| {
                (conn.send_word(ports, wire::STREAM, channel, data))
                    .map(|()| conn.counters.bytes_sent += data.len() as u64)
            })?)
    }

    pub fn atomic_is_ready(&mut self, endpoint: EndpointId, key: &RemoteKey) -> bool {
        let Ok(conn_key) = self.route(endpoint) else { return true };
        if key.window().is_none() {
            return false;
        }
        if self.conns[conn_key].needs_barrier(None) {
            self.barrier(conn_key);
            self.follow_up();
            self.pace.rouse();
        }
        self.conns.get(conn_key).is_none_or(|conn| !conn.rma.fenced && conn.rma.queued == 0)
    }

    pub fn try_put(
        &mut self,
        endpoint: EndpointId,
        key: &RemoteKey,
        address: u64,
        data: Span<'_>,
    ) -> Result<bool> {
        if !key.allows(address, data.len(), uct::Access::REMOTE_WRITE) {
            return Err(key.refusal(address, data.len(), uct::Access::REMOTE_WRITE));
        }
        self.clear_way(endpoint)?;
        let conn_key = self.route(endpoint)?;
        let conn = &mut self.conns[conn_key];
        if conn.needs_barrier(None) {
            // Nothing else would tell when the way is clear.
            self.barrier(conn_key);
            self.follow_up();
            self.pace.rouse();
        } else {
            // It is no part of a batch.
            (conn.detour, conn.sent_in) =
                (conn.detour - Detour::BURST, self.pace.turn.wrapping_sub(1));
        }
        let sent = self.put_quick(endpoint, key, address, data);
        if !sent && self.conns.get(conn_key).is_some_and(|conn| !conn.starved.is_empty()) {
            self.tell_if_blocked(endpoint);
        }
        Ok(sent)
    }
}
