//! Network namespaces of a case's own.
#![allow(unsafe_code)]

use std::{
    fs, io,
    net::{TcpListener, UdpSocket},
    os::fd::AsRawFd,
};

use nix::{
    ifaddrs::getifaddrs,
    net::if_::InterfaceFlags,
    sched::{CloneFlags, unshare},
    unistd::{getgid, getuid},
};

use super::{Link, Patience, Process, skip};

/// Moves this process, which must have one thread, to a new network that has only loopback.
pub fn enter() -> Result<(), String> {
    let enter = || -> io::Result<()> {
        if unshare(CloneFlags::CLONE_NEWNET).is_err() {
            // Some systems grant a user namespace without any right in it, and there is no way
            // back from one: try it in another process first.
            let mut probe = std::process::Command::new("unshare");
            if !probe.args(["-Urn", "true"]).output()?.status.success() {
                return Err(io::ErrorKind::PermissionDenied.into());
            }
            let (user, group) = (getuid(), getgid());
            unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNET)?;
            fs::write("/proc/self/setgroups", "deny")?;
            fs::write("/proc/self/uid_map", format!("0 {user} 1"))?;
            fs::write("/proc/self/gid_map", format!("0 {group} 1"))?;
        }
        set_loopback(libc::SIOCSIFFLAGS, |request| {
            request.ifr_ifru.ifru_flags = (libc::IFF_UP | libc::IFF_RUNNING) as _;
        })
    };
    enter().map_err(|error| format!("cannot make a network namespace: {error}"))
}

/// Runs `ip` commands, parted by semicolons, in a network of the case's own. If one fails, the
/// case is skipped.
pub fn ip(commands: &str) {
    for command in commands.split(';') {
        let output = std::process::Command::new("ip").args(command.split_whitespace()).output();
        let output = output.unwrap_or_else(|error| skip(format!("cannot run ip: {error}")));
        if !output.status.success() {
            skip(format!("ip {command}: {}", String::from_utf8_lossy(&output.stderr).trim()));
        }
    }
}

/// Gives the case and a new peer a network each, joined by links of these names that are still
/// down. `role` must start with [`become_second_host`].
pub fn second_host(links: &[&str], role: fn(&mut Link)) -> Process {
    enter().unwrap_or_else(|why| skip(why));
    let mut peer = Process::spawn(role);
    peer.link.recv();
    for name in links {
        ip(&format!("link add {name} type veth peer name {name} netns {}", peer.pid()));
    }
    peer.link.send(b"linked");
    peer
}

pub fn become_second_host(link: &mut Link) {
    enter().unwrap();
    link.send(b"moved");
    link.recv();
}

/// Waits until both ends of a link are up.
pub fn await_carrier(name: &str) {
    let (mut patience, flag) = (Patience::new("a carrier"), InterfaceFlags::IFF_RUNNING);
    while !getifaddrs().unwrap().any(|it| it.interface_name == name && it.flags.contains(flag)) {
        patience.note(false);
    }
}

/// Takes the IPv4 address from the loopback interface of a network that [`enter`] made.
pub(super) fn only_ipv6() -> Result<(), String> {
    set_loopback(libc::SIOCSIFADDR, |request| {
        request.ifr_ifru.ifru_addr =
            libc::sockaddr { sa_family: libc::AF_INET as _, sa_data: [0; 14] };
    })
    .and_then(|()| TcpListener::bind("[::1]:0").map(drop))
    .map_err(|error| format!("cannot make an IPv6-only network: {error}"))
}

fn set_loopback(command: libc::c_ulong, fill: impl FnOnce(&mut libc::ifreq)) -> io::Result<()> {
    let socket = UdpSocket::bind("0.0.0.0:0")?;
    // SAFETY: zeros are a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
    fill(&mut request);
    // SAFETY: both commands only read an `ifreq`.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), command as _, &request) };
    Ok(nix::Error::result(status).map(drop)?)
}
