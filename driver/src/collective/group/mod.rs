//! Groups, and the calls that their members make together.

mod arguments;
mod movement;
mod reductions;

use std::fmt;
use std::sync::Arc;

use super::algorithms::Shape;
use super::areas::Memory;
use super::call::{Call, digest_of, kind};
use super::requests::Caller;
use super::{Collectives, WORLD};
#[cfg(doc)]
use crate::ErrorKind::{Aborted, InvalidArgument, LimitReached, PeerFailed};
use crate::error::error;
use crate::node::Worker;
use crate::{Buffer, Error, Job, Node, Pending, ProcessId, Rank, Result};

/// Some of a job's ranks, in an order. Clones share it, and keep the [`Job`] alive.
///
/// A group is identified by its members: two with the same ones are the same group, and differ at
/// most in how they number them. Its members start its collectives in the same order, and any
/// number may be in flight. Different groups are independent.
///
/// ```
/// use portcullis::portals::Operation;
/// use portcullis::{Job, Settings};
///
/// Job::in_threads(3, &Settings::default(), |job| {
///     let mut sum = [f64::from(job.rank().0)];
///     job.world().allreduce(Operation::Sum, &mut sum)?;
///     assert_eq!(sum, [3.0]);
///     Ok(())
/// })?;
/// # Ok::<(), portcullis::Error>(())
/// ```
///
/// A blocking call works in its slices. A started one works in its [`Buffer`]s, and gives back the one that has
/// the result. Where memory has a block for each member, the blocks lie end to end in the group's order. Their
/// `counts` are of elements, which in a buffer with no datatype are bytes.
///
/// # Errors
///
/// A collective fails on every member with
///
/// - [`InvalidArgument`] if they disagree on its kind, counts, datatype, operation or root, or if
///   the arguments of one are wrong. The group can be used again. Also if they disagree on who the
///   members are, once they have blocked on each other for [`Settings::timeout`](crate::Settings::timeout).
/// - [`PeerFailed`] if one has died, or has left the job without doing its part.
/// - [`LimitReached`] if one has 65,536 in flight.
/// - [`System`](crate::ErrorKind::System) if one has no memory for it. The group can be used again.
/// - [`Aborted`].
///
/// The memory of its result is then unspecified. Errors name ranks by their place in the job.
#[derive(Clone)]
pub struct Group {
    job: Job,
    members: Arc<[Rank]>,
    rank: Rank,
    team: usize,
    /// A digest of the members in their order.
    order: u64,
    /// Keeps the team from being forgotten.
    _handle: Arc<()>,
}

impl Job {
    /// The group of all ranks.
    pub fn world(&self) -> Group {
        let (members, order, _handle) = match self.node().runner().enter() {
            Ok(mut worker) => {
                let team = &worker.handler::<Collectives>().0.teams[WORLD];
                (Arc::clone(&team.plan.members), team.id, Arc::clone(&team.handles))
            }
            // A forked child gets its error from the group's calls.
            Err(_) => ((0..self.size()).map(Rank).collect(), 0, Arc::default()),
        };
        Group { job: self.clone(), members, rank: self.rank(), team: WORLD, order, _handle }
    }

    /// The group of these ranks, in this order. It takes no communication.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] if one is outside the job or listed twice, or this rank is not among them.
    pub fn group(&self, members: &[Rank]) -> Result<Group> {
        let mut sorted = members.to_vec();
        sorted.sort_unstable();
        if let Some(outsider) = sorted.last().filter(|last| last.0 >= self.size()) {
            return Err(error!(InvalidArgument, "rank {outsider} is outside the job of {}", self.size()));
        } else if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(error!(InvalidArgument, "rank {} is in the group twice", pair[0]));
        }
        let rank = members.iter().position(|&member| member == self.rank());
        let rank = rank.ok_or_else(|| {
            error!(InvalidArgument, "rank {} is not in the group that it makes", self.rank())
        })?;
        let (team, _handle) = self.node().runner().enter()?.with(|collectives: &mut Collectives, core| {
            let team = collectives.team_of(core, sorted.into());
            (team, Arc::clone(&collectives.teams[team].handles))
        });
        let (rank, order) = (Rank(rank as u32), digest_of(members));
        Ok(Group { job: self.clone(), members: members.into(), rank, team, order, _handle })
    }

    /// [`Group::barrier`] on the group of all ranks.
    ///
    /// # Errors
    ///
    /// See [`Group`].
    pub fn barrier(&self) -> Result<()> {
        // No group has this order, and a barrier needs no list of members.
        let shape = Shape { call: Call::new(kind::BARRIER, 0), members: &[], order: 0, counts: [&[]; 2] };
        Caller { job: self, team: WORLD }.run(&shape, &[], &mut [])
    }
}

impl Group {
    /// This process's place in the group.
    #[inline]
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// How many members there are.
    #[inline]
    pub fn size(&self) -> u32 {
        self.members.len() as u32
    }

    /// Each member's rank in the job.
    #[inline]
    pub fn members(&self) -> &[Rank] {
        &self.members
    }

    pub(crate) fn shared_members(&self) -> Arc<[Rank]> {
        Arc::clone(&self.members)
    }

    /// A digest of the members in their order, which is the same on those that number them alike.
    pub(crate) fn order(&self) -> u64 {
        self.order
    }

    /// The death of a member, if the job has heard of one.
    pub(crate) fn death(&self, worker: &mut Worker) -> Option<Error> {
        let (collectives, core) = worker.handler::<Collectives>();
        collectives.death_in(&core.membership, self.team)
    }

    #[inline]
    pub(crate) fn node(&self) -> &Node {
        self.job.node()
    }

    /// The process of each rank of the job.
    pub(crate) fn processes(&self) -> Arc<[ProcessId]> {
        self.job.shared_processes()
    }

    #[inline]
    fn caller(&self) -> Caller<'_> {
        Caller { job: &self.job, team: self.team }
    }

    #[inline(always)]
    fn shape<'a>(&'a self, call: Call, counts: [&'a [usize]; 2]) -> Shape<'a> {
        Shape { call, members: &self.members, order: self.order, counts }
    }

    /// Splits the group: the members that give one `colour` form a new group, in the order of their `key`s, and
    /// where those are equal in their order here. Every member must call it.
    ///
    /// ```
    /// # use portcullis::{Job, Rank, Settings};
    /// Job::in_threads(4, &Settings::default(), |job| {
    ///     let row = job.world().split(job.rank().0 / 2, 0)?;
    ///     assert_eq!((row.size(), row.rank()), (2, Rank(job.rank().0 % 2)));
    ///     row.barrier()
    /// })?;
    /// # Ok::<(), portcullis::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// See [`Group`].
    pub fn split(&self, colour: u32, key: i64) -> Result<Group> {
        let mut choices = vec![[0; 2]; self.members.len()];
        self.allgather_into(&[[colour.into(), key]], &mut choices)?;
        let mut chosen: Vec<_> =
            self.members.iter().zip(choices).filter(|(_, it)| it[0] == i64::from(colour)).collect();
        chosen.sort_by_key(|&(_, [_, key])| key);
        self.job.group(&chosen.into_iter().map(|(&member, _)| member).collect::<Vec<_>>())
    }

    /// Waits until every member has called it.
    ///
    /// # Errors
    ///
    /// See [`Group`].
    pub fn barrier(&self) -> Result<()> {
        self.caller().run(&self.shape(Call::new(kind::BARRIER, 0), [&[]; 2]), &[], &mut [])
    }

    /// Starts a [barrier](Self::barrier).
    ///
    /// # Errors
    ///
    /// Only what is wrong with this rank's call. The request reports the rest.
    pub fn start_barrier(&self) -> Result<Pending<()>> {
        let nothing = Memory::shared(Buffer::empty(), Buffer::empty());
        self.caller().start(&self.shape(Call::new(kind::BARRIER, 0), [&[]; 2]), nothing, |_| Ok(()))
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Group(rank {} of {}, on {:?})", self.rank, self.size(), self.node())
    }
}
