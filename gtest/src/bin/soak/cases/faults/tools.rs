//! The `rucx` command between two hosts that have no IPv4.

use std::process::{Child, Command, Stdio};

use crate::harness::{Link, Patience, netns};

cases![the_tools_work_without_ipv4];

/// Waits until the server of `perftest` has its port, or has ended. A client calls for only 2 s.
fn await_port(server: &mut Child) {
    let (mut patience, port) = (Patience::new("the server to listen"), format!(":{:04X} ", 13337));
    let listens = || std::fs::read_to_string("/proc/net/tcp6").unwrap().contains(&port);
    while !listens() && server.try_wait().unwrap().is_none() {
        patience.note(false);
    }
}

/// Runs the server's or the client's side of each tool, with no settings.
fn run_tools(host: u8, link: &mut Link) {
    netns::ip(&format!(
        "-4 address flush dev lo;
         address add fd01::{host}/64 dev six nodad; link set six up"
    ));
    netns::await_carrier("six");
    let rucx = std::env::current_exe().unwrap().with_file_name("rucx");
    for (server, client) in [
        ("info -d", "info -d"),
        ("perftest", "perftest -t tag_bw -s 100000 -n 20 --json fd01::1"),
        ("doctor --listen --timeout 30", "doctor --timeout 30 fd01::1"),
    ] {
        link.send(b"ready");
        link.recv();
        let line = if host == 1 { server } else { client };
        let mut command = Command::new(&rucx);
        command.args(line.split(' ')).env_remove("UCX_NET_DEVICES");
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        if host == 2 && server == "perftest" {
            link.recv();
        }
        let mut child = command.spawn().unwrap();
        if host == 1 && server == "perftest" {
            await_port(&mut child);
            link.send(b"listening");
        }
        let output = child.wait_with_output().unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success(), "rucx {line}: {text}");
        assert!(host == 1 || text.contains("six"), "rucx {line} does not name the link: {text}");
    }
    link.send(b"done");
    link.recv();
}

fn the_tools_work_without_ipv4() {
    let mut peer = netns::second_host(&["six"], |link| {
        netns::become_second_host(link);
        run_tools(2, link);
    });
    run_tools(1, &mut peer.link);
    peer.join(|| false);
}
