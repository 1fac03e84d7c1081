//! What a simulated job is made of, and what comes out of it.

use std::time::Duration;

use super::scheduler::Scheduler;
use super::{Costs, Counts, Failure, Pose, Process};

/// A simulated cluster.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct World {
    /// How many ranks it runs.
    pub ranks: u32,
    /// What every choice follows from.
    pub seed: u64,
    /// How many consecutive ranks share a host. They too talk through the adapter.
    pub ranks_per_host: u32,
    /// How many adapters each host has, of which each is a rail.
    pub rails: u8,
    /// Their kind.
    pub pose: Pose,
    /// What its clock charges.
    pub costs: Costs,
    /// Whether registrations of the program's own memory are cached. A run then also depends on the allocator.
    pub watches_memory: bool,
    /// The virtual time after which the run has failed.
    pub time_limit: Duration,
}

/// A run that came to its end.
#[derive(Debug)]
#[non_exhaustive]
pub struct Outcome<T> {
    /// Each rank's part.
    pub ranks: Vec<RankOutcome<T>>,
    /// The virtual time when the last one ended.
    pub time: Duration,
    /// Who asked the launcher to end the job, if anyone did.
    pub abort: Option<Abort>,
}

/// One rank's part of an [`Outcome`].
#[derive(Debug)]
#[non_exhaustive]
pub struct RankOutcome<T> {
    /// What it returned, or `None` if it was killed.
    pub value: Option<T>,
    /// What the adapters of its last node did.
    pub counts: Counts,
    /// The most heap that it held, in bytes, if [`Meter`](super::Meter) is the global allocator.
    pub peak_heap: u64,
}

/// A rank's request that the launcher end the job.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Abort {
    /// Who asked.
    pub rank: u32,
    /// The job's exit status.
    pub status: i32,
    /// Why.
    pub message: String,
}

impl World {
    /// Each rank takes a few of the 65,530 memory mappings that Linux allows a process.
    pub const MAX_RANKS: u32 = 16_384;

    /// As many as a process uses.
    pub const MAX_RAILS: u8 = 16;

    /// Two ranks to a host, on ordinary RoCE adapters, for at most an hour.
    pub fn new(ranks: u32, seed: u64) -> Self {
        Self {
            ranks,
            seed,
            ranks_per_host: 2,
            rails: 1,
            pose: Pose::default(),
            costs: Costs::default(),
            watches_memory: false,
            time_limit: Duration::from_secs(3600),
        }
    }

    /// The same world, with this many ranks on each host.
    pub fn with_ranks_per_host(self, ranks_per_host: u32) -> Self {
        Self { ranks_per_host, ..self }
    }

    /// The same world, with this many adapters on each host.
    pub fn with_rails(self, rails: u8) -> Self {
        Self { rails, ..self }
    }

    /// The same world, with this kind of adapter.
    pub fn with_pose(self, pose: Pose) -> Self {
        Self { pose, ..self }
    }

    /// The same world, with this clock.
    pub fn with_costs(self, costs: Costs) -> Self {
        Self { costs, ..self }
    }

    /// The same world, where [memory is watched](Self::watches_memory).
    pub fn watching_memory(self) -> Self {
        Self { watches_memory: true, ..self }
    }

    /// Runs `program` as every rank, until each has returned or been killed.
    ///
    /// Ranks take turns on the calling thread, so they may share a `RefCell`. They must not block
    /// that thread, or use their nodes from another.
    ///
    /// # Errors
    ///
    /// See [`Cause`](super::Cause).
    ///
    /// # Panics
    ///
    /// If there are more than [`Self::MAX_RANKS`] ranks or [`Self::MAX_RAILS`] rails, or a host has none of either.
    pub fn run<T>(&self, program: impl Fn(&Process) -> T) -> Result<Outcome<T>, Failure> {
        let has_rails = (1..=Self::MAX_RAILS).contains(&self.rails);
        assert!(
            self.ranks <= Self::MAX_RANKS && self.ranks_per_host > 0 && has_rails,
            "{self:?} cannot be simulated"
        );
        Scheduler::run(self, &program)
    }
}
