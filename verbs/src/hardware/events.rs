//! Completion notifications and asynchronous events.

use std::ffi::{CStr, c_char};
use std::os::fd::RawFd;
use std::{io, ptr};

use ibverbs_sys as sys;

use super::Context;
use crate::{AsyncEvent, Status};

pub(super) fn never_block(descriptor: RawFd) {
    // SAFETY: setting a flag touches no memory, and cannot fail on an open descriptor.
    unsafe {
        libc::fcntl(descriptor, libc::F_SETFL, libc::fcntl(descriptor, libc::F_GETFL) | libc::O_NONBLOCK)
    };
}

/// # Safety
///
/// The channel must be alive.
pub(super) unsafe fn drain_channel(channel: *mut sys::ibv_comp_channel) -> bool {
    let (mut queue, mut context, mut any) = (ptr::null_mut(), ptr::null_mut(), false);
    // SAFETY: the channel is alive, and destroying a queue waits for its events to be acknowledged.
    unsafe {
        while sys::ibv_get_cq_event(channel, &mut queue, &mut context) == 0 {
            sys::ibv_ack_cq_events(queue, 1);
            any = true;
        }
    }
    any
}

pub(super) fn next(context: &Context) -> Option<AsyncEvent> {
    let mut event = sys::ibv_async_event::default();
    // SAFETY: the context is open. The event's type says which member of its union is set, and
    // the object that it names cannot be destroyed before the acknowledgement.
    unsafe {
        if sys::ibv_get_async_event(context.0.as_ptr(), &mut event) != 0 {
            // Once a device has been removed, reading its events fails.
            return (io::Error::last_os_error().raw_os_error() == Some(libc::EIO))
                .then_some(AsyncEvent::DeviceFailed);
        }
        let words = text(sys::ibv_event_type_str(event.event_type));
        let translated = match event.event_type {
            sys::IBV_EVENT_DEVICE_FATAL => AsyncEvent::DeviceFailed,
            sys::IBV_EVENT_PORT_ERR => AsyncEvent::PortDown(event.element.port_num as u8),
            sys::IBV_EVENT_PORT_ACTIVE => AsyncEvent::PortUp(event.element.port_num as u8),
            sys::IBV_EVENT_QP_FATAL | sys::IBV_EVENT_QP_REQ_ERR | sys::IBV_EVENT_QP_ACCESS_ERR => {
                AsyncEvent::QueuePairFailed { number: (*event.element.qp).qp_num, cause: words }
            }
            sys::IBV_EVENT_QP_LAST_WQE_REACHED => AsyncEvent::LastReceiveReached((*event.element.qp).qp_num),
            sys::IBV_EVENT_CQ_ERR | sys::IBV_EVENT_SRQ_ERR => AsyncEvent::QueueFailed(words),
            _ => AsyncEvent::Notice(words),
        };
        sys::ibv_ack_async_event(&mut event);
        Some(translated)
    }
}

pub(crate) fn status_text(status: Status) -> String {
    // SAFETY: the function returns a static string for any value.
    unsafe { text(sys::ibv_wc_status_str(status.0)) }
}

/// # Safety
///
/// `string` must be a C string.
pub(super) unsafe fn text(string: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}
