//! Registering, sending, receiving, flushing and testing. A buffer is only ever an address here,
//! for it may be a GPU's.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::ptr;

use portcullis::Buffer;
use portcullis::channel::{MAX_PARTS, Memory, Placement, Span};

use crate::abi::{Code, POINTER_CUDA, POINTER_HOST, Unused};
use crate::connections::{Connection, End, Ticket, free};
use crate::refusal::{Outcome, Refusal, answer, given, misuse, result};

/// What NCCL calls a memory handle.
pub struct Region {
    memory: Memory,
    start: usize,
}

/// # Safety
///
/// `region` must be null, or valid for `'a`.
unsafe fn span<'a>(region: *const Region, address: usize, length: usize) -> Outcome<Span<'a>> {
    if length == 0 {
        return Ok(Span::default());
    }
    // SAFETY: the caller's promise.
    let Region { memory, start } = unsafe { given(region, "memory handle") }?;
    memory.span(address.wrapping_sub(*start), length).map_err(|_| {
        misuse!("{length} bytes at {address:#x} are outside the memory registered at {start:#x}")
    })
}

/// One of the arrays of a receive or a flush.
///
/// # Safety
///
/// It must be null, or have `count` elements for `'a`.
pub unsafe fn group<'a, T>(first: *const T, count: c_int) -> Outcome<&'a [T]> {
    if first.is_null() || !(1..=MAX_PARTS as c_int).contains(&count) {
        return Err(misuse!("it takes arrays of 1 to {MAX_PARTS} buffers, but has {count} at {first:?}"));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(first, count as usize) })
}

pub unsafe extern "C" fn register(
    connection: *const Connection,
    start: *mut u8,
    length: usize,
    kind: c_int,
    out: *mut *mut Region,
) -> Code {
    // SAFETY: NCCL's promise.
    unsafe { register_dma_buf(connection, start, length, kind, 0, -1, out) }
}

/// A negative `file` stands for no dma-buf.
pub unsafe extern "C" fn register_dma_buf(
    connection: *const Connection,
    start: *mut u8,
    length: usize,
    kind: c_int,
    offset: u64,
    file: c_int,
    out: *mut *mut Region,
) -> Code {
    answer("regMr", || {
        // SAFETY: NCCL's promise. It keeps the file until this returns, and the memory until it is deregistered.
        let (out, connection, buffer, file) = unsafe {
            let file = (file >= 0).then(|| BorrowedFd::borrow_raw(file));
            let buffer = Buffer::from_raw_parts(start, length);
            (result(out, ptr::null_mut())?, given(connection, "connection")?, buffer, file)
        };
        if ![POINTER_HOST, POINTER_CUDA].contains(&kind) {
            return Err(misuse!("{kind} is not a type of memory"));
        }
        // NCCL gives the offset of the buffer's page, and verbs wants that of its first byte.
        // SAFETY: the call touches no memory.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
        let offset = if offset.is_multiple_of(page) { offset | (start.addr() as u64 % page) } else { offset };
        let placement =
            Placement { on_device: kind == POINTER_CUDA, dma_buf: file.map(|file| (file, offset)) };
        let registered = match &connection.end {
            End::Sending(sender) => sender.register(&buffer, placement),
            End::Receiving(receiver) => receiver.register(&buffer, placement),
        };
        let memory = registered.map_err(|cause| {
            let what = match placement {
                Placement { dma_buf: Some(_), .. } => "a dma-buf",
                Placement { on_device: true, .. } => "GPU memory, which needs the nvidia-peermem module",
                _ => "host memory",
            };
            Refusal(Code::SystemError, format!("cannot register {length} bytes of {what}: {cause}"))
        })?;
        *out = Box::into_raw(Box::new(Region { memory, start: start.addr() }));
        Ok(())
    })
}

pub unsafe extern "C" fn deregister(_: Unused, region: *mut Region) -> Code {
    // SAFETY: NCCL's promise.
    unsafe { free("deregMr", region) }
}

pub unsafe extern "C" fn send(
    connection: *const Connection,
    address: usize,
    length: usize,
    tag: c_int,
    region: *const Region,
    _: Unused,
    out: *mut *const Ticket,
) -> Code {
    answer("isend", || {
        // SAFETY: NCCL's promise.
        let (out, connection, source) = unsafe {
            (result(out, ptr::null())?, given(connection, "connection")?, span(region, address, length)?)
        };
        if c_int::try_from(length).is_err() {
            return Err(misuse!("a send of {length} bytes is more than `test` can report"));
        }
        *out = connection.ticket(connection.sender()?.send(source, tag)?);
        Ok(())
    })
}

pub unsafe extern "C" fn receive(
    connection: *const Connection,
    count: c_int,
    addresses: *const usize,
    lengths: *const usize,
    tags: *const c_int,
    regions: *const *const Region,
    _: Unused,
    out: *mut *const Ticket,
) -> Code {
    // SAFETY: NCCL's promise.
    answer("irecv", || unsafe {
        let (out, connection) = (result(out, ptr::null())?, given(connection, "connection")?);
        let (addresses, lengths) = (group(addresses, count)?, group(lengths, count)?);
        let (tags, regions) = (group(tags, count)?, group(regions, count)?);
        let parts = &mut [(Span::default(), 0); MAX_PARTS][..tags.len()];
        for (index, part) in parts.iter_mut().enumerate() {
            *part = (span(regions[index], addresses[index], lengths[index])?, tags[index]);
        }
        *out = connection.ticket(connection.receiver()?.receive(parts)?);
        Ok(())
    })
}

/// To NCCL a null request from this call means "flushed", so it cannot stand for "try again".
pub unsafe extern "C" fn flush(
    connection: *const Connection,
    count: c_int,
    addresses: *const usize,
    lengths: *const c_int,
    regions: *const *const Region,
    out: *mut *const Ticket,
) -> Code {
    // SAFETY: NCCL's promise.
    answer("iflush", || unsafe {
        let (out, connection) = (result(out, ptr::null())?, given(connection, "connection")?);
        let (addresses, lengths) = (group(addresses, count)?, group(lengths, count)?);
        let regions = group(regions, count)?;
        let first_bytes = &mut [Span::default(); MAX_PARTS][..regions.len()];
        for (index, byte) in first_bytes.iter_mut().enumerate() {
            *byte = span(regions[index], addresses[index], usize::from(lengths[index] > 0))?;
        }
        *out = connection.ticket(connection.receiver()?.flush(first_bytes)?);
        Ok(())
    })
}

pub unsafe extern "C" fn test(ticket: *const Ticket, done: *mut c_int, sizes: *mut c_int) -> Code {
    answer("test", || {
        // SAFETY: NCCL's promise; and a ticket lives in its connection.
        let (done, request, connection) = unsafe {
            let (done, ticket) = (result(done, 0)?, given(ticket, "request")?);
            (done, ticket.request, &*ticket.connection)
        };
        let mut lengths = [0; MAX_PARTS];
        let ended = match &connection.end {
            End::Sending(sender) => sender.test(request)?.map(|length| {
                lengths[0] = length;
                &lengths[..1]
            }),
            End::Receiving(receiver) => receiver.test(request, &mut lengths)?,
        };
        *done = ended.is_some().into();
        for (index, &length) in ended.filter(|_| !sizes.is_null()).into_iter().flatten().enumerate() {
            // SAFETY: NCCL has room for a size for each of the request's buffers.
            unsafe { sizes.add(index).write(length as c_int) };
        }
        Ok(())
    })
}
