//! The adapter that libibverbs drives.
//!
//! A [`Handle`] here is the address of the library's object. The contract of [`Adapter`] is what
//! makes it safe to turn one back into a pointer.

mod connect;
mod events;
mod post;
mod survey;

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr::{self, NonNull};

use ibverbs_sys as sys;

pub(crate) use events::status_text;
pub(crate) use post::{refusal, send};

use crate::{
    Adapter, AsyncEvent, Completion, DataPath, Description, Gid, Handle, Keys, NewQueuePair, Object, Owner,
    Path, Port, PostError, QueuePairShape, ReceiveQueue, ReceiveRequest, Registration, SendRequest,
};

/// A device that libibverbs has opened: an InfiniBand or RoCE adapter, or soft-RoCE.
pub struct Hardware {
    context: Context,
    description: Description,
}

struct Context(NonNull<sys::ibv_context>, Owner);

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Drop for Context {
    fn drop(&mut self) {
        if !self.1.is_ancestor() {
            // SAFETY: every object of the context holds the adapter alive, so none is left.
            unsafe { sys::ibv_close_device(self.0.as_ptr()) };
        }
    }
}

#[inline(always)]
pub(crate) fn pointer<T>(handle: Handle) -> *mut T {
    ptr::with_exposed_provenance_mut(handle.0)
}

/// The outcome of a call that returns null and sets `errno`.
fn created<T>(object: *mut T) -> io::Result<Handle> {
    if object.is_null() { Err(io::Error::last_os_error()) } else { Ok(Handle(object.expose_provenance())) }
}

/// The outcome of a call that returns an error number. Some providers return -1 and set `errno`.
#[inline]
fn checked(code: i32) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        code => Err(io::Error::from_raw_os_error(code.abs())),
    }
}

fn unsupported() -> io::Error {
    io::Error::from_raw_os_error(libc::EOPNOTSUPP)
}

impl Hardware {
    /// The provider's data-path functions, which `verbs.h` reaches through inline wrappers.
    #[inline]
    fn provider(&self) -> &sys::ibv_context_ops {
        // SAFETY: the context is open, and its table does not change.
        unsafe { &(*self.context.0.as_ptr()).ops }
    }
}

impl Adapter for Hardware {
    fn description(&self) -> &Description {
        &self.description
    }

    fn survey_port(&self, number: u8) -> Option<Port> {
        let known = self.description.ports.iter().find(|port| port.number == number)?;
        let fresh = self.context.port(&self.description.name, number).ok()?;
        Some(Port { partition_keys: known.partition_keys.clone(), ..fresh })
    }

    fn find_gid(&self, port: u8, gid: &Gid) -> Option<u8> {
        let is_it = |found: &Gid| (found.address, found.kind) == (gid.address, gid.kind);
        if self.context.gid_entry(port, gid.index).is_some_and(|(found, _)| is_it(&found)) {
            return Some(gid.index);
        }
        self.survey_port(port)?.usable_gids().into_iter().find(is_it).map(|found| found.index)
    }

    fn data_path(&self) -> DataPath {
        let provider = self.provider();
        DataPath {
            post_send: provider.post_send,
            poll: provider.poll_cq,
            post_shared: provider.post_srq_recv,
        }
    }

    fn create_domain(&self) -> io::Result<Handle> {
        // SAFETY: the context is open.
        created(unsafe { sys::ibv_alloc_pd(self.context.0.as_ptr()) })
    }

    unsafe fn register(&self, domain: Handle, memory: &Registration<'_>) -> io::Result<(Handle, Keys)> {
        let Registration { address, length, access, dma_buf } = *memory;
        let (domain, access) = (pointer(domain), access.bits() as i32);
        // SAFETY: the trait's contract; a region that is not null has its keys set.
        unsafe {
            let region = match dma_buf {
                Some((file, offset)) => {
                    sys::ibv_reg_dmabuf_mr(domain, offset, length, address, file.as_raw_fd(), access)
                }
                None => sys::ibv_reg_mr(domain, pointer(Handle(address as usize)), length, access),
            };
            Ok((created(region)?, Keys { local: (*region).lkey, remote: (*region).rkey }))
        }
    }

    unsafe fn create_window(&self, domain: Handle) -> io::Result<(Handle, u32)> {
        let allocate = self.provider().alloc_mw.ok_or_else(unsupported)?;
        // SAFETY: the trait's contract; a window that is not null has its key set.
        unsafe {
            let window = allocate(pointer(domain), sys::IBV_MW_TYPE_2);
            Ok((created(window)?, (*window).rkey))
        }
    }

    fn create_channel(&self) -> io::Result<(Handle, Option<RawFd>)> {
        // SAFETY: the context is open; a channel that is not null has its descriptor set.
        unsafe {
            let channel = sys::ibv_create_comp_channel(self.context.0.as_ptr());
            let handle = created(channel)?;
            events::never_block((*channel).fd);
            Ok((handle, Some((*channel).fd)))
        }
    }

    unsafe fn drain_channel(&self, channel: Handle) -> bool {
        // SAFETY: the trait's contract.
        unsafe { events::drain_channel(pointer(channel)) }
    }

    unsafe fn create_completion_queue(&self, depth: u32, channel: Option<Handle>) -> io::Result<Handle> {
        let channel = channel.map_or(ptr::null_mut(), pointer);
        // SAFETY: the trait's contract.
        created(unsafe {
            sys::ibv_create_cq(self.context.0.as_ptr(), depth as i32, ptr::null_mut(), channel, 0)
        })
    }

    unsafe fn arm(&self, queue: Handle) -> io::Result<()> {
        let notify = self.provider().req_notify_cq.ok_or_else(unsupported)?;
        // SAFETY: the trait's contract.
        checked(unsafe { notify(pointer(queue), 0) })
    }

    #[inline]
    unsafe fn poll(&self, queue: Handle, completions: &mut [Completion]) -> io::Result<usize> {
        let poll = self.provider().poll_cq.ok_or_else(unsupported)?;
        let room = i32::try_from(completions.len()).unwrap_or(i32::MAX);
        // SAFETY: the trait's contract, and `Completion` has the layout of `ibv_wc`.
        let count = unsafe { poll(pointer(queue), room, completions.as_mut_ptr().cast()) };
        usize::try_from(count).map_err(|_| io::Error::from_raw_os_error(libc::EIO))
    }

    unsafe fn create_shared_receive_queue(&self, domain: Handle, depth: u32) -> io::Result<Handle> {
        let attr = sys::ibv_srq_attr { max_wr: depth, max_sge: 1, srq_limit: 0 };
        let mut request = sys::ibv_srq_init_attr { srq_context: ptr::null_mut(), attr };
        // SAFETY: the trait's contract.
        created(unsafe { sys::ibv_create_srq(pointer(domain), &mut request) })
    }

    unsafe fn create_queue_pair(&self, shape: &QueuePairShape) -> io::Result<NewQueuePair> {
        // SAFETY: the trait's contract.
        unsafe { connect::create(shape, self.description.capabilities.atomics) }
    }

    unsafe fn connect(&self, queue_pair: Handle, path: &Path) -> io::Result<()> {
        // SAFETY: the trait's contract.
        unsafe { connect::connect(pointer(queue_pair), path) }
    }

    unsafe fn disconnect(&self, queue_pair: Handle) -> io::Result<()> {
        // SAFETY: the trait's contract.
        unsafe { connect::disconnect(pointer(queue_pair)) }
    }

    #[inline(always)]
    unsafe fn post_send(&self, queue_pair: Handle, chain: &[SendRequest]) -> Result<(), PostError> {
        // SAFETY: the trait's contract.
        unsafe { post::sends(self.provider(), pointer(queue_pair), chain) }
    }

    #[inline]
    unsafe fn post_receive(&self, queue: ReceiveQueue, chain: &[ReceiveRequest]) -> Result<(), PostError> {
        // SAFETY: the trait's contract.
        unsafe { post::receives(self.provider(), queue, chain) }
    }

    unsafe fn destroy(&self, kind: Object, handle: Handle) {
        if self.context.1.is_ancestor() {
            return;
        }
        // These fail only for an object in use, which ownership rules out, or a device that is
        // gone, and then the kernel has already stopped its access to memory.
        // SAFETY: the trait's contract.
        let _ = unsafe {
            match kind {
                Object::Domain => sys::ibv_dealloc_pd(pointer(handle)),
                Object::Region => sys::ibv_dereg_mr(pointer(handle)),
                Object::Window => self.provider().dealloc_mw.map_or(0, |free| free(pointer(handle))),
                Object::Channel => sys::ibv_destroy_comp_channel(pointer(handle)),
                Object::CompletionQueue => sys::ibv_destroy_cq(pointer(handle)),
                Object::SharedReceiveQueue => sys::ibv_destroy_srq(pointer(handle)),
                Object::QueuePair => sys::ibv_destroy_qp(pointer(handle)),
            }
        };
    }

    fn event_descriptor(&self) -> Option<RawFd> {
        // SAFETY: the context is open.
        Some(unsafe { (*self.context.0.as_ptr()).async_fd })
    }

    fn next_event(&self) -> Option<AsyncEvent> {
        events::next(&self.context)
    }
}
