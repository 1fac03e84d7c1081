//! Memory that a buffer owns.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use memmap2::{Advice, MmapOptions, MmapRaw};

use super::cache::Cache;
use crate::{Error, Result};

/// From this size on, memory gets pages of its own, which the kernel zeroes as they are touched.
const OWN_PAGES: usize = 16 << 10;
const HUGE_PAGE: usize = 2 << 20;

pub(super) struct Allocation {
    /// The caches that may have registrations of it.
    caches: Mutex<Vec<Weak<Cache>>>,
    storage: Storage,
}

enum Storage {
    Heap(Box<[Line]>),
    Pages(MmapRaw),
}

#[derive(Default)]
#[repr(align(64))]
struct Line {
    _words: [AtomicU64; 8],
}

impl Allocation {
    pub(super) fn zeroed(length: usize) -> Result<Self> {
        if length < OWN_PAGES {
            return Ok(Self::on_heap(length));
        }
        let pages = MmapOptions::new().len(length).map_anon().map_err(Error::system("allocate a buffer"))?;
        if length >= HUGE_PAGE {
            let _ = pages.advise(Advice::HugePage);
        }
        Ok(Self::of(pages.into()))
    }

    pub(super) fn of(pages: MmapRaw) -> Self {
        Self { caches: Mutex::default(), storage: Storage::Pages(pages) }
    }

    pub(super) fn on_heap(length: usize) -> Self {
        let lines = std::iter::repeat_with(Line::default).take(length.div_ceil(size_of::<Line>()));
        Self { caches: Mutex::default(), storage: Storage::Heap(lines.collect()) }
    }

    pub(super) fn add_cache(&self, cache: &Arc<Cache>) {
        let mut caches = self.caches.lock().unwrap_or_else(PoisonError::into_inner);
        caches.retain(|known| known.strong_count() > 0 && known.as_ptr() != Arc::as_ptr(cache));
        caches.push(Arc::downgrade(cache));
    }

    pub(super) fn address(&self) -> usize {
        match &self.storage {
            Storage::Heap(lines) => lines.as_ptr().expose_provenance(),
            Storage::Pages(pages) => pages.as_mut_ptr().expose_provenance(),
        }
    }

    pub(super) fn range(&self) -> Range<usize> {
        let length = match &self.storage {
            Storage::Heap(lines) => size_of_val(&**lines),
            Storage::Pages(pages) => pages.len(),
        };
        self.address()..self.address() + length
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let caches = std::mem::take(self.caches.get_mut().unwrap_or_else(PoisonError::into_inner));
        caches.iter().filter_map(Weak::upgrade).for_each(|cache| cache.forget(&self.range()));
    }
}
