//! Completion queues and receive queues.

use std::collections::VecDeque;
use std::io;

use super::Rule;
use super::memory::whole_pages;
use super::state::{Id, State, refusal};
use crate::{AsyncEvent, Completion, PostError, ReceiveRequest, Status};

const COMPLETION_BYTES: u64 = 64;
const RECEIVE_BYTES: u64 = 16;

/// The slots that polling a completion frees.
#[derive(Clone, Copy)]
pub(super) enum Frees {
    /// Those of its queue pair's first so many requests.
    Sends(u64),
    /// One of this receive queue.
    Receive(Id),
}

pub(super) struct CompletionQueue {
    device: usize,
    depth: u32,
    channel: Option<Id>,
    entries: VecDeque<(Completion, Frees)>,
    pub armed: bool,
    overrun: bool,
}

pub(super) struct Receives {
    device: usize,
    depth: u32,
    /// Slots that are posted, or whose completion has not been polled.
    held: u32,
    pub posted: VecDeque<ReceiveRequest>,
}

fn completion_bytes(depth: u32) -> u64 {
    whole_pages(u64::from(depth) * COMPLETION_BYTES)
}

fn receive_bytes(depth: u32) -> u64 {
    whole_pages(u64::from(depth) * RECEIVE_BYTES)
}

impl State {
    pub fn completion_queue(&mut self, id: Id) -> &mut CompletionQueue {
        self.completion_queues.get_mut(&id).expect("a live completion queue")
    }

    pub fn receive_queue(&mut self, id: Id) -> &mut Receives {
        self.receives.get_mut(&id).expect("a live receive queue")
    }

    fn pin_completions(&mut self, device: usize, depth: u32) -> io::Result<()> {
        let device = &mut self.devices[device];
        if depth == 0 || depth > device.pose.capabilities.max_completions {
            return Err(refusal(libc::EINVAL));
        }
        device.pin(completion_bytes(depth))
    }

    pub fn create_completion_queue(
        &mut self,
        device: usize,
        depth: u32,
        channel: Option<Id>,
    ) -> io::Result<Id> {
        self.pin_completions(device, depth)?;
        let id = self.new_id();
        let queue = CompletionQueue {
            device,
            depth,
            channel,
            entries: VecDeque::new(),
            armed: false,
            overrun: false,
        };
        self.completion_queues.insert(id, queue);
        Ok(id)
    }

    pub fn destroy_completion_queue(&mut self, id: Id) {
        let queue = self.completion_queues.remove(&id).expect("a live completion queue");
        self.devices[queue.device].unpin(completion_bytes(queue.depth));
    }

    /// Adds a completion to the queue of its queue pair.
    pub fn complete(&mut self, completion: Completion, frees: Frees) {
        self.land_relaxed(self.queue_pairs[&completion.queue_pair()].device);
        let queue = self.completion_queue(self.queue_pairs[&completion.queue_pair()].completions);
        let (device, depth) = (queue.device, queue.depth);
        if queue.entries.len() < depth as usize {
            queue.entries.push_back((completion, frees));
            if let (true, Some(channel)) = (std::mem::take(&mut queue.armed), queue.channel) {
                self.announced.insert(channel);
                self.notify(device);
            }
        } else if !std::mem::replace(&mut queue.overrun, true) {
            self.violate(device, Rule::CompletionQueueOverrun, format!("all {depth} entries were in use"));
            self.raise(device, AsyncEvent::QueueFailed("CQ error".into()));
        }
    }

    pub fn poll(&mut self, id: Id, completions: &mut [Completion]) -> io::Result<usize> {
        let queue = self.completion_queue(id);
        if queue.overrun {
            return Err(refusal(libc::EIO));
        }
        let count = queue.entries.len().min(completions.len());
        for slot in &mut completions[..count] {
            let (completion, frees) = self.completion_queue(id).entries.pop_front().expect("counted above");
            self.free(completion.queue_pair(), frees);
            *slot = completion;
        }
        Ok(count)
    }

    fn free(&mut self, queue_pair: Id, frees: Frees) {
        // A completion may outlive its queues.
        match frees {
            Frees::Sends(count) => {
                _ = self.queue_pairs.entry(queue_pair).and_modify(|pair| pair.freed = count)
            }
            Frees::Receive(queue) => _ = self.receives.entry(queue).and_modify(|queue| queue.held -= 1),
        }
    }

    /// Removes a queue pair's completions, as mlx5 does on its destruction and soft-RoCE does not.
    pub fn purge(&mut self, id: Id, queue_pair: Id) {
        for (completion, frees) in std::mem::take(&mut self.completion_queue(id).entries) {
            if completion.queue_pair() == queue_pair {
                self.free(queue_pair, frees);
            } else {
                self.completion_queue(id).entries.push_back((completion, frees));
            }
        }
    }

    pub fn create_receives(&mut self, device: usize, id: Id, depth: u32) -> io::Result<()> {
        self.devices[device].pin(receive_bytes(depth))?;
        self.receives.insert(id, Receives { device, depth, held: 0, posted: VecDeque::new() });
        Ok(())
    }

    pub fn destroy_receives(&mut self, id: Id) {
        if let Some(queue) = self.receives.remove(&id) {
            self.devices[queue.device].unpin(receive_bytes(queue.depth));
        }
    }

    pub fn post_receives(&mut self, id: Id, chain: &[ReceiveRequest]) -> Result<(), PostError> {
        let Some(queue) = self.receives.get_mut(&id) else {
            return Err(PostError { posted: 0, cause: refusal(libc::EINVAL) });
        };
        let (device, depth) = (queue.device, queue.depth);
        let posted = chain.len().min((depth - queue.held) as usize);
        queue.posted.extend(&chain[..posted]);
        queue.held += posted as u32;
        if self.queue_pairs.get(&id).is_some_and(|pair| pair.failed) {
            self.flush_receives(id);
        }
        if posted < chain.len() {
            self.violate(device, Rule::ReceiveQueueOverrun, format!("all {depth} slots were in use"));
            return Err(PostError { posted, cause: refusal(libc::ENOMEM) });
        }
        Ok(())
    }

    /// Flushes a queue pair's own receives. Those of a shared queue stay for the others.
    pub fn flush_receives(&mut self, queue_pair: Id) {
        while let Some(receive) =
            self.receives.get_mut(&queue_pair).and_then(|queue| queue.posted.pop_front())
        {
            let completion = Completion::new(receive.completion_id(), queue_pair, Status::FLUSHED);
            self.complete(completion, Frees::Receive(queue_pair));
        }
    }
}
