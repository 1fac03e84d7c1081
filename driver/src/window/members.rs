//! Where each member's memory is.

use portcullis_verbs::RemoteAddress;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Buffer, Rank};

/// Addresses and lengths are kept in six bytes, which is all that Linux hands out unasked.
pub(super) const ADDRESS_SPACE: u64 = 1 << 48;

/// The two pieces of a member's memory. Each has a key of its own.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Part {
    Data = 0,
    Control = 1,
}

/// Who does atomics.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Method {
    /// The origin's CPU, on mapped memory.
    Processor,
    /// The target's adapter, also for the target itself and its neighbours.
    Adapter,
    /// The target's Portals layer.
    Portals,
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Short([u8; 6]);

impl Short {
    fn new(value: u64) -> Self {
        Self(*value.to_le_bytes().first_chunk().expect("six are fewer than eight"))
    }

    #[inline]
    fn get(self) -> u64 {
        let [a, b, c, d, e, f] = self.0;
        u64::from_le_bytes([a, b, c, d, e, f, 0, 0])
    }
}

/// What every member keeps of every other.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Entry {
    length: Short,
    /// Of each part. Control memory is aligned, so an odd number there is free to lead to a [`Near`].
    addresses: [Short; 2],
    keys: [[u8; 4]; 2],
}

impl Entry {
    pub fn new(length: usize, parts: [RemoteAddress; 2]) -> Self {
        Self {
            length: Short::new(length as u64),
            addresses: parts.map(|part| Short::new(part.address)),
            keys: parts.map(|part| part.key.to_le_bytes()),
        }
    }

    /// Whether it is fit to be taken from a peer.
    pub fn is_sound(&self) -> bool {
        self.addresses[Part::Control as usize].get().is_multiple_of(8)
    }

    /// Whether it is true to a neighbour's data as we have mapped it. Offsets are checked against the entry.
    pub fn describes(&self, mapped: &Buffer) -> bool {
        let is_aligned = self.addresses[Part::Data as usize].get().is_multiple_of(8);
        self.length.get() == mapped.len() as u64 && (is_aligned || mapped.is_empty())
    }
}

/// This rank, or one on its host.
struct Near {
    /// Memory that a neighbour's user handed over cannot be mapped.
    parts: [Option<Buffer>; 2],
    control_address: u64,
}

pub(super) struct Members {
    entries: Box<[Entry]>,
    near: Vec<Near>,
}

impl Members {
    pub fn new(entries: Box<[Entry]>) -> Self {
        Self { entries, near: Vec::new() }
    }

    pub fn add_near(&mut self, member: Rank, parts: [Option<Buffer>; 2]) {
        let address = &mut self.entries[member.0 as usize].addresses[Part::Control as usize];
        let index = Short::new(2 * self.near.len() as u64 + 1);
        self.near.push(Near { parts, control_address: std::mem::replace(address, index).get() });
    }

    #[inline]
    pub fn count(&self) -> u32 {
        self.entries.len() as u32
    }

    #[inline]
    pub fn len_of(&self, member: Rank) -> Option<usize> {
        self.entries.get(member.0 as usize).map(|entry| entry.length.get() as usize)
    }

    #[inline]
    fn near(&self, member: Rank) -> Option<&Near> {
        let address = self.entries[member.0 as usize].addresses[Part::Control as usize].get() as usize;
        (address % 2 == 1).then(|| &self.near[address / 2])
    }

    /// A member's memory, if this process has it mapped.
    #[inline]
    pub fn mapped(&self, member: Rank, part: Part) -> Option<&Buffer> {
        self.near(member)?.parts[part as usize].as_ref()
    }

    /// A place in a member's memory, as its adapter names it.
    #[inline]
    pub fn remote(&self, member: Rank, part: Part, offset: usize) -> RemoteAddress {
        let entry = &self.entries[member.0 as usize];
        let start = match self.near(member) {
            Some(near) if part == Part::Control => near.control_address,
            _ => entry.addresses[part as usize].get(),
        };
        RemoteAddress { address: start + offset as u64, key: u32::from_le_bytes(entry.keys[part as usize]) }
    }
}
