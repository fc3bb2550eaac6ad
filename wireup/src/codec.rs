//! The encoding of everything that is packed: addresses, keys and handshakes.
//!
//! ```text
//! prefix: 'r' | kind u8 | version u8 | whole length u16
//! ```
//! Numbers are little-endian. `bytes` and `str` are a `u8` length and that many bytes.

use ucs::{Error, Result, Status};

/// The version of every format and of the wire protocol. Peers must have the same one.
const VERSION: u8 = 6;
const MAGIC: u8 = b'r';

/// The length of the prefix.
pub const PREFIX: usize = 5;
/// The most that anything packed may have.
const MAX_PACKED: usize = 16 << 10;

/// What a packed value is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    /// A worker address.
    Address = b'A',
    /// A key to remote memory.
    Key = b'K',
    /// A message of the wireup state machine.
    Wireup = b'W',
    /// What a client and a listener tell each other.
    Introduction = b'I',
}

impl Kind {
    fn noun(self) -> &'static str {
        match self {
            Self::Address => "worker address",
            Self::Key => "remote key",
            Self::Wireup | Self::Introduction => "handshake",
        }
    }
}

fn invalid(cause: String) -> Error {
    Error::new(Status::InvalidParam, cause)
}

/// The whole length of the packed value that starts with `prefix`.
pub fn packed_len(prefix: [u8; PREFIX]) -> Result<usize> {
    let [magic, kind, version, len @ ..] = prefix;
    let len = usize::from(u16::from_le_bytes(len));
    if magic != MAGIC || !kind.is_ascii_uppercase() || !(PREFIX..=MAX_PACKED).contains(&len) {
        let cause = "these bytes are not from rucx: they are damaged, or from UCX itself";
        return Err(invalid(cause.into()).with_remedy("run both sides on rucx"));
    }
    if version != VERSION {
        let cause = format!("the peer has rucx wire version {version}, and this process {VERSION}");
        return Err(
            Error::new(Status::Unsupported, cause).with_remedy("run the same rucx on both sides")
        );
    }
    Ok(len)
}

/// Packs a value.
#[derive(Debug)]
pub struct Writer(Vec<u8>);

impl Writer {
    /// Starts with the prefix.
    pub fn new(kind: Kind) -> Self {
        Self(vec![MAGIC, kind as u8, VERSION, 0, 0])
    }

    /// Appends bytes whose length the reader knows.
    pub fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    /// Appends a number.
    pub fn u8(&mut self, value: u8) -> &mut Self {
        self.raw(&[value])
    }

    /// Appends a number.
    pub fn u32(&mut self, value: u32) -> &mut Self {
        self.raw(&value.to_le_bytes())
    }

    /// Appends a number.
    pub fn u64(&mut self, value: u64) -> &mut Self {
        self.raw(&value.to_le_bytes())
    }

    /// Appends the first 255 bytes, with their count.
    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        let len = u8::try_from(bytes.len()).unwrap_or(u8::MAX);
        self.u8(len).raw(&bytes[..len.into()])
    }

    /// Appends text, like [`bytes`](Self::bytes).
    pub fn str(&mut self, text: &str) -> &mut Self {
        self.bytes(text.as_bytes())
    }

    /// The packed value. A reader refuses it if it is over 16 KiB.
    pub fn finish(mut self) -> Vec<u8> {
        let len = u16::try_from(self.0.len()).unwrap_or(u16::MAX);
        self.0[3..PREFIX].copy_from_slice(&len.to_le_bytes());
        self.0
    }
}

/// Unpacks untrusted bytes.
#[derive(Debug)]
pub struct Reader<'a> {
    kind: Kind,
    rest: &'a [u8],
}

impl<'a> Reader<'a> {
    /// Checks the prefix. Bytes past the length that it states are ignored.
    pub fn new(kind: Kind, packed: &'a [u8]) -> Result<Self> {
        let mut reader = Self { kind, rest: packed };
        let prefix = reader.array()?;
        let len =
            packed_len(prefix).map_err(|error| error.context(format!("bad {}", kind.noun())))?;
        if prefix[1] != kind as u8 {
            return Err(invalid(format!("these bytes are from rucx, but not a {}", kind.noun())));
        }
        Ok(Self { kind, rest: reader.raw(len - PREFIX)? })
    }

    /// The error for content that makes no sense.
    pub fn damaged(&self) -> Error {
        invalid(format!("the {} is cut short or damaged", self.kind.noun()))
    }

    /// Whether everything has been read.
    pub fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    fn raw(&mut self, len: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..len).ok_or_else(|| self.damaged())
    }

    /// Reads all that is left.
    pub fn rest(&mut self) -> &'a [u8] {
        std::mem::take(&mut self.rest)
    }

    /// Reads a fixed number of bytes.
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.raw(N)?.try_into().map_err(|_| self.damaged())
    }

    /// Reads a number.
    pub fn u8(&mut self) -> Result<u8> {
        self.array().map(u8::from_le_bytes)
    }

    /// Reads a number.
    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    /// Reads a number.
    pub fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// Reads counted bytes.
    pub fn bytes(&mut self) -> Result<&'a [u8]> {
        let len = self.u8()?;
        self.raw(len.into())
    }

    /// Reads text, made fit to print.
    pub fn str(&mut self) -> Result<String> {
        Ok(String::from_utf8_lossy(self.bytes()?).replace(char::is_control, "?"))
    }
}
