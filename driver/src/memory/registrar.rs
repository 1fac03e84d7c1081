//! Registers users' memory with one adapter: how much of it, with what access, and for how long.
//!
//! Registering costs more than moving the bytes, so a registration is [cached](super::cache) wherever it cannot
//! go stale. Memory that cannot be [watched](super::monitor) is registered for one transfer.
//!
//! A peer's key must open only what it was offered. With memory windows, no region is open to peers, and each
//! transfer binds a window to its own bytes. Without them, a source is registered to the byte. So it is on soft-RoCE,
//! which checks a read against the region and not against the window.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use portcullis_verbs::{self as verbs, Access, AnyAdapter, Domain, MemoryWindow, Region, Registration};

use super::cache::{Busy, Cache};
use super::monitor::Process;
use super::registration::Tally;
use super::{Backing, Buffer, Exposed, Pinned, Registered};
use crate::Result;
use crate::error::error;

/// What users' memory leaves of the memlock limit, so that connections can still be opened.
const HEADROOM: u64 = 4 << 20;

/// A buffer's own memory is registered in blocks of this size, so that its slices share registrations.
const BLOCK: usize = 2 << 20;

/// What memory is registered for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    /// A peer reads it.
    Source,
    /// Only our own work requests name it.
    Local,
}

pub(crate) struct Registrar {
    cache: Arc<Cache>,
    /// Windows that open nothing, if the device has them.
    windows: Option<Mutex<Vec<MemoryWindow<AnyAdapter>>>>,
    pub domain: Domain<AnyAdapter>,
    tally: Arc<Tally>,
    budget: usize,
    process: &'static Process,
    is_watching: AtomicBool,
}

fn range_of(buffer: &Buffer) -> Range<usize> {
    buffer.address_of(0)..buffer.address_of(buffer.len())
}

fn pages_of(range: &Range<usize>) -> Range<usize> {
    static PAGE: LazyLock<usize> = LazyLock::new(|| {
        nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE).ok().flatten().map_or(4096, |it| it as usize)
    });
    range.start / *PAGE * *PAGE..range.end.checked_next_multiple_of(*PAGE).unwrap_or(usize::MAX)
}

impl Registrar {
    pub(crate) fn new(domain: Domain<AnyAdapter>) -> Self {
        let (limit, is_hardware) = (domain.device().memlock_limit(), domain.device().is_hardware());
        let budget = limit.map_or(usize::MAX, |limit| limit.saturating_sub(HEADROOM) as usize);
        static IN_PROCESS: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);
        // Simulated ranks share a process, but each has a limit of its own.
        let against_limit = if is_hardware { IN_PROCESS.clone() } else { Arc::default() };
        let (cache, process) = (Arc::new(Cache::new()), Process::get());
        if is_hardware {
            process.add_cache(&cache);
        }
        Self {
            cache,
            windows: MemoryWindow::new(&domain).ok().map(|first| Mutex::new(vec![first])),
            domain,
            tally: Arc::new(Tally { own: AtomicUsize::new(0), made: AtomicUsize::new(0), against_limit }),
            budget,
            process,
            is_watching: AtomicBool::new(is_hardware),
        }
    }

    /// Has a simulated adapter's registrations cached by address too. A run then depends on the allocator.
    #[cfg(feature = "sim")]
    pub(crate) fn watch_memory(&self) {
        self.is_watching.store(true, Relaxed);
    }

    /// Bytes of users' memory that are pinned now.
    pub(crate) fn pinned(&self) -> usize {
        self.tally.own.load(Relaxed)
    }

    /// How often users' memory has been registered.
    pub(crate) fn registrations(&self) -> usize {
        self.tally.made.load(Relaxed)
    }

    /// Whether registering a contiguous buffer is likely to be paid for only once.
    pub(crate) fn would_keep(&self, buffer: &Buffer) -> bool {
        buffer.is_allocated() || self.is_watching.load(Relaxed) && !self.process.cannot_watch()
    }

    /// Whether the region for a role may hold only bytes that have been offered.
    fn must_be_exact(&self, role: Role) -> bool {
        role == Role::Source && (self.windows.is_none() || self.domain.device().description().is_software)
    }

    fn find(&self, buffer: &Buffer, role: Role) -> Result<Option<Pinned>, Busy> {
        self.cache.find(if self.must_be_exact(role) { &[true] } else { &[false, true] }, &range_of(buffer))
    }

    fn needs_window(exposed: &Exposed, role: Role) -> bool {
        role == Role::Source
            && exposed.window.is_none()
            && exposed.pinned.as_ref().is_some_and(|it| !it.is_open())
    }

    /// Gives `exposed` what it needs, if all of that is at hand, and says whether it was. It is never slow.
    pub(crate) fn try_expose(&self, exposed: &mut Exposed, role: Role) -> bool {
        exposed.pinned = self.find(&exposed.buffer, role).ok().flatten();
        if Self::needs_window(exposed, role) {
            exposed.window = self.windows.as_ref().and_then(|windows| windows.lock().pop());
        }
        exposed.pinned.is_some() && !Self::needs_window(exposed, role)
    }

    /// Gives `exposed` what it needs, or else leaves it unpinned, and it must be copied. A registration that is kept may
    /// cover all of `around`. One that cannot be kept is only made for `once_from` bytes or more.
    pub(crate) fn expose(&self, exposed: &mut Exposed, role: Role, around: &Buffer, once_from: usize) {
        if exposed.pinned.is_none() {
            exposed.pinned = self.pin(&exposed.buffer, role, around, once_from);
        }
        if Self::needs_window(exposed, role) {
            let spare = self.windows.as_ref().and_then(|windows| windows.lock().pop());
            exposed.window = spare.or_else(|| MemoryWindow::new(&self.domain).ok());
            exposed.pinned.take_if(|_| exposed.window.is_none());
        }
    }

    /// Takes back a window that opens nothing, if it is this adapter's.
    pub(crate) fn recycle(&self, exposed: &mut Exposed) {
        if let Some(windows) = &self.windows
            && exposed.pinned.as_ref().is_some_and(|pinned| pinned.counts_in(&self.tally))
        {
            windows.lock().extend(exposed.window.take());
        }
    }

    /// Registers the local end of one-sided work, as [`Self::expose`] does.
    pub(crate) fn pin_for_work(&self, buffer: &Buffer, once_from: usize) -> Option<Registered> {
        buffer.contiguous()?;
        Some(Registered { pinned: self.pin(buffer, Role::Local, buffer, once_from)?, buffer: buffer.clone() })
    }

    fn pin(&self, buffer: &Buffer, role: Role, around: &Buffer, once_from: usize) -> Option<Pinned> {
        loop {
            match self.find(buffer, role) {
                Ok(None) => break,
                Ok(found) => return found,
                Err(Busy) => std::thread::yield_now(),
            }
        }
        self.pin_to_keep(buffer, role, around).or_else(|| {
            let access = if role == Role::Source { Access::REMOTE_READ } else { Access::LOCAL_WRITE };
            self.register(Some(range_of(buffer)).filter(|it| it.len() >= once_from)?, access)
        })
    }

    fn pin_to_keep(&self, buffer: &Buffer, role: Role, around: &Buffer) -> Option<Pinned> {
        let (is_exact, mut exact) = (self.must_be_exact(role), range_of(buffer));
        let (wide, watched) = if let Backing::Allocated(allocation) = buffer.hold.backing() {
            let (whole, wanted) = (allocation.range(), range_of(around));
            let (start, end) = (wanted.start - whole.start, wanted.end - whole.start);
            allocation.add_cache(&self.cache);
            (
                whole.start + start / BLOCK * BLOCK..whole.end.min(whole.start + end.next_multiple_of(BLOCK)),
                Default::default(),
            )
        } else {
            let monitor = self.would_keep(buffer).then(|| self.process.monitor())??;
            let seen = monitor.changes();
            exact = self.cache.joined(is_exact, if is_exact { exact } else { pages_of(&range_of(around)) });
            (pages_of(&exact), (monitor.watch(pages_of(&exact))?, seen))
        };
        // Most memory is used both ways. And a page that is pinned only for reading may yet be copied on a write.
        let access = Access::LOCAL_WRITE
            | match self.windows {
                Some(_) => Access::BIND,
                None if is_exact => Access::REMOTE_READ,
                None => Access::empty(),
            };
        let range =
            if is_exact || watched.0.is_empty() && wide.len() > self.budget / 4 { exact } else { wide };
        let pinned = self.register(range.clone(), access)?;
        self.cache.insert((is_exact, range), pinned.clone(), watched);
        Some(pinned)
    }

    /// Every use of such a region ends in a completion, so its writes need no order among themselves.
    fn register(&self, range: Range<usize>, access: Access) -> Option<Pinned> {
        let (length, room) = (range.len(), self.budget.checked_sub(range.len())?);
        while self.tally.against_limit.load(Relaxed) > room {
            self.evict().then_some(())?;
        }
        let memory = Registration::new(
            std::ptr::with_exposed_provenance(range.start),
            length,
            access | Access::RELAXED_ORDERING,
        );
        // SAFETY: no peer may write it, and it is only used while a buffer vouches for it.
        let region = self
            .making_room(|| unsafe { Region::new(&self.domain, &memory) })
            .inspect_err(|cause| tracing::debug!("copying {length} bytes that cannot be pinned: {cause}"))
            .ok()?;
        Some(Pinned::new(region, access.contains(Access::REMOTE_READ), length, &self.tally))
    }

    /// Ends one cached registration that counts against our memlock limit, and says whether there was any.
    fn evict(&self) -> bool {
        self.cache.evict()
            || self.domain.device().is_hardware() && self.process.caches().iter().any(|cache| cache.evict())
    }

    /// Does something that pins memory, and evicts cached registrations while the memlock limit refuses it.
    pub(crate) fn making_room<T>(&self, mut pin: impl FnMut() -> verbs::Result<T>) -> verbs::Result<T> {
        let mut evictions = 1;
        loop {
            match pin() {
                // A refusal may come after most of the work, so each makes twice the room.
                Err(verbs::Error::Memlock { .. })
                    if (0..evictions).take_while(|_| self.evict()).count() > 0 =>
                {
                    evictions *= 2
                }
                outcome => return outcome,
            }
        }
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
        let registration = Registration { dma_buf, ..Registration::new(start, buffer.len(), access) };
        // SAFETY: the buffer is kept with the region, and no reference ever points into a buffer.
        let region = self.making_room(|| unsafe { Region::new(&self.domain, &registration) })?;
        Ok(Registered {
            pinned: Pinned::new(region, true, buffer.len(), &self.tally),
            buffer: buffer.clone(),
        })
    }
}
