//! Where a worker's socket is found, and by whom.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use socket2::{Domain, SockAddr, Socket, Type};
use ucs::{Error, Fd, Result, Status};

use crate::{
    Peer,
    host::{Host, digest},
    socket::Route,
};

/// The abstract namespace of a network namespace, or a directory.
#[derive(Clone)]
pub(super) struct Place {
    host: u64,
    /// Equal for workers that see each other's sockets.
    scope: u64,
    directory: Option<PathBuf>,
}

fn stream() -> io::Result<Socket> {
    Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)
}

fn unusable(directory: &Path, error: io::Error) -> Error {
    Error::os(format_args!("keep a socket in {}", directory.display()), error)
        .with_remedy("set UCX_POSIX_DIR to a writable directory with a path of at most 85 bytes")
}

impl Place {
    pub fn new(host: &Host, directory: &str) -> Result<Self> {
        if directory.is_empty() {
            return Ok(Self { host: host.id, scope: host.network, directory: None });
        }
        let path = std::path::absolute(directory).unwrap_or_else(|_| directory.into());
        let found = fs::metadata(&path).map_err(|error| unusable(&path, error))?;
        let scope = digest([0; 16], &[&found.dev().to_le_bytes(), &found.ino().to_le_bytes()]);
        Ok(Self { host: host.id, scope, directory: Some(path) })
    }

    pub fn address(&self) -> Vec<u8> {
        [self.host.to_le_bytes(), self.scope.to_le_bytes()].concat()
    }

    pub fn reach(&self, peer: Peer<'_>) -> Result<()> {
        let unreachable = |why| Error::new(Status::Unreachable, format!("{} {why}", peer.name));
        match peer.address.as_chunks() {
            ([host, _], []) if *host != self.host.to_le_bytes() => {
                Err(unreachable("is on another host"))
            }
            ([_, scope], []) if *scope != self.scope.to_le_bytes() => {
                Err(unreachable("has another network namespace, or another UCX_POSIX_DIR")
                    .with_remedy("set UCX_POSIX_DIR on both sides to a directory that they share"))
            }
            ([_, _], []) => Ok(()),
            _ => Err(Error::new(Status::InvalidParam, "the posix address is malformed")),
        }
    }

    fn file(&self, worker: u64) -> Option<PathBuf> {
        Some(self.directory.as_ref()?.join(format!("rucx-{worker:016x}")))
    }

    fn socket(&self, worker: u64) -> io::Result<SockAddr> {
        SockAddr::unix(self.file(worker).unwrap_or_else(|| format!("\0rucx-{worker:016x}").into()))
    }

    pub fn listen(&self, worker: u64) -> Result<Fd<Socket>> {
        let listener = Fd::new(stream().map_err(|error| Error::os("open a socket", error))?);
        let bound = self.socket(worker).and_then(|name| listener.bind(&name));
        bound.and_then(|()| listener.listen(i32::MAX)).map_err(|error| match &self.directory {
            Some(directory) => unusable(directory, error),
            None => Error::os("listen on a Unix socket", error),
        })?;
        Ok(listener)
    }

    pub fn route(&self, worker: u64) -> Result<Route> {
        let to = self.socket(worker).map_err(|error| Error::os("name a Unix socket", error))?;
        Ok(Route { to, name: "its Unix socket".into(), open: Box::new(stream) })
    }

    pub fn remove(&self, worker: u64) {
        let _gone_already = self.file(worker).map(fs::remove_file);
    }

    /// Removes the file of a worker that was killed before it could.
    pub fn remove_if_dead(&self, worker: u64) {
        let knock = || Fd::new(stream()?).connect(&self.socket(worker)?);
        if self.directory.is_some()
            && knock().is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
        {
            self.remove(worker);
        }
    }
}
