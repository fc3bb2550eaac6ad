//! Everybody calls at once, and the kernel queues only a few callers at each listener.

use ucp::Tag;

use crate::{
    cases::{scale, site::Site, sized},
    harness::{netns, skip},
};

cases![all_processes_connect_through_short_backlogs, all_clients_reach_a_listener];

fn shorten_backlogs() {
    netns::enter().unwrap_or_else(|why| skip(why));
    let most = sized(8, 2).to_string();
    std::fs::write("/proc/sys/net/core/somaxconn", most).unwrap_or_else(|error| skip(error));
}

fn all_processes_connect_through_short_backlogs() {
    shorten_backlogs();
    scale::processes_talk_all_to_all();
}

fn all_clients_reach_a_listener() {
    shorten_backlogs();
    let (mut site, count) = (Site::new(&[]), 128);
    let (client, server) = (site.add(), site.add());
    let listener = server.listen(([127, 0, 0, 1], 0).into()).unwrap();
    let dial = |number| client.dial_with(listener.address(), number, None).unwrap();
    let near: Vec<_> = (0..count).map(dial).collect();
    let sends: Vec<_> =
        (0..).zip(&near).map(|(it, near)| near.tag_send(Tag(it), "hello")).collect();
    let mut far = Vec::new();
    for _ in 0..count {
        let request = site.until("a client", || listener.try_incoming());
        let received = server.tag_recv(Tag(request.client_id()), vec![0; 5]);
        far.push(server.accept(request).unwrap());
        assert_eq!(site.ok(received).1, b"hello");
    }
    site.all_ok(sends);
}
