//! The one error type: a status to branch on, a cause and, where one is known, a remedy.

use std::{any::Any, fmt, io, sync::Arc};

use nix::sys::resource::{Resource, getrlimit};

/// The result of anything in rucx that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Status {
    /// An argument, address or key is malformed.
    InvalidParam,
    /// A `UCX_*` setting has a value that cannot be used.
    InvalidSetting,
    /// The transport, device or peer does not offer the operation.
    Unsupported,
    /// No usable device exists.
    NoDevice,
    /// Memory could not be allocated or pinned.
    NoMemory,
    /// A limit of the system or of rucx is reached.
    ExceedsLimit,
    /// An address or port is in use.
    Busy,
    /// No path leads to the peer.
    Unreachable,
    /// The listener turned the connection down.
    Rejected,
    /// The peer closed the connection, left or died.
    ConnectionReset,
    /// A deadline passed.
    TimedOut,
    /// The operation was cancelled.
    Canceled,
    /// The message is longer than the buffer that received it.
    Truncated,
    /// A remote key is stale or wrong, or does not allow the access.
    RemoteAccess,
    /// The peer sent bytes that break the wire protocol.
    Protocol,
    /// A system call or a device failed.
    Io,
    /// A handler or a thread has panicked.
    Panicked,
}

/// A failure, with its cause in words. Cloning is cheap.
#[derive(Clone)]
pub struct Error(Arc<Inner>);

#[derive(Clone)]
struct Inner {
    status: Status,
    cause: String,
    remedy: Option<String>,
}

impl Error {
    /// An error with the given cause: a lower-case phrase without a full stop.
    #[cold]
    pub fn new(status: Status, cause: impl Into<String>) -> Self {
        Self(Arc::new(Inner { status, cause: cause.into(), remedy: None }))
    }

    /// A failed system call. Exhausted limits get their remedy here.
    #[cold]
    pub fn os(action: impl fmt::Display, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        let with = |status| Self::new(status, format!("cannot {action}: {error}"));
        match error.raw_os_error().unwrap_or(0) {
            libc::EMFILE => {
                let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft);
                with(Status::ExceedsLimit).with_remedy(format!(
                    "raise the descriptor limit of {limit} with `ulimit -n`: each peer needs one"
                ))
            }
            libc::ENFILE => with(Status::ExceedsLimit).with_remedy("raise the sysctl fs.file-max"),
            libc::ENOMEM => with(Status::NoMemory).with_remedy(
                "free some memory, or raise `ulimit -v` or the sysctl vm.max_map_count",
            ),
            libc::ENOBUFS => with(Status::NoMemory),
            libc::EADDRINUSE => with(Status::Busy),
            libc::ECONNRESET | libc::EPIPE | libc::ECONNABORTED => with(Status::ConnectionReset),
            libc::ECONNREFUSED | libc::EHOSTUNREACH | libc::ENETUNREACH => {
                with(Status::Unreachable)
            }
            libc::ETIMEDOUT => with(Status::TimedOut),
            libc::EOPNOTSUPP | libc::ENOSYS => with(Status::Unsupported),
            _ => with(Status::Io),
        }
    }

    /// The same cause and remedy, under another status.
    pub fn with_status(mut self, status: Status) -> Self {
        Arc::make_mut(&mut self.0).status = status;
        self
    }

    /// A panic of `who`, from what `catch_unwind` has caught.
    #[cold]
    pub fn panicked(who: impl fmt::Display, panic: Box<dyn Any + Send>) -> Self {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| panic.downcast_ref::<&str>().copied());
        Self::new(Status::Panicked, format!("{who} panicked: {}", text.unwrap_or("no message")))
    }

    /// Adds what the user can do about it.
    #[must_use]
    pub fn with_remedy(mut self, remedy: impl Into<String>) -> Self {
        Arc::make_mut(&mut self.0).remedy = Some(remedy.into());
        self
    }

    /// Puts `context` and a colon before the cause.
    #[must_use]
    pub fn context(mut self, context: impl fmt::Display) -> Self {
        let inner = Arc::make_mut(&mut self.0);
        inner.cause = format!("{context}: {}", inner.cause);
        self
    }

    /// The kind of failure.
    pub fn status(&self) -> Status {
        self.0.status
    }

    /// What happened.
    pub fn cause(&self) -> &str {
        &self.0.cause
    }

    /// What the user can do about it, if anything is known.
    pub fn remedy(&self) -> Option<&str> {
        self.0.remedy.as_deref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.cause())?;
        self.remedy().map_or(Ok(()), |remedy| write!(f, "; {remedy}"))
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.status())
    }
}

impl std::error::Error for Error {}

/// The kind follows the status, and [`io::Error::downcast`] gives the error back.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use io::ErrorKind as Kind;
        let kind = match error.status() {
            Status::InvalidParam | Status::InvalidSetting => Kind::InvalidInput,
            Status::Unsupported => Kind::Unsupported,
            Status::NoDevice => Kind::NotFound,
            Status::NoMemory => Kind::OutOfMemory,
            Status::ExceedsLimit => Kind::QuotaExceeded,
            Status::Busy => Kind::AddrInUse,
            Status::Unreachable => Kind::HostUnreachable,
            Status::Rejected => Kind::ConnectionRefused,
            Status::ConnectionReset => Kind::ConnectionReset,
            Status::TimedOut => Kind::TimedOut,
            Status::Truncated | Status::Protocol => Kind::InvalidData,
            Status::RemoteAccess => Kind::PermissionDenied,
            // Not `Interrupted`, after which callers try again.
            Status::Canceled | Status::Io | Status::Panicked => Kind::Other,
        };
        Self::new(kind, error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn running_out_of_descriptors_names_the_limit() {
        let error = Error::os("open a socket", nix::Error::EMFILE).context("tcp/lo");
        assert_eq!(error.status(), Status::ExceedsLimit);
        assert!(error.cause().starts_with("tcp/lo: cannot open a socket"));
        assert!(error.to_string().contains("ulimit -n"));
    }

    #[test]
    fn an_io_error_has_the_kind_and_the_words_and_gives_the_status_back() {
        let error = io::Error::from(Error::new(Status::TimedOut, "late").with_remedy("wait"));
        assert_eq!((error.kind(), &*error.to_string()), (io::ErrorKind::TimedOut, "late; wait"));
        assert_eq!(error.downcast::<Error>().unwrap().status(), Status::TimedOut);
    }
}
