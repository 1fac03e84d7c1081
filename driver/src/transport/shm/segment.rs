//! The memory that two processes of a host share. It has no name, so it leaves nothing behind.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU32;

use memmap2::{MmapOptions, MmapRaw};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};

use super::ring::Ring;
use super::wake::WakeFor;
use crate::memory::create_file;

/// What belongs to one of the two processes. All zeroes is its first state.
#[repr(C)]
pub(super) struct Side {
    /// The frames that it reads.
    pub inbox: Ring,
    pub wake_for: WakeFor,
    /// Not zero once it has withdrawn all that it offered.
    pub closed: AtomicU32,
    /// Not zero once it has found that it may not read the other's memory.
    pub cannot_pull: AtomicU32,
    /// Not zero while it reads the other's memory, and so needs no prodding to go on to its frames.
    pub is_pulling: AtomicU32,
}

const SIZE: usize = size_of::<[Side; 2]>();

pub(super) struct Segment {
    _mapping: MmapRaw,
    /// The addresses of our side and of theirs.
    sides: [usize; 2],
}

impl Segment {
    pub(super) fn create() -> io::Result<File> {
        create_file(SIZE)
    }

    /// Maps a file, if it is large enough and can never shrink. For us and for them, `are_second` says which side it is.
    pub(super) fn map(file: OwnedFd, are_second: [bool; 2]) -> io::Result<Self> {
        let file = File::from(file);
        let seals = SealFlag::from_bits_truncate(fcntl(&file, FcntlArg::F_GET_SEALS)?);
        if !seals.contains(SealFlag::F_SEAL_SHRINK) || file.metadata()?.len() != SIZE as u64 {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "the peer's shared memory has the wrong shape",
            ));
        }
        let mapping = MmapOptions::new().len(SIZE).populate().map_raw(&file)?;
        let first = mapping.as_mut_ptr().cast::<Side>();
        Ok(Self {
            sides: are_second.map(|it| first.wrapping_add(it.into()).expose_provenance()),
            _mapping: mapping,
        })
    }

    #[inline(always)]
    fn side(&self, index: usize) -> &Side {
        // SAFETY: the mapping is page-aligned and holds two sides, which are made of atomics alone.
        unsafe { &*std::ptr::with_exposed_provenance(self.sides[index]) }
    }

    #[inline(always)]
    pub(super) fn ours(&self) -> &Side {
        self.side(0)
    }

    #[inline(always)]
    pub(super) fn theirs(&self) -> &Side {
        self.side(1)
    }
}
