//! Memory that the CPU does not own, such as a GPU's.
//!
//! A completion says that the adapter has issued its writes, not that the device can see them: the
//! two travel to different ends of the bus. A read cannot pass earlier writes on its way there, so
//! once the adapter has read one byte of the device's memory, all that it wrote before is visible.
//! [`flush`] does that read. CUDA's own flush is no substitute: it orders only the writes that have
//! already reached the GPU.

mod flush;

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use portcullis_verbs::{self as verbs, Access, Domain, Region, Registration};

pub(crate) use self::flush::FlushTicket;
pub(super) use self::flush::Flushes;
use crate::transport::rc::Rail;

/// What shows that a module for registering GPU memory by its address is loaded.
const PEER_MEMORY_MODULES: [&str; 3] = [
    "/sys/module/nvidia_peermem/version",
    "/sys/kernel/mm/memory_peers/nv_mem/version",
    "/sys/kernel/mm/memory_peers/nv_mem_nc/version",
];

/// Where memory lives.
#[derive(Clone, Copy, Debug)]
pub struct Placement<'a> {
    /// Whether it is a device's, and so needs a flush.
    pub on_device: bool,
    /// The dma-buf that holds it, and its offset there. Without one it is registered by its
    /// address, which for a device's memory takes a peer-memory module.
    pub dma_buf: Option<(BorrowedFd<'a>, u64)>,
}

impl Placement<'_> {
    /// Ordinary memory.
    pub const HOST: Self = Self { on_device: false, dma_buf: None };
    /// A device's memory, by its address.
    pub const DEVICE: Self = Self { on_device: true, dma_buf: None };
}

impl Rail {
    /// Whether a GPU's memory can be registered by its address.
    pub(crate) fn has_peer_memory() -> bool {
        PEER_MEMORY_MODULES.iter().any(|path| Path::new(path).exists())
    }

    /// Whether the adapter registers dma-bufs. Verbs has no query, so it is offered a file that is
    /// not one: only an adapter that knows of them gets as far as finding that out.
    pub(crate) fn takes_dma_bufs(&self) -> bool {
        let (Ok(domain), Ok(file)) = (Domain::new(&self.device), File::open("/dev/null")) else {
            return false;
        };
        let dma_buf = Some((file.as_fd(), 0));
        let probe = Registration { address: 0, length: 4096, access: Access::empty(), dma_buf };
        // SAFETY: the file has no memory to register, and no access is asked for.
        match unsafe { Region::new(&domain, &probe) } {
            Err(verbs::Error::Call { source, .. }) => {
                matches!(source.raw_os_error(), Some(libc::EINVAL | libc::EBADF))
            }
            _ => false,
        }
    }
}
