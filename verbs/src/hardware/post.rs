//! The data path: requests become linked lists on the stack, and go to the provider.

use std::mem::MaybeUninit;
use std::{io, ptr};

use ibverbs_sys::{self as sys, ibv_send_flags as Flags, ibv_wr_opcode as Opcode};

use super::{checked, pointer, unsupported};
use crate::{
    Access, LocalSlice, Operation, PostError, ReceiveQueue, ReceiveRequest, RemoteAddress, SendRequest,
};

/// The most requests behind one doorbell.
const CHAIN: usize = 64;

/// A work request and its one scatter-gather entry. The request comes first, so that a pointer
/// to it is a pointer to the whole.
#[repr(C)]
struct Element<W> {
    work: W,
    slice: sys::ibv_sge,
}

impl<W: Default> Element<W> {
    /// Makes an element where it will be used, for it points into itself.
    ///
    /// # Safety
    ///
    /// `place` must be valid for writes.
    #[inline(always)]
    unsafe fn make(place: *mut Self, build: impl FnOnce(&mut W, *mut sys::ibv_sge) -> LocalSlice) {
        // SAFETY: the caller's promise.
        unsafe {
            let (work, slice) = (&raw mut (*place).work, &raw mut (*place).slice);
            work.write(W::default());
            slice.write(entry(build(&mut *work, slice)));
        }
    }
}

/// Fills in each request of `chain` with `build`, which is given the addresses of its scatter-gather
/// entry and of the next request, and returns its memory. The head of each piece goes to `post`.
fn post_chain<R, W: Default>(
    chain: &[R],
    build: impl Fn(&R, &mut W, *mut sys::ibv_sge, *mut W) -> LocalSlice,
    post: impl Fn(*mut W, &mut *mut W) -> Option<i32>,
) -> Result<(), PostError> {
    let mut storage = MaybeUninit::<[Element<W>; CHAIN]>::uninit();
    let first = storage.as_mut_ptr().cast::<Element<W>>();
    for (number, piece) in chain.chunks(CHAIN).enumerate() {
        for (index, request) in piece.iter().enumerate() {
            // SAFETY: `index` is below `CHAIN`, and so is `index + 1` where it is used.
            unsafe {
                let element = first.add(index);
                let next = if index + 1 < piece.len() { element.add(1).cast() } else { ptr::null_mut() };
                Element::make(element, |work, slice| build(request, work, slice, next));
            }
        }
        let mut refused = first.cast();
        let code = post(first.cast(), &mut refused);
        if code != Some(0) {
            // A provider whose doorbell fails may name no request.
            let taken = refused.addr().saturating_sub(first.addr()) / size_of::<Element<W>>();
            return Err(PostError { posted: number * CHAIN + taken.min(piece.len()), cause: refusal(code) });
        }
    }
    Ok(())
}

#[cold]
pub(crate) fn refusal(code: Option<i32>) -> io::Error {
    code.and_then(|code| checked(code).err()).unwrap_or_else(unsupported)
}

#[inline(always)]
fn entry(LocalSlice { address, length, key }: LocalSlice) -> sys::ibv_sge {
    sys::ibv_sge { addr: address, length, lkey: key }
}

#[inline(always)]
fn describe_send(request: &SendRequest, work: &mut sys::ibv_send_wr) {
    let flag = |set: bool, flag: Flags| if set { flag.0 } else { 0 };
    work.wr_id = request.id;
    work.num_sge = entries(request.local);
    work.send_flags = flag(request.signalled, Flags::IBV_SEND_SIGNALED)
        | flag(request.inline, Flags::IBV_SEND_INLINE)
        | flag(request.fenced, Flags::IBV_SEND_FENCE);
    let mut transfer = |opcode, remote: RemoteAddress| {
        (work.wr.rdma.remote_addr, work.wr.rdma.rkey) = (remote.address, remote.key);
        opcode
    };
    work.opcode = match request.operation {
        Operation::Send => Opcode::IBV_WR_SEND,
        Operation::Write(remote) => transfer(Opcode::IBV_WR_RDMA_WRITE, remote),
        Operation::Read(remote) => transfer(Opcode::IBV_WR_RDMA_READ, remote),
        Operation::WriteWithImmediate(remote, value) => {
            work.__bindgen_anon_1.imm_data = value.to_be();
            transfer(Opcode::IBV_WR_RDMA_WRITE_WITH_IMM, remote)
        }
        Operation::FetchAdd(word, addend) => {
            set_atomic(work, word, addend, 0);
            Opcode::IBV_WR_ATOMIC_FETCH_AND_ADD
        }
        Operation::CompareSwap { word, expected, new } => {
            set_atomic(work, word, expected, new);
            Opcode::IBV_WR_ATOMIC_CMP_AND_SWP
        }
        Operation::Bind { window, key, region, length } => {
            // Providers take the window's present key from its struct, and leave it to us to keep that up to date.
            // SAFETY: whoever posts a bind has its window to itself.
            unsafe { (*pointer::<sys::ibv_mw>(window)).rkey = crate::region::advanced_key(key, -1) };
            let bind = &mut work.__bindgen_anon_2;
            (bind.bind_mw.mw, bind.bind_mw.rkey) = (pointer(window), key);
            bind.bind_mw.bind_info = sys::ibv_mw_bind_info {
                mr: pointer(region),
                addr: request.local.address,
                length,
                mw_access_flags: Access::REMOTE_READ.bits(),
            };
            Opcode::IBV_WR_BIND_MW
        }
        Operation::Invalidate(key) => {
            work.__bindgen_anon_1.invalidate_rkey = key;
            Opcode::IBV_WR_LOCAL_INV
        }
    };
}

/// To some adapters an entry of length 0 means 2 GiB.
#[inline(always)]
fn entries(local: LocalSlice) -> i32 {
    (local.length != 0).into()
}

#[inline]
fn set_atomic(work: &mut sys::ibv_send_wr, word: RemoteAddress, compare_or_add: u64, swap: u64) {
    work.wr.atomic.remote_addr = word.address;
    work.wr.atomic.rkey = word.key;
    work.wr.atomic.compare_add = compare_or_add;
    work.wr.atomic.swap = swap;
}

/// Gives one request to the provider's function, and returns its code.
///
/// # Safety
///
/// As for [`sends`].
#[inline(always)]
pub(crate) unsafe fn send(
    post: unsafe extern "C" fn(*mut sys::ibv_qp, *mut sys::ibv_send_wr, *mut *mut sys::ibv_send_wr) -> i32,
    queue_pair: *mut sys::ibv_qp,
    request: &SendRequest,
) -> i32 {
    let mut slice = entry(request.local);
    let mut work = sys::ibv_send_wr { sg_list: &raw mut slice, ..Default::default() };
    describe_send(request, &mut work);
    // SAFETY: the caller's promise, and both parts live until the call returns.
    unsafe { post(queue_pair, &raw mut work, MaybeUninit::uninit().as_mut_ptr()) }
}

/// # Safety
///
/// As for [`Adapter::post_send`](crate::Adapter::post_send).
#[inline(always)]
pub(super) unsafe fn sends(
    provider: &sys::ibv_context_ops,
    queue_pair: *mut sys::ibv_qp,
    chain: &[SendRequest],
) -> Result<(), PostError> {
    post_chain(
        chain,
        #[inline(always)]
        |request, work: &mut sys::ibv_send_wr, slice, next| {
            (work.sg_list, work.next) = (slice, next);
            describe_send(request, work);
            request.local
        },
        |head, refused| {
            // SAFETY: the caller's promise, and the list lives until the call returns.
            Some(unsafe { provider.post_send?(queue_pair, head, refused) })
        },
    )
}

/// # Safety
///
/// As for [`Adapter::post_receive`](crate::Adapter::post_receive).
#[inline(always)]
pub(super) unsafe fn receives(
    provider: &sys::ibv_context_ops,
    queue: ReceiveQueue,
    chain: &[ReceiveRequest],
) -> Result<(), PostError> {
    let build = |request: &ReceiveRequest, work: &mut sys::ibv_recv_wr, sg_list, next| {
        *work = sys::ibv_recv_wr {
            wr_id: request.completion_id(),
            next,
            sg_list,
            num_sge: entries(request.local),
        };
        request.local
    };
    // SAFETY: the caller's promise, and the list lives until the call returns.
    post_chain(chain, build, |head, refused| unsafe {
        Some(match queue {
            ReceiveQueue::Own(handle) => provider.post_recv?(pointer(handle), head, refused),
            ReceiveQueue::Shared(handle) => provider.post_srq_recv?(pointer(handle), head, refused),
        })
    })
}
