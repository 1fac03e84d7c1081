//! What can go wrong in a verbs call, worded with its cure.

use std::io;
use std::num::NonZeroI32;

use crate::memlock_limit;

/// The result of a verbs call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed verbs call.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The machine has no RDMA device.
    #[error(
        "no RDMA device was found; `portcullis info` says how to set one up, and PORTCULLIS_FABRIC=tcp needs none"
    )]
    NoDevice,
    /// No device has the given name.
    #[error("no RDMA device is named {name:?}; this machine has: {}", .present.join(", "))]
    UnknownDevice {
        /// The name that was asked for.
        name: String,
        /// The names that exist.
        present: Vec<String>,
    },
    /// The device has no port that can carry reliable connections.
    #[error("RDMA device {device} is unusable: {reason}")]
    Unusable {
        /// The device's name.
        device: String,
        /// What is wrong with it.
        reason: String,
    },
    /// The kernel refused to pin more memory.
    #[error(
        "cannot pin memory for {call}: the memlock limit of {} KiB is used up; raise it with \
         `ulimit -l unlimited`, or `* - memlock unlimited` in /etc/security/limits.conf", .limit / 1024
    )]
    Memlock {
        /// The call that needed the memory.
        call: &'static str,
        /// The limit, in bytes.
        limit: u64,
    },
    /// More requests were posted than the queue has free slots.
    #[error("the work queue is full")]
    QueueFull,
    /// The device refused a call.
    #[error("{call} failed: {source}")]
    Call {
        /// The verbs function.
        call: &'static str,
        /// What the device answered.
        source: io::Error,
    },
}

impl Error {
    /// Whether the call ran out of time, so that another try may succeed.
    pub fn is_timeout(&self) -> bool {
        matches!(self, Self::Call { source, .. } if source.kind() == io::ErrorKind::TimedOut)
    }

    #[cold]
    pub(crate) fn call(call: &'static str, source: io::Error) -> Self {
        Self::Call { call, source }
    }

    /// As [`Self::call`], for a call that pins memory and so can meet the memlock limit.
    #[cold]
    pub(crate) fn pinning(call: &'static str, source: io::Error, limit: Option<u64>) -> Self {
        // A security module may hold a process to the limit despite its capability.
        match (source.raw_os_error(), limit.or_else(memlock_limit)) {
            // A limit of zero gives EPERM.
            (Some(libc::ENOMEM | libc::EPERM), Some(limit)) => Self::Memlock { call, limit },
            _ => Self::call(call, source),
        }
    }
}

/// The code with which a provider has refused a post. Unlike an [`Error`], it fits a register.
#[derive(Clone, Copy, Debug)]
pub struct Refusal(NonZeroI32);

impl Refusal {
    #[inline(always)]
    pub(crate) fn of(code: i32) -> Result<(), Self> {
        NonZeroI32::new(code).map_or(Ok(()), |code| Err(Self(code)))
    }
}

impl From<Refusal> for Error {
    fn from(Refusal(code): Refusal) -> Self {
        Self::call("ibv_post_send", crate::hardware::refusal(Some(code.get())))
    }
}
