//! What encryption adds to the time in which a job connects.

use std::{
    fs::File,
    os::fd::AsRawFd,
    time::{Duration, Instant},
};

use nix::sched::{CloneFlags, setns};
use ucp::{Tag, Worker};

use super::{site::context, sized, sleep_for};
use crate::harness::{
    Link, Process, cap_memory,
    netns::{self, ip},
    skip,
};

cases![workers_on_two_hosts_connect_all_to_all];

fn workers() -> usize {
    sized(256, 8)
}

/// Trades a word with every other worker.
fn rank(link: &mut Link) {
    let encrypt = String::from_utf8(link.recv()).unwrap();
    let settings = [("NET_DEVICES", "wire"), ("TCP_ENCRYPT", &encrypt)];
    let mut worker = Worker::new(&context(&settings)).unwrap();
    link.send(&worker.address().unwrap());
    let addresses: Vec<_> = (0..workers()).map(|_| link.recv()).collect();
    let own = usize::from(link.recv()[0]);
    let others = || (1..workers()).map(|step| (own + step) % workers());
    let endpoints: Vec<_> = others().map(|it| worker.connect(&addresses[it]).unwrap()).collect();
    let sends: Vec<_> =
        endpoints.iter().map(|it| it.tag_send(Tag(own as u64), vec![own as u8])).collect();
    for other in others() {
        let received = worker.tag_recv(Tag(other as u64), vec![0]);
        assert_eq!(sleep_for(&mut worker, received).1, [other as u8]);
    }
    sends.into_iter().for_each(|sent| _ = sleep_for(&mut worker, sent));
    link.send(b"done");
    link.recv();
}

fn time_of(hosts: &[File; 2], encrypt: &str) -> Duration {
    let start_rank = |number: usize| {
        setns(&hosts[number % 2], CloneFlags::CLONE_NEWNET).unwrap();
        let mut rank = Process::spawn(rank);
        rank.link.send(encrypt.as_bytes());
        rank
    };
    let mut ranks: Vec<_> = (0..workers()).map(start_rank).collect();
    let addresses: Vec<_> = ranks.iter_mut().map(|rank| rank.link.recv()).collect();
    for rank in &mut ranks {
        addresses.iter().for_each(|address| rank.link.send(address));
    }
    let start = Instant::now();
    ranks.iter_mut().enumerate().for_each(|(number, rank)| rank.link.send(&[number as u8]));
    ranks.iter_mut().for_each(|rank| _ = rank.link.recv());
    let time = start.elapsed();
    ranks.iter_mut().for_each(|rank| rank.link.send(b"leave"));
    ranks.into_iter().for_each(|rank| rank.join(|| false));
    time
}

fn workers_on_two_hosts_connect_all_to_all() {
    cap_memory(512 << 20);
    let hosts = [(); 2].map(|()| {
        netns::enter().unwrap_or_else(|why| skip(why));
        File::open("/proc/thread-self/ns/net").unwrap()
    });
    let first = format!("/proc/{}/fd/{}", std::process::id(), hosts[0].as_raw_fd());
    ip(&format!("link add wire type veth peer name wire netns {first}"));
    for (host, number) in hosts.iter().zip(1..) {
        setns(host, CloneFlags::CLONE_NEWNET).unwrap();
        ip(&format!("address add 192.0.2.{number}/24 dev wire; link set wire up"));
    }
    for host in &hosts {
        setns(host, CloneFlags::CLONE_NEWNET).unwrap();
        netns::await_carrier("wire");
    }
    // With `auto`, the half of the pairs that share a host are in clear.
    let [clear, between_hosts, all] = ["n", "auto", "y"].map(|it| time_of(&hosts, it));
    println!("{} workers connected in {clear:.2?} in clear", workers());
    for (time, which) in [(between_hosts, "between the hosts"), (all, "throughout")] {
        println!("encrypted {which}: {time:.2?}, or {:.2}x", time.div_duration_f64(clear));
    }
}
