//! Starting and finishing, and the devices: one for each working port.
//!
//! All of NCCL's communicators share one endpoint on each device. It is opened by the first
//! connection there, and closed when the last communicator has finished.

use std::ffi::{CString, c_int, c_void};
use std::ptr::{self, NonNull};

use parking_lot::Mutex;
use portcullis::Settings;
use portcullis::channel::{Adapter, Endpoint, MAX_PARTS, adapters};

use crate::abi::{Code, Logger, POINTER_CUDA, POINTER_DMA_BUF, POINTER_HOST};
use crate::abi::{Properties, PropertiesV11, PropertiesV12, RestV12, Unused};
use crate::log::{self, c_string};
use crate::refusal::{Outcome, answer, misuse, result};

/// `test` reports a size as an `int`. NCCL cuts larger transfers to this.
const MAX_BYTES: usize = 1 << 30;

/// A connection takes no queue pair of its own, so only memory bounds their number.
const MAX_CONNECTIONS: c_int = 1 << 20;

struct Device {
    adapter: Adapter,
    name: CString,
    pci_path: Option<CString>,
    endpoint: Option<Endpoint>,
}

struct Library {
    /// Found once. NCCL keeps their numbers, and pointers to their names.
    devices: Vec<Device>,
    /// Present while there are communicators.
    settings: Option<Settings>,
    communicators: usize,
}

static LIBRARY: Mutex<Library> =
    Mutex::new(Library { devices: Vec::new(), settings: None, communicators: 0 });

impl Device {
    fn new(adapter: Adapter) -> Self {
        let pci_path = adapter.pci_path.as_ref().map(|path| c_string(&path.to_string_lossy()));
        Self { name: c_string(&adapter.name), pci_path, adapter, endpoint: None }
    }

    fn announce(&self, number: usize) {
        let Adapter { name, port, speed, has_peer_memory, takes_dma_bufs, .. } = &self.adapter;
        let gpu_memory = match (has_peer_memory, takes_dma_bufs) {
            (true, true) => "by dma-buf or peer memory",
            (true, false) => "by peer memory",
            (false, true) => "by dma-buf",
            (false, false) => "only through the host",
        };
        tracing::info!("device {number} is {name}:{port}, {speed} Mbit/s, GPU memory {gpu_memory}");
    }
}

impl Library {
    fn device(&mut self, number: c_int) -> Outcome<&mut Device> {
        let count = self.devices.len();
        self.devices
            .get_mut(number as usize)
            .ok_or_else(|| misuse!("there is no device {number}, of {count}"))
    }
}

/// The endpoint on a device.
pub fn endpoint(number: c_int) -> Outcome<Endpoint> {
    let mut library = LIBRARY.lock();
    let mut settings = library.settings.clone().ok_or_else(|| misuse!("the plugin is not initialised"))?;
    let device = library.device(number)?;
    if let Some(open) = device.endpoint.as_ref().filter(|open| !open.is_inherited()) {
        return Ok(open.clone());
    }
    settings.device = Some(format!("{}:{}", device.adapter.name, device.adapter.port));
    let opened = Endpoint::open(&settings)?;
    tracing::info!("device {number} is open as {}", opened.node().id());
    Ok(device.endpoint.insert(opened).clone())
}

pub unsafe extern "C" fn init(
    context: *mut *mut c_void,
    _: u64,
    _: Unused,
    logger: Option<Logger>,
    _: Unused,
) -> Code {
    answer("init", || {
        log::start(logger);
        // SAFETY: NCCL's promise.
        let context = unsafe { result(context, ptr::null_mut()) }?;
        let (settings, mut library) = (Settings::from_env()?, LIBRARY.lock());
        if library.devices.is_empty() {
            library.devices = adapters(&settings)?.into_iter().map(Device::new).collect();
            library.devices.iter().enumerate().for_each(|(number, device)| device.announce(number));
        }
        library.settings = Some(settings);
        library.communicators += 1;
        // A communicator has no state of its own.
        *context = NonNull::dangling().as_ptr();
        Ok(())
    })
}

pub extern "C" fn finalize(_: Unused) -> Code {
    answer("finalize", || {
        let mut library = LIBRARY.lock();
        library.communicators =
            library.communicators.checked_sub(1).ok_or_else(|| misuse!("the plugin is not initialised"))?;
        if library.communicators == 0 {
            library.settings = None;
            library.devices.iter_mut().for_each(|device| device.endpoint = None);
        }
        Ok(())
    })
}

pub unsafe extern "C" fn count(count: *mut c_int) -> Code {
    // SAFETY: NCCL's promise.
    answer("devices", || unsafe { result(count, LIBRARY.lock().devices.len() as c_int) }.map(drop))
}

pub unsafe extern "C" fn properties_v11(number: c_int, out: *mut PropertiesV11) -> Code {
    // SAFETY: NCCL's promise.
    answer("getProperties", || unsafe { result(out, properties(number, 1)?) }.map(drop))
}

pub unsafe extern "C" fn properties_v12(number: c_int, out: *mut PropertiesV12) -> Code {
    const UNDEFINED: i16 = -1;
    let rest = RestV12 { max_multi_request_size: 1, rail_and_plane: [UNDEFINED; 2] };
    // SAFETY: NCCL's promise.
    answer("getProperties", || unsafe { result(out, properties(number, rest)?) }.map(drop))
}

pub fn properties<const FUSED: usize, Rest>(number: c_int, rest: Rest) -> Outcome<Properties<FUSED, Rest>> {
    let mut library = LIBRARY.lock();
    let Device { adapter, name, pci_path, .. } = library.device(number)?;
    let mut fused = [0; FUSED];
    fused[0] = number;
    Ok(Properties {
        name: name.as_ptr(),
        pci_path: pci_path.as_ref().map_or(ptr::null(), |path| path.as_ptr()),
        guid: adapter.guid,
        pointer_support: POINTER_HOST
            | if adapter.has_peer_memory { POINTER_CUDA } else { 0 }
            | if adapter.takes_dma_bufs { POINTER_DMA_BUF } else { 0 },
        // Registering a part of a buffer that is registered costs nothing, on any connection.
        registration_is_global: 1,
        force_flush: 0,
        speed: adapter.speed as c_int,
        port: adapter.port.into(),
        latency: 0.0,
        max_connections: MAX_CONNECTIONS,
        max_receives: MAX_PARTS as c_int,
        offload_type: 0,
        offload_version: 0,
        fused_count: 1,
        fused,
        max_point_to_point_bytes: MAX_BYTES,
        max_collective_bytes: MAX_BYTES,
        rest,
    })
}
