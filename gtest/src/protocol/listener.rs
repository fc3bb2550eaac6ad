//! Clients and servers.

use std::{
    io::Write,
    net::{SocketAddr, TcpListener, TcpStream},
    time::Duration,
};

use ucp::{Endpoint, Handle, Listener, Status};

use super::site::{Site, pair, status};
use crate::harness::{config, pattern, scaled};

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
    assert_eq!(site.ok(far.stream_recv_all(vec![0; 5])).1, b"early");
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
        assert_eq!(site.ok(endpoint.stream_recv_all(vec![0; 8])).1, id.to_le_bytes());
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
