//! TLS under `tcp` and listeners: damage on the path, and a peer that is inside but has no secret.

use std::io::{Read, Write};

use rucx_sim::Random;
use ucs::{Span, Status};
use uct::{EpId, Event, Flow, Peer, Sink, internals::TlsEnd};

use crate::{
    assert_one_line,
    peer::{self, Subject, receive, send},
};

/// Checks that messages come whole and in order. Each is its number, repeated.
#[derive(Default)]
struct Numbered {
    next: u8,
    ep: Option<EpId>,
    has_failed: bool,
}

fn message(number: u8) -> Vec<u8> {
    vec![number; [0, 100, 8000][usize::from(number) % 3]]
}

impl Sink for Numbered {
    fn am(&mut self, _: EpId, id: u8, data: Span<'_>) -> Flow {
        assert!(id == self.next && data.skip(8).to_vec() == message(id), "a false message came");
        self.next += 1;
        Flow::More
    }

    fn event(&mut self, event: Event) {
        match event {
            Event::Accepted(ep) | Event::Connected(ep) => self.ep = Some(ep),
            Event::Failed(_, error) => {
                assert_eq!(error.status(), Status::ConnectionReset, "{error}");
                assert_one_line(error);
                self.has_failed = true;
            }
            _ => {}
        }
    }
}

/// Stands between two live interfaces, and damages or splits what they send, from the first byte.
pub fn path(mut random: Random) {
    let mut sides = [(); 2].map(|()| (Subject::new("tcp_tls"), Numbered::default(), 0));
    let middle = peer::listen(&peer::loopback(0));
    let address = sides[1].0.address_at(&middle);
    let identity = sides[1].0.identity;
    sides[0].0.iface.connect(Peer { identity: &identity, address: &address, name: "x" }).unwrap();
    let sockets = [peer::accept(&middle, || sides[0].0.step()), sides[1].0.knock().0];
    let (mut held, rarity) = ([vec![], vec![]], random.pick(&[2, 6, 20]));
    for turn in 0..24 {
        let (side, other) = (turn % 2, 1 - turn % 2);
        let (subject, sink, sent) = &mut sides[side];
        subject.iface.control(sink);
        subject.iface.drain(sink);
        if let Some(ep) = sink.ep.filter(|_| !sink.has_failed) {
            for _ in 0..random.below(4) {
                let accepted = subject.iface.am_short(ep, *sent, 0, message(*sent)[..].into());
                *sent += u8::from(accepted.is_ok());
            }
        }
        let mut bytes = receive(&sockets[side]).unwrap_or_default().0;
        if !bytes.is_empty() && random.one_in(rarity) {
            random.damage(&mut bytes);
        }
        held[side].extend(bytes);
        let len = held[side].len();
        let len = if random.one_in(4) { random.below(len + 1) } else { len };
        send(&sockets[other], held[side].drain(..len).as_slice(), &[]);
    }
    // Before the listener in the middle, so that nothing dials a port that is not ours.
    drop(sides);
}

/// Completes TLS with one side of a listener's handshake, and then sends any plain text.
pub fn inside(mut random: Random) {
    const HELLO: &[u8] = b"an address and its secret";
    let key_file = if random.one_in(2) { random.bytes(80) } else { Vec::new() };
    let (mut end, has_key, mut peer) = TlsEnd::pair(random.one_in(2), &key_file, HELLO).unwrap();
    let (mut said, mut told) = (Vec::new(), Vec::new());
    for _ in 0..8 {
        let mut words = if said.is_empty() { vec![0; 33] } else { random.bytes(100) };
        if said.is_empty() && random.one_in(2) {
            words[0] = random.below(4) as u8;
            words.truncate(random.below(40).max(1));
        }
        peer.writer().write_all(&words).unwrap();
        said.extend(words);
        if !peer.is_handshaking() && random.one_in(4) {
            peer.refresh_traffic_keys().unwrap();
        }
        if random.one_in(30) {
            peer.send_close_notify();
        }
        let mut out = &std::mem::take(&mut end.out)[..];
        while !out.is_empty() && peer.read_tls(&mut out).is_ok() {
            peer.process_new_packets().expect("our records are sound");
        }
        let _until_it_would_block = peer.reader().read_to_end(&mut told);
        let mut bytes = Vec::new();
        while peer.wants_write() {
            peer.write_tls(&mut bytes).unwrap();
        }
        let piece = random.pick(&[1, 7, 4096]);
        if let Err(error) = bytes.chunks(piece).try_for_each(|it| end.receive(it)) {
            assert_one_line(error);
            break;
        }
    }
    if has_key {
        assert!(end.heard.is_empty() && told.len() <= 33, "it has trusted a peer with no key");
    } else {
        assert!(said.get(33..).unwrap_or_default().starts_with(&end.heard));
    }
}
