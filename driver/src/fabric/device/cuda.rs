//! CUDA's flush of GPUDirect writes. `libcuda` is loaded when device memory is first registered,
//! and never initialised here: a program that has GPU memory has done that.

use std::ffi::{c_int, c_void};
use std::sync::LazyLock;

use libloading::Library;

const SUCCESS: c_int = 0;
const POINTER_ATTRIBUTE_DEVICE_ORDINAL: c_int = 9;
const DEVICE_ATTRIBUTE_FLUSH_WRITES_OPTIONS: c_int = 117;
const FLUSH_WRITES_OPTION_HOST: c_int = 1;
const FLUSH_TARGET_CURRENT_CONTEXT: c_int = 0;
const FLUSH_SCOPE_OWNER: c_int = 100;

struct Cuda {
    pointer_attribute: unsafe extern "C" fn(*mut c_void, c_int, u64) -> c_int,
    device: unsafe extern "C" fn(*mut c_int, c_int) -> c_int,
    device_attribute: unsafe extern "C" fn(*mut c_int, c_int, c_int) -> c_int,
    current_device: unsafe extern "C" fn(*mut c_int) -> c_int,
    flush: unsafe extern "C" fn(c_int, c_int) -> c_int,
    _library: Library,
}

static CUDA: LazyLock<Option<Cuda>> =
    LazyLock::new(|| load().inspect_err(|cause| tracing::debug!("CUDA's flush is not in use: {cause}")).ok());

fn load() -> Result<Cuda, libloading::Error> {
    // SAFETY: the signatures are those of CUDA's driver interface, and the library is kept with them.
    unsafe {
        let library = Library::new("libcuda.so.1")?;
        Ok(Cuda {
            pointer_attribute: *library.get(b"cuPointerGetAttribute\0")?,
            device: *library.get(b"cuDeviceGet\0")?,
            device_attribute: *library.get(b"cuDeviceGetAttribute\0")?,
            current_device: *library.get(b"cuCtxGetDevice\0")?,
            flush: *library.get(b"cuFlushGPUDirectRDMAWrites\0")?,
            _library: library,
        })
    }
}

/// A GPU that the host can flush.
#[derive(Clone, Copy)]
pub(super) struct Gpu {
    cuda: &'static Cuda,
    device: c_int,
}

impl Gpu {
    /// The GPU that owns `address`, if CUDA knows of one and can flush it.
    pub(super) fn flushing(address: usize) -> Option<Self> {
        let cuda = CUDA.as_ref()?;
        let (mut ordinal, mut device, mut options): (c_int, c_int, c_int) = (0, 0, 0);
        // SAFETY: each call writes one `int`, and the address is only looked up.
        let known = unsafe {
            (cuda.pointer_attribute)(
                (&raw mut ordinal).cast(),
                POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                address as u64,
            ) == SUCCESS
                && (cuda.device)(&mut device, ordinal) == SUCCESS
                && (cuda.device_attribute)(&mut options, DEVICE_ATTRIBUTE_FLUSH_WRITES_OPTIONS, device)
                    == SUCCESS
        };
        (known && options & FLUSH_WRITES_OPTION_HOST != 0).then_some(Self { cuda, device })
    }

    /// Says whether it has flushed. CUDA flushes only the calling thread's GPU, which may be another.
    pub(super) fn flush(self) -> bool {
        let mut current = 0;
        // SAFETY: the first call writes one `int`, and the second takes no pointer.
        unsafe {
            (self.cuda.current_device)(&mut current) == SUCCESS
                && current == self.device
                && (self.cuda.flush)(FLUSH_TARGET_CURRENT_CONTEXT, FLUSH_SCOPE_OWNER) == SUCCESS
        }
    }
}
