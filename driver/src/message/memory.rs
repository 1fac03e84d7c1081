//! The memory of an operation. This is the only `unsafe` of the message layer.
//!
//! An operation works on a [`Buffer`] that points into its memory, and holds no reference. The
//! memory lies in the operation's [`Request`](super::Request), where nobody can reach it until the
//! operation has ended. If the request is dropped first, the service keeps the memory, and if it is
//! forgotten, so is the memory. A [`Borrowed`] slice can be neither kept nor leaked, so its request
//! never leaves the blocking call, and dropping it takes the operation off the memory by force.

#![allow(unsafe_code)]

use std::borrow::Cow;
use std::marker::PhantomData;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::sealed::{Lend, Seal};
use crate::Buffer;
use crate::portals::direct::LONGEST;

/// What a request can own while its operation runs: a [`Buffer`], or a `Vec` of plain values.
///
/// A `Vec` stands for its elements, not its spare capacity, and keeps its length. A `Buffer` is
/// registered with the adapter once, and a `Vec` for each long message.
pub trait Memory: Lend {}

pub(super) mod sealed {
    use super::{Buffer, Cow};

    /// Only this layer can make one, and so call [`Lend`]'s methods.
    pub struct Seal(pub(in crate::message) ());

    pub trait Lend {
        /// The bytes, which stay where they are while `self` is moved and not used.
        fn view(&mut self, seal: Seal) -> Cow<'_, Buffer>;

        fn byte_length(&self) -> usize;

        /// What keeps them there, if anything can.
        fn keep(self, seal: Seal) -> Option<Box<dyn Send>>;
    }
}

impl Memory for Buffer {}

impl Lend for Buffer {
    #[inline(always)]
    fn view(&mut self, _: Seal) -> Cow<'_, Buffer> {
        match self.contiguous().filter(|_| self.len() <= LONGEST) {
            // A clone would cost a locked instruction, and only a long buffer's registration is worth it.
            // SAFETY: the request keeps the buffer, and so its memory, until the operation has ended.
            Some(start) => Cow::Owned(unsafe { Buffer::from_raw_parts(start, self.len()) }),
            None => Cow::Borrowed(self),
        }
    }

    #[inline(always)]
    fn byte_length(&self) -> usize {
        self.len()
    }

    fn keep(self, _: Seal) -> Option<Box<dyn Send>> {
        Some(Box::new(self))
    }
}

impl<T: FromBytes + IntoBytes + Copy + Send + 'static> Memory for Vec<T> {}

impl<T: FromBytes + IntoBytes + Copy + Send + 'static> Lend for Vec<T> {
    #[inline(always)]
    fn view(&mut self, _: Seal) -> Cow<'_, Buffer> {
        let length = self.byte_length();
        // SAFETY: the request that owns the vector leaves it alone until the operation has ended,
        // and any bytes are a valid `T`.
        Cow::Owned(unsafe { Buffer::from_raw_parts(self.as_mut_ptr().cast(), length) })
    }

    #[inline(always)]
    fn byte_length(&self) -> usize {
        self.len() * size_of::<T>()
    }

    fn keep(self, _: Seal) -> Option<Box<dyn Send>> {
        Some(Box::new(self))
    }
}

/// The slice of a blocking call.
pub(super) struct Borrowed<'a>(Buffer, PhantomData<&'a mut [u8]>);

impl<'a> Borrowed<'a> {
    /// For a send, which only reads it.
    #[inline]
    pub(super) fn source<T: IntoBytes + Immutable>(values: &'a [T]) -> Self {
        // SAFETY: the borrow outlasts the request, and the operation leaves the memory before that is gone.
        Self(
            unsafe { Buffer::from_raw_parts(values.as_ptr().cast_mut().cast(), size_of_val(values)) },
            PhantomData,
        )
    }

    #[inline]
    pub(super) fn target<T: FromBytes + IntoBytes>(values: &'a mut [T]) -> Self {
        let length = size_of_val(values);
        // SAFETY: as for a source, and any bytes are a valid `T`.
        Self(unsafe { Buffer::from_raw_parts(values.as_mut_ptr().cast(), length) }, PhantomData)
    }
}

impl Memory for Borrowed<'_> {}

impl Lend for Borrowed<'_> {
    #[inline(always)]
    fn view(&mut self, _: Seal) -> Cow<'_, Buffer> {
        Cow::Borrowed(&self.0)
    }

    #[inline(always)]
    fn byte_length(&self) -> usize {
        self.0.len()
    }

    fn keep(self, _: Seal) -> Option<Box<dyn Send>> {
        None
    }
}
