//! The calls on an endpoint that move no data: its options, and cancelling.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;

use portcullis::endpoint::raw::LONGEST_ATOMIC;

use crate::constants::ETOOSMALL;
use crate::endpoint::Endpoint;
use crate::info::{DEPTH, INJECT_SIZE, LONGEST_MESSAGE};
use crate::object::{Code, INVALID, Object, Pointer, Result, status, table, unsupported};

/// A multi-receive buffer is released once less than this is left, unless the program says otherwise.
pub const MIN_MULTI_RECEIVE: usize = 64;

const OPT_MIN_MULTI_RECV: c_int = 0;
const OPT_CUDA_API_PERMITTED: c_int = 10;
const OPT_SHARED_MEMORY_PERMITTED: c_int = 11;
const UNKNOWN: Code = Code(libc::ENOPROTOOPT);

pub fn calls() -> *const () {
    table![cancel, get, set, unsupported, unsupported, size_left, size_left]
}

/// The options that name a limit: the longest message, tagged message, transfer and atomic, and then the same to inject.
fn limit(option: c_int) -> Result<usize> {
    match option {
        12..=14 => Ok(LONGEST_MESSAGE),
        16..=18 => Ok(INJECT_SIZE),
        15 | 19 => Ok(LONGEST_ATOMIC),
        _ => Err(UNKNOWN),
    }
}

/// By the manual, it succeeds whether or not there is anything to cancel.
extern "C" fn cancel(endpoint: &Object<Endpoint>, context: u64) -> isize {
    status(|| Ok(endpoint.domain.worker.cancel(endpoint.number, context).map(drop)?))
}

extern "C" fn get(
    endpoint: &Object<Endpoint>,
    level: c_int,
    option: c_int,
    into: Pointer<usize>,
    room: Pointer<usize>,
) -> isize {
    status(|| {
        let value = match (level, option) {
            (0, OPT_MIN_MULTI_RECV) => endpoint.min_multi_receive.load(Relaxed),
            (0, _) => limit(option)?,
            _ => return Err(UNKNOWN),
        };
        let fits = *room.get()? >= size_of::<usize>();
        room.set(size_of::<usize>())?;
        if fits { into.set(value) } else { Err(Code(ETOOSMALL)) }
    })
}

extern "C" fn set(
    endpoint: &Object<Endpoint>,
    level: c_int,
    option: c_int,
    value: Pointer<u8>,
    length: usize,
) -> isize {
    status(|| {
        let size = || value.slice(length)?.try_into().map(usize::from_ne_bytes).map_err(|_| INVALID);
        match (level, option) {
            (0, OPT_MIN_MULTI_RECV) => size().map(|size| endpoint.min_multi_receive.store(size, Relaxed)),
            (0, OPT_CUDA_API_PERMITTED) => Ok(()),
            (0, OPT_SHARED_MEMORY_PERMITTED) if *value.get()? != 0 => Ok(()),
            // The domain has chosen its fabrics, by PORTCULLIS_FABRIC.
            (0, OPT_SHARED_MEMORY_PERMITTED) => Err(Code(libc::EOPNOTSUPP)),
            (0, _) if limit(option)? >= size()? => Ok(()),
            (0, _) => Err(INVALID),
            _ => Err(UNKNOWN),
        }
    })
}

extern "C" fn size_left() -> isize {
    DEPTH as isize
}
