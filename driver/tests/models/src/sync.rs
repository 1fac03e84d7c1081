//! The driver's `sync`, made of loom.
//!
//! The ring takes its words for plain memory, so each atomic here has the size of the real one.
//! Its value lives in a shadow: one of loom's atomics, found by the address. All start at zero.
//! Once a model has failed loom is gone, so the guards that unwind leave it alone.

use std::cell::{Cell, RefCell, UnsafeCell};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::rc::Rc;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};
use std::thread::panicking;

pub use loom::sync::atomic::fence;
pub use loom::thread::yield_now;

const SHADOWS: usize = 32;

type Shadow = Rc<UnsafeCell<loom::sync::atomic::AtomicU64>>;

// Loom's threads take turns on one real thread, and so share these.
thread_local! {
    static FLAW: Cell<Flaw> = const { Cell::new(Flaw::None) };
    static SHADOWED: RefCell<Vec<(Option<usize>, Shadow)>> = const { RefCell::new(Vec::new()) };
}

/// A mistake that a model must find.
#[derive(Clone, Copy, PartialEq)]
pub enum Flaw {
    None,
    NoRelease,
    NoAcquire,
    NoLightBarrier,
}

impl Flaw {
    pub fn is_present(self) -> bool {
        FLAW.get() == self
    }

    fn weaken(order: Ordering) -> Ordering {
        match (FLAW.get(), order) {
            (Self::NoRelease, Release) | (Self::NoAcquire, Acquire) => Relaxed,
            _ => order,
        }
    }
}

/// Runs `body` in each order that has at most so many preemptions.
pub fn check(flaw: Flaw, preemptions: usize, body: impl Fn() + Send + Sync + 'static) {
    FLAW.set(flaw);
    let mut model = loom::model::Builder::new();
    (model.preemption_bound, model.max_branches) = (Some(preemptions), 10_000);
    model.check(move || {
        // They are made before any thread, since making one counts as writing it.
        SHADOWED.set((0..SHADOWS).map(|_| (None, Shadow::default())).collect());
        body();
    });
}

fn shadow<T>(place: *const T) -> Shadow {
    SHADOWED.with_borrow_mut(|all| {
        let found = all.iter_mut().find(|(address, _)| address.is_none_or(|address| address == place.addr()));
        let (address, shadow) = found.expect("a model touches few words");
        *address = Some(place.addr());
        Rc::clone(shadow)
    })
}

/// Stores a word as `memcpy` would. Loom fails the model if any other access races with it.
pub fn write_plainly(place: *const u8, value: u64) {
    // SAFETY: only one of loom's threads runs, and loom finds any that is suspended in an access.
    unsafe { &mut *shadow(place).get() }.with_mut(|word| *word = value);
}

/// Loads a word as `memcpy` would. Loom fails the model if a store races with it.
pub fn read_plainly(place: *const u8) -> u64 {
    // SAFETY: as in `write_plainly`.
    unsafe { (*shadow(place).get()).unsync_load() }
}

macro_rules! shadowed {
    ($($name:ident($value:ty, $narrow:expr);)*) => {$(
        #[repr(transparent)]
        pub struct $name(std::sync::atomic::$name);

        #[allow(dead_code, reason = "each type has the same methods")]
        impl $name {
            pub fn new(value: $value) -> Self {
                assert_eq!(value as u64, 0);
                Self(value.into())
            }

            fn with<T>(&self, access: impl FnOnce(&loom::sync::atomic::AtomicU64) -> T) -> T {
                // SAFETY: as in `write_plainly`.
                access(unsafe { &*shadow(self).get() })
            }

            pub fn load(&self, order: Ordering) -> $value {
                $narrow(self.with(|word| word.load(Flaw::weaken(order))))
            }

            pub fn store(&self, value: $value, order: Ordering) {
                if !panicking() {
                    self.with(|word| word.store(value as u64, Flaw::weaken(order)));
                }
            }

            pub fn swap(&self, value: $value, order: Ordering) -> $value {
                $narrow(self.with(|word| word.swap(value as u64, Flaw::weaken(order))))
            }
        }
    )*};
}

shadowed! {
    AtomicU32(u32, |word| word as u32);
    AtomicU64(u64, |word| word);
    AtomicUsize(usize, |word| word as usize);
}

pub fn this_thread() -> usize {
    let mut hasher = DefaultHasher::new();
    loom::thread::current().id().hash(&mut hasher);
    hasher.finish() as usize & !1
}

/// Loom's mutex, which here can also be unlocked after its guard is forgotten.
pub struct Mutex<T: 'static> {
    held: UnsafeCell<Option<ManuallyDrop<loom::sync::MutexGuard<'static, T>>>>,
    mutex: loom::sync::Mutex<T>,
}

pub struct MutexGuard<'a, T: 'static>(&'a Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self { held: UnsafeCell::new(None), mutex: loom::sync::Mutex::new(value) }
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        // SAFETY: loom's guard is dropped before its mutex, and only the holder touches `held`.
        unsafe {
            let guard = (*std::ptr::from_ref(&self.mutex)).lock().unwrap();
            *self.held.get() = Some(ManuallyDrop::new(guard));
        }
        MutexGuard(self)
    }

    /// # Safety
    ///
    /// The caller must hold the mutex.
    pub unsafe fn force_unlock(&self) {
        // SAFETY: the caller's promise.
        drop(unsafe { (*self.held.get()).take() }.filter(|_| !panicking()).map(ManuallyDrop::into_inner));
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: this is the holder.
        unsafe { &*self.0.held.get() }.as_ref().expect("it is held")
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the holder.
        unsafe { &mut *self.0.held.get() }.as_mut().expect("it is held")
    }
}

impl<T> Drop for MutexGuard<'_, T> {
    fn drop(&mut self) {
        // SAFETY: this is the holder.
        unsafe { self.0.force_unlock() }
    }
}
