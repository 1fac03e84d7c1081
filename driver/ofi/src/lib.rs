//! `libportcullis-fi.so`: a provider for libfabric 1.17 and 2.x.
//!
//! It translates to `portcullis::endpoint`, and holds no protocol. A domain is a worker, and its endpoints, queues,
//! counters and registrations are that worker's. Every function trusts that a pointer from the program is null or what
//! libfabric's manual says, and that an object is not used after it has been closed.

mod abi;
mod address;
mod atomics;
mod constants;
mod counter;
mod deferred;
mod domain;
mod endpoint;
mod events;
mod fabric;
mod info;
mod memory;
mod messages;
mod object;
mod options;
mod posting;
mod queue;
mod rma;
mod vector;

use std::cell::UnsafeCell;
use std::ffi::{CStr, c_char};

const NAME: &CStr = c"portcullis";

/// `struct fi_provider`.
#[repr(C)]
struct Provider {
    version: u32,
    interface_version: u32,
    /// libfabric's own notes on the provider.
    context: UnsafeCell<[usize; 4]>,
    name: *const c_char,
    get_info: *const (),
    open_fabric: *const (),
    clean_up: *const (),
}

// SAFETY: only libfabric uses it, under a lock of its own.
unsafe impl Sync for Provider {}

const fn number(text: &str) -> u32 {
    match u32::from_str_radix(text, 10) {
        Ok(number) => number,
        Err(_) => panic!("a version is a number"),
    }
}

static PROVIDER: Provider = Provider {
    version: constants::version(
        number(env!("CARGO_PKG_VERSION_MAJOR")),
        number(env!("CARGO_PKG_VERSION_MINOR")),
    ),
    // libfabric skips a provider that is older than the program. What a later 2.x adds is declined as unknown.
    interface_version: constants::version(2, 0xffff),
    context: UnsafeCell::new([0; 4]),
    name: NAME.as_ptr(),
    get_info: info::get as *const (),
    open_fabric: fabric::open as *const (),
    clean_up: std::ptr::null(),
};

#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *const Provider {
    &PROVIDER
}
