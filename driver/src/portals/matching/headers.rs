//! A list of unexpected headers, searched for the oldest that an entry matches.

use super::chain::{Buckets, Chain, Link};
use super::{Key, LONGEST_SCAN, Pattern};
use crate::portals::table::{Id, Table};

/// How many masks can have an index at once. MPI has four: source or tag, each given or not.
const INDEXES: usize = 4;

/// An operation that no entry had asked for, and what its list's owner keeps of it.
pub(crate) struct Unexpected<T> {
    pub key: Key,
    pub value: T,
    link: Link,
    /// Its link in each index that has got as far as it.
    index_links: [Link; INDEXES],
    is_indexed: [bool; INDEXES],
}

impl<T> Unexpected<T> {
    #[inline]
    pub fn new(key: Key, value: T) -> Self {
        let (link, index_links) = Default::default();
        Self { key, value, link, index_links, is_indexed: [false; _] }
    }
}

struct Index {
    buckets: Buckets,
    /// The oldest header that it does not have.
    frontier: Option<Id>,
}

#[derive(Default)]
pub(crate) struct UnexpectedList {
    all: Chain,
    indexes: Vec<Index>,
    /// The index that a fifth mask replaces.
    victim: usize,
}

impl UnexpectedList {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.all.first.is_none()
    }

    /// The headers, oldest first.
    pub fn iter<'a, T>(
        &self,
        headers: &'a Table<Unexpected<T>>,
    ) -> impl Iterator<Item = (Id, &'a Unexpected<T>)> + use<'a, T> {
        std::iter::successors(self.all.first, |&id| headers[id].link.next).map(|id| (id, &headers[id]))
    }

    #[inline]
    pub fn push<T>(&mut self, headers: &mut Table<Unexpected<T>>, id: Id) {
        self.all.push(headers, id, |header| &mut header.link);
        self.indexes.iter_mut().for_each(|index| index.frontier = index.frontier.or(Some(id)));
    }

    #[inline]
    pub fn remove<T>(&mut self, headers: &mut Table<Unexpected<T>>, id: Id) {
        let Unexpected { key, link, is_indexed, .. } = headers[id];
        for (number, index) in self.indexes.iter_mut().enumerate() {
            if is_indexed[number] {
                index.buckets.remove(headers, (key, id), |header| &mut header.index_links[number]);
            } else if index.frontier == Some(id) {
                index.frontier = link.next;
            }
        }
        self.all.remove(headers, id, |header| &mut header.link);
        if self.is_empty() {
            self.indexes.clear();
        }
    }

    /// The oldest header that `pattern` matches, and that is `accept`ed.
    #[inline]
    pub fn find<T>(
        &mut self,
        headers: &mut Table<Unexpected<T>>,
        pattern: Pattern,
        accept: impl Fn(&Unexpected<T>) -> bool,
    ) -> Option<Id> {
        let wanted = |header: &Unexpected<T>| pattern.matches(header.key) && accept(header);
        let number = match self.indexes.iter().position(|index| index.buckets.mask == pattern.mask) {
            Some(number) => number,
            None => {
                let ends_scan = |(passed, (_, header)): &(usize, (Id, &Unexpected<T>))| {
                    *passed > LONGEST_SCAN || wanted(header)
                };
                let (passed, (id, _)) = self.iter(headers).enumerate().find(ends_scan)?;
                if passed <= LONGEST_SCAN {
                    return Some(id);
                }
                self.start_index(headers, pattern.mask)
            }
        };
        let index = &mut self.indexes[number];
        let mut bucket = std::iter::successors(index.buckets.first(pattern.value), |&id| {
            headers[id].index_links[number].next
        });
        if let Some(id) = bucket.find(|&id| accept(&headers[id])) {
            return Some(id);
        }
        while let Some(id) = index.frontier.filter(|&id| !wanted(&headers[id])) {
            let header = &mut headers[id];
            (header.is_indexed[number], index.frontier) = (true, header.link.next);
            let key = header.key;
            index.buckets.push(headers, (key, id), |header| &mut header.index_links[number]);
        }
        index.frontier
    }

    #[cold]
    fn start_index<T>(&mut self, headers: &mut Table<Unexpected<T>>, mask: Key) -> usize {
        let index = Index { buckets: Buckets::new(mask), frontier: self.all.first };
        if self.indexes.len() < INDEXES {
            self.indexes.push(index);
            return self.indexes.len() - 1;
        }
        self.victim = (self.victim + 1) % INDEXES;
        self.indexes[self.victim] = index;
        let mut next = self.all.first;
        while let Some(header) =
            next.map(|id| &mut headers[id]).filter(|header| header.is_indexed[self.victim])
        {
            (header.is_indexed[self.victim], next) = (false, header.link.next);
        }
        self.victim
    }
}
