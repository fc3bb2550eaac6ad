//! Clients and servers.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    time::Duration,
};

use ucp::{Endpoint, Handle, Listener, Status};

use super::site::{Site, blank, pair, status};
use crate::harness::{config, descriptors, needs_descriptors, pattern, scaled, skip};

cases![
    a_client_gets_the_best_lanes,
    another_worker_may_accept,
    many_clients_are_paired_rightly,
    a_close_fails_the_other_end,
    a_rejected_client_is_told,
    a_closed_port_is_an_error,
    a_port_in_use_is_an_error,
    a_silent_server_meets_the_deadline,
    stray_connections_harm_nothing,
    another_version_is_named_at_either_end,
    silent_strangers_and_unjudged_clients_are_bounded,
];

fn loopback() -> SocketAddr {
    if config().name == "tcp_ipv6" { "[::1]:0" } else { "127.0.0.1:0" }.parse().unwrap()
}

fn serve() -> (Site, Handle, Handle, Listener) {
    let mut site = Site::new(&[]);
    let (client, server) = (site.add(), site.add());
    let listener = server.listen(loopback()).unwrap();
    (site, client, server, listener)
}

fn introduce(site: &mut Site, client: &Handle, server: &Handle, at: &Listener) -> [Endpoint; 2] {
    let near = client.dial(at.address()).unwrap();
    let early = near.stream_send("early");
    let far = server.accept(site.until("a client", || at.try_incoming())).unwrap();
    assert_eq!(site.ok(far.stream_recv_all(blank(5))).1, b"early");
    site.ok(early);
    site.passes(&near, &far);
    site.passes(&far, &near);
    [near, far]
}

fn a_client_gets_the_best_lanes() {
    let (mut site, client, server, listener) = serve();
    let [near, far] =
        introduce(&mut site, &client, &server, &listener).map(|it| it.info().unwrap());
    let (_site, by_address, _) = pair(&[]);
    assert_eq!(near.lanes, by_address.info().unwrap().lanes);
    let (own, remote) = near.sockets.unwrap();
    assert_eq!((remote, far.sockets), (listener.address(), Some((remote, own))));
}

fn another_worker_may_accept() {
    let (mut site, client, _server, listener) = serve();
    let helper = site.add();
    let [near, far] = introduce(&mut site, &client, &helper, &listener);
    drop(listener);
    site.passes(&near, &far);
}

fn many_clients_are_paired_rightly() {
    let (mut site, client, server, listener) = serve();
    let (clients, count) = ([client, site.add(), site.add()], scaled(40) as u64);
    let dial = |id: u64| clients[id as usize % 3].dial_with(listener.address(), !id, None).unwrap();
    let near: Vec<_> = (0..count).map(dial).collect();
    let mut far = Vec::new();
    for _ in 0..count {
        let request = site.until("a client", || listener.try_incoming());
        assert_eq!(request.address().ip(), loopback().ip());
        let greeting = (!request.client_id()).to_le_bytes().to_vec();
        let endpoint = server.accept(request).unwrap();
        far.push((endpoint.stream_send(greeting), endpoint));
    }
    for (id, endpoint) in (0_u64..).zip(&near) {
        assert_eq!(site.ok(endpoint.stream_recv_all(blank(8))).1, id.to_le_bytes());
    }
}

fn a_close_fails_the_other_end() {
    let (mut site, client, server, listener) = serve();
    for forced in [false, true] {
        let [near, far] = introduce(&mut site, &client, &server, &listener);
        site.ok(if forced { near.abort() } else { near.close() });
        assert_eq!(site.failure(&far).status(), Status::ConnectionReset);
        assert_eq!(status(site.wait(far.stream_send("late"))), Status::ConnectionReset);
        site.ok(far.close());
    }
}

fn a_rejected_client_is_told() {
    let (mut site, client, server, listener) = serve();
    let endpoint = client.dial(listener.address()).unwrap();
    let sent = endpoint.stream_send("unheard");
    site.until("a client", || listener.try_incoming()).reject();
    assert_eq!(status(site.wait(sent)), Status::Rejected);
    assert_eq!(site.failure(&endpoint).status(), Status::Rejected);
    introduce(&mut site, &client, &server, &listener);
}

fn a_closed_port_is_an_error() {
    let (mut site, client, _server, listener) = serve();
    let address = listener.address();
    drop(listener);
    let error = client.dial(address).and_then(|it| site.wait(it.flush()).result).unwrap_err();
    assert_eq!(error.status(), Status::Unreachable);
    assert!(error.to_string().contains(&address.to_string()), "{error}");
}

fn a_port_in_use_is_an_error() {
    let (_site, client, _server, listener) = serve();
    let address = listener.address();
    let error = client.listen(address).unwrap_err();
    assert_eq!(error.status(), Status::Busy);
    assert!(error.to_string().contains(&address.to_string()), "{error}");
    drop(listener);
    assert_eq!(client.listen(address).unwrap().address(), address);
}

fn a_silent_server_meets_the_deadline() {
    let (mut site, client, _server, listener) = serve();
    let mute = TcpListener::bind(loopback()).unwrap();
    for address in [mute.local_addr().unwrap(), listener.address()] {
        let endpoint = client.dial_with(address, 0, Some(Duration::from_millis(50))).unwrap();
        assert_eq!(status(site.wait(endpoint.flush())), Status::TimedOut);
    }
}

fn stray_connections_harm_nothing() {
    let (mut site, client, server, listener) = serve();
    let [near, far] = introduce(&mut site, &client, &server, &listener);
    let _strays = [b"GET / HTTP/1.1\r\n\r\n".to_vec(), pattern(1, 3000), vec![]].map(|bytes| {
        let mut stray = TcpStream::connect(listener.address()).unwrap();
        stray.write_all(&bytes).unwrap();
        stray
    });
    site.passes(&near, &far);
    site.linger();
    assert!(listener.try_incoming().is_none());
    introduce(&mut site, &client, &server, &listener);
}

fn another_version_is_named_at_either_end() {
    let mut site = Site::new(&[("TCP_ENCRYPT", "n")]);
    let client = site.add();
    let listener = client.listen(loopback()).unwrap();
    let newer = b"rI\x63\x05\x00";
    let mut stranger = TcpStream::connect(listener.address()).unwrap();
    let mut answer = [0; 5];
    stranger.write_all(newer).unwrap();
    stranger.read_exact(&mut answer).unwrap();
    assert_eq!(answer[..3], [b'r', b'I', client.address().unwrap()[2]]);

    let server = TcpListener::bind(loopback()).unwrap();
    let endpoint = client.dial(server.local_addr().unwrap()).unwrap();
    let mut socket = server.accept().unwrap().0;
    socket.write_all(newer).unwrap();
    let (error, ours) = (site.failure(&endpoint).to_string(), answer[2]);
    assert!(error.contains(&format!("version 99, and this process {ours}")), "{error}");
}

fn silent_strangers_and_unjudged_clients_are_bounded() {
    if config().name != "posix" {
        skip("a listener is the same on every transport");
    }
    needs_descriptors(9000);
    let (mut site, client, server, listener) = serve();
    let ([near, far], before) =
        (introduce(&mut site, &client, &server, &listener), descriptors().len());
    let knock = || TcpStream::connect(listener.address()).unwrap();
    let silent: Vec<_> = (0..600).map(|_| (knock(), site.step())).collect();
    assert_eq!((&silent[600 - 512 - 1].0).read(&mut [0]).unwrap(), 0, "the oldest are dropped");
    assert!(descriptors().len() <= before + 600 + 512 + 2);
    drop(silent);

    let address = client.address().unwrap();
    let len = (5 + 16 + address.len() as u16).to_le_bytes();
    let hello = [&b"rI"[..], &address[2..3], &len, &[0; 16], &address].concat();
    let call = || {
        let mut socket = knock();
        socket.write_all(&hello).map(|()| socket).unwrap()
    };
    let mut waiting = Vec::new();
    for _ in 0..4096 / 64 {
        let _sockets = [(); 64].map(|()| call());
        waiting.extend([(); 64].map(|()| site.until("a client", || listener.try_incoming())));
    }
    let _one_too_many = call();
    site.passes(&near, &far);
    site.linger();
    assert!(listener.try_incoming().is_none());
    waiting.pop();
    site.until("the next client", || listener.try_incoming());
}
