//! What somebody on the path can see and do: on the link between two network namespaces, or as a
//! relay on loopback.

use ucp::{Endpoint, Handle, Region, Rights, Tag};

use super::site::{Site, send};
use crate::harness::{
    Link,
    capture::Capture,
    netns, pattern,
    relay::{Harm, Relay, Toward},
};

cases![
    a_capture_shows_no_payload_key_or_secret,
    a_capture_of_clear_text_shows_them_all,
    hosts_that_disagree_name_the_setting,
    a_spoiled_record_costs_only_its_socket,
    a_spoiled_handshake_only_delays,
];

const SERVER: ([u8; 4], u16) = ([192, 0, 2, 1], 7000);
const LEN: usize = 6000;
/// Where the secrets lie in a packed address and in a packed key.
const ADDRESS_SECRET: std::ops::Range<usize> = 13..29;
const KEY_SECRET: std::ops::Range<usize> = 21..29;

fn site_on(host: u8, encrypt: &str) -> Site {
    netns::ip(&format!("address add 192.0.2.{host}/24 dev wire; link set wire up"));
    netns::await_carrier("wire");
    Site::new(&[("NET_DEVICES", "wire"), ("TCP_ENCRYPT", encrypt)])
}

/// Calls the listener, puts into the region whose key it is sent, and sends a message.
fn client(link: &mut Link) {
    netns::become_second_host(link);
    let mut site = site_on(2, str::from_utf8(&link.recv()).unwrap());
    let own = site.add();
    link.send(&own.address().unwrap());
    link.recv();
    let endpoint = own.dial(SERVER).unwrap();
    let (info, packed) = site.ok(own.tag_recv(Tag(0), vec![0; 1000]));
    let key = endpoint.import(&packed[..info.len]).unwrap();
    site.ok(key.put(0, pattern(1, LEN)));
    site.ok(endpoint.flush());
    site.ok(endpoint.tag_send(Tag(1), pattern(2, LEN)));
    site.note(link);
}

/// Whether the capture shows each of the things that are private.
fn shown(encrypt: &str) -> [bool; 5] {
    let mut peer = netns::second_host(&["wire"], client);
    let mut capture = Capture::start();
    peer.link.send(encrypt.as_bytes());
    let mut site = site_on(1, encrypt);
    let (own, theirs) = (site.add(), peer.link.recv());
    let listener = own.listen(SERVER.into()).unwrap();
    peer.link.send(b"listening");
    let endpoint = own.accept(site.until("a client", || listener.try_incoming())).unwrap();
    let region = Region::map(own.context(), vec![0; LEN], Rights::all()).unwrap();
    site.ok(endpoint.tag_send(Tag(0), region.key().to_vec()));
    capture.collect();
    assert_eq!(site.ok(own.tag_recv(Tag(1), vec![0; LEN])).1, pattern(2, LEN));
    capture.collect();
    assert!(capture.bytes() > 2 * LEN, "the capture has missed the traffic");
    peer.link.send(b"done");
    peer.join(|| site.step());
    [
        &pattern(1, LEN)[100..116],
        &pattern(2, LEN)[100..116],
        &region.key()[KEY_SECRET],
        &own.address().unwrap()[ADDRESS_SECRET],
        &theirs[ADDRESS_SECRET],
    ]
    .map(|private| capture.shows(private))
}

fn a_capture_shows_no_payload_key_or_secret() {
    assert_eq!(shown("auto"), [false; 5]);
}

fn a_capture_of_clear_text_shows_them_all() {
    assert_eq!(shown("n"), [true; 5]);
}

/// Calls the other host by its address and through its listener, while that does the same.
fn disagree(link: &mut Link, host: u8, encrypt: &str) {
    let mut site = site_on(host, encrypt);
    let own = site.add();
    let _listener = own.listen(([192, 0, 2, host], SERVER.1).into()).unwrap();
    link.send(&own.address().unwrap());
    let by_address = own.connect(&site.note(link));
    for endpoint in [by_address, own.dial(([192, 0, 2, 3 - host], SERVER.1))] {
        let error = endpoint.and_then(|it| site.wait(it.flush()).result).unwrap_err();
        assert!(error.to_string().contains("give UCX_TCP_ENCRYPT the same value"), "{error}");
    }
    link.send(b"done");
    site.note(link);
}

fn hosts_that_disagree_name_the_setting() {
    let mut peer = netns::second_host(&["wire"], |link| {
        netns::become_second_host(link);
        disagree(link, 2, "n");
    });
    disagree(&mut peer.link, 1, "auto");
    peer.join(|| false);
}

/// Sends messages of many lengths, and checks that each arrives once and in order.
fn all_arrive(site: &mut Site, from: &Endpoint, to: &Handle) {
    let lens = [8, 100, 3000, 20_000, 9, 300_000, 10, 70_000].repeat(3);
    let sends: Vec<_> = lens.iter().map(|&len| (send(from, len), site.step()).0).collect();
    lens.into_iter().for_each(|len| site.expect(to, len));
    site.all_ok(sends);
    let last = send(from, 1);
    site.expect(to, 1);
    site.ok(last);
    assert!(site.failures.borrow().is_empty());
}

fn a_spoiled_record_costs_only_its_socket() {
    for (turn, harm) in Harm::ALL.repeat(2).into_iter().enumerate() {
        let mut site = Site::new(&[("LOG_LEVEL", "error")]);
        let (a, b) = (site.add(), site.add());
        let (relay, address) = Relay::before(&b.address().unwrap());
        let ab = a.connect(&address).unwrap();
        site.ok(ab.flush());
        let ba = b.connect(&a.address().unwrap()).unwrap();
        site.passes(&ba, &ab);
        let ways = [(Toward::Callee, &ab, &ba), (Toward::Caller, &ba, &ab)];
        let (toward, from, to) = ways[turn % 2];
        relay.plan(toward, 1 + 3 * turn, harm);
        all_arrive(&mut site, from, to.handle());
        assert!(relay.has_struck());
        all_arrive(&mut site, to, from.handle());
    }
}

fn a_spoiled_handshake_only_delays() {
    for (toward, spared) in (0..4).flat_map(|it| [(Toward::Callee, it), (Toward::Caller, it)]) {
        let mut site = Site::new(&[("LOG_LEVEL", "error")]);
        let (a, b) = (site.add(), site.add());
        let (relay, address) = Relay::before(&b.address().unwrap());
        relay.plan(toward, spared, Harm::Alter);
        all_arrive(&mut site, &a.connect(&address).unwrap(), &b);
        assert!(relay.has_struck());
    }
}
