//! Matching, at the same cost however long the lists are.
//!
//! Both directions are lazy. A search scans, and only what a long scan has passed over is put in
//! a hash table, one for each mask in use. Traffic that matches in order is never hashed, and
//! whatever lingers is looked at once.

mod chain;
mod entries;
mod headers;
#[cfg(test)]
mod tests;

pub(super) use self::entries::{MatchList, Place};
pub(crate) use self::headers::{Unexpected, UnexpectedList};

/// A scan that passes over more than this many indexes them.
const LONGEST_SCAN: usize = 8;

/// What an operation is matched by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Key {
    pub bits: u64,
    pub source: u64,
}

impl Key {
    #[inline]
    fn masked(self, mask: Key) -> Self {
        Self { bits: self.bits & mask.bits, source: self.source & mask.source }
    }
}

/// The keys that an entry matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Pattern {
    pub value: Key,
    /// The bits that are compared.
    pub mask: Key,
}

impl Pattern {
    pub const ANY: Self = Self { value: Key { bits: 0, source: 0 }, mask: Key { bits: 0, source: 0 } };

    #[inline]
    pub fn new(value: Key, mask: Key) -> Self {
        Self { value: value.masked(mask), mask }
    }

    #[inline]
    pub fn matches(&self, key: Key) -> bool {
        key.masked(self.mask) == self.value
    }
}
