//! The memory of an operation. This is the only `unsafe` of the message layer.
//!
//! An operation works on a [`Buffer`] that points into its memory, and holds no reference. The
//! memory lies in the operation's [`Request`](super::Request), where nobody can reach it until the
//! operation has ended. If the request is dropped first, the service keeps the memory, and if it is
//! forgotten, so is the memory. A [`Borrowed`] slice can be neither kept nor leaked, so its request
//! never leaves the blocking call, and dropping it takes the operation off the memory by force.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::mem::ManuallyDrop;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::sealed::{Lend, Seal};
use crate::Buffer;
use crate::fabric::Hold;
use crate::portals::direct::LONGEST;

/// What a request can own while its operation runs: a [`Buffer`], or a `Vec` of plain values.
///
/// A `Vec` stands for its elements, not its spare capacity, and keeps its length. A `Buffer` is
/// registered with the adapter once, and a `Vec` for each long message. It cannot be implemented
/// outside this crate.
pub trait Memory: Lend {}

pub(super) mod sealed {
    use super::Buffer;

    /// Only this layer can make one, and so call [`Lend`]'s methods.
    #[derive(Debug)]
    pub struct Seal(pub(in crate::message) ());

    pub trait Lend {
        /// What keeps the bytes where they are. It fits two registers.
        type Keeper: Send + 'static;

        /// Whether that outlasts the call that it was made in.
        const CAN_BE_KEPT: bool = true;
        /// The bytes, which stay where they are while `self` is moved and not used.
        fn view(&mut self, seal: Seal) -> Buffer;

        /// The same, unless that would take a share in them.
        #[inline(always)]
        fn short_view(&mut self, seal: Seal) -> Option<Buffer> {
            Some(self.view(seal))
        }

        fn byte_length(&self) -> usize;

        fn keep(self, seal: Seal) -> Self::Keeper;
    }
}

impl Memory for Buffer {}

impl Lend for Buffer {
    type Keeper = Hold;

    #[inline(always)]
    fn view(&mut self, _: Seal) -> Buffer {
        self.short_view(Seal(())).unwrap_or_else(|| self.clone())
    }

    /// A clone would cost a locked instruction, and only a long buffer's registration is worth it.
    #[inline(always)]
    fn short_view(&mut self, _: Seal) -> Option<Buffer> {
        let start = self.contiguous().filter(|_| self.len() <= LONGEST)?;
        // SAFETY: the request keeps the buffer, and so its memory, until the operation has ended.
        Some(unsafe { Buffer::from_raw_parts(start, self.len()) })
    }

    #[inline(always)]
    fn byte_length(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn keep(self, _: Seal) -> Hold {
        self.into_hold()
    }
}

impl<T: FromBytes + IntoBytes + Copy + Send + 'static> Memory for Vec<T> {}

impl<T: FromBytes + IntoBytes + Copy + Send + 'static> Lend for Vec<T> {
    type Keeper = Storage<T>;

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

    #[inline(always)]
    fn keep(self, _: Seal) -> Storage<T> {
        let mut vector = ManuallyDrop::new(self);
        Storage { start: vector.as_mut_ptr(), capacity: vector.capacity() }
    }
}

/// The allocation of a vector whose elements need no dropping.
#[derive(Debug)]
pub struct Storage<T> {
    start: *mut T,
    capacity: usize,
}

// SAFETY: it owns the allocation, as the vector did.
unsafe impl<T: Send> Send for Storage<T> {}

impl<T> Drop for Storage<T> {
    fn drop(&mut self) {
        // SAFETY: the parts are those of a vector that was not dropped.
        drop(unsafe { Vec::from_raw_parts(self.start, 0, self.capacity) });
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

impl Memory for Borrowed<'_> {}

impl Lend for Borrowed<'_> {
    type Keeper = ();

    const CAN_BE_KEPT: bool = false;

    #[inline(always)]
    fn view(&mut self, _: Seal) -> Buffer {
        // SAFETY: the borrow outlasts the request, and the operation leaves the memory before that is gone.
        unsafe { Buffer::from_raw_parts(self.start, self.length) }
    }

    #[inline(always)]
    fn byte_length(&self) -> usize {
        self.length
    }

    #[inline(always)]
    fn keep(self, _: Seal) {}
}
