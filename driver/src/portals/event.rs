//! What an event says.

use std::fmt;

use super::{Address, Datatype, List, Operation, Portal};
use crate::Rank;

/// What has happened. The numbers are those of Portals.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
pub enum EventKind {
    /// A get has finished reading an entry.
    Get = 0,
    /// An appended entry matched a get that had arrived earlier.
    GetOverflow = 1,
    /// A put has landed in an entry.
    Put = 2,
    /// An appended entry matched a put that had arrived earlier. The data is in the overflow entry.
    PutOverflow = 3,
    /// An atomic has changed an entry.
    Atomic = 4,
    /// An appended entry matched an atomic that had arrived earlier.
    AtomicOverflow = 5,
    /// A fetching atomic has read and changed an entry.
    Fetch = 6,
    /// An appended entry matched a fetching atomic that had arrived earlier.
    FetchOverflow = 7,
    /// The data of a get or a fetch has landed in its descriptor.
    Reply = 8,
    /// A descriptor's data has been sent, and may be changed.
    Send = 9,
    /// The target has finished a put or an atomic.
    Ack = 10,
    /// A portal with flow control has run out of something, and disabled itself.
    PortalDisabled = 11,
    /// An entry has been linked.
    Link = 12,
    /// An entry has unlinked itself, and nothing more will land in it.
    AutoUnlink = 13,
    /// An overflow entry that unlinked itself has no unexpected headers left, and may be reused.
    AutoFree = 14,
    /// A search found a header, or with [`Failure::NoMatch`] found none.
    Search = 15,
}

impl EventKind {
    /// The kind that an entry gets when it matches an operation of this kind after it has arrived.
    pub(super) fn overflowed(self) -> Self {
        match self {
            Self::Get => Self::GetOverflow,
            Self::Atomic => Self::AtomicOverflow,
            Self::Fetch => Self::FetchOverflow,
            _ => Self::PutOverflow,
        }
    }
}

/// Why an operation failed. The numbers are those of Portals.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
pub enum Failure {
    /// The peer is lost. [`Interface::peer_failure`](super::Interface::peer_failure) says why.
    Undeliverable = 1,
    /// No entry matched, or the target's portal or interface is not open.
    Dropped = 2,
    /// The target's portal is disabled.
    PortalDisabled = 3,
    /// The entry does not admit the initiator's user.
    PermissionViolation = 4,
    /// The entry does not take this kind of operation.
    OperationViolation = 5,
    /// A search found nothing.
    NoMatch = 6,
}

impl Failure {
    #[inline]
    pub(super) fn from_code(code: u8) -> Option<Self> {
        match code {
            0 => None,
            2 => Some(Self::Dropped),
            3 => Some(Self::PortalDisabled),
            4 => Some(Self::PermissionViolation),
            5 => Some(Self::OperationViolation),
            _ => Some(Self::Undeliverable),
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Undeliverable => "the peer is lost",
            Self::Dropped => "no entry at the target matched it",
            Self::PortalDisabled => "the target's portal is disabled",
            Self::PermissionViolation => "the entry does not admit this user",
            Self::OperationViolation => "the entry does not take this kind of operation",
            Self::NoMatch => "no unexpected header matched",
        })
    }
}

impl std::error::Error for Failure {}

/// Something that has happened to an entry, a descriptor or a portal. Fields that do not apply to
/// its kind are zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// What has happened.
    pub kind: EventKind,
    /// Why it failed, if it did.
    pub failure: Option<Failure>,
    /// The `context` of the entry or of the transfer.
    pub context: u64,
    /// At the target the initiator, and at the initiator the target.
    pub peer: Address,
    /// The initiator's user id.
    pub user: u32,
    /// The portal.
    pub portal: Portal,
    /// The list on which the operation matched.
    pub list: List,
    /// The initiator's match bits.
    pub match_bits: u64,
    /// The initiator's header data.
    pub header_data: u64,
    /// The bytes that the initiator asked to move.
    pub requested: usize,
    /// The bytes that were moved, after truncation.
    pub length: usize,
    /// At the target the offset that was asked for, and at the initiator the one that was used.
    pub remote_offset: usize,
    /// Where the data lies at the target. [`Buffer::offset_of`](crate::Buffer::offset_of) finds it.
    pub address: usize,
    /// What an atomic did.
    pub arithmetic: Option<(Operation, Datatype)>,
    /// Whether the queue overflowed, and lost events from before this one.
    pub lost_earlier: bool,
}

impl Event {
    #[inline]
    pub(super) const fn new(kind: EventKind, portal: Portal, context: u64) -> Self {
        Self {
            kind,
            failure: None,
            context,
            peer: Address::Rank(Rank(0)),
            user: 0,
            portal,
            list: List::Priority,
            match_bits: 0,
            header_data: 0,
            requested: 0,
            length: 0,
            remote_offset: 0,
            address: 0,
            arithmetic: None,
            lost_earlier: false,
        }
    }
}
