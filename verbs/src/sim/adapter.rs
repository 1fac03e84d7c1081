//! The verbs of a simulated device. A [`Handle`] here is an object's identifier.

use std::io;
use std::os::fd::RawFd;

use super::state::{Id, State, refusal};
use super::{Node, Unmetered};
use crate::{
    Adapter, AsyncEvent, Completion, Description, Handle, Keys, NewQueuePair, Object, Path, PostError,
    QueuePairShape, ReceiveQueue, ReceiveRequest, Registration, SendRequest,
};

/// A device on a simulated [`Network`](super::Network). It has no descriptors to sleep on:
/// [`Network::next_notified`](super::Network::next_notified) stands in for them.
pub struct Simulated {
    pub(super) node: Node,
    pub(super) description: Description,
}

impl Simulated {
    /// Its counts and faults.
    pub fn node(&self) -> &Node {
        &self.node
    }

    fn state(&self) -> Unmetered<'_, State> {
        self.node.network.state()
    }
}

fn id(handle: Handle) -> Id {
    handle.0 as Id
}

fn handle(id: Id) -> Handle {
    Handle(id as usize)
}

impl Adapter for Simulated {
    fn description(&self) -> &Description {
        &self.description
    }

    fn memlock_limit(&self) -> Option<u64> {
        self.node.with(|device| device.pose.memlock)
    }

    fn create_domain(&self) -> io::Result<Handle> {
        Ok(handle(self.state().new_id()))
    }

    unsafe fn register(&self, domain: Handle, memory: &Registration<'_>) -> io::Result<(Handle, Keys)> {
        let (region, keys) = self.state().register(self.node.index, id(domain), memory)?;
        Ok((handle(region), keys))
    }

    fn create_channel(&self) -> io::Result<(Handle, Option<RawFd>)> {
        Ok((handle(self.state().new_id()), None))
    }

    unsafe fn drain_channel(&self, channel: Handle) -> bool {
        self.state().announced.remove(&id(channel))
    }

    unsafe fn create_completion_queue(&self, depth: u32, channel: Option<Handle>) -> io::Result<Handle> {
        self.state().create_completion_queue(self.node.index, depth, channel.map(id)).map(handle)
    }

    unsafe fn create_window(&self, domain: Handle) -> io::Result<(Handle, u32)> {
        self.state().create_window(self.node.index, id(domain)).map(|(window, key)| (handle(window), key))
    }

    unsafe fn arm(&self, queue: Handle) -> io::Result<()> {
        self.state().completion_queue(id(queue)).armed = true;
        Ok(())
    }

    unsafe fn poll(&self, queue: Handle, completions: &mut [Completion]) -> io::Result<usize> {
        self.state().poll(id(queue), completions)
    }

    unsafe fn create_shared_receive_queue(&self, _domain: Handle, depth: u32) -> io::Result<Handle> {
        if self.node.with(|device| device.pose.refuses_shared_queues)
            || depth == 0
            || depth > self.description.capabilities.max_shared_receives
        {
            return Err(refusal(libc::EINVAL));
        }
        let mut state = self.state();
        let queue = state.new_id();
        state.create_receives(self.node.index, queue, depth).map(|()| handle(queue))
    }

    unsafe fn create_queue_pair(&self, shape: &QueuePairShape) -> io::Result<NewQueuePair> {
        let pose = self.node.with(|device| device.pose);
        let inline = if pose.trims_inline { shape.inline.min(pose.max_inline) } else { shape.inline };
        let number = self.state().create_queue_pair(self.node.index, &QueuePairShape { inline, ..*shape })?;
        Ok(NewQueuePair { handle: handle(number), number, inline })
    }

    unsafe fn connect(&self, queue_pair: Handle, path: &Path) -> io::Result<()> {
        self.state().connect(id(queue_pair), path)
    }

    unsafe fn disconnect(&self, queue_pair: Handle) -> io::Result<()> {
        let mut state = self.state();
        state.pair(id(queue_pair)).disconnected = true;
        state.fail(id(queue_pair));
        Ok(())
    }

    unsafe fn post_send(&self, queue_pair: Handle, chain: &[SendRequest]) -> Result<(), PostError> {
        // SAFETY: the trait's contract.
        unsafe { self.state().post_sends(id(queue_pair), chain) }
    }

    unsafe fn post_receive(&self, queue: ReceiveQueue, chain: &[ReceiveRequest]) -> Result<(), PostError> {
        let (ReceiveQueue::Own(queue) | ReceiveQueue::Shared(queue)) = queue;
        self.state().post_receives(id(queue), chain)
    }

    unsafe fn destroy(&self, kind: Object, handle: Handle) {
        let (mut state, id) = (self.state(), id(handle));
        match kind {
            Object::Domain => {}
            Object::Region => state.deregister(id),
            Object::Window => state.destroy_window(id),
            Object::Channel => _ = state.announced.remove(&id),
            Object::CompletionQueue => state.destroy_completion_queue(id),
            Object::SharedReceiveQueue => state.destroy_receives(id),
            Object::QueuePair => state.destroy_queue_pair(id),
        }
    }

    fn event_descriptor(&self) -> Option<RawFd> {
        None
    }

    fn next_event(&self) -> Option<AsyncEvent> {
        self.state().drain(self.node.index);
        self.node.with(|device| device.events.pop_front())
    }
}
