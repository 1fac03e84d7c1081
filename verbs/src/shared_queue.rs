//! A receive queue that many queue pairs draw from.

use std::ptr;
use std::sync::Arc;

use ibverbs_sys::ibv_recv_wr;

use crate::device::Owned;
use crate::hardware::{pointer, refusal};
use crate::{
    Adapter, DataPath, Domain, Error, Object, PrebuiltReceive, ReceiveQueue, ReceiveRequest, Result,
};

/// A receive queue that many queue pairs draw from.
pub struct SharedReceiveQueue<A: Adapter> {
    pub(crate) owned: Arc<Owned<A>>,
    depth: u32,
    data_path: DataPath,
}

/// Receives that wait to be posted with one doorbell.
pub struct ReceiveChain(*mut ibv_recv_wr);

// SAFETY: whoever adds a receive answers for it, on any thread.
unsafe impl Send for ReceiveChain {}

impl Default for ReceiveChain {
    fn default() -> Self {
        Self(ptr::null_mut())
    }
}

impl ReceiveChain {
    /// Adds a receive.
    ///
    /// # Safety
    ///
    /// It must be on no chain, and must live until this one is posted.
    #[inline(always)]
    pub unsafe fn push(&mut self, receive: &mut PrebuiltReceive) {
        // SAFETY: the request is alive, and borrowed mutably.
        unsafe { (*receive.work()).next = std::mem::replace(&mut self.0, receive.work()) };
    }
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
        Ok(Some(Self { data_path: owned.adapter().data_path(), owned, depth }))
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

    /// Posts a chain that is not empty.
    ///
    /// # Safety
    ///
    /// As for [`Self::post`].
    ///
    /// # Errors
    ///
    /// As for [`Self::post`].
    #[inline]
    pub unsafe fn post_chain(&mut self, ReceiveChain(mut next): ReceiveChain) -> Result<()> {
        // SAFETY: the chain's requests are alive, and the caller answers for their memory.
        unsafe {
            if let Some(post) = self.data_path.post_shared {
                return match post(pointer(self.owned.handle), next, &mut ptr::null_mut()) {
                    0 => Ok(()),
                    code => Err(Error::call("ibv_post_srq_recv", refusal(Some(code)))),
                };
            }
            while !next.is_null() {
                let request;
                (request, next) = PrebuiltReceive::read(next);
                self.post(&[request])?;
            }
        }
        Ok(())
    }
}
