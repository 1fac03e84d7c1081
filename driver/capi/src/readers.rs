//! A place for a value that any thread may use while another removes it: hazard pointers.
//!
//! A reader writes the value's address into a mark of its own thread, and checks that the value is
//! still there. The remover empties the place, and waits until no mark holds that address. The
//! fence that each needs between its two steps is run for both by the remover, with `membarrier`.
//! So a C call takes no locked instruction, which on shared memory would wait for a cache miss. A counted pointer takes two.

use std::cell::Cell;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, compiler_fence, fence};
use std::time::Duration;

use portcullis::this_thread;

/// Marks are never freed. A thread that ends leaves its own to the next.
#[repr(align(128))]
struct Mark {
    reading: AtomicUsize,
    is_taken: AtomicBool,
    /// Whether the kernel lacks `membarrier`.
    needs_fence: bool,
    next: AtomicPtr<Mark>,
}

static MARKS: AtomicPtr<Mark> = AtomicPtr::new(null_mut());

/// The first thread to read, and its mark, which it keeps. It then needs no thread-local variable,
/// whose every use in a shared library is a call.
static FIRST: OnceLock<(usize, &Mark)> = OnceLock::new();

thread_local! {
    static OWN: Cell<Option<&'static Mark>> = const { Cell::new(None) };
    static ON_EXIT: GivesMarkBack = const { GivesMarkBack };
}

struct GivesMarkBack;

impl Drop for GivesMarkBack {
    fn drop(&mut self) {
        OWN.take().into_iter().for_each(|mark| mark.is_taken.store(false, Release));
    }
}

fn marks() -> impl Iterator<Item = &'static Mark> {
    // SAFETY: the list holds only leaked boxes.
    let follow = |link: &AtomicPtr<Mark>| unsafe { link.load(Acquire).as_ref() };
    std::iter::successors(follow(&MARKS), move |mark| follow(&mark.next))
}

fn membarrier(command: libc::c_int) -> bool {
    // SAFETY: the call touches no memory.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

#[cold]
fn take_mark() -> &'static Mark {
    let mark = marks().find(|mark| !mark.is_taken.swap(true, Acquire)).unwrap_or_else(|| {
        let needs_fence = !membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED);
        let new = Mark { reading: 0.into(), is_taken: true.into(), needs_fence, next: AtomicPtr::default() };
        let new: &Mark = Box::leak(Box::new(new));
        let _ = MARKS.fetch_update(SeqCst, SeqCst, |head| {
            new.next.store(head, Relaxed);
            Some(std::ptr::from_ref(new).cast_mut())
        });
        new
    });
    if FIRST.set((this_thread(), mark)).is_err() {
        // This fails in a thread that is already ending, which then keeps the mark.
        let _ = ON_EXIT.try_with(|_| ());
        OWN.set(Some(mark));
    }
    mark
}

#[inline(always)]
fn own_mark() -> Option<&'static Mark> {
    #[inline(never)]
    fn local() -> Option<&'static Mark> {
        OWN.get()
    }
    FIRST.get().filter(|(thread, _)| *thread == this_thread()).map(|&(_, mark)| mark).or_else(local)
}

/// Whether this thread is inside [`Shared::read`], as a signal handler may find it.
pub fn this_thread_is_reading() -> bool {
    own_mark().is_some_and(|mark| mark.reading.load(Relaxed) != 0)
}

/// Clears a mark, even after a panic.
struct Reading(&'static Mark);

impl Drop for Reading {
    #[inline]
    fn drop(&mut self) {
        self.0.reading.store(0, Release);
    }
}

pub struct Shared<T>(AtomicPtr<T>);

impl<T: Send + Sync> Shared<T> {
    pub const fn empty() -> Self {
        Self(AtomicPtr::new(null_mut()))
    }

    /// Lends the value, if there is one. `call` must not read any `Shared` itself.
    #[inline(always)]
    pub fn read<R>(&self, call: impl FnOnce(Option<&T>) -> R) -> R {
        let (reading, value) = (Reading(own_mark().unwrap_or_else(take_mark)), self.0.load(Relaxed));
        reading.0.reading.store(value.addr(), Relaxed);
        if reading.0.needs_fence {
            fence(SeqCst)
        } else {
            compiler_fence(SeqCst)
        }
        let confirmed = self.0.load(Acquire);
        // SAFETY: it was still there after the mark was set, so its remover waits for that mark.
        call(if confirmed == value { unsafe { confirmed.as_ref() } } else { None })
    }

    /// Fills an empty place.
    pub fn fill(&self, value: T) {
        self.0.store(Box::into_raw(Box::new(value)), Release);
    }

    /// Takes the value once no thread uses it. `hurry` is to make those that wait inside it return.
    pub fn remove(&self, hurry: impl Fn(&T)) -> Option<Box<T>> {
        let value = self.0.swap(null_mut(), SeqCst);
        // SAFETY: it came from `fill`, and only this thread will free it.
        let borrowed = unsafe { value.as_ref() }?;
        fence(SeqCst);
        membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED);
        while marks().any(|mark| mark.reading.load(Acquire) == value.addr()) {
            hurry(borrowed);
            std::thread::sleep(Duration::from_micros(200));
        }
        // SAFETY: no reader is left, and no new one can find it.
        Some(unsafe { Box::from_raw(value) })
    }

    /// Empties the place, and leaks the value.
    pub fn abandon(&self) {
        self.0.store(null_mut(), Release);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn a_value_outlives_every_reader() {
        let (place, done) = (Shared::<Arc<AtomicBool>>::empty(), AtomicBool::new(false));
        let reads = AtomicUsize::new(0);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Relaxed) {
                    place.read(|removed| {
                        let removed = removed.cloned().inspect(|_| _ = reads.fetch_add(1, Relaxed));
                        std::thread::yield_now();
                        assert!(!removed.is_some_and(|removed| removed.load(SeqCst)));
                    });
                }
            });
            for _ in 0..200 {
                let before = reads.load(Relaxed);
                place.fill(Arc::default());
                while reads.load(Relaxed) == before {
                    std::thread::yield_now();
                }
                place.remove(|_| ()).unwrap().store(true, SeqCst);
            }
            done.store(true, Relaxed);
        });
    }
}
