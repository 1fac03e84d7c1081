//! Pinning users' memory, so that a registration is never stale.
//!
//! Memory that a buffer owns cannot be remapped, so it is registered once. Any other memory is
//! registered for one transfer. Nothing is ever looked up by address.
//!
//! A registration that a buffer keeps also keeps its protection domain and its device open, and counts
//! against the memlock limit. So the [`Registrar`] takes it back when the node closes, or when memory
//! that cannot be copied needs the room.

use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Weak};

use parking_lot::Mutex;
use portcullis_verbs::{
    self as verbs, Access, AnyAdapter, Domain, LocalSlice, Region, Registration, RemoteAddress,
};

use super::{Allocation, Backing, Buffer};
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
    /// Its registrar's, which also tells the registrars apart.
    tally: Arc<Tally>,
}

/// Bytes of users' memory that are pinned.
struct Tally {
    own: AtomicUsize,
    /// With those of the process's other nodes, which share its memlock limit.
    against_limit: Arc<AtomicUsize>,
}

impl Pinned {
    pub(crate) fn region(&self) -> &Region<AnyAdapter> {
        &self.0.region
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.tally.own.fetch_sub(self.length, Relaxed);
        self.tally.against_limit.fetch_sub(self.length, Relaxed);
    }
}

/// One end of a read: a buffer, and its registration if the link needs one.
pub(crate) struct Exposed {
    /// Declared before the buffer, so that it is revoked first.
    pub pinned: Option<Pinned>,
    pub buffer: Buffer,
}

impl Exposed {
    /// Whether dropping it deregisters memory, which is slow.
    pub(crate) fn holds_last_pin(&self) -> bool {
        self.pinned.as_ref().is_some_and(|pinned| Arc::strong_count(&pinned.0) == 1)
    }

    /// What a peer needs in order to read it.
    pub(crate) fn remote(&self) -> Option<RemoteAddress> {
        let start = self.buffer.contiguous()?;
        let in_place = RemoteAddress { address: start.addr() as u64, key: 0 };
        Some(self.pinned.as_ref().map_or(in_place, |pinned| pinned.region().remote(start)))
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
    pub(crate) fn local(&self, offset: usize, length: usize) -> LocalSlice {
        assert!(self.buffer.covers(offset, length));
        let start = std::ptr::with_exposed_provenance(self.buffer.address_of(offset));
        self.pinned.region().slice(start, length as u32)
    }

    /// Whether the CPU is sure to be able to read it. Foreign memory may be another device's.
    #[inline]
    pub(crate) fn is_readable_here(&self) -> bool {
        self.buffer.stays_pinned()
    }
}

/// Registers users' memory in one domain.
pub(crate) struct Registrar {
    domain: Domain<AnyAdapter>,
    tally: Arc<Tally>,
    budget: usize,
    /// The allocations that keep a registration of ours, and some that have been freed since.
    keepers: Mutex<Vec<Weak<Allocation>>>,
}

impl Registrar {
    pub(crate) fn new(domain: Domain<AnyAdapter>) -> Self {
        let limit = domain.device().memlock_limit();
        let budget = limit.map_or(usize::MAX, |limit| limit.saturating_sub(HEADROOM) as usize);
        static IN_PROCESS: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);
        // Simulated ranks share a process, but each has a limit of its own.
        let against_limit = if domain.device().is_hardware() { IN_PROCESS.clone() } else { Arc::default() };
        let tally = Arc::new(Tally { own: AtomicUsize::new(0), against_limit });
        Self { domain, tally, budget, keepers: Mutex::default() }
    }

    /// Bytes of users' memory that are pinned now.
    pub(crate) fn pinned(&self) -> usize {
        self.tally.own.load(Relaxed)
    }

    /// The registration that `buffer` keeps, if it has one and no other thread is making it. It is never slow.
    pub(crate) fn kept(&self, buffer: &Buffer) -> Option<Pinned> {
        let Backing::Allocated(allocation) = buffer.hold.backing() else { return None };
        allocation.try_registrations()?.iter().find(|pinned| self.owns(pinned)).cloned()
    }

    /// Pins `buffer` for `access`, which is local writing or remote reading. `None` means that it
    /// must be copied instead: it is gathered, cannot be pinned, or would pass the memlock limit.
    pub(crate) fn pin(&self, buffer: &Buffer, access: Access) -> Option<Pinned> {
        let Backing::Allocated(allocation) = buffer.hold.backing() else {
            return self.register(buffer.contiguous()?, buffer.len(), access);
        };
        let mut registrations = allocation.registrations();
        if let Some(ours) = registrations.iter().find(|pinned| self.owns(pinned)) {
            return Some(ours.clone());
        }
        let start = std::ptr::with_exposed_provenance(allocation.address());
        match self.register(start, allocation.len(), Access::LOCAL_WRITE | Access::REMOTE_READ) {
            Some(whole) => {
                registrations.push(whole.clone());
                self.add_keeper(allocation);
                Some(whole)
            }
            None => self.register(buffer.contiguous()?, buffer.len(), access),
        }
    }

    fn owns(&self, pinned: &Pinned) -> bool {
        Arc::ptr_eq(&pinned.0.tally, &self.tally)
    }

    /// Freed allocations are swept out when the list is full, so freeing one takes no lock.
    fn add_keeper(&self, allocation: &Arc<Allocation>) {
        let mut keepers = self.keepers.lock();
        if keepers.len() == keepers.capacity() {
            keepers.retain(|keeper| keeper.strong_count() > 0);
            let alive = keepers.len();
            keepers.reserve(alive);
        }
        keepers.push(Arc::downgrade(allocation));
    }

    /// Takes back the registrations that buffers keep. One that is in use ends with its transfer.
    fn reclaim(&self) {
        let keepers = std::mem::take(&mut *self.keepers.lock());
        for allocation in keepers.iter().filter_map(Weak::upgrade) {
            allocation.registrations().retain(|pinned| !self.owns(pinned));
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
        let registration = Registration { dma_buf, ..Registration::new(start, length, access) };
        // SAFETY: the buffer is kept with the region, and no reference ever points into a buffer.
        let register = || unsafe { Region::new(&self.domain, &registration) };
        let region = match register() {
            Err(verbs::Error::Memlock { .. }) => {
                self.reclaim();
                register()
            }
            outcome => outcome,
        }?;
        Ok(Registered { pinned: self.count(region, length), buffer: buffer.clone() })
    }

    fn register(&self, start: *const u8, length: usize, access: Access) -> Option<Pinned> {
        if self.tally.against_limit.load(Relaxed).saturating_add(length) > self.budget {
            return None;
        }
        // SAFETY: the memory is a buffer's, which outlives its registration, and no peer may write it.
        let region = unsafe { Region::new(&self.domain, &Registration::new(start, length, access)) }
            .inspect_err(|cause| tracing::debug!("copying {length} bytes that cannot be pinned: {cause}"))
            .ok()?;
        Some(self.count(region, length))
    }

    fn count(&self, region: Region<AnyAdapter>, length: usize) -> Pinned {
        self.tally.own.fetch_add(length, Relaxed);
        self.tally.against_limit.fetch_add(length, Relaxed);
        Pinned(Arc::new(Pin { region, length, tally: Arc::clone(&self.tally) }))
    }
}

impl Drop for Registrar {
    fn drop(&mut self) {
        self.reclaim();
    }
}

impl Buffer {
    /// Whether pinning it is paid for only once.
    pub(crate) fn stays_pinned(&self) -> bool {
        matches!(self.hold.backing(), Backing::Allocated(_))
    }
}
