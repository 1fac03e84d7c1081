//! The sends and receives of a rank, by key.

use std::ops::{Index, IndexMut};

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
    /// A free place, and the next.
    Vacant(Key),
}

impl Operation {
    /// Replaces one that has nothing to drop: any but a send or a failure.
    #[inline(always)]
    pub(super) fn fill(&mut self, operation: Self) {
        std::mem::forget(std::mem::replace(self, operation));
    }
}

/// A slab whose values are written in place. One from the `slab` crate builds each on the stack and copies it,
/// which costs a receive 50 instructions and two stalls.
#[derive(Default)]
pub(super) struct Operations {
    places: Vec<Operation>,
    /// The first free place, or else their number.
    vacant: Key,
}

impl Operations {
    /// Takes a free place, which the caller [fills](Operation::fill).
    #[inline(always)]
    pub(super) fn vacancy(&mut self) -> (Key, &mut Operation) {
        let key = self.vacant;
        if key >= self.places.len() {
            self.grow();
        }
        let place = &mut self.places[key];
        if let Operation::Vacant(next) = *place {
            self.vacant = next;
        }
        (key, place)
    }

    #[inline(always)]
    pub(super) fn insert(&mut self, operation: Operation) -> Key {
        let (key, place) = self.vacancy();
        place.fill(operation);
        key
    }

    #[cold]
    fn grow(&mut self) {
        self.places.push(Operation::Vacant(self.places.len() + 1));
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, key: Key) -> Operation {
        assert!(self.get(key).is_some(), "an operation is removed once");
        std::mem::replace(&mut self.places[key], Operation::Vacant(std::mem::replace(&mut self.vacant, key)))
    }

    /// Removes an operation if it has ended well.
    #[inline(always)]
    fn remove_done(&mut self, key: Key) -> Option<Summary> {
        let place = self.places.get_mut(key)?;
        let Operation::Done(summary) = *place else { return None };
        place.fill(Operation::Vacant(std::mem::replace(&mut self.vacant, key)));
        Some(summary)
    }

    #[inline(always)]
    pub(super) fn get(&self, key: Key) -> Option<&Operation> {
        self.places.get(key).filter(|it| !matches!(it, Operation::Vacant(_)))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Key, &Operation)> {
        (0..self.places.len()).filter_map(|key| Some((key, self.get(key)?)))
    }
}

impl Index<Key> for Operations {
    type Output = Operation;

    #[inline(always)]
    fn index(&self, key: Key) -> &Operation {
        &self.places[key]
    }
}

impl IndexMut<Key> for Operations {
    #[inline(always)]
    fn index_mut(&mut self, key: Key) -> &mut Operation {
        &mut self.places[key]
    }
}

impl Messages {
    /// Ends an operation. Nothing touches its memory any more.
    pub(super) fn finish(&mut self, portals: &mut Portals<'_>, key: Key, outcome: Result<Summary>) {
        self.operations[key] = outcome.map_or_else(Operation::Failed, Operation::Done);
        portals.core.wake(Topic::Message(key));
    }

    #[inline(always)]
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
        let summary = self.operations.remove_done(key)?;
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
