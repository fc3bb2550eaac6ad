//! A sender that leaves while its completed sends have no path yet.

use std::{thread::sleep, time::Duration};

use super::{
    job::Job,
    site::{Site, introduce, send},
};
use crate::harness::{Link, Process};

cases![a_sender_leaves_by_the_rail_that_works, a_sender_waits_out_an_outage];

const WAYS: [&str; 3] = ["exit", "destroy", "close"];
const COUNT: usize = 50;

/// Takes its close timeout from the case.
fn connect(link: &mut Link) -> (Site, ucp::Endpoint) {
    let limit = String::from_utf8(link.recv()).unwrap();
    Site::over(link, &[("NET_DEVICES", "rail0,rail1"), ("CLOSE_TIMEOUT", &limit)])
}

fn sender(link: &mut Link) {
    let (mut site, endpoint) = connect(link);
    site.expect(endpoint.handle(), 1);
    link.send(b"connected");
    site.note(link);
    site.all_ok((0..COUNT).map(|len| send(&endpoint, len)).collect::<Vec<_>>());
    link.send(b"sent");
    match &site.note(link)[..] {
        b"exit" => std::process::exit(0),
        b"close" => site.ok(endpoint.close()).0,
        _ => {}
    }
}

fn receiver(link: &mut Link) {
    let (mut site, endpoint) = connect(link);
    site.ok(send(&endpoint, 1));
    (0..COUNT).for_each(|len| site.expect(endpoint.handle(), len));
}

/// Both processes, once the sender has completed its sends into `rails` that are silent.
fn sent_into_silence(job: &Job, rails: &[&str], close_timeout: &str) -> [Process; 2] {
    let roles: [fn(&mut Link); 2] = [sender, receiver];
    let mut both = [0, 1].map(|host| job.hosts[host].inside(|| Process::spawn(roles[host])));
    both.iter_mut().for_each(|it| it.link.send(close_timeout.as_bytes()));
    let [mut sender, receiver] = introduce(both);
    sender.link.recv();
    rails.iter().for_each(|rail| job.switch.silence(rail));
    sender.link.send(b"send");
    sender.link.recv();
    [sender, receiver]
}

fn a_sender_leaves_by_the_rail_that_works() {
    for way in WAYS {
        let job = Job::wired(2, &[]);
        let [mut sender, receiver] = sent_into_silence(&job, &["rail0"], "10s");
        sender.link.send(way.as_bytes());
        receiver.join(|| false);
        sender.join(|| false);
    }
}

fn a_sender_waits_out_an_outage() {
    for way in WAYS {
        let (job, rails) = (Job::wired(2, &[]), ["rail0", "rail1"]);
        let [mut sender, receiver] = sent_into_silence(&job, &rails, "1s");
        assert_ne!(job.hosts[0].reset(""), 0);
        sender.link.send(way.as_bytes());
        sleep(Duration::from_millis(2500));
        rails.iter().for_each(|rail| job.switch.restore(rail));
        receiver.join(|| false);
        sender.join(|| false);
    }
}
