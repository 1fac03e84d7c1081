//! The memory of an operation. This is the only `unsafe` of the message layer.
//!
//! An operation works on a [`Buffer`] that points into its memory, and holds no reference. The
//! memory lies in the operation's [`Request`](super::Request), where nobody can reach it until the
//! operation has ended. If the request is dropped first, the service keeps the memory, and if it is
//! forgotten, so is the memory. A [`Borrowed`] slice can be neither kept nor leaked, so its request
//! never leaves the blocking call, and dropping it takes the operation off the memory by force. A slice that is
//! lent to a [scope](super::scope) is listed there, and the scope does not end before its operation.

#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use bytes::Bytes;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(super) use self::sealed::Tenure;
use self::sealed::{Lend, Seal};
use crate::Buffer;
use crate::active::WHOLE_PAYLOAD;

/// What a [`Request`](super::Request) can hold: a [`Source`], or a slice that is lent to a [`Scope`](super::Scope).
/// Like the two below, it cannot be implemented outside this crate.
pub trait Held: Lend {}

/// What a send can own while it runs: any [`Memory`], or shared data in an `Arc<[T]>` or a [`Bytes`].
pub trait Source: Held {}

/// What a receive can own while it runs: a [`Buffer`], or a `Vec` of plain values.
///
/// A `Vec` stands for its elements, not its spare capacity, and keeps its length.
pub trait Memory: Source {}

pub(super) mod sealed {
    use super::Buffer;

    /// Only this layer can make one, and so call [`Lend`]'s methods.
    #[derive(Debug)]
    pub struct Seal(pub(in crate::message) ());

    /// Who else can reach the memory of a request.
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub enum Tenure {
        /// Nobody, so it can be kept after the request is dropped.
        Owned,
        /// The program, through a clone.
        Shared,
        /// The program, once its blocking call has returned.
        Borrowed,
        /// The program, once its scope has ended.
        Scoped,
    }

    pub trait Lend {
        const TENURE: Tenure;

        /// The bytes, which stay where they are while `self` is moved and not used.
        fn view(&mut self, seal: Seal) -> Buffer;

        /// The same, unless that would take a share in them.
        #[inline(always)]
        fn short_view(&mut self, seal: Seal) -> Option<Buffer> {
            Some(self.view(seal))
        }

        fn byte_length(&self) -> usize;

        /// What keeps the bytes where they are after the call, if anything can.
        fn keep(self, seal: Seal) -> Option<Box<dyn Send>>;
    }
}

impl Held for Buffer {}
impl Source for Buffer {}
impl Memory for Buffer {}

impl Lend for Buffer {
    const TENURE: Tenure = Tenure::Shared;

    #[inline(always)]
    fn view(&mut self, _: Seal) -> Buffer {
        self.short_view(Seal(())).unwrap_or_else(|| self.clone())
    }

    /// A clone would cost a locked instruction, and only a long buffer's registration is worth it.
    #[inline(always)]
    fn short_view(&mut self, _: Seal) -> Option<Buffer> {
        let start = self.contiguous().filter(|_| self.len() <= WHOLE_PAYLOAD)?;
        // SAFETY: the request keeps the buffer, and so its memory, until the operation has ended.
        Some(unsafe { Buffer::from_raw_parts(start, self.len()) })
    }

    #[inline(always)]
    fn byte_length(&self) -> usize {
        self.len()
    }

    fn keep(self, _: Seal) -> Option<Box<dyn Send>> {
        Some(Box::new(self))
    }
}

impl<T: FromBytes + IntoBytes + Copy + Send + 'static> Held for Vec<T> {}
impl<T: FromBytes + IntoBytes + Copy + Send + 'static> Source for Vec<T> {}
impl<T: FromBytes + IntoBytes + Copy + Send + 'static> Memory for Vec<T> {}

impl<T: FromBytes + IntoBytes + Copy + Send + 'static> Lend for Vec<T> {
    const TENURE: Tenure = Tenure::Owned;

    #[inline(always)]
    fn view(&mut self, _: Seal) -> Buffer {
        let length = self.byte_length();
        // SAFETY: the request that owns the vector leaves it alone until the operation has ended,
        // and any bytes are a valid `T`.
        unsafe { Buffer::from_raw_parts(self.as_mut_ptr().cast(), length) }
    }

    #[inline(always)]
    fn byte_length(&self) -> usize {
        self.len() * size_of::<T>()
    }

    fn keep(self, _: Seal) -> Option<Box<dyn Send>> {
        Some(Box::new(self))
    }
}

/// Lends bytes that stay where they are while their holder is moved, and that only a send is given.
macro_rules! lend_to_read {
    ([$($generics:tt)*] $holder:ty, $tenure:ident, $keep:expr) => {
        impl<$($generics)*> Held for $holder {}

        impl<$($generics)*> Lend for $holder {
            const TENURE: Tenure = Tenure::$tenure;

            #[inline(always)]
            fn view(&mut self, _: Seal) -> Buffer {
                // SAFETY: the request, its orphan or its scope keeps the bytes until the send has ended, which only reads.
                unsafe { Buffer::from_raw_parts(self.as_ptr().cast_mut().cast(), self.byte_length()) }
            }

            #[inline(always)]
            fn byte_length(&self) -> usize {
                size_of_val(&**self)
            }

            fn keep(self, _: Seal) -> Option<Box<dyn Send>> {
                $keep(self)
            }
        }
    };
}

fn boxed(holder: impl Send + 'static) -> Option<Box<dyn Send>> {
    Some(Box::new(holder))
}

lend_to_read!([T: IntoBytes + Immutable + Send + Sync + 'static] Arc<[T]>, Owned, boxed);
lend_to_read!([] Bytes, Owned, boxed);
lend_to_read!([T: IntoBytes + Immutable] &[T], Scoped, |_| None);

impl<T: IntoBytes + Immutable + Send + Sync + 'static> Source for Arc<[T]> {}
impl Source for Bytes {}

/// A slice that a [`Scope`](super::Scope) receives into. It is used like the slice, once its request has given it back.
///
/// A request cannot hold the reference itself: moving that would assert that nothing else writes the slice.
pub struct Lent<'scope, T>(NonNull<[T]>, PhantomData<&'scope mut [T]>);

// SAFETY: it stands for a mutable reference.
unsafe impl<T: Send> Send for Lent<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Lent<'_, T> {}

impl<'scope, T> Lent<'scope, T> {
    pub(super) fn new(values: &'scope mut [T]) -> Self {
        Self(values.into(), PhantomData)
    }
}

impl<T> Deref for Lent<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the program has it only after its operation has ended.
        unsafe { self.0.as_ref() }
    }
}

impl<T> DerefMut for Lent<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above.
        unsafe { self.0.as_mut() }
    }
}

impl<T: fmt::Debug> fmt::Debug for Lent<'_, T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(formatter)
    }
}

impl<T: FromBytes + IntoBytes> Held for Lent<'_, T> {}

impl<T: FromBytes + IntoBytes> Lend for Lent<'_, T> {
    const TENURE: Tenure = Tenure::Scoped;

    #[inline(always)]
    fn view(&mut self, _: Seal) -> Buffer {
        // SAFETY: the slice is lent for the whole scope, which outlasts the operation. Any bytes are a valid `T`.
        unsafe { Buffer::from_raw_parts(self.0.as_ptr().cast(), self.byte_length()) }
    }

    #[inline(always)]
    fn byte_length(&self) -> usize {
        self.0.len() * size_of::<T>()
    }

    fn keep(self, _: Seal) -> Option<Box<dyn Send>> {
        None
    }
}

/// The slice of a blocking call.
pub(super) struct Borrowed<'a> {
    start: *mut u8,
    length: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Borrowed<'a> {
    /// For a send, which only reads it.
    #[inline]
    pub(super) fn source<T: IntoBytes + Immutable>(values: &'a [T]) -> Self {
        Self { start: values.as_ptr().cast_mut().cast(), length: size_of_val(values), borrow: PhantomData }
    }

    /// For a receive. Any bytes are a valid `T`.
    #[inline]
    pub(super) fn target<T: FromBytes + IntoBytes>(values: &'a mut [T]) -> Self {
        Self { length: size_of_val(values), start: values.as_mut_ptr().cast(), borrow: PhantomData }
    }
}

impl Held for Borrowed<'_> {}
impl Source for Borrowed<'_> {}
impl Memory for Borrowed<'_> {}

impl Lend for Borrowed<'_> {
    const TENURE: Tenure = Tenure::Borrowed;

    #[inline(always)]
    fn view(&mut self, _: Seal) -> Buffer {
        // SAFETY: the borrow outlasts the request, and the operation leaves the memory before that is gone.
        unsafe { Buffer::from_raw_parts(self.start, self.length) }
    }

    #[inline(always)]
    fn byte_length(&self) -> usize {
        self.length
    }

    fn keep(self, _: Seal) -> Option<Box<dyn Send>> {
        None
    }
}
