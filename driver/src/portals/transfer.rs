//! What an initiator asks for.

use zerocopy::IntoBytes;

use super::{Address, Datatype, DescriptorHandle, Element, Operation, Portal};

/// How the initiator of a put or an atomic hears that the target has finished it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Ack {
    /// It does not.
    #[default]
    None,
    /// By an event, and by its counter.
    Full,
    /// By its counter alone.
    Counting,
    /// By its counter, as one success whatever the target did with the operation.
    Completed,
}

/// The two ends of a put, a get or an atomic.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Transfer {
    /// The local memory.
    pub descriptor: DescriptorHandle,
    /// Where in it the data starts.
    pub local_offset: usize,
    /// How many bytes.
    pub length: usize,
    /// The other process.
    pub target: Address,
    /// Its portal.
    pub portal: Portal,
    /// What its entries are matched against.
    pub match_bits: u64,
    /// Where in the entry the data starts, unless the entry manages that itself.
    pub remote_offset: usize,
    /// Comes back in this process's events.
    pub context: u64,
    /// Shows in the target's events. A get has none.
    pub header_data: u64,
    /// For a put or an atomic that does not fetch.
    pub ack: Ack,
}

impl Transfer {
    /// The first `length` bytes of `descriptor`, and of an entry that matches the bits 0.
    #[inline]
    pub fn new(
        descriptor: DescriptorHandle,
        length: usize,
        target: impl Into<Address>,
        portal: Portal,
    ) -> Self {
        Self {
            descriptor,
            local_offset: 0,
            length,
            target: target.into(),
            portal,
            match_bits: 0,
            remote_offset: 0,
            context: 0,
            header_data: 0,
            ack: Ack::None,
        }
    }

    /// Sets the match bits.
    #[must_use]
    #[inline]
    pub fn matching(self, match_bits: u64) -> Self {
        Self { match_bits, ..self }
    }

    /// Sets both offsets.
    #[must_use]
    #[inline]
    pub fn offsets(self, local_offset: usize, remote_offset: usize) -> Self {
        Self { local_offset, remote_offset, ..self }
    }

    /// Sets the context.
    #[must_use]
    #[inline]
    pub fn context(self, context: u64) -> Self {
        Self { context, ..self }
    }

    /// Sets the header data.
    #[must_use]
    #[inline]
    pub fn header_data(self, header_data: u64) -> Self {
        Self { header_data, ..self }
    }

    /// Asks for an ack.
    #[must_use]
    #[inline]
    pub fn ack(self, ack: Ack) -> Self {
        Self { ack, ..self }
    }
}

/// The rest of an atomic that fetches: what it does, and where the old values go.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Fetch {
    /// What is done to each element.
    pub operation: Operation,
    /// What the elements are.
    pub datatype: Datatype,
    /// Where the old values go.
    pub into: DescriptorHandle,
    /// Where in that descriptor.
    pub into_offset: usize,
    /// Starts with the element that a conditional swap compares with, or a masked swap's mask.
    #[doc(hidden)]
    pub operand: [u8; 32],
}

impl Fetch {
    /// A fetch into `into`, from byte `into_offset` on.
    #[inline]
    pub fn new(operation: Operation, datatype: Datatype, into: DescriptorHandle, into_offset: usize) -> Self {
        Self { operation, datatype, into, into_offset, operand: [0; _] }
    }

    /// Sets the element that a conditional swap compares with, or a masked swap's mask. It is 0 at first.
    #[must_use]
    pub fn operand<T: Element>(mut self, operand: T) -> Self {
        self.operand[..size_of::<T>()].copy_from_slice(IntoBytes::as_bytes(&operand));
        self
    }
}

/// How many bytes of operand travel ahead of an atomic's data.
#[inline]
pub(super) fn operand_size(operation: Operation, datatype: Datatype) -> usize {
    if operation.takes_operand() { datatype.size() } else { 0 }
}

/// What is done with a [`Transfer`].
#[derive(Clone, Copy)]
pub(crate) enum Request<'a> {
    Put,
    Get,
    Atomic(Operation, Datatype),
    Fetch(&'a Fetch),
}
