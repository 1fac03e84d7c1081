//! Counters, and the triggered operations that change them.

use std::ffi::{c_int, c_uint};

use portcullis::portals::{Action, Count, Counter};

use crate::abi::*;
use crate::events::{time_out, unless_uninitialised};
use crate::library::{check_not_aborted, on_interface, on_object, with_owner};
use crate::pointers::{In, Out, with_slice};
use crate::refusal::{Outcome, answer, invalid};

#[inline]
pub fn optional_counter(handle: Handle) -> Option<Counter> {
    (handle != PTL_CT_NONE).then(|| Counter::from_bits(handle))
}

fn one_sided(increment: PtlCount) -> Outcome<Count> {
    match increment {
        PtlCount { success: 1.., failure: 1.. } => {
            Err(invalid!("an increment adds successes or failures, not both"))
        }
        _ => Ok(increment.into()),
    }
}

#[unsafe(no_mangle)]
extern "C" fn PtlCTAlloc(ni_handle: Handle, ct_handle: Out<Handle>) -> c_int {
    on_interface("PtlCTAlloc", ni_handle, |open| {
        ct_handle.place("ct_handle")?.set(open.interface.create_counter()?.to_bits());
        Ok(PTL_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn PtlCTFree(ct_handle: Handle) -> c_int {
    on_object("PtlCTFree", ct_handle, |interface| {
        Ok(interface.free_counter(Counter::from_bits(ct_handle)).map(|()| PTL_OK)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn PtlCTCancelTriggered(ct_handle: Handle) -> c_int {
    on_object("PtlCTCancelTriggered", ct_handle, |interface| {
        Ok(interface.cancel_triggers(Counter::from_bits(ct_handle)).map(|()| PTL_OK)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn PtlCTGet(ct_handle: Handle, event: Out<PtlCount>) -> c_int {
    on_object("PtlCTGet", ct_handle, |interface| {
        event.place("event")?.set(interface.count(Counter::from_bits(ct_handle))?.into());
        Ok(PTL_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn PtlCTWait(ct_handle: Handle, test: u64, event: Out<PtlCount>) -> c_int {
    on_object("PtlCTWait", ct_handle, |interface| {
        let place = event.place("event")?;
        check_not_aborted()?;
        // In C a failure ends the wait well, and the program looks at the count.
        if let Some((_, count)) = interface.poll_counters(&[(Counter::from_bits(ct_handle), test)], None)? {
            place.set(count.into());
        }
        Ok(PTL_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn PtlCTPoll(
    ct_handles: In<Handle>,
    tests: In<u64>,
    size: c_uint,
    timeout: c_uint,
    event: Out<PtlCount>,
    which: Out<c_uint>,
) -> c_int {
    answer("PtlCTPoll", || {
        // SAFETY: that is its length.
        let handles =
            unsafe { ct_handles.array(size as usize, "ct_handles") }.map_err(unless_uninitialised)?;
        with_owner(handles[0], |open| {
            // SAFETY: it has the same length.
            let tests = unsafe { tests.array(handles.len(), "tests") }?;
            let (place, which) = (event.place("event")?, which.place("which")?);
            check_not_aborted()?;
            let pair = |index| (Counter::from_bits(handles[index]), tests[index]);
            let found = with_slice(handles.len(), pair, |pairs| {
                open.interface.poll_counters(pairs, time_out(timeout))
            })?;
            let Some((index, count)) = found else { return Ok(PTL_CT_NONE_REACHED) };
            which.set(index as c_uint);
            place.set(count.into());
            Ok(PTL_OK)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn PtlCTSet(ct_handle: Handle, new_ct: PtlCount) -> c_int {
    on_object("PtlCTSet", ct_handle, |interface| {
        Ok(interface.set_count(Counter::from_bits(ct_handle), new_ct.into()).map(|()| PTL_OK)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn PtlCTInc(ct_handle: Handle, increment: PtlCount) -> c_int {
    on_object("PtlCTInc", ct_handle, |interface| {
        Ok(interface.increment(Counter::from_bits(ct_handle), one_sided(increment)?).map(|()| PTL_OK)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn PtlTriggeredCTInc(
    ct_handle: Handle,
    increment: PtlCount,
    trig_ct_handle: Handle,
    threshold: u64,
) -> c_int {
    on_object("PtlTriggeredCTInc", ct_handle, |interface| {
        let action = Action::Increment(Counter::from_bits(ct_handle), one_sided(increment)?);
        Ok(interface.trigger(Counter::from_bits(trig_ct_handle), threshold, action).map(|()| PTL_OK)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn PtlTriggeredCTSet(
    ct_handle: Handle,
    new_ct: PtlCount,
    trig_ct_handle: Handle,
    threshold: u64,
) -> c_int {
    on_object("PtlTriggeredCTSet", ct_handle, |interface| {
        let action = Action::SetCount(Counter::from_bits(ct_handle), new_ct.into());
        Ok(interface.trigger(Counter::from_bits(trig_ct_handle), threshold, action).map(|()| PTL_OK)?)
    })
}
