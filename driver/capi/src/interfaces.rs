//! Calls on an open interface: identity, the map, the portal table and bundles.

use std::ffi::{c_int, c_uint};
use std::sync::PoisonError;

use portcullis::portals::{Address, Portal, PortalOptions};

use crate::abi::*;
use crate::events::optional_queue;
use crate::library::{interface_handle, on_interface, on_object};
use crate::pointers::{In, Out};
use crate::refusal::{Outcome, Refusal, check_options, invalid, refusal};

#[inline]
pub fn portal(index: u32) -> Outcome<Portal> {
    u16::try_from(index).map(Portal).map_err(|_| invalid!("the table index {} is out of range", { index }))
}

#[unsafe(no_mangle)]
extern "C" fn PtlNIStatus(ni_handle: Handle, status_register: c_uint, status: Out<c_int>) -> c_int {
    on_interface("PtlNIStatus", ni_handle, |open| {
        let registers = open.interface.refusals();
        let value = match status_register {
            PTL_SR_DROP_COUNT => registers.dropped,
            PTL_SR_PERMISSION_VIOLATIONS => registers.permission_violations,
            PTL_SR_OPERATION_VIOLATIONS => registers.operation_violations,
            _ => return Err(invalid!("there is no status register {status_register}")),
        };
        status.place("status")?.set(value.try_into().unwrap_or(c_int::MAX));
        Ok(PTL_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn PtlNIHandle(handle: Handle, ni_handle: Out<Handle>) -> c_int {
    on_object("PtlNIHandle", handle, |interface| {
        let owner = interface_handle(interface.kind());
        if handle != owner && !interface.owns(handle) {
            return Err(invalid!("the handle {handle:#x} names no object"));
        }
        ni_handle.place("ni_handle")?.set(owner);
        Ok(PTL_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn PtlSetMap(ni_handle: Handle, map_size: usize, mapping: In<PtlProcess>) -> c_int {
    on_interface("PtlSetMap", ni_handle, |open| {
        // SAFETY: that is its length.
        let mapping = unsafe { mapping.array(map_size, "mapping") }?;
        if !open.interface.map().is_empty() {
            return Err(refusal!(PTL_IGNORED, "the interface already has a map"));
        }
        open.interface
            .set_map(mapping.iter().map(|process| process.to_id()).collect::<Outcome<Vec<_>>>()?)?;
        Ok(PTL_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn PtlGetMap(
    ni_handle: Handle,
    map_size: usize,
    mapping: Out<PtlProcess>,
    actual_map_size: Out<usize>,
) -> c_int {
    on_interface("PtlGetMap", ni_handle, |open| {
        let (actual, map) = (actual_map_size.place("actual_map_size")?, open.interface.map());
        if !open.interface.kind().is_logical() {
            return Err(invalid!("a physical interface has no map"));
        } else if map.is_empty() {
            return Err(refusal!(PTL_NO_SPACE, "the interface has no map yet"));
        } else if map_size > 0 {
            let processes = map.iter().take(map_size).map(|&id| Address::from(id).into());
            // SAFETY: there are no more than `map_size`.
            unsafe { mapping.place("mapping")?.set_all(processes) };
        }
        actual.set(map.len());
        Ok(PTL_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn PtlGetUid(ni_handle: Handle, uid: Out<u32>) -> c_int {
    on_interface("PtlGetUid", ni_handle, |_| {
        // SAFETY: the call touches no memory.
        uid.place("uid")?.set(unsafe { libc::geteuid() });
        Ok(PTL_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn PtlGetId(ni_handle: Handle, id: Out<PtlProcess>) -> c_int {
    on_interface("PtlGetId", ni_handle, |open| {
        let address: Address = match open.interface.kind().is_logical() {
            true => {
                open.interface.rank().ok_or_else(|| invalid!("no map has given this process a rank"))?.into()
            }
            false => open.interface.node().id().into(),
        };
        id.place("id")?.set(address.into());
        Ok(PTL_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn PtlGetPhysId(ni_handle: Handle, id: Out<PtlProcess>) -> c_int {
    on_interface("PtlGetPhysId", ni_handle, |open| {
        id.place("id")?.set(Address::from(open.interface.node().id()).into());
        Ok(PTL_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn PtlPTAlloc(
    ni_handle: Handle,
    options: c_uint,
    eq_handle: Handle,
    pt_index_req: u32,
    pt_index: Out<u32>,
) -> c_int {
    on_interface("PtlPTAlloc", ni_handle, |open| {
        let options = PortalOptions::from_bits_retain(check_options(options, PTL_PT_ALLOC_OPTIONS_MASK)?);
        let (place, events) = (pt_index.place("pt_index")?, optional_queue(eq_handle));
        if options.contains(PortalOptions::FLOW_CONTROL) && events.is_none() {
            return Err(refusal!(PTL_PT_EQ_NEEDED, "flow control needs an event queue"));
        }
        let wanted = (pt_index_req != PTL_PT_ANY).then(|| portal(pt_index_req)).transpose()?;
        let opened = open.interface.open_portal(wanted, events, options).map_err(|cause| {
            Refusal::from(cause).recode(PTL_IN_USE, PTL_PT_IN_USE).recode(PTL_NO_SPACE, PTL_PT_FULL)
        })?;
        place.set(opened.0.into());
        Ok(PTL_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn PtlPTFree(ni_handle: Handle, pt_index: u32) -> c_int {
    on_interface("PtlPTFree", ni_handle, |open| {
        let closed = open.interface.close_portal(portal(pt_index)?);
        closed.map(|()| PTL_OK).map_err(|cause| Refusal::from(cause).recode(PTL_IN_USE, PTL_PT_IN_USE))
    })
}

#[unsafe(no_mangle)]
extern "C" fn PtlPTDisable(ni_handle: Handle, pt_index: u32) -> c_int {
    on_interface("PtlPTDisable", ni_handle, |open| {
        Ok(open.interface.disable_portal(portal(pt_index)?).map(|()| PTL_OK)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn PtlPTEnable(ni_handle: Handle, pt_index: u32) -> c_int {
    on_interface("PtlPTEnable", ni_handle, |open| {
        Ok(open.interface.enable_portal(portal(pt_index)?).map(|()| PTL_OK)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn PtlStartBundle(ni_handle: Handle) -> c_int {
    on_interface("PtlStartBundle", ni_handle, |open| {
        open.bundles.lock().unwrap_or_else(PoisonError::into_inner).push(open.interface.bundle());
        Ok(PTL_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn PtlEndBundle(ni_handle: Handle) -> c_int {
    on_interface("PtlEndBundle", ni_handle, |open| {
        let bundle = open.bundles.lock().unwrap_or_else(PoisonError::into_inner).pop();
        bundle.map(|_ended| PTL_OK).ok_or_else(|| invalid!("no bundle has been started"))
    })
}
