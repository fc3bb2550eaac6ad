//! A session's start: the TLS handshake, the two proofs, and the first messages of the layer above.
//!
//! ```text
//! caller                                         callee
//! ClientHello                             ->
//!                                         <-     ServerHello ... Finished, with its raw public key
//! Finished, proof, hello                  ->
//!                                         <-     proof, answer
//!
//! proof:  | claim: u8 | HMAC-SHA256 of the side and the channel binding, keyed with the secret |
//! ```
//!
//! The callee proves nothing to a caller whose proof is wrong. A caller that has a secret and no
//! fingerprint holds its hello back until the callee's proof has come. Neither side passes on a
//! byte of the other's before its proof.

use std::{fmt, mem, net::Ipv4Addr, sync::Arc};

use rustls::{
    client::UnbufferedClientConnection,
    pki_types::ServerName,
    server::UnbufferedServerConnection,
    unbuffered::{ConnectionState, EncodeError, UnbufferedStatus},
};
use ucs::{Error, Result, Status};

use super::{
    Fingerprint, KeyPair, MAX_RECORD, Secret, Session,
    binding::{Binding, Tap},
    keys::{self, Presenter, WRONG_KEY},
    record::{Forged, Schedule},
    secret::Side,
};
use crate::Identity;

/// The most that a peer may send for the TLS handshake. Ours send a tenth of it.
const MAX_FLIGHTS: usize = 4 << 10;
/// The most that it may send after that, for its proof and its message.
const MAX_MESSAGE: usize = 64 << 10;
const PROOF: usize = 33;

/// The first byte of a proof.
const NO_SECRET: u8 = 0;
const HAS_SECRET: u8 = 1;
const WRONG_SECRET: u8 = 2;

/// Whom a caller accepts.
#[derive(Clone)]
pub(crate) enum Trust {
    /// The worker of an address.
    Worker(Identity, Fingerprint),
    /// A listener with the same key file, or with none.
    Listener(Option<Secret>),
}

/// What a callee shows, and whom it accepts.
#[derive(Clone)]
pub(crate) struct Guard {
    keys: KeyPair,
    secret: Option<Secret>,
    worker: Option<u64>,
}

impl Guard {
    pub fn worker(keys: &KeyPair, identity: &Identity) -> Self {
        let secret = Some(Secret::new(&identity.secret));
        Self { keys: keys.clone(), secret, worker: Some(identity.id) }
    }

    pub fn listener(keys: KeyPair, secret: Option<Secret>) -> Self {
        Self { keys, secret, worker: None }
    }
}

enum State {
    Calling(Box<UnbufferedClientConnection>),
    Answering(Box<UnbufferedServerConnection>),
    /// With the peer's proof so far.
    Proving(Box<Session>, Binding, Vec<u8>),
    Open(Box<Session>),
    Failed,
}

pub(crate) struct Handshake {
    state: State,
    side: Side,
    tap: Arc<Tap>,
    presenter: Option<Arc<Presenter>>,
    secret: Option<Secret>,
    /// The callee is a worker, whose key the caller knows.
    is_pinned: bool,
    /// The caller's, until it may be sent.
    hello: Vec<u8>,
    incoming: Vec<u8>,
    /// How much more the peer may send in this stage.
    allowance: usize,
}

impl fmt::Debug for Handshake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Handshake")
    }
}

impl Handshake {
    /// Starts a call that sends `hello` when that is safe. Like every method here, it adds what is
    /// to be sent to `out`.
    pub fn call(trust: &Trust, hello: &[u8], out: &mut Vec<u8>) -> Result<Self> {
        let (name, expected, secret) = match trust {
            Trust::Worker(identity, fingerprint) => {
                let name = keys::server_name(identity.id).try_into().expect("a valid name");
                (name, Some(*fingerprint), Some(Secret::new(&identity.secret)))
            }
            // An address is not sent as a name.
            Trust::Listener(secret) => {
                (ServerName::from(Ipv4Addr::UNSPECIFIED), None, secret.clone())
            }
        };
        let tap = Arc::default();
        let config = Arc::new(keys::client_config(expected, &tap));
        let state =
            State::Calling(UnbufferedClientConnection::new(config, name).map_err(unable)?.into());
        let mut this = Self::new(state, Side::Caller, tap, secret, expected.is_some());
        this.hello = hello.to_vec();
        this.shake(out).map(|()| this)
    }

    pub fn answer(guard: &Guard) -> Result<Self> {
        let (tap, presenter) = (Arc::default(), Presenter::new(&guard.keys, guard.worker));
        let config = Arc::new(keys::server_config(&presenter, &tap));
        let state =
            State::Answering(UnbufferedServerConnection::new(config).map_err(unable)?.into());
        let this =
            Self::new(state, Side::Callee, tap, guard.secret.clone(), guard.worker.is_some());
        Ok(Self { presenter: Some(presenter), ..this })
    }

    fn new(
        state: State,
        side: Side,
        tap: Arc<Tap>,
        secret: Option<Secret>,
        is_pinned: bool,
    ) -> Self {
        let (presenter, hello, incoming) = Default::default();
        let allowance = MAX_FLIGHTS;
        Self { state, side, tap, presenter, secret, is_pinned, hello, incoming, allowance }
    }

    /// Whether the caller has sent a TLS hello that names this worker, or any to a listener. That
    /// proves nothing, but one who only scans ports cannot.
    pub fn is_expected(&self) -> bool {
        self.presenter.as_ref().is_some_and(|it| it.is_named())
    }

    /// How much to read next. That never reaches past the record in which the peer's message ends.
    pub fn wanted(&self) -> usize {
        match self.state {
            // The peer sends nothing after its flight until we have answered.
            State::Calling(_) | State::Answering(_) => self.allowance.max(1),
            _ => Session::record_len(&self.incoming).unwrap_or(MAX_RECORD) - self.incoming.len(),
        }
    }

    /// Takes bytes from the socket, and adds those of the peer's message to `heard`. After an error
    /// `out` may hold a refusal.
    pub fn receive(&mut self, bytes: &[u8], heard: &mut Vec<u8>, out: &mut Vec<u8>) -> Result<()> {
        self.incoming.extend(bytes);
        let left = self.allowance.checked_sub(bytes.len());
        self.allowance = left.unwrap_or(0);
        (left.ok_or_else(|| disturbed("it is too long")))
            .and_then(|_| self.shake(out))
            .and_then(|()| self.open(heard, out))
            .inspect_err(|_| self.state = State::Failed)
    }

    /// Adds a message for a peer that has been heard.
    pub fn say(&mut self, message: &[u8], out: &mut Vec<u8>) {
        if let State::Open(session) = &mut self.state {
            session.append(message, out);
        }
    }

    /// Whether the peer has proved itself, and no record is half read.
    pub fn is_settled(&self) -> bool {
        matches!(self.state, State::Open(_)) && self.incoming.is_empty()
    }

    /// The session, once it [is settled](Self::is_settled).
    pub fn finish(self) -> Session {
        let State::Open(session) = self.state else { unreachable!("nothing has been heard") };
        *session
    }

    /// Runs the TLS handshake, one record at a time, since `rustls` must not see those after it.
    fn shake(&mut self, out: &mut Vec<u8>) -> Result<()> {
        // It keeps the start of a message that spans records in our buffer.
        let mut shown = 0;
        loop {
            let records = &mut self.incoming[..shown];
            let (discard, is_idle, is_done) = match &mut self.state {
                State::Calling(tls) => {
                    let (discard, is_idle) = step(tls.process_tls_records(records), out)?;
                    (discard, is_idle, !tls.is_handshaking())
                }
                State::Answering(tls) => {
                    let (discard, is_idle) = step(tls.process_tls_records(records), out)?;
                    (discard, is_idle, !tls.is_handshaking())
                }
                _ => return Ok(()),
            };
            self.incoming.drain(..discard);
            shown -= discard;
            match (is_idle, is_done, &self.incoming[shown..]) {
                (false, ..) => {}
                (true, true, _) => return self.take_keys(out),
                (.., [kind, ..]) if !(20..=23).contains(kind) => {
                    return Err(disturbed("what came is not TLS"));
                }
                (.., &[_, _, _, high, low, ref body @ ..]) => {
                    let len = usize::from(u16::from_be_bytes([high, low]));
                    match len {
                        MAX_FLIGHTS.. => return Err(disturbed("it is too long")),
                        _ if len > body.len() => return Ok(()),
                        _ => shown += super::HEADER + len,
                    }
                }
                _ => return Ok(()),
            }
        }
    }

    fn take_keys(&mut self, out: &mut Vec<u8>) -> Result<()> {
        let taken = match mem::replace(&mut self.state, State::Failed) {
            State::Calling(tls) => (tls.dangerous_into_kernel_connection())
                .map(|(keys, schedule)| Session::new(keys, Schedule::Caller(schedule))),
            State::Answering(tls) => (tls.dangerous_into_kernel_connection())
                .map(|(keys, schedule)| Session::new(keys, Schedule::Callee(schedule))),
            _ => unreachable!("the handshake has just ended"),
        };
        let mut session = Box::new(taken.map_err(disturbed)?);
        let binding = self.tap.binding().ok_or_else(|| disturbed("it has no exporter"))?;
        if self.side == Side::Caller {
            let mut first = self.proof(&binding);
            if self.is_pinned || self.secret.is_none() {
                first.append(&mut self.hello);
            }
            session.append(&first, out);
        }
        (self.state, self.allowance) = (State::Proving(session, binding, Vec::new()), MAX_MESSAGE);
        Ok(())
    }

    fn proof(&self, binding: &Binding) -> Vec<u8> {
        match &self.secret {
            Some(secret) => [&[HAS_SECRET], secret.prove(self.side, binding).as_ref()].concat(),
            None => bare(NO_SECRET),
        }
    }

    /// Opens the records that have come since the TLS handshake.
    fn open(&mut self, heard: &mut Vec<u8>, out: &mut Vec<u8>) -> Result<()> {
        let (session, plain) = match &mut self.state {
            State::Proving(session, _, proof) => (session, proof),
            State::Open(session) => (session, &mut *heard),
            State::Failed => return Err(disturbed("it has failed before")),
            _ => return Ok(()),
        };
        let opened = session.open(&mut self.incoming);
        let rest = opened.rest.map_err(|Forged| disturbed("a record was altered on its way"))?;
        plain.extend(&self.incoming[..opened.plain]);
        self.incoming.drain(..rest);
        self.state = match mem::replace(&mut self.state, State::Failed) {
            State::Proving(mut session, binding, plain) if plain.len() >= PROOF => {
                let (proof, message) = plain.split_at(PROOF);
                let verdict = self.judge(proof, &binding);
                let reply = match (self.side, &verdict) {
                    (Side::Caller, Ok(())) => mem::take(&mut self.hello),
                    (Side::Caller, Err(_)) => Vec::new(),
                    (Side::Callee, Err(_)) if self.secret.is_some() => bare(WRONG_SECRET),
                    (Side::Callee, _) => self.proof(&binding),
                };
                session.append(&reply, out);
                verdict?;
                heard.extend(message);
                State::Open(session)
            }
            other => other,
        };
        Ok(())
    }

    fn judge(&self, proof: &[u8], binding: &Binding) -> Result<()> {
        let peer = if self.side == Side::Caller { Side::Callee } else { Side::Caller };
        let cause = match (&self.secret, proof[0]) {
            (None, NO_SECRET) => return Ok(()),
            (Some(it), HAS_SECRET) if it.is_proved(peer, binding, &proof[1..]) => return Ok(()),
            _ if self.is_pinned => return Err(another_worker()),
            (None, _) => "it has a key file, and this side has none",
            (_, NO_SECRET) => "it has no key file, and this side has one",
            _ => "it has another key than this side's key file",
        };
        Err(Error::new(Status::InvalidSetting, cause)
            .with_remedy("set UCX_LISTENER_KEY_FILE to a copy of the same file on both sides"))
    }
}

/// A claim with no proof.
fn bare(claim: u8) -> Vec<u8> {
    [&[claim][..], &[0; PROOF - 1]].concat()
}

/// Does what `rustls` asks. Gives how many bytes it is done with, and whether it waits for more.
fn step<T>(status: UnbufferedStatus<'_, '_, T>, out: &mut Vec<u8>) -> Result<(usize, bool)> {
    let is_idle = match status.state {
        Ok(ConnectionState::EncodeTlsData(mut data)) => {
            let start = out.len();
            if let Err(EncodeError::InsufficientSize(size)) = data.encode(&mut []) {
                out.resize(start + size.required_size, 0);
                data.encode(&mut out[start..]).map_err(disturbed)?;
            }
            false
        }
        Ok(ConnectionState::TransmitTlsData(data)) => {
            data.done();
            false
        }
        Ok(ConnectionState::BlockedHandshake | ConnectionState::WriteTraffic(_)) => true,
        Ok(_) => return Err(disturbed("it was ended early")),
        Err(error) if error == WRONG_KEY => return Err(another_worker()),
        Err(error) => return Err(disturbed(error)),
    };
    Ok((status.discard, is_idle))
}

pub(crate) fn another_worker() -> Error {
    Error::new(Status::Unreachable, "another worker answered")
        .with_remedy("check that the address is complete and from this run of the peer")
}

/// With this status, a call is made again.
pub(crate) fn disturbed(cause: impl fmt::Display) -> Error {
    Error::new(Status::ConnectionReset, format!("the TLS handshake failed: {cause}"))
        .with_remedy("check that rucx listens there, and that nothing on the path alters traffic")
}

fn unable(error: rustls::Error) -> Error {
    Error::new(Status::Io, format!("cannot start a TLS handshake: {error}"))
}
