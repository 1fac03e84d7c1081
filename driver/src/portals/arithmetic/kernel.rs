//! What each operation does to each type. Both are chosen once, outside the [loop](super::vectors).

use std::ops::{Add, BitAnd, BitOr, BitXor, Mul, Not, Sub};

use half::{bf16, f16};

use super::float::Float;
use super::long_double::LongDouble;
use super::vectors::{Narrow, Plain, Vectors};
use super::{Complex, Datatype, Operation};

/// Combines `source` into `target`, element by element. Neither need be aligned.
///
/// Only whole elements that both slices hold are touched. `operand` is read only by operations that take
/// one. An operation that the datatype does not accept, or that lacks its operand, changes nothing.
pub(crate) fn apply(
    operation: Operation,
    datatype: Datatype,
    target: &mut [u8],
    source: &[u8],
    operand: &[u8],
) {
    combine(operation, datatype, Vectors::in_place(target, source), operand);
}

/// Divides each element of the right operand, if the datatype has an [average](Operation::Average).
pub(crate) fn divide(datatype: Datatype, vectors: Vectors<'_>, divisor: f64) {
    let single = move |_: f32, value: f32| value / divisor as f32;
    match datatype {
        Datatype::F16 => f16::each(vectors, single),
        Datatype::BF16 => bf16::each(vectors, single),
        Datatype::F32 | Datatype::ComplexF32 => vectors.each(single),
        Datatype::F64 | Datatype::ComplexF64 => vectors.each(|_, value: f64| value / divisor),
        _ => {}
    }
}

/// As [`apply`], where the result need not replace the left operand.
pub(crate) fn combine(operation: Operation, datatype: Datatype, vectors: Vectors<'_>, operand: &[u8]) {
    let work = Work { operation, vectors, operand };
    match datatype {
        Datatype::I8 => work.integer(i8::wrapping_add, i8::wrapping_mul),
        Datatype::U8 => work.integer(u8::wrapping_add, u8::wrapping_mul),
        Datatype::I16 => work.integer(i16::wrapping_add, i16::wrapping_mul),
        Datatype::U16 => work.integer(u16::wrapping_add, u16::wrapping_mul),
        Datatype::I32 => work.integer(i32::wrapping_add, i32::wrapping_mul),
        Datatype::U32 => work.integer(u32::wrapping_add, u32::wrapping_mul),
        Datatype::I64 => work.integer(i64::wrapping_add, i64::wrapping_mul),
        Datatype::U64 => work.integer(u64::wrapping_add, u64::wrapping_mul),
        Datatype::F16 => work.narrow::<f16>(),
        Datatype::BF16 => work.narrow::<bf16>(),
        Datatype::F32 => work.float::<f32>(),
        Datatype::F64 => work.float::<f64>(),
        Datatype::LongDouble => work.float::<LongDouble>(),
        Datatype::ComplexF32 => work.complex::<f32>(),
        Datatype::ComplexF64 => work.complex::<f64>(),
        Datatype::ComplexLongDouble => work.complex::<LongDouble>(),
    }
}

struct Work<'a> {
    operation: Operation,
    vectors: Vectors<'a>,
    operand: &'a [u8],
}

/// Each kind of number handles the operations that it adds, and hands the rest to the next kind down.
impl Work<'_> {
    fn integer<T>(self, add: impl Fn(T, T) -> T, multiply: impl Fn(T, T) -> T)
    where
        T: Plain + Ord + From<bool>,
        T: BitOr<Output = T> + BitAnd<Output = T> + BitXor<Output = T> + Not<Output = T>,
    {
        let truth = |value: T| value != T::from(false);
        match self.operation {
            Operation::Min => self.each(T::min),
            Operation::Max => self.each(T::max),
            Operation::LogicalOr => self.each(|old, new| T::from(truth(old) | truth(new))),
            Operation::LogicalAnd => self.each(|old, new| T::from(truth(old) & truth(new))),
            Operation::LogicalXor => self.each(|old, new| T::from(truth(old) ^ truth(new))),
            Operation::BitwiseOr => self.each(T::bitor),
            Operation::BitwiseAnd => self.each(T::bitand),
            Operation::BitwiseXor => self.each(T::bitxor),
            Operation::MaskedSwap => {
                if let Some(mask) = first::<T>(self.operand) {
                    self.each(|old: T, new: T| (old & !mask) | (new & mask));
                }
            }
            _ => self.ordered(add, multiply),
        }
    }

    fn float<T: Plain + Float>(self) {
        match self.operation {
            Operation::Min => self.each(T::smaller),
            Operation::Max => self.each(T::larger),
            _ => self.ordered(T::sum, T::product),
        }
    }

    fn narrow<T: Narrow + PartialOrd + Add<Output = T> + Mul<Output = T>>(self) {
        match self.operation {
            Operation::Min => T::each(self.vectors, f32::smaller),
            Operation::Max => T::each(self.vectors, f32::larger),
            Operation::Sum => T::each(self.vectors, Float::sum),
            Operation::Product => T::each(self.vectors, Float::product),
            _ => self.ordered(T::add, T::mul),
        }
    }

    fn ordered<T: Plain + PartialOrd>(self, add: impl Fn(T, T) -> T, multiply: impl Fn(T, T) -> T) {
        match self.operation {
            Operation::CompareSwapLessOrEqual => self.swap_if(T::le),
            Operation::CompareSwapLess => self.swap_if(T::lt),
            Operation::CompareSwapGreaterOrEqual => self.swap_if(T::ge),
            Operation::CompareSwapGreater => self.swap_if(T::gt),
            _ => self.number(add, multiply),
        }
    }

    fn complex<T>(self)
    where
        T: Plain + Float + Sub<Output = T>,
        Complex<T>: Plain,
    {
        self.number(
            |a: Complex<T>, b| Complex::new(a.real.sum(b.real), a.imaginary.sum(b.imaginary)),
            |a, b| {
                Complex::new(
                    (a.real * b.real - a.imaginary * b.imaginary).canonical(),
                    (a.real * b.imaginary + a.imaginary * b.real).canonical(),
                )
            },
        );
    }

    fn number<T: Plain>(self, add: impl Fn(T, T) -> T, multiply: impl Fn(T, T) -> T) {
        match self.operation {
            Operation::Sum => self.each(add),
            Operation::Product => self.each(multiply),
            Operation::Swap => self.each(|_, new: T| new),
            Operation::CompareSwap => self.swap_if(T::eq),
            Operation::CompareSwapNotEqual => self.swap_if(T::ne),
            _ => {}
        }
    }

    fn each<T: Plain>(self, combine: impl Fn(T, T) -> T) {
        self.vectors.each(combine);
    }

    fn swap_if<T: Plain>(self, holds: impl Fn(&T, &T) -> bool) {
        if let Some(operand) = first(self.operand) {
            self.vectors.swap_if(|old| holds(&operand, old));
        }
    }
}

fn first<T: Plain>(bytes: &[u8]) -> Option<T> {
    T::read_from_prefix(bytes).ok().map(|(value, _)| value)
}
