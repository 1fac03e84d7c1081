//! The memory that two processes of a host share: two [`Side`]s, and then a ring for each. It has no name, so it leaves
//! nothing behind.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::{io, ptr};

use memmap2::{MmapOptions, MmapRaw};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};

use super::ring::{NARROW_RING, Ring, WIDE_RING};
use super::wake::WakeFor;
use crate::memory::create_file;

/// It is written for every frame, so it shares its lines with nothing.
#[repr(align(128))]
struct Consumed(AtomicU64);

/// What belongs to one of the two processes. All zeroes is its first state.
#[repr(C)]
pub(super) struct Side {
    consumed: Consumed,
    pub wake_for: WakeFor,
    /// Not zero once it has withdrawn all that it offered.
    pub closed: AtomicU32,
    /// Not zero once it has found that it may not read the other's memory.
    pub cannot_pull: AtomicU32,
    /// Not zero while it reads the other's memory, and so needs no prodding to go on to its frames.
    pub is_pulling: AtomicU32,
}

const fn size_with(capacity: usize) -> usize {
    2 * (size_of::<Side>() + capacity)
}

/// The addresses of a side and of the ring that it reads, and how many words that has.
#[derive(Clone, Copy)]
pub(super) struct Half(usize, usize, usize);

impl Half {
    /// # Safety
    ///
    /// Its segment must stay mapped for `'a`.
    #[inline(always)]
    unsafe fn side<'a>(self) -> &'a Side {
        // SAFETY: the mapping is page-aligned and starts with two sides, which are made of atomics alone.
        unsafe { &*ptr::with_exposed_provenance(self.0) }
    }

    /// # Safety
    ///
    /// As for [`Self::side`].
    #[inline(always)]
    pub(super) unsafe fn ring<'a>(self) -> Ring<'a> {
        let words = ptr::slice_from_raw_parts(ptr::with_exposed_provenance(self.1), self.2);
        // SAFETY: the mapping's size has been checked against the capacity, which is one of the two.
        unsafe { Ring::new(&*words, &self.side().consumed.0) }
    }
}

pub(super) struct Segment {
    _mapping: MmapRaw,
    /// Ours and theirs.
    halves: [Half; 2],
}

impl Segment {
    pub(super) fn create(is_wide: bool) -> io::Result<File> {
        create_file(size_with(if is_wide { WIDE_RING } else { NARROW_RING }))
    }

    /// Maps a file, if it has the right size and can never shrink. For us and for them, `are_second` says which side it is.
    pub(super) fn map(file: OwnedFd, are_second: [bool; 2]) -> io::Result<Self> {
        let file = File::from(file);
        let (seals, size) =
            (SealFlag::from_bits_truncate(fcntl(&file, FcntlArg::F_GET_SEALS)?), file.metadata()?.len());
        let capacity = [NARROW_RING, WIDE_RING]
            .into_iter()
            .find(|&capacity| size_with(capacity) as u64 == size && seals.contains(SealFlag::F_SEAL_SHRINK))
            .ok_or_else(|| {
                io::Error::new(io::ErrorKind::InvalidData, "the peer's shared memory has the wrong shape")
            })?;
        let mapping = MmapOptions::new().len(size_with(capacity)).populate().map_raw(&file)?;
        let start = mapping.as_mut_ptr().expose_provenance();
        let half = |index: usize| {
            Half(start + index * size_of::<Side>(), start + size_with(0) + index * capacity, capacity / 8)
        };
        Ok(Self { halves: are_second.map(|it| half(it.into())), _mapping: mapping })
    }

    pub(super) fn is_wide(&self) -> bool {
        self.halves[0].2 == WIDE_RING / 8
    }

    #[inline(always)]
    pub(super) fn our_half(&self) -> Half {
        self.halves[0]
    }

    #[inline(always)]
    pub(super) fn ours(&self) -> &Side {
        // SAFETY: it is borrowed from the mapping's owner.
        unsafe { self.halves[0].side() }
    }

    #[inline(always)]
    pub(super) fn theirs(&self) -> &Side {
        // SAFETY: likewise.
        unsafe { self.halves[1].side() }
    }

    #[inline(always)]
    pub(super) fn inbox(&self) -> Ring<'_> {
        // SAFETY: likewise.
        unsafe { self.halves[0].ring() }
    }

    #[inline(always)]
    pub(super) fn outbox(&self) -> Ring<'_> {
        // SAFETY: likewise.
        unsafe { self.halves[1].ring() }
    }
}
