//! Asymmetric memory barriers: free on the side that runs often, a system call on the side that is rare.
//!
//! Two threads that each store a flag and then load the other's need a full fence between the two
//! steps. On the hot path that fence would wait for every store in flight, which after a write to
//! shared memory is a cache miss. With `membarrier`, the rare side fences on behalf of both.

use std::sync::OnceLock;
use std::sync::atomic::{Ordering::SeqCst, compiler_fence, fence};

fn membarrier(command: libc::c_int) -> bool {
    // SAFETY: the call touches no memory.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

/// Whether this kernel lets [`light`] stand in for a fence. The first call is cheapest before any
/// thread is started.
pub(crate) fn available() -> bool {
    static REGISTERED: OnceLock<bool> = OnceLock::new();
    *REGISTERED.get_or_init(|| {
        membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED)
            && membarrier(libc::MEMBARRIER_CMD_REGISTER_GLOBAL_EXPEDITED)
    })
}

/// The frequent side. It is a fence only against a heavy barrier, and only if one is [`available`].
#[inline]
pub(crate) fn light() {
    compiler_fence(SeqCst);
}

/// The rare side, against the threads of this process.
pub(crate) fn heavy_in_process() {
    fence(SeqCst);
    assert!(membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED), "membarrier failed after it was registered");
}

/// The rare side, against the other processes of this host.
pub(crate) fn heavy_in_host() {
    fence(SeqCst);
    if available() {
        membarrier(libc::MEMBARRIER_CMD_GLOBAL_EXPEDITED);
    }
}
