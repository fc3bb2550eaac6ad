//! What an access does, and what that asks of a key and of a lane.

use ucs::{Error, Result};
use uct::{Access as Rights, Atomic, AtomicOp, Caps, Width};

use crate::{
    conn::Conn,
    memory::{Layout, RemoteKey, Source, Target, Writer},
    request::Done,
    transfer::Piece,
};

/// A get into a list of shorter pieces than this costs less as one message.
const MIN_PIECE: usize = 8 << 10;

pub enum What {
    Put(Source),
    Get(Target),
    Atomic { atomic: Atomic, fetch: bool },
}

impl What {
    #[inline]
    pub(super) fn needs(&self) -> (usize, Rights) {
        match self {
            Self::Put(source) => (source.len(), Rights::REMOTE_WRITE),
            Self::Get(target) => (target.capacity(), Rights::REMOTE_READ),
            Self::Atomic { atomic, .. } => (atomic.width.bytes(), Rights::REMOTE_ATOMIC),
        }
    }

    /// What the main lane of a ready connection must offer to do it by itself.
    #[inline]
    pub(super) fn caps(&mut self, conn: &Conn, key: &RemoteKey) -> Caps {
        match self {
            Self::Put(_) if conn.rails()[0].direct.contains(Caps::PUT_BCOPY) => Caps::PUT_BCOPY,
            // A put that stays open until it has landed needs no copy that could be repeated.
            Self::Put(source) => {
                let is_long = source.len() >= conn.protocols().rma_zcopy.lasting;
                let is_lent = source.whole().is_some() || source.as_gpu().is_some();
                let needs = Caps::PUT_ZCOPY | Caps::PUT_THEN_AM;
                if is_long && is_lent && conn.has_session() { needs } else { Caps::all() }
            }
            Self::Get(target) if target.has_pieces_of(MIN_PIECE) => Caps::GET_BCOPY,
            Self::Get(_) => Caps::all(),
            // Every party must use the key's adapter, or else atomics that agree with processors'.
            Self::Atomic { atomic, .. } => {
                let adapter = key.adapter_for(atomic.width);
                match (atomic.width, atomic.op) {
                    (Width::U64, AtomicOp::Add | AtomicOp::CompareSwap) => match adapter {
                        None => Caps::ATOMIC_CPU | Caps::ATOMIC_BASIC,
                        Some(it) if it == conn.rails()[0].lane.remote => Caps::ATOMIC_BASIC,
                        Some(_) => Caps::all(),
                    },
                    _ if adapter.is_some() => Caps::all(),
                    _ => Caps::ATOMIC_CPU | Caps::ATOMIC_ALL,
                }
            }
        }
    }

    /// The contiguous bytes of its buffer from `offset` on.
    pub(super) fn piece(&mut self, offset: usize) -> Piece {
        let piece = match self {
            Self::Put(source) => {
                Some(source.lasting_piece(offset)).map(|it| (it.as_ptr(), it.len()))
            }
            Self::Get(target) => {
                target.piece(offset).map(|it| (it.as_ptr().cast_const(), it.len()))
            }
            Self::Atomic { .. } => None,
        };
        piece.unwrap_or((std::ptr::null(), 0))
    }

    /// The bytes that it sends.
    pub fn leaving(&self) -> usize {
        if let Self::Put(source) = self { source.len() } else { 0 }
    }

    pub fn is_generic(&mut self) -> bool {
        match self {
            Self::Put(source) => source.is_generic(),
            Self::Get(target) => target.as_generic().is_some(),
            Self::Atomic { .. } => false,
        }
    }

    /// Its buffer, if that is in GPU memory.
    #[inline]
    pub(super) fn on_gpu(&mut self) -> Option<&Layout> {
        match self {
            Self::Put(source) => source.as_gpu().map(|it| &it.layout),
            Self::Get(target) => target.as_gpu().map(|it| &it.layout),
            Self::Atomic { .. } => None,
        }
    }

    /// What fills that buffer, for a get.
    #[inline]
    pub(super) fn writer(&mut self) -> Option<&mut Writer> {
        if let Self::Get(target) = self { target.as_gpu() } else { None }
    }

    /// Whether it may be a copy between GPUs, on a connection that may not be ready yet.
    #[inline]
    pub(super) fn may_be_copied(&mut self, conn: &Conn, key: &RemoteKey) -> bool {
        key.has_exports()
            && (!conn.is_connected() || conn.protocols().has_ipc)
            && self.on_gpu().is_some_and(Layout::is_resident)
    }

    /// Does it on mapped memory, for the owner. `None` if the window does not allow it.
    #[inline]
    pub(super) fn on_window(&mut self, key: &RemoteKey, address: u64) -> Option<Result<u64>> {
        let window = key.window()?;
        match self {
            Self::Put(source) => {
                return Some(source.drain_into(window.target(address, source.len())?).map(|()| 0));
            }
            Self::Get(target) => target.write(0, window.source(address, target.capacity())?),
            Self::Atomic { atomic, .. } if key.adapter_for(atomic.width).is_some() => return None,
            Self::Atomic { atomic, .. } => return window.atomic(address, *atomic).map(Ok),
        }
        Some(Ok(0))
    }

    #[inline(always)]
    pub(super) fn done(self, value: u64, error: Option<Error>) -> Done {
        match self {
            Self::Get(target) if error.is_none() => {
                let len = target.capacity();
                Done::written(target, len, None)
            }
            _ => Done { value, ..Done::new(error) },
        }
    }
}
