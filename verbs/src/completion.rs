//! Completions, the queue that holds them, and the channel that announces them.

use std::fmt;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::device::Owned;
use crate::{Adapter, Device, Error, Object, ReceiveRequest, Result};

/// How a request ended. The values are those of `ibv_wc_status`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Status(pub u32);

impl Status {
    /// It succeeded.
    pub const SUCCESS: Self = Self(0);
    /// The message was longer than the receive.
    pub const LOCAL_LENGTH: Self = Self(1);
    /// The local key does not cover the memory.
    pub const LOCAL_PROTECTION: Self = Self(4);
    /// The queue pair was already in the error state.
    pub const FLUSHED: Self = Self(5);
    /// The peer cannot serve such a request.
    pub const REMOTE_INVALID_REQUEST: Self = Self(9);
    /// The remote key does not cover the memory.
    pub const REMOTE_ACCESS: Self = Self(10);
    /// The peer could not finish the request, as when the memory of its receive is gone.
    pub const REMOTE_OPERATION: Self = Self(11);
    /// The peer did not answer.
    pub const RETRIES_EXCEEDED: Self = Self(12);
}

impl fmt::Display for Status {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&crate::hardware::status_text(*self))
    }
}

/// The end of a request. It has the layout of `ibv_wc`, so that a provider fills it in place.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Completion {
    id: u64,
    status: Status,
    _opcode: u32,
    _vendor_error: u32,
    length: u32,
    immediate: u32,
    queue_pair: u32,
    _source: u32,
    flags: u32,
    _addressing: [u16; 3],
}

const _: () = {
    use std::mem::offset_of;

    use ibverbs_sys::ibv_wc;
    assert!(
        size_of::<Completion>() == size_of::<ibv_wc>() && align_of::<Completion>() == align_of::<ibv_wc>()
    );
    assert!(offset_of!(Completion, immediate) == offset_of!(ibv_wc, imm_data));
    assert!(offset_of!(Completion, queue_pair) == offset_of!(ibv_wc, qp_num));
    assert!(offset_of!(Completion, flags) == offset_of!(ibv_wc, wc_flags));
};

impl Completion {
    const WITH_IMMEDIATE: u32 = ibverbs_sys::ibv_wc_flags::IBV_WC_WITH_IMM.0;

    /// A completion without data, for an adapter to report.
    pub fn new(id: u64, queue_pair: u32, status: Status) -> Self {
        Self { id, queue_pair, status, ..Self::default() }
    }

    /// The same completion, for a message that was received.
    pub fn with_message(self, length: u32, immediate: Option<u32>) -> Self {
        let flags = if immediate.is_some() { Self::WITH_IMMEDIATE } else { 0 };
        Self { length, flags, immediate: immediate.unwrap_or(0).to_be(), ..self }
    }

    /// How the request ended.
    #[inline]
    pub fn status(&self) -> Status {
        self.status
    }

    /// The number of the queue pair that it belongs to.
    #[inline]
    pub fn queue_pair(&self) -> u32 {
        self.queue_pair
    }

    /// The [`ReceiveRequest::id`], if this ends a receive.
    #[inline]
    pub fn receive_id(&self) -> Option<u32> {
        (self.id & ReceiveRequest::MARK != 0).then_some(self.id as u32)
    }

    /// The bytes that a successful receive took.
    #[inline]
    pub fn length(&self) -> usize {
        self.length as usize
    }

    /// The value that came with a successful receive, if one did.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        (self.flags & Self::WITH_IMMEDIATE != 0).then_some(u32::from_be(self.immediate))
    }

    #[inline]
    pub(crate) fn id(&self) -> u64 {
        self.id
    }
}

/// Announces the next completion of an [armed](CompletionQueue::arm) queue. Clones share it.
pub struct Channel<A: Adapter> {
    owned: Arc<Owned<A>>,
    descriptor: Option<RawFd>,
}

impl<A: Adapter> Channel<A> {
    /// Creates a channel.
    ///
    /// # Errors
    ///
    /// If the process is out of descriptors.
    pub fn new(device: &Device<A>) -> Result<Self> {
        let created = device.adapter().create_channel();
        let (handle, descriptor) = created.map_err(|cause| Error::call("ibv_create_comp_channel", cause))?;
        Ok(Self { owned: Arc::new(device.own(Object::Channel, handle, ())), descriptor })
    }

    /// A descriptor that is readable while a notification waits, if the adapter has one.
    pub fn descriptor(&self) -> Option<RawFd> {
        self.descriptor
    }

    /// Takes the waiting notifications, and says whether there were any. Never blocks.
    pub fn drain(&self) -> bool {
        // SAFETY: the channel is alive, and verbs lets any thread read it.
        unsafe { self.owned.adapter().drain_channel(self.owned.handle) }
    }
}

impl<A: Adapter> Clone for Channel<A> {
    fn clone(&self) -> Self {
        Self { owned: Arc::clone(&self.owned), descriptor: self.descriptor }
    }
}

/// The depth of a queue that cannot grow, if the device and the memlock limit allow as much.
const FIXED_DEPTH: u32 = (1 << 18) - 1;

/// Such a queue takes an eighth of the memlock limit at most, if an entry takes 64 bytes.
const MEMLOCK_PER_ENTRY: u64 = 8 * 64;

/// A completion queue that cannot overrun: whoever adds work reserves room for its completions first.
pub struct CompletionQueue<A: Adapter> {
    pub(crate) owned: Arc<Owned<A>>,
    depth: u32,
    /// The most that `depth` can become.
    limit: u32,
    reserved: Arc<AtomicU32>,
}

/// Room in a completion queue, given back on drop.
pub(crate) struct Reservation {
    entries: u32,
    total: Arc<AtomicU32>,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.total.fetch_sub(self.entries, Relaxed);
    }
}

impl<A: Adapter> CompletionQueue<A> {
    /// Creates a queue with room for `depth` completions at first. Many providers cannot resize a
    /// queue, and there it is made large from the start.
    ///
    /// # Errors
    ///
    /// [`Error::Memlock`] at the memlock limit, or if the device refuses.
    ///
    /// # Panics
    ///
    /// If the channel belongs to another device.
    pub fn new(device: &Device<A>, depth: u32, channel: Option<&Channel<A>>) -> Result<Self> {
        assert!(channel.is_none_or(|channel| std::ptr::eq(channel.owned.adapter(), device.adapter())));
        let limit = device.description().capabilities.max_completions;
        let mut queue = Self::with_depth(device, depth.clamp(1, limit), limit, channel)?;
        let refusal = queue.resize(queue.depth).err().and_then(|cause| cause.raw_os_error());
        if !matches!(refusal, Some(libc::EOPNOTSUPP | libc::ENOSYS)) {
            return Ok(queue);
        }
        drop(queue);
        // Providers round one more than the depth up to a power of two.
        let affordable = device
            .memlock_limit()
            .map_or(u64::MAX, |bytes| (1 << (bytes / MEMLOCK_PER_ENTRY).max(1).ilog2()) - 1);
        let depth = (affordable.min(FIXED_DEPTH.into()) as u32).max(depth).clamp(1, limit);
        Self::with_depth(device, depth, depth, channel)
    }

    fn with_depth(device: &Device<A>, depth: u32, limit: u32, channel: Option<&Channel<A>>) -> Result<Self> {
        // SAFETY: the channel is this device's, and is kept alive below.
        let created =
            unsafe { device.adapter().create_completion_queue(depth, channel.map(|it| it.owned.handle)) };
        let handle =
            created.map_err(|cause| Error::pinning("ibv_create_cq", cause, device.memlock_limit()))?;
        let owned = Arc::new(device.own(Object::CompletionQueue, handle, channel.cloned()));
        Ok(Self { owned, depth, limit, reserved: Arc::default() })
    }

    fn resize(&mut self, depth: u32) -> std::io::Result<()> {
        // SAFETY: the queue is alive, and `&mut self` keeps other threads out.
        unsafe { self.owned.adapter().resize_completion_queue(self.owned.handle, depth) }?;
        self.depth = depth;
        Ok(())
    }

    /// Fills `completions` from the front, and returns how many there were.
    ///
    /// # Errors
    ///
    /// If the queue has died.
    #[inline]
    pub fn poll(&mut self, completions: &mut [Completion]) -> Result<usize> {
        // SAFETY: the queue is alive, and `&mut self` keeps other threads out.
        unsafe { self.owned.adapter().poll(self.owned.handle, completions) }
            .map_err(|cause| Error::call("ibv_poll_cq", cause))
    }

    /// Asks for one notification on the channel. Earlier completions raise none, so poll afterwards.
    ///
    /// # Errors
    ///
    /// If the queue has died.
    pub fn arm(&mut self) -> Result<()> {
        // SAFETY: as in `poll`.
        unsafe { self.owned.adapter().arm(self.owned.handle) }
            .map_err(|cause| Error::call("ibv_req_notify_cq", cause))
    }

    /// Makes room for `entries` more completions. Unsignalled requests count too: in the error
    /// state each of them is flushed with a completion.
    pub(crate) fn reserve(&mut self, entries: u32) -> Result<Reservation> {
        let needed = self.reserved.load(Relaxed).saturating_add(entries);
        if needed > self.depth {
            let limit = self.limit;
            if needed > limit {
                return Err(Error::CompletionQueueFull { limit });
            }
            self.resize(needed.max(self.depth.saturating_mul(2)).min(limit))
                .map_err(|cause| Error::pinning("ibv_resize_cq", cause, self.owned.device.memlock_limit()))?;
        }
        self.reserved.fetch_add(entries, Relaxed);
        Ok(Reservation { entries, total: Arc::clone(&self.reserved) })
    }
}
