//! What both sides of a session must know: a worker's secret, or the content of a key file.

use std::{fs::OpenOptions, io::Read, os::unix::fs::OpenOptionsExt, sync::Arc};

use ring::hmac;
use ucs::{Error, Result, Status};

use super::binding::Binding;

/// Whoever poses as a listener gets one proof from a client, and can try guesses against it.
const SHORTEST: usize = 32;
const LONGEST: usize = 16 << 10;

/// Who makes a proof. One side's is useless as the other's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Caller,
    Callee,
}

#[derive(Clone)]
pub(crate) struct Secret(Arc<[u8]>);

impl Secret {
    pub fn new(bytes: &[u8]) -> Self {
        Self(bytes.into())
    }

    /// Reads the file that `UCX_LISTENER_KEY_FILE` names.
    pub fn read(path: &str) -> Result<Self> {
        let invalid = |cause: String| {
            Error::new(Status::InvalidSetting, format!("UCX_LISTENER_KEY_FILE={path}: {cause}"))
        };
        let mut bytes = Vec::new();
        // A pipe of this name must not hang the program.
        let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path);
        file.and_then(|it| it.take(LONGEST as u64 + 1).read_to_end(&mut bytes)).map_err(
            |error| {
                invalid(format!("cannot read it: {error}"))
                    .with_remedy("name a file that this user can read, by its whole path")
            },
        )?;
        Self::parse(&bytes).map_err(|cause| {
            invalid(cause).with_remedy(
                "make one with `head -c 32 /dev/urandom | base64`, and copy it to both sides",
            )
        })
    }

    /// Of text, the encoding and all white space do not count. Other bytes count as they are.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        if bytes.len() > LONGEST {
            return Err(format!("it is longer than {LONGEST} bytes, so it is no key"));
        }
        let (text, _, is_binary) = encoding_rs::UTF_8.decode(bytes);
        let text: String =
            text.chars().filter(|&c| !c.is_whitespace() && c != '\u{feff}').collect();
        let key = if is_binary { bytes } else { text.as_bytes() };
        match key.len() {
            0 => Err("it is empty".into()),
            len @ ..SHORTEST => Err(format!("its key has {len} bytes, and needs {SHORTEST}")),
            _ => Ok(Self::new(key)),
        }
    }

    pub(super) fn prove(&self, side: Side, binding: &Binding) -> hmac::Tag {
        hmac::sign(&self.key(), &statement(side, binding))
    }

    pub(super) fn is_proved(&self, side: Side, binding: &Binding, proof: &[u8]) -> bool {
        hmac::verify(&self.key(), &statement(side, binding), proof).is_ok()
    }

    fn key(&self) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, &self.0)
    }
}

fn statement(side: Side, binding: &Binding) -> Vec<u8> {
    let role = if side == Side::Caller { b"rucx caller" } else { b"rucx callee" };
    [&role[..], binding].concat()
}
