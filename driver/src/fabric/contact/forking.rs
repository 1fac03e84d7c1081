//! Sockets that a forked child does not keep.
//!
//! Peers learn of a process's death when its sockets close. A child that held copies, such as a
//! data loader's worker, would hide the death for as long as it lived, and keep the id taken.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

type Open = MutexGuard<'static, BTreeSet<RawFd>>;

thread_local! {
    /// The lock, while this thread forks. It has no destructor, so it is there until the thread's end.
    static HELD: Cell<Option<ManuallyDrop<Open>>> = const { Cell::new(None) };
}

fn open_sockets() -> Open {
    static OPEN: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    HELD.set(Some(ManuallyDrop::new(open_sockets())));
}

extern "C" fn in_parent() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

/// The numbers stay taken, for the child still has the values that own them.
extern "C" fn in_child() {
    let Some(mut open) = HELD.take().map(ManuallyDrop::into_inner) else { return };
    for socket in std::mem::take(&mut *open) {
        // SAFETY: the socket is ours, and no other thread can take its number while it is closed.
        unsafe {
            libc::close(socket);
            let inert = libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK);
            if inert != socket {
                libc::dup3(inert, socket, libc::O_CLOEXEC);
                libc::close(inert);
            }
        }
    }
}

/// A socket of the side channel.
pub(super) struct Socket(ManuallyDrop<OwnedFd>);

impl Socket {
    /// No fork happens while `make` runs.
    pub fn open<E>(make: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        static HOOKS: Once = Once::new();
        HOOKS.call_once(|| {
            // SAFETY: the C library forgets the handlers if this code is unloaded.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        });
        let mut open = open_sockets();
        let socket = make()?;
        open.insert(socket.as_raw_fd());
        Ok(Self(ManuallyDrop::new(socket)))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let mut open = open_sockets();
        open.remove(&self.as_raw_fd());
        // SAFETY: the field is not used again. It is closed here, so that no fork comes between.
        unsafe { ManuallyDrop::drop(&mut self.0) }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
