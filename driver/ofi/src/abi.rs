//! libfabric's structures, as far as 1.17 has them. Later versions only add fields at their ends.

use std::ffi::{c_char, c_int, c_void};

use crate::counter::Counter;
use crate::endpoint::Endpoint;
use crate::object::{Object, Pointer};

#[repr(C)]
pub struct Info {
    pub next: Pointer<Info>,
    pub caps: u64,
    pub mode: u64,
    pub addr_format: u32,
    pub src_addrlen: usize,
    pub dest_addrlen: usize,
    pub src_addr: Pointer<u8>,
    pub dest_addr: Pointer<u8>,
    pub handle: Pointer<c_void>,
    pub tx_attr: Pointer<TxAttr>,
    pub rx_attr: Pointer<RxAttr>,
    pub ep_attr: Pointer<EpAttr>,
    pub domain_attr: Pointer<DomainAttr>,
    pub fabric_attr: Pointer<FabricAttr>,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct TxAttr {
    pub caps: u64,
    pub mode: u64,
    pub op_flags: u64,
    pub msg_order: u64,
    pub comp_order: u64,
    pub inject_size: usize,
    pub size: usize,
    pub iov_limit: usize,
    pub rma_iov_limit: usize,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct RxAttr {
    pub caps: u64,
    pub mode: u64,
    pub op_flags: u64,
    pub msg_order: u64,
    pub comp_order: u64,
    pub total_buffered_recv: usize,
    pub size: usize,
    pub iov_limit: usize,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct EpAttr {
    pub kind: u32,
    pub protocol: u32,
    pub protocol_version: u32,
    pub max_msg_size: usize,
    pub msg_prefix_size: usize,
    /// For a read after a write, a write after a read, and a write after a write.
    pub max_order_sizes: [usize; 3],
    pub mem_tag_format: u64,
    pub tx_ctx_cnt: usize,
    pub rx_ctx_cnt: usize,
    pub auth_key_size: usize,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct DomainAttr {
    pub domain: Pointer<c_void>,
    pub name: Pointer<c_char>,
    pub threading: u32,
    pub control_progress: u32,
    pub data_progress: u32,
    pub resource_mgmt: u32,
    pub av_type: u32,
    pub mr_mode: c_int,
    pub mr_key_size: usize,
    pub cq_data_size: usize,
    pub cq_cnt: usize,
    pub ep_cnt: usize,
    pub tx_ctx_cnt: usize,
    pub rx_ctx_cnt: usize,
    pub max_ep_tx_ctx: usize,
    pub max_ep_rx_ctx: usize,
    pub max_ep_stx_ctx: usize,
    pub max_ep_srx_ctx: usize,
    pub cntr_cnt: usize,
    pub mr_iov_limit: usize,
    pub caps: u64,
    pub mode: u64,
    pub auth_key: Pointer<u8>,
    pub auth_key_size: usize,
    pub max_err_data: usize,
    pub mr_cnt: usize,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct FabricAttr {
    pub fabric: Pointer<c_void>,
    pub name: Pointer<c_char>,
    pub prov_name: Pointer<c_char>,
    pub prov_version: u32,
    pub api_version: u32,
}

/// What a program passes with its memory. No local memory needs registering, so it is never looked at.
pub type Descriptor = usize;

/// `struct iovec`, and `struct fi_ioc`, whose length counts elements.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Piece {
    pub start: Pointer<u8>,
    pub length: usize,
}

/// How every `struct fi_msg…` starts, and the whole of `fi_msg_fetch` and `fi_msg_compare`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Pieces {
    pub list: Pointer<Piece>,
    pub descriptors: Descriptor,
    pub count: usize,
}

#[repr(C)]
pub struct Msg {
    pub pieces: Pieces,
    pub addr: u64,
    pub context: u64,
    pub data: u64,
}

#[repr(C)]
pub struct MsgTagged {
    pub pieces: Pieces,
    pub addr: u64,
    pub tag: u64,
    pub ignore: u64,
    pub context: u64,
    pub data: u64,
}

/// `struct fi_rma_iov`, and `struct fi_rma_ioc`, whose length counts elements.
#[repr(C)]
pub struct RemotePiece {
    pub addr: u64,
    pub length: usize,
    pub key: u64,
}

#[repr(C)]
pub struct MsgRma {
    pub pieces: Pieces,
    pub addr: u64,
    pub remote: Pointer<RemotePiece>,
    pub remote_count: usize,
    pub context: u64,
    pub data: u64,
}

#[repr(C)]
pub struct MsgAtomic {
    pub pieces: Pieces,
    pub addr: u64,
    pub remote: Pointer<RemotePiece>,
    pub remote_count: usize,
    pub datatype: u32,
    pub op: u32,
    pub context: u64,
    pub data: u64,
}

#[repr(C)]
pub struct TriggeredContext {
    pub event_type: u32,
    pub counter: Pointer<Object<Counter>>,
    pub threshold: u64,
}

#[repr(C)]
pub struct DeferredWork {
    pub context: [usize; 8],
    pub threshold: u64,
    pub triggering_counter: Pointer<Object<Counter>>,
    pub completion_counter: Pointer<Object<Counter>>,
    pub op_type: u32,
    pub op: Pointer<c_void>,
}

/// Each `struct fi_op_…` of a transfer. A fetching or comparing atomic has `N` more lists.
#[repr(C)]
pub struct Op<M, const N: usize = 0> {
    pub endpoint: Pointer<Object<Endpoint>>,
    pub message: M,
    pub lists: [Pieces; N],
    pub flags: u64,
}

#[repr(C)]
pub struct OpCounter {
    pub counter: Pointer<Object<Counter>>,
    pub value: u64,
}
