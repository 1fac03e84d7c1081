//! The fabric, which only opens domains and event queues.

use std::ffi::c_int;

use crate::abi::FabricAttr;
use crate::events::{self, Events};
use crate::object::{Class, Code, Fid, INVALID, Object, Pointer, status, table, unsupported};
use crate::queue::Queue;
use crate::{NAME, domain};

pub struct Fabric {
    /// The version of libfabric that the program was written for, which says how long its structures are.
    pub api_version: u32,
}

impl Class for Fabric {
    const CLASS: usize = 1;
}

pub extern "C" fn open(
    attributes: &FabricAttr,
    out: Pointer<Pointer<Object<Fabric>>>,
    context: u64,
) -> isize {
    status(|| {
        if attributes.name.text() != Some(NAME) {
            return Err(Code(libc::ENODATA));
        }
        let calls = table![domain::open, unsupported, events::open, unsupported, try_wait];
        Object::open(Fabric { api_version: attributes.api_version }, &[calls], context, out)
    })
}

/// Succeeds if the program may sleep on the queues' descriptors.
extern "C" fn try_wait(_: &Object<Fabric>, objects: Pointer<Pointer<Fid>>, count: c_int) -> isize {
    status(|| {
        objects.slice(count.try_into().map_err(|_| INVALID)?)?.iter().try_for_each(|&fid| {
            let is_empty = match (fid.object::<Queue>(), fid.object::<Events>()) {
                (Some(queue), _) => queue.arm()?,
                (_, Some(events)) => events.is_empty(),
                _ => return Err(INVALID),
            };
            if is_empty { Ok(()) } else { Err(Code(libc::EAGAIN)) }
        })
    })
}
