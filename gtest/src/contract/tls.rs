//! What `tcp` must get right when it encrypts: meddling on the path, impostors and settings.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    time::Duration,
};

use ucs::Status;
use uct::{Access, Caps, Identity};

use super::{
    buffer::Buffer,
    net::{End, Net},
    node::{Contact, Node, State},
    op::{Call, Op},
    socket::{assert_names, knock, turned_away},
};
use crate::harness::{
    config, readable,
    relay::{Harm, Relay, Toward},
};

cases![
    a_spoiled_record_resets_its_endpoint_and_delivers_nothing,
    a_spoiled_put_leaves_the_target_as_it_was,
    a_spoiled_handshake_is_repeated_or_a_reset,
    a_recorded_call_opens_nothing,
    another_key_or_secret_is_another_worker,
    sides_that_disagree_name_the_setting,
    nobody_can_force_clear_text,
    a_crowd_in_its_handshakes_is_not_taken_for_strangers,
];

/// A relay before the node of `to`, and the contact that leads through it.
fn relayed(net: &Net, to: End) -> (Relay, Contact) {
    let (relay, address) = Relay::before(&net[to].contact.address);
    (relay, Contact { address, ..net[to].contact.clone() })
}

fn call(net: &mut Net, from: End, to: &Contact) -> ucs::Result<End> {
    net.start_connect(from, to).and_then(|end| net.connected(end))
}

fn a_spoiled_record_resets_its_endpoint_and_delivers_nothing() {
    let (mut net, a, b) = Net::pair(Caps::empty());
    let (relay, contact) = relayed(&net, b);
    for (toward, harm) in
        Harm::ALL.into_iter().flat_map(|it| [(Toward::Callee, it), (Toward::Caller, it)])
    {
        let ends = (call(&mut net, a, &contact).unwrap(), net.accepted(b));
        let (from, to) = if toward == Toward::Callee { ends } else { (ends.1, ends.0) };
        relay.plan(toward, 3, harm);
        // Each is a record of its own. The sender may hear of the reset before the last.
        (0..6).for_each(|number| _ = net.try_send(from, number));
        net.expect(to, 0..3);
        let error = net.failure(to);
        assert_eq!(error.status(), Status::ConnectionReset, "{harm:?}: {error}");
        if harm != Harm::Truncate {
            assert_names(&error, &["TLS record", "altered"]);
        }
        assert!(net.seen(to).messages.is_empty(), "{harm:?} toward the {toward:?}");
        assert_eq!(net.failure(from).status(), Status::ConnectionReset);
    }
    net.send(a, 0..10);
    net.expect(b, 0..10);
}

fn a_spoiled_put_leaves_the_target_as_it_was() {
    const LEN: usize = 1 << 20;
    let (mut net, a, b) = Net::pair(Caps::empty());
    let (relay, contact) = relayed(&net, b);
    let (c, d) = (call(&mut net, a, &contact).unwrap(), net.accepted(b));
    let (target, local) =
        (net.targets(c, d, LEN, Access::all()).remove(0), Buffer::local(&*net[c].md, LEN));
    target.buffer.write(0, &vec![0; LEN]);
    local.write(0, &vec![1; LEN]);
    relay.plan(Toward::Callee, 10, Harm::Alter);
    net.call(c, Op::PutZcopy, &Call::rma(&local, 0..LEN, target.at(0))).unwrap();
    assert_eq!(net.failure(d).status(), Status::ConnectionReset);
    net.failure(c);
    let bytes = target.buffer.read(0..LEN);
    let written = bytes.iter().take_while(|&&byte| byte == 1).count();
    assert!((9 << 14..10 << 14).contains(&written), "{written} bytes came from ten records");
    assert!(bytes[written..].iter().all(|&byte| byte == 0));
}

fn a_spoiled_handshake_is_repeated_or_a_reset() {
    let (mut net, a, b) = Net::pair(Caps::empty());
    let (relay, contact) = relayed(&net, b);
    // Each side sends its hello, a record for middleboxes, the rest of TLS's part, and its proof.
    for (toward, spared) in (0..4).flat_map(|it| [(Toward::Callee, it), (Toward::Caller, it)]) {
        for harm in [Harm::Alter, Harm::Truncate] {
            relay.plan(toward, spared, harm);
            if let Err(error) = call(&mut net, a, &contact) {
                assert_eq!(error.status(), Status::ConnectionReset, "{error}");
            }
            assert!(relay.has_struck(), "record {spared} toward the {toward:?}");
        }
    }
    call(&mut net, a, &contact).unwrap();
}

fn a_recorded_call_opens_nothing() {
    let (mut net, a, b) = Net::pair(Caps::empty());
    let (relay, contact) = relayed(&net, b);
    let (c, d) = (call(&mut net, a, &contact).unwrap(), net.accepted(b));
    net.send(c, [0]);
    net.expect(d, [0]);
    let mut socket = knock(&net[b].contact);
    socket.write_all(&relay.recording()).unwrap();
    turned_away(&mut net, socket);
    assert!(net.seen(b).accepted.is_empty() && net.seen(b).messages.is_empty());
}

fn another_key_or_secret_is_another_worker() {
    let (mut net, a, b) = Net::pair(Caps::empty());
    let (mut other_key, mut other_secret) = (net[b].contact.clone(), net[b].contact.clone());
    *other_key.address.last_mut().unwrap() ^= 1;
    other_secret.identity.secret[0] ^= 1;
    // A worker that does not encrypt has got the port.
    let (mut clear, mut successor) = (Node::new(&settings("n"), false), net[b].contact.clone());
    successor.address[9..11].copy_from_slice(&clear.contact.address[9..11]);
    for contact in [other_key, other_secret, successor] {
        let end = net.start_connect(a, &contact).unwrap();
        let error = net.drive("a failure", |net| net.step() | clear.step(), |net| net.failed(end));
        assert_eq!(error.status(), Status::Unreachable);
        assert_names(&error, &["another worker answered"]);
    }
    assert!(net.seen(b).accepted.is_empty());
}

fn settings(encrypt: &str) -> ucs::Settings {
    config().settings(&[("TCP_ENCRYPT", encrypt)])
}

/// Has a new node with one setting call `contact`, which leads to `callee`. Tells whether that
/// is encrypted.
fn call_with(encrypt: &str, callee: &mut Node, contact: &Contact) -> ucs::Result<bool> {
    let mut net = Net::new(Caps::empty(), &[("TCP_ENCRYPT", encrypt)], false);
    let end = net.start_connect(Net::FIRST, contact)?;
    net.drive(
        "a connect",
        |net| net.step() | callee.step(),
        |net| match &net.seen(end).eps[&end.ep] {
            State::Connecting => None,
            State::Open => Some(Ok(())),
            State::Failed(error) => Some(Err(error.clone())),
        },
    )?;
    Ok(net[end].with(|iface| iface.is_encrypted(end.ep)))
}

fn sides_that_disagree_name_the_setting() {
    for theirs in ["auto", "y", "n"] {
        let mut callee = Node::new(&settings(theirs), false);
        let contact = callee.contact.clone();
        for ours in ["auto", "y", "n"] {
            let result = call_with(ours, &mut callee, &contact);
            if matches!((ours, theirs), ("y", "n") | ("n", "y")) {
                let error = result.unwrap_err();
                assert_eq!(error.status(), Status::Unsupported);
                assert_names(&error, &["UCX_TCP_ENCRYPT", Contact::NAME]);
            } else {
                assert_eq!(result.unwrap(), ours == "y" || theirs == "y");
            }
        }
    }
}

fn nobody_can_force_clear_text() {
    // The callee goes by its own setting, whatever the caller believes of it.
    let mut callee = Node::new(&settings("y"), false);
    let mut contact = callee.contact.clone();
    let mode = contact.address.len() - 17;
    contact.address[mode] = 2;
    let error = call_with("n", &mut callee, &contact).unwrap_err();
    assert_eq!(error.status(), Status::Unsupported);
    assert_names(&error, &["UCX_TCP_ENCRYPT"]);
    assert!(callee.seen().accepted.is_empty());

    // A caller that speaks TLS takes no welcome in clear, not even a true one.
    let mut net = Net::new(Caps::empty(), &[("TCP_ENCRYPT", "auto")], false);
    let (own, middle) =
        (net[Net::FIRST].contact.clone(), TcpListener::bind("127.0.0.1:0").unwrap());
    let mut diverted = own.clone();
    diverted.address[9..11].copy_from_slice(&middle.local_addr().unwrap().port().to_le_bytes());
    net.start_connect(Net::FIRST, &diverted).unwrap();
    let (mut greeting, mut onward) = ([0; 32], knock(&own));
    net.linger();
    let mut first = middle.accept().unwrap().0;
    first.read_exact(&mut greeting).and_then(|()| onward.write_all(&greeting)).unwrap();
    net.until("a welcome", |_| readable(&onward, Duration::ZERO).then_some(()));
    onward.read_exact(&mut greeting).unwrap();
    diverted.address[mode] = 1;
    let end = net.start_connect(Net::FIRST, &diverted).unwrap();
    std::thread::spawn(move || {
        let answer = |socket: &TcpStream| (&*socket).write_all(&greeting).unwrap();
        middle.incoming().flatten().inspect(answer).collect::<Vec<_>>()
    });
    assert_eq!(net.connected(end).unwrap_err().status(), Status::ConnectionReset);
}

fn a_crowd_in_its_handshakes_is_not_taken_for_strangers() {
    const CROWD: usize = 100;
    let (mut net, a, b) = Net::pair(Caps::empty());
    let (relay, contact) = relayed(&net, b);
    call(&mut net, a, &contact).unwrap();
    let hello = relay.recording();
    let hello = &hello[..5 + usize::from(u16::from_be_bytes([hello[3], hello[4]]))];
    let guess = Contact { identity: Identity::random().unwrap(), ..contact };
    call(&mut net, a, &guess).unwrap_err();
    let recording = relay.recording();
    let start = recording.windows(5).rposition(|it| it == &hello[..5]).unwrap();
    // Only a hello that names the worker gets a place among its callers.
    for (hello, stays) in [(hello, true), (&recording[start..][..hello.len()], false)] {
        let mut stalled = Vec::new();
        for _ in 0..CROWD {
            let mut socket = knock(&net[b].contact);
            socket.write_all(hello).unwrap();
            net.until("an answer", |_| readable(&socket, Duration::ZERO).then_some(()));
            assert!(socket.read(&mut [0; 4096]).unwrap() > 0);
            stalled.push(socket);
        }
        assert_eq!(readable(&stalled[0], Duration::from_millis(20)), !stays);
    }
}
