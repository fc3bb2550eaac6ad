//! One receive, and its answer to an RTS: the choice of the way in which the payload comes.

use ucs::{Error, Key, Span};
use uct::Access;

use super::{
    Plan, WINDOW,
    ipc::{self, Importer},
    keys::{self, Pins, Way},
    pays_in_place,
    pull::{Pull, Turn},
};
use crate::{
    conn::{Net, Op, OpId, Scheme, Task},
    memory::Target,
    wire::{Envelope, Note, RangeKey, Rtr, Violation},
};

pub struct Receive {
    pub target: Target,
    /// The envelope's word, and the sender's length.
    pub word: u64,
    pub len: usize,
    /// Bytes that will come, and that have come.
    pub expected: usize,
    pub got: usize,
    /// The sender's operation.
    pub send: u64,
    pub stage: Stage,
    pub pins: Pins,
    /// The arrival for which it fetches, until a receive takes over.
    pub arrival: Key,
    /// It has its share of what its connection may stage.
    pub is_admitted: bool,
    /// A sender that gives up could reuse the memory that it reads, with nothing here to show that.
    pub needs_proof: bool,
}

pub enum Stage {
    /// The body arrives.
    Eager,
    /// It reads the sender's buffer.
    Gets { plan: Plan<Way>, are_posted: bool, fault: Option<Error> },
    /// It does so a range at a time. It is in the queue of transfers unless it waits for news.
    Ranges { pull: Box<Pull>, waits: bool, fault: Option<Error> },
    /// It copies from the sender's GPU.
    Copies { importer: Importer, fault: Option<Error> },
    /// It has read all, and waits to hear that the send has lasted until then.
    Pinged,
    /// It has sent an RTR with this window, perhaps with keys, and perhaps promising an ATS.
    Ready { window: usize, has_keys: bool, acks: bool },
}

pub const UNASKED: Violation = "data that was not asked for";

impl Stage {
    /// There is news for a receive by ranges.
    pub fn wake(&mut self, net: &mut Net, conn: Key, id: OpId) {
        if let Self::Ranges { waits: waits @ true, .. } = self {
            *waits = false;
            net.resume_bulk(conn, id);
        }
    }
}

impl Receive {
    /// Copies from a local sender's GPU to ours, unless that is known not to work.
    #[cold]
    pub fn begin_copies(
        &mut self,
        net: &mut Net,
        (op, id): (&mut Op, OpId),
        keys: Span<'_>,
    ) -> bool {
        let has_ipc = net.conns[op.conn()].protocols().has_ipc;
        let Some(writer) = self.target.as_gpu().filter(|it| has_ipc && it.layout.is_resident())
        else {
            return false;
        };
        let covered = match keys.read::<u64>() {
            Some(export) => {
                if ipc::copy(net, (op, id), (&writer.layout, 0..self.expected), export).is_err() {
                    return false;
                }
                self.len
            }
            None => {
                net.note(op.conn(), Note::EXPORT, self.send, id.0);
                0
            }
        };
        self.needs_proof = !net.conns[op.conn()].protocols().shows_hang_ups;
        self.stage = Stage::Copies { importer: Importer { covered, len: self.len }, fault: None };
        true
    }

    pub fn on_export(
        &mut self,
        net: &mut Net,
        (op, id): (&mut Op, OpId),
        key: RangeKey,
        export: Span<'_>,
    ) -> Result<(), Violation> {
        let (Stage::Copies { importer, fault }, Some(writer)) =
            (&mut self.stage, self.target.as_gpu())
        else {
            return Err(UNASKED);
        };
        let range = importer.on_key(key)?;
        if range.start < self.expected && fault.is_none() {
            *fault = ipc::copy(net, (op, id), (&writer.layout, range), (key.address, export)).err();
        }
        if importer.is_complete() && !op.has_tokens() {
            net.defer(Task::Fetched(id));
        }
        Ok(())
    }

    /// Reads the payload if the RTS allows that, and otherwise asks for it. It is one `among` so
    /// many receives that are under way. True if it waits for [`Admission`].
    pub fn answer_rts(
        &mut self,
        net: &mut Net,
        (conn, id, among): (Key, OpId, usize),
        rts: &Envelope,
        theirs: Span<'_>,
    ) -> bool {
        let (it, len, mut ours) = (&net.conns[conn], self.expected, Vec::new());
        // Only a key that was made for this send ends with it. That of a GPU's stage lasts too.
        let has_lasting_keys =
            rts.is(Envelope::GPU) || !(theirs.is_empty() || rts.is(Envelope::EARLY));
        self.needs_proof = has_lasting_keys && it.protocols().reads_outlive_peer;
        let whole = self.target.whole().map(|room| room.as_ptr().cast_const());
        if let Some(address) = whole {
            let buffer = ((address, len, Access::LOCAL_WRITE), (among > 1).then(|| id.serial()));
            let plan =
                keys::plan(&net.context, it.rails(), (Scheme::Get, theirs), buffer, &mut self.pins);
            if !plan.stripes().is_empty() {
                self.stage = Stage::Gets { plan, are_posted: false, fault: None };
                net.queue_bulk(conn, id);
                return false;
            }
        }
        let is_on_gpu = rts.is(Envelope::GPU) || self.target.as_gpu().is_some();
        let has_ranges = rts.is(Envelope::RANGES) && (is_on_gpu || !it.protocols().lends_freely);
        let pays = |target: &mut Target| {
            if target.as_gpu().is_some() {
                return true;
            }
            let piece = |offset| {
                let room = target.piece(offset);
                room.map_or((std::ptr::null(), 0), |it| (it.as_ptr().cast_const(), it.len()))
            };
            let wanted = (len, Access::LOCAL_WRITE, it.protocols().rendezvous_zcopy);
            pays_in_place((&net.context, it.main().iface), wanted, piece)
        };
        // With keys, even a read through the transport's buffers spares the sender its copy.
        let reads = match theirs.is_empty() {
            true => has_ranges && pays(&mut self.target),
            false => whole.is_some() || pays(&mut self.target),
        };
        let turn = Turn { number: id.serial(), among };
        if reads && let Some(pull) = Pull::new(&net.context, it, theirs, (len, is_on_gpu), turn) {
            self.stage = Stage::Ranges { pull: pull.into(), waits: is_on_gpu, fault: None };
            if !is_on_gpu {
                net.queue_bulk(conn, id);
            }
            return is_on_gpu;
        } else if let Some(address) = whole.filter(|_| rts.is(Envelope::WHOLE))
            && it.protocols().scheme == Scheme::Put
            && len >= it.protocols().direct
        {
            let buffer = (address, len, Access::LOCAL_WRITE | Access::REMOTE_WRITE);
            ours = keys::pack(&net.context, it.rails(), Scheme::Put, buffer, &mut self.pins);
        }
        self.send_rtr(net, conn, id, ours);
        false
    }

    pub fn send_rtr(&mut self, net: &mut Net, conn: Key, id: OpId, keys: Vec<u8>) {
        let window = match self.target.as_generic() {
            Some(_) => WINDOW,
            None => {
                if self.target.is_seekable() {
                    0
                } else {
                    usize::MAX
                }
            }
        };
        let (it, has_keys) = (&net.conns[conn], !keys.is_empty());
        // Puts start again after a move, and copies make a session answer with counts.
        let acks = it.has_session() && (has_keys || it.protocols().resets_on_answers);
        self.stage = Stage::Ready { window, has_keys, acks };
        let rtr = Rtr {
            send: self.send,
            receive: id.0,
            len: self.expected as u64,
            window: window as u64,
            acks: acks.into(),
        };
        net.queue_rtr(conn, rtr, keys);
    }

    pub fn is_window_due(&self) -> bool {
        matches!(self.stage, Stage::Ready { window: window @ 1.., .. }
            if window < self.expected && self.got + WINDOW / 2 >= window)
    }
}
