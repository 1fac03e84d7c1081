//! Sending what is still queued when the process exits with its nodes open.
//!
//! A short send completes once the library has a copy of it, and `exit` runs no destructor. So a hook
//! waits until each node's links have taken what it has sent. The nodes stay open, since other threads
//! and later hooks may still use them.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, Once, PoisonError, Weak};
use std::time::Duration;

use super::Inner;

/// A signal handler may call `exit` in a thread that holds a node's lock. So the work is done by another
/// thread, and given up if that one has not got the locks in this time.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);

const TURN: Duration = Duration::from_millis(1);

/// These are the standard library's locks, which work after a thread's locals are gone.
static NODES: Mutex<Vec<Weak<Inner>>> = Mutex::new(Vec::new());
static OPEN: AtomicUsize = AtomicUsize::new(0);

pub(super) fn register(node: &Arc<Inner>) {
    static HOOK: Once = Once::new();
    // SAFETY: the hook is a plain function that does not unwind.
    HOOK.call_once(|| _ = unsafe { libc::atexit(flush_nodes) });
    let mut nodes = NODES.lock().unwrap_or_else(PoisonError::into_inner);
    nodes.push(Arc::downgrade(node));
    OPEN.store(nodes.len(), Relaxed);
}

/// Forgets the nodes that have been dropped.
pub(super) fn prune() {
    let mut nodes = NODES.lock().unwrap_or_else(PoisonError::into_inner);
    nodes.retain(|node| node.strong_count() > 0);
    OPEN.store(nodes.len(), Relaxed);
}

extern "C" fn flush_nodes() {
    static HAS_ENTERED: (Mutex<bool>, Condvar) = (Mutex::new(false), Condvar::new());
    if OPEN.load(Relaxed) == 0 {
        return;
    }
    let flush = || {
        let nodes = NODES.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let nodes: Vec<_> = nodes.iter().filter_map(Weak::upgrade).filter(|node| node.start_exit()).collect();
        *HAS_ENTERED.0.lock().unwrap_or_else(PoisonError::into_inner) = true;
        HAS_ENTERED.1.notify_one();
        // One may wait for another, which with no helper thread moves only in its turn.
        let takes_turns = nodes.len() > 1 && nodes.iter().any(|node| node.runner.helper_thread().is_none());
        while nodes.iter().filter(|node| !node.flush(takes_turns.then_some(TURN))).count() > 0 {}
    };
    let Ok(flusher) = std::thread::Builder::new().spawn(flush) else { return };
    let has_entered = HAS_ENTERED.0.lock().unwrap_or_else(PoisonError::into_inner);
    let waited = HAS_ENTERED.1.wait_timeout_while(has_entered, LOCK_TIMEOUT, |has_entered| !*has_entered);
    if waited.is_ok_and(|(has_entered, _)| *has_entered) {
        let _ = flusher.join();
    }
}
