//! What a collective is called, what it was called for, and how its messages say both.

use std::fmt;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Rank;
use crate::node::Words;
use crate::portals::{Datatype, Operation};

/// The kinds of collective.
pub(super) mod kind {
    pub const BARRIER: u8 = 0;
    pub const BROADCAST: u8 = 1;
    pub const ALLREDUCE: u8 = 2;
    pub const REDUCE: u8 = 3;
    pub const REDUCE_SCATTER: u8 = 4;
    pub const SCAN: u8 = 5;
    pub const EXCLUSIVE_SCAN: u8 = 6;
    pub const ALLGATHER: u8 = 7;
    /// An allgather in which no member knows the others' lengths.
    pub const RAGGED: u8 = 8;
    pub const GATHER: u8 = 9;
    pub const SCATTER: u8 = 10;
    pub const ALLTOALL: u8 = 11;
}

/// The kinds of control message. They concern a collective, and are no step of it.
pub(super) mod notice {
    /// The collective has failed. Its detail is the kind of error, and its data says why.
    pub const FAILED: u32 = 0;
    /// The sender wants to hear when we leave.
    pub const WATCH: u32 = 1;
    /// The sender waits for us, perhaps because of a [disagreement](crate::collective::disagreement).
    pub const INQUIRY: u32 = 2;
    /// The steps of a [retirement](crate::collective::retirement). The detail of the last two is 1 for yes.
    pub const PROPOSAL: u32 = 3;
    pub const VOTE: u32 = 4;
    pub const OUTCOME: u32 = 5;
}

/// One collective, among all of the job's.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Name {
    pub group: u64,
    /// Counts the group's collectives, and wraps.
    pub number: u32,
}

impl Name {
    /// The words of a [`notice`] about it.
    pub fn notice(self, kind: u32, detail: u32) -> Words {
        [self.group, self.number.into(), u64::from(kind) << 32 | u64::from(detail)]
    }

    /// A notice's name, kind and detail.
    pub fn of_notice([group, number, what]: Words) -> (Self, u32, u32) {
        (Self { group, number: number as u32 }, (what >> 32) as u32, what as u32)
    }
}

/// What all members must agree on.
#[derive(Clone, Copy, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Call {
    /// The bytes of the vector, or of one block. With uneven counts, their sum if all members know it.
    pub length: u64,
    /// Its detail, and then a byte each for its kind, whether it is uneven, its operation plus one, and its
    /// datatype. As fields these would be stored apart and loaded together, which stalls the processor.
    packed: u64,
}

impl Call {
    #[inline(always)]
    pub fn new(kind: u8, length: usize) -> Self {
        Self { length: length as u64, packed: u64::from(kind) << 32 }
    }

    /// `detail` is the root's rank in the job, or a digest of the counts, or of a scan's order.
    #[inline(always)]
    pub fn with_detail(self, detail: u32) -> Self {
        Self { packed: self.packed >> 32 << 32 | u64::from(detail), ..self }
    }

    pub fn uneven(self) -> Self {
        Self { packed: self.packed | 1 << 40, ..self }
    }

    #[inline(always)]
    pub fn reducing(self, operation: Operation, datatype: Datatype) -> Self {
        Self { packed: self.packed | (operation as u64 + 1) << 48 | (datatype as u64) << 56, ..self }
    }

    pub fn detail(self) -> u32 {
        self.packed as u32
    }

    #[inline(always)]
    pub fn kind(self) -> u8 {
        (self.packed >> 32) as u8
    }

    #[inline(always)]
    pub fn is_uneven(self) -> bool {
        self.packed & 1 << 40 != 0
    }

    pub fn arithmetic(self) -> Option<(Operation, Datatype)> {
        let operation = match ((self.packed >> 48) as u8).checked_sub(1)? {
            code if code == Operation::Average as u8 => Operation::Average,
            code => Operation::from_code(code)?,
        };
        Some((operation, Datatype::from_code((self.packed >> 56) as u8)?))
    }
}

impl fmt::Display for Call {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (length, detail) = (self.length, self.detail());
        let (name, has_blocks, towards_root) = match self.kind() {
            kind::BARRIER => return formatter.write_str("a barrier"),
            kind::RAGGED => return formatter.write_str("an allgather"),
            kind::BROADCAST => ("a broadcast", false, Some("from")),
            kind::ALLREDUCE => ("an allreduce", false, None),
            kind::REDUCE => ("a reduce", false, Some("to")),
            kind::REDUCE_SCATTER => ("a reduce-scatter", true, None),
            kind::SCAN => ("a scan", false, None),
            kind::EXCLUSIVE_SCAN => ("an exclusive scan", false, None),
            kind::ALLGATHER => ("an allgather", true, None),
            kind::GATHER => ("a gather", true, Some("to")),
            kind::SCATTER => ("a scatter", true, Some("from")),
            kind::ALLTOALL => ("an all-to-all", true, None),
            _ => return formatter.write_str("an unknown collective"),
        };
        formatter.write_str(name)?;
        let each = if has_blocks && !self.is_uneven() { " each" } else { "" };
        match self.arithmetic() {
            Some((operation, datatype)) => write!(
                formatter,
                " ({operation:?} of {} {datatype:?}{each})",
                length / datatype.size() as u64
            )?,
            None if self.is_uneven() && length == 0 => {}
            None => write!(formatter, " of {length} bytes{each}")?,
        }
        if self.is_uneven() {
            formatter.write_str(" with uneven counts")?;
        }
        towards_root.map_or(Ok(()), |word| write!(formatter, " {word} rank {detail}"))
    }
}

/// The header of a step's message.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Envelope {
    pub call: Call,
    pub group: u64,
    pub number: u32,
    /// Counts the messages from its source to its target in this collective.
    pub tag: u32,
    pub source: u32,
    pub role: u32,
}

/// What a frame does for its message.
pub(super) mod role {
    pub const DATA: u32 = 0;
    /// Data, the last of which is held back until the receiver says [`CLEAR`].
    pub const STREAM: u32 = 1;
    /// The receiver is ready for the rest of a stream.
    pub const CLEAR: u32 = 2;
}

impl Envelope {
    #[inline(always)]
    pub fn name(&self) -> Name {
        Name { group: self.group, number: self.number }
    }
}

/// A digest of some ranks in their order. With its members ascending, it names a group on every rank.
pub(super) fn digest_of(members: &[Rank]) -> u64 {
    members.iter().fold(0, |id, member| mix(id, member.0.into()))
}

/// SplitMix64's step, with `value` stirred in. Every bit of the input moves half of the output.
pub(super) fn mix(state: u64, value: u64) -> u64 {
    let mixed = (state ^ value).wrapping_add(0x9e37_79b9_7f4a_7c15);
    let mixed = (mixed ^ mixed >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ mixed >> 31
}
