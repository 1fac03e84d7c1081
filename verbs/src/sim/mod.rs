//! A strict, seeded, simulated adapter.
//!
//! Any number of [`Simulated`] devices share one [`Network`], in one address space and in virtual
//! time. Nothing moves until [`Network::step`] is called, a step costs the same however many devices
//! there are, and the same seed and calls give the same run.
//!
//! The network takes every liberty that hardware may take:
//!
//! - A source buffer is read when its bytes arrive, long after the post.
//! - The bytes of one message land in pieces, in any order. Only an aligned word stays whole.
//! - A send, write or atomic overtakes an earlier read or atomic, unless it is fenced.
//! - Separate queue pairs are unordered.
//! - Writes to a region with relaxed ordering land in any order, and as late as the next completion.
//! - An atomic loads and later stores, so it loses a processor's update in between.
//! - A send slot is free only once a later signalled completion has been polled.
//! - Destroying a queue pair may or may not remove its completions from their queue.
//! - A failed queue pair keeps the shared receive that it has taken, until its user waits for the event.
//! - What is written to [device memory](Node::mark_device_memory) stays out of sight until the
//!   adapter reads that memory.
//!
//! It allows its users none. A broken [`Rule`] is recorded as a [`Violation`], and then fails as it
//! would on hardware.
//!
//! Its clock charges what hardware does: see [`Costs`].
//!
//! # Soft-RoCE
//!
//! A queue pair of that [`Pose`] that tries for ever is taken to be on a lossy network, under Linux 6.12. A request of
//! several packets breaks a rule. An atomic that is posted behind an unfinished send or write may
//! succeed, and leave its result unwritten. A fenced read or atomic breaks a rule wherever there is a timer.

mod adapter;
mod costs;
mod memory;
mod meter;
mod network;
mod pose;
mod queues;
mod requester;
mod responder;
mod state;
mod violation;
mod windows;

pub use adapter::Simulated;
pub use costs::Costs;
pub use meter::{HeapUse, Meter, Unmetered};
pub use network::{Counts, DeviceMemory, Network, Node};
pub use pose::Pose;
pub use violation::{Rule, Violation};
