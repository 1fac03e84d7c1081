//! The sends and receives of a rank, by key.

use super::receiving::Posted;
use super::sending::Outgoing;
use super::service::Messages;
use crate::inspect::Topic;
use crate::portals::state::Portals;
use crate::{Error, Result};

/// An operation's place. It is taken until its request lets go of it.
pub(super) type Key = usize;

/// A message's source, as a rank of the job, its tag and its whole length.
#[derive(Clone, Copy, Default)]
pub(super) struct Summary {
    pub source: u32,
    pub tag: u32,
    pub length: usize,
    /// Its place in the order of arrival, from 1, or [`SENT`].
    pub sequence: u64,
}

/// The sequence of a send.
pub(super) const SENT: u64 = u64::MAX;

/// Its tag is a byte of its own, which takes one comparison.
#[repr(u8)]
pub(super) enum Operation {
    Posted(Posted),
    /// A receive whose message is being read, and the place of that [read](super::reading).
    Reading(usize),
    Sending(Outgoing),
    Done(Summary),
    Failed(Error),
}

impl Messages {
    /// Ends an operation. Nothing touches its memory any more.
    pub(super) fn finish(&mut self, portals: &mut Portals<'_>, key: Key, outcome: Result<Summary>) {
        self.operations[key] = outcome.map_or_else(Operation::Failed, Operation::Done);
        portals.core.wake(Topic::Message(key));
    }

    pub(super) fn has_ended(&self, key: Key) -> bool {
        matches!(self.operations[key], Operation::Done(_) | Operation::Failed(_))
    }

    /// The outcome of an operation that has ended, whose place is then free.
    #[inline(always)]
    pub(super) fn collect(&mut self, key: Key, is_lent: bool) -> Option<Result<Summary>> {
        match self.operations[key] {
            Operation::Failed(_) => Some(Err(self.collect_failure(key, is_lent))),
            _ => self.collect_success(key, is_lent).map(Ok),
        }
    }

    #[inline(always)]
    pub(super) fn collect_success(&mut self, key: Key, is_lent: bool) -> Option<Summary> {
        let Some(&Operation::Done(summary)) = self.operations.get(key) else { return None };
        std::mem::forget(self.operations.remove(key));
        if is_lent {
            self.loans.remove(&key);
        }
        Some(summary)
    }

    #[cold]
    fn collect_failure(&mut self, key: Key, is_lent: bool) -> Error {
        if is_lent {
            self.loans.remove(&key);
        }
        let Operation::Failed(cause) = self.operations.remove(key) else {
            unreachable!("it has just been looked at")
        };
        cause
    }
}
