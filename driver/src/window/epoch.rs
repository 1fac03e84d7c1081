//! What an origin may do while an epoch is open, and the checks that keep bad input at home.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Window;
use super::atomic::Update;
use super::members::Part;
use super::transfer::Place;
use crate::error::error;
use crate::portals::{Datatype, Element, Operation};
use crate::{Buffer, Error, Rank, Result};

bitflags::bitflags! {
    /// What a caller promises, so that a synchronisation can save traffic. They are MPI's.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Assertions: u32 {
        /// For a post and all its starts alike: the program has itself made sure that the post
        /// comes first. For a lock: no other rank holds or wants one that conflicts.
        const NO_CHECK = 1;
        /// For a fence, on every member alike: no operation was started since the last one.
        const NO_PRECEDE = 2;
        /// For a fence, on every member alike: none will be started before the next one.
        const NO_SUCCEED = 4;
    }
}

impl Assertions {
    #[inline]
    pub(super) fn check(self, meaningful: Self, call: &str) -> Result<()> {
        if meaningful.contains(self) { Ok(()) } else { Err(self.difference(meaningful).refusal(call)) }
    }

    #[cold]
    fn refusal(self, call: &str) -> Error {
        error!(InvalidArgument, "{call} does not take {self:?}")
    }
}

/// The targets that an epoch reaches.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Scope {
    Nobody,
    One(Rank),
    /// Those that the window was started on.
    Started,
    Everyone,
}

/// The right to access some members' memory. [`Access`](super::Access), [`Fence`](super::Fence)
/// and [`Lock`](super::Lock) dereference to it, so nothing can be accessed once they have ended.
///
/// An operation has taken effect when its epoch has ended, or been flushed. Until then, only
/// atomics are ordered, and only those of one origin on one element. Atomics of any operation and
/// type may meet on a word; a put, or a store by the owner, must keep out of that word meanwhile.
///
/// # Errors
///
/// Every method fails with [`InvalidArgument`](crate::ErrorKind::InvalidArgument), and sends nothing,
/// if the target is outside the epoch or the bytes are outside its memory. An atomic also does if
/// its operation is not defined for the type, or an element is not aligned to its size, up to
/// eight bytes, within a whole word of the window. A lost target is
/// [`PeerFailed`](crate::ErrorKind::PeerFailed), here or when the epoch ends.
#[derive(Debug)]
pub struct Epoch<'w> {
    pub(super) window: &'w Window,
    pub(super) scope: Scope,
    has_read: AtomicBool,
    has_written: AtomicBool,
}

impl<'w> Epoch<'w> {
    #[inline]
    pub(super) fn new(window: &'w Window, scope: Scope) -> Self {
        Self { window, scope, has_read: AtomicBool::new(false), has_written: AtomicBool::new(false) }
    }

    /// Whether a put or an atomic has been started in it.
    #[inline]
    pub(super) fn has_written(&self) -> bool {
        self.has_written.load(Relaxed)
    }

    #[inline]
    pub(super) fn is_used(&self) -> bool {
        self.has_written() || self.has_read.load(Relaxed)
    }

    /// Writes `values` from byte `offset` of the target on. They are copied before this returns.
    ///
    /// # Errors
    ///
    /// See [`Epoch`].
    #[inline]
    pub fn put<T: IntoBytes + Immutable>(&self, target: Rank, offset: usize, values: &[T]) -> Result<()> {
        let place = self.place(target, offset, size_of_val(values))?;
        raise(&self.has_written);
        self.window.write(place, values.as_bytes())
    }

    /// As [`Self::put`], with no copy. `source` must stay as it is until the epoch ends or is flushed.
    ///
    /// # Errors
    ///
    /// See [`Epoch`].
    pub fn put_from(&self, target: Rank, offset: usize, source: &Buffer) -> Result<()> {
        let place = self.place(target, offset, source.len())?;
        raise(&self.has_written);
        if source.is_empty() { Ok(()) } else { self.window.write_from(place, source) }
    }

    /// Fills `values` from byte `offset` of the target on, and waits for them.
    ///
    /// # Errors
    ///
    /// See [`Epoch`].
    #[inline]
    pub fn get<T: FromBytes + IntoBytes>(&self, target: Rank, offset: usize, values: &mut [T]) -> Result<()> {
        let place = self.place(target, offset, size_of_val(values))?;
        raise(&self.has_read);
        self.window.read(place, values.as_mut_bytes())
    }

    /// As [`Self::get`], with no copy and no wait. `buffer` is full when the epoch ends or is flushed.
    ///
    /// # Errors
    ///
    /// See [`Epoch`].
    pub fn get_into(&self, target: Rank, offset: usize, buffer: &Buffer) -> Result<()> {
        let place = self.place(target, offset, buffer.len())?;
        raise(&self.has_read);
        if buffer.is_empty() { Ok(()) } else { self.window.read_into(place, buffer) }
    }

    /// Combines `values` into the target's elements, each atomically.
    ///
    /// # Errors
    ///
    /// See [`Epoch`]. The operations that take an operand are refused.
    #[inline]
    pub fn accumulate<T: Element>(
        &self,
        target: Rank,
        offset: usize,
        operation: Operation,
        values: &[T],
    ) -> Result<()> {
        self.atomic(target, offset, update(operation, values, &[]), &mut [])
    }

    /// As [`Self::accumulate`], and waits to replace each of `values` by the element's old value.
    ///
    /// # Errors
    ///
    /// As for [`Self::accumulate`].
    pub fn fetch_and_accumulate<T: Element>(
        &self,
        target: Rank,
        offset: usize,
        operation: Operation,
        values: &mut [T],
    ) -> Result<()> {
        let source = values.to_vec();
        self.atomic(target, offset, update(operation, &source, &[]), values.as_mut_bytes())
    }

    /// Combines `value` into one element atomically, and waits for its old value.
    ///
    /// # Errors
    ///
    /// As for [`Self::accumulate`].
    #[inline]
    pub fn fetch_and_op<T: Element>(
        &self,
        target: Rank,
        offset: usize,
        operation: Operation,
        value: T,
    ) -> Result<T> {
        let mut old = value;
        self.atomic(target, offset, update(operation, &[value], &[]), old.as_mut_bytes()).map(|()| old)
    }

    /// Replaces one element by `new` if it equals `expected`, and waits for its old value.
    ///
    /// # Errors
    ///
    /// See [`Epoch`].
    #[inline]
    pub fn compare_and_swap<T: Element>(
        &self,
        target: Rank,
        offset: usize,
        expected: T,
        new: T,
    ) -> Result<T> {
        let (mut old, new) = (new, [new]);
        let swap = update(Operation::CompareSwap, &new, expected.as_bytes());
        self.atomic(target, offset, swap, old.as_mut_bytes()).map(|()| old)
    }

    #[inline]
    pub(super) fn check_target(&self, target: Rank) -> Result<()> {
        self.window.check_owner()?;
        self.window.check_member(target)?;
        let is_inside = match self.scope {
            Scope::Nobody => false,
            Scope::One(only) => target == only,
            Scope::Started => self.window.targets.contains(target),
            Scope::Everyone => true,
        };
        if is_inside { Ok(()) } else { Err(self.outside(target)) }
    }

    #[cold]
    fn outside(&self, target: Rank) -> Error {
        let reason = match self.scope {
            Scope::One(only) => format!("the lock is on rank {only}"),
            Scope::Nobody => "the last fence, which failed or had NO_SUCCEED, opened none".into(),
            _ => "it was not among the targets of start".into(),
        };
        error!(InvalidArgument, "no epoch is open on rank {target}: {reason}")
    }

    #[inline]
    fn place(&self, target: Rank, offset: usize, length: usize) -> Result<Place> {
        #[cold]
        fn beyond(target: Rank, offset: usize, length: usize, size: usize) -> Error {
            error!(
                InvalidArgument,
                "{length} bytes at offset {offset} are out of bounds: rank {target} has {size} in the window"
            )
        }
        self.check_target(target)?;
        let size = self.window.len_of(target).unwrap_or_default();
        if offset.checked_add(length).is_none_or(|end| end > size) {
            return Err(beyond(target, offset, length, size));
        }
        Ok(Place { target, part: Part::Data, offset })
    }

    #[inline]
    fn atomic(&self, target: Rank, offset: usize, update: Update<'_>, old: &mut [u8]) -> Result<()> {
        let Update { operation, datatype, source, operand } = update;
        let place = self.place(target, offset, source.len())?;
        let start = self.window.members.remote(target, Part::Data, 0).address as usize;
        let end = start + self.window.len_of(target).unwrap_or_default();
        let (first, last) = (start + offset, start + offset + source.len());
        let problem = if operation == Operation::Average {
            "only a group's reductions take an average"
        } else if !operation.accepts(datatype) {
            "it is not defined for that type"
        } else if operation.takes_operand() && operand.is_empty() {
            "it needs an operand; use compare_and_swap"
        } else if source.is_empty() {
            return Ok(());
        } else if !first.is_multiple_of(datatype.size().min(8)) {
            "the element is misaligned"
        } else if first - first % 8 < start || last.next_multiple_of(8) > end {
            "the aligned 8 bytes around an element must all be in the window"
        } else {
            raise(&self.has_written);
            return self.window.update(place, update, old);
        };
        Err(refuse_atomic((operation, datatype), target, offset, problem))
    }
}

#[cold]
fn refuse_atomic(
    (operation, datatype): (Operation, Datatype),
    target: Rank,
    offset: usize,
    problem: &str,
) -> Error {
    error!(
        InvalidArgument,
        "cannot do {operation:?} on {datatype:?} at offset {offset} of rank {target}: {problem}"
    )
}

/// Sets a flag. Threads that share the epoch should not fight over its line, so it is stored only once.
#[inline]
fn raise(flag: &AtomicBool) {
    if !flag.load(Relaxed) {
        flag.store(true, Relaxed);
    }
}

#[inline]
fn update<'a, T: Element>(operation: Operation, values: &'a [T], operand: &'a [u8]) -> Update<'a> {
    Update { operation, datatype: T::DATATYPE, source: values.as_bytes(), operand }
}
