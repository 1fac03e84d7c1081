//! Posted receives: enough of them that a packet sent on a credit always finds one.
//!
//! A credit goes back to its sender as soon as its packet has been polled, while that packet's buffer is
//! still being read. So each receive queue holds some *slack* beyond its links' windows. On the SRQ the
//! slack is a whole batch, and used buffers are posted again a batch at a time, with one doorbell.

use std::collections::VecDeque;
use std::sync::Arc;

use portcullis_topology::Locality;
use portcullis_verbs::{AnyAdapter, PrebuiltReceive, ReceiveChain, ReceiveRequest, SharedReceiveQueue};

use super::Link;
use super::credits::FIRST_WINDOW;
use super::pool::{Pool, Slot};
use crate::Result;
use crate::memory::Registrar;

const SHARED_DEPTH: u32 = 4096;

/// The SRQ's slack.
const BATCH: usize = 12;

/// Receives that busy peers share, beyond each one's first window.
const SPARE: usize = 256;

/// The receives of a link that does not use the SRQ.
#[derive(Default)]
pub(super) struct OwnReceives {
    posted: VecDeque<Slot>,
    /// The buffer of its latest packet, which is posted again when the next has come.
    latest: Option<Slot>,
}

pub(super) struct Stock {
    shared: Option<SharedReceiveQueue<AnyAdapter>>,
    pub pool: Pool,
    /// The work request of each of the pool's buffers.
    requests: Vec<PrebuiltReceive>,
    /// Buffers of the SRQ that wait to be posted again, and how many more will before that is done.
    used: ReceiveChain,
    until_batch: usize,
    /// The latest buffers of closed links' own queues, which a handler may still be reading.
    latest: Vec<Slot>,
    /// The buffers that belong to the SRQ, and the sum of its links' windows. A closed link's stay for the next.
    shared_buffers: usize,
    shared_windows: usize,
    pub spare: usize,
    written_off: usize,
}

impl Stock {
    pub(super) fn new(registrar: &Arc<Registrar>, locality: Option<Locality>) -> Result<Self> {
        Ok(Self {
            shared: SharedReceiveQueue::new(&registrar.domain, SHARED_DEPTH)
                .inspect_err(|cause| tracing::info!("each connection gets receives of its own: {cause}"))
                .unwrap_or_default(),
            pool: Pool::new(registrar, locality)?,
            requests: Vec::new(),
            used: ReceiveChain::default(),
            until_batch: BATCH,
            latest: Vec::new(),
            shared_buffers: 0,
            shared_windows: 0,
            spare: SPARE,
            written_off: 0,
        })
    }

    /// The SRQ, unless one more link could fill it. Further links get receive queues of their own.
    pub(super) fn shared_queue_with_room(&self) -> Option<&SharedReceiveQueue<AnyAdapter>> {
        let most = self.shared_windows + usize::from(FIRST_WINDOW) + self.spare + self.written_off + BATCH;
        self.shared.as_ref().filter(|queue| most <= queue.depth() as usize)
    }

    pub(super) fn has_plenty(&self) -> bool {
        self.spare > SPARE / 2
    }

    /// Posts the receives for `more` credits of a link, whose window is `window` without them.
    pub(super) fn provide(&mut self, link: &mut Link, window: u8, more: u8) -> Result<()> {
        let (window, more) = (usize::from(window), usize::from(more));
        let count = match &link.own_receives {
            Some(own) => (window + more + usize::from(own.latest.is_none())).saturating_sub(own.posted.len()),
            None => (self.shared_windows + more + BATCH).saturating_sub(self.shared_buffers),
        };
        while self.pool.available() < count {
            self.pool.grow()?;
        }
        for id in self.requests.len() as Slot..self.pool.len() as Slot {
            self.requests.push(PrebuiltReceive::new(ReceiveRequest { local: self.pool.slice(id), id }));
        }
        let slots = Vec::from_iter(std::iter::from_fn(|| self.pool.take()).take(count));
        let chain = Vec::from_iter(slots.iter().map(|&slot| self.requests[slot as usize].request()));
        // SAFETY: the buffers are out of the pool until they complete, and the pool outlives the queues.
        unsafe {
            match (&mut link.own_receives, &mut self.shared) {
                (None, Some(shared)) => {
                    shared.post(&chain)?;
                    (self.shared_buffers, self.shared_windows) =
                        (self.shared_buffers + count, self.shared_windows + more);
                }
                (own, _) => {
                    own.get_or_insert_default().posted.extend(slots);
                    link.queue_pair.post_receive(&chain)?;
                }
            }
        }
        Ok(())
    }

    /// Where a buffer starts.
    #[inline(always)]
    pub(super) fn address(&self, slot: Slot) -> *const u8 {
        std::ptr::with_exposed_provenance(self.requests[slot as usize].request().local.address as usize)
    }

    /// Takes back a buffer of the SRQ. It may be read until the next completion is looked at.
    #[inline(always)]
    pub(super) fn recycle(&mut self, slot: Slot) {
        // SAFETY: a receive completes once for each post, and the requests live as long as the chain.
        unsafe { self.used.push(&mut self.requests[slot as usize]) };
        self.until_batch -= 1;
    }

    /// Whether the buffers that have been taken back must be [posted](Self::post_used) before another is.
    #[inline(always)]
    pub(super) fn has_batch(&self) -> bool {
        self.until_batch == 0
    }

    pub(super) fn post_used(&mut self) -> Result<()> {
        let used = std::mem::take(&mut self.used);
        self.until_batch = BATCH;
        // SAFETY: the buffers have been read, and are not again until they complete.
        Ok(self.shared.as_mut().map_or(Ok(()), |shared| unsafe { shared.post_chain(used) })?)
    }

    /// Posts a buffer of the SRQ again whose packet is not read.
    pub(super) fn repost(&mut self, slot: Slot) -> Result<()> {
        let request = self.requests[slot as usize].request();
        // SAFETY: nothing reads the buffer until it completes.
        Ok(self.shared.as_mut().map_or(Ok(()), |shared| unsafe { shared.post(&[request]) })?)
    }

    /// Takes back the buffer of a link's packet. On its own queue, the buffer of the packet before is now free.
    pub(super) fn recycle_any(&mut self, link: &mut Link, slot: Slot) -> Result<()> {
        let Some(own) = &mut link.own_receives else {
            self.recycle(slot);
            return Ok(());
        };
        let Some(slot) = std::mem::replace(&mut own.latest, own.posted.pop_front()) else { return Ok(()) };
        if own.posted.len() >= usize::from(link.credits.window()) {
            self.pool.give_back(slot);
            return Ok(());
        }
        own.posted.push_back(slot);
        // SAFETY: the buffer has been read, and the pool outlives the queue.
        Ok(unsafe { link.queue_pair.post_receive(&[self.requests[slot as usize].request()]) }?)
    }

    /// A link's window has become narrower by so much.
    pub(super) fn take_back(&mut self, link: &Link, credits: u8) {
        self.spare += usize::from(credits);
        if link.own_receives.is_none() {
            self.shared_windows -= usize::from(credits);
        }
    }

    /// A link is closed, and needs its window no more.
    pub(super) fn release(&mut self, link: &Link) {
        self.spare += usize::from(link.credits.window() - FIRST_WINDOW);
        if link.own_receives.is_none() {
            self.shared_windows -= usize::from(link.credits.window());
        }
    }

    /// Takes back the buffers of a queue that has been destroyed.
    pub(super) fn release_own(&mut self, own: OwnReceives) {
        own.posted.into_iter().for_each(|slot| self.pool.give_back(slot));
        self.latest.extend(own.latest);
    }

    /// No handler is running.
    pub(super) fn free_latest(&mut self) {
        self.latest.drain(..).for_each(|slot| self.pool.give_back(slot));
    }

    /// A link has failed, perhaps in the middle of a packet. Soft-RoCE never completes the receive that
    /// such a packet has taken, so it is not counted on, and a spare one takes its place.
    pub(super) fn write_off(&mut self) {
        if self.written_off < SPARE / 2 && self.spare > 0 && self.shared_buffers > 0 {
            self.written_off += 1;
            (self.spare, self.shared_buffers) = (self.spare - 1, self.shared_buffers - 1);
        }
    }
}
