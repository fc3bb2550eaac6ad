//! What the fuzzer needs to play a peer that speaks TLS properly, and then says anything.

use std::sync::Arc;

use rustls::{ClientConnection, Connection, ServerConnection};
use ucs::Result;

use super::{Guard, Handshake, KeyPair, Secret, Trust, keys};

/// One side of a listener's handshake.
pub struct TlsEnd {
    handshake: Handshake,
    /// What it has passed on of the peer's bytes.
    pub heard: Vec<u8>,
    /// What it has to send.
    pub out: Vec<u8>,
}

impl TlsEnd {
    /// One with the content of a key file, if that is usable, and a peer that has none.
    pub fn pair(calls: bool, key_file: &[u8], hello: &[u8]) -> Result<(Self, bool, Connection)> {
        let (secret, pair, mut out) = (Secret::parse(key_file).ok(), KeyPair::generate()?, vec![]);
        let (has_key, tap) = (secret.is_some(), Arc::default());
        let (handshake, peer) = if calls {
            let config = keys::server_config(&keys::Presenter::new(&pair, None), &tap);
            let peer = ServerConnection::new(config.into()).map(Connection::from);
            (Handshake::call(&Trust::Listener(secret), hello, &mut out)?, peer)
        } else {
            let name = "x".try_into().expect("a valid name");
            let peer = ClientConnection::new(keys::client_config(None, &tap).into(), name);
            (Handshake::answer(&Guard::listener(pair, secret))?, peer.map(Connection::from))
        };
        Ok((Self { handshake, heard: vec![], out }, has_key, peer.expect("valid settings")))
    }

    /// Takes bytes as from a socket.
    pub fn receive(&mut self, bytes: &[u8]) -> Result<()> {
        assert!(self.handshake.wanted() > 0);
        self.handshake.receive(bytes, &mut self.heard, &mut self.out)
    }
}
