//! Doubly linked lists whose links lie in the objects of a table.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use super::Key;
use crate::portals::table::{Id, Table};

#[derive(Clone, Copy, Default)]
pub(super) struct Link {
    previous: Option<Id>,
    pub next: Option<Id>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Chain {
    pub first: Option<Id>,
    last: Option<Id>,
}

impl Chain {
    #[inline(always)]
    pub fn push<T>(&mut self, table: &mut Table<T>, id: Id, link: impl Fn(&mut T) -> &mut Link) {
        *link(&mut table[id]) = self.next_link();
        self.adopt(table, id, link);
    }

    /// The link of the next object to be pushed.
    #[inline(always)]
    pub fn next_link(&self) -> Link {
        Link { previous: self.last, next: None }
    }

    /// Pushes an object that has that link already.
    #[inline(always)]
    pub fn adopt<T>(&mut self, table: &mut Table<T>, id: Id, link: impl Fn(&mut T) -> &mut Link) {
        match self.last.replace(id) {
            Some(last) => link(&mut table[last]).next = Some(id),
            None => self.first = Some(id),
        }
    }

    #[inline(always)]
    pub fn remove<T>(&mut self, table: &mut Table<T>, id: Id, link: impl Fn(&mut T) -> &mut Link) {
        let own = *link(&mut table[id]);
        self.close_over(table, own, link);
    }

    /// Removes the object that has this link.
    #[inline(always)]
    pub fn close_over<T>(
        &mut self,
        table: &mut Table<T>,
        Link { previous, next }: Link,
        link: impl Fn(&mut T) -> &mut Link,
    ) {
        match previous {
            Some(previous) => link(&mut table[previous]).next = next,
            None => self.first = next,
        }
        match next {
            Some(next) => link(&mut table[next]).previous = previous,
            None => self.last = previous,
        }
    }
}

/// A chain for each value that keys have under one mask.
pub(super) struct Buckets {
    pub mask: Key,
    chains: FxHashMap<Key, Chain>,
}

impl Buckets {
    pub fn new(mask: Key) -> Self {
        Self { mask, chains: FxHashMap::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.chains.is_empty()
    }

    #[inline]
    pub fn first(&self, key: Key) -> Option<Id> {
        self.chains.get(&key.masked(self.mask))?.first
    }

    pub fn push<T>(
        &mut self,
        table: &mut Table<T>,
        (key, id): (Key, Id),
        link: impl Fn(&mut T) -> &mut Link,
    ) {
        self.chains.entry(key.masked(self.mask)).or_default().push(table, id, link);
    }

    pub fn remove<T>(
        &mut self,
        table: &mut Table<T>,
        (key, id): (Key, Id),
        link: impl Fn(&mut T) -> &mut Link,
    ) {
        if let Entry::Occupied(mut chain) = self.chains.entry(key.masked(self.mask)) {
            chain.get_mut().remove(table, id, link);
            if chain.get().first.is_none() {
                chain.remove();
            }
        }
    }
}
