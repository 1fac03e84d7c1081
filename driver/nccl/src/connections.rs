//! Listening, connecting, accepting and closing.

use std::ffi::c_int;
use std::ptr;

use portcullis::channel::{Handle, Listener, MAX_RECEIVES, MAX_SENDS, Receiver, Request, Sender};

use crate::abi::{Code, HANDLE_SIZE, Unused};
use crate::devices::endpoint;
use crate::refusal::{Outcome, answer, given, misuse, result};

pub enum End {
    Sending(Sender),
    Receiving(Receiver),
}

/// What NCCL calls a comm.
pub struct Connection {
    pub end: End,
    /// One for each request that can be in flight, so that starting one allocates nothing.
    tickets: Vec<Ticket>,
}

/// What NCCL holds for a request, and tests with nothing else beside it.
pub struct Ticket {
    pub connection: *const Connection,
    pub request: Request,
}

impl Connection {
    fn leak(end: End, most_requests: usize) -> *mut Self {
        let connection = Box::into_raw(Box::new(Self { end, tickets: Vec::new() }));
        let tickets =
            (0..most_requests as u16).map(|index| Ticket { connection, request: Request::at(index) });
        // SAFETY: it has just been allocated, and nobody else has it.
        unsafe { (*connection).tickets = tickets.collect() };
        connection
    }

    pub fn ticket(&self, request: Option<Request>) -> *const Ticket {
        request.map_or(ptr::null(), |request| &self.tickets[request.index()])
    }

    pub fn sender(&self) -> Outcome<&Sender> {
        let End::Sending(sender) = &self.end else { return Err(misuse!("the connection only receives")) };
        Ok(sender)
    }

    pub fn receiver(&self) -> Outcome<&Receiver> {
        let End::Receiving(receiver) = &self.end else { return Err(misuse!("the connection only sends")) };
        Ok(receiver)
    }
}

pub unsafe extern "C" fn listen(
    _: Unused,
    device: c_int,
    handle: *mut [u8; HANDLE_SIZE],
    out: *mut *mut Listener,
) -> Code {
    answer("listen", || {
        // SAFETY: NCCL's promise.
        let (out, handle) = unsafe { (result(out, ptr::null_mut())?, result(handle, [0; HANDLE_SIZE])?) };
        let listener = endpoint(device)?.listen();
        let bytes = listener.handle().to_bytes();
        handle[..bytes.len()].copy_from_slice(&bytes);
        *out = Box::into_raw(Box::new(listener));
        Ok(())
    })
}

pub unsafe extern "C" fn connect(
    _: Unused,
    device: c_int,
    handle: *const [u8; Handle::SIZE],
    out: *mut *mut Connection,
    _: Unused,
) -> Code {
    answer("connect", || {
        // SAFETY: NCCL's promise.
        let (out, bytes) = unsafe { (result(out, ptr::null_mut())?, given(handle, "handle")?) };
        let handle = Handle::from_bytes(*bytes).ok_or_else(|| {
            misuse!("the handle is damaged, or not from this plugin; every rank must use the same one")
        })?;
        if let Some(sender) = endpoint(device)?.connect(handle)? {
            *out = Connection::leak(End::Sending(sender), MAX_SENDS);
        }
        Ok(())
    })
}

pub unsafe extern "C" fn accept(listener: *const Listener, out: *mut *mut Connection, _: Unused) -> Code {
    answer("accept", || {
        // SAFETY: NCCL's promise.
        let (out, listener) = unsafe { (result(out, ptr::null_mut())?, given(listener, "listener")?) };
        if let Some(receiver) = listener.accept()? {
            *out = Connection::leak(End::Receiving(receiver), MAX_RECEIVES);
        }
        Ok(())
    })
}

pub unsafe extern "C" fn close(connection: *mut Connection) -> Code {
    // SAFETY: NCCL's promise.
    unsafe { free("close", connection) }
}

pub unsafe extern "C" fn close_listener(listener: *mut Listener) -> Code {
    // SAFETY: NCCL's promise.
    unsafe { free("closeListen", listener) }
}

/// Drops what NCCL was given.
///
/// # Safety
///
/// It must be null, or a leaked box that is not used again.
pub unsafe fn free<T>(function: &str, object: *mut T) -> Code {
    answer(function, || {
        if !object.is_null() {
            // SAFETY: the caller's promise.
            drop(unsafe { Box::from_raw(object) });
        }
        Ok(())
    })
}
