//! A receive queue that many queue pairs draw from.

use std::sync::Arc;

use crate::device::Owned;
use crate::{Adapter, Domain, Error, Object, ReceiveQueue, ReceiveRequest, Result};

/// A receive queue that many queue pairs draw from.
pub struct SharedReceiveQueue<A: Adapter> {
    pub(crate) owned: Arc<Owned<A>>,
    depth: u32,
}

impl<A: Adapter> SharedReceiveQueue<A> {
    /// Creates a queue of up to `depth` slots, or returns `None` if the device has no such queues.
    ///
    /// # Errors
    ///
    /// [`Error::Memlock`] at the memlock limit, or if the device refuses.
    pub fn new(domain: &Domain<A>, depth: u32) -> Result<Option<Self>> {
        let depth = depth.min(domain.device().description().capabilities.max_shared_receives);
        if depth == 0 {
            return Ok(None);
        }
        // SAFETY: the domain is alive, and is kept so below.
        let created = unsafe { domain.0.adapter().create_shared_receive_queue(domain.0.handle, depth) };
        let handle = created
            .map_err(|cause| Error::pinning("ibv_create_srq", cause, domain.device().memlock_limit()))?;
        let owned = Arc::new(domain.device().own(Object::SharedReceiveQueue, handle, domain.clone()));
        Ok(Some(Self { owned, depth }))
    }

    /// How many receives it holds.
    pub fn depth(&self) -> u32 {
        self.depth
    }

    /// Posts receives.
    ///
    /// # Safety
    ///
    /// No reference may point into a buffer until its completion is polled, or the queue and all
    /// its queue pairs are dropped.
    ///
    /// # Errors
    ///
    /// If the queue is full, or has died.
    #[inline]
    pub unsafe fn post(&mut self, chain: &[ReceiveRequest]) -> Result<()> {
        // SAFETY: the queue is alive and ours alone, and the caller answers for the memory.
        unsafe { self.owned.adapter().post_receive(ReceiveQueue::Shared(self.owned.handle), chain) }
            .map_err(|error| Error::call("ibv_post_srq_recv", error.cause))
    }
}
