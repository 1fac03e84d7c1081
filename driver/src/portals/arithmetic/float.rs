//! Floating-point operations that give the same bits everywhere. The minimum and maximum are those of IEEE 754-2019.
//!
//! A plain comparison keeps whichever operand came first when one is a NaN, or when they are zeros of
//! opposite signs. A reduction's result would then depend on which rank holds what. Here a NaN on either
//! side gives the one default quiet NaN, and -0.0 is below +0.0, so any order gives the same bits.

use std::ops::{Add, Mul};

pub(super) trait Float: PartialOrd + Add<Output = Self> + Mul<Output = Self> + Sized {
    fn smaller(self, other: Self) -> Self;
    fn larger(self, other: Self) -> Self;

    /// The default NaN in place of any other. Which NaN a sum or a product gives depends on the processor, and on
    /// the order of the operands, which the compiler is free to swap.
    fn canonical(self) -> Self;

    fn sum(self, other: Self) -> Self {
        (self + other).canonical()
    }

    fn product(self, other: Self) -> Self {
        (self * other).canonical()
    }
}

/// Comparing both ways round gives the same number twice, or else both zeros, which differ only in the
/// sign bit. There is no branch, so the loops vectorise.
macro_rules! floats {
    ($($float:ty),*) => {$(
        impl Float for $float {
            fn smaller(self, other: Self) -> Self {
                let pick = |a: Self, b: Self| if a < b { a } else { b }.to_bits();
                let smaller = Self::from_bits(pick(self, other) | pick(other, self));
                if self.is_nan() | other.is_nan() { Self::NAN } else { smaller }
            }

            fn larger(self, other: Self) -> Self {
                let pick = |a: Self, b: Self| if a > b { a } else { b }.to_bits();
                let larger = Self::from_bits(pick(self, other) & pick(other, self));
                if self.is_nan() | other.is_nan() { Self::NAN } else { larger }
            }

            fn canonical(self) -> Self {
                Self::from_bits(if self.is_nan() { Self::NAN.to_bits() } else { self.to_bits() })
            }
        }
    )*};
}

floats!(f32, f64);
