//! Work requests that are built once, and patched for each post.

use std::ptr::NonNull;

use ibverbs_sys::{self as sys, ibv_send_flags as Flags};

use crate::{LocalSlice, ReceiveRequest};

/// An unsignalled inline send. Only its bytes change between posts, so a post takes two stores
/// where building the request would take twenty.
pub(crate) struct InlineSend(NonNull<Parts>);

#[repr(C)]
struct Parts {
    work: sys::ibv_send_wr,
    slice: sys::ibv_sge,
}

// SAFETY: it owns the allocation, and the pointers in it lead only there.
unsafe impl Send for InlineSend {}
// SAFETY: a shared reference only reads.
unsafe impl Sync for InlineSend {}

impl InlineSend {
    pub(crate) fn new() -> Self {
        let parts = Parts { work: Default::default(), slice: Default::default() };
        let parts = NonNull::from(Box::leak(Box::new(parts)));
        let raw = parts.as_ptr();
        // SAFETY: the allocation is new, and is only reached through this pointer.
        unsafe {
            (*raw).work.sg_list = &raw mut (*raw).slice;
            (*raw).work.num_sge = 1;
            (*raw).work.opcode = sys::ibv_wr_opcode::IBV_WR_SEND;
            (*raw).work.send_flags = Flags::IBV_SEND_INLINE.0;
        }
        Self(parts)
    }

    /// The request, for as long as `bytes` live.
    #[inline(always)]
    pub(crate) fn of(&mut self, bytes: &[u8]) -> *mut sys::ibv_send_wr {
        // SAFETY: `&mut self` gives the allocation to this call alone.
        let slice = unsafe { &mut (*self.0.as_ptr()).slice };
        (slice.addr, slice.length) = (bytes.as_ptr().expose_provenance() as u64, bytes.len() as u32);
        self.0.as_ptr().cast()
    }
}

impl Drop for InlineSend {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box, and is not used again.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// The work request of one receive buffer. Posting it again takes one store, to chain it to the others.
pub struct PrebuiltReceive(NonNull<ReceiveParts>);

#[repr(C)]
struct ReceiveParts {
    work: sys::ibv_recv_wr,
    slice: sys::ibv_sge,
}

// SAFETY: it owns the allocation, and only a queue that is borrowed mutably follows the pointers in it.
unsafe impl Send for PrebuiltReceive {}

impl PrebuiltReceive {
    /// Builds the request for a buffer that is not empty.
    pub fn new(request: ReceiveRequest) -> Self {
        let LocalSlice { address, length, key } = request.local;
        let work = sys::ibv_recv_wr { wr_id: request.completion_id(), num_sge: 1, ..Default::default() };
        let slice = sys::ibv_sge { addr: address, length, lkey: key };
        let parts = NonNull::from(Box::leak(Box::new(ReceiveParts { work, slice })));
        // SAFETY: the allocation is new, and is only reached through this pointer.
        unsafe { (*parts.as_ptr()).work.sg_list = &raw mut (*parts.as_ptr()).slice };
        Self(parts)
    }

    /// What it was built from.
    #[inline(always)]
    pub fn request(&self) -> ReceiveRequest {
        // SAFETY: it is the first field of one.
        unsafe { Self::read(self.work()) }.0
    }

    #[inline(always)]
    pub(crate) fn work(&self) -> *mut sys::ibv_recv_wr {
        self.0.as_ptr().cast()
    }

    /// The request at `work`, and the next of its chain.
    ///
    /// # Safety
    ///
    /// `work` must be that of a live value of this type.
    #[inline(always)]
    pub(crate) unsafe fn read(work: *mut sys::ibv_recv_wr) -> (ReceiveRequest, *mut sys::ibv_recv_wr) {
        // SAFETY: the caller's promise.
        let ReceiveParts { work, slice } = unsafe { &*work.cast() };
        let local = LocalSlice { address: slice.addr, length: slice.length, key: slice.lkey };
        (ReceiveRequest { local, id: work.wr_id as u32 }, work.next)
    }
}

impl Drop for PrebuiltReceive {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box, and is not used again.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
