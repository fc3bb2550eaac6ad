use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    time::{Duration, Instant},
};

use ucs::{Ready, engine::Watched};

use super::*;
use crate::socket::STRANGER_TIME;

const REJECTION: &[u8] = b"\x02!";

/// A manager whose messages start with their length in one byte, and whose clock stands still.
struct Bench {
    cm: Cm,
    watched: Watched,
    clock: Clock,
}

impl Bench {
    /// It speaks in clear, so that a bare socket can be its peer.
    fn new() -> Self {
        Self::with(&[("TCP_ENCRYPT", "n")])
    }

    fn with(values: &[(&str, &str)]) -> Self {
        let mut settings = Settings::default();
        values.iter().for_each(|(name, value)| settings.set(name, value).unwrap());
        let len = |prefix: &[u8]| match prefix[0] {
            0 => Err(Error::new(Status::Unsupported, "another version")),
            len => Ok(len.into()),
        };
        let (watched, clock) = (Watched::new().unwrap(), Clock::simulated());
        let framing = Framing { prefix: 1, len, rejection: REJECTION.into() };
        let cm = Cm::new(watched.control.clone(), &settings, clock.clone(), framing);
        Self { cm, watched, clock }
    }

    fn until<R>(&mut self, mut check: impl FnMut(&mut Cm) -> Option<R>) -> R {
        let start = Instant::now();
        loop {
            if let Some(found) = check(&mut self.cm) {
                return found;
            }
            assert!(start.elapsed() < Duration::from_secs(20), "nothing happens");
            self.serve();
        }
    }

    fn serve(&mut self) {
        for ready in self.watched.control.ready(&mut [Ready::empty(); 8]) {
            self.cm.serve(ready.data());
        }
    }

    fn caller(&mut self) -> Caller {
        self.until(|cm| if let Notice::Called(_, it) = cm.poll()? { Some(it) } else { None })
    }

    fn verdict(&mut self) -> Result<Vec<u8>> {
        self.until(|cm| match cm.poll()? {
            Notice::Verdict { verdict, .. } => Some(verdict),
            _ => None,
        })
    }

    /// The next call at `server`, once its hello has come.
    fn answer(&mut self, server: &TcpListener) -> TcpStream {
        server.set_nonblocking(true).unwrap();
        let mut socket = self.until(|_| server.accept().ok()).0;
        socket.set_nonblocking(true).unwrap();
        self.until(|_| socket.read(&mut [0; 8]).ok());
        socket
    }

    /// All that comes on `socket`.
    fn read(&mut self, mut socket: TcpStream) -> Vec<u8> {
        socket.set_nonblocking(true).unwrap();
        let mut heard = Vec::new();
        self.until(|_| socket.read_to_end(&mut heard).ok());
        heard
    }
}

fn loopback() -> SocketAddr {
    ([127, 0, 0, 1], 0).into()
}

#[test]
fn a_caller_is_accepted_or_rejected_after_its_manager_has_gone() {
    let mut client = Bench::new();
    for answer in [&b"\x03ok"[..], REJECTION] {
        let mut server = Bench::new();
        let address = server.cm.listen(loopback()).unwrap().1;
        client.cm.dial(7, address, Some(loopback()), b"\x03hi".into()).unwrap();
        let Notice::Reached { name: 7, sockets } = client.until(Cm::poll) else { panic!() };
        let caller = server.caller();
        drop(server);
        assert_eq!((caller.hello(), caller.sockets()), (&b"\x03hi"[..], (address, sockets.0)));
        if answer == REJECTION {
            drop(caller)
        } else {
            caller.accept(answer.into()).unwrap()
        }
        assert_eq!(client.verdict().unwrap(), answer);
    }
}

#[test]
fn a_name_is_looked_up_aside_and_its_addresses_are_called_in_turn() {
    let (mut client, server) = (Bench::new(), TcpListener::bind(loopback()).unwrap());
    let deaf = open(loopback()).unwrap();
    deaf.bind(&loopback().into()).unwrap();
    let refusing = deaf.local_addr().unwrap().as_socket().unwrap();

    // The lookup ends only after the dial has returned.
    let (answer, asked) = std::sync::mpsc::channel();
    let look_up = move || Ok(asked.recv().unwrap());
    client.cm.dial_host(7, "two:1".into(), look_up, b"\x01".into()).unwrap();
    answer.send(vec![refusing, server.local_addr().unwrap()]).unwrap();
    server.set_nonblocking(true).unwrap();
    let mut socket = client.until(|cm| {
        assert!(!matches!(cm.poll(), Some(Notice::Verdict { .. })));
        server.accept().ok()
    });
    socket.0.write_all(b"\x03ok").unwrap();
    assert_eq!(client.verdict().unwrap(), b"\x03ok");

    let no_name = || Err(io::Error::other("no such name"));
    client.cm.dial_host(8, "none:1".into(), no_name, b"\x01".into()).unwrap();
    assert!(client.verdict().unwrap_err().cause().ends_with("its name: no such name"));
    client.cm.dial_host(9, "one:1".into(), move || Ok(vec![refusing]), b"\x01".into()).unwrap();
    assert!(client.verdict().unwrap_err().cause().starts_with(&refusing.to_string()));
    assert!(client.cm.hosts.is_empty());
}

#[test]
fn a_slow_stranger_is_dropped_and_another_version_is_rejected() {
    let mut server = Bench::new();
    let address = server.cm.listen(loopback()).unwrap().1;
    let [slow, newer] = [b"\x09", b"\x00"].map(|words| {
        let mut socket = TcpStream::connect(address).unwrap();
        socket.write_all(words).map(|()| socket).unwrap()
    });
    assert_eq!(server.read(newer), REJECTION);
    server.clock.advance(STRANGER_TIME);
    server.cm.serve(Cm::FIRST_TOKEN);
    assert_eq!(server.read(slow), b"");
    assert!(server.cm.poll().is_none());
}

#[test]
fn only_a_late_hang_up_earns_one_more_call() {
    let (mut client, server) = (Bench::new(), TcpListener::bind(loopback()).unwrap());
    for (delay, calls) in [(Duration::ZERO, 1), (STRANGER_TIME, 2)] {
        client.cm.dial(7, server.local_addr().unwrap(), None, b"\x01".into()).unwrap();
        for _ in 0..calls {
            let _hung_up_late = client.answer(&server);
            client.clock.advance(delay);
        }
        assert_eq!(client.verdict().unwrap_err().cause(), "it hung up without a verdict");
    }
}

#[test]
fn a_call_that_is_given_up_leaves_no_socket_and_no_notice() {
    let (mut client, server) = (Bench::new(), TcpListener::bind(loopback()).unwrap());
    let address = server.local_addr().unwrap();
    client.cm.dial(7, address, None, b"\x01".into()).unwrap();
    let socket = client.answer(&server);
    client.cm.hang_up(7);
    assert_eq!(client.read(socket), b"");
    let error = client.cm.dial(8, address, Some(address), b"\x01".into()).unwrap_err();
    assert!(error.cause().contains(&format!("call {address} from {address}")), "{error}");
    assert!(client.cm.poll().is_none());
}

/// Makes one call between managers with these settings. A client that is heard is accepted.
fn call_between(client: &[(&str, &str)], server: &[(&str, &str)]) -> Result<Vec<u8>> {
    let (mut client, mut server) = (Bench::with(client), Bench::with(server));
    client.cm.dial(7, server.cm.listen(loopback())?.1, None, b"\x03hi".into())?;
    client.until(|cm| {
        server.serve();
        if let Some(Notice::Called(_, caller)) = server.cm.poll() {
            assert_eq!(caller.hello(), b"\x03hi");
            caller.accept(b"\x03ok".into()).unwrap();
        }
        if let Notice::Verdict { verdict, .. } = cm.poll()? { Some(verdict) } else { None }
    })
}

#[test]
fn sides_that_disagree_on_encryption_name_the_setting() {
    let call =
        |client, server| call_between(&[("TCP_ENCRYPT", client)], &[("TCP_ENCRYPT", server)]);
    for (client, server) in [("auto", "auto"), ("auto", "y"), ("y", "auto"), ("n", "auto")] {
        assert_eq!(call(client, server).unwrap(), b"\x03ok");
    }
    for (client, server, cause) in
        [("auto", "n", "it has UCX_TCP_ENCRYPT=n"), ("n", "y", "it demands")]
    {
        let error = call(client, server).unwrap_err();
        assert!(
            error.status() == Status::Unsupported && error.cause().starts_with(cause),
            "{error}"
        );
    }
}

#[test]
fn a_listener_with_a_key_file_admits_only_its_holders() {
    let directory = nix::unistd::mkdtemp(&std::env::temp_dir().join("rucx-keys.XXXXXX")).unwrap();
    let saved =
        [("one", "1".repeat(32)), ("copy", "1".repeat(32) + "\r\n"), ("two", "2".repeat(32))];
    let paths = saved.map(|(name, key)| {
        std::fs::write(directory.join(name), key).unwrap();
        directory.join(name).display().to_string()
    });
    let [one, copy, two] = paths.each_ref().map(|path| ("LISTENER_KEY_FILE", path.as_str()));
    let clear = ("TCP_ENCRYPT", "n");
    assert_eq!(call_between(&[copy], &[one]).unwrap(), b"\x03ok");
    for (client, server, status) in [
        (&[two][..], &[one][..], Status::InvalidSetting),
        (&[], &[one], Status::InvalidSetting),
        (&[one], &[], Status::InvalidSetting),
        (&[clear], &[one], Status::Unsupported),
        (&[one, clear], &[], Status::InvalidSetting),
        (&[], &[("LISTENER_KEY_FILE", "/no/such/file")], Status::InvalidSetting),
    ] {
        assert_eq!(call_between(client, server).unwrap_err().status(), status, "{client:?}");
    }
    std::fs::remove_dir_all(directory).unwrap();
}
