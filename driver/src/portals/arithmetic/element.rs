//! The Rust types that have a [`Datatype`].

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::Datatype;

/// A complex number, laid out as in C.
#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Complex<T> {
    /// The real part.
    pub real: T,
    /// The imaginary part.
    pub imaginary: T,
}

impl<T> Complex<T> {
    /// The number `real + imaginary · i`.
    pub const fn new(real: T, imaginary: T) -> Self {
        Self { real, imaginary }
    }
}

/// A type that atomics and reductions work on. It cannot be implemented outside this crate.
pub trait Element: sealed::Sealed + FromBytes + IntoBytes + Immutable + Copy + Send + Sync + 'static {
    /// The type's name on the wire.
    const DATATYPE: Datatype;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($element:ty => $datatype:ident),*) => {$(
        impl sealed::Sealed for $element {}
        impl Element for $element {
            const DATATYPE: Datatype = Datatype::$datatype;
        }
    )*};
}

elements!(i8 => I8, u8 => U8, i16 => I16, u16 => U16, i32 => I32, u32 => U32, i64 => I64, u64 => U64);
elements!(f32 => F32, f64 => F64, Complex<f32> => ComplexF32, Complex<f64> => ComplexF64);
elements!(half::f16 => F16, half::bf16 => BF16);
