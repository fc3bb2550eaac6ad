//! Wrong usage, and another end that is missing, foreign or dead.

use std::{
    io::Write,
    net::{SocketAddr, TcpListener, TcpStream},
};

use nix::sys::signal::Signal;
use socket2::{Domain, Socket, Type};

use crate::command::{batch, json, scratch, serve, start};

#[test]
fn wrong_usage_is_refused_by_name() {
    let late = batch("late-mistake", ["# Nothing but this:", "", "wrong -t ucp_add -s 5"]);
    let nameless = batch("nameless", ["-t tag_lat"]);
    for (words, message) in [
        ("-l", "no test is named"),
        ("-l -t tag_latt", "similar value exists"),
        ("-l -t tag_lat -m host,rocm", "-m host,rocm cannot apply"),
        ("-l -t put_bw -m cuda", "-m cuda cannot apply to put_bw"),
        ("-l -t tag_lat -a cuda", "-a cannot apply"),
        ("-l -t tag_lat --daemon-local 127.0.0.1", "-g cannot apply"),
        ("-l -t tag_lat -T 2:4", "-T 2:4 cannot apply"),
        ("-l -t tag_lat -D iov -s 8,100 -i 64", "would overlap"),
        ("-l -t tag_lat -D strided", "use contig or iov"),
        ("-l -t am_lat -T 2", "-T cannot apply to am_lat"),
        ("-l -t tag_lat -R 101", "-R 101"),
        ("-l -t tag_lat -c 999", "-c "),
        ("-l -t tag_lat --plot no/such/folder.svg", "--plot no/such/folder.svg"),
        ("-l -t am_lat -D shortiov", "-D shortiov cannot apply"),
        ("-l -t am_lat -x warp", "-x warp is not a transport"),
        ("-l -t put_lat -s 0", "-s 0 cannot apply"),
        ("-l -b absent", "cannot read the batch file absent"),
        (&format!("-l {late}"), "late-mistake line 3: -s 5 cannot apply"),
        (&format!("-l {nameless}"), "nameless line 1: the first word"),
        ("-K mlx5_0:1", "-K cannot apply"),
        ("--local -l", "cannot be used with"),
        ("--local UCX_RNDV_THRESH=lots", "UCX_RNDV_THRESH"),
    ] {
        let ended = start(words).wait();
        ended.fails(2, message);
        assert!(ended.out.is_empty(), "{words} ran before it was refused");
    }
}

#[test]
fn a_line_that_cannot_run_is_skipped_with_its_reason() {
    let lines = [
        ("gpu -t am_lat -m cuda", "Skipped gpu: mixed line 1: -m cuda cannot apply"),
        ("later -t tag_warp", "Skipped later: mixed line 2: invalid value 'tag_warp'"),
        ("long -t am_lat -x posix -D short -s 1M", "am_short takes 8 to"),
        ("first -t am_lat -x posix", ""),
        ("lacking -t am_lat -x cuda_ipc", "Skipped lacking: -x cuda_ipc is not a transport"),
        ("lonely -t am_lat -x self", "Skipped lonely: "),
        ("second -t tag_lat", ""),
        ("last -t fadd -x cma", "it lacks this atomic"),
    ];
    let file = batch("mixed", lines.map(|(line, _)| line));
    let ended = start(&format!("--local --json -n 10 -w 1 {file}")).wait();
    assert!(lines.iter().all(|(_, reason)| ended.err.contains(reason)), "{ended:#?}");
    let out = ended.succeeds();
    assert!(out.len() == 2 && out[0].contains("first") && out[1].contains("second"), "{out:#?}");
    let none = batch("hopeless", ["one -t fadd -x cma", "two -t add_mr -x cma"]);
    start(&format!("--local {none}")).wait().fails(1, "no line can run");
}

#[test]
fn a_flag_that_ucx_ignores_is_named_and_stops_nothing() {
    let ended =
        start("-l -n 10 -w 1 -t stream_bw -x tcp -d lo -D zcopy -C -H 8 -A signal -B").wait();
    for flag in ["-x", "-d", "-D", "-C", "-H", "-A", "-B"] {
        assert_eq!(ended.err.matches(&format!("{flag} is ignored")).count(), 1, "{ended:#?}");
    }
    ended.succeeds();
}

#[test]
fn a_transport_may_be_named_by_an_alias() {
    for alias in ["sysv", "SM", "xpmem"] {
        let results = json(&format!("--local -t am_lat -n 10 -w 1 -x {alias} -d memory"));
        assert_eq!(results[0]["lanes"][0]["transport"], "posix");
    }
}

#[test]
fn what_cannot_run_says_why() {
    start("--local -t am_lat -x posix -D short -s 1M").wait().fails(1, "am_short takes 8 to");
    start("--local -t tag_bw -s 1000G").wait().fails(1, "MiB available");
    let quiet = start("-q --local -t fadd -x cma").wait();
    assert_eq!((quiet.status, &*quiet.err), (Some(1), ""));
}

#[test]
fn a_missing_server_is_an_error() {
    // Nobody else can listen on a bound port, nor can the client get it and connect to itself.
    let taken = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    taken.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let port = taken.local_addr().unwrap().as_socket().unwrap().port();
    let ended = start(&format!("127.0.0.1 -p {port} -t tag_lat")).wait();
    ended.fails(1, "start `rucx perftest` there first");
}

/// UCX's server waits in silence for its client, which starts with a block of binary parameters.
#[test]
fn another_program_at_either_end_is_an_error() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = silent.local_addr().unwrap().port();
    start(&format!("127.0.0.1 -p {port} -t tag_lat")).wait().fails(1, "UCX's own ucx_perftest");

    let (server, port) = serve("");
    let mut client = TcpStream::connect(SocketAddr::from(([127, 0, 0, 1], port))).unwrap();
    client.write_all(&[1; 600]).unwrap();
    server.wait().fails(1, "UCX's own ucx_perftest");
}

#[test]
fn the_servers_failure_reaches_the_client() {
    let (server, port) = serve("-d nowhere");
    start(&format!("127.0.0.1 -p {port} -t am_lat -x tcp"))
        .wait()
        .fails(1, "\n  tcp/lo: it is not -d nowhere");
    server.wait().fails(1, "is not -d nowhere");
}

#[test]
fn the_death_of_either_end_is_an_error_at_the_other() {
    for test in ["tag_lat -E sleep", "tag_bw -T 2", "put_lat -o", "ucp_put_bw"] {
        for kills_server in [true, false] {
            let (server, port) = serve("");
            let client = start(&format!("127.0.0.1 -p {port} -n 0 -t {test}"));
            client.line_with("Lanes:");
            let (victim, other) = if kills_server { (server, client) } else { (client, server) };
            victim.signal(Signal::SIGKILL);
            other.wait().fails(1, "went away");
        }
    }
}

#[test]
fn ctrl_c_ends_both_ends_and_keeps_what_was_measured() {
    let plot = scratch("partial.svg");
    let file = batch("endless", ["first -n 10 -s 8", "endless -n 0 -s 1M"]);
    let running = start(&format!("--local -t tag_bw -w 0 --plot partial.svg {file}"));
    running.line_with("[thread 0]");
    running.signal(Signal::SIGINT);
    let ended = running.wait();
    assert_eq!((ended.status, &*ended.err), (Some(1), "rucx: interrupted"));
    assert!(plot.exists());
}
