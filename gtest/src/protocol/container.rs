//! Two processes on one host, with the walls of a container between them.

use std::{fs, process::Command};

use nix::{
    sched::{CloneFlags, unshare},
    sys::{
        resource::{Resource, getrlimit, setrlimit},
        wait::{WaitStatus, waitpid},
    },
    unistd::{Uid, getuid, setuid},
};
use ucp::{Endpoint, Role};

use super::{
    host::forked,
    site::{Extra, LARGE, Site, blank, data, expose, needs_host_memory, payload, send},
};
use crate::harness::{Link, Process, assert_same, is_slow, size_in, skip};

cases![
    a_peer_in_its_own_pid_namespace_shares_memory,
    a_peer_in_its_own_user_namespace_shares_memory,
    a_peer_in_its_own_mount_namespace_shares_memory,
    processes_without_proc_share_memory,
    another_user_takes_the_next_transport_and_opens_nothing,
    a_small_dev_shm_is_enough,
    running_out_of_address_space_fails_one_connection,
];

const LOCAL: Extra<'_> = &[("TLS", "posix,cma,tcp")];

/// Skips the case unless `unshare` can run a shell command with these options.
fn needs(options: &str, command: &str) {
    if is_slow() {
        skip("the tools have threads and mappings of their own");
    }
    let tried = Command::new("unshare").args([options, "sh", "-c", command]).output();
    if !tried.is_ok_and(|output| output.status.success()) {
        skip(format!("`unshare {options} {command}` is not allowed here"));
    }
}

/// Hides `path` behind a new tmpfs of 1 MiB, from this process and its children alone.
fn cover(path: &str) {
    unshare(CloneFlags::CLONE_NEWNS).unwrap();
    for arguments in
        [&["--make-rprivate", "/"][..], &["-t", "tmpfs", "-o", "size=1m", "none", path]]
    {
        assert!(Command::new("mount").arg("-n").args(arguments).status().unwrap().success());
    }
}

fn needs_mounts() {
    needs("-m", "mount -n -t tmpfs none /dev/shm");
}

/// What both sides do: a long message each way, and a put and a get in each other's region.
fn trade(link: &mut Link) -> String {
    let (mut site, endpoint) = Site::over(link, LOCAL);
    let (own, sent) = (endpoint.handle(), send(&endpoint, LARGE));
    site.expect(own, LARGE);
    site.ok(sent);
    let region = expose(own, 100_000);
    link.send(region.key());
    let remote = endpoint.import(&site.note(link)).unwrap();
    site.ok(remote.put(0, data(100_000)));
    site.ok(endpoint.flush());
    assert_same(&site.ok(remote.get(0, blank(100_000))).1, &payload(100_000), "the get");
    let transport = main_lane(&endpoint);
    link.send(b"done");
    site.note(link);
    let mut arrived = vec![0; 100_000];
    region.read(0, &mut arrived).unwrap();
    assert_same(&arrived, &payload(100_000), "the put");
    transport
}

pub fn main_lane(endpoint: &Endpoint) -> String {
    endpoint.info().unwrap().lanes.into_iter().find(|it| it.role == Role::Am).unwrap().transport
}

fn shares_memory(role: fn(&mut Link)) {
    let mut peer = Process::spawn(role);
    assert_eq!(trade(&mut peer.link), "posix");
    peer.join(|| false);
}

fn a_peer_in_its_own_pid_namespace_shares_memory() {
    needs("-pf", "true");
    shares_memory(|link| {
        unshare(CloneFlags::CLONE_NEWPID).unwrap();
        let child = forked(|| {
            assert_eq!(std::process::id(), 1);
            trade(link);
        });
        assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
    });
}

fn a_peer_in_its_own_user_namespace_shares_memory() {
    needs("-Ur", "true");
    shares_memory(|link| {
        let user = getuid();
        unshare(CloneFlags::CLONE_NEWUSER).unwrap();
        fs::write("/proc/self/uid_map", format!("1234 {user} 1")).unwrap();
        trade(link);
    });
}

fn a_peer_in_its_own_mount_namespace_shares_memory() {
    needs_mounts();
    shares_memory(|link| {
        cover("/dev/shm");
        trade(link);
    });
}

fn processes_without_proc_share_memory() {
    needs_mounts();
    cover("/proc");
    shares_memory(|link| drop(trade(link)));
}

fn another_user_takes_the_next_transport_and_opens_nothing() {
    needs_host_memory("another user cannot load the mock driver");
    let users = fs::read_to_string("/proc/self/uid_map").unwrap();
    if !getuid().is_root() || !users.contains(&u32::MAX.to_string()) || is_slow() {
        skip("only root can be another user");
    }
    let mut site = Site::new(LOCAL);
    let _region = site.add().expose(4096).unwrap();
    let mut peer = Process::spawn(|link| {
        setuid(Uid::from_raw(54321)).unwrap();
        for path in String::from_utf8(link.recv()).unwrap().lines() {
            let error = fs::File::open(path).unwrap_err();
            assert_eq!(error.kind(), std::io::ErrorKind::PermissionDenied);
        }
        trade(link);
    });
    let segments = crate::harness::descriptors().into_iter().filter(|it| it.1.contains("memfd:"));
    let paths: String =
        segments.map(|(number, _)| format!("/proc/{}/fd/{number}\n", std::process::id())).collect();
    assert!(!paths.is_empty());
    peer.link.send(paths.as_bytes());
    assert_eq!(trade(&mut peer.link), "tcp");
    peer.join(|| false);
}

fn a_small_dev_shm_is_enough() {
    needs_mounts();
    cover("/dev/shm");
    let mut site = Site::new(&[("RNDV_SCHEME", "auto")]);
    let workers = [(); 8].map(|()| site.add());
    for (number, a) in workers.iter().enumerate() {
        for b in &workers[..number] {
            let (ab, ba) = site.join(a, b);
            assert_eq!(main_lane(&ab), "posix");
            site.passes(&ab, &ba);
            site.passes(&ba, &ab);
        }
    }
    workers[0].expose(LARGE).unwrap().write(0, &payload(LARGE)).unwrap();
    assert_eq!(fs::read_dir("/dev/shm").unwrap().count(), 0);
}

fn running_out_of_address_space_fails_one_connection() {
    if is_slow() {
        skip("the tools have mappings of their own");
    }
    let mut site = Site::new(&[]);
    let [a, b, c] = [(); 3].map(|()| site.add());
    let ((ab, ba), address) = (site.join(&a, &b), b.address().unwrap());
    site.passes(&ab, &ba);
    site.linger();
    // Enough for the heap, but not for a peer's pool.
    let (room, limits) = (size_in("/proc/self/status", "VmSize") + (4 << 20), Resource::RLIMIT_AS);
    let (soft, hard) = getrlimit(limits).unwrap();
    setrlimit(limits, room as u64, hard).unwrap();
    let error = c.connect(&address).and_then(|it| site.wait(it.flush()).result).unwrap_err();
    site.passes(&ab, &ba);
    setrlimit(limits, soft, hard).unwrap();
    assert!(error.to_string().contains("ulimit -v"), "{error}");
    site.passes(&c.connect(&address).unwrap(), &ba);
}
