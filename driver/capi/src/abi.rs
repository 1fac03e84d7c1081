//! The header's structures and constants. The test beside it holds the two to each other.

use std::ffi::{c_int, c_uint, c_void};
use std::net::Ipv4Addr;

use portcullis::portals::{Address, Count, InterfaceKind};
use portcullis::{ProcessId, Rank};

use crate::refusal::{Outcome, invalid};

#[cfg(test)]
mod tests;

pub type Handle = u32;

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*
        #[cfg(test)]
        const CONSTANTS: &[(&str, u64)] = &[$((stringify!($name), $name as u64)),*];
    };
}

constants! {
    PTL_OK: c_int = 0;
    PTL_ARG_INVALID: c_int = 1;
    PTL_CT_NONE_REACHED: c_int = 2;
    PTL_EQ_DROPPED: c_int = 3;
    PTL_EQ_EMPTY: c_int = 4;
    PTL_FAIL: c_int = 5;
    PTL_IGNORED: c_int = 6;
    PTL_IN_USE: c_int = 7;
    PTL_NO_INIT: c_int = 9;
    PTL_NO_SPACE: c_int = 10;
    PTL_PID_IN_USE: c_int = 11;
    PTL_PT_FULL: c_int = 12;
    PTL_PT_EQ_NEEDED: c_int = 13;
    PTL_PT_IN_USE: c_int = 14;
    PTL_ABORTED: c_int = 15;

    PTL_EQ_NONE: Handle = 0x3fff_ffff;
    PTL_CT_NONE: Handle = 0x5fff_ffff;
    PTL_INVALID_HANDLE: Handle = u32::MAX;
    PTL_IFACE_DEFAULT: c_uint = u32::MAX;
    PTL_TIME_FOREVER: c_uint = u32::MAX;
    PTL_PT_ANY: u32 = u32::MAX;
    PTL_UID_ANY: u32 = u32::MAX;
    PTL_RANK_ANY: u32 = u32::MAX;
    PTL_NID_ANY: u32 = 0xffff;
    PTL_PID_ANY: u32 = 0xffff;
    PTL_PID_MAX: u32 = 1024;

    PTL_NI_MATCHING: c_uint = 1;
    PTL_NI_NO_MATCHING: c_uint = 2;
    PTL_NI_LOGICAL: c_uint = 4;
    PTL_NI_PHYSICAL: c_uint = 8;
    PTL_TARGET_BIND_INACCESSIBLE: c_uint = 1;
    PTL_IOVEC: c_uint = 1;
    PTL_PT_ALLOC_OPTIONS_MASK: c_uint = 0x1f;
    PTL_MD_OPTIONS_MASK: c_uint = 0x41ff;
    PTL_LE_APPEND_OPTIONS_MASK: c_uint = 0x7fff;
    PTL_ME_APPEND_OPTIONS_MASK: c_uint = 0x7_ffff;

    PTL_SR_DROP_COUNT: c_uint = 0;
    PTL_SR_PERMISSION_VIOLATIONS: c_uint = 1;
    PTL_SR_OPERATION_VIOLATIONS: c_uint = 2;
    PTL_PRIORITY_LIST: u8 = 0;
    PTL_OVERFLOW_LIST: u8 = 1;
    PTL_SEARCH_ONLY: u8 = 0;
    PTL_SEARCH_DELETE: u8 = 1;
    PTL_NO_ACK_REQ: u8 = 0;
    PTL_ACK_REQ: u8 = 1;
    PTL_CT_ACK_REQ: u8 = 2;
    PTL_OC_ACK_REQ: u8 = 3;
}

/// Declares structures whose fields have the header's names.
macro_rules! structures {
    ($($name:ident = $c_name:ident { $($field:ident: $type:ty),* $(,)? })*) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type),* }
        )*
        #[cfg(test)]
        const STRUCTURES: &[tests::Structure] = &[$(tests::Structure {
            name: stringify!($c_name),
            size: size_of::<$name>(),
            alignment: align_of::<$name>(),
            fields: &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>())),*],
        }),*];
    };
}

structures! {
    PtlProcess = ptl_process_t { nid: u32, pid: u32 }
    PtlIovec = ptl_iovec_t { iov_base: *mut c_void, iov_len: usize }
    PtlCount = ptl_ct_event_t { success: u64, failure: u64 }
    PtlMd = ptl_md_t { start: *mut c_void, length: usize, options: c_uint, eq_handle: Handle, ct_handle: Handle }
    PtlLe = ptl_le_t { start: *mut c_void, length: usize, ct_handle: Handle, uid: u32, options: c_uint }
    PtlMe = ptl_me_t {
        start: *mut c_void, length: usize, ct_handle: Handle, uid: u32, options: c_uint,
        match_id: PtlProcess, match_bits: u64, ignore_bits: u64, min_free: usize,
    }
    PtlEvent = ptl_event_t {
        start: usize, user_ptr: u64, hdr_data: u64, match_bits: u64,
        rlength: usize, mlength: usize, remote_offset: usize,
        initiator: PtlProcess, uid: u32, pt_index: u32,
        r#type: u8, ptl_list: u8, ni_fail_type: u8, atomic_operation: u8, atomic_type: u8,
    }
    PtlLimits = ptl_ni_limits_t {
        max_entries: c_int, max_unexpected_headers: c_int, max_mds: c_int, max_cts: c_int, max_eqs: c_int,
        max_pt_index: c_int, max_iovecs: c_int, max_list_size: c_int, max_triggered_ops: c_int,
        max_msg_size: usize, max_atomic_size: usize, max_fetch_atomic_size: usize,
        max_waw_ordered_size: usize, max_war_ordered_size: usize, max_volatile_size: usize,
        features: c_uint,
    }
}

/// In C it is a union, whose `rank` lies over `nid`.
impl PtlProcess {
    #[inline]
    pub fn to_id(self) -> Outcome<ProcessId> {
        let Self { nid, pid } = self;
        match u16::try_from(pid) {
            Ok(port) if nid != 0 => Ok(ProcessId { host: Ipv4Addr::from_bits(nid), port }),
            _ => Err(invalid!("nid {nid:#x} and pid {pid} name no process")),
        }
    }

    #[inline]
    pub fn to_address(self, kind: InterfaceKind) -> Outcome<Address> {
        if kind.is_logical() { Ok(Rank(self.nid).into()) } else { self.to_id().map(Address::from) }
    }
}

impl From<Address> for PtlProcess {
    #[inline]
    fn from(address: Address) -> Self {
        match address {
            Address::Rank(Rank(rank)) => Self { nid: rank, pid: 0 },
            Address::Process(id) => Self { nid: id.host.to_bits(), pid: id.port.into() },
        }
    }
}

impl From<PtlCount> for Count {
    fn from(PtlCount { success, failure }: PtlCount) -> Self {
        Self { success, failure }
    }
}

impl From<Count> for PtlCount {
    fn from(Count { success, failure }: Count) -> Self {
        Self { success, failure }
    }
}
