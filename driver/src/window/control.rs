//! The memory that members synchronise through, which each has beside its data.
//!
//! ```text
//!   0   the lock's word
//!   8   the latch's
//!  64   a counter for each round of a fence
//! 192   for each 64 members, a word of post slots and a word of completion slots
//!       (a group of up to 8 that signals by the processor has a byte of those words for each)
//!       the rank that holds each ticket of the lock, in two bytes
//!       for each member, a byte that is set while it holds or wants the lock, or has abandoned it
//! ```

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::Rank;

pub(super) const LOCK: usize = 0;
pub(super) const LATCH: usize = 8;
const FENCE: usize = 64;
const SLOTS: usize = 192;

/// The most members whose slots can be the bytes of one word.
pub(super) const BYTE_SLOTS: u32 = 8;

/// The low bit of each byte of a word, with the first byte's lowest.
#[inline(always)]
pub(super) fn low_bits(word: u64) -> u64 {
    (u64::from_le(word) & 0x0101_0101_0101_0101).wrapping_mul(0x0102_0408_1020_4080) >> 56
}

/// The two signals that have a slot, of one bit, for each sender.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Slot {
    Post = 0,
    Completion = 1,
}

impl Slot {
    /// Where the word for the members from `64 * index` on lies.
    #[inline]
    pub fn word(self, index: usize) -> usize {
        SLOTS + 16 * index + 8 * self as usize
    }
}

#[inline]
pub(super) fn fence_counter(round: u32) -> usize {
    FENCE + 8 * round as usize
}

#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub members: u32,
}

impl Layout {
    fn tickets(self) -> usize {
        self.members.next_power_of_two() as usize
    }

    pub fn ticket_holder(self, ticket: u64) -> usize {
        Slot::Post.word(self.members.div_ceil(64) as usize) + 2 * (ticket as usize & (self.tickets() - 1))
    }

    pub fn interest(self, member: Rank) -> usize {
        self.ticket_holder(0) + 2 * self.tickets() + member.0 as usize
    }

    /// Whole cache lines, with none shared by the pair that a processor fetches together.
    pub fn len(self) -> usize {
        self.interest(Rank(self.members)).next_multiple_of(128)
    }

    /// How many rounds it takes for word from every member to reach every other.
    #[inline]
    pub fn rounds(self) -> u32 {
        self.members.next_power_of_two().ilog2()
    }

    /// Whom `member` tells in a round, and whom it hears from.
    #[inline]
    pub fn partners(self, member: Rank, round: u32) -> (Rank, Rank) {
        let wrap = |rank: u32| Rank(if rank >= self.members { rank - self.members } else { rank });
        (wrap(member.0 + (1 << round)), wrap(member.0 + self.members - (1 << round)))
    }
}

/// A bit for each member. Only one thread at a time changes it.
pub(super) struct RankSet {
    /// The first word is apart, so that a group of up to 64 runs no loop.
    first: AtomicU64,
    rest: Box<[AtomicU64]>,
}

impl RankSet {
    pub fn new(members: u32) -> Self {
        Self {
            first: AtomicU64::new(0),
            rest: (1..members.div_ceil(64)).map(|_| AtomicU64::new(0)).collect(),
        }
    }

    /// A member's word, and its bit there.
    #[inline]
    pub fn locate(member: Rank) -> (usize, u64) {
        (member.0 as usize / 64, 1 << (member.0 % 64))
    }

    #[inline(always)]
    fn cell(&self, index: usize) -> &AtomicU64 {
        index.checked_sub(1).map_or(&self.first, |index| &self.rest[index])
    }

    #[inline(always)]
    pub fn word(&self, index: usize) -> u64 {
        self.cell(index).load(Relaxed)
    }

    /// How many words it has.
    #[inline(always)]
    pub fn width(&self) -> usize {
        1 + self.rest.len()
    }

    #[inline]
    pub fn contains(&self, member: Rank) -> bool {
        let (index, bit) = Self::locate(member);
        self.word(index) & bit != 0
    }

    /// Flips a member's bit, and says whether it is now set.
    #[inline]
    pub fn flip(&self, member: Rank) -> bool {
        let (index, bit) = Self::locate(member);
        let word = self.word(index) ^ bit;
        self.cell(index).store(word, Relaxed);
        word & bit != 0
    }

    #[inline]
    pub fn flip_all(&self, others: &Self) {
        let flip =
            |word: &AtomicU64, bits: &AtomicU64| word.store(word.load(Relaxed) ^ bits.load(Relaxed), Relaxed);
        flip(&self.first, &others.first);
        self.rest.iter().zip(&others.rest).for_each(|(word, bits)| flip(word, bits));
    }

    #[inline]
    pub fn clear(&self) {
        self.first.store(0, Relaxed);
        self.rest.iter().for_each(|word| word.store(0, Relaxed));
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Rank> {
        ranks_in((0..self.width()).map(|index| self.word(index)))
    }
}

/// The members whose bits are set in `words`.
#[inline]
pub(super) fn ranks_in(mut words: impl Iterator<Item = u64>) -> impl Iterator<Item = Rank> {
    let (mut bits, mut end) = (0_u64, 0);
    std::iter::from_fn(move || {
        while bits == 0 {
            (bits, end) = (words.next()?, end + 64);
        }
        let rank = Rank(end - 64 + bits.trailing_zeros());
        bits &= bits - 1;
        Some(rank)
    })
}

#[cfg(test)]
mod tests {
    use super::super::members::Entry;
    use super::*;

    #[test]
    fn each_byte_slot_stands_for_its_member() {
        for members in 0..=u8::MAX {
            let bytes = std::array::from_fn(|member| members >> member & 1);
            assert_eq!(low_bits(u64::from_ne_bytes(bytes)), members.into());
        }
    }

    #[test]
    fn a_window_keeps_at_most_32_bytes_for_each_member() {
        /// Posts and completions, each as sent and as seen; the origins; the targets.
        const SETS: usize = 6;
        for members in [1, 2, 65, 1024, 1025, 32_769, 65_535] {
            let sets = SETS * 8 * RankSet::new(members).width();
            let total = Layout { members }.len() + sets + size_of::<Entry>() * members as usize;
            assert!(total <= 32 * members as usize + 384, "{total} bytes for {members} members");
        }
    }
}
