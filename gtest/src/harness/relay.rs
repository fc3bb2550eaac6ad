//! A relay on loopback between a case's own workers, which can spoil one TLS record.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Toward {
    Callee,
    Caller,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Harm {
    /// One bit of its content changes.
    Alter,
    /// The record before it comes again in its place.
    Replay,
    /// It is left out.
    Omit,
    /// It loses its last byte, and the stream goes on.
    Shorten,
    /// The stream ends in its middle.
    Truncate,
}

impl Harm {
    pub const ALL: [Self; 5] =
        [Self::Alter, Self::Replay, Self::Omit, Self::Shorten, Self::Truncate];
}

#[derive(Default)]
struct State {
    /// What to do to which record from now, counted from 0.
    plan: Option<(Toward, usize, Harm)>,
    /// All that callers have sent.
    recording: Vec<u8>,
}

/// Its threads end with the process.
pub struct Relay {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
}

impl Relay {
    pub fn new(callee: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Self { address: listener.local_addr().unwrap(), state: Arc::default() };
        let state = relay.state.clone();
        thread::spawn(move || {
            for caller in listener.incoming().flatten() {
                let Ok(callee) = TcpStream::connect(callee) else { continue };
                let ways = [(&caller, &callee, Toward::Callee), (&callee, &caller, Toward::Caller)];
                for (from, to, toward) in ways {
                    let ([from, to], state) =
                        ([from, to].map(|it| it.try_clone().unwrap()), state.clone());
                    thread::spawn(move || {
                        let _it_has_ended = carry(&from, &to, toward, &state);
                        let _both_are_told = [from, to].map(|it| it.shutdown(Shutdown::Both));
                    });
                }
            }
        });
        relay
    }

    /// A relay to the `tcp` interface on loopback in `address`, and the address that leads through it.
    pub fn before(address: &[u8]) -> (Self, Vec<u8>) {
        let is_listener = |it: &[u8]| matches!(it, [4, _, _, 127, 0, 0, 1]);
        let port = address.windows(7).position(is_listener).expect("a listener on loopback") + 1;
        let callee = u16::from_le_bytes([address[port], address[port + 1]]);
        let (relay, mut address) = (Self::new(([127, 0, 0, 1], callee).into()), address.to_vec());
        address[port..][..2].copy_from_slice(&relay.address.port().to_le_bytes());
        (relay, address)
    }

    /// Harms one record in that direction, after `spared` others.
    pub fn plan(&self, toward: Toward, spared: usize, harm: Harm) {
        self.state.lock().unwrap().plan = Some((toward, spared, harm));
    }

    /// Whether the planned harm is done.
    pub fn has_struck(&self) -> bool {
        self.state.lock().unwrap().plan.is_none()
    }

    pub fn recording(&self) -> Vec<u8> {
        self.state.lock().unwrap().recording.clone()
    }
}

fn carry(
    mut from: &TcpStream,
    mut to: &TcpStream,
    way: Toward,
    state: &Mutex<State>,
) -> io::Result<()> {
    to.set_nodelay(true)?;
    let mut previous = Vec::new();
    loop {
        let mut record = vec![0; 5];
        from.read_exact(&mut record)?;
        record.resize(5 + usize::from(u16::from_be_bytes([record[3], record[4]])), 0);
        from.read_exact(&mut record[5..])?;
        let mut state = state.lock().unwrap();
        if way == Toward::Callee {
            state.recording.extend(&record);
        }
        let harm = state.plan.take_if(|(toward, spared, _)| {
            *toward == way && std::mem::replace(spared, spared.wrapping_sub(1)) == 0
        });
        drop(state);
        let len = record.len();
        match harm.map(|(.., harm)| harm) {
            None => previous.clone_from(&record),
            Some(Harm::Alter) => record[(5 + len) / 2] ^= 4,
            Some(Harm::Replay) => record.clone_from(&previous),
            Some(Harm::Omit) => record.clear(),
            Some(Harm::Shorten) => record.truncate(len - 1),
            Some(Harm::Truncate) => return to.write_all(&record[..len / 2]),
        }
        to.write_all(&record)?;
    }
}
