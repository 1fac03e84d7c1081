//! Whether any thread of the program could still act.
//!
//! A wait is only in vain if no other thread will ever do what it waits for. The library cannot know
//! what a thread means to do, but the kernel knows whether it can run. A thread that sleeps on a
//! private futex with no time-out (a mutex, a channel, an idle pool) or joins another thread is
//! *parked*: only a thread of this process can wake it. So if every thread is parked or blocked in the
//! library, none will act until a peer does. Any other thread might, and so might one that cannot be read.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::sync::Arc;

use parking_lot::Mutex;

/// The kernel's id for a thread.
pub(crate) type ThreadId = i32;

/// The threads of this process, as a node knows them. Ranks that are threads of one process share them.
#[derive(Clone, Default)]
pub(crate) struct Threads(Arc<Mutex<Roles>>);

#[derive(Default)]
struct Roles {
    /// Those that run none of the program: helper threads, and a launcher's client.
    own: BTreeSet<ThreadId>,
    /// Those that sleep in a wait with no time-out.
    blocked: BTreeSet<ThreadId>,
}

pub(crate) fn current() -> ThreadId {
    nix::unistd::gettid().as_raw()
}

/// Every thread of this process, if `/proc` says.
fn all() -> Option<BTreeSet<ThreadId>> {
    let entries = fs::read_dir("/proc/self/task").ok()?;
    entries.map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect()
}

/// The threads that have this name. A thread starts with the name of the one that made it.
pub(crate) fn named(name: &str) -> impl Iterator<Item = ThreadId> {
    let has_name = move |thread: &ThreadId| {
        fs::read_to_string(format!("/proc/self/task/{thread}/comm")).is_ok_and(|it| it.trim_end() == name)
    };
    all().into_iter().flatten().filter(has_name)
}

impl Threads {
    /// Notes threads that run none of the program.
    pub(crate) fn add_own(&self, threads: impl IntoIterator<Item = ThreadId>) {
        self.0.lock().own.extend(threads);
    }

    /// Notes whether the calling thread sleeps in a wait with no time-out.
    pub(crate) fn set_blocked(&self, is_blocked: bool) {
        let blocked = &mut self.0.lock().blocked;
        if is_blocked {
            blocked.insert(current());
        } else {
            blocked.remove(&current());
        }
    }

    pub(crate) fn is_blocked(&self, thread: ThreadId) -> bool {
        self.0.lock().blocked.contains(&thread)
    }

    /// Becomes a clone of `shared`, which learns what this one knew.
    pub(crate) fn merge_into(&mut self, shared: &Self) {
        let own = std::mem::take(&mut self.0.lock().own);
        shared.add_own(own);
        *self = shared.clone();
    }

    /// Whether every thread of the program but `except` is blocked or parked.
    ///
    /// One thread may wake another and then park, between the looks at the two. So all are looked at
    /// twice, and none may have run in between.
    pub(crate) fn are_idle(&self, except: Option<ThreadId>) -> bool {
        let roles = self.0.lock();
        let look = || -> Option<BTreeMap<ThreadId, u64>> {
            let all = all()?;
            let is_known = |it: &ThreadId| {
                roles.own.contains(it) || roles.blocked.contains(it) || crate::memory::is_monitor(*it)
            };
            let others = all.iter().copied().filter(|it| !is_known(it) && Some(*it) != except);
            others.map(|it| Some((it, sleeps(it).filter(|_| is_parked(it, &all))?))).collect()
        };
        look().is_some_and(|first| look() == Some(first))
    }
}

/// How often a thread has gone to sleep.
fn sleeps(thread: ThreadId) -> Option<u64> {
    let status = fs::read(format!("/proc/self/task/{thread}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:")?.trim().parse().ok())
}

fn is_parked(thread: ThreadId, all: &BTreeSet<ThreadId>) -> bool {
    // The number of the system call that it sleeps in, and then its arguments; or "running".
    let call = fs::read_to_string(format!("/proc/self/task/{thread}/syscall")).unwrap_or_default();
    let words: Vec<&str> = call.split(' ').collect();
    let [number, _, operation, value, "0x0", ..] = words[..] else { return false };
    let hex = |word: &str| u64::from_str_radix(word.trim_start_matches("0x"), 16).map(|it| it as i32);
    let (Ok(libc::SYS_futex), Ok(operation), Ok(value)) = (number.parse(), hex(operation), hex(value)) else {
        return false;
    };
    // The C library joins a thread by waiting on a shared futex that holds the thread's id.
    matches!(operation & libc::FUTEX_CMD_MASK, libc::FUTEX_WAIT | libc::FUTEX_WAIT_BITSET)
        && (operation & libc::FUTEX_PRIVATE_FLAG != 0 || all.contains(&value))
}
