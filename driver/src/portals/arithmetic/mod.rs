//! What an atomic does to the target's memory: the operations, the element types, and [`apply`].
//!
//! Nothing here synchronises. Atomics are atomic with respect to each other because an interface applies
//! one at a time. The work is done on a copy, for the target's program may be using the memory itself.

mod element;
mod float;
mod kernel;
mod long_double;
#[cfg(test)]
mod tests;
mod vectors;

pub use element::{Complex, Element};
pub(crate) use kernel::{apply, combine, divide};
pub(crate) use vectors::Vectors;

/// How an atomic combines the initiator's value with the target's.
///
/// Integer arithmetic wraps. The logical operations take any value but zero as true, and leave 0 or 1.
/// The minimum and the maximum are a NaN if either value is, and take -0.0 as less than 0.0, so their
/// result has the same bits in any order. A sum or a product that is a NaN is the default one. The conditional swaps
/// compare the *operand* (on the left) with the target's value. They and the masked swap work on a single element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
#[non_exhaustive]
pub enum Operation {
    /// The smaller value.
    Min = 0,
    /// The larger value.
    Max = 1,
    /// The sum.
    Sum = 2,
    /// The product.
    Product = 3,
    /// Whether either value is true.
    LogicalOr = 4,
    /// Whether both values are true.
    LogicalAnd = 5,
    /// The bits set in either value.
    BitwiseOr = 6,
    /// The bits set in both values.
    BitwiseAnd = 7,
    /// Whether exactly one value is true.
    LogicalXor = 8,
    /// The bits set in exactly one value.
    BitwiseXor = 9,
    /// The initiator's value.
    Swap = 10,
    /// Swaps if `operand == target`.
    CompareSwap = 11,
    /// Swaps if `operand != target`.
    CompareSwapNotEqual = 12,
    /// Swaps if `operand <= target`.
    CompareSwapLessOrEqual = 13,
    /// Swaps if `operand < target`.
    CompareSwapLess = 14,
    /// Swaps if `operand >= target`.
    CompareSwapGreaterOrEqual = 15,
    /// Swaps if `operand > target`.
    CompareSwapGreater = 16,
    /// Swaps the bits that are set in the operand.
    MaskedSwap = 17,
    /// The sum, divided by the number of its terms. Only a [`Group`](crate::Group)'s reductions take it.
    Average = 18,
}

impl Operation {
    /// The operation with this Portals value.
    #[doc(hidden)]
    pub fn from_code(code: u8) -> Option<Self> {
        use Operation::*;
        const ALL: [Operation; 18] = [
            Min,
            Max,
            Sum,
            Product,
            LogicalOr,
            LogicalAnd,
            BitwiseOr,
            BitwiseAnd,
            LogicalXor,
            BitwiseXor,
            Swap,
            CompareSwap,
            CompareSwapNotEqual,
            CompareSwapLessOrEqual,
            CompareSwapLess,
            CompareSwapGreaterOrEqual,
            CompareSwapGreater,
            MaskedSwap,
        ];
        ALL.get(usize::from(code)).copied()
    }

    /// Whether the operation is defined on `datatype`: only integers have bits and truth, and complex
    /// numbers have no order. Integers and `long double` have no average.
    pub fn accepts(self, datatype: Datatype) -> bool {
        use Operation::*;
        match self {
            Sum | Product | Swap | CompareSwap | CompareSwapNotEqual => true,
            Average => {
                !datatype.is_integer()
                    && !matches!(datatype, Datatype::LongDouble | Datatype::ComplexLongDouble)
            }
            Min | Max => !datatype.is_complex(),
            CompareSwapLessOrEqual | CompareSwapLess | CompareSwapGreaterOrEqual | CompareSwapGreater => {
                !datatype.is_complex()
            }
            LogicalOr | LogicalAnd | LogicalXor | BitwiseOr | BitwiseAnd | BitwiseXor | MaskedSwap => {
                datatype.is_integer()
            }
        }
    }

    /// Whether this is one of the swaps, which always return the target's old value.
    #[doc(hidden)]
    pub fn is_swap(self) -> bool {
        (Self::Swap as u8..=Self::MaskedSwap as u8).contains(&(self as u8))
    }

    /// Whether the operation needs an operand. Those that do work on a single element.
    #[doc(hidden)]
    pub fn takes_operand(self) -> bool {
        self.is_swap() && self != Self::Swap
    }
}

/// The type of the elements that an atomic works on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
#[non_exhaustive]
pub enum Datatype {
    /// `i8`.
    I8 = 0,
    /// `u8`.
    U8 = 1,
    /// `i16`.
    I16 = 2,
    /// `u16`.
    U16 = 3,
    /// `i32`.
    I32 = 4,
    /// `u32`.
    U32 = 5,
    /// `f32`.
    F32 = 6,
    /// `i64`.
    I64 = 7,
    /// `u64`.
    U64 = 8,
    /// `f64`.
    F64 = 9,
    /// [`Complex<f32>`].
    ComplexF32 = 10,
    /// [`Complex<f64>`].
    ComplexF64 = 11,
    /// C's `long double`.
    LongDouble = 12,
    /// C's `long double _Complex`.
    ComplexLongDouble = 13,
    /// [`half::f16`]. Portals has no such type, so the C interface lacks it.
    F16 = 14,
    /// [`half::bf16`], likewise.
    BF16 = 15,
}

impl Datatype {
    /// The datatype with this value, which is its Portals value if it has one.
    #[doc(hidden)]
    pub fn from_code(code: u8) -> Option<Self> {
        use Datatype::*;
        const ALL: [Datatype; 16] = [
            I8,
            U8,
            I16,
            U16,
            I32,
            U32,
            F32,
            I64,
            U64,
            F64,
            ComplexF32,
            ComplexF64,
            LongDouble,
            ComplexLongDouble,
            F16,
            BF16,
        ];
        ALL.get(usize::from(code)).copied()
    }

    /// The size of one element, in bytes.
    pub fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 | Self::ComplexF32 => 8,
            Self::ComplexF64 | Self::LongDouble => 16,
            Self::ComplexLongDouble => 32,
        }
    }

    fn is_integer(self) -> bool {
        !self.is_complex()
            && !matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64 | Self::LongDouble)
    }

    fn is_complex(self) -> bool {
        matches!(self, Self::ComplexF32 | Self::ComplexF64 | Self::ComplexLongDouble)
    }
}
