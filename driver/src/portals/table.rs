//! Objects by 32-bit id.
//!
//! An id is a tag and a 27-bit serial number, and its object lies at the id modulo the table's
//! size. Serial numbers only count up, skipping those whose place is taken. So a look-up is one
//! comparison, which a freed id, or one of another kind or interface, fails; and an id comes round
//! again only after 134 million others.
//!
//! Every message looks up two or three objects. With an `Option` in each place and a checked index, each
//! look-up takes 13 instructions; as it is here, 6.

use std::mem::MaybeUninit;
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

/// It holds an object unless its id is 0.
struct Place<T> {
    id: u32,
    value: MaybeUninit<T>,
}

impl<T> Place<T> {
    const VACANT: Self = Self { id: 0, value: MaybeUninit::uninit() };

    #[inline(always)]
    fn get(&self, id: Id) -> Option<&T> {
        // SAFETY: its id is not 0.
        (self.id == id.get()).then(|| unsafe { self.value.assume_init_ref() })
    }

    #[inline(always)]
    fn take<R>(&mut self, id: Id, part: impl FnOnce(T) -> R) -> Option<R> {
        (self.id == id.get()).then(|| {
            self.id = 0;
            // SAFETY: its id was not 0, and now is.
            part(unsafe { self.value.assume_init_read() })
        })
    }
}

impl<T> Drop for Place<T> {
    fn drop(&mut self) {
        Id::new(self.id).and_then(|id| self.take(id, drop));
    }
}

pub(crate) struct Table<T> {
    /// Its length is `mask + 1`, a power of two, and it is at most three quarters full.
    places: Vec<Place<T>>,
    mask: u32,
    len: usize,
    prefix: u32,
    serial: u32,
}

pub(crate) struct Vacancy<'a, T> {
    place: &'a mut Place<T>,
    len: &'a mut usize,
    id: Id,
}

impl<T> Vacancy<'_, T> {
    #[inline(always)]
    pub(crate) fn id(&self) -> Id {
        self.id
    }

    #[inline(always)]
    pub(crate) fn fill(self, value: T) -> Id {
        *self.len += 1;
        self.place.value.write(value);
        self.place.id = self.id.get();
        self.id
    }
}

impl<T> Table<T> {
    /// The two bits below the tag say which of the four public interfaces owns the object.
    pub(crate) fn new(tag: Tag, slot: u8) -> Self {
        // Each table starts elsewhere, so that an id from a closed interface means nothing to its successor.
        static START: AtomicU32 = AtomicU32::new(0);
        let prefix = (tag as u32) << (SERIAL_BITS + 2) | u32::from(slot & 3) << SERIAL_BITS;
        Self {
            places: vec![Place::VACANT],
            mask: 0,
            len: 0,
            prefix,
            serial: START.fetch_add(0x013c_0000, Relaxed),
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    fn place(&self, id: u32) -> &Place<T> {
        // SAFETY: the mask is below the length.
        unsafe { self.places.get_unchecked((id & self.mask) as usize) }
    }

    #[inline(always)]
    fn place_mut(&mut self, id: u32) -> &mut Place<T> {
        // SAFETY: as above.
        unsafe { self.places.get_unchecked_mut((id & self.mask) as usize) }
    }

    #[inline(always)]
    pub(crate) fn insert(&mut self, value: T) -> Id {
        self.vacancy().fill(value)
    }

    /// Finds a place first, so that a large object can be built there. Moving it would cost more than all the rest.
    #[inline(always)]
    pub(crate) fn vacancy(&mut self) -> Vacancy<'_, T> {
        if self.len * 4 >= self.mask as usize * 3 {
            self.grow();
        }
        loop {
            self.serial = self.serial.wrapping_add(1) & SERIAL_MASK;
            if self.place(self.serial).id == 0 {
                break;
            }
        }
        let id = Id::new(self.prefix | self.serial).expect("no tag is 0");
        Vacancy { place: &mut self.places[(self.serial & self.mask) as usize], len: &mut self.len, id }
    }

    /// Doubles the table. An object either stays, or moves up by the old size.
    #[cold]
    fn grow(&mut self) {
        let old = self.places.len();
        self.places.resize_with(old * 2, || Place::VACANT);
        self.mask = 2 * self.mask + 1;
        for place in 0..old {
            if self.places[place].id as usize & old != 0 {
                self.places.swap(place, place + old);
            }
        }
    }

    #[inline(always)]
    pub(crate) fn get(&self, id: Id) -> Option<&T> {
        self.place(id.get()).get(id)
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, id: Id) -> Option<&mut T> {
        let place = self.place_mut(id.get());
        // SAFETY: its id is not 0.
        (place.id == id.get()).then(|| unsafe { place.value.assume_init_mut() })
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, id: Id) -> Option<T> {
        self.remove_for(id, |value| value)
    }

    /// Removes an object, and keeps only a part of it.
    #[inline(always)]
    pub(crate) fn remove_for<R>(&mut self, id: Id, part: impl FnOnce(T) -> R) -> Option<R> {
        let part = self.place_mut(id.get()).take(id, part)?;
        self.len -= 1;
        Some(part)
    }

    #[inline(always)]
    pub(crate) fn discard(&mut self, id: Id) {
        self.remove_for(id, drop);
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Id, &T)> {
        self.places.iter().filter_map(|place| Id::new(place.id).and_then(|id| Some((id, place.get(id)?))))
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
