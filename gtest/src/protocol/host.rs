//! Living in a process that forks, takes signals and runs short of things.
#![allow(unsafe_code)]

use std::fs::File;

use nix::{
    sys::{
        resource::{Resource, getrlimit, setrlimit},
        signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction},
        wait::{WaitStatus, waitpid},
    },
    unistd::{ForkResult, Pid, fork},
};
use ucp::Status;

use super::site::{LARGE, Site, blank, data, expose, mixed, needs_peers, pair, send};
use crate::harness::{
    Process, config, descriptors, forbid_cma, is_slow, keep_to_the_host, scaled, skip,
};

cases![
    a_fork_leaves_the_parent_unharmed,
    a_living_child_does_not_hide_a_death,
    a_program_that_a_child_executes_inherits_nothing,
    signals_lose_no_operation,
    our_threads_take_no_signal,
    a_write_to_the_dead_raises_no_signal,
    running_out_of_descriptors_fails_one_connection,
    forbidding_cross_process_copies_loses_nothing,
];

/// Runs `child` in a forked copy of this process.
pub fn forked(child: impl FnOnce()) -> Pid {
    // SAFETY: the C library keeps its allocator usable across a fork, and the child never returns.
    match unsafe { fork() }.unwrap() {
        ForkResult::Parent { child } => child,
        ForkResult::Child => {
            // CUDA does not work in the child of a process that has used it.
            keep_to_the_host();
            child();
            // SAFETY: it takes no pointer.
            unsafe { libc::_exit(0) }
        }
    }
}

fn a_fork_leaves_the_parent_unharmed() {
    let (mut site, ab, ba) = pair(&[]);
    let lengths = mixed(&ab, scaled(100));
    let sends: Vec<_> = lengths.iter().map(|&len| send(&ab, len)).collect();
    site.step();
    let child = forked(|| {
        assert!(site.wait(send(&ab, 8)).result.is_err(), "an inherited endpoint worked");
        drop(std::mem::replace(&mut site, Site::new(&[])));
        let (mut site, ab, ba) = pair(&[]);
        site.passes(&ab, &ba);
    });
    lengths.into_iter().for_each(|len| site.expect(ba.handle(), len));
    site.all_ok(sends);
    assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
    site.passes(&ba, &ab);
}

fn a_living_child_does_not_hide_a_death() {
    let (mut site, endpoint, mut peer) = Site::with_process(&config().impatient(), |link| {
        let _connected = Site::over(link, &config().impatient());
        // The runner ends it with the rest of the case's process group.
        forked(|| std::thread::sleep(2 * crate::harness::patience()));
        link.send(b"forked");
        link.recv();
    });
    site.note(&mut peer.link);
    peer.kill();
    site.failure(&endpoint);
}

fn signals_lose_no_operation() {
    extern "C" fn ignore(_: libc::c_int) {}
    let handled = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let mask = status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap();
        // The C library takes two real-time signals for itself with the first thread.
        u64::from_str_radix(mask.trim(), 16).unwrap() & !(3 << 31)
    };
    let action = SigAction::new(SigHandler::Handler(ignore), SaFlags::empty(), SigSet::empty());
    let often = libc::timeval { tv_sec: 0, tv_usec: 1000 };
    let timer = libc::itimerval { it_interval: often, it_value: often };
    // SAFETY: the handler does nothing, and `timer` outlives the call that reads it.
    unsafe {
        sigaction(Signal::SIGALRM, &action).unwrap();
        libc::setitimer(libc::ITIMER_REAL, &timer, std::ptr::null_mut());
    }
    let before = handled();
    for _ in 0..scaled(5) {
        let (mut site, ab, ba) = pair(&[]);
        for len in mixed(&ab, 50) {
            let (sent, room) = (send(&ab, len), blank(len));
            let received = ba.handle().tag_recv(ucp::TagMatch::ANY, room);
            if len % 10 == 0 {
                site.worker(ba.handle()).wait(received).result.unwrap();
            } else {
                site.ok(received);
            }
            site.ok(sent);
        }
    }
    assert_eq!(handled(), before, "a signal handler was installed");
}

fn a_program_that_a_child_executes_inherits_nothing() {
    if is_slow() {
        skip("the tools have descriptors of their own");
    }
    let inherited = || {
        let listing = std::process::Command::new("ls").arg("/proc/self/fd").output().unwrap();
        String::from_utf8(listing.stdout).unwrap().lines().count()
    };
    let before = inherited();
    let (mut site, ab, ba) = pair(&[]);
    let (_region, lengths) = (expose(ba.handle(), 4096), mixed(&ab, 20));
    let sends: Vec<_> = lengths.iter().map(|&len| send(&ab, len)).collect();
    site.step();
    assert_eq!(inherited(), before);
    lengths.into_iter().for_each(|len| site.expect(ba.handle(), len));
    site.all_ok(sends);
}

fn our_threads_take_no_signal() {
    if is_slow() {
        skip("the tools have masks of their own");
    }
    let (mut site, ab, ba) = pair(&[]);
    site.passes(&ab, &ba);
    let masks = || -> Vec<u64> {
        let tasks = std::fs::read_dir("/proc/self/task").unwrap().flatten();
        let states = tasks.filter_map(|it| std::fs::read_to_string(it.path().join("status")).ok());
        let mask = |state: String| {
            let mask = state.lines().find_map(|line| line.strip_prefix("SigBlk:")).unwrap();
            u64::from_str_radix(mask.trim(), 16).unwrap()
        };
        states.filter(|state| state.starts_with("Name:\trucx-async")).map(mask).collect()
    };
    let blocked = site.until("the async thread", || masks().pop());
    for signal in Signal::iterator().filter(|it| ![Signal::SIGKILL, Signal::SIGSTOP].contains(it)) {
        assert_eq!(blocked >> (signal as u32 - 1) & 1, 1, "it takes {signal}");
    }
}

fn a_write_to_the_dead_raises_no_signal() {
    // Rust programs ignore this signal, and C programs die of it.
    // SAFETY: no handler is installed.
    unsafe { nix::sys::signal::signal(Signal::SIGPIPE, SigHandler::SigDfl) }.unwrap();
    // With no stand-in, only writing finds out.
    let extra = [&config().impatient()[..], &[("ASYNC_PROGRESS", "wireup")]].concat();
    let (mut site, endpoint, peer) = Site::with_process(&extra, |link| {
        let _connected = Site::over(link, &[]);
        link.recv();
    });
    peer.kill();
    (0..300).for_each(|round| drop(send(&endpoint, round * 100)));
    site.failure(&endpoint);
}

fn running_out_of_descriptors_fails_one_connection() {
    needs_peers();
    if config().profile.is_some() {
        skip("its connections take no descriptor of their own");
    }
    let (mut site, ab, ba) = pair(&[]);
    let mut peer = Process::spawn(|link| {
        let mut site = Site::new(&[]);
        let own = site.add();
        link.send(&own.address().unwrap());
        site.expect(&own, 8);
    });
    let (third, address) = (site.add(), peer.link.recv());
    // Loading a GPU's driver takes descriptors too.
    drop((data(8), blank(8)));
    let ceiling = getrlimit(Resource::RLIMIT_NOFILE).unwrap().1;
    setrlimit(Resource::RLIMIT_NOFILE, descriptors().len() as u64 + 20, ceiling).unwrap();
    let hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    let error = third.connect(&address).and_then(|it| site.wait(it.flush()).result).unwrap_err();
    assert!(
        error.status() != Status::Canceled && error.to_string().contains("ulimit -n"),
        "{error}"
    );
    site.passes(&ab, &ba);
    drop(hoard);
    let endpoint = third.connect(&address).unwrap();
    site.ok(send(&endpoint, 8));
    peer.join(|| site.step());
}

fn forbidding_cross_process_copies_loses_nothing() {
    if config().transport != "cma" {
        skip("it copies nothing across processes");
    }
    // The first peer meets the filter in the middle of its run, and the second from the start.
    for _ in 0..2 {
        let (mut site, endpoint, peer) = Site::with_process(&[], |link| {
            let (mut site, endpoint) = Site::over(link, &[]);
            site.all_ok([(); 3].map(|()| send(&endpoint, LARGE)));
        });
        site.expect(endpoint.handle(), LARGE);
        forbid_cma();
        (0..2).for_each(|_| site.expect(endpoint.handle(), LARGE));
        peer.join(|| site.step());
    }
}
