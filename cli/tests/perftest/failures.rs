//! Wrong usage, and another end that is missing, foreign or dead.

use std::{
    io::Write,
    net::{SocketAddr, TcpListener, TcpStream},
};

use nix::sys::signal::Signal;
use socket2::{Domain, Socket, Type};

use crate::command::{batch, scratch, serve, start};

#[test]
fn wrong_usage_is_refused_by_name() {
    let late = batch("late-mistake", ["fine -t tag_lat -n 1", "", "wrong -t ucp_add -s 5"]);
    let nameless = batch("nameless", ["-t tag_lat"]);
    for (words, message) in [
        ("-l", "no test is named"),
        ("-l -t tag_latt", "similar value exists"),
        ("-l -t tag_lat -m host,cuda", "-m host,cuda cannot apply"),
        ("-l -t tag_lat -a cuda", "-a cannot apply"),
        ("-l -t tag_lat --daemon-local 127.0.0.1", "-g cannot apply"),
        ("-l -t tag_lat -T 2:4", "-T 2:4 cannot apply"),
        ("-l -t tag_lat -x tcp", "set UCX_TLS instead"),
        ("-l -t tag_lat -D zcopy", "use contig or iov"),
        ("-l -t tag_lat -D iov -s 8,100 -i 64", "would overlap"),
        ("-l -t tag_lat -R 101", "-R 101"),
        ("-l -t tag_lat -c 999", "-c "),
        ("-l -t tag_lat --plot no/such/folder.svg", "--plot no/such/folder.svg"),
        ("-l -t stream_bw -C", "-C cannot apply to stream_bw"),
        ("-l -t direct_bw -W 4", "-W cannot apply to direct_bw"),
        ("-l -t direct_lat -H 8", "-H cannot apply to direct_lat"),
        ("-l -t am_lat -A signal", "-A signal cannot apply"),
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
