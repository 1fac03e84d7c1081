//! Event queues.

use std::ffi::{c_int, c_uint};
use std::time::Duration;

use portcullis::ErrorKind;
use portcullis::portals::{Event, EventQueue, Interface};

use crate::abi::*;
use crate::library::{check_initialised, check_not_aborted, on_interface, on_object, with_owner};
use crate::pointers::{In, Out, Place};
use crate::refusal::{Outcome, Refusal, answer};

pub fn optional_queue(handle: Handle) -> Option<EventQueue> {
    (handle != PTL_EQ_NONE).then(|| EventQueue::from_bits(handle))
}

#[inline]
pub fn time_out(milliseconds: c_uint) -> Option<Duration> {
    match milliseconds {
        0 => Some(Duration::ZERO),
        PTL_TIME_FOREVER => None,
        _ => Some(Duration::from_millis(milliseconds.into())),
    }
}

/// For an array of handles that cannot be read: a missing `PtlInit` is the graver mistake.
#[cold]
pub fn unless_uninitialised(refusal: Refusal) -> Refusal {
    check_initialised().err().unwrap_or(refusal)
}

#[inline(always)]
fn deliver(event: &Event, place: &Place<PtlEvent>) -> c_int {
    let (operation, datatype) =
        event.arithmetic.map_or((0, 0), |(operation, datatype)| (operation as u8, datatype as u8));
    place.set(PtlEvent {
        start: event.address,
        user_ptr: event.context,
        hdr_data: event.header_data,
        match_bits: event.match_bits,
        rlength: event.requested,
        mlength: event.length,
        remote_offset: event.remote_offset,
        initiator: event.peer.into(),
        uid: event.user,
        pt_index: event.portal.0.into(),
        r#type: event.kind as u8,
        ptl_list: event.list as u8,
        ni_fail_type: event.failure.map_or(0, |failure| failure as u8),
        atomic_operation: operation,
        atomic_type: datatype,
    });
    if event.lost_earlier { PTL_EQ_DROPPED } else { PTL_OK }
}

#[unsafe(no_mangle)]
extern "C" fn PtlEQAlloc(ni_handle: Handle, count: usize, eq_handle: Out<Handle>) -> c_int {
    on_interface("PtlEQAlloc", ni_handle, |open| {
        eq_handle.place("eq_handle")?.set(open.interface.create_event_queue(count)?.to_bits());
        Ok(PTL_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn PtlEQFree(eq_handle: Handle) -> c_int {
    on_object("PtlEQFree", eq_handle, |interface| {
        Ok(interface.free_event_queue(EventQueue::from_bits(eq_handle)).map(|()| PTL_OK)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn PtlEQGet(eq_handle: Handle, event: Out<PtlEvent>) -> c_int {
    on_object("PtlEQGet", eq_handle, |interface| {
        let place = event.place("event")?;
        match interface
            .poll_events_into(&[eq_handle], Some(Duration::ZERO), |_, event| deliver(event, &place))
        {
            Ok(Some(code)) => Ok(code),
            Err(cause) if cause.kind() != ErrorKind::Aborted => Err(cause.into()),
            _ => Ok(PTL_EQ_EMPTY),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn PtlEQWait(eq_handle: Handle, event: Out<PtlEvent>) -> c_int {
    on_object("PtlEQWait", eq_handle, |interface| {
        let place = event.place("event")?;
        check_not_aborted()?;
        let code = interface.poll_events_into(&[eq_handle], None, |_, event| deliver(event, &place))?;
        Ok(code.unwrap_or(PTL_EQ_EMPTY))
    })
}

#[inline(always)]
fn poll(
    interface: &Interface,
    handles: &[Handle],
    timeout: c_uint,
    event: Out<PtlEvent>,
    which: Out<c_uint>,
) -> Outcome {
    let (place, which) = (event.place("event")?, which.place("which")?);
    check_not_aborted()?;
    let code = interface.poll_events_into(handles, time_out(timeout), |index, event| {
        which.set(index as c_uint);
        deliver(event, &place)
    })?;
    Ok(code.unwrap_or(PTL_EQ_EMPTY))
}

#[unsafe(no_mangle)]
extern "C" fn PtlEQPoll(
    eq_handles: In<Handle>,
    size: c_uint,
    timeout: c_uint,
    event: Out<PtlEvent>,
    which: Out<c_uint>,
) -> c_int {
    answer("PtlEQPoll", || {
        // SAFETY: that is its length.
        let handles =
            unsafe { eq_handles.array(size as usize, "eq_handles") }.map_err(unless_uninitialised)?;
        with_owner(handles[0], |open| poll(&open.interface, handles, timeout, event, which))
    })
}
