//! Posted receives: enough of them that a packet sent on a credit always finds one.
//!
//! A credit goes back to its sender as soon as its packet has been polled, while that packet's buffer is
//! still being read. So each receive queue holds some *slack* beyond its links' windows. On the SRQ the
//! slack is a whole batch, and used buffers are posted again a batch at a time, with one doorbell.

use portcullis_topology::Locality;
use portcullis_verbs::{AnyAdapter, Domain, ReceiveRequest, SharedReceiveQueue};

use super::Link;
use super::credits::FIRST_WINDOW;
use super::pool::{Pool, Slot};
use crate::Result;

const SHARED_DEPTH: u32 = 4096;

/// The SRQ's slack.
const BATCH: usize = 12;

/// Receives that busy peers share, beyond each one's first window.
const SPARE: usize = 256;

pub(super) struct Stock {
    shared: Option<SharedReceiveQueue<AnyAdapter>>,
    pub pool: Pool,
    /// Buffers of the SRQ that have been read, and wait to be posted again.
    used: Vec<ReceiveRequest>,
    /// The buffers that belong to the SRQ, and the sum of its links' windows. A closed link's stay for the next.
    shared_buffers: usize,
    shared_windows: usize,
    pub spare: usize,
    written_off: usize,
}

impl Stock {
    pub(super) fn new(domain: &Domain<AnyAdapter>, locality: Option<Locality>) -> Result<Self> {
        Ok(Self {
            shared: SharedReceiveQueue::new(domain, SHARED_DEPTH)?,
            pool: Pool::new(domain.clone(), locality)?,
            used: Vec::with_capacity(BATCH),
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

    /// Posts the receives for `more` credits of a link.
    pub(super) fn provide(&mut self, link: &mut Link, more: u8) -> Result<()> {
        let more = usize::from(more);
        let count = match &link.own_receives {
            Some(posted) => more + usize::from(posted.is_empty()),
            None => (self.shared_windows + more + BATCH).saturating_sub(self.shared_buffers),
        };
        while self.pool.available() < count {
            self.pool.grow()?;
        }
        let slots = Vec::from_iter(std::iter::from_fn(|| self.pool.take()).take(count));
        let chain = Vec::from_iter(slots.iter().map(|&slot| self.request(slot)));
        // SAFETY: the buffers are out of the pool until they complete, and the pool outlives the queues.
        unsafe {
            match (&mut link.own_receives, &mut self.shared) {
                (None, Some(shared)) => {
                    shared.post(&chain)?;
                    (self.shared_buffers, self.shared_windows) =
                        (self.shared_buffers + count, self.shared_windows + more);
                }
                (posted, _) => {
                    posted.get_or_insert_default().extend(slots);
                    link.queue_pair.post_receive(&chain)?;
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn request(&self, slot: Slot) -> ReceiveRequest {
        ReceiveRequest { local: self.pool.slice(slot), id: slot }
    }

    /// Takes back a buffer of the SRQ that has been read.
    #[inline(always)]
    pub(super) fn recycle(&mut self, request: ReceiveRequest) -> Result<()> {
        self.used.push(request);
        if self.used.len() < BATCH { Ok(()) } else { self.post_used() }
    }

    #[inline(never)]
    fn post_used(&mut self) -> Result<()> {
        // SAFETY: the buffers have been read, and are not again until they complete.
        let posted = self.shared.as_mut().map_or(Ok(()), |shared| unsafe { shared.post(&self.used) });
        self.used.clear();
        Ok(posted?)
    }

    /// A link is closed, and needs its window no more.
    pub(super) fn release(&mut self, link: &Link) {
        self.spare += usize::from(link.credits.window() - FIRST_WINDOW);
        if link.own_receives.is_none() {
            self.shared_windows -= usize::from(link.credits.window());
        }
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
