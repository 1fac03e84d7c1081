//! A list of entries, searched for the oldest that matches an operation.

use super::chain::{Buckets, Chain, Link};
use super::{Key, LONGEST_SCAN, Pattern};
use crate::portals::entry::Listed;
use crate::portals::table::{Id, Table};

/// An entry's pattern, and its place on a list.
pub(in crate::portals) struct Place {
    pub pattern: Pattern,
    link: Link,
    /// Its order among the indexed entries, or 0 while it is not one.
    order: u64,
}

impl Place {
    #[inline]
    pub fn new(pattern: Pattern) -> Self {
        Self { pattern, link: Link::default(), order: 0 }
    }

    /// What [`MatchList::remove_at`] needs, so that an entry in hand is not looked up again.
    #[inline(always)]
    pub fn position(&self) -> Position {
        Position(self.link, self.order != 0)
    }
}

/// An entry's link, and whether it is indexed.
pub(in crate::portals) struct Position(Link, bool);

#[inline]
fn link(entry: &mut Listed) -> &mut Link {
    &mut entry.place.link
}

/// The older entries are indexed by their masks. The newer ones are on a plain chain.
#[derive(Default)]
pub(in crate::portals) struct MatchList {
    indexed: Vec<Buckets>,
    recent: Chain,
    len: usize,
    last_order: u64,
}

impl MatchList {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn push(&mut self, entries: &mut Table<Listed>, id: Id) {
        self.recent.push(entries, id, link);
        self.len += 1;
    }

    /// Pushes a new entry, which `make` builds round its place.
    #[inline(always)]
    pub fn push_new(
        &mut self,
        entries: &mut Table<Listed>,
        pattern: Pattern,
        make: impl FnOnce(Place) -> Listed,
    ) -> Id {
        let id = entries.vacancy().fill(make(Place { pattern, link: self.recent.next_link(), order: 0 }));
        self.recent.adopt(entries, id, link);
        self.len += 1;
        id
    }

    #[inline(always)]
    pub fn remove(&mut self, entries: &mut Table<Listed>, id: Id) {
        let position = entries[id].place.position();
        self.remove_at(entries, id, position);
    }

    #[inline(always)]
    pub fn remove_at(&mut self, entries: &mut Table<Listed>, id: Id, Position(own, is_indexed): Position) {
        self.len -= 1;
        if is_indexed { self.unindex(entries, id) } else { self.recent.close_over(entries, own, link) }
    }

    /// The oldest entry that is not indexed.
    #[inline(always)]
    pub fn head(&self) -> Option<Id> {
        self.recent.first
    }

    /// Whether the head is the oldest entry of all.
    #[inline(always)]
    pub fn has_no_index(&self) -> bool {
        self.indexed.is_empty()
    }

    /// Whether no entry that is older than the head matches `key`.
    #[inline(always)]
    pub fn indexes_none(&self, key: Key) -> bool {
        self.indexed.iter().all(|buckets| buckets.first(key).is_none())
    }

    /// The oldest entry that matches `key`, and that `accept`s it.
    #[inline(always)]
    pub fn find(
        &mut self,
        entries: &mut Table<Listed>,
        key: Key,
        accept: impl Fn(&Listed) -> bool + Copy,
    ) -> Option<Id> {
        if !self.indexed.is_empty()
            && let found @ Some(_) = self.find_indexed(entries, key, accept)
        {
            return found;
        }
        let (mut candidate, mut passed) = (self.recent.first, 0);
        while let Some(entry) =
            candidate.map(|id| &entries[id]).filter(|it| !(it.place.pattern.matches(key) && accept(it)))
        {
            (candidate, passed) = (entry.place.link.next, passed + 1);
        }
        if passed > LONGEST_SCAN {
            self.index(entries, passed);
        }
        candidate
    }

    #[inline(never)]
    fn find_indexed(
        &self,
        entries: &Table<Listed>,
        key: Key,
        accept: impl Fn(&Listed) -> bool,
    ) -> Option<Id> {
        let oldest_in = |buckets: &Buckets| {
            std::iter::successors(buckets.first(key), |&id| entries[id].place.link.next)
                .find(|&id| accept(&entries[id]))
        };
        self.indexed.iter().filter_map(oldest_in).min_by_key(|&id| entries[id].place.order)
    }

    /// Indexes the oldest `count` of the recent entries.
    #[cold]
    fn index(&mut self, entries: &mut Table<Listed>, count: usize) {
        for _ in 0..count {
            let Some(id) = self.recent.first else { return };
            self.recent.remove(entries, id, link);
            self.last_order += 1;
            entries[id].place.order = self.last_order;
            let Pattern { value, mask } = entries[id].place.pattern;
            let position = self.position_of(mask).unwrap_or_else(|| {
                self.indexed.push(Buckets::new(mask));
                self.indexed.len() - 1
            });
            self.indexed[position].push(entries, (value, id), link);
        }
    }

    #[cold]
    fn unindex(&mut self, entries: &mut Table<Listed>, id: Id) {
        let Pattern { value, mask } = entries[id].place.pattern;
        let position = self.position_of(mask).expect("an indexed entry's mask has a table");
        self.indexed[position].remove(entries, (value, id), link);
        if self.indexed[position].is_empty() {
            self.indexed.swap_remove(position);
        }
    }

    fn position_of(&self, mask: Key) -> Option<usize> {
        self.indexed.iter().position(|buckets| buckets.mask == mask)
    }
}
