//! The state changes of a reliable queue pair.

use std::{io, ptr};

use ibverbs_sys::{self as sys, ibv_qp_attr_mask as Mask, ibv_qp_state as State};

use super::{checked, created, pointer};
use crate::{Access, Atomics, NewQueuePair, Path, QueuePairShape};

/// Credits keep a receiver ready. Should one ever not be, the sender waits 0.64 ms and tries again.
const NOT_READY_DELAY: u8 = 12;
const NOT_READY_RETRIES_FOR_EVER: u8 = 7;
const HOP_LIMIT: u8 = 255;
const TRIES: u32 = 3;

/// # Safety
///
/// The queue pair must be alive.
unsafe fn modify(
    queue_pair: *mut sys::ibv_qp,
    mut attributes: sys::ibv_qp_attr,
    mask: Mask,
) -> io::Result<()> {
    let mask = (mask | Mask::IBV_QP_STATE).0 as i32;
    // SAFETY: the caller's promise.
    retrying(|| checked(unsafe { sys::ibv_modify_qp(queue_pair, &mut attributes, mask) }))
}

/// The kernel gives the resolution of a peer's address about a second, which a busy network can pass.
fn retrying(mut call: impl FnMut() -> io::Result<()>) -> io::Result<()> {
    let is_final =
        |outcome: &io::Result<()>| !outcome.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::TimedOut);
    (1..TRIES).map(|_| call()).find(is_final).unwrap_or_else(call)
}

/// # Safety
///
/// The shape's handles must be alive.
pub(super) unsafe fn create(shape: &QueuePairShape, atomics: Atomics) -> io::Result<NewQueuePair> {
    let mut request = sys::ibv_qp_init_attr {
        send_cq: pointer(shape.completions),
        recv_cq: pointer(shape.completions),
        srq: shape.shared_receives.map_or(ptr::null_mut(), pointer),
        cap: sys::ibv_qp_cap {
            max_send_wr: shape.send_depth,
            max_recv_wr: shape.receive_depth,
            max_send_sge: 1,
            max_recv_sge: shape.shared_receives.is_none().into(),
            max_inline_data: shape.inline,
        },
        qp_type: sys::ibv_qp_type::IBV_QPT_RC,
        ..Default::default()
    };
    // A region's own flags decide what each key opens.
    let mut access = Access::REMOTE_READ | Access::REMOTE_WRITE;
    access.set(Access::REMOTE_ATOMIC, atomics != Atomics::None);
    let init = sys::ibv_qp_attr {
        qp_state: State::IBV_QPS_INIT,
        port_num: shape.port,
        pkey_index: shape.partition_index,
        qp_access_flags: access.bits(),
        ..Default::default()
    };
    // SAFETY: the caller's promise; the queue pair is used only once it is known not to be null.
    unsafe {
        let queue_pair = sys::ibv_create_qp(pointer(shape.domain), &mut request);
        let handle = created(queue_pair)?;
        let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        if let Err(cause) = modify(queue_pair, init, mask) {
            sys::ibv_destroy_qp(queue_pair);
            return Err(cause);
        }
        Ok(NewQueuePair { handle, number: (*queue_pair).qp_num, inline: request.cap.max_inline_data })
    }
}

/// # Safety
///
/// The queue pair must be alive.
pub(super) unsafe fn connect(queue_pair: *mut sys::ibv_qp, path: &Path) -> io::Result<()> {
    let mut address = sys::ibv_ah_attr {
        dlid: path.lid,
        sl: path.service_level,
        port_num: path.port,
        ..Default::default()
    };
    if let Some((index, gid)) = path.global {
        address.is_global = 1;
        address.grh.dgid.raw = gid.octets();
        address.grh.sgid_index = index;
        address.grh.hop_limit = HOP_LIMIT;
        address.grh.traffic_class = path.traffic_class;
    }
    let receive = sys::ibv_qp_attr {
        qp_state: State::IBV_QPS_RTR,
        ah_attr: address,
        path_mtu: path.mtu.clamp(256, 4096).ilog2() - 7,
        dest_qp_num: path.number,
        rq_psn: path.receive_sequence,
        max_dest_rd_atomic: path.reads_served,
        min_rnr_timer: NOT_READY_DELAY,
        ..Default::default()
    };
    let receive_mask = Mask::IBV_QP_AV
        | Mask::IBV_QP_PATH_MTU
        | Mask::IBV_QP_DEST_QPN
        | Mask::IBV_QP_RQ_PSN
        | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
        | Mask::IBV_QP_MIN_RNR_TIMER;
    let send = sys::ibv_qp_attr {
        qp_state: State::IBV_QPS_RTS,
        sq_psn: path.send_sequence,
        timeout: path.timeout_exponent,
        retry_cnt: path.retries,
        rnr_retry: NOT_READY_RETRIES_FOR_EVER,
        max_rd_atomic: path.reads_issued,
        ..Default::default()
    };
    let send_mask = Mask::IBV_QP_SQ_PSN
        | Mask::IBV_QP_TIMEOUT
        | Mask::IBV_QP_RETRY_CNT
        | Mask::IBV_QP_RNR_RETRY
        | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
    // SAFETY: the caller's promise.
    unsafe { modify(queue_pair, receive, receive_mask).and_then(|()| modify(queue_pair, send, send_mask)) }
}

/// # Safety
///
/// The queue pair must be alive.
pub(super) unsafe fn disconnect(queue_pair: *mut sys::ibv_qp) -> io::Result<()> {
    let error = sys::ibv_qp_attr { qp_state: State::IBV_QPS_ERR, ..Default::default() };
    // SAFETY: the caller's promise.
    unsafe { modify(queue_pair, error, Mask(0)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_call_that_timed_out_is_made_again_and_not_for_ever() {
        use libc::{EINVAL, ETIMEDOUT};
        for (codes, expected) in
            [([ETIMEDOUT, ETIMEDOUT, 0, 1], 0), ([EINVAL, 0, 0, 0], EINVAL), ([ETIMEDOUT; 4], ETIMEDOUT)]
        {
            let mut codes = codes.into_iter();
            let outcome = retrying(|| checked(codes.next().unwrap()));
            assert_eq!(outcome.err().and_then(|it| it.raw_os_error()).unwrap_or(0), expected);
        }
    }
}
