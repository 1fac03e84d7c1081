//! A set of a job's ranks.

use std::sync::Arc;

use crate::error::error;
use crate::{Job, Node, ProcessId, Rank, Result};

/// Some of a job's ranks, in an order. It is identified by its members, and clones share it.
#[derive(Clone, Debug)]
pub struct Group {
    job: Job,
    members: Arc<[Rank]>,
    rank: Rank,
}

impl Job {
    /// The group of all ranks.
    pub fn world(&self) -> Group {
        Group { job: self.clone(), members: (0..self.size()).map(Rank).collect(), rank: self.rank() }
    }

    /// The group of these ranks, in this order. It takes no communication.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if this rank is not among them.
    pub fn group(&self, members: &[Rank]) -> Result<Group> {
        let rank = members.iter().position(|&member| member == self.rank());
        let rank = rank.ok_or_else(|| error!(InvalidArgument, "rank {} is not in the group", self.rank()))?;
        Ok(Group { job: self.clone(), members: members.into(), rank: Rank(rank as u32) })
    }
}

impl Group {
    /// This process's place in the group.
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// How many members there are.
    pub fn size(&self) -> u32 {
        self.members.len() as u32
    }

    /// Each member's rank in the job.
    pub fn members(&self) -> &[Rank] {
        &self.members
    }

    pub(crate) fn node(&self) -> &Node {
        self.job.node()
    }

    /// The process of each rank of the job.
    pub(crate) fn processes(&self) -> Arc<[ProcessId]> {
        self.job.processes().into()
    }

    /// Gives every member what each has contributed, in the group's order.
    ///
    /// # Errors
    ///
    /// If a member has failed.
    pub fn allgather(&self, contribution: &[u8]) -> Result<Vec<Vec<u8>>> {
        if self.members.len() != self.processes().len() {
            return Err(error!(InvalidArgument, "{:?} can only gather over the whole job", self.node()));
        }
        self.job.trade(&self.members, contribution)
    }

    /// Waits until every member has called it.
    ///
    /// # Errors
    ///
    /// If a member has failed.
    pub fn barrier(&self) -> Result<()> {
        self.allgather(&[]).map(drop)
    }
}
