//! Registered memory.

use std::os::fd::BorrowedFd;

use crate::device::Owned;
use crate::{Adapter, Domain, Error, LocalSlice, Object, RemoteAddress, Result};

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
    _owned: Owned<A>,
    keys: Keys,
}

impl<A: Adapter> Region<A> {
    /// Registers memory.
    ///
    /// # Safety
    ///
    /// Until the region is dropped, the memory must stay mapped, and if it is remotely writable no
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
        Ok(Self { _owned: domain.device().own(Object::Region, handle, domain.clone()), keys })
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
