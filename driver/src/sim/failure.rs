//! How a run can fail.

use std::fmt;
use std::time::Duration;

use portcullis_verbs::sim::Violation;

/// The most blocked ranks that a message lists.
const LISTED: usize = 8;

/// A failed run. The same world and seed fail the same way again.
pub struct Failure {
    /// The world's seed.
    pub seed: u64,
    /// The virtual time.
    pub time: Duration,
    /// What went wrong.
    pub cause: Cause,
}

/// Why a run failed.
#[derive(Debug)]
#[non_exhaustive]
pub enum Cause {
    /// This rank broke a rule of the adapter.
    Violation(u32, Violation),
    /// This rank panicked, or the helper of its node did, with this message.
    Panic(u32, String),
    /// These ranks are blocked, each in the given way, and nothing is in flight.
    Deadlock(Vec<(u32, &'static str)>),
    /// These ranks had not finished at the time limit.
    TimeLimit(Vec<(u32, &'static str)>),
    /// There was no room for a rank's stack.
    Stack(std::io::Error),
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "with seed {}, after {:?} of virtual time, ", self.seed, self.time)?;
        let (what, blocked) = match &self.cause {
            Cause::Violation(rank, Violation { rule, detail, .. }) => {
                return write!(formatter, "rank {rank} broke the rule {rule:?}: {detail}");
            }
            Cause::Panic(rank, message) => return write!(formatter, "rank {rank} panicked: {message}"),
            Cause::Stack(cause) => return write!(formatter, "a rank's stack could not be mapped: {cause}"),
            Cause::Deadlock(blocked) => ("nothing is in flight, and there is a deadlock", blocked),
            Cause::TimeLimit(blocked) => ("the time limit is reached", blocked),
        };
        let listed: Vec<_> =
            blocked.iter().take(LISTED).map(|(rank, how)| format!("rank {rank} {how}")).collect();
        write!(formatter, "{what}: {}", listed.join(", "))?;
        match blocked.len() - listed.len() {
            0 => Ok(()),
            more => write!(formatter, ", and {more} more"),
        }
    }
}

/// Reads as a sentence, because this is what `unwrap` prints.
impl fmt::Debug for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

impl std::error::Error for Failure {}
