//! Whole jobs on the simulated adapter: thousands of ranks in one thread, in virtual time.
//!
//! Each rank of a [`World`] runs ordinary blocking code on a stack of its own. There
//! [`Node::open`](crate::Node::open) gets a simulated adapter and side channel, a job finds an
//! in-memory launcher, and a wait that would sleep lets the others run. The scheduler plays each
//! node's helper thread. Code takes no virtual time, so a rank that "computes" says so with
//! [`Process::spend`].
//!
//! Every choice follows from the seed. A run fails, naming the seed, when a rule of the adapter is
//! broken, a rank panics, or every rank is blocked with nothing in flight. A wait is woken only by
//! what would wake it on hardware, so a lost wake-up shows as such a deadlock.
//!
//! This module serves Portcullis's own tests and tools, and may change in any release.

#![deny(unsafe_code)]

pub mod decoders;
mod exchange;
mod failure;
mod launcher;
mod process;
mod scene;
#[allow(unsafe_code, reason = "it switches stacks")]
mod scheduler;
mod world;

pub use portcullis_verbs::Status;
pub use portcullis_verbs::sim::{Costs, Counts, Meter, Node as Adapter, Pose, Rule};

pub use self::failure::{Cause, Failure};
pub use self::process::Process;
pub use self::scene::Cable;
pub use self::world::{Abort, Outcome, RankOutcome, World};
