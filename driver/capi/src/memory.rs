//! The program's memory, and descriptors of it.

use std::ffi::{c_int, c_uint, c_void};

use portcullis::Buffer;
use portcullis::portals::{DescriptorHandle, DescriptorOptions, Interface, MemoryDescriptor};

use crate::abi::*;
use crate::counters::optional_counter;
use crate::events::optional_queue;
use crate::library::{on_interface, on_object};
use crate::pointers::{In, Out};
use crate::refusal::{Outcome, check_options, invalid};

/// A null start is a way to use addresses as offsets, but only with a length that can reach them.
const SHORTEST_FROM_NULL: usize = 1 << 32;

/// The memory of a descriptor or an entry.
#[inline]
pub fn buffer(interface: &Interface, start: *mut c_void, length: usize, options: c_uint) -> Outcome<Buffer> {
    if options & PTL_IOVEC == 0 { contiguous(start, length) } else { gathered(interface, start, length) }
}

#[inline]
fn contiguous(start: *mut c_void, length: usize) -> Outcome<Buffer> {
    if start.is_null() && (1..SHORTEST_FROM_NULL).contains(&length) {
        return Err(invalid!("{} bytes start at a null pointer", { length }));
    }
    // SAFETY: Portals makes the program keep its memory valid while operations use it.
    Ok(unsafe { Buffer::from_raw_parts(start.cast(), length) })
}

fn gathered(interface: &Interface, start: *mut c_void, count: usize) -> Outcome<Buffer> {
    let most = interface.limits().buffer_parts;
    if count > most {
        return Err(invalid!("an I/O vector of {count} parts is beyond max_iovecs, which is {most}"));
    } else if count == 0 {
        return Ok(Buffer::empty());
    }
    // SAFETY: with PTL_IOVEC, the start is an array and the length counts its elements.
    let parts = unsafe { In::new(start.cast::<PtlIovec>()).array(count, "start")?.to_vec() };
    let parts = parts.iter().map(|part| contiguous(part.iov_base, part.iov_len));
    Ok(Buffer::gather(parts.collect::<Outcome<Vec<_>>>()?)?)
}

#[unsafe(no_mangle)]
extern "C" fn PtlMDBind(ni_handle: Handle, md: In<PtlMd>, md_handle: Out<Handle>) -> c_int {
    on_interface("PtlMDBind", ni_handle, |open| {
        let (md, place) = (md.get("md")?, md_handle.place("md_handle")?);
        let options = check_options(md.options, PTL_MD_OPTIONS_MASK)?;
        let mut descriptor = MemoryDescriptor::default();
        descriptor.buffer = buffer(&open.interface, md.start, md.length, options)?;
        descriptor.options = DescriptorOptions::from_bits_retain(options & !PTL_IOVEC);
        descriptor.events = optional_queue(md.eq_handle);
        descriptor.counter = optional_counter(md.ct_handle);
        place.set(open.interface.bind(descriptor)?.to_bits());
        Ok(PTL_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn PtlMDRelease(md_handle: Handle) -> c_int {
    on_object("PtlMDRelease", md_handle, |interface| {
        Ok(interface.release(DescriptorHandle::from_bits(md_handle)).map(|()| PTL_OK)?)
    })
}
