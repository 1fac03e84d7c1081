//! `libnccl-net-portcullis.so`: versions 8 to 12 of NCCL's network plugin interface.
//!
//! It translates to `portcullis::channel`, and holds no protocol. Every function trusts that a
//! pointer from NCCL is null or what the interface says, and that NCCL uses a connection from one
//! thread at a time.

mod abi;
mod connections;
mod devices;
mod legacy;
mod log;
mod refusal;
mod transfers;

use abi::{Plugin, PropertiesV11, PropertiesV12};

const NAME: &std::ffi::CStr = c"Portcullis";

const fn plugin<P>(get_properties: abi::GetProperties<P>) -> Plugin<P> {
    Plugin {
        name: NAME.as_ptr(),
        init: devices::init,
        devices: devices::count,
        get_properties,
        listen: connections::listen,
        connect: connections::connect,
        accept: connections::accept,
        register: transfers::register,
        register_dma_buf: transfers::register_dma_buf,
        deregister: transfers::deregister,
        send: transfers::send,
        receive: transfers::receive,
        flush: transfers::flush,
        test: transfers::test,
        close_send: connections::close,
        close_receive: connections::close,
        close_listen: connections::close_listener,
        get_device_memory: None,
        receive_consumed: None,
        make_virtual_device: None,
        finalize: devices::finalize,
        set_attributes: None,
    }
}

#[unsafe(export_name = "ncclNetPlugin_v11")]
static V11: Plugin<PropertiesV11> = plugin(devices::properties_v11);

#[unsafe(export_name = "ncclNetPlugin_v12")]
static V12: Plugin<PropertiesV12> = plugin(devices::properties_v12);
