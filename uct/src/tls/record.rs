//! The record layer of TLS 1.3 (RFC 8446, section 5), on keys that `rustls` has handed over.
//!
//! ```text
//! | 23 | 3 | 3 | length: u16, big-endian | encrypted: content, its type: u8 | tag: 16 bytes |
//! ```
//!
//! `rustls`'s own allocates and copies each record twice. This is the division of work that its
//! [`kernel`](rustls::kernel) module is for: it derives every key, and we count the records and ask
//! for the next key in time.

use ring::aead::{self, Aad, LessSafeKey, UnboundKey};
use rustls::{
    ConnectionTrafficSecrets, ExtractedSecrets,
    client::ClientConnectionData,
    crypto::cipher::{Iv, Nonce, make_tls13_aad},
    kernel::KernelConnection,
    server::ServerConnectionData,
};

pub(crate) const HEADER: usize = 5;
const TAG: usize = 16;
const OVERHEAD: usize = HEADER + 1 + TAG;
/// The most content in one record.
pub(crate) const MAX_PLAIN: usize = 16 << 10;
pub(crate) const MAX_RECORD: usize = MAX_PLAIN + OVERHEAD;

const HANDSHAKE: u8 = 22;
const DATA: u8 = 23;
/// The message that announces a new key. A last byte of 1 would ask for one in return.
const KEY_UPDATE: [u8; 5] = [24, 0, 0, 1, 0];

/// The most that [`Session::seal`] makes of `len` bytes.
pub(crate) const fn sealed_len(len: usize) -> usize {
    len + OVERHEAD + KEY_UPDATE.len() + OVERHEAD
}

/// The key schedule.
pub(super) enum Schedule {
    Caller(KernelConnection<ClientConnectionData>),
    Callee(KernelConnection<ServerConnectionData>),
}

/// The key of one direction.
struct Key {
    key: LessSafeKey,
    iv: Iv,
    /// The number of the next record.
    sequence: u64,
}

impl Key {
    fn new((sequence, secrets): (u64, ConnectionTrafficSecrets)) -> Self {
        let ConnectionTrafficSecrets::Aes128Gcm { key, iv } = secrets else {
            unreachable!("only one suite is offered")
        };
        let key = UnboundKey::new(&aead::AES_128_GCM, key.as_ref()).expect("a key of the suite");
        Self { key: LessSafeKey::new(key), iv, sequence }
    }

    #[inline]
    fn next_nonce(&mut self) -> aead::Nonce {
        self.sequence += 1;
        aead::Nonce::assume_unique_for_key(Nonce::new(&self.iv, self.sequence - 1).0)
    }

    /// Makes a record around the `len` bytes at `room[HEADER..]`, and gives its length.
    #[inline]
    fn seal(&mut self, kind: u8, room: &mut [u8], len: usize) -> usize {
        let (header, nonce) = (make_tls13_aad(len + 1 + TAG), self.next_nonce());
        room[..HEADER].copy_from_slice(&header);
        let (content, tag) = room[HEADER..len + OVERHEAD].split_at_mut(len + 1);
        content[len] = kind;
        let sealed = self.key.seal_in_place_separate_tag(nonce, Aad::from(header), content);
        tag.copy_from_slice(sealed.expect("a record is short").as_ref());
        len + OVERHEAD
    }
}

/// A record that the peer has not sent, or not at this place. The session is of no more use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Forged;

/// How far [`Session::open`] has come.
pub(crate) struct Opened {
    /// So much plain text is now at the front.
    pub plain: usize,
    /// Where the first record starts that is not whole.
    pub rest: Result<usize, Forged>,
}

/// Both directions of an established session.
pub(crate) struct Session {
    send: Key,
    receive: Key,
    /// The sending key is renewed when it has sealed so many records.
    pub(super) renew_at: u64,
    /// The peer has asked for a renewal.
    must_renew: bool,
    schedule: Schedule,
}

impl Session {
    pub(super) fn new(secrets: ExtractedSecrets, schedule: Schedule) -> Self {
        let suite = match &schedule {
            Schedule::Caller(it) => it.negotiated_cipher_suite(),
            Schedule::Callee(it) => it.negotiated_cipher_suite(),
        };
        let renew_at = suite.tls13().expect("only TLS 1.3").common.confidentiality_limit / 2;
        let (send, receive) = (Key::new(secrets.tx), Key::new(secrets.rx));
        Self { send, receive, renew_at, must_renew: false, schedule }
    }

    /// Makes a record at the front of `room`, of the `len` bytes that `fill` writes, and gives how
    /// much of `room` that took. `len` is at most [`MAX_PLAIN`], and `room` has [`sealed_len`].
    #[inline]
    pub fn seal(&mut self, room: &mut [u8], len: usize, fill: impl FnOnce(&mut [u8])) -> usize {
        let is_due = self.send.sequence >= self.renew_at || self.must_renew;
        let start = if is_due { self.renew(room) } else { 0 };
        fill(&mut room[start + HEADER..][..len]);
        start + self.send.seal(DATA, &mut room[start..], len)
    }

    #[cold]
    fn renew(&mut self, room: &mut [u8]) -> usize {
        room[HEADER..][..KEY_UPDATE.len()].copy_from_slice(&KEY_UPDATE);
        let len = self.send.seal(HANDSHAKE, room, KEY_UPDATE.len());
        let next = match &mut self.schedule {
            Schedule::Caller(it) => it.update_tx_secret(),
            Schedule::Callee(it) => it.update_tx_secret(),
        };
        (self.send, self.must_renew) = (Key::new(next.expect("TLS 1.3 has updates")), false);
        len
    }

    /// Adds `plain` to `out`, as records.
    pub fn append(&mut self, plain: &[u8], out: &mut Vec<u8>) {
        for piece in plain.chunks(MAX_PLAIN) {
            let start = out.len();
            out.resize(start + sealed_len(piece.len()), 0);
            let len = self.seal(&mut out[start..], piece.len(), |it| it.copy_from_slice(piece));
            out.truncate(start + len);
        }
    }

    /// The length of the record that starts with `bytes`, or of a header while that is not whole.
    #[inline]
    pub fn record_len(bytes: &[u8]) -> Result<usize, Forged> {
        let Some(header) = bytes.first_chunk::<HEADER>() else { return Ok(HEADER) };
        let len = usize::from(u16::from_be_bytes([header[3], header[4]]));
        let is_sound =
            *header == make_tls13_aad(len) && (OVERHEAD..=MAX_RECORD).contains(&(HEADER + len));
        if is_sound { Ok(HEADER + len) } else { Err(Forged) }
    }

    /// Decrypts the whole records in `bytes`, and moves their content together at the front.
    /// Nothing of a forged record, or of any after it, counts as plain text.
    #[inline]
    pub fn open(&mut self, bytes: &mut [u8]) -> Opened {
        let (mut plain, mut start) = (0, 0);
        let rest = loop {
            let end = match Self::record_len(&bytes[start..]) {
                Ok(len) if start + len <= bytes.len() => start + len,
                other => break other.map(|_| start),
            };
            match self.open_record(&mut bytes[plain..end], start + HEADER - plain) {
                Ok(len) => (plain, start) = (plain + len, end),
                Err(forged) => break Err(forged),
            }
        };
        Opened { plain, rest }
    }

    /// Decrypts `bytes[body..]` to the front, and gives how much data that was.
    #[inline]
    fn open_record(&mut self, bytes: &mut [u8], body: usize) -> Result<usize, Forged> {
        let (header, nonce) = (make_tls13_aad(bytes.len() - body), self.receive.next_nonce());
        let opened = self.receive.key.open_within(nonce, Aad::from(header), bytes, body..);
        let content = opened.map_err(|_| Forged)?;
        // Zeroes after the type are padding.
        let len = content.iter().rposition(|&byte| byte != 0).ok_or(Forged)?;
        match (content[len], &content[..len]) {
            (DATA, _) => Ok(len),
            (HANDSHAKE, &[24, 0, 0, 1, asks @ (0 | 1)]) => self.follow(asks == 1).map(|()| 0),
            _ => Err(Forged),
        }
    }

    #[cold]
    fn follow(&mut self, asks: bool) -> Result<(), Forged> {
        let next = match &mut self.schedule {
            Schedule::Caller(it) => it.update_rx_secret(),
            Schedule::Callee(it) => it.update_rx_secret(),
        };
        self.receive = Key::new(next.map_err(|_| Forged)?);
        self.must_renew |= asks;
        Ok(())
    }
}
