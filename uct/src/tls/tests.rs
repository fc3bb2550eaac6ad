use std::{io::Read, io::Write, sync::Arc};

use ucs::Result;

use super::{
    binding::{LABEL, Tap},
    keys::{self, Presenter},
    *,
};
use crate::Identity;

/// One side, with what it has heard and has yet to send.
struct End {
    tls: Handshake,
    heard: Vec<u8>,
    out: Vec<u8>,
}

impl End {
    fn call(trust: &Trust) -> Self {
        let mut out = Vec::new();
        Self { tls: Handshake::call(trust, b"hello", &mut out).unwrap(), heard: vec![], out }
    }

    fn answer(guard: &Guard) -> Self {
        Self { tls: Handshake::answer(guard).unwrap(), heard: vec![], out: vec![] }
    }

    fn receive(&mut self, bytes: &[u8], piece: usize) -> Result<()> {
        bytes.chunks(piece).try_for_each(|it| self.tls.receive(it, &mut self.heard, &mut self.out))
    }
}

/// How a call has gone.
struct Talk {
    ends: [End; 2],
    results: [Result<()>; 2],
    /// All that each side has sent.
    sent: [Vec<u8>; 2],
}

/// Runs a call in pieces of a length. `meddle` gets each byte, and its place among all of them.
fn talk(trust: &Trust, guard: &Guard, piece: usize, meddle: impl Fn(usize, &mut u8)) -> Talk {
    let ends = [End::call(trust), End::answer(guard)];
    let mut talk = Talk { ends, results: [Ok(()), Ok(())], sent: Default::default() };
    let mut has_answered = false;
    for (from, to) in [(0, 1), (1, 0)].repeat(4) {
        let End { tls, heard, out } = &mut talk.ends[from];
        if from == 1 && heard == b"hello" && !std::mem::replace(&mut has_answered, true) {
            tls.say(b"welcome", out);
        }
        let (mut bytes, start) = (std::mem::take(out), talk.sent[0].len() + talk.sent[1].len());
        bytes.iter_mut().zip(start..).for_each(|(byte, place)| meddle(place, byte));
        if talk.results[to].is_ok() {
            talk.results[to] = talk.ends[to].receive(&bytes, piece);
        }
        talk.sent[from].extend(bytes);
    }
    talk
}

fn plainly(trust: &Trust, guard: &Guard) -> Talk {
    talk(trust, guard, 4096, |_, _| {})
}

impl Talk {
    fn heard(&self) -> [&[u8]; 2] {
        self.ends.each_ref().map(|end| &end.heard[..])
    }

    fn error(&self) -> Error {
        assert_eq!(self.heard(), [b""; 2]);
        self.results[0].clone().unwrap_err()
    }
}

fn worker() -> (Identity, Trust, Guard) {
    let (identity, keys) = (Identity::random().unwrap(), KeyPair::generate().unwrap());
    (identity, Trust::Worker(identity, keys.fingerprint), Guard::worker(&keys, &identity))
}

fn listener(secret: Option<&[u8]>) -> Guard {
    Guard::listener(KeyPair::generate().unwrap(), secret.map(Secret::new))
}

fn sessions() -> [Session; 2] {
    let (_, trust, guard) = worker();
    plainly(&trust, &guard).ends.map(|end| end.tls.finish())
}

fn sealed(session: &mut Session, plain: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    session.append(plain, &mut bytes);
    bytes
}

/// The plain text, and whether every record was sound.
fn opened(session: &mut Session, mut bytes: Vec<u8>) -> (Vec<u8>, bool) {
    let opened = session.open(&mut bytes);
    (bytes[..opened.plain].into(), opened.rest == Ok(bytes.len()))
}

#[test]
fn a_call_succeeds_in_pieces_of_any_length() {
    let (_, trust, guard) = worker();
    for piece in [1, 2, 5, 77, 4096] {
        let talk = talk(&trust, &guard, piece, |_, _| {});
        assert_eq!(talk.heard(), [&b"welcome"[..], b"hello"]);
        assert!(talk.ends.iter().all(|end| end.tls.is_settled()) && talk.ends[1].tls.is_expected());
    }
}

#[test]
fn an_altered_byte_is_a_reset_or_changes_nothing() {
    let (_, trust, guard) = worker();
    let (len, mut harmless) = (plainly(&trust, &guard).sent.concat().len(), 0);
    for place in 0..len {
        let talk =
            talk(&trust, &guard, 4096, |at, byte| *byte ^= u8::from(at == place) << (at % 8));
        for error in talk.results.iter().filter_map(|it| it.as_ref().err()) {
            assert_eq!(error.status(), Status::ConnectionReset, "byte {place}: {error}");
        }
        let [caller, callee] = talk.heard();
        assert!(b"welcome".starts_with(caller) && b"hello".starts_with(callee));
        harmless += usize::from(!caller.is_empty());
    }
    // TLS ignores the two version bytes of the records before its keys.
    assert!(harmless <= 2 * 6, "{harmless} of {len} bytes do not count");
}

#[test]
fn another_key_or_another_secret_is_another_worker() {
    let (identity, trust, guard) = worker();
    // Whoever holds the address can pass the proofs, but has not the key.
    let impostor = Guard::worker(&KeyPair::generate().unwrap(), &identity);
    let talk = plainly(&trust, &impostor);
    assert_eq!(talk.error().status(), Status::Unreachable);
    let for_middleboxes = [20, 3, 3, 0, 1, 1];
    assert_eq!(talk.sent[0][End::call(&trust).out.len()..], for_middleboxes, "it has said more");

    let Trust::Worker(_, fingerprint) = trust else { unreachable!() };
    let talk = plainly(&Trust::Worker(Identity::random().unwrap(), fingerprint), &guard);
    assert_eq!(talk.error().status(), Status::Unreachable);
    assert!(talk.results[1].is_err() && !talk.ends[1].tls.is_expected());
}

#[test]
fn a_recorded_call_fails() {
    let (_, trust, guard) = worker();
    let (recorded, mut callee) = (plainly(&trust, &guard).sent[0].clone(), End::answer(&guard));
    assert_eq!(callee.receive(&recorded, 4096).unwrap_err().status(), Status::ConnectionReset);
    assert_eq!(callee.heard, b"");
}

/// A connection of `rustls` alone, and one of ours.
fn shake_with(peer: &mut rustls::Connection, ours: &mut End) -> Result<Vec<u8>> {
    let mut plain = Vec::new();
    for _ in 0..3 {
        let (mut theirs, out) = (Vec::new(), std::mem::take(&mut ours.out));
        let mut rest = &out[..];
        while !rest.is_empty() {
            peer.read_tls(&mut rest).unwrap();
            peer.process_new_packets().unwrap();
        }
        let _until_it_would_block = peer.reader().read_to_end(&mut plain);
        while peer.wants_write() {
            peer.write_tls(&mut theirs).unwrap();
        }
        ours.receive(&theirs, 4096)?;
    }
    Ok(plain)
}

fn plain_server(tap: &Arc<Tap>) -> rustls::Connection {
    let presenter = Presenter::new(&KeyPair::generate().unwrap(), None);
    rustls::ServerConnection::new(keys::server_config(&presenter, tap).into()).unwrap().into()
}

fn plain_client() -> rustls::Connection {
    let (config, name) = (keys::client_config(None, &Arc::default()), "x".try_into().unwrap());
    rustls::ClientConnection::new(config.into(), name).unwrap().into()
}

#[test]
fn a_proof_that_is_relayed_or_reflected_fails() {
    let key = [7; 32];
    let mut caller = End::call(&Trust::Listener(Some(Secret::new(&key))));
    let mut middle = plain_server(&Arc::default());
    let proof = shake_with(&mut middle, &mut caller).unwrap();
    assert_eq!(proof.len(), 33, "the hello has gone to one who has proved nothing");

    let (mut onward, mut callee) = (plain_client(), End::answer(&listener(Some(&key))));
    onward.writer().write_all(&[&proof[..], b"hello"].concat()).unwrap();
    assert_eq!(shake_with(&mut onward, &mut callee).unwrap_err().status(), Status::InvalidSetting);
    assert_eq!(callee.heard, b"");

    middle.writer().write_all(&proof).unwrap();
    assert_eq!(shake_with(&mut middle, &mut caller).unwrap_err().status(), Status::InvalidSetting);
    assert_eq!(caller.out, b"");
}

#[test]
fn binding_records_and_renewals_agree_with_rustls() {
    let tap = Arc::<Tap>::default();
    let (mut peer, mut ours) = (plain_server(&tap), End::call(&Trust::Listener(None)));
    peer.writer().write_all(&[0; 33]).unwrap();
    assert_eq!(shake_with(&mut peer, &mut ours).unwrap()[33..], *b"hello");
    assert_eq!(tap.binding(), peer.export_keying_material([0; 32], LABEL, None).ok());

    let mut session = ours.tls.finish();
    session.renew_at = 3;
    for round in 0..20_u8 {
        let (message, mut back) = (vec![round; 1 + 777 * usize::from(round)], Vec::new());
        let bytes = sealed(&mut session, &message);
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            peer.read_tls(&mut rest).unwrap();
            peer.process_new_packets().unwrap();
        }
        let _until_it_would_block = peer.reader().read_to_end(&mut back);
        assert_eq!(back, message);
        if round % 7 == 6 {
            peer.refresh_traffic_keys().unwrap();
        }
        peer.writer().write_all(&message).unwrap();
        back.clear();
        peer.write_tls(&mut back).unwrap();
        assert_eq!(opened(&mut session, back), (message, true));
    }
}

#[test]
fn a_key_is_renewed_at_half_of_the_ciphers_limit() {
    let [mut a, mut b] = sessions();
    assert_eq!(a.renew_at, 1 << 23);
    a.renew_at = 4;
    let mut lens = Vec::new();
    for number in 0..12 {
        let bytes = sealed(&mut a, &[number]);
        lens.push(bytes.len());
        assert_eq!(opened(&mut b, bytes), (vec![number], true));
    }
    // The first key has also sealed the caller's proof.
    assert_eq!(lens, [23, 23, 23, sealed_len(1)].repeat(3));
}

#[test]
fn nothing_counts_from_a_forged_record_on() {
    type Harm = fn(&mut Vec<Vec<u8>>);
    let harms: [Harm; 7] = [
        |it| it[1][0] ^= 1,
        |it| it[1][4] ^= 1,
        |it| it[1][6] ^= 1,
        |it| *it[1].last_mut().unwrap() ^= 1,
        |it| it[1] = it[0].clone(),
        |it| it[1].clear(),
        |it| _ = it[1].pop(),
    ];
    for harm in harms {
        let [mut a, mut b] = sessions();
        let mut records = [b"one", b"two", b"six"].map(|it| sealed(&mut a, it)).to_vec();
        harm(&mut records);
        assert_eq!(opened(&mut b, records.concat()), (b"one".into(), false));
    }
    let [mut a, _] = sessions();
    let reflected = sealed(&mut a, b"one");
    assert_eq!(opened(&mut a, reflected), (vec![], false));
}

#[test]
fn a_listener_and_its_client_need_the_same_key_or_none() {
    let [one, two] = [Some(&[1; 32][..]), Some(&[2; 32])];
    let call = |own: Option<&[u8]>, theirs| {
        plainly(&Trust::Listener(own.map(Secret::new)), &listener(theirs))
    };
    for key in [None, one] {
        assert_eq!(call(key, key).heard(), [&b"welcome"[..], b"hello"]);
    }
    for (own, theirs, status, cause) in [
        (one, two, Status::InvalidSetting, "another key"),
        (None, one, Status::InvalidSetting, "this side has none"),
        (one, None, Status::InvalidSetting, "it has no key file"),
    ] {
        let error = call(own, theirs).error();
        assert!(error.status() == status && error.cause().contains(cause), "{error}");
        assert!(error.to_string().contains("UCX_LISTENER_KEY_FILE"));
    }
}

#[test]
fn a_key_file_counts_however_it_was_saved() {
    const KEY: &str = "q0Jf3mD8sZ1yVb7nR4tXe6LwK9uHc2aP5gT+oYiN/Ec=";
    let proof = |bytes: &[u8]| {
        Secret::parse(bytes).map(|it| it.prove(secret::Side::Caller, &[0; 32]).as_ref().to_vec())
    };
    let utf16 = |order: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{KEY}\r\n").encode_utf16().flat_map(order).collect::<Vec<_>>()
    };
    let clean = proof(KEY.as_bytes()).unwrap();
    for saved in [
        format!("{KEY}\n").into_bytes(),
        format!("\u{feff}{KEY}\r\n\r\n").into(),
        format!(" {}\n{}\u{a0}\t", &KEY[..20], &KEY[20..]).into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ] {
        assert_eq!(proof(&saved).unwrap(), clean, "{saved:?}");
    }
    assert_ne!(proof(KEY.to_lowercase().as_bytes()).unwrap(), clean);
    // In bytes that are no text, a blank is a byte like any other.
    assert_ne!(proof(&[0x80, b' '].repeat(16)).unwrap(), proof(&[0x80, b'\n'].repeat(16)).unwrap());
    for (saved, cause) in [
        (&b""[..], "empty"),
        (b" \r\n", "empty"),
        (b"hunter2\n", "has 7"),
        (&[1; 20_000], "longer"),
    ] {
        assert!(proof(saved).unwrap_err().contains(cause));
    }
    for path in ["/", "/no/such/file"] {
        let error = Secret::read(path).err().unwrap();
        assert!(error.cause().starts_with(&format!("UCX_LISTENER_KEY_FILE={path}: cannot read")));
    }
}

#[test]
fn only_a_socket_that_stays_on_its_host_may_be_clear() {
    for (own, peer, leaves) in [
        ("127.0.0.1", "127.0.0.9", false),
        ("10.0.0.1", "10.0.0.1", false),
        ("::ffff:10.0.0.1", "::ffff:127.0.0.1", false),
        ("10.0.0.1", "10.0.0.2", true),
        ("fe80::1", "fe80::2", true),
    ] {
        let insists = |mode: Mode| mode.insists(own.parse().unwrap(), peer.parse().unwrap());
        assert_eq!([Mode::Auto, Mode::Always, Mode::Never].map(insists), [leaves, true, false]);
    }
}
