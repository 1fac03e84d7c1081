//! What can go wrong between a rank and its launcher.

use std::time::Duration;
use std::{fmt, io};

use super::{LONGEST_KEY, LONGEST_VALUE};

/// A failure of the launcher, or of the way to it. A `request` is the protocol's name for it.
#[derive(Debug)]
pub(crate) enum LauncherError {
    /// The environment points to a launcher that cannot be used.
    Environment(String),
    /// This rank has been taken, by this process or by one whose environment it shares.
    Joined { process: u32 },
    /// The connection ended.
    Gone { request: &'static str, cause: io::Error },
    /// No answer came.
    TimedOut { request: &'static str, after: Duration },
    /// The answer was not one that the protocol allows.
    Nonsense { request: &'static str, answer: String },
    /// The answer was no.
    Refused { request: &'static str, reason: String },
    /// The launcher holds no such entry.
    Missing { rank: u32, key: String },
    /// Not every launcher could carry the entry.
    Unfit { key: String, length: usize },
}

impl LauncherError {
    pub(super) fn nonsense(request: &'static str, answer: &[u8]) -> Self {
        Self::Nonsense { request, answer: answer[..answer.len().min(120)].escape_ascii().to_string() }
    }
}

impl fmt::Display for LauncherError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Environment(problem) => write!(f, "cannot reach the launcher: {problem}"),
            Self::Joined { process } if *process == std::process::id() => f.write_str(
                "this process has already joined its job, and a launcher lets a rank join only once; keep \
                 the first `Job`, and clone it",
            ),
            Self::Joined { process } => write!(
                f,
                "process {process} has already joined the job as this rank, and this one has only inherited \
                 its environment; for a job of its own, start it with `portcullis run`"
            ),
            Self::Gone { request, cause } => write!(f, "lost the launcher during {request}: {cause}"),
            Self::TimedOut { request, after } => write!(
                f,
                "the launcher did not answer {request} within {after:?}; it is stuck, or waits for a rank \
                 that has not joined the job"
            ),
            Self::Nonsense { request, answer } => {
                write!(f, "the launcher answered {request} with nonsense: \"{answer}\"")
            }
            Self::Refused { request, reason } => write!(f, "the launcher refused {request}: {reason}"),
            Self::Missing { rank, key } => write!(
                f,
                "the launcher has no {key:?} from rank {rank}; does every rank run the same Portcullis?"
            ),
            Self::Unfit { key, length } => write!(
                f,
                "cannot give the launcher {length} bytes under {key:?}: the limits are {LONGEST_VALUE} bytes, \
                 and a key of {LONGEST_KEY} letters, digits, dots and dashes"
            ),
        }
    }
}

impl std::error::Error for LauncherError {}
