//! A status together with its cause.

use std::sync::Arc;
use std::{fmt, io};

use rustix::io::Errno;

use crate::Status;

/// The result of a call that explains its failures.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure: its kind and, where there is more to say, its cause in words.
///
/// Cloning is cheap, since one dead peer fails many requests with the same cause.
#[derive(Clone, PartialEq, Eq)]
pub struct Error {
    status: Status,
    // A thin pointer keeps this type to two words inside every request.
    cause: Option<Arc<String>>,
}

impl Error {
    /// An error of this kind and cause.
    #[cold]
    pub fn new(status: Status, cause: impl Into<String>) -> Self {
        Self { status, cause: Some(Arc::new(cause.into())) }
    }

    /// The failure of a system call made to do `action`.
    #[cold]
    pub fn os(action: impl fmt::Display, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        let (status, hint) = match Errno::from_io_error(&error) {
            Some(Errno::MFILE | Errno::NFILE) => (Status::ExceedsLimit, "; see `ulimit -n`"),
            Some(Errno::NOMEM | Errno::NOBUFS) => (Status::NoMemory, ""),
            Some(Errno::ADDRINUSE) => (Status::Busy, ""),
            Some(Errno::CONNREFUSED | Errno::HOSTUNREACH | Errno::NETUNREACH) => {
                (Status::Unreachable, "")
            }
            Some(Errno::CONNRESET | Errno::PIPE | Errno::SRCH) => (Status::ConnectionReset, ""),
            Some(Errno::TIMEDOUT) => (Status::EndpointTimeout, ""),
            _ => (Status::Io, ""),
        };
        Self::new(status, format!("{action}: {error}{hint}"))
    }

    /// The kind of failure.
    pub fn status(&self) -> Status {
        self.status
    }

    /// The same error, introduced by what it happened to.
    #[cold]
    #[must_use]
    pub fn context(self, subject: impl fmt::Display) -> Self {
        Self::new(self.status, format!("{subject}: {self}"))
    }

    /// The same cause under another kind.
    #[must_use]
    pub fn with_status(self, status: Status) -> Self {
        Self { status, ..self }
    }
}

impl From<Status> for Error {
    #[inline]
    fn from(status: Status) -> Self {
        Self { status, cause: None }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.cause {
            Some(cause) => f.write_str(cause),
            None => self.status.fmt(f),
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.status)
    }
}

impl std::error::Error for Error {}

/// The nearest kind. The error itself is inside, for [`io::Error::downcast`].
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.status {
            Status::NoMemory => io::ErrorKind::OutOfMemory,
            Status::InvalidParam | Status::OutOfRange => io::ErrorKind::InvalidInput,
            Status::InvalidAddress | Status::Truncated => io::ErrorKind::InvalidData,
            Status::Unreachable => io::ErrorKind::HostUnreachable,
            Status::NoElement | Status::NoDevice => io::ErrorKind::NotFound,
            Status::Busy => io::ErrorKind::ResourceBusy,
            Status::AlreadyExists => io::ErrorKind::AlreadyExists,
            Status::TimedOut | Status::EndpointTimeout => io::ErrorKind::TimedOut,
            Status::Unsupported => io::ErrorKind::Unsupported,
            Status::Rejected => io::ErrorKind::PermissionDenied,
            Status::NotConnected => io::ErrorKind::NotConnected,
            Status::ConnectionReset => io::ErrorKind::ConnectionReset,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

/// Turns the result of a system call into ours.
pub trait OsContext<T> {
    /// Names the `action` that the call was for.
    fn doing(self, action: impl fmt::Display) -> Result<T>;

    /// Likewise for `mmap`, whose errors stand for limits of their own.
    fn mapping(self, action: impl fmt::Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> OsContext<T> for Result<T, E> {
    fn doing(self, action: impl fmt::Display) -> Result<T> {
        self.map_err(|error| Error::os(action, error))
    }

    fn mapping(self, action: impl fmt::Display) -> Result<T> {
        self.map_err(Into::into).map_err(|error: io::Error| match Errno::from_io_error(&error) {
            // After `mlockall`, every mapping counts as locked.
            Some(Errno::AGAIN) => {
                crate::error!(ExceedsLimit, "{action}: too much is locked; see `ulimit -l`")
            }
            Some(Errno::NOMEM) => {
                crate::error!(NoMemory, "{action}: {error}; see `ulimit -v` and vm.max_map_count")
            }
            _ => Error::os(action, error),
        })
    }
}

/// Makes an [`Error`] of the named [`Status`] with a formatted cause.
#[macro_export]
macro_rules! error {
    ($status:ident, $($cause:tt)+) => {
        $crate::Error::new($crate::Status::$status, format!($($cause)+))
    };
}
