//! What a collective is called, what it was called for, and how a control message's three words say both.

use std::fmt;

use crate::Rank;
use crate::node::Words;
use crate::portals::{Datatype, Operation};

/// The most data that rides in the control messages of an exchange.
pub(super) const SHORT: usize = 2 << 10;

const LENGTH_BITS: u32 = 56;

/// The kinds of control message.
pub(super) mod kind {
    pub const BARRIER: u8 = 0;
    /// Its detail is the root's rank in the job.
    pub const BROADCAST: u8 = 1;
    /// Its detail is the operation, and above it the datatype.
    pub const ALLREDUCE: u8 = 2;
    pub const ALLGATHER: u8 = 3;
    /// The collective has failed. Its detail says whether a rank is lost, and its data says why.
    pub const FAILED: u8 = 4;
    /// The sender wants to hear when we leave.
    pub const WATCH: u8 = 5;
    /// The sender waits for us, perhaps because of a [disagreement](crate::collective::disagreement).
    pub const INQUIRY: u8 = 7;
    /// The steps of a [retirement](crate::collective::retirement). The detail of the last two is 1 for yes.
    pub const PROPOSAL: u8 = 8;
    pub const VOTE: u8 = 9;
    pub const OUTCOME: u8 = 10;
}

/// One collective, among all of the job's.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Name {
    pub group: u64,
    /// Counts the group's collectives, and wraps.
    pub number: u32,
}

impl Name {
    pub fn digest(self) -> u64 {
        mix(self.group, self.number.into())
    }
}

/// What all members must agree on.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Call {
    pub kind: u8,
    pub detail: u32,
    pub length: usize,
}

impl Call {
    #[inline]
    pub const fn plain(kind: u8) -> Self {
        Self { kind, detail: 0, length: 0 }
    }

    #[inline]
    pub fn broadcast(root: Rank, length: usize) -> Self {
        Self { kind: kind::BROADCAST, detail: root.0, length }
    }

    #[inline]
    pub fn allreduce(operation: Operation, datatype: Datatype, length: usize) -> Self {
        Self { kind: kind::ALLREDUCE, detail: operation as u32 | (datatype as u32) << 8, length }
    }

    /// How the control messages' data is combined. To a short broadcast, all but the root contribute zeros.
    #[inline]
    pub fn arithmetic(self) -> Option<(Operation, Datatype)> {
        match self.kind {
            kind::BROADCAST => Some((Operation::BitwiseOr, Datatype::U8)),
            kind::ALLREDUCE => {
                Operation::from_code(self.detail as u8).zip(Datatype::from_code((self.detail >> 8) as u8))
            }
            _ => None,
        }
    }

    /// How much of its data rides in each control message.
    #[inline]
    pub fn short_length(self) -> usize {
        if self.length <= SHORT { self.length } else { 0 }
    }

    #[inline]
    pub fn to_words(self, name: Name) -> Words {
        let shape = u64::from(self.kind) << LENGTH_BITS | self.length as u64 & ((1 << LENGTH_BITS) - 1);
        [name.group, u64::from(name.number) | u64::from(self.detail) << 32, shape]
    }

    #[inline]
    pub fn from_words([group, middle, shape]: Words) -> (Name, Self) {
        let (kind, length) = ((shape >> LENGTH_BITS) as u8, shape as usize & ((1 << LENGTH_BITS) - 1));
        (Name { group, number: middle as u32 }, Self { kind, detail: (middle >> 32) as u32, length })
    }
}

impl fmt::Display for Call {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { detail, length, .. } = self;
        match (self.kind, self.arithmetic()) {
            (kind::BARRIER, _) => formatter.write_str("a barrier"),
            (kind::ALLGATHER, _) => formatter.write_str("an allgather"),
            (kind::BROADCAST, _) => write!(formatter, "a broadcast of {length} bytes from rank {detail}"),
            (_, Some((operation, datatype))) => {
                write!(formatter, "an allreduce ({operation:?} of {} {datatype:?})", length / datatype.size())
            }
            _ => formatter.write_str("an unknown collective"),
        }
    }
}

/// A digest of some ranks in their order. With its members ascending, it names a group on every rank.
pub(super) fn digest_of(members: &[Rank]) -> u64 {
    members.iter().fold(0, |id, member| mix(id, member.0.into()))
}

/// SplitMix64's step, with `value` stirred in. Every bit of the input moves half of the output.
fn mix(state: u64, value: u64) -> u64 {
    let mixed = (state ^ value).wrapping_add(0x9e37_79b9_7f4a_7c15);
    let mixed = (mixed ^ mixed >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ mixed >> 31
}
