//! libfabric's numbers, under its names without `FI_`.

use std::ffi::c_int;

pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

// Capabilities, and the flags of operations and completions.
pub const MSG: u64 = 1 << 1;
pub const RMA: u64 = 1 << 2;
pub const TAGGED: u64 = 1 << 3;
pub const ATOMIC: u64 = 1 << 4;
pub const READ: u64 = 1 << 8;
pub const WRITE: u64 = 1 << 9;
pub const RECV: u64 = 1 << 10;
pub const SEND: u64 = 1 << 11;
pub const REMOTE_READ: u64 = 1 << 12;
pub const REMOTE_WRITE: u64 = 1 << 13;
pub const MULTI_RECV: u64 = 1 << 16;
pub const REMOTE_CQ_DATA: u64 = 1 << 17;
pub const PEEK: u64 = 1 << 19;
pub const TRIGGER: u64 = 1 << 20;
pub const FENCE: u64 = 1 << 21;
pub const COMPLETION: u64 = 1 << 24;
pub const INJECT: u64 = 1 << 25;
pub const INJECT_COMPLETE: u64 = 1 << 26;
pub const TRANSMIT_COMPLETE: u64 = 1 << 27;
pub const DELIVERY_COMPLETE: u64 = 1 << 28;
pub const COMMIT_COMPLETE: u64 = 1 << 30;
pub const MATCH_COMPLETE: u64 = 1 << 31;
pub const LOCAL_COMM: u64 = 1 << 51;
pub const REMOTE_COMM: u64 = 1 << 52;
pub const RMA_EVENT: u64 = 1 << 56;
pub const SOURCE: u64 = 1 << 57;
pub const DIRECTED_RECV: u64 = 1 << 59;

// Flags of single calls.
pub const EVENT: u64 = COMPLETION;
pub const MR_DMABUF: u64 = 1 << 40;
pub const AV_USER_ID: u64 = 1 << 41;
pub const PEER: u64 = 1 << 43;
pub const NUMERICHOST: u64 = 1 << 55;
pub const DISCARD: u64 = 1 << 58;
pub const SYNC_ERR: u64 = 1 << 58;
pub const FETCH_ATOMIC: u64 = 1 << 58;
pub const CLAIM: u64 = 1 << 59;
pub const COMPARE_ATOMIC: u64 = 1 << 59;
pub const REG_MR: u64 = 1 << 59;
pub const SELECTIVE_COMPLETION: u64 = 1 << 59;

/// `FI_ORDER_SAS`, and every order among reads, writes and atomics.
pub const ORDERS: u64 = 1 << 8 | 1 << 0 | 1 << 1 | 1 << 3 | 1 << 4 | 0xff << 32;

/// Also `FI_ADDR_NOTAVAIL`.
pub const ADDR_UNSPEC: u64 = u64::MAX;
pub const SOCKADDR: u32 = 1;
pub const SOCKADDR_IN: u32 = 2;
pub const SOCKADDR_IN6: u32 = 3;

pub const EP_RDM: u32 = 3;
pub const AV_TABLE: u32 = 2;
pub const THREAD_SAFE: u32 = 1;
pub const PROGRESS_AUTO: u32 = 1;
pub const RM_ENABLED: u32 = 2;
pub const TRIGGER_THRESHOLD: u32 = 0;

pub const MR_BASIC: c_int = 1;
pub const MR_SCALABLE: c_int = 2;
pub const MR_VIRT_ADDR: c_int = 1 << 4;
pub const MR_PROV_KEY: c_int = 1 << 6;

pub const WAIT_NONE: u32 = 0;
pub const WAIT_UNSPEC: u32 = 1;
pub const WAIT_FD: u32 = 3;
pub const WAIT_YIELD: u32 = 5;

// The commands of `fi_control`.
pub const GETOPSFLAG: c_int = 2;
pub const SETOPSFLAG: c_int = 3;
pub const ALIAS: c_int = 4;
pub const GETWAIT: c_int = 5;
pub const ENABLE: c_int = 6;
pub const QUEUE_WORK: c_int = 11;
pub const CANCEL_WORK: c_int = 12;
pub const FLUSH_WORK: c_int = 13;
pub const REFRESH: c_int = 14;
pub const GETWAITOBJ: c_int = 16;

// The errors that are not the C library's.
pub const EOTHER: c_int = 256;
pub const ETOOSMALL: c_int = 257;
pub const EOPBADSTATE: c_int = 258;
pub const EAVAIL: c_int = 259;
pub const EBADFLAGS: c_int = 260;
pub const EDOMAIN: c_int = 262;
pub const ETRUNC: c_int = 265;
pub const ENOKEY: c_int = 266;
pub const ENOAV: c_int = 267;
