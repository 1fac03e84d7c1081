//! A short send whose work request is built once.

use std::ptr::NonNull;

use ibverbs_sys::{self as sys, ibv_send_flags as Flags};

use crate::{LocalSlice, Operation, SendRequest};

/// A work request, its scatter-gather entry and its bytes. Only the length, the id and one flag change
/// between posts, so a post takes three stores where building the request would take twenty.
pub struct InlineSend(NonNull<Parts>);

#[repr(C)]
struct Parts {
    work: sys::ibv_send_wr,
    slice: sys::ibv_sge,
    bytes: [u8; InlineSend::CAPACITY],
}

// SAFETY: it owns the allocation, and the pointers in it lead only there.
unsafe impl Send for InlineSend {}
// SAFETY: a shared reference only reads.
unsafe impl Sync for InlineSend {}

impl InlineSend {
    /// The most bytes that one holds.
    pub const CAPACITY: usize = 128;

    pub(crate) fn new() -> Self {
        let parts = Parts { work: Default::default(), slice: Default::default(), bytes: [0; _] };
        let parts = NonNull::from(Box::leak(Box::new(parts)));
        let raw = parts.as_ptr();
        // SAFETY: the allocation is new, and is only reached through this pointer.
        unsafe {
            (*raw).slice.addr = (&raw const (*raw).bytes).expose_provenance() as u64;
            (*raw).work.sg_list = &raw mut (*raw).slice;
            (*raw).work.num_sge = 1;
            (*raw).work.opcode = sys::ibv_wr_opcode::IBV_WR_SEND;
        }
        Self(parts)
    }

    /// Patches the request, and returns the place of its bytes. Panics if they are too many.
    #[inline(always)]
    pub(crate) fn prepare(&mut self, length: usize, id: u64, signalled: bool) -> &mut [u8] {
        let (raw, signal) = (self.0.as_ptr(), if signalled { Flags::IBV_SEND_SIGNALED.0 } else { 0 });
        // SAFETY: `&mut self` gives the allocation to this call alone.
        unsafe {
            ((*raw).slice.length, (*raw).work.wr_id) = (length as u32, id);
            (*raw).work.send_flags = Flags::IBV_SEND_INLINE.0 | signal;
            &mut (&mut (*raw).bytes)[..length]
        }
    }

    #[inline(always)]
    pub(crate) fn work(&self) -> *mut sys::ibv_send_wr {
        self.0.as_ptr().cast()
    }

    /// The same request, for an adapter that libibverbs does not drive.
    pub(crate) fn to_request(&self) -> SendRequest {
        // SAFETY: nothing writes the allocation while `self` is shared.
        let Parts { work, slice, .. } = unsafe { self.0.as_ref() };
        let local = LocalSlice { address: slice.addr, length: slice.length, key: 0 };
        let signalled = work.send_flags & Flags::IBV_SEND_SIGNALED.0 != 0;
        SendRequest { signalled, inline: true, id: work.wr_id, ..SendRequest::new(Operation::Send, local) }
    }
}

impl Drop for InlineSend {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box, and is not used again.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
