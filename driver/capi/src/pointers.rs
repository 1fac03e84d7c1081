//! Pointers that come from the caller, who promises that each is null or valid for what the header
//! says of it. They are not references, because C lets an input and an output be the same object.

use std::slice;

use crate::refusal::{Outcome, Refusal, invalid};

/// Something to read, or the first of several.
#[repr(transparent)]
pub struct In<T>(*const T);

/// Room for a result, or the first of several.
#[repr(transparent)]
pub struct Out<T>(*mut T);

/// Room that is known to be there. A call takes it before doing anything that it would have to undo.
pub struct Place<T>(*mut T);

#[cold]
fn null(name: &str) -> Refusal {
    invalid!("`{name}` is a null pointer")
}

impl<T: Copy> In<T> {
    /// # Safety
    ///
    /// `pointer` must be null, or valid for all that is read through it.
    pub unsafe fn new(pointer: *const T) -> Self {
        Self(pointer)
    }

    #[inline]
    pub fn optional(&self) -> Option<&T> {
        // SAFETY: the caller's promise.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    pub fn get(&self, name: &str) -> Outcome<&T> {
        self.optional().ok_or_else(|| null(name))
    }

    /// # Safety
    ///
    /// `count` must be the number of elements that the caller promised.
    #[inline]
    pub unsafe fn array(&self, count: usize, name: &str) -> Outcome<&[T]> {
        if count == 0 || count > u32::MAX as usize {
            return Err(invalid!("`{name}` cannot have {} elements", { count }));
        }
        // SAFETY: the pointer is not null, and the rest is the caller's promise.
        self.get(name).map(|_| unsafe { slice::from_raw_parts(self.0, count) })
    }
}

impl<T> Out<T> {
    #[inline]
    pub fn optional(self) -> Option<Place<T>> {
        (!self.0.is_null()).then_some(Place(self.0))
    }

    #[inline]
    pub fn place(self, name: &str) -> Outcome<Place<T>> {
        self.optional().ok_or_else(|| null(name))
    }
}

impl<T> Place<T> {
    #[inline]
    pub fn set(&self, value: T) {
        // SAFETY: the caller's promise.
        unsafe { self.0.write(value) }
    }

    /// # Safety
    ///
    /// There must be no more values than the caller promised room for.
    pub unsafe fn set_all(self, values: impl Iterator<Item = T>) {
        // SAFETY: each is within the array.
        values.enumerate().for_each(|(index, value)| unsafe { self.0.add(index).write(value) });
    }
}

/// Lets `call` see `items` as a slice, which takes no allocation if they are few.
#[inline(always)]
pub fn with_slice<T: Copy, R>(count: usize, item: impl Fn(usize) -> T, call: impl FnOnce(&[T]) -> R) -> R {
    const FEW: usize = 4;
    let (mut few, many);
    call(if count <= FEW {
        few = [item(0); FEW];
        (1..count).for_each(|index| few[index] = item(index));
        &few[..count]
    } else {
        many = (0..count).map(item).collect::<Vec<_>>();
        &many
    })
}
