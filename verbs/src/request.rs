//! Work requests: plain descriptions of what the adapter is to do.

use crate::Handle;

/// Registered memory of this process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LocalSlice {
    /// Where it starts.
    pub address: u64,
    /// Its length in bytes. An empty slice needs no address and no key.
    pub length: u32,
    /// The local key of the region around it.
    pub key: u32,
}

/// Registered memory of the peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RemoteAddress {
    /// Where it starts, in the peer's address space.
    pub address: u64,
    /// The remote key of the region around it.
    pub key: u32,
}

/// What a [`SendRequest`] does with its local memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Sends it into the peer's next receive.
    Send,
    /// Writes it to the peer's memory. The peer gets no completion.
    Write(RemoteAddress),
    /// Writes it, and completes one of the peer's receives with the given value.
    WriteWithImmediate(RemoteAddress, u32),
    /// Fills it from the peer's memory.
    Read(RemoteAddress),
    /// Adds to an aligned 64-bit word, and fetches the old value.
    FetchAdd(RemoteAddress, u64),
    /// Replaces an aligned 64-bit word if it is as expected, and fetches the old value.
    CompareSwap {
        /// The word.
        word: RemoteAddress,
        /// The value that it must have.
        expected: u64,
        /// The value that it then gets.
        new: u64,
    },
    /// Opens a [`MemoryWindow`](crate::MemoryWindow) to this queue pair's peer, for reading from the local address on.
    Bind {
        /// The window.
        window: Handle,
        /// Its new key.
        key: u32,
        /// The region that holds the memory.
        region: Handle,
        /// How many bytes it opens.
        length: u64,
    },
    /// Closes the window that has this key.
    Invalidate(u32),
}

/// A request for a send queue.
#[derive(Clone, Copy, Debug)]
pub struct SendRequest {
    /// What to do.
    pub operation: Operation,
    /// The source, or for reads and atomics the destination.
    pub local: LocalSlice,
    /// Whether success raises a completion. Failure always does.
    pub signalled: bool,
    /// Whether the data is copied during the post, and so needs no key. For sends and writes.
    pub inline: bool,
    /// Whether it waits for earlier reads and atomics, which it may otherwise overtake.
    pub fenced: bool,
    /// Comes back in the completion. [`QueuePair::post`](crate::QueuePair::post) sets it.
    pub id: u64,
}

impl SendRequest {
    /// A request that is not signalled, inline or fenced.
    #[inline]
    pub const fn new(operation: Operation, local: LocalSlice) -> Self {
        Self { operation, local, signalled: false, inline: false, fenced: false, id: 0 }
    }

    /// A send or a write of these bytes, which must stay where they are until it is posted.
    #[inline]
    pub fn inline(operation: Operation, bytes: &[u8]) -> Self {
        let address = bytes.as_ptr().expose_provenance() as u64;
        Self {
            inline: true,
            ..Self::new(operation, LocalSlice { address, length: bytes.len() as u32, key: 0 })
        }
    }

    /// The same request, with a completion.
    #[inline]
    pub const fn signalled(self) -> Self {
        Self { signalled: true, ..self }
    }
}

/// A buffer for a receive queue.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReceiveRequest {
    /// Where the message goes.
    pub local: LocalSlice,
    /// Comes back as [`Completion::receive_id`](crate::Completion::receive_id).
    pub id: u32,
}

impl ReceiveRequest {
    /// A failed completion has no valid opcode, so the identifier says which queue it came from.
    pub(crate) const MARK: u64 = 1 << 63;

    /// The identifier that an adapter puts in this request's completion.
    #[inline]
    pub const fn completion_id(&self) -> u64 {
        Self::MARK | self.id as u64
    }
}
