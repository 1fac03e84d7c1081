//! C's `long double`, by way of `long_double.c`.

#![allow(unsafe_code)]

use std::cmp::Ordering;
use std::ffi::c_int;
use std::ops::{Add, Mul, Sub};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::float::Float;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, align(16))]
pub(super) struct LongDouble([u8; 16]);

// SAFETY: the signatures are those of long_double.c, which asserts that `LongDouble` has the layout of a
// `long double`. The functions touch nothing but their arguments, and accept any bits in them.
unsafe extern "C" {
    safe fn portcullis_long_double_add(left: &mut LongDouble, right: &LongDouble);
    safe fn portcullis_long_double_subtract(left: &mut LongDouble, right: &LongDouble);
    safe fn portcullis_long_double_multiply(left: &mut LongDouble, right: &LongDouble);
    safe fn portcullis_long_double_compare(left: &LongDouble, right: &LongDouble) -> c_int;
    safe fn portcullis_long_double_extreme(left: &mut LongDouble, right: &LongDouble, larger: bool);
}

impl Float for LongDouble {
    fn smaller(mut self, other: Self) -> Self {
        portcullis_long_double_extreme(&mut self, &other, false);
        self
    }

    fn larger(mut self, other: Self) -> Self {
        portcullis_long_double_extreme(&mut self, &other, true);
        self
    }

    /// It is never vectorised, so one function computes it on every member.
    fn canonical(self) -> Self {
        self
    }
}

impl Add for LongDouble {
    type Output = Self;
    fn add(mut self, other: Self) -> Self {
        portcullis_long_double_add(&mut self, &other);
        self
    }
}

impl Sub for LongDouble {
    type Output = Self;
    fn sub(mut self, other: Self) -> Self {
        portcullis_long_double_subtract(&mut self, &other);
        self
    }
}

impl Mul for LongDouble {
    type Output = Self;
    fn mul(mut self, other: Self) -> Self {
        portcullis_long_double_multiply(&mut self, &other);
        self
    }
}

impl PartialEq for LongDouble {
    fn eq(&self, other: &Self) -> bool {
        self.partial_cmp(other) == Some(Ordering::Equal)
    }
}

impl PartialOrd for LongDouble {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        let sign = portcullis_long_double_compare(self, other);
        (sign != 2).then(|| sign.cmp(&0))
    }
}
