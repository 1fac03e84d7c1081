//! Pinning users' memory, so that a registration is never stale.
//!
//! Memory that a buffer owns cannot be remapped, so it is registered once. Any other memory is
//! registered for one transfer. Nothing is ever looked up by address.

use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, PoisonError};

use portcullis_verbs::{Access, AnyAdapter, Domain, LocalSlice, Region, Registration, RemoteAddress};

use super::{Backing, Buffer};
use crate::Result;
use crate::error::error;

/// What users' memory leaves of the memlock limit, so that connections can still be opened.
const HEADROOM: u64 = 4 << 20;

/// A registration. It does not keep the memory alive: whoever holds one holds its buffer too, and
/// drops the registration first.
#[derive(Clone)]
pub(crate) struct Pinned(Arc<Pin>);

struct Pin {
    region: Region<AnyAdapter>,
    length: usize,
    /// Its registrar's total, which also tells the registrars apart.
    total: Arc<AtomicUsize>,
}

impl Pinned {
    pub(crate) fn region(&self) -> &Region<AnyAdapter> {
        &self.0.region
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.total.fetch_sub(self.length, Relaxed);
    }
}

/// A contiguous buffer and its registration. Its keys work until the last clone is dropped.
#[derive(Clone)]
pub(crate) struct Registered {
    /// Declared before the buffer, so that it is revoked first.
    pinned: Pinned,
    buffer: Buffer,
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
    pub(in crate::fabric) fn local(&self, offset: usize, length: usize) -> LocalSlice {
        assert!(self.buffer.covers(offset, length));
        let start = std::ptr::with_exposed_provenance(self.buffer.address_of(offset));
        self.pinned.region().slice(start, length as u32)
    }

    /// Whether the CPU is sure to be able to read it. Foreign memory may be another device's.
    #[inline]
    pub(in crate::fabric) fn is_readable_here(&self) -> bool {
        self.buffer.stays_pinned()
    }
}

/// Registers users' memory in one domain.
pub(crate) struct Registrar {
    domain: Domain<AnyAdapter>,
    total: Arc<AtomicUsize>,
    budget: usize,
}

impl Registrar {
    pub(crate) fn new(domain: Domain<AnyAdapter>) -> Self {
        let limit = domain.device().memlock_limit();
        let budget = limit.map_or(usize::MAX, |limit| limit.saturating_sub(HEADROOM) as usize);
        Self { domain, total: Arc::default(), budget }
    }

    /// Bytes of users' memory that are pinned now.
    pub(crate) fn pinned(&self) -> usize {
        self.total.load(Relaxed)
    }

    /// Pins `buffer` for `access`, which is local writing or remote reading. `None` means that it
    /// must be copied instead: it is gathered, cannot be pinned, or would pass the memlock limit.
    pub(crate) fn pin(&self, buffer: &Buffer, access: Access) -> Option<Pinned> {
        let Backing::Allocated(allocation) = buffer.hold.backing() else {
            return self.register(buffer.contiguous()?, buffer.len(), access);
        };
        let mut registrations = allocation.registrations.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(ours) = registrations.iter().find(|pinned| Arc::ptr_eq(&pinned.0.total, &self.total)) {
            return Some(ours.clone());
        }
        let start = std::ptr::with_exposed_provenance(allocation.address());
        match self.register(start, allocation.len(), Access::LOCAL_WRITE | Access::REMOTE_READ) {
            Some(whole) => {
                registrations.push(whole.clone());
                Some(whole)
            }
            None => self.register(buffer.contiguous()?, buffer.len(), access),
        }
    }

    /// As [`Self::pin`], for the local end of one-sided work.
    pub(crate) fn pin_for_work(&self, buffer: &Buffer) -> Option<Registered> {
        Some(Registered { pinned: self.pin(buffer, Access::LOCAL_WRITE)?, buffer: buffer.clone() })
    }

    /// Registers exactly `buffer`, under keys of its own. It cannot be copied instead, so it may
    /// use all that the memlock limit allows.
    pub(crate) fn register_alone(
        &self,
        buffer: &Buffer,
        access: Access,
        dma_buf: Option<(BorrowedFd<'_>, u64)>,
    ) -> Result<Registered> {
        let start = buffer
            .contiguous()
            .ok_or_else(|| error!(InvalidArgument, "an I/O vector cannot be registered"))?;
        let length = buffer.len();
        // SAFETY: the buffer is kept with the region, and no reference ever points into a buffer.
        let region = unsafe {
            Region::new(&self.domain, &Registration { dma_buf, ..Registration::new(start, length, access) })?
        };
        self.total.fetch_add(length, Relaxed);
        let pinned = Pinned(Arc::new(Pin { region, length, total: Arc::clone(&self.total) }));
        Ok(Registered { pinned, buffer: buffer.clone() })
    }

    fn register(&self, start: *const u8, length: usize, access: Access) -> Option<Pinned> {
        if self.pinned().saturating_add(length) > self.budget {
            return None;
        }
        // SAFETY: the memory is a buffer's, which outlives its registration, and no peer may write it.
        let region = unsafe { Region::new(&self.domain, &Registration::new(start, length, access)) }
            .inspect_err(|cause| tracing::debug!("copying {length} bytes that cannot be pinned: {cause}"))
            .ok()?;
        self.total.fetch_add(length, Relaxed);
        Some(Pinned(Arc::new(Pin { region, length, total: Arc::clone(&self.total) })))
    }
}

impl Buffer {
    /// Whether pinning it is paid for only once.
    pub(crate) fn stays_pinned(&self) -> bool {
        matches!(self.hold.backing(), Backing::Allocated(_))
    }
}
