//! What an initiator asks for.

use super::completion::{Kind, Notice};
use super::wire::{self, flag, kind};
use super::{Address, Key};
use crate::Buffer;
use crate::active::WHOLE_PAYLOAD;
use crate::portals::wire::Message;
use crate::portals::{Datatype, Operation};

/// Reads and writes of up to so many bytes take effect in the order in which they were started, as all atomics do.
pub const LONGEST_ORDERED: usize = WHOLE_PAYLOAD;

/// The most bytes that one atomic works on. With the values to compare with, it fills a frame.
pub const LONGEST_ATOMIC: usize = WHOLE_PAYLOAD / 2;

/// When a send is over. Any other transfer is over once it has taken effect.
#[derive(Clone, Copy, PartialEq)]
pub enum Level {
    /// Its buffer may be used again.
    Buffered,
    /// It is in its receive's memory, or its receiver keeps it as unexpected.
    Delivered,
    /// A receive has taken it.
    Matched,
}

/// Where in a peer's memory.
#[derive(Clone, Copy)]
pub struct Place {
    pub key: Key,
    pub offset: u64,
}

pub struct Transfer {
    pub(super) to: Address,
    pub(super) message: Message,
    pub(super) payload: Buffer,
    /// Where the response's data goes.
    pub(super) result: Buffer,
    pub(super) kind: Kind,
    pub level: Level,
    /// Whether it, and all that follows it, waits for the earlier transfers between its two endpoints to be over.
    pub is_fenced: bool,
    pub notice: Notice,
}

impl Transfer {
    #[inline(always)]
    fn new((from, to): (u16, Address), kind: Kind, message: Message, payload: Buffer) -> Self {
        let portal = wire::portal(to.number(), kind == Kind::TaggedSend).0;
        Self {
            to,
            message: Message { portal, rank: from.into(), ..message },
            payload,
            result: Buffer::empty(),
            kind,
            level: Level::Buffered,
            is_fenced: false,
            notice: Notice::NONE,
        }
    }

    #[inline(always)]
    fn at(place: Place, kind: u8) -> Message {
        Message { kind, match_bits: place.key.0, offset: place.offset, ..Message::default() }
    }

    /// A message from the endpoint with a number, to an address. One with no tag matches only receives with none.
    #[inline(always)]
    pub fn send(ends: (u16, Address), tag: Option<u64>, payload: Buffer) -> Self {
        let message = Message { kind: kind::MESSAGE, match_bits: tag.unwrap_or(0), ..Message::default() };
        Self::new(ends, if tag.is_some() { Kind::TaggedSend } else { Kind::Send }, message, payload)
    }

    #[inline(always)]
    pub fn write(ends: (u16, Address), place: Place, payload: Buffer) -> Self {
        Self::new(ends, Kind::Write, Self::at(place, kind::WRITE), payload)
    }

    #[inline(always)]
    pub fn read(ends: (u16, Address), place: Place, result: Buffer) -> Self {
        let message = Message { data: result.len() as u64, ..Self::at(place, kind::READ) };
        Self { result, ..Self::new(ends, Kind::Read, message, Buffer::empty()) }
    }

    /// A read that is reported as an atomic. It is one, being no longer than [`LONGEST_ATOMIC`].
    pub fn atomic_read(ends: (u16, Address), place: Place, result: Buffer) -> Self {
        Self { kind: Kind::Fetch, ..Self::read(ends, place, result) }
    }

    /// `payload` is the operands, and after them the values to compare with, if the operation takes those.
    pub fn atomic(
        ends: (u16, Address),
        place: Place,
        (operation, datatype): (Operation, Datatype),
        (payload, result): (Buffer, Option<Buffer>),
    ) -> Self {
        let (kind, code) =
            if result.is_some() { (Kind::Fetch, kind::FETCH) } else { (Kind::Atomic, kind::ATOMIC) };
        let message =
            Message { operation: operation as u8, datatype: datatype as u8, ..Self::at(place, code) };
        Self { result: result.unwrap_or_default(), ..Self::new(ends, kind, message, payload) }
    }

    /// Has the target's completion carry `data`. A write or an atomic has such a completion only then.
    #[inline(always)]
    pub fn set_data(&mut self, data: u64) {
        if self.message.kind != kind::READ {
            (self.message.data, self.message.interface) = (data, self.message.interface | flag::HAS_DATA);
        }
    }

    /// Its payload may be changed as soon as the call has returned.
    #[inline(always)]
    pub fn set_copied(&mut self) {
        self.message.interface |= flag::COPIED;
    }

    #[inline(always)]
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// The bytes that it sends.
    #[inline(always)]
    pub fn length(&self) -> usize {
        self.payload.len()
    }

    #[inline(always)]
    pub(super) fn is_copied(&self) -> bool {
        self.message.interface & flag::COPIED != 0
    }

    #[inline(always)]
    pub(super) fn is_message(&self) -> bool {
        self.message.kind == kind::MESSAGE
    }

    #[inline(always)]
    pub(super) fn endpoint(&self) -> u16 {
        self.message.rank as u16
    }
}
