//! The 32 bytes that each side of a new socket sends first.
//!
//! ```text
//! 0      4         6      8       16         24         32
//! | rucx | version | kind | proof | words[0] | words[1] |      little-endian
//! ```
//!
//! A proof is a hash of the kind and the called worker's id, keyed with its secret. So the secret
//! never travels, and whoever answers in that worker's place cannot make the welcome from the call.
//! A call in clear can be replayed. Between hosts both greetings travel inside [TLS](crate::tls).

use ucs::{Error, Result, Status};
use zerocopy::{
    FromBytes, Immutable, IntoBytes,
    little_endian::{U16, U64},
};

use crate::{Identity, tls};

const MAGIC: [u8; 4] = *b"rucx";
/// Covers everything that follows the greeting too: frames, and the layout of shared memory.
const VERSION: u16 = 4;

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Call = 1,
    Welcome = 2,
    /// The first word is an `errno`, or 0 for a call that was not meant for this worker.
    /// `ENOKEY` refuses clear text.
    Refusal = 3,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Greeting {
    magic: [u8; 4],
    version: U16,
    kind: U16,
    proof: U64,
    words: [U64; 2],
}

impl Greeting {
    pub fn new(kind: Kind, called: &Identity, words: [u64; 2]) -> Self {
        let proof = called.proof(&[&[kind as u8], &called.id.to_le_bytes()]);
        Self {
            magic: MAGIC,
            version: VERSION.into(),
            kind: (kind as u16).into(),
            proof: proof.into(),
            words: words.map(U64::new),
        }
    }

    /// How long the greeting that starts with `heard` is. What cannot be ours ends at once.
    pub(super) fn len(heard: &[u8]) -> usize {
        let is_ours = heard.iter().zip(MAGIC).all(|(&byte, ours)| byte == ours);
        if is_ours { size_of::<Self>() } else { heard.len() }
    }

    /// What was heard, filled up with zeroes.
    pub(super) fn parse(heard: &[u8]) -> Self {
        let mut bytes = [0; size_of::<Self>()];
        bytes.iter_mut().zip(heard).for_each(|(byte, heard)| *byte = *heard);
        zerocopy::transmute!(bytes)
    }

    /// Turns a call down for want of something that `error` names.
    pub fn refusal(called: &Identity, error: &Error) -> Self {
        let errno = match error.status() {
            Status::ExceedsLimit => libc::EMFILE,
            Status::NoMemory => libc::ENOMEM,
            Status::Busy => libc::EALREADY,
            _ => libc::EPROTO,
        };
        if matches!(errno, libc::EMFILE | libc::ENOMEM) {
            ucs::log!(Warn, "refused a peer's connection: {error}");
        }
        Self::new(Kind::Refusal, called, [errno as u64, 0])
    }

    /// The error for a call inside TLS that was answered with `heard` in clear. That may be the
    /// refusal of a callee which has not read the call, or cannot. It is never a welcome.
    pub(super) fn in_clear(heard: &[u8], called: &Identity) -> Error {
        let greeting = Self::parse(heard);
        let is_refusal = heard.len() == size_of::<Self>()
            && (greeting.magic, greeting.kind.get()) == (MAGIC, Kind::Refusal as u16);
        // A callee that asks for encryption has not seen this call as it was sent.
        let is_refusal = is_refusal && greeting.words[0].get() != libc::ENOKEY as u64;
        let refusal = greeting.check(Kind::Welcome, called).err().filter(|_| is_refusal);
        refusal.unwrap_or_else(|| tls::disturbed("what answered is not rucx"))
    }

    /// The transport's words, if this is the greeting expected.
    pub fn check(&self, kind: Kind, called: &Identity) -> Result<[u64; 2]> {
        let words = self.words.map(U64::get);
        let expected = Self::new(kind, called, words);
        if self.magic != MAGIC {
            Err(Error::new(Status::Protocol, "what answered is not rucx"))
        } else if self.version != expected.version {
            let cause = format!("it speaks wire version {}, and we speak {VERSION}", self.version);
            Err(Error::new(Status::Unsupported, cause).with_remedy("run one version of rucx"))
        } else if self.kind == expected.kind && self.proof.get() == expected.proof.get() {
            Ok(words)
        } else if self.kind.get() == Kind::Refusal as u16 && words[0] != 0 {
            let reason = std::io::Error::from_raw_os_error(words[0] as i32);
            let error = Error::new(Status::Rejected, format!("it refused the call: {reason}"));
            Err(match words[0] as i32 {
                libc::EMFILE => error.with_remedy("raise its descriptor limit with `ulimit -n`"),
                libc::ENOKEY => tls::disagreement(true),
                libc::EALREADY => Error::new(Status::Busy, error.cause()),
                _ => error,
            })
        } else {
            Err(tls::another_worker())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_called_worker_can_answer() {
        let worker = Identity { id: 1, secret: [2; 16] };
        let call = Greeting::new(Kind::Call, &worker, [3, 4]);
        assert_eq!(call.check(Kind::Call, &worker).unwrap(), [3, 4]);
        assert!(call.check(Kind::Call, &Identity { id: 9, ..worker }).is_err());
        assert!(call.check(Kind::Call, &Identity { secret: [9; 16], ..worker }).is_err());
        let echo = Greeting { kind: (Kind::Welcome as u16).into(), ..call };
        assert_eq!(echo.check(Kind::Welcome, &worker).unwrap_err().status(), Status::Unreachable);
    }

    #[test]
    fn a_version_mismatch_names_both_versions() {
        let worker = Identity { id: 1, secret: [2; 16] };
        let newer =
            Greeting { version: 77.into(), ..Greeting::new(Kind::Refusal, &worker, [0; 2]) };
        let error = newer.check(Kind::Welcome, &worker).unwrap_err();
        assert_eq!(error.cause(), format!("it speaks wire version 77, and we speak {VERSION}"));
    }
}
