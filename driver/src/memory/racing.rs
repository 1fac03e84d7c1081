//! Copying bytes that another thread, process or adapter may be using at the same moment.
//!
//! With `ptr::copy` that is a data race, which the compiler may assume never happens. So a word is
//! moved by atomics, and anything else by a `memmove` that the compiler cannot recognise. To Rust that
//! is foreign code, which does no more than a relaxed access to each byte could.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering::Relaxed};

/// The simulator's clock charges for copies, once it has been started.
#[cfg(feature = "sim")]
pub(crate) static ON_COPY: std::sync::OnceLock<fn(usize)> = std::sync::OnceLock::new();

/// The processor is copying a payload that is longer than a word.
#[inline(always)]
pub(crate) fn note_copy(_length: usize) {
    #[cfg(feature = "sim")]
    if let Some(charge) = ON_COPY.get() {
        std::hint::black_box(charge)(_length);
    }
}

/// # Safety
///
/// As for [`transfer`].
#[inline(always)]
unsafe fn move_unseen(source: *const u8, target: *mut u8, length: usize) {
    static MEMMOVE: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void = libc::memmove;
    // SAFETY: the caller's promise.
    unsafe { (&raw const MEMMOVE).read_volatile()(target.cast(), source.cast(), length) };
}

/// Copies bytes, which may overlap. An aligned word takes one load or one store, for programs spin on
/// a word that a put sets, and `memmove` may store the same bytes twice.
///
/// # Safety
///
/// Both ranges must be valid. An empty one may be null.
#[inline(always)]
pub(super) unsafe fn transfer(source: *const u8, target: *mut u8, length: usize) {
    // SAFETY: the caller's promise. A relaxed load of a word is sound on read-only memory too.
    unsafe {
        if length == 8 && (source.addr() | target.addr()).is_multiple_of(8) {
            let value = AtomicU64::from_ptr(source.cast_mut().cast()).load(Relaxed);
            AtomicU64::from_ptr(target.cast()).store(value, Relaxed);
        } else {
            crate::hint::cold_path();
            transfer_other(source, target, length);
        }
    }
}

/// # Safety
///
/// As for [`transfer`].
#[inline(never)]
unsafe fn transfer_other(source: *const u8, target: *mut u8, length: usize) {
    macro_rules! word {
        ($atomic:ty, $plain:ty) => {{
            let (from, to) = (source.cast::<$plain>().cast_mut(), target.cast::<$plain>());
            let value = if from.is_aligned() {
                <$atomic>::from_ptr(from).load(Relaxed)
            } else {
                let mut bytes = [0; _];
                move_unseen(source, bytes.as_mut_ptr(), length);
                <$plain>::from_ne_bytes(bytes)
            };
            if to.is_aligned() {
                <$atomic>::from_ptr(to).store(value, Relaxed)
            } else {
                move_unseen(value.to_ne_bytes().as_ptr(), target, length)
            }
        }};
    }
    // SAFETY: as in `transfer`.
    unsafe {
        match length {
            9.. => {
                note_copy(length);
                move_unseen(source, target, length);
            }
            0 => {}
            8 => word!(AtomicU64, u64),
            4 => word!(AtomicU32, u32),
            2 => word!(AtomicU16, u16),
            1 => word!(AtomicU8, u8),
            _ => move_unseen(source, target, length),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::Buffer;

    #[test]
    fn a_copy_is_right_at_every_length_alignment_and_overlap() {
        for (length, from, to) in (0..12 * 100).map(|case| (case / 100, case / 10 % 10, case % 10)) {
            let mut expected: Vec<u8> = (0..24).collect();
            let buffer = Buffer::from_slice(&expected).unwrap();
            buffer.copy_from(to, &buffer.part(from, length));
            expected.copy_within(from..from + length, to);
            assert_eq!(buffer.to_vec::<u8>(), expected, "{length} bytes from {from} to {to}");
        }
    }
}
