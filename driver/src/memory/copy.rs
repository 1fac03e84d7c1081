//! Every access to a buffer's bytes. Each is a copy: no reference is made into a buffer that anything else can reach.

use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::fence;

use super::racing::transfer;
use super::{Backing, Buffer, Parts};
use crate::hint::cold_path;

/// Whether the processor may reorder stores with stores, and loads with loads. A program that has
/// seen a put's flag in memory must see the puts before it, which another core may have stored.
const IS_WEAKLY_ORDERED: bool = !cfg!(target_arch = "x86_64");

/// Makes what earlier messages stored visible before what the next one stores.
#[inline(always)]
pub(crate) fn order_stores() {
    if IS_WEAKLY_ORDERED {
        fence(Release);
    }
}

/// Makes bytes that were copied during someone's write into definite values, and keeps the
/// compiler from hoisting the copy out of a loop that waits for them to change.
#[inline]
pub(super) fn settle(bytes: &mut [u8]) {
    // SAFETY: the block is empty. The compiler must assume that it wrote the bytes.
    unsafe { std::arch::asm!("/* {} */", in(reg) bytes.as_mut_ptr(), options(nostack, preserves_flags)) }
    if IS_WEAKLY_ORDERED {
        fence(Acquire);
    }
}

impl Buffer {
    /// What fills a slice of `length` bytes from `offset` on, if the buffer has them in one piece.
    #[inline(always)]
    pub(crate) fn reader(&self, offset: usize, length: usize) -> Option<impl FnOnce(&mut [u8])> {
        if !self.covers(offset, length) {
            return None;
        }
        let first = self.contiguous()?.wrapping_add(offset);
        // SAFETY: the range is inside the buffer, which is still borrowed.
        Some(move |target: &mut [u8]| unsafe { transfer(first, target[..length].as_mut_ptr(), length) })
    }

    /// Fills `target` from `offset` on. Panics if that is out of bounds.
    #[inline(always)]
    pub(crate) fn copy_out(&self, offset: usize, target: &mut [u8]) {
        assert!(self.covers(offset, target.len()));
        let first = self.start.wrapping_add(offset);
        match self.hold.backing() {
            Backing::Gathered(parts) => parts.gather_out(first, target),
            // SAFETY: the range is inside the buffer, whose memory is valid.
            _ => unsafe { transfer(with_exposed_provenance_mut(first), target.as_mut_ptr(), target.len()) },
        }
    }

    /// Stores `source` from `offset` on. Panics if that is out of bounds.
    #[inline(always)]
    pub(crate) fn copy_in(&self, offset: usize, source: &[u8]) {
        assert!(self.covers(offset, source.len()));
        self.copy_in_truncated(offset, source);
    }

    /// Stores as much of `source` as fits from `offset` on, and returns how much that is.
    #[inline(always)]
    pub(crate) fn copy_in_truncated(&self, offset: usize, mut source: &[u8]) -> usize {
        if !self.covers(offset, source.len()) {
            cold_path();
            source = &source[..self.length.saturating_sub(offset)];
        }
        let first = self.start.wrapping_add(offset);
        match self.hold.backing() {
            Backing::Gathered(parts) => parts.scatter_in(first, source),
            // SAFETY: the range is empty, or inside the buffer, whose memory is valid and has no references into it.
            _ => unsafe { transfer(source.as_ptr(), with_exposed_provenance_mut(first), source.len()) },
        }
        source.len()
    }

    /// Lets `change` have its first `length` bytes. Panics unless the library has allocated it, and no clone is left.
    pub(crate) fn modify(&mut self, length: usize, change: impl FnOnce(&mut [u8])) {
        let is_alone = matches!(self.hold.backing(), Backing::Allocated(it) if Arc::strong_count(it) == 1);
        assert!(is_alone && self.covers(0, length));
        fence(Acquire);
        super::note_copy(length);
        // SAFETY: whatever is in flight holds a clone, so nothing else touches the memory.
        change(unsafe { std::slice::from_raw_parts_mut(with_exposed_provenance_mut(self.start), length) });
    }

    /// Stores `length` bytes of `source`, from `from` on, at `offset`. Panics if either is out of bounds.
    #[inline]
    pub(crate) fn copy_range(&self, offset: usize, source: &Self, from: usize, length: usize) {
        assert!(self.covers(offset, length) && source.covers(from, length));
        match (source.contiguous(), self.contiguous()) {
            // SAFETY: both ranges are inside their buffers.
            (Some(source), Some(target)) => unsafe {
                transfer(source.wrapping_add(from), target.wrapping_add(offset), length)
            },
            _ => self.copy_parts(offset, source, from, length),
        }
    }

    #[inline(never)]
    fn copy_parts(&self, offset: usize, source: &Self, from: usize, length: usize) {
        source.each_part(from, length, |source, from, done, length| {
            self.each_part(offset + done, length, |target, at, done, count| {
                target.copy_range(at, source, from + done, count)
            })
        });
    }
}

/// These take no [`Buffer`], whose address would keep it out of registers.
impl Parts {
    #[cold]
    fn gather_out(&self, first: usize, target: &mut [u8]) {
        self.each(first, target.len(), |part, at, done, count| {
            part.copy_out(at, &mut target[done..][..count])
        });
    }

    #[cold]
    fn scatter_in(&self, first: usize, source: &[u8]) {
        self.each(first, source.len(), |part, at, done, count| part.copy_in(at, &source[done..][..count]));
    }
}
