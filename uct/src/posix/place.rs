//! Where the sockets of hubs and workers are found, and by whom.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use nix::unistd::{AccessFlags, eaccess};
use socket2::{Domain, SockAddr, Socket, Type};
use ucs::{
    Error, Fd, Result, Status,
    log::{self, Level},
};

use crate::{
    Peer,
    host::{Host, digest},
    socket::Route,
};

/// The abstract namespace of a network namespace, or a directory.
#[derive(Clone, PartialEq, Eq)]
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
        .with_remedy("set UCX_POSIX_DIR to a writable directory with a path of at most 76 bytes")
}

impl Place {
    /// A directory that cannot serve gives way to the abstract namespace, with a warning.
    pub fn new(host: &Host, directory: &str) -> Self {
        let usual = Self { host: host.id, scope: host.network, directory: None };
        if directory.is_empty() {
            return usual;
        }
        let path = std::path::absolute(directory).unwrap_or_else(|_| directory.into());
        Self::within(host, &path).unwrap_or_else(|error| {
            let error = unusable(&path, error).context("UCX_POSIX_DIR is not used");
            log::once(Level::Warn, error);
            usual
        })
    }

    fn within(host: &Host, path: &Path) -> io::Result<Self> {
        // The dot makes a file that is no directory fail.
        eaccess(&path.join("."), AccessFlags::W_OK | AccessFlags::X_OK)?;
        let found = fs::metadata(path)?;
        let scope = digest([0; 16], &[&found.dev().to_le_bytes(), &found.ino().to_le_bytes()]);
        let place = Self { host: host.id, scope, directory: Some(path.into()) };
        place.socket(0).map(|_| place)
    }

    pub fn address(&self, hub: u64) -> Vec<u8> {
        [self.host, self.scope, hub].map(u64::to_le_bytes).concat()
    }

    /// The id of the peer's hub.
    pub fn reach(&self, peer: Peer<'_>) -> Result<u64> {
        let unreachable = |why| Error::new(Status::Unreachable, format!("{} {why}", peer.name));
        match peer.address.as_chunks() {
            ([host, _, _], []) if *host != self.host.to_le_bytes() => {
                Err(unreachable("is on another host"))
            }
            ([_, scope, _], []) if *scope != self.scope.to_le_bytes() => {
                Err(unreachable("has another network namespace, or another UCX_POSIX_DIR")
                    .with_remedy("set UCX_POSIX_DIR on both sides to a directory that they share"))
            }
            ([_, _, hub], []) => Ok(u64::from_le_bytes(*hub)),
            _ => Err(Error::new(Status::InvalidParam, "the posix address is malformed")),
        }
    }

    /// Several hosts may share the directory, and to each the others' sockets look dead.
    fn prefix(&self) -> String {
        format!("rucx-{:08x}-", self.host as u32)
    }

    fn file(&self, id: u64) -> Option<PathBuf> {
        Some(self.directory.as_ref()?.join(format!("{}{id:016x}", self.prefix())))
    }

    /// The name of the socket of a hub or a worker.
    pub fn socket(&self, id: u64) -> io::Result<SockAddr> {
        SockAddr::unix(self.file(id).unwrap_or_else(|| format!("\0rucx-{id:016x}").into()))
    }

    fn bind(&self, id: u64, kind: Type) -> Result<Fd<Socket>> {
        let socket = Fd::open(|| Socket::new(Domain::UNIX, kind.nonblocking(), None));
        let socket = socket.map_err(|error| Error::os("open a socket", error))?;
        let bound = self.socket(id).and_then(|name| socket.bind(&name));
        bound.map_err(|error| match &self.directory {
            Some(directory) => unusable(directory, error),
            None => Error::os("name a Unix socket", error),
        })?;
        Ok(socket)
    }

    pub fn listen(&self, hub: u64) -> Result<Fd<Socket>> {
        self.sweep();
        let listener = self.bind(hub, Type::STREAM)?;
        listener.listen(i32::MAX).map_err(|error| Error::os("listen on a Unix socket", error))?;
        Ok(listener)
    }

    pub fn bind_datagrams(&self, worker: u64) -> Result<Fd<Socket>> {
        self.bind(worker, Type::DGRAM)
    }

    pub fn route(&self, hub: u64) -> Result<Route> {
        let to = self.socket(hub).map_err(|error| Error::os("name a Unix socket", error))?;
        Ok(Route { to, name: "its Unix socket".into(), open: Box::new(stream), trust: None })
    }

    pub fn remove(&self, id: u64) {
        let _gone_already = self.file(id).map(fs::remove_file);
    }

    /// Removes the file of a hub or a worker that was killed before it could.
    pub fn remove_if_dead(&self, id: u64) {
        let is_refused = |kind: Type| {
            let knock = || {
                let socket = Fd::new(Socket::new(Domain::UNIX, kind.nonblocking(), None)?);
                socket.connect(&self.socket(id)?)
            };
            knock().is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
        };
        // Linux tells a datagram socket that a live listener has the wrong type, even before it
        // listens, and disturbs nobody. The second knock is for other kernels.
        if self.directory.is_some() && is_refused(Type::DGRAM) && is_refused(Type::STREAM) {
            self.remove(id);
        }
    }

    /// Removes the files of all killed processes. One that had no connection has no peer to do it.
    pub fn sweep(&self) {
        let Some(Ok(entries)) = self.directory.as_ref().map(fs::read_dir) else { return };
        let prefix = self.prefix();
        let worker = |name: &str| u64::from_str_radix(name.strip_prefix(&prefix)?, 16).ok();
        for entry in entries.flatten() {
            if let Some(worker) = entry.file_name().to_str().and_then(worker) {
                self.remove_if_dead(worker);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use nix::sys::stat::{Mode, SFlag, mknod};

    use super::*;

    #[test]
    fn a_sweep_takes_only_the_dead_of_this_host_and_disturbs_nobody() {
        let directory = nix::unistd::mkdtemp("/tmp/rucx.XXXXXX").unwrap();
        let place = |host| Place { host, scope: 0, directory: Some(directory.clone()) };
        let (here, elsewhere) = (place(1), place(2));
        let (live, starting) = (here.listen(1).unwrap(), stream().unwrap());
        starting.bind(&here.socket(2).unwrap()).unwrap();
        // A file that no socket is bound to, as a killed worker leaves it.
        let files =
            [here.file(1), here.file(2), here.file(3), elsewhere.file(4)].map(Option::unwrap);
        for dead in &files[2..] {
            mknod(dead, SFlag::S_IFSOCK, Mode::S_IRWXU, 0).unwrap();
        }
        here.sweep();
        assert_eq!(files.map(|file| file.exists()), [true, true, false, true]);
        assert_eq!(live.accept().unwrap_err().kind(), io::ErrorKind::WouldBlock);
        fs::remove_dir_all(directory).unwrap();
    }
}
