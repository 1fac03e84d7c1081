//! The sends and receives of a rank, by key.
//!
//! A slab would move an operation out to free its place, and back in to fill it. Here a vacant place
//! simply holds one that is done.

use std::ops::{Index, IndexMut};

use super::pulling::PullKey;
use super::receiving::Posted;
use super::sending::Outgoing;
use crate::{Error, Result};

/// An operation's place. It is taken until its request lets go of it.
pub(super) type Key = usize;

/// A message's source, as a rank of the job, its tag and its whole length.
#[derive(Clone, Copy, Default)]
pub(super) struct Summary {
    pub source: u32,
    pub tag: u32,
    pub length: usize,
    /// Its place in the order of arrival, or [`SENT`].
    pub sequence: u64,
}

/// The sequence of a send.
pub(super) const SENT: u64 = u64::MAX;

pub(super) enum Operation {
    Posted(Posted),
    Pulling(PullKey),
    Sending(Outgoing),
    Done(Summary),
    Failed(Error),
}

#[derive(Default)]
pub(super) struct Operations {
    places: Vec<Operation>,
    vacant: Vec<Key>,
}

impl Operations {
    /// The operation is made only once it has a place, so that it is built there.
    #[inline(always)]
    pub fn insert(&mut self, make: impl FnOnce() -> Operation) -> Key {
        let key = self.vacant.pop().unwrap_or_else(|| self.grow());
        let place = &mut self.places[key];
        std::mem::forget(std::mem::replace(place, make()));
        key
    }

    #[cold]
    fn grow(&mut self) -> Key {
        self.places.push(Operation::Done(Summary::default()));
        self.places.len() - 1
    }

    pub fn remove(&mut self, key: Key) -> Operation {
        self.vacant.push(key);
        std::mem::replace(&mut self.places[key], Operation::Done(Summary::default()))
    }

    /// The outcome of an operation that has ended, whose place is then free.
    #[inline(always)]
    pub fn collect(&mut self, key: Key) -> Option<Result<Summary>> {
        match self.places[key] {
            Operation::Done(summary) => {
                self.vacant.push(key);
                Some(Ok(summary))
            }
            Operation::Failed(_) => Some(Err(self.collect_failure(key))),
            _ => None,
        }
    }

    #[cold]
    fn collect_failure(&mut self, key: Key) -> Error {
        let Operation::Failed(cause) = self.remove(key) else { unreachable!("it has just been looked at") };
        cause
    }

    #[inline(always)]
    pub fn get(&self, key: Key) -> Option<&Operation> {
        self.places.get(key)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, key: Key) -> Option<&mut Operation> {
        self.places.get_mut(key)
    }

    /// Those that have yet to end.
    pub fn iter(&self) -> impl Iterator<Item = (Key, &Operation)> {
        self.places
            .iter()
            .enumerate()
            .filter(|(_, it)| !matches!(it, Operation::Done(_) | Operation::Failed(_)))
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
