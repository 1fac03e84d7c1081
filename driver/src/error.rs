//! The one error type: a kind for programs, and a sentence for people.

use std::any::Any;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::{fmt, io};

/// The result of a call into Portcullis.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Its text names the cause and, where there is one, the cure.
///
/// Programs should go by its [`kind`](Self::kind), since the text may change.
///
/// ```
/// let error = portcullis::Buffer::zeroed(4)?.get::<u64>(0).unwrap_err();
/// assert_eq!(error.kind(), portcullis::ErrorKind::InvalidArgument);
/// # Ok::<(), portcullis::Error>(())
/// ```
#[derive(Clone)]
pub struct Error(Arc<(ErrorKind, String, Option<Detail>)>);

/// A value for programs, which the layer that made the error offers through a method of its own.
type Detail = Box<dyn Any + Send + Sync>;

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument is out of range, or contradicts another.
    InvalidArgument,
    /// The handle's object is gone, or belongs to another interface.
    StaleHandle,
    /// The object, portal index or port is still in use.
    InUse,
    /// A stated limit has been reached.
    LimitReached,
    /// The time-out passed first. Unless the call says otherwise, what was waited for goes on.
    TimedOut,
    /// The node or the job was aborted.
    Aborted,
    /// A peer died, left, went silent or could not be reached.
    PeerFailed,
    /// A [setting](crate::Settings) has a wrong name or value.
    Setting,
    /// The RDMA device is missing, unusable or has failed.
    Device,
    /// The launcher died or made no sense.
    Launcher,
    /// The operating system refused something.
    System,
    /// A message was longer than its receive.
    Truncated,
    /// The operation was cancelled.
    Cancelled,
    /// A counter has counted an operation that failed, for another reason than a lost peer.
    OperationFailed,
    /// The node has been closed, or closing it left messages unreceived.
    Closed,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Arc::new((kind, message.to_string(), None)))
    }

    pub(crate) fn with_detail(self, detail: impl Any + Send + Sync) -> Self {
        Self(Arc::new((self.kind(), self.to_string(), Some(Box::new(detail)))))
    }

    pub(crate) fn detail<T: Any>(&self) -> Option<&T> {
        self.0.2.as_ref()?.downcast_ref()
    }

    /// For `map_err`: the operating system refused to do `what`.
    pub(crate) fn system<E: Into<io::Error>>(what: &str) -> impl FnOnce(E) -> Self {
        move |cause| {
            let cause = cause.into();
            let cure = match cause.raw_os_error() {
                Some(libc::EMFILE) => "; raise the limit with `ulimit -n`",
                _ => "",
            };
            let kind =
                if cause.kind() == io::ErrorKind::AddrInUse { ErrorKind::InUse } else { ErrorKind::System };
            Self::new(kind, format_args!("cannot {what}: {cause}{cure}"))
        }
    }

    /// What kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.0.0
    }
}

/// An [`Error`] of the given kind, with a formatted message.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format_args!($($message)+))
    };
}
pub(crate) use error;

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.1)
    }
}

/// Reads as a sentence, because this is what a `main` that returns the error prints.
impl fmt::Debug for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{self} ({:?})", self.kind())
    }
}

impl std::error::Error for Error {}

// An error never changes, its detail included.
impl UnwindSafe for Error {}
impl RefUnwindSafe for Error {}

#[doc(hidden)]
impl From<portcullis_verbs::Error> for Error {
    fn from(cause: portcullis_verbs::Error) -> Self {
        let limit = matches!(cause, portcullis_verbs::Error::Memlock { .. });
        Self::new(if limit { ErrorKind::LimitReached } else { ErrorKind::Device }, cause)
    }
}
