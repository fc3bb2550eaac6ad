//! What only `cma` must get right: a kernel that forbids it, and pids that mean something else.

use ucs::Status;
use uct::{Access, Caps};

use super::{
    buffer::Buffer,
    net::Net,
    op::{Call, Op},
    socket::assert_names,
};
use crate::harness::forbid_cma;

cases![a_ban_fails_tokens_and_new_endpoints, a_pid_from_another_namespace_is_not_used];

fn a_ban_fails_tokens_and_new_endpoints() {
    let (mut net, a, b) = Net::pair(Caps::empty());
    let target = net.targets(a, b, 64, Access::all()).remove(0);
    let local = Buffer::plain(64);
    let call = Call::rma(&local, 0..64, target.at(0));
    net.run(a, Op::GetZcopy, &call);
    forbid_cma();
    let token = net.call(a, Op::GetZcopy, &call).unwrap();
    assert_eq!(net.finish(a, token).unwrap_err().status(), Status::Unsupported);
    assert!(net.failed(a).is_none());
    let contact = net[b].contact.clone();
    let end = net.start_connect(a, &contact).unwrap();
    assert_names(&net.connected(end).unwrap_err(), &["ptrace_scope"]);
}

fn a_pid_from_another_namespace_is_not_used() {
    let (mut net, a, b) = Net::pair(Caps::empty());
    let mut contact = net[b].contact.clone();
    contact.address[8] ^= 1;
    assert_names(&net.start_connect(a, &contact).unwrap_err(), &["pid namespace"]);
}
