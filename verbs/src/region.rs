//! Registered memory, and windows onto it.

use std::os::fd::BorrowedFd;

use crate::device::Owned;
use crate::{Adapter, Domain, Error, LocalSlice, Object, Operation, RemoteAddress, Result, SendRequest};

bitflags::bitflags! {
    /// What may be done to a region besides reading it locally. The bits are those of verbs.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Access: u32 {
        /// The adapter may write it for this process. Read-only memory registers only without this.
        const LOCAL_WRITE = 1;
        /// A peer with the key may write it. Needs `LOCAL_WRITE`.
        const REMOTE_WRITE = 2;
        /// A peer with the key may read it.
        const REMOTE_READ = 4;
        /// A peer with the key may run atomics on it. Needs `LOCAL_WRITE`.
        const REMOTE_ATOMIC = 8;
        /// A [`MemoryWindow`] may be bound to it.
        const BIND = 16;
        /// The adapter's writes to it may pass each other. A completion still comes after them all.
        const RELAXED_ORDERING = 1 << 20;
    }
}

/// Memory to register.
#[derive(Clone, Copy, Debug)]
pub struct Registration<'a> {
    /// Where it starts.
    pub address: u64,
    /// Its length in bytes, which must not be 0.
    pub length: usize,
    /// What may be done to it.
    pub access: Access,
    /// The dma-buf that holds it and its offset there, for memory of another device.
    pub dma_buf: Option<(BorrowedFd<'a>, u64)>,
}

impl Registration<'_> {
    /// Memory of this process.
    pub fn new(start: *const u8, length: usize, access: Access) -> Self {
        Self { address: start.expose_provenance() as u64, length, access, dma_buf: None }
    }
}

/// The keys of a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Keys {
    /// Names it in this process's requests.
    pub local: u32,
    /// Opens it to a peer.
    pub remote: u32,
}

/// Pinned memory that the adapter may use. Dropping it revokes both keys.
pub struct Region<A: Adapter> {
    owned: Owned<A>,
    keys: Keys,
}

impl<A: Adapter> Region<A> {
    /// Registers memory.
    ///
    /// # Safety
    ///
    /// The region must not be used once the memory has been unmapped, and if it is remotely writable no
    /// reference may point into it.
    ///
    /// # Errors
    ///
    /// [`Error::Memlock`] at the memlock limit; [`Error::Call`] if the range is empty, has holes,
    /// or is read-only and write access was asked for.
    pub unsafe fn new(domain: &Domain<A>, memory: &Registration<'_>) -> Result<Self> {
        // SAFETY: the domain is alive, and the caller answers for the memory.
        let registered = unsafe { domain.0.adapter().register(domain.0.handle, memory) };
        let (handle, keys) = registered
            .map_err(|cause| Error::pinning("ibv_reg_mr", cause, domain.device().memlock_limit()))?;
        Ok(Self { owned: domain.device().own(Object::Region, handle, domain.clone()), keys })
    }

    /// Names a part of the region in a request.
    #[inline]
    pub fn slice(&self, start: *const u8, length: u32) -> LocalSlice {
        LocalSlice { address: start.expose_provenance() as u64, length, key: self.keys.local }
    }

    /// What a peer needs to reach the region from `start` on.
    pub fn remote(&self, start: *const u8) -> RemoteAddress {
        RemoteAddress { address: start.expose_provenance() as u64, key: self.keys.remote }
    }
}

/// A memory window of type 2: a key that a work request opens and another closes, with no system call.
///
/// While it is bound, it must be dropped before its region and its queue pair.
pub struct MemoryWindow<A: Adapter> {
    owned: Owned<A>,
    key: u32,
}

impl<A: Adapter> MemoryWindow<A> {
    /// Allocates a window, which opens nothing.
    ///
    /// # Errors
    ///
    /// If the device has no such windows, or no more.
    pub fn new(domain: &Domain<A>) -> Result<Self> {
        // SAFETY: the domain is alive, and is kept so below.
        let created = unsafe { domain.0.adapter().create_window(domain.0.handle) };
        let (handle, key) = created.map_err(|cause| Error::call("ibv_alloc_mw", cause))?;
        Ok(Self { owned: domain.device().own(Object::Window, handle, domain.clone()), key })
    }

    /// Takes a new key, and returns the request that lets it read `length` bytes of `region` from `address` on.
    pub fn bind(&mut self, region: &Region<A>, address: u64, length: u64) -> (SendRequest, u32) {
        self.key = advanced_key(self.key, 1);
        let bind =
            Operation::Bind { window: self.owned.handle, key: self.key, region: region.owned.handle, length };
        (SendRequest::new(bind, LocalSlice { address, ..LocalSlice::default() }), self.key)
    }

    /// The request that ends its key.
    pub fn invalidate(&self) -> SendRequest {
        SendRequest::new(Operation::Invalidate(self.key), LocalSlice::default())
    }
}

/// The low byte of a window's key is ours to change, and the rest names the window.
pub(crate) fn advanced_key(key: u32, steps: i32) -> u32 {
    key & !0xff | key.wrapping_add_signed(steps) & 0xff
}
