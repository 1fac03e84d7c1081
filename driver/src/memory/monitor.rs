//! Hears from the kernel when the pages under an address are replaced, so that no cached registration is stale.
//!
//! A mapping that is registered with a `userfaultfd` reports `munmap`, `mmap` over it, `mremap`, `madvise` and a
//! shrinking heap. The calling thread waits until the event has been read, so a *monitor* thread reads them all into a log.
//!
//! - That thread may be holding the allocator's lock, so the monitor never allocates or frees, and nobody does under
//!   the log's lock. Deregistering is left to a second thread, the *reaper*.
//! - The event of an `munmap` comes after the fact, when another thread may already have mapped and filled that
//!   address. So each use of a cached registration [asks the kernel](Monitor::probe) whether a change is under way.
//! - A file can be truncated with no event. So only private, anonymous memory is watched.
//! - Whole mappings are watched. Watching a part would split one, and `mremap` fails across a split.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::thread::Thread;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use portcullis_verbs::Owner;
use zerocopy::IntoBytes;

use super::cache::Cache;
use crate::background;
use crate::forking::Socket;

/// From `linux/userfaultfd.h`.
mod uffd {
    pub const USER_MODE_ONLY: i32 = 1;
    pub const VERSION: u64 = 0xaa;
    /// `EVENT_REMAP`, `EVENT_REMOVE` and `EVENT_UNMAP`.
    pub const FEATURES: u64 = 1 << 2 | 1 << 3 | 1 << 6;
    pub const API: u8 = 0x3f;
    pub const REGISTER: u8 = 0;
    pub const ZEROPAGE: u8 = 4;
    /// No page is ever protected, so this mode brings no faults.
    pub const MODE_WRITE_PROTECT: u64 = 2;
    pub const DONT_WAKE: u64 = 1;
    pub const EVENT_REMAP: u8 = 0x14;
}

/// The changes that the log remembers. A cache that falls further behind forgets all that it has.
const REMEMBERED: u64 = 1024;

struct Log {
    count: u64,
    latest: [Range<usize>; REMEMBERED as usize],
}

pub(super) struct Monitor {
    shared: Arc<Shared>,
    thread: i32,
}

struct Shared {
    file: Socket,
    log: Mutex<Log>,
}

/// What a process has once. A forked child starts afresh, for it has none of the threads, and its mappings are not watched.
pub(super) struct Process {
    owner: Owner,
    monitor: OnceLock<Result<Monitor, String>>,
    /// The caches that share its memlock limit.
    caches: Mutex<Vec<Weak<Cache>>>,
}

impl Process {
    pub(super) fn get() -> &'static Self {
        static CURRENT: AtomicPtr<Process> = AtomicPtr::new(std::ptr::null_mut());
        loop {
            let seen = CURRENT.load(SeqCst);
            // SAFETY: it only ever holds leaked boxes.
            if let Some(ours) = unsafe { seen.as_ref() }.filter(|process| !process.owner.is_ancestor()) {
                return ours;
            }
            let new = Self { owner: Owner::current(), monitor: OnceLock::new(), caches: Mutex::default() };
            let _ = CURRENT.compare_exchange(seen, Box::into_raw(Box::new(new)), SeqCst, SeqCst);
        }
    }

    /// Starts the monitor, unless that has been tried.
    pub(super) fn monitor(&self) -> Option<&Monitor> {
        self.monitor
            .get_or_init(|| Monitor::start().inspect_err(|cause| tracing::info!("{cause}")))
            .as_ref()
            .ok()
    }

    pub(super) fn started_monitor(&self) -> Option<&Monitor> {
        self.monitor.get()?.as_ref().ok()
    }

    pub(super) fn cannot_watch(&self) -> bool {
        self.monitor.get().is_some_and(Result::is_err)
    }

    pub(super) fn add_cache(&self, cache: &Arc<Cache>) {
        let mut caches = self.caches.lock().unwrap_or_else(PoisonError::into_inner);
        caches.retain(|cache| cache.strong_count() > 0);
        caches.push(Arc::downgrade(cache));
    }

    pub(super) fn caches(&self) -> Vec<Arc<Cache>> {
        self.caches.lock().unwrap_or_else(PoisonError::into_inner).iter().filter_map(Weak::upgrade).collect()
    }
}

/// Whether a thread is the monitor, which runs none of the program.
pub(crate) fn is_monitor(thread: i32) -> bool {
    Process::get().started_monitor().is_some_and(|monitor| monitor.thread == thread)
}

/// Checks that the kernel would report changes to memory, so that registrations can be cached.
///
/// # Errors
///
/// Why it would not, for a person.
pub fn check_watching() -> Result<(), String> {
    open().map(drop)
}

fn control<const N: usize>(file: &Socket, number: u8, words: &mut [u64; N]) -> nix::Result<()> {
    let request = nix::request_code_readwrite!(uffd::VERSION, number, 8 * N);
    // SAFETY: the request holds the size of the words, which is all that the kernel touches of ours.
    Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), request, words.as_mut_ptr()) }).map(drop)
}

fn open() -> Result<Socket, String> {
    let opened = Socket::open(|| {
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | uffd::USER_MODE_ONLY;
        // SAFETY: the call touches no memory, and what it returns is a descriptor of ours.
        unsafe {
            Errno::result(libc::syscall(libc::SYS_userfaultfd, flags))
                .map(|it| OwnedFd::from_raw_fd(it as i32))
        }
    });
    let agreed = opened
        .and_then(|file| control(&file, uffd::API, &mut [uffd::VERSION, uffd::FEATURES, 0]).map(|()| file));
    agreed.map_err(|cause| {
        let hint = match cause {
            Errno::EPERM | Errno::EACCES => "a container's seccomp profile or a security module forbids it",
            Errno::EINVAL | Errno::ENOSYS => "it needs Linux 5.11, built with CONFIG_USERFAULTFD",
            _ => cause.desc(),
        };
        format!("userfaultfd is not available: {hint}")
    })
}

/// What the kernel says of some watched pages.
#[derive(PartialEq)]
pub(super) enum Probe {
    /// They are still mapped and watched, and every change that has begun is in the log, or is being put there.
    Watched,
    /// Some thread is changing watched memory.
    Changing,
    Gone,
}

impl Monitor {
    fn start() -> Result<Self, String> {
        let log = Mutex::new(Log { count: 0, latest: [const { 0..0 }; _] });
        let shared = Arc::new(Shared { file: open()?, log });
        let reap = || loop {
            std::thread::park();
            Process::get().caches().iter().for_each(|cache| cache.forget_changed());
        };
        let theirs = Arc::clone(&shared);
        let started = background::spawn("portcullis-reap", reap).and_then(|(reaper, _)| {
            let reaper = reaper.thread().clone();
            background::spawn("portcullis-uffd", move || theirs.run(&reaper))
        });
        let (_, thread) =
            started.map_err(|cause| format!("cannot start a thread to watch memory: {cause}"))?;
        Ok(Self { shared, thread })
    }

    /// Watches the mappings that hold `pages`, and returns the part of them in each. `None` means that one cannot be.
    pub(super) fn watch(&self, pages: Range<usize>) -> Option<Box<[Range<usize>]>> {
        let mappings = anonymous_mappings(&pages).ok()??;
        let (start, end) = (mappings.first()?.start, mappings.last()?.end);
        let mut request = [start as u64, (end - start) as u64, uffd::MODE_WRITE_PROTECT, 0];
        control(&self.shared.file, uffd::REGISTER, &mut request).ok()?;
        Some(mappings.iter().map(|it| it.start.max(pages.start)..it.end.min(pages.end)).collect())
    }

    /// Looks at pages of one mapping, of which the first is pinned.
    ///
    /// It asks for them to be filled with zeros where they are missing, and the kernel's reason for refusing is the
    /// answer. A page that is there is left alone, and ends the call. One that is missing reads as zeros anyway.
    pub(super) fn probe(&self, pages: &Range<usize>) -> Probe {
        let mut request = [pages.start as u64, pages.len() as u64, uffd::DONT_WAKE, 0];
        match control(&self.shared.file, uffd::ZEROPAGE, &mut request) {
            Err(Errno::EEXIST) => Probe::Watched,
            Err(Errno::EAGAIN) if request[3] as i64 <= 0 => Probe::Changing,
            _ => Probe::Gone,
        }
    }

    pub(super) fn changes(&self) -> u64 {
        self.shared.log.lock().unwrap_or_else(PoisonError::into_inner).count
    }

    /// The change after the first `seen`, which it then counts. If that is forgotten, it is all of memory.
    pub(super) fn next_change(&self, seen: &mut u64) -> Option<Range<usize>> {
        let log = self.shared.log.lock().unwrap_or_else(PoisonError::into_inner);
        if log.count - *seen > REMEMBERED {
            *seen = log.count;
            return Some(0..usize::MAX);
        }
        (*seen < log.count).then(|| {
            *seen += 1;
            log.latest[((*seen - 1) % REMEMBERED) as usize].clone()
        })
    }
}

impl Shared {
    fn run(&self, reaper: &Thread) {
        loop {
            let _ = poll(&mut [PollFd::new(self.file.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
            // The thread that made a change goes on once it is read, so the lock is taken first.
            let (mut log, mut event) = (self.log.lock().unwrap_or_else(PoisonError::into_inner), [0_u64; 4]);
            loop {
                match nix::unistd::read(&self.file, event.as_mut_bytes()) {
                    Ok(_) => {}
                    // The program has closed every descriptor. Probes now fail, so nothing is cached.
                    Err(Errno::EBADF) => return,
                    Err(_) => break,
                }
                let [_, start, end, length] = event.map(|word| word as usize);
                let place = (log.count % REMEMBERED) as usize;
                log.latest[place] =
                    start..if event.as_bytes()[0] == uffd::EVENT_REMAP { start + length } else { end };
                log.count += 1;
            }
            drop(log);
            reaper.unpark();
        }
    }
}

/// The mappings that hold `pages`, if they have no gap, and all are private, anonymous and writable.
fn anonymous_mappings(pages: &Range<usize>) -> io::Result<Option<Vec<Range<usize>>>> {
    let (mut found, mut next) = (Vec::new(), pages.start);
    for line in BufReader::new(File::open("/proc/self/maps")?).split(b'\n') {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        let mut fields = line.split([' ', '-']).map(|field| usize::from_str_radix(field, 16));
        let (Some(Ok(start)), Some(Ok(end))) = (fields.next(), fields.next()) else { break };
        if end <= next {
            continue;
        }
        // After the range come the permissions, the offset, the device and the inode.
        let fields = Vec::from_iter(line.split(' ').take(5));
        if start > next || !matches!(fields[..], [_, "rw-p" | "rwxp", _, _, "0"]) {
            break;
        }
        found.push(start..end);
        next = end;
        if next >= pages.end {
            return Ok(Some(found));
        }
    }
    Ok(None)
}
