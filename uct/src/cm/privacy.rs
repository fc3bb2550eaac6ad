//! Encryption between clients and listeners.
//!
//! A client knows no fingerprint, so only a key file tells it that it has reached the right
//! listener. It encrypts on loopback too, since a forwarded port may lead to another host.

use std::sync::Arc;

use ucs::{Error, Result, Settings, Status};

use crate::tls::{Guard, KeyPair, Mode, Secret, Trust};

/// What a listener answers in clear if only one side encrypts: TLS's `insufficient_security` alert.
pub(super) const DISAGREEMENT: [u8; 7] = [21, 3, 3, 0, 2, 2, 71];

pub(super) struct Privacy {
    mode: Mode,
    key_file: String,
    /// Read on first use.
    secret: Option<Secret>,
}

impl Privacy {
    pub fn new(settings: &Settings) -> Self {
        let key_file = settings.listener_key_file.clone();
        Self { mode: Mode::new(settings.tcp_encrypt), key_file, secret: None }
    }

    /// Which clients a listener takes in clear.
    pub fn mode(&self) -> Mode {
        if self.key_file.is_empty() { self.mode } else { Mode::Always }
    }

    fn secret(&mut self) -> Result<Option<Secret>> {
        if !self.key_file.is_empty() && self.secret.is_none() {
            if self.mode == Mode::Never {
                let cause = "UCX_LISTENER_KEY_FILE needs encryption, and UCX_TCP_ENCRYPT is n";
                return Err(Error::new(Status::InvalidSetting, cause).with_remedy("unset one"));
            }
            self.secret = Some(Secret::read(&self.key_file)?);
        }
        Ok(self.secret.clone())
    }

    /// How to call a listener, or `None` for in clear.
    pub fn trust(&mut self) -> Result<Option<Trust>> {
        let secret = self.secret()?;
        Ok((self.mode != Mode::Never).then_some(Trust::Listener(secret)))
    }

    /// How to answer TLS, if at all.
    pub fn guard(&mut self) -> Result<Option<Arc<Guard>>> {
        let secret = self.secret()?;
        let guard = || Ok(Guard::listener(KeyPair::generate()?, secret).into());
        (self.mode != Mode::Never).then(guard).transpose()
    }
}
