//! Every access to a buffer's bytes.

use std::slice;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::fence;

use super::Buffer;
use super::racing::transfer;

/// Whether the processor may reorder stores with stores, and loads with loads. A program that has
/// seen a put's flag in memory must see the puts before it, which another core may have stored.
const IS_WEAKLY_ORDERED: bool = !cfg!(target_arch = "x86_64");

/// Makes what earlier messages stored visible before what the next one stores.
#[inline(always)]
pub(in crate::fabric) fn order_stores() {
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
    /// Fills `target` from `offset` on. Panics if that is out of bounds.
    #[inline(always)]
    pub(crate) fn copy_out(&self, offset: usize, target: &mut [u8]) {
        assert!(self.covers(offset, target.len()));
        match self.contiguous() {
            // SAFETY: the range is inside the buffer, whose memory is valid.
            Some(start) => unsafe { transfer(start.wrapping_add(offset), target.as_mut_ptr(), target.len()) },
            None => self.gather_out(offset, target),
        }
    }

    /// Stores `source` from `offset` on. Panics if that is out of bounds.
    #[inline(always)]
    pub(crate) fn copy_in(&self, offset: usize, source: &[u8]) {
        assert!(self.covers(offset, source.len()));
        match self.contiguous() {
            // SAFETY: the range is inside the buffer, whose memory is valid and has no references into it.
            Some(start) => unsafe { transfer(source.as_ptr(), start.wrapping_add(offset), source.len()) },
            None => self.scatter_in(offset, source),
        }
    }

    /// Lets `change` work on `length` bytes from `offset` on, in place where they are contiguous.
    /// It must not reach the same bytes in another way. Panics if they are out of bounds.
    #[inline]
    pub(crate) fn modify(&self, offset: usize, length: usize, change: impl FnOnce(&mut [u8])) {
        assert!(self.covers(offset, length));
        match self.contiguous() {
            _ if length == 0 => change(&mut []),
            // SAFETY: the range is valid and not empty. A program that touches it meanwhile gets or
            // leaves unspecified bytes, from which `change` derives no address.
            Some(start) => change(unsafe { slice::from_raw_parts_mut(start.wrapping_add(offset), length) }),
            None => {
                let mut bytes = vec![0; length];
                self.gather_out(offset, &mut bytes);
                change(&mut bytes);
                self.scatter_in(offset, &bytes);
            }
        }
    }

    #[inline(never)]
    fn gather_out(&self, offset: usize, target: &mut [u8]) {
        self.each_part(offset, target.len(), |part, at, done, count| {
            part.copy_out(at, &mut target[done..][..count])
        });
    }

    #[inline(never)]
    fn scatter_in(&self, offset: usize, source: &[u8]) {
        self.each_part(offset, source.len(), |part, at, done, count| {
            part.copy_in(at, &source[done..][..count])
        });
    }
}
