//! NCCL's layouts and constants. Versions 11 and 12 differ only in a device's properties.

use std::ffi::{c_char, c_int, c_ulong, c_void};

use crate::connections::{Connection, Ticket};
use crate::transfers::Region;
use portcullis::channel::{Handle, Listener};

/// `ncclResult_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum Code {
    Success = 0,
    SystemError = 2,
    /// The caller has broken the interface's rules.
    InternalError = 3,
    InvalidUsage = 5,
    RemoteError = 6,
}

pub const HANDLE_SIZE: usize = 128;

pub const POINTER_HOST: c_int = 1;
pub const POINTER_CUDA: c_int = 2;
pub const POINTER_DMA_BUF: c_int = 4;

pub const LOG_WARN: c_int = 2;
pub const LOG_INFO: c_int = 3;
pub const SUBSYSTEM_INIT: c_ulong = 1;
pub const SUBSYSTEM_NET: c_ulong = 16;
pub const SUBSYSTEM_ALL: c_ulong = !0;

/// Takes a level, subsystems, a file, a line, and a format with its arguments.
pub type Logger = unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);

/// `ncclNetProperties_v9_t`, with room for `FUSED` devices in one and `Rest` after its last field.
#[repr(C)]
pub struct Properties<const FUSED: usize, Rest> {
    pub name: *const c_char,
    pub pci_path: *const c_char,
    pub guid: u64,
    pub pointer_support: c_int,
    pub registration_is_global: c_int,
    pub force_flush: c_int,
    pub speed: c_int,
    pub port: c_int,
    pub latency: f32,
    pub max_connections: c_int,
    pub max_receives: c_int,
    pub offload_type: c_int,
    pub offload_version: c_int,
    pub fused_count: c_int,
    pub fused: [c_int; FUSED],
    pub max_point_to_point_bytes: usize,
    pub max_collective_bytes: usize,
    pub rest: Rest,
}

/// It ends in the most requests that one call may start.
pub type PropertiesV11 = Properties<4, c_int>;
pub type PropertiesV12 = Properties<8, RestV12>;

#[repr(C)]
pub struct RestV12 {
    pub max_multi_request_size: c_int,
    pub rail_and_plane: [i16; 2],
}

const _: () = assert!(size_of::<PropertiesV11>() == 112 && size_of::<PropertiesV12>() == 128);

pub type GetProperties<P> = unsafe extern "C" fn(c_int, *mut P) -> Code;

/// An argument that is not looked at.
pub type Unused = *mut c_void;

/// A function that a plugin may leave out.
pub type Absent = Option<extern "C" fn()>;

/// `ncclNet_v11_t` and `ncclNet_v12_t`.
#[repr(C)]
#[rustfmt::skip]
pub struct Plugin<P> {
    pub name: *const c_char,
    pub init: unsafe extern "C" fn(*mut *mut c_void, u64, Unused, Option<Logger>, Unused) -> Code,
    pub devices: unsafe extern "C" fn(*mut c_int) -> Code,
    pub get_properties: GetProperties<P>,
    pub listen: unsafe extern "C" fn(Unused, c_int, *mut [u8; HANDLE_SIZE], *mut *mut Listener) -> Code,
    pub connect: unsafe extern "C" fn(Unused, c_int, *const [u8; Handle::SIZE], *mut *mut Connection, Unused) -> Code,
    pub accept: unsafe extern "C" fn(*const Listener, *mut *mut Connection, Unused) -> Code,
    pub register: unsafe extern "C" fn(*const Connection, *mut u8, usize, c_int, *mut *mut Region) -> Code,
    pub register_dma_buf: unsafe extern "C" fn(*const Connection, *mut u8, usize, c_int, u64, c_int, *mut *mut Region) -> Code,
    pub deregister: unsafe extern "C" fn(Unused, *mut Region) -> Code,
    pub send: unsafe extern "C" fn(*const Connection, usize, usize, c_int, *const Region, Unused, *mut *const Ticket) -> Code,
    pub receive: unsafe extern "C" fn(*const Connection, c_int, *const usize, *const usize, *const c_int, *const *const Region, Unused, *mut *const Ticket) -> Code,
    pub flush: unsafe extern "C" fn(*const Connection, c_int, *const usize, *const c_int, *const *const Region, *mut *const Ticket) -> Code,
    pub test: unsafe extern "C" fn(*const Ticket, *mut c_int, *mut c_int) -> Code,
    pub close_send: unsafe extern "C" fn(*mut Connection) -> Code,
    pub close_receive: unsafe extern "C" fn(*mut Connection) -> Code,
    pub close_listen: unsafe extern "C" fn(*mut Listener) -> Code,
    pub get_device_memory: Absent,
    pub receive_consumed: Absent,
    pub make_virtual_device: Absent,
    pub finalize: extern "C" fn(Unused) -> Code,
    pub set_attributes: Absent,
}

// SAFETY: its only pointer is to a string literal.
unsafe impl<P> Sync for Plugin<P> {}
