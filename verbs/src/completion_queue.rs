//! The queue that holds completions, and the channel that announces them.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::device::Owned;
use crate::hardware::pointer;
use crate::{Adapter, Completion, DataPath, Device, Error, Handle, Object, Result};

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

/// A completion queue that cannot overrun: whoever adds work reserves room for its completions first.
///
/// Many providers cannot resize a queue, one unmaps it when a resize fails, and soft-RoCE's holds 32,767
/// entries. So when it is full it gets another *part*, twice as deep as all before, and a poll looks at each.
pub struct CompletionQueue<A: Adapter> {
    parts: Vec<Part<A>>,
    /// The only part and the provider's function for it, until there are more.
    sole: (Handle, DataPath),
    /// The part that is polled first, which moves on so that a busy one starves no other.
    turn: usize,
    is_armed: bool,
    device: Device<A>,
    channel: Option<Channel<A>>,
}

struct Part<A: Adapter> {
    owned: Arc<Owned<A>>,
    depth: u32,
    reserved: Arc<AtomicU32>,
}

/// Room in a completion queue, given back on drop.
pub(crate) struct Reservation<A: Adapter> {
    pub queue: Arc<Owned<A>>,
    entries: u32,
    total: Arc<AtomicU32>,
}

impl<A: Adapter> Drop for Reservation<A> {
    fn drop(&mut self) {
        self.total.fetch_sub(self.entries, Relaxed);
    }
}

impl<A: Adapter> CompletionQueue<A> {
    /// Creates a queue with room for `depth` completions at first.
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
        let (device, channel, sole) = (device.clone(), channel.cloned(), (Handle(0), DataPath::default()));
        let mut queue = Self { parts: Vec::new(), sole, turn: 0, is_armed: false, device, channel };
        queue.add_part(depth)?;
        queue.sole = (queue.parts[0].owned.handle, queue.device.adapter().data_path());
        Ok(queue)
    }

    fn add_part(&mut self, depth: u32) -> Result<()> {
        let (device, channel) = (&self.device, self.channel.as_ref());
        let depth = depth.clamp(1, device.description().capabilities.max_completions);
        // SAFETY: the channel is this device's, and is kept alive below.
        let created =
            unsafe { device.adapter().create_completion_queue(depth, channel.map(|it| it.owned.handle)) };
        let handle =
            created.map_err(|cause| Error::pinning("ibv_create_cq", cause, device.memlock_limit()))?;
        let owned = Arc::new(device.own(Object::CompletionQueue, handle, channel.cloned()));
        self.parts.push(Part { owned, depth, reserved: Arc::default() });
        self.sole.1 = DataPath::default();
        if self.is_armed { self.arm() } else { Ok(()) }
    }

    /// Fills `completions` from the front, and returns how many there were. `None` means that the queue has died.
    #[inline(always)]
    pub fn poll(&mut self, completions: &mut [Completion]) -> Option<usize> {
        let room = i32::try_from(completions.len()).unwrap_or(i32::MAX);
        let count = match self.sole.1.poll {
            // SAFETY: the queue is alive, `&mut self` keeps other threads out, and `Completion` has the layout of `ibv_wc`.
            Some(poll) => unsafe { poll(pointer(self.sole.0), room, completions.as_mut_ptr().cast()) },
            None => self.poll_parts(completions).map_or(-1, |count| count as i32),
        };
        usize::try_from(count).ok()
    }

    #[cold]
    fn poll_parts(&mut self, completions: &mut [Completion]) -> Option<usize> {
        self.turn = (self.turn + 1) % self.parts.len();
        let (later, sooner) = self.parts.split_at(self.turn);
        let mut count = 0;
        for Part { owned, .. } in sooner.iter().chain(later) {
            // SAFETY: as in `poll`.
            count += unsafe { owned.adapter().poll(owned.handle, &mut completions[count..]) }.ok()?;
            if count == completions.len() {
                break;
            }
        }
        Some(count)
    }

    /// Asks for a notification on the channel. Earlier completions raise none, so poll afterwards.
    ///
    /// # Errors
    ///
    /// If the queue has died.
    pub fn arm(&mut self) -> Result<()> {
        self.is_armed = true;
        // SAFETY: as in `poll`.
        let arm = |part: &Part<A>| unsafe { part.owned.adapter().arm(part.owned.handle) };
        self.parts.iter().try_for_each(arm).map_err(|cause| Error::call("ibv_req_notify_cq", cause))
    }

    /// Makes room for `entries` more completions. Unsignalled requests count too: in the error
    /// state each of them is flushed with a completion.
    pub(crate) fn reserve(&mut self, entries: u32) -> Result<Reservation<A>> {
        let has_room = |part: &Part<A>| part.reserved.load(Relaxed).saturating_add(entries) <= part.depth;
        if !self.parts.iter().any(has_room) {
            let all = self.parts.iter().fold(0_u32, |all, part| all.saturating_add(part.depth));
            // Providers round one more than the depth up to a power of two. Near the memlock limit, less must do.
            let [ample, least] =
                [all.max(entries), entries].map(|it| (it.min(1 << 29) + 1).next_power_of_two() - 1);
            self.add_part(2 * ample + 1).or_else(|_| self.add_part(least))?;
        }
        let part = self.parts.iter().find(|part| has_room(part)).ok_or(Error::QueueFull)?;
        part.reserved.fetch_add(entries, Relaxed);
        Ok(Reservation { queue: Arc::clone(&part.owned), entries, total: Arc::clone(&part.reserved) })
    }
}
