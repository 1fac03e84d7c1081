//! What keeps a buffer's memory alive.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::Parts;
use super::allocation::Allocation;

#[derive(Clone, Default)]
pub(super) enum Backing {
    /// Someone else does.
    #[default]
    Foreign,
    Allocated(Arc<Allocation>),
    Gathered(Arc<Parts>),
}

/// A share in a [`Backing`], which is dropped by value.
///
/// Ordinary drop code takes an address, even where it only runs in a panic. That keeps whatever holds a
/// buffer out of registers, and then each move of it is a wide load that waits for narrow stores.
#[derive(Clone, Default)]
pub(super) struct Hold(ManuallyDrop<Backing>);

impl Hold {
    #[inline(always)]
    pub(super) const fn new(backing: Backing) -> Self {
        Self(ManuallyDrop::new(backing))
    }

    #[inline(always)]
    pub(super) fn backing(&self) -> &Backing {
        &self.0
    }
}

impl Drop for Hold {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn release(_: Backing) {}

        if !matches!(*self.0, Backing::Foreign) {
            release(std::mem::take(&mut *self.0));
        }
    }
}
