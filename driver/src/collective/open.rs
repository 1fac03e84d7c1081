//! The operations that messages may still come for, by name.
//!
//! A blocking program has two at most: its own, and the next, which a faster rank has started.
//! Those are not hashed. A hash table reads back what it has just written in a way that has to
//! wait for the message that was sent before.

use rustc_hash::FxHashMap;

use super::call::Name;

#[derive(Default)]
pub(super) struct Open {
    /// By the parity of their numbers.
    usual: [Option<(Name, usize)>; 2],
    others: FxHashMap<Name, usize>,
}

impl Open {
    #[inline(always)]
    pub fn get(&self, name: Name) -> Option<usize> {
        match self.usual[name.number as usize % 2] {
            Some((found, key)) if found == name => Some(key),
            _ if self.others.is_empty() => None,
            _ => self.others.get(&name).copied(),
        }
    }

    #[inline(always)]
    pub fn insert(&mut self, name: Name, key: usize) {
        match &mut self.usual[name.number as usize % 2] {
            vacant @ None => *vacant = Some((name, key)),
            Some(_) => self.others.extend([(name, key)]),
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, name: Name) {
        if self.usual[name.number as usize % 2].take_if(|(found, _)| *found == name).is_none() {
            self.others.remove(&name);
        }
    }

    #[cfg(all(test, feature = "sim"))]
    pub fn is_empty(&self) -> bool {
        self.usual.iter().all(Option::is_none) && self.others.is_empty()
    }
}
