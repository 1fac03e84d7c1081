//! What a forked child gives up as it starts: its sockets, and its way into each inherited node.
//!
//! Peers learn of a process's death when its sockets close. A child that held copies, such as a
//! data loader's worker, would hide the death for as long as it lived, and keep the id taken.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use slab::Slab;

struct Registry {
    sockets: BTreeSet<RawFd>,
    hooks: Slab<Box<dyn Fn() + Send>>,
}

type Locked = MutexGuard<'static, Registry>;

thread_local! {
    /// The lock, while this thread forks. It has no destructor, so it is there until the thread's end.
    static HELD: Cell<Option<ManuallyDrop<Locked>>> = const { Cell::new(None) };
}

fn registry() -> Locked {
    static REGISTRY: Mutex<Registry> = Mutex::new(Registry { sockets: BTreeSet::new(), hooks: Slab::new() });
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(|| {
        // SAFETY: the C library forgets the handlers if this code is unloaded.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    });
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    HELD.set(Some(ManuallyDrop::new(registry())));
}

extern "C" fn in_parent() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

/// The numbers stay taken, for the child still has the values that own them.
extern "C" fn in_child() {
    let Some(mut registry) = HELD.take().map(ManuallyDrop::into_inner) else { return };
    registry.hooks.iter().for_each(|(_, hook)| hook());
    for socket in std::mem::take(&mut registry.sockets) {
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

/// Runs in each forked child until it is dropped. It must take no lock, for the child lacks their holders.
pub(crate) struct ChildHook(usize);

impl ChildHook {
    pub fn new(hook: impl Fn() + Send + 'static) -> Self {
        Self(registry().hooks.insert(Box::new(hook)))
    }
}

impl Drop for ChildHook {
    fn drop(&mut self) {
        drop(registry().hooks.remove(self.0));
    }
}

/// A socket that is closed in a forked child.
pub(crate) struct Socket(ManuallyDrop<OwnedFd>);

impl Socket {
    /// No fork happens while `make` runs.
    pub fn open<E>(make: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        let mut registry = registry();
        let socket = make()?;
        registry.sockets.insert(socket.as_raw_fd());
        Ok(Self(ManuallyDrop::new(socket)))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let mut registry = registry();
        registry.sockets.remove(&self.as_raw_fd());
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
