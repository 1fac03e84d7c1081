//! One rank's part of a collective, as steps that each fire once those that they follow are done.
//!
//! A schedule names memory by [`Span`]s and holds none, so it serves every call of its shape.

use std::ops::Range;

use crate::Rank;
use crate::portals::{Datatype, Operation};

/// The most bytes of a message that are sent before its receiver is ready for them.
pub(super) const EAGER: usize = 32 << 10;

/// The memory of a collective.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Area {
    /// The caller's, which is only read.
    Input,
    /// The caller's. A collective that works in place has only this.
    Output,
    /// The library's. It starts as zeros.
    Scratch,
    /// The library's, for the even and the odd slabs of a long vector.
    Even,
    Odd,
}

pub(super) const AREAS: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Span {
    pub area: Area,
    pub offset: usize,
    pub length: usize,
}

impl Span {
    pub const EMPTY: Self = Self::whole(Area::Input, 0);

    pub const fn whole(area: Area, length: usize) -> Self {
        Self { area, offset: 0, length }
    }

    pub fn end(self) -> usize {
        self.offset + self.length
    }

    /// As much as it has of `length` bytes from `offset` on.
    #[inline(always)]
    pub fn part(self, offset: usize, length: usize) -> Self {
        let offset = offset.min(self.length);
        Self { offset: self.offset + offset, length: length.min(self.length - offset), ..self }
    }

    /// Both as one, if `next` starts where this ends.
    pub fn join(self, next: Self) -> Option<Self> {
        (self.area == next.area && self.end() == next.offset)
            .then_some(Self { length: self.length + next.length, ..self })
    }
}

/// The other end of a message, and which of the messages between the two it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Route {
    pub rank: Rank,
    pub tag: u32,
}

impl Route {
    #[inline(always)]
    pub fn key(self) -> u64 {
        u64::from(self.rank.0) << 32 | u64::from(self.tag)
    }
}

/// How a message is combined with what its receiver has.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fold {
    pub with: Span,
    /// Whether the message is the left operand.
    pub is_left: bool,
    /// Where it lands first, if it is read. One that comes in frames is combined straight from those.
    pub landing: Span,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Action {
    /// Beyond [`EAGER`] bytes, a stream goes through the link's frames, and any other message by rendezvous.
    Send {
        to: Route,
        from: Span,
        is_stream: bool,
    },
    Receive {
        from: Route,
        into: Span,
        fold: Option<Fold>,
    },
    Copy {
        into: Span,
        from: Span,
    },
    Combine {
        into: Span,
        operands: [Span; 2],
    },
    Divide {
        into: Span,
        from: Span,
        by: f64,
    },
    /// Stores one word.
    Set {
        into: Span,
        word: u64,
    },
    /// Fails the collective unless the word there is zero.
    CheckCounts(Span),
    /// Stands for the steps that it follows.
    Join,
}

impl Action {
    pub fn route(&self) -> Option<Route> {
        match *self {
            Self::Send { to: route, .. } | Self::Receive { from: route, .. } => Some(route),
            _ => None,
        }
    }
}

pub(super) struct Step {
    pub action: Action,
    /// How many steps it follows.
    pub needs: u32,
    /// Those that follow it, in [`Schedule::followers`].
    pub followers: Range<u32>,
}

pub(super) struct Schedule {
    /// Each comes after all that it follows.
    pub steps: Vec<Step>,
    pub followers: Vec<u32>,
    /// The bytes of each of the library's areas.
    pub room: [usize; AREAS],
    /// How its steps combine.
    pub arithmetic: (Operation, Datatype),
}
