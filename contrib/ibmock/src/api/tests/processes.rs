use super::isolated;
use super::rig::*;
use crate::qp::{Data, Request};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork};
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use zerocopy::IntoBytes;

fn meet(mut socket: UnixStream, kind: u32) -> End {
    let (mut end, mut peer) = (End::new(0, kind), Address::default());
    socket.write_all(end.address().as_bytes()).unwrap();
    socket.read_exact(peer.as_mut_bytes()).unwrap();
    end.connect(peer);
    socket.write_all(&[0]).unwrap();
    socket.read_exact(&mut [0]).unwrap();
    end
}

/// Forks a child that connects to us, runs `peer` and exits without closing anything.
fn with_peer(kind: u32, peer: impl FnOnce(End)) -> (End, Pid) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    // SAFETY: the other threads are the mock's, whose lock is taken for the fork, and the idle test runner.
    match unsafe { fork() }.unwrap() {
        ForkResult::Parent { child } => {
            drop(theirs);
            (meet(ours, kind), child)
        }
        ForkResult::Child => {
            nix::sys::prctl::set_pdeathsig(Signal::SIGKILL).unwrap();
            let result =
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| peer(meet(theirs, kind))));
            std::process::exit(result.is_err().into())
        }
    }
}

fn idle(_: End) {
    std::thread::sleep(Duration::MAX);
}

fn count(directory: impl AsRef<std::path::Path>) -> usize {
    std::fs::read_dir(directory).unwrap().count()
}

#[test]
fn a_peer_that_never_polls_serves_large_transfers_until_it_dies() {
    for (profile, kind, death) in
        [("roce", RC, (status::RETRY_EXC_ERR, 0)), ("efa", SRD, (status::REM_INV_RD_REQ_ERR, 9))]
    {
        isolated(profile, "", &[], || {
            let (a, peer) = with_peer(kind, idle);
            let pattern: Vec<u8> = (0..SIZE).map(|index| (index % 251) as u8).collect();
            a.bytes().copy_from_slice(&pattern);
            assert_eq!(a.outcome(wr::RDMA_WRITE, SIZE as u32), DONE);
            a.bytes().fill(0);
            assert_eq!(a.outcome(wr::RDMA_READ, SIZE as u32), DONE);
            assert!(a.bytes()[..] == pattern);
            kill(peer, Signal::SIGSTOP).unwrap();
            waitpid(peer, Some(WaitPidFlag::WUNTRACED)).unwrap();
            (0..4).for_each(|id| a.post(id, wr::RDMA_WRITE, SIZE as u32));
            assert!(a.poll().unwrap().is_none());
            kill(peer, Signal::SIGKILL).unwrap();
            let failures = [(); 4].map(|()| a.wait());
            assert_eq!((failures[0].status, failures[0].vendor_err), death);
            assert!(failures.iter().all(|wc| wc.status != status::SUCCESS));
        });
    }
}

#[test]
fn a_peer_may_exit_on_its_last_completion() {
    isolated("ib", "", &[], || {
        // From the second round on, the child also inherits open devices.
        for _ in 0..20 {
            let (a, peer) = with_peer(RC, |b| {
                b.receive(1, 0, SIZE as u32);
                assert_eq!(b.wait().byte_len, 1 << 20);
            });
            assert_eq!(a.outcome(wr::SEND, 1 << 20), DONE);
            assert_eq!(waitpid(peer, None), Ok(WaitStatus::Exited(peer, 0)));
        }
    });
}

#[test]
fn waiting_costs_next_to_no_processor_time() {
    isolated("ib", "", &[], || {
        let (a, _peer) = with_peer(RC, idle);
        a.post(1, wr::SEND, 8);
        let used = || {
            getrusage(UsageWho::RUSAGE_SELF)
                .map(|usage| usage.user_time() + usage.system_time())
                .unwrap()
        };
        // A slow machine inflates the cost of some seconds, and spinning that of all.
        let is_cheap = |_| {
            let before = used();
            std::thread::sleep(Duration::from_secs(1));
            used() - before < nix::sys::time::TimeVal::new(0, 100_000)
        };
        assert!((0..5).any(is_cheap));
        assert!(a.poll().unwrap().is_none(), "the send has stopped waiting");
    });
}

#[test]
fn a_directory_is_a_fabric_of_its_own_and_nothing_is_left_behind() {
    isolated("efa", "", &[], || {
        let (a, _peer) = with_peer(SRD, idle);
        let outsider = a.peer;
        a.close();
        let directory = std::env::temp_dir().join(format!(
            "ibmock-{}-{}",
            std::process::id(),
            "long".repeat(40)
        ));
        // SAFETY: with the devices closed, no other thread reads the environment.
        unsafe { std::env::set_var("IBMOCK_DIR", &directory) };
        let descriptors = count("/proc/self/fd");
        let (mut a, peer) = with_peer(SRD, |b| {
            b.receive(1, 0, 8);
            b.wait();
        });
        assert_eq!(count(&directory), 2);
        assert_eq!(a.outcome(wr::SEND, 8), DONE);
        waitpid(peer, None).unwrap();
        ibv_destroy_ah(a.ah);
        a.peer = outsider;
        a.ah = ibv_create_ah(a.pd, &a.path());
        assert_eq!(a.outcome(wr::RDMA_READ, 8).1, 9);
        a.close();
        assert_eq!((count(&directory), count("/proc/self/fd")), (0, descriptors));
        std::fs::remove_dir(directory).unwrap();
    });
}

#[test]
fn sixteen_peers_transfer_both_ways_at_once() {
    fn exchange(end: &End) {
        assert_eq!(end.batch(0, &[(wr::RDMA_WRITE, send_flag::SIGNALED, 1 << 20); 8]), 0);
        assert!((0..8).all(|_| end.wait().status == status::SUCCESS));
        end.receive(0, 0, 8);
        end.post(0, wr::SEND, 0);
        assert_eq!([end.wait().status, end.wait().status], [0, 0]);
    }
    for (profile, kind) in [("ib", RC), ("efa", SRD)] {
        isolated(profile, "rnr=0.5,reorder=0.5", &[], || {
            let peers = [(); 16].map(|()| with_peer(kind, |end| exchange(&end)));
            std::thread::scope(|scope| {
                peers.iter().for_each(|(end, _)| _ = scope.spawn(|| exchange(end)))
            });
            for (_, peer) in peers {
                assert_eq!(waitpid(peer, None), Ok(WaitStatus::Exited(peer, 0)));
            }
        });
    }
}

#[test]
fn a_peer_that_reopens_its_devices_is_reached_before_its_hang_up_is_read() {
    isolated("efa", "", &[], || {
        let (mut ours, mut theirs) = UnixStream::pair().unwrap();
        let (a, _peer) = with_peer(SRD, |b| {
            let us = b.peer;
            b.receive(1, 0, 8);
            theirs.read_exact(&mut [0]).unwrap();
            b.close();
            let mut b = End::new(0, SRD);
            b.connect(us);
            b.receive(1, 0, 8);
            theirs.write_all(&[0]).unwrap();
            idle(b);
        });
        assert_eq!(a.outcome(wr::SEND, 8), DONE);
        // Holding the lock keeps our thread from the sockets.
        let mut process = crate::process::lock();
        ours.write_all(&[0]).unwrap();
        ours.read_exact(&mut [0]).unwrap();
        let nic = process.nic().unwrap();
        let target = Some(DatagramTarget { ah: a.ah, remote_qpn: a.peer.qpn, remote_qkey: QKEY });
        let data = Some(Data::Inline(vec![1]));
        let send = Request {
            opcode: wr::SEND,
            flags: send_flag::SIGNALED,
            data,
            target,
            ..Request::default()
        };
        let qp = nic.qps.get_mut(&a.qp).unwrap();
        let work = qp.prepare(&mut nic.adapter, send, 0).unwrap();
        qp.enqueue(&mut nic.adapter, work);
        nic.ring_doorbell(a.qp);
        nic.run();
        drop(process);
        assert_eq!(a.wait().status, status::SUCCESS);
    });
}
