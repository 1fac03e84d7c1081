//! The one loop of all arithmetic, compiled for each width of vector register, and chosen at run time.
//!
//! Every width does the same operations on each element, so processors of different kinds get the same bits.

#![allow(unsafe_code)]

use std::marker::PhantomData;

use half::{bf16, f16};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The elements that are loaded before any is stored. The compiler then need not prove that the vectors differ.
const BLOCK: usize = 32;

pub(super) trait Plain: FromBytes + IntoBytes + Immutable + Copy + PartialEq {}
impl<T: FromBytes + IntoBytes + Immutable + Copy + PartialEq> Plain for T {}

/// Two operands and a result, of one length. None need be aligned, and the result may replace an operand.
pub(crate) struct Vectors<'a> {
    target: *mut u8,
    left: *const u8,
    right: *const u8,
    length: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Vectors<'a> {
    /// # Safety
    ///
    /// For as long as it lives, each must be valid for `length` bytes, and nothing else may write any or read `target`.
    #[inline(always)]
    pub(crate) unsafe fn new(target: *mut u8, [left, right]: [*const u8; 2], length: usize) -> Self {
        Self { target, left, right, length, borrow: PhantomData }
    }

    /// `target` is the left operand too. The longer of the two is cut short.
    #[inline(always)]
    pub(crate) fn in_place(target: &'a mut [u8], right: &'a [u8]) -> Self {
        let (length, target) = (target.len().min(right.len()), target.as_mut_ptr());
        // SAFETY: both slices are borrowed, and are that long.
        unsafe { Self::new(target, [target, right.as_ptr()], length) }
    }

    /// Combines each pair of whole elements.
    #[inline(always)]
    pub(super) fn each<T: Plain>(self, combine: impl Fn(T, T) -> T) {
        #[cfg(target_arch = "x86_64")]
        if self.length >= BLOCK * size_of::<T>() {
            return x86::each(self, combine);
        }
        self.by_blocks(combine);
    }

    #[inline(always)]
    fn by_blocks<T: Plain>(self, combine: impl Fn(T, T) -> T) {
        let rest = self.by_values(
            #[inline(always)]
            |mut left: [T; BLOCK], right| {
                // Or else the compiler vectorises across blocks too, with gathers, which is eight times slower.
                // SAFETY: it is empty.
                unsafe { std::arch::asm!("", options(nomem, nostack, preserves_flags)) };
                for index in 0..BLOCK {
                    left[index] = combine(left[index], right[index]);
                }
                left
            },
        );
        rest.by_values(combine);
    }

    /// Combines as many values as fit, and returns what is left.
    #[inline(always)]
    fn by_values<V: FromBytes + IntoBytes>(mut self, combine: impl Fn(V, V) -> V) -> Self {
        while self.length >= size_of::<V>() {
            let (target, left, right) =
                (self.target.cast::<V>(), self.left.cast::<V>(), self.right.cast::<V>());
            // SAFETY: each has that many bytes left, any bytes are a `V`, and a `V` has no padding.
            unsafe {
                target.write_unaligned(combine(left.read_unaligned(), right.read_unaligned()));
                let operands = [left.add(1).cast(), right.add(1).cast()];
                self = Self::new(target.add(1).cast(), operands, self.length - size_of::<V>());
            }
        }
        self
    }

    /// Replaces the first element by the right operand's, if `holds` for the left one's. Otherwise nothing changes.
    pub(super) fn swap_if<T: Plain>(mut self, holds: impl Fn(&T) -> bool) {
        self.length = self.length.min(size_of::<T>());
        self.by_values(|old, new| if holds(&old) { new } else { old });
    }
}

/// A 16-bit float. Its arithmetic is done in `f32`, and rounded once, to the nearest or else to even.
pub(super) trait Narrow: Plain {
    fn each(vectors: Vectors<'_>, combine: impl Fn(f32, f32) -> f32);
}

impl Narrow for f16 {
    fn each(vectors: Vectors<'_>, combine: impl Fn(f32, f32) -> f32) {
        #[cfg(target_arch = "x86_64")]
        let vectors = x86::each_half(vectors, &combine);
        vectors.by_values(|left: f16, right| f16::from_f32(combine(left.to_f32(), right.to_f32())));
    }
}

impl Narrow for bf16 {
    /// The crate's conversions have branches, which would keep the loop from being vectorised.
    fn each(vectors: Vectors<'_>, combine: impl Fn(f32, f32) -> f32) {
        vectors.each(|left: u16, right: u16| {
            let value =
                combine(f32::from_bits(u32::from(left) << 16), f32::from_bits(u32::from(right) << 16));
            let bits = value.to_bits();
            let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
            (if value.is_nan() { bits | 0x40 << 16 } else { rounded } >> 16) as u16
        });
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{__m128i, _MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

    use zerocopy::transmute;

    use super::{Plain, Vectors};

    #[inline(never)]
    pub fn each<T: Plain>(vectors: Vectors<'_>, combine: impl Fn(T, T) -> T) {
        #[target_feature(enable = "avx512bw")]
        fn in_512_bits<T: Plain>(vectors: Vectors<'_>, combine: impl Fn(T, T) -> T) {
            vectors.by_blocks(combine);
        }

        #[target_feature(enable = "avx2")]
        fn in_256_bits<T: Plain>(vectors: Vectors<'_>, combine: impl Fn(T, T) -> T) {
            vectors.by_blocks(combine);
        }

        if is_x86_feature_detected!("avx512bw") {
            // SAFETY: the processor has that feature.
            unsafe { in_512_bits(vectors, combine) }
        } else if is_x86_feature_detected!("avx2") {
            // SAFETY: likewise.
            unsafe { in_256_bits(vectors, combine) }
        } else {
            vectors.by_blocks(combine);
        }
    }

    /// Does eight `f16` at a time, if the processor converts them, and returns what is left.
    pub fn each_half(vectors: Vectors<'_>, combine: impl Fn(f32, f32) -> f32) -> Vectors<'_> {
        #[target_feature(enable = "avx2,f16c")]
        fn by_eights(vectors: Vectors<'_>, combine: impl Fn(f32, f32) -> f32) -> Vectors<'_> {
            vectors.by_values(|left: __m128i, right| {
                let mut left: [f32; 8] = transmute!(_mm256_cvtph_ps(left));
                let right: [f32; 8] = transmute!(_mm256_cvtph_ps(right));
                for index in 0..8 {
                    left[index] = combine(left[index], right[index]);
                }
                _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(transmute!(left))
            })
        }

        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
            // SAFETY: the processor has those features.
            unsafe { by_eights(vectors, combine) }
        } else {
            vectors
        }
    }
}
