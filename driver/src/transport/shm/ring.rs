//! A queue of frames in shared memory, with one writer and one reader.
//!
//! A record starts on a cache line with a word that holds its length, its kind and the number of
//! the lap. The reader polls that word, so a small frame costs one cache miss and there is no
//! shared index on the hot path. The word is stored last: a writer that dies half-way leaves
//! nothing that the reader can see.
//!
//! Old payload could pass for such a word, so the writer clears the next one ahead of each record,
//! but only within a lap of having written a record of several lines.

use std::slice;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sync::AtomicU64;
use crate::transport::MAX_FRAME;

pub(super) const NARROW_RING: usize = 128 << 10;

/// This is twice a core's own cache, so what the writer comes round to has left the reader's. A long copy then takes
/// a third of the time.
pub(super) const WIDE_RING: usize = 2 << 20;

const LINE: usize = 64;
const WORD: usize = size_of::<u64>();

/// How far ahead the writer asks for lines: beyond the one that the reader spins on.
const RECORDS_AHEAD: usize = 4;
const FURTHEST_AHEAD: usize = 2 << 10;

/// How much of a record its reader asks for as soon as it sees it.
const READ_AHEAD: usize = 512;

/// The kind of the record that fills the end of a lap.
const PADDING: u8 = 0;

/// The shared part. All zeroes is an empty ring.
#[derive(Clone, Copy)]
pub(super) struct Ring<'a> {
    /// Their number is a power of two.
    words: &'a [AtomicU64],
    /// The position up to which the reader is done.
    consumed: &'a AtomicU64,
}

impl<'a> Ring<'a> {
    /// # Safety
    ///
    /// `words` must be as long as a [narrow](NARROW_RING) or a [wide](WIDE_RING) ring.
    #[inline(always)]
    pub(super) unsafe fn new(words: &'a [AtomicU64], consumed: &'a AtomicU64) -> Self {
        Self { words, consumed }
    }

    #[inline(always)]
    fn capacity(self) -> usize {
        size_of_val(self.words)
    }

    #[inline(always)]
    fn offset(self, position: usize) -> usize {
        position & (self.capacity() - 1)
    }

    /// Where the next lap starts.
    fn end(self, position: usize) -> usize {
        position - self.offset(position) + self.capacity()
    }

    #[inline(always)]
    fn word(self, position: usize) -> &'a AtomicU64 {
        // SAFETY: an offset is below the capacity.
        unsafe { self.words.get_unchecked(self.offset(position) / WORD) }
    }

    #[inline(always)]
    fn body(self, position: usize) -> *mut u8 {
        self.words.as_ptr().cast::<u8>().cast_mut().wrapping_add(self.offset(position) + WORD)
    }
}

/// The upper half of a record's word. It is never zero.
#[inline]
fn stamp(position: usize) -> u32 {
    (position / NARROW_RING) as u32 | 1 << 31
}

#[inline]
fn record_word(position: usize, kind: u8, length: usize) -> u64 {
    u64::from(stamp(position)) << 32 | u64::from(kind) << 16 | length as u64
}

#[inline]
fn record_size(length: usize) -> usize {
    (WORD + length + LINE - 1) & !(LINE - 1)
}

/// Asks for a word's line now, with the given x86-64 instruction, so that a later use does not wait for it.
macro_rules! prefetch {
    ($instruction:literal, $word:expr) => {{
        let _word: &AtomicU64 = $word;
        // SAFETY: a prefetch changes nothing that a program can see.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::asm!(concat!($instruction, " [{}]"), in(reg) _word, options(nostack, preserves_flags, readonly))
        }
    }};
}

/// Takes a line from the reader's cache.
#[inline(always)]
fn prefetch_for_writing(word: &AtomicU64) {
    prefetch!("prefetchw", word)
}

/// The writer's private state.
#[derive(Default)]
pub(super) struct Writer {
    position: usize,
    /// A record may end before this position without wrapping or looking at the reader.
    limit: usize,
    /// Lines before this position may start with old payload.
    dirty_until: usize,
}

impl Writer {
    /// Lets `fill` write a frame in place, and publishes it. `false` means that the ring is full.
    #[inline(always)]
    pub(super) fn write(
        &mut self,
        ring: Ring<'_>,
        kind: u8,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        assert!(length <= MAX_FRAME);
        let size = record_size(length);
        if self.position + size > self.limit && !self.make_room(ring, size) {
            return false;
        }
        let (start, end) = (self.position, self.position + size);
        // SAFETY: the record ends within the lap, and the reader is done with its lines.
        fill(unsafe { slice::from_raw_parts_mut(ring.body(start), length) });
        if end < self.dirty_until {
            ring.word(end).store(0, Relaxed);
        }
        ring.word(start).store(record_word(start, kind, length), Release);
        self.position = end;
        if size > LINE {
            self.dirty_until = end + ring.capacity();
            self.look_ahead(ring, size);
        } else if end + RECORDS_AHEAD * LINE < self.limit {
            prefetch_for_writing(ring.word(end + RECORDS_AHEAD * LINE));
        }
        true
    }

    /// Asks for the lines of a later record, taking it to be as long as the latest.
    #[inline(never)]
    fn look_ahead(&self, ring: Ring<'_>, size: usize) {
        let first = self.position + (RECORDS_AHEAD * size).min(FURTHEST_AHEAD);
        let end = (first + size.min(FURTHEST_AHEAD)).min(self.limit);
        (first..end).step_by(LINE).for_each(|position| prefetch_for_writing(ring.word(position)));
    }

    #[cold]
    fn make_room(&mut self, ring: Ring<'_>, size: usize) -> bool {
        // One line is kept back, for clearing ahead.
        let free_until = (ring.consumed.load(Acquire) as usize).min(self.position) + ring.capacity() - LINE;
        let mut lap_end = ring.end(self.position);
        if self.position + size > lap_end {
            if lap_end + size > free_until {
                return false;
            }
            ring.word(self.position).store(record_word(self.position, PADDING, 0), Release);
            self.position = lap_end;
            lap_end += ring.capacity();
            self.dirty_until = lap_end;
        }
        self.limit = free_until.min(lap_end);
        self.position + size <= self.limit
    }

    /// Asks for the line of the next record, which the reader may be spinning on.
    #[inline(always)]
    pub(super) fn prepare(&self, ring: Ring<'_>) {
        prefetch_for_writing(ring.word(self.position));
    }

    /// The position after the latest record, if the reader has yet to get there.
    pub(super) fn unread_until(&self, ring: Ring<'_>) -> Option<usize> {
        (ring.consumed.load(Relaxed) != self.position as u64).then_some(self.position)
    }
}

/// A record whose length is impossible.
#[derive(Debug)]
pub(super) struct Corrupt;

/// The reader's private state.
#[derive(Clone, Copy, Default)]
pub(super) struct Reader {
    position: usize,
    /// The end of the latest record of several lines.
    after_long: usize,
}

impl Reader {
    /// Whether a record is waiting.
    #[inline]
    pub(super) fn has_record(&self, ring: Ring<'_>) -> bool {
        (ring.word(self.position).load(Relaxed) >> 32) as u32 == stamp(self.position)
    }

    /// The next frame's kind and bytes, which stay as they are until [`Self::release`].
    #[inline(always)]
    pub(super) fn read<'a>(&mut self, ring: Ring<'a>) -> Result<Option<(u8, &'a [u8])>, Corrupt> {
        loop {
            let start = self.position;
            let word = ring.word(start).load(Acquire);
            if (word >> 32) as u32 != stamp(start) {
                if start == self.after_long {
                    // The next is likely as long. Its second line then travels with its first, and not after it.
                    prefetch!("prefetcht0", ring.word(start + LINE));
                }
                return Ok(None);
            }
            let (kind, length) = ((word >> 16) as u8, usize::from(word as u16));
            if kind == PADDING {
                self.position = ring.end(start);
                continue;
            }
            if ring.offset(start) + record_size(length) > ring.capacity() {
                return Err(Corrupt);
            }
            self.position += record_size(length);
            // The next poll looks there, and its line can travel while this frame is handled.
            prefetch!("prefetcht0", ring.word(self.position));
            if length > LINE - WORD {
                self.after_long = self.position;
                let own = start + LINE..self.position.min(start + READ_AHEAD);
                own.step_by(LINE).for_each(|position| prefetch!("prefetcht0", ring.word(position)));
            }
            // SAFETY: the record ends within the ring, and the writer leaves it alone until it is released.
            return Ok(Some((kind, unsafe { slice::from_raw_parts(ring.body(start), length) })));
        }
    }

    /// Gives the frames read so far back to the writer.
    #[inline]
    pub(super) fn release(&self, ring: Ring<'_>) {
        ring.consumed.store(self.position as u64, Release);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    fn with_ring(capacity: usize, test: impl FnOnce(Ring<'_>)) {
        let words = Vec::from_iter((0..capacity / WORD).map(|_| AtomicU64::new(0)));
        let consumed = AtomicU64::new(0);
        // SAFETY: the tests give one of the two capacities.
        test(unsafe { Ring::new(&words, &consumed) });
    }

    #[test]
    fn frames_come_out_as_they_went_in_even_when_payload_looks_like_the_next_lap() {
        [NARROW_RING, WIDE_RING].into_iter().for_each(|capacity| with_ring(capacity, pass_frames));
    }

    fn pass_frames(ring: Ring<'_>) {
        let (mut writer, mut reader) = (Writer::default(), Reader::default());
        let (mut random, mut model) = (fastrand::Rng::with_seed(1), VecDeque::new());
        for round in 0..2000 {
            // Long runs of one-line frames let the clearing lapse.
            let longest = if round / 200 % 2 == 0 { MAX_FRAME } else { LINE - WORD };
            for _ in 0..random.usize(..60) {
                let lure =
                    record_word(writer.position + ring.capacity() * random.usize(1..3), 1, 0).to_ne_bytes();
                let frame: Vec<u8> = lure.into_iter().cycle().take(random.usize(..=longest)).collect();
                if writer.write(ring, 1, frame.len(), |bytes| bytes.copy_from_slice(&frame)) {
                    model.push_back(frame);
                } else {
                    assert!(!model.is_empty(), "an empty ring refused a frame");
                }
            }
            for _ in 0..random.usize(..80) {
                let frame = reader.read(ring).unwrap().map(|(_, bytes)| bytes.to_vec());
                assert_eq!(frame, model.pop_front());
                reader.release(ring);
            }
        }
    }

    #[test]
    fn a_record_that_runs_past_the_end_is_refused() {
        with_ring(NARROW_RING, |ring| {
            let position = NARROW_RING - LINE;
            ring.word(position).store(record_word(position, 1, LINE), Relaxed);
            assert!(Reader { position, ..Reader::default() }.read(ring).is_err());
        });
    }
}
