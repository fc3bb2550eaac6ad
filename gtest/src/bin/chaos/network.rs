//! Links that can be cut: veth pairs to a bridge, and the mock's fabric.
#![allow(unsafe_code)]

use std::{
    ffi::{c_char, c_int},
    net::{IpAddr, Ipv4Addr},
    os::unix::process::parent_id,
    process::Command,
};

use crate::harness::netns::{self, ip};

/// Takes down the link that [`plug_in`] made.
pub fn unplug() {
    ip("link set wire down");
}

/// Makes this process's mock devices drop every packet.
pub fn black_hole() {
    // SAFETY: the library is the mock, is never unloaded, and gives the function this signature.
    let status = unsafe {
        let mock = libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW);
        let set_faults: Option<unsafe extern "C" fn(*const c_char) -> c_int> =
            std::mem::transmute(libc::dlsym(mock, c"ibmock_set_faults".as_ptr()));
        set_faults.expect("only the mock has black holes")(c"blackhole=all".as_ptr())
    };
    assert_eq!(status, 0);
}

/// The addresses of the bridge's network. The bridge itself has the first.
pub fn bridged(host: u32) -> IpAddr {
    Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 1).to_bits() + host).into()
}

/// Adds a bridge to this network, for victims to [plug into](plug_in).
pub fn make_bridge() {
    ip("link add bridge0 address 02:00:00:00:00:01 type bridge");
    // A bridge without a port has no carrier.
    ip("link add spare0 type veth peer name spare1; link set spare0 master bridge0");
    for link in ["spare0", "spare1"] {
        ip(&format!("link set {link} addrgenmode none; link set {link} up"));
    }
    raise("bridge0", bridged(0));
}

/// Moves to a new network, whose link `wire` leads to the bridge in the parent's.
pub fn plug_in(address: IpAddr) {
    let (parent, port) = (parent_id().to_string(), format!("port{}", std::process::id()));
    netns::enter().unwrap();
    ip(&format!("link add wire type veth peer name {port} netns {parent}"));
    let mut command = Command::new("nsenter");
    command.args(["-t", &parent, "-n", "ip", "link", "set", &port, "master", "bridge0", "up"]);
    assert!(command.status().unwrap().success(), "cannot plug {port} into the bridge");
    raise("wire", address);
}

fn raise(link: &str, address: IpAddr) {
    ip(&format!("address add {address}/16 dev {link}"));
    ip(&format!("link set {link} addrgenmode none; link set {link} up"));
    netns::await_carrier(link);
}
