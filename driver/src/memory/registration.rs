//! Registrations, and the buffers that they are of.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use portcullis_verbs::{AnyAdapter, LocalSlice, MemoryWindow, Region, RemoteAddress};

use super::Buffer;

/// A registration. It does not keep the memory alive: whoever uses one holds its buffer too.
#[derive(Clone)]
pub(crate) struct Pinned(Arc<Pin>);

struct Pin {
    region: Region<AnyAdapter>,
    /// Whether its own key lets peers read it. Otherwise that takes a memory window.
    is_open: bool,
    length: usize,
    tally: Arc<Tally>,
}

/// Bytes of users' memory that one registrar has pinned.
pub(super) struct Tally {
    pub own: AtomicUsize,
    /// How many registrations it has ever made.
    pub made: AtomicUsize,
    /// With those of the process's other nodes, which share its memlock limit.
    pub against_limit: Arc<AtomicUsize>,
}

impl Pinned {
    pub(super) fn new(region: Region<AnyAdapter>, is_open: bool, length: usize, tally: &Arc<Tally>) -> Self {
        tally.made.fetch_add(1, Relaxed);
        tally.own.fetch_add(length, Relaxed);
        tally.against_limit.fetch_add(length, Relaxed);
        Self(Arc::new(Pin { region, is_open, length, tally: Arc::clone(tally) }))
    }

    pub(crate) fn region(&self) -> &Region<AnyAdapter> {
        &self.0.region
    }

    pub(super) fn counts_in(&self, tally: &Arc<Tally>) -> bool {
        Arc::ptr_eq(&self.0.tally, tally)
    }

    pub(super) fn is_open(&self) -> bool {
        self.0.is_open
    }

    /// Whether dropping it deregisters memory, which is slow.
    pub(crate) fn is_sole(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.tally.own.fetch_sub(self.length, Relaxed);
        self.tally.against_limit.fetch_sub(self.length, Relaxed);
    }
}

/// One end of a read: a contiguous buffer, with what its link needs to reach it. They are dropped in this order.
pub(crate) struct Exposed {
    /// For a source whose region's own key opens nothing.
    pub window: Option<MemoryWindow<AnyAdapter>>,
    pub pinned: Option<Pinned>,
    pub buffer: Buffer,
}

impl From<Buffer> for Exposed {
    fn from(buffer: Buffer) -> Self {
        Self { window: None, pinned: None, buffer }
    }
}

/// A contiguous buffer and its registration. Its keys work until the last clone is dropped.
#[derive(Clone)]
pub(crate) struct Registered {
    /// Declared before the buffer, so that it is revoked first.
    pub(super) pinned: Pinned,
    pub(super) buffer: Buffer,
}

impl Registered {
    pub(crate) fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// What a peer needs to reach it from `offset` on.
    pub(crate) fn remote(&self, offset: usize) -> RemoteAddress {
        self.pinned.region().remote(std::ptr::with_exposed_provenance(self.buffer.address_of(offset)))
    }

    /// Names a part of it in a request. Panics if that is out of bounds.
    #[inline]
    pub(crate) fn local(&self, offset: usize, length: usize) -> LocalSlice {
        assert!(self.buffer.covers(offset, length));
        let start = std::ptr::with_exposed_provenance(self.buffer.address_of(offset));
        self.pinned.region().slice(start, length as u32)
    }

    /// Whether the CPU is sure to be able to read it. Foreign memory may be another device's.
    #[inline]
    pub(crate) fn is_readable_here(&self) -> bool {
        self.buffer.is_allocated()
    }
}
