//! Memory that processes of one host map together, and the CPU's atomics on a buffer.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU8, AtomicU64};

use memmap2::MmapOptions;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};

use super::{Allocation, Buffer, create_file};
use crate::{Error, Result};

impl Buffer {
    /// Zero bytes, and the file by which a neighbour [maps](Self::map) them.
    pub(crate) fn shareable(length: usize) -> Result<(Self, File)> {
        let allocate = || {
            // The kernel would take pages until it had to kill someone.
            let machine = nix::sys::sysinfo::sysinfo()?;
            if length as u64 > machine.ram_total().saturating_add(machine.swap_total()) {
                return Err(io::ErrorKind::OutOfMemory.into());
            }
            let file = create_file(length)?;
            io::Result::Ok((Self::mapping(&file, length)?, file))
        };
        allocate().map_err(Error::system(&format!("allocate {length} bytes of shared memory")))
    }

    /// Maps a neighbour's file, if it has `length` bytes and can never shrink.
    pub(crate) fn map(file: OwnedFd, length: usize) -> Result<Self> {
        let map = |file: File| {
            let seals = SealFlag::from_bits_truncate(fcntl(&file, FcntlArg::F_GET_SEALS)?);
            if !seals.contains(SealFlag::F_SEAL_SHRINK) || file.metadata()?.len() != length as u64 {
                return Err(io::Error::new(io::ErrorKind::InvalidData, "it has the wrong shape"));
            }
            Self::mapping(&file, length)
        };
        map(file.into()).map_err(Error::system("map a neighbour's memory"))
    }

    fn mapping(file: &File, length: usize) -> io::Result<Self> {
        Ok(Self::owning(Allocation::of(MmapOptions::new().len(length).map_raw(file)?), length))
    }

    /// The word at `offset`. Panics unless it is aligned, and inside contiguous memory.
    #[inline]
    pub(crate) fn word(&self, offset: usize) -> &AtomicU64 {
        let word = self.contiguous().expect("it is contiguous").wrapping_add(offset).cast::<u64>();
        assert!(self.covers(offset, 8) && word.is_aligned());
        // SAFETY: the word is aligned and inside the buffer, whose memory has no references into it.
        unsafe { AtomicU64::from_ptr(word) }
    }

    /// One byte, for atomic access. Panics if it is out of bounds.
    #[inline]
    pub(crate) fn byte(&self, offset: usize) -> &AtomicU8 {
        assert!(offset < self.len());
        // SAFETY: the byte is inside the buffer, whose memory has no references into it.
        unsafe { AtomicU8::from_ptr(self.contiguous().expect("it is contiguous").wrapping_add(offset)) }
    }

    /// Stores all of `source`, which may overlap it, from `offset` on. Panics if that is out of bounds.
    #[inline]
    pub(crate) fn copy_from(&self, offset: usize, source: &Self) {
        assert!(self.covers(offset, source.len()));
        match (source.contiguous(), self.contiguous()) {
            // SAFETY: both ranges are inside their buffers.
            (Some(from), Some(to)) => unsafe {
                super::racing::transfer(from, to.wrapping_add(offset), source.len())
            },
            _ => self.copy_in(offset, &source.to_vec()),
        }
    }
}
