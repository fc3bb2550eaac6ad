//! Which sockets of an interface are encrypted, and the end of its address that tells peers.
//!
//! ```text
//! | UCX_TCP_ENCRYPT: u8, 0 auto, 1 y, 2 n | fingerprint of the public key, or zeroes: 16 bytes |
//! ```

use std::net::IpAddr;

use ucs::{Result, Settings};

use crate::{
    Identity,
    socket::Admission,
    tls::{Fingerprint, Guard, KeyPair, Mode, Trust, disagreement},
};

/// Our side, which the workers of a context share.
#[derive(Clone)]
pub(super) struct Privacy {
    mode: Mode,
    keys: Option<KeyPair>,
}

/// A peer's side.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    mode: Mode,
    fingerprint: Fingerprint,
}

impl Privacy {
    pub fn new(settings: &Settings) -> Result<Self> {
        let mode = Mode::new(settings.tcp_encrypt);
        Ok(Self { mode, keys: (mode != Mode::Never).then(KeyPair::generate).transpose()? })
    }

    pub fn admission(&self, identity: &Identity) -> Admission {
        let guard = self.keys.as_ref().map(|keys| Guard::worker(keys, identity).into());
        Admission { mode: self.mode, guard }
    }

    pub fn append_to(&self, address: &mut Vec<u8>) {
        address.push(self.mode as u8);
        address.extend(self.keys.as_ref().map_or([0; _], |keys| keys.fingerprint));
    }

    /// How to call a worker at `to`, or `None` for in clear. It is encrypted if either side insists.
    pub fn trust(
        &self,
        (identity, terms): (&Identity, Terms),
        from: IpAddr,
        to: IpAddr,
    ) -> Result<Option<Trust>> {
        match (self.mode.insists(from, to), terms.mode.insists(to, from)) {
            (false, false) => Ok(None),
            _ if self.mode == Mode::Never => Err(disagreement(true)),
            _ if terms.mode == Mode::Never => Err(disagreement(false)),
            _ => Ok(Some(Trust::Worker(*identity, terms.fingerprint))),
        }
    }
}

impl Terms {
    /// Splits an untrusted address into what comes before the terms, and them.
    pub fn split(address: &[u8]) -> Option<(&[u8], Self)> {
        let (rest, &fingerprint) = address.split_last_chunk()?;
        let (&mode, rest) = rest.split_last()?;
        Some((rest, Self { mode: Mode::parse(mode)?, fingerprint }))
    }
}
