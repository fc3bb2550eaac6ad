//! TLS 1.3 under TCP lanes and listeners, with no I/O.
//!
//! `rustls` runs the [`Handshake`], in which the called side shows a raw public key. Then each side
//! proves that it knows a shared [`Secret`], bound to this session. After that a [`Session`] seals
//! and opens records in place, in the caller's buffers.
//!
//! No type here that holds a key or a secret shows it in `Debug`.

mod binding;
mod handshake;
#[cfg(feature = "internals")]
pub mod internals;
mod keys;
mod record;
mod secret;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use ucs::{Error, Status};

pub(crate) use self::{
    handshake::{Guard, Handshake, Trust, another_worker, disturbed},
    keys::{Fingerprint, KeyPair},
    record::{Forged, HEADER, MAX_PLAIN, MAX_RECORD, Session, sealed_len},
    secret::Secret,
};

/// The first byte of a TLS connection.
pub(crate) const FIRST_BYTE: u8 = 22;

/// One side's `UCX_TCP_ENCRYPT`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Auto = 0,
    Always = 1,
    Never = 2,
}

impl Mode {
    pub fn new(setting: Option<bool>) -> Self {
        setting.map_or(Self::Auto, |is_on| if is_on { Self::Always } else { Self::Never })
    }

    pub fn parse(byte: u8) -> Option<Self> {
        [Self::Auto, Self::Always, Self::Never].get(usize::from(byte)).copied()
    }

    /// Whether it refuses clear text on a socket between these two addresses. Only the kernel's
    /// word counts for where a peer is: packets of a loopback address, or from an address to
    /// itself, do not leave the host.
    pub fn insists(self, own: IpAddr, peer: IpAddr) -> bool {
        let (own, peer) = (own.to_canonical(), peer.to_canonical());
        match self {
            Self::Auto => !(own.is_loopback() || peer.is_loopback() || own == peer),
            other => other == Self::Always,
        }
    }
}

/// The error for two sides of which only one encrypts: the peer, or else we.
pub(crate) fn disagreement(peer_encrypts: bool) -> Error {
    let cause = match peer_encrypts {
        true => "it demands encryption, which is off here (UCX_TCP_ENCRYPT)",
        false => "it has UCX_TCP_ENCRYPT=n, and this side demands encryption",
    };
    Error::new(Status::Unsupported, cause)
        .with_remedy("give UCX_TCP_ENCRYPT the same value on both sides")
}
