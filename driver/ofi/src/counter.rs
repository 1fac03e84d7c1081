//! Counters, which are those of Portals.

use std::ffi::c_int;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use portcullis::portals::{self, Count};

use crate::constants::*;
use crate::domain::Domain;
use crate::events::timeout;
use crate::object::{Class, Code, Held, Object, Pointer, refuse, status, table};

pub struct Counter {
    pub domain: Held<Domain>,
    pub handle: portals::Counter,
    /// The failures that the program knows of. Any more end a wait, even if they came before it began.
    known_failures: AtomicU64,
}

#[repr(C)]
pub struct Attributes {
    events: u32,
    wait_object: u32,
}

impl Class for Counter {
    const CLASS: usize = 15;

    fn close(&self) {
        // It fails only in a forked child, where the counter is the parent's.
        let _ = self.domain.worker.close_counter(self.handle);
    }
}

impl Counter {
    /// It makes progress first, for a program may read it in a loop.
    fn read(&self) -> Count {
        self.domain.worker.wait_count(self.handle, Some(Duration::ZERO), |_| false).unwrap_or_default()
    }

    fn change(&self, change: impl FnOnce(Count) -> Count) -> isize {
        status(|| Ok(self.domain.worker.change_count(self.handle, change)?))
    }
}

pub extern "C" fn open(
    domain: &Object<Domain>,
    attributes: Pointer<Attributes>,
    out: Pointer<Pointer<Object<Counter>>>,
    context: u64,
) -> isize {
    status(|| {
        out.set(Pointer::default())?;
        if !matches!(
            attributes.get()?,
            Attributes { events: 0, wait_object: WAIT_NONE | WAIT_UNSPEC | WAIT_YIELD }
        ) {
            return Err(refuse(
                libc::ENOSYS,
                "a counter counts operations, and is waited for by fi_cntr_wait",
            ));
        }
        let handle = domain.worker.open_counter()?;
        let counter = Counter { domain: domain.hold(), handle, known_failures: AtomicU64::new(0) };
        Object::open(
            counter,
            &[table![read, read_errors, add, set, wait, add_errors, set_errors]],
            context,
            out,
        )
    })
}

extern "C" fn read(counter: &Object<Counter>) -> u64 {
    counter.read().success
}

extern "C" fn read_errors(counter: &Object<Counter>) -> u64 {
    let failures = counter.read().failure;
    counter.known_failures.store(failures, Relaxed);
    failures
}

extern "C" fn add(counter: &Object<Counter>, more: u64) -> isize {
    counter.change(|count| Count { success: count.success.wrapping_add(more), ..count })
}

extern "C" fn set(counter: &Object<Counter>, success: u64) -> isize {
    counter.change(|count| Count { success, ..count })
}

extern "C" fn add_errors(counter: &Object<Counter>, more: u64) -> isize {
    counter.change(|count| Count { failure: count.failure.wrapping_add(more), ..count })
}

extern "C" fn set_errors(counter: &Object<Counter>, failure: u64) -> isize {
    counter.known_failures.store(failure, Relaxed);
    counter.change(|count| Count { failure, ..count })
}

extern "C" fn wait(counter: &Object<Counter>, threshold: u64, milliseconds: c_int) -> isize {
    status(|| {
        let known = counter.known_failures.load(Relaxed);
        let is_over = |count: Count| count.success >= threshold || count.failure != known;
        match counter.domain.worker.wait_count(counter.handle, timeout(milliseconds), is_over)? {
            count if count.success >= threshold => Ok(()),
            count if count.failure != known => {
                counter.known_failures.store(count.failure, Relaxed);
                Err(Code(EAVAIL))
            }
            _ => Err(Code(libc::ETIMEDOUT)),
        }
    })
}
