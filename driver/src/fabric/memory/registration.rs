//! Pinning users' memory, so that a registration is never stale.
//!
//! Memory that a buffer owns cannot be remapped, so it is registered once. Any other memory is
//! registered for one transfer. Nothing is ever looked up by address.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, PoisonError};

use portcullis_verbs::{Access, AnyAdapter, Domain, Region, Registration};

use super::{Backing, Buffer};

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
        let Backing::Allocated(allocation) = &buffer.backing else {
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
        matches!(self.backing, Backing::Allocated(_))
    }
}
