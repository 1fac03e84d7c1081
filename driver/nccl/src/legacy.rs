//! Versions 8 to 10 of the interface, as calls of the later ones.
//!
//! They have no communicators: NCCL initialises the plugin once, and never finishes it. Version 8 has sizes of 32 bits.

use std::ffi::{c_char, c_int};
use std::ptr::{self, null_mut};

use portcullis::channel::{Handle, Listener, MAX_PARTS};

use crate::abi::{Absent, Code, GetProperties, HANDLE_SIZE, Logger, Properties, Unused};
use crate::connections::{self, Connection, Ticket};
use crate::devices;
use crate::refusal::{answer, result};
use crate::transfers::{self, Region};

/// `ncclNetProperties_v8_t`.
#[repr(C)]
pub struct PropertiesV8 {
    name: *const c_char,
    pci_path: *const c_char,
    guid: u64,
    pointer_support: c_int,
    registration_is_global: c_int,
    speed: c_int,
    port: c_int,
    latency: f32,
    max_connections: c_int,
    max_receives: c_int,
    offload_type: c_int,
    offload_version: c_int,
}

/// `ncclNetProperties_v9_t` and `ncclNetProperties_v10_t`.
pub type PropertiesV9 = Properties<4, ()>;

const _: () = assert!(size_of::<PropertiesV8>() == 64 && size_of::<PropertiesV9>() == 104);

/// `ncclNet_v8_t` to `ncclNet_v10_t`. The functions whose arguments differ are given as addresses.
#[repr(C)]
#[rustfmt::skip]
pub struct Plugin<P, Rest> {
    name: *const c_char,
    init: *const (),
    devices: unsafe extern "C" fn(*mut c_int) -> Code,
    get_properties: GetProperties<P>,
    listen: unsafe extern "C" fn(c_int, *mut [u8; HANDLE_SIZE], *mut *mut Listener) -> Code,
    connect: *const (),
    accept: unsafe extern "C" fn(*const Listener, *mut *mut Connection, Unused) -> Code,
    register: unsafe extern "C" fn(*const Connection, *mut u8, usize, c_int, *mut *mut Region) -> Code,
    register_dma_buf: unsafe extern "C" fn(*const Connection, *mut u8, usize, c_int, u64, c_int, *mut *mut Region) -> Code,
    deregister: unsafe extern "C" fn(Unused, *mut Region) -> Code,
    send: *const (),
    receive: *const (),
    flush: unsafe extern "C" fn(*const Connection, c_int, *const usize, *const c_int, *const *const Region, *mut *const Ticket) -> Code,
    test: unsafe extern "C" fn(*const Ticket, *mut c_int, *mut c_int) -> Code,
    close_send: unsafe extern "C" fn(*mut Connection) -> Code,
    close_receive: unsafe extern "C" fn(*mut Connection) -> Code,
    close_listen: unsafe extern "C" fn(*mut Listener) -> Code,
    get_device_memory: Absent,
    receive_consumed: Absent,
    rest: Rest,
}

// SAFETY: its pointers are to a string literal and to functions.
unsafe impl<P, Rest> Sync for Plugin<P, Rest> {}

const fn plugin<P, Rest>(
    get_properties: GetProperties<P>,
    [init, connect, send, receive]: [*const (); 4],
    rest: Rest,
) -> Plugin<P, Rest> {
    Plugin {
        name: crate::NAME.as_ptr(),
        init,
        devices: devices::count,
        get_properties,
        listen,
        connect,
        accept: connections::accept,
        register: transfers::register,
        register_dma_buf: transfers::register_dma_buf,
        deregister: transfers::deregister,
        send,
        receive,
        flush: transfers::flush,
        test: transfers::test,
        close_send: connections::close,
        close_receive: connections::close,
        close_listen: connections::close_listener,
        get_device_memory: None,
        receive_consumed: None,
        rest,
    }
}

#[unsafe(export_name = "ncclNetPlugin_v8")]
static V8: Plugin<PropertiesV8, ()> =
    plugin(properties_v8, [init as _, connect as _, send_v8 as _, receive_v8 as _], ());

/// From here on, the last function is `makeVDevice`.
#[unsafe(export_name = "ncclNetPlugin_v9")]
static V9: Plugin<PropertiesV9, Absent> =
    plugin(properties_v9, [init as _, connect as _, send_v9 as _, receive_v9 as _], None);

#[unsafe(export_name = "ncclNetPlugin_v10")]
static V10: Plugin<PropertiesV9, Absent> = plugin(
    properties_v9,
    [init_v10 as _, connect_v10 as _, transfers::send as _, transfers::receive as _],
    None,
);

extern "C" fn init(logger: Option<Logger>) -> Code {
    // SAFETY: the context has a place.
    unsafe { devices::init(&mut null_mut(), 0, null_mut(), logger, null_mut()) }
}

extern "C" fn init_v10(logger: Option<Logger>, _profiler: Unused) -> Code {
    init(logger)
}

unsafe extern "C" fn properties_v8(number: c_int, out: *mut PropertiesV8) -> Code {
    answer("getProperties", || {
        let all: PropertiesV9 = devices::properties(number, ())?;
        let some = PropertiesV8 {
            name: all.name,
            pci_path: all.pci_path,
            guid: all.guid,
            pointer_support: all.pointer_support,
            registration_is_global: all.registration_is_global,
            speed: all.speed,
            port: all.port,
            latency: all.latency,
            max_connections: all.max_connections,
            max_receives: all.max_receives,
            offload_type: all.offload_type,
            offload_version: all.offload_version,
        };
        // SAFETY: NCCL's promise.
        unsafe { result(out, some) }.map(drop)
    })
}

unsafe extern "C" fn properties_v9(number: c_int, out: *mut PropertiesV9) -> Code {
    // SAFETY: NCCL's promise.
    answer("getProperties", || unsafe { result(out, devices::properties(number, ())?) }.map(drop))
}

unsafe extern "C" fn listen(device: c_int, handle: *mut [u8; HANDLE_SIZE], out: *mut *mut Listener) -> Code {
    // SAFETY: NCCL's promise.
    unsafe { connections::listen(null_mut(), device, handle, out) }
}

unsafe extern "C" fn connect(
    device: c_int,
    handle: *const [u8; Handle::SIZE],
    out: *mut *mut Connection,
    offload: Unused,
) -> Code {
    // SAFETY: NCCL's promise.
    unsafe { connections::connect(null_mut(), device, handle, out, offload) }
}

unsafe extern "C" fn connect_v10(
    device: c_int,
    _configuration: Unused,
    handle: *const [u8; Handle::SIZE],
    out: *mut *mut Connection,
    offload: Unused,
) -> Code {
    // SAFETY: NCCL's promise.
    unsafe { connect(device, handle, out, offload) }
}

/// A negative length becomes one that no memory has, and is refused as that.
unsafe extern "C" fn send_v8(
    connection: *const Connection,
    address: usize,
    length: c_int,
    tag: c_int,
    region: *const Region,
    out: *mut *const Ticket,
) -> Code {
    // SAFETY: NCCL's promise.
    unsafe { send_v9(connection, address, length as usize, tag, region, out) }
}

unsafe extern "C" fn send_v9(
    connection: *const Connection,
    address: usize,
    length: usize,
    tag: c_int,
    region: *const Region,
    out: *mut *const Ticket,
) -> Code {
    // SAFETY: NCCL's promise.
    unsafe { transfers::send(connection, address, length, tag, region, null_mut(), out) }
}

unsafe extern "C" fn receive_v8(
    connection: *const Connection,
    count: c_int,
    addresses: *const usize,
    lengths: *const c_int,
    tags: *const c_int,
    regions: *const *const Region,
    out: *mut *const Ticket,
) -> Code {
    let mut wide = [0; MAX_PARTS];
    // SAFETY: NCCL's promise.
    unsafe {
        // An array that is wrong here is passed on as null, and refused there.
        let lengths = transfers::group(lengths, count).map_or(ptr::null(), |lengths| {
            wide.iter_mut().zip(lengths).for_each(|(wide, &length)| *wide = length as usize);
            wide.as_ptr()
        });
        receive_v9(connection, count, addresses, lengths, tags, regions, out)
    }
}

unsafe extern "C" fn receive_v9(
    connection: *const Connection,
    count: c_int,
    addresses: *const usize,
    lengths: *const usize,
    tags: *const c_int,
    regions: *const *const Region,
    out: *mut *const Ticket,
) -> Code {
    // SAFETY: NCCL's promise.
    unsafe { transfers::receive(connection, count, addresses, lengths, tags, regions, null_mut(), out) }
}
