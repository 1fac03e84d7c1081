//! Memory that transfers read and write.
//!
//! Peers, adapters and the helper thread write it at any time, so there is never a reference
//! into it: bytes are copied in and out. Whatever is in flight holds a clone of its
//! [`Buffer`], so the memory outlives the transfer whatever becomes of the user's own handle.

mod allocation;
mod backing;
mod cache;
mod copy;
mod file;
mod mapping;
mod monitor;
mod racing;
mod registrar;
mod registration;

use std::sync::Arc;
use std::{fmt, ptr};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::allocation::Allocation;
use self::backing::{Backing, Hold};
pub(crate) use self::copy::order_stores;
pub(crate) use self::file::create_file;
pub use self::monitor::check_watching;
pub(crate) use self::monitor::is_monitor;
#[cfg(feature = "sim")]
pub(crate) use self::racing::ON_COPY;
pub(crate) use self::racing::note_copy;
pub(crate) use self::registrar::{Registrar, Role};
pub(crate) use self::registration::{Exposed, Pinned, Registered};
use crate::Result;
use crate::error::error;

/// Memory that operations send from and land in. Clones and [slices](Self::slice) share it.
///
/// It is read and written by copying, since a peer may write it at any moment. Bytes that are
/// read during such a write may be old or new; an aligned word of up to eight bytes is never torn.
/// An event or a counter says when a transfer is over.
///
/// ```
/// let buffer = portcullis::Buffer::zeroed(16)?;
/// buffer.set(8, 7_u64)?;
/// assert_eq!(buffer.to_vec::<u64>(), [0, 7]);
/// # Ok::<(), portcullis::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Buffer {
    /// An address, or for gathered memory an offset into its parts.
    start: usize,
    length: usize,
    hold: Hold,
}

/// Contiguous buffers that are not empty, each with the offset at which it ends.
struct Parts(Vec<(usize, Buffer)>);

impl Parts {
    fn each(&self, first: usize, length: usize, mut visit: impl FnMut(&Buffer, usize, usize, usize)) {
        let mut done = 0;
        for (end, part) in &self.0[self.0.partition_point(|(end, _)| *end <= first)..] {
            if done == length {
                break;
            }
            let left = end - (first + done);
            let count = left.min(length - done);
            visit(part, part.length - left, done, count);
            done += count;
        }
    }

    fn address_of(&self, offset: usize) -> usize {
        let holder = self.0.get(self.0.partition_point(|(end, _)| *end <= offset)).or(self.0.last());
        holder.map_or(0, |(end, part)| part.start.wrapping_add(offset - (end - part.length)))
    }
}

impl Buffer {
    /// A buffer of no bytes.
    pub const fn empty() -> Self {
        Self { start: 0, length: 0, hold: Hold::new(Backing::Foreign) }
    }

    /// Allocates `length` zero bytes. They are registered with the adapter once, when first needed.
    ///
    /// # Errors
    ///
    /// [`System`](crate::ErrorKind::System) if there is not that much memory.
    pub fn zeroed(length: usize) -> Result<Self> {
        Ok(Self::owning(Allocation::zeroed(length)?, length))
    }

    /// Allocates a copy of `values`.
    ///
    /// # Errors
    ///
    /// As for [`Self::zeroed`].
    pub fn from_slice<T: IntoBytes + Immutable>(values: &[T]) -> Result<Self> {
        let buffer = Self::zeroed(size_of_val(values))?;
        buffer.copy_in(0, values.as_bytes());
        Ok(buffer)
    }

    /// Wraps memory that the caller owns. It may be unmapped or remapped between
    /// transfers. A null `start` and a length of `usize::MAX` cover all of memory,
    /// with addresses as offsets.
    ///
    /// # Safety
    ///
    /// Every byte that an operation or a call touches must be valid for that access, and free of
    /// conflicting references, until the operation has completed.
    #[inline]
    pub unsafe fn from_raw_parts(start: *mut u8, length: usize) -> Self {
        Self { start: start.expose_provenance(), length, hold: Hold::new(Backing::Foreign) }
    }

    /// Joins buffers end to end without copying them: an I/O vector.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if their lengths add up to more than `usize::MAX`.
    pub fn gather(buffers: impl IntoIterator<Item = Buffer>) -> Result<Self> {
        let (mut parts, mut length) = (Vec::new(), 0_usize);
        for buffer in buffers.into_iter().filter(|buffer| !buffer.is_empty()) {
            length
                .checked_add(buffer.length)
                .ok_or_else(|| error!(InvalidArgument, "the I/O vector is too long"))?;
            buffer.each_part(0, buffer.length, |part, offset, _, count| {
                length += count;
                parts.push((length, part.part(offset, count)));
            });
        }
        Ok(Self { start: 0, length, hold: Hold::new(Backing::Gathered(Arc::new(Parts(parts)))) })
    }

    /// Its length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether it has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// The `length` bytes from `offset` on, as a buffer that shares them.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if they are out of bounds.
    pub fn slice(&self, offset: usize, length: usize) -> Result<Self> {
        self.check(offset, length).map(|()| self.part(offset, length))
    }

    /// Fills `values` from byte `offset` on.
    ///
    /// # Errors
    ///
    /// As for [`Self::slice`].
    #[inline]
    pub fn read<T: FromBytes + IntoBytes>(&self, offset: usize, values: &mut [T]) -> Result<()> {
        self.check(offset, size_of_val(values))?;
        self.copy_out(offset, values.as_mut_bytes());
        copy::settle(values.as_mut_bytes());
        Ok(())
    }

    /// Stores `values` from byte `offset` on.
    ///
    /// # Errors
    ///
    /// As for [`Self::slice`].
    #[inline]
    pub fn write<T: IntoBytes + Immutable>(&self, offset: usize, values: &[T]) -> Result<()> {
        self.check(offset, size_of_val(values)).map(|()| self.copy_in(offset, values.as_bytes()))
    }

    /// The value at byte `offset`.
    ///
    /// # Errors
    ///
    /// As for [`Self::slice`].
    #[inline]
    pub fn get<T: FromBytes + IntoBytes>(&self, offset: usize) -> Result<T> {
        let mut value = T::new_zeroed();
        self.read(offset, std::slice::from_mut(&mut value)).map(|()| value)
    }

    /// Stores one value at byte `offset`.
    ///
    /// # Errors
    ///
    /// As for [`Self::slice`].
    #[inline]
    pub fn set<T: IntoBytes + Immutable>(&self, offset: usize, value: T) -> Result<()> {
        self.write(offset, &[value])
    }

    /// A copy of as many whole values as it holds.
    pub fn to_vec<T: FromBytes + IntoBytes>(&self) -> Vec<T> {
        let count = self.length.checked_div(size_of::<T>()).unwrap_or(0);
        let mut values: Vec<T> = std::iter::repeat_with(T::new_zeroed).take(count).collect();
        self.copy_out(0, values.as_mut_bytes());
        copy::settle(values.as_mut_bytes());
        values
    }

    /// The offset of `address` in this buffer, if it lies there. This turns an
    /// [`Event::address`](crate::portals::Event::address) into something to [`read`](Self::read).
    pub fn offset_of(&self, address: usize) -> Option<usize> {
        let mut found = None;
        self.each_part(0, self.length, |part, offset, done, count| {
            let inside = address.checked_sub(part.start + offset).filter(|&inside| inside < count);
            found = found.or(inside.map(|inside| done + inside));
        });
        found
    }

    #[inline]
    pub(crate) fn check(&self, offset: usize, length: usize) -> Result<()> {
        if self.covers(offset, length) { Ok(()) } else { Err(out_of_bounds(offset, length, self.length)) }
    }

    #[inline]
    pub(crate) fn covers(&self, offset: usize, length: usize) -> bool {
        offset.checked_add(length).is_some_and(|end| end <= self.length)
    }

    /// As [`Self::slice`], for bounds that have been checked.
    #[inline]
    pub(crate) fn part(&self, offset: usize, length: usize) -> Self {
        assert!(self.covers(offset, length));
        Self { start: self.start.wrapping_add(offset), length, hold: self.hold.clone() }
    }

    /// Zero bytes on the heap, for the library's own bounded needs.
    pub(crate) fn scratch(length: usize) -> Self {
        if length == 0 { Self::empty() } else { Self::owning(Allocation::on_heap(length), length) }
    }

    /// A copy of `prefix`, and then of its bytes as they are now.
    pub(crate) fn snapshot(&self, prefix: &[u8]) -> Self {
        let copy = Self::scratch(prefix.len() + self.length);
        copy.copy_in(0, prefix);
        copy.copy_range(prefix.len(), self, 0, self.length);
        copy
    }

    fn owning(allocation: Allocation, length: usize) -> Self {
        Self {
            start: allocation.address(),
            length,
            hold: Hold::new(Backing::Allocated(Arc::new(allocation))),
        }
    }

    /// Where its bytes start, unless it is gathered.
    #[inline]
    pub(crate) fn contiguous(&self) -> Option<*mut u8> {
        (!matches!(self.hold.backing(), Backing::Gathered(_)))
            .then(|| ptr::with_exposed_provenance_mut(self.start))
    }

    /// Whether the library has allocated its memory, in one piece.
    #[inline]
    pub(crate) fn is_allocated(&self) -> bool {
        matches!(self.hold.backing(), Backing::Allocated(_))
    }

    /// Its contiguous pieces, in order.
    pub(crate) fn pieces(&self) -> Vec<Self> {
        let mut pieces = Vec::new();
        self.each_part(0, self.length, |part, offset, _, count| pieces.push(part.part(offset, count)));
        pieces
    }

    /// For each run of bytes that it shares with `other`, where that starts in each of the two.
    pub(crate) fn overlaps(&self, other: &Self) -> Vec<[usize; 2]> {
        let runs = |buffer: &Self| {
            let mut runs = Vec::new();
            buffer.each_part(0, buffer.length, |part, offset, done, count| {
                runs.push((part.address_of(offset), part.address_of(offset + count), done));
            });
            runs.sort_unstable();
            runs
        };
        let (theirs, mut passed, mut found) = (runs(other), 0, Vec::new());
        for (start, end, place) in runs(self) {
            passed += theirs[passed..].iter().take_while(|their| their.1 <= start).count();
            for &(their_start, their_end, their_place) in theirs[passed..].iter().take_while(|it| it.0 < end)
            {
                let first = start.max(their_start);
                if first < end.min(their_end) {
                    found.push([place + first - start, their_place + first - their_start]);
                }
            }
        }
        found
    }

    /// The contiguous piece that holds the byte at `offset`, and that byte's offset there.
    pub(crate) fn piece_at(&self, offset: usize) -> (Self, usize) {
        let Backing::Gathered(parts) = self.hold.backing() else { return (self.clone(), offset) };
        let (end, part) = &parts.0[parts.0.partition_point(|(end, _)| *end <= self.start + offset)];
        let start = end - part.length;
        let (from, to) = (start.max(self.start), (*end).min(self.start + self.length));
        (part.part(from - start, to - from), self.start + offset - from)
    }

    /// How many contiguous pieces it has.
    pub(crate) fn piece_count(&self) -> usize {
        let Backing::Gathered(parts) = self.hold.backing() else { return 1 };
        let ending_before = |offset| parts.0.partition_point(|(end, _)| *end < offset);
        ending_before(self.start + self.length.max(1)) + 1 - ending_before(self.start + 1)
    }

    /// How many contiguous pieces it was gathered from.
    pub(crate) fn part_count(&self) -> usize {
        if let Backing::Gathered(parts) = self.hold.backing() { parts.0.len() } else { 1 }
    }

    /// The address of the byte at `offset`, which may be past the end.
    #[inline(always)]
    pub(crate) fn address_of(&self, offset: usize) -> usize {
        let offset = self.start.wrapping_add(offset);
        if let Backing::Gathered(parts) = self.hold.backing() { parts.address_of(offset) } else { offset }
    }

    /// Visits the contiguous pieces of a range, giving each one's buffer, the offset there, the
    /// bytes visited before it, and its length.
    fn each_part(&self, offset: usize, length: usize, mut visit: impl FnMut(&Buffer, usize, usize, usize)) {
        match self.hold.backing() {
            Backing::Gathered(parts) => parts.each(self.start + offset, length, visit),
            _ => visit(self, offset, 0, length),
        }
    }
}

#[cold]
fn out_of_bounds(offset: usize, length: usize, size: usize) -> crate::Error {
    error!(InvalidArgument, "{length} bytes at offset {offset} are out of bounds: the buffer has {size}")
}

impl fmt::Debug for Buffer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Buffer({} bytes)", self.length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gathered_buffers_read_and_write_across_their_parts() {
        let whole = Buffer::from_slice(&[0_u8, 1, 2, 3, 4, 5, 6, 7]).unwrap();
        let pieces = [(6, 2), (3, 0), (0, 3)].map(|(offset, length)| whole.slice(offset, length).unwrap());
        let gathered = Buffer::gather(pieces).unwrap().slice(1, 4).unwrap();
        assert_eq!(gathered.to_vec::<u8>(), [7, 0, 1, 2]);
        gathered.write(0, &[9_u8, 8]).unwrap();
        assert_eq!(whole.to_vec::<u8>(), [8, 1, 2, 3, 4, 5, 6, 9]);
        assert_eq!(gathered.address_of(2), whole.address_of(1));
        assert_eq!(gathered.offset_of(whole.address_of(1)), Some(2));
        assert_eq!(gathered.offset_of(whole.address_of(4)), None);
    }

    #[test]
    fn a_range_is_copied_between_buffers_that_are_cut_differently() {
        let cut = |whole: &Buffer, at| Buffer::gather([whole.part(0, at), whole.part(at, 8 - at)]).unwrap();
        let source = Buffer::from_slice(&[1_u8, 2, 3, 4, 5, 6, 7, 8]).unwrap();
        for (source_cut, target_cut) in (0..81).map(|case| (case / 9, case % 9)) {
            let target = Buffer::zeroed(8).unwrap();
            cut(&target, target_cut).copy_range(1, &cut(&source, source_cut), 2, 5);
            assert_eq!(target.to_vec::<u8>(), [0, 3, 4, 5, 6, 7, 0, 0], "{source_cut}, {target_cut}");
        }
    }

    #[test]
    fn an_access_out_of_bounds_names_the_bounds() {
        let buffer = Buffer::zeroed(8).unwrap();
        let error = buffer.get::<u64>(1).unwrap_err();
        assert_eq!(error.to_string(), "8 bytes at offset 1 are out of bounds: the buffer has 8");
        assert!(buffer.slice(usize::MAX, 2).is_err());
    }
}
