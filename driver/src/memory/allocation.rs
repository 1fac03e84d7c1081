//! Memory that a buffer owns.

use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, MutexGuard, PoisonError};

use memmap2::{Advice, MmapOptions, MmapRaw};

use super::Pinned;
use crate::{Error, Result};

/// From this size on, memory gets pages of its own, which the kernel zeroes as they are touched.
const OWN_PAGES: usize = 16 << 10;
const HUGE_PAGE: usize = 2 << 20;

pub(super) struct Allocation {
    /// One for each domain that has used it. Declared first, so that it is unpinned before it is freed.
    registrations: Mutex<Vec<Pinned>>,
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
        Self { registrations: Mutex::default(), storage: Storage::Pages(pages) }
    }

    pub(super) fn on_heap(length: usize) -> Self {
        let lines = std::iter::repeat_with(Line::default).take(length.div_ceil(size_of::<Line>()));
        Self { registrations: Mutex::default(), storage: Storage::Heap(lines.collect()) }
    }

    pub(super) fn registrations(&self) -> MutexGuard<'_, Vec<Pinned>> {
        self.registrations.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn try_registrations(&self) -> Option<MutexGuard<'_, Vec<Pinned>>> {
        self.registrations.try_lock().ok()
    }

    pub(super) fn address(&self) -> usize {
        match &self.storage {
            Storage::Heap(lines) => lines.as_ptr().expose_provenance(),
            Storage::Pages(pages) => pages.as_mut_ptr().expose_provenance(),
        }
    }

    pub(super) fn len(&self) -> usize {
        match &self.storage {
            Storage::Heap(lines) => size_of_val(&**lines),
            Storage::Pages(pages) => pages.len(),
        }
    }
}
