//! What the sender of a rendezvous offers with its RTS: keys, ranges or exports.

use std::sync::Arc;

use uct::Access;

use super::{
    ipc::Exporter,
    keys::{self, Pins},
    lend::Lender,
    pays_in_place,
    push::{Lane, Push},
    ranges::MAX_RANGE,
};
use crate::{
    conn::{Conn, Rail, Scheme},
    memory::{self, Buffer, Context, Layout, Source},
};

/// The sends of a worker that may pin memory for themselves before they are matched.
const MAX_EARLY: usize = 8;

#[derive(Default)]
pub struct Rendezvous {
    pub keys: Vec<u8>,
    pub pins: Pins,
    pub early: Option<Arc<()>>,
    /// Its sender may count on it to complete unreceived.
    pub is_buffered: bool,
    /// If the RTS has said that ranges may be asked for.
    pub lender: Option<Lender>,
    /// If it has said that the payload may be mapped.
    pub exporter: Option<Box<Exporter>>,
    /// From the RTR on.
    pub push: Option<Push>,
}

impl Rendezvous {
    /// Offers a payload in GPU memory in every way that there is. The receiver takes the best that
    /// works for it, and can always ask for a copy.
    #[cold]
    pub fn offer_gpu(&mut self, context: &Context, conn: &Conn, layout: &Layout) {
        let (protocols, access) = (conn.protocols(), Access::REMOTE_READ);
        let exported = protocols.has_ipc.then(|| Exporter::new(context, layout)).flatten();
        let only = layout.pieces(0..layout.len()).next().filter(|it| it.1.len == layout.len());
        if let Some((exporter, keys)) = exported {
            (self.exporter, self.keys) = (Some(exporter.into()), keys);
        } else if let Some((_, piece)) = only.filter(|_| protocols.scheme != Scheme::Copy) {
            let buffer = (std::ptr::without_provenance(piece.address), piece.len, access);
            let register = |domain| memory::registered(context, domain, &piece, access);
            self.keys =
                keys::pack_with(conn.rails(), Scheme::Get, buffer, &mut self.pins, register);
        }
        let has_keys = self.exporter.is_none() && !self.keys.is_empty();
        self.lender = (protocols.scheme != Scheme::Copy && !has_keys).then(Lender::default);
    }

    /// Whether nothing that the receiver has asked for waits to leave.
    pub fn is_idle(&self) -> bool {
        self.lender.as_ref().is_none_or(Lender::is_idle)
            && self.exporter.as_deref().is_none_or(Exporter::is_idle)
    }

    /// Lets the receiver read the payload: with keys to all of it, or else a range at a time.
    pub fn prepare_gets(&mut self, context: &Context, lane: &mut Lane<'_>, source: &mut Source) {
        let (len, access, domain) = (source.len(), Access::REMOTE_READ, lane.conn.main().iface);
        let (whole, from) = (source.whole(), lane.conn.protocols().rendezvous_zcopy);
        let whole = whole.map(|data| (data.as_ptr(), len, access));
        if let Some(buffer) = whole {
            self.keys = keys::pack(context, lane.conn.rails(), Scheme::Get, buffer, &mut self.pins);
        }
        let piece = |offset| {
            let piece = source.lasting_piece(offset);
            (piece.as_ptr(), piece.len())
        };
        let needs_pinning = self.keys.is_empty()
            && context.0.domains[usize::from(domain)].attr.pins
            && pays_in_place((context, domain), (len, access, from), piece);
        if needs_pinning && whole.and_then(|buffer| self.pin_early(context, lane, buffer)).is_none()
        {
            self.lender = Some(Lender::default());
        }
    }

    /// Registers a payload of one range before its RTS, which spares the request and the key. That
    /// pays only where other transfers keep the receiver and the other rails busy meanwhile.
    fn pin_early(&mut self, context: &Context, lane: &mut Lane<'_>, buffer: Buffer) -> Option<()> {
        let (rails, others) = (lane.conn.rails(), lane.conn.ops() - 1);
        let is_equal = |it: &Rail| {
            it.direct.contains(Scheme::Get.caps()) && it.bandwidth == rails[0].bandwidth
        };
        let is_busy = others >= (rails.len() - 1).max(1) && rails.iter().all(is_equal);
        (is_busy && buffer.1 <= MAX_RANGE && Arc::strong_count(lane.early) <= MAX_EARLY)
            .then_some(())?;
        let place = lane.id.serial() % rails.len();
        let rail = rails[place];
        lane.conn.cork(lane.ports, false);
        let memory = memory::register_once(context, rail.lane.local, buffer)?;
        keys::append(&mut self.keys, buffer, (place, &rail), &memory).then_some(())?;
        self.pins.push(memory);
        self.early = Some(Arc::clone(lane.early));
        Some(())
    }
}
