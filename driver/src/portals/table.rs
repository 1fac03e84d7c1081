//! Objects by 32-bit id.
//!
//! An id is a tag and a 27-bit serial number, and its object lies at the id modulo the table's
//! size. Serial numbers only count up, skipping those whose place is taken. So a look-up is one
//! comparison, which a freed id, or one of another kind or interface, fails; and an id comes round
//! again only after 134 million others.

use std::num::NonZeroU32;
use std::ops::{Index, IndexMut};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

pub(crate) type Id = NonZeroU32;

const SERIAL_BITS: u32 = 27;
const SERIAL_MASK: u32 = (1 << SERIAL_BITS) - 1;

/// The most objects that a table can be asked to hold.
pub(super) const MOST_OBJECTS: usize = 1 << 25;

/// The top three bits of an id. C programs have constants that start with 1, 2 and 7, so only ids
/// that they never see do.
#[derive(Clone, Copy)]
pub(crate) enum Tag {
    Internal = 1,
    Descriptor = 3,
    Entry = 4,
    EventQueue = 5,
    Counter = 6,
}

pub(crate) struct Table<T> {
    /// Its length is 0 or a power of two, and it is at most three quarters full.
    places: Vec<Option<(Id, T)>>,
    len: usize,
    prefix: u32,
    serial: u32,
}

pub(crate) struct Vacancy<'a, T> {
    place: &'a mut Option<(Id, T)>,
    len: &'a mut usize,
    id: Id,
}

impl<T> Vacancy<'_, T> {
    #[inline(always)]
    pub(crate) fn fill(self, value: T) -> Id {
        *self.len += 1;
        // Forgetting the `None` spares a second look at it, and with that a temporary.
        std::mem::forget(self.place.replace((self.id, value)));
        self.id
    }
}

impl<T> Table<T> {
    /// The two bits below the tag say which of the four public interfaces owns the object.
    pub(crate) fn new(tag: Tag, slot: u8) -> Self {
        // Each table starts elsewhere, so that an id from a closed interface means nothing to its successor.
        static START: AtomicU32 = AtomicU32::new(0);
        let prefix = (tag as u32) << (SERIAL_BITS + 2) | u32::from(slot & 3) << SERIAL_BITS;
        Self { places: Vec::new(), len: 0, prefix, serial: START.fetch_add(0x013c_0000, Relaxed) }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    fn place(&self, id: u32) -> usize {
        id as usize & self.places.len().wrapping_sub(1)
    }

    #[inline(always)]
    pub(crate) fn insert(&mut self, value: T) -> Id {
        self.vacancy().fill(value)
    }

    /// Finds a place first, so that a large object can be built there. Moving it would cost more than all the rest.
    #[inline(always)]
    pub(crate) fn vacancy(&mut self) -> Vacancy<'_, T> {
        if self.len * 4 >= self.places.len() * 3 {
            self.grow();
        }
        let place = loop {
            self.serial = self.serial.wrapping_add(1) & SERIAL_MASK;
            if self.places[self.place(self.serial)].is_none() {
                break self.place(self.serial);
            }
        };
        let id = Id::new(self.prefix | self.serial).expect("no tag is 0");
        Vacancy { place: &mut self.places[place], len: &mut self.len, id }
    }

    /// Doubles the table. An object either stays, or moves up by the old size.
    #[cold]
    fn grow(&mut self) {
        let old = self.places.len();
        self.places.resize_with((old * 2).max(8), || None);
        for place in 0..old {
            if self.places[place].as_ref().is_some_and(|(id, _)| id.get() as usize & old != 0) {
                self.places.swap(place, place + old);
            }
        }
    }

    #[inline(always)]
    pub(crate) fn get(&self, id: Id) -> Option<&T> {
        self.places
            .get(self.place(id.get()))?
            .as_ref()
            .filter(|(found, _)| *found == id)
            .map(|(_, value)| value)
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, id: Id) -> Option<&mut T> {
        let place = self.place(id.get());
        self.places.get_mut(place)?.as_mut().filter(|(found, _)| *found == id).map(|(_, value)| value)
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, id: Id) -> Option<T> {
        let place = self.place(id.get());
        let (_, value) = self.places.get_mut(place)?.take_if(|(found, _)| *found == id)?;
        self.len -= 1;
        Some(value)
    }

    /// As [`Self::remove`], but drops the object where it lies.
    #[inline(always)]
    pub(crate) fn discard(&mut self, id: Id) {
        let place = self.place(id.get());
        if let Some(place) =
            self.places.get_mut(place).filter(|place| matches!(place, Some((found, _)) if *found == id))
        {
            *place = None;
            self.len -= 1;
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Id, &T)> {
        self.places.iter().flatten().map(|(id, value)| (*id, value))
    }

    /// The ids of the objects that `wanted` picks, oldest first.
    pub(crate) fn select(&self, wanted: impl Fn(&T) -> bool) -> Vec<Id> {
        let mut ids: Vec<Id> = self.iter().filter(|(_, value)| wanted(value)).map(|(id, _)| id).collect();
        ids.sort_unstable_by_key(|id| id.get().wrapping_sub(self.serial + 1) & SERIAL_MASK);
        ids
    }
}

impl<T> Index<Id> for Table<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, id: Id) -> &T {
        self.get(id).expect("the id is held by something that keeps its object alive")
    }
}

impl<T> IndexMut<Id> for Table<T> {
    #[inline(always)]
    fn index_mut(&mut self, id: Id) -> &mut T {
        self.get_mut(id).expect("the id is held by something that keeps its object alive")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn live_ids_survive_growth_and_freed_ones_never_come_back() {
        let (mut table, mut random) = (Table::new(Tag::Entry, 0), fastrand::Rng::with_seed(1));
        let (mut live, mut freed) = (Vec::new(), Vec::new());
        for value in 0..20_000 {
            live.push((table.insert(value), value));
            if random.u8(..10) < 7 {
                let (id, value) = live.remove(random.usize(..live.len()));
                assert_eq!(table.remove(id), Some(value));
                freed.push(id);
            }
        }
        assert!(live.iter().all(|&(id, value)| table[id] == value));
        assert!(freed.iter().all(|&id| table.get(id).is_none()));
        assert_eq!(table.select(|_| true), live.iter().map(|&(id, _)| id).collect::<Vec<_>>());
    }
}
