//! Groups, and the calls that their members make together.

use std::fmt;
use std::sync::Arc;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::call::{Call, digest_of, kind};
use super::requests::Caller;
use super::{Collectives, WORLD};
#[cfg(doc)]
use crate::ErrorKind::{Aborted, InvalidArgument, LimitReached, PeerFailed};
use crate::error::error;
use crate::node::Worker;
use crate::portals::{Datatype, Element, Operation};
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
/// # Errors
///
/// A collective fails on every member with
///
/// - [`InvalidArgument`] if they disagree on its kind, length, datatype, operation or root, or if
///   the arguments of one are wrong. The group can be used again. Also if they disagree on who the
///   members are, once they have blocked on each other for [`Settings::timeout`](crate::Settings::timeout).
/// - [`PeerFailed`] if one has died, or has left the job without doing its part.
/// - [`LimitReached`] if one has 65,536 in flight.
/// - [`Aborted`].
///
/// A buffer's contents are then unspecified. Errors name ranks by their place in the job.
#[derive(Clone)]
pub struct Group {
    job: Job,
    members: Arc<[Rank]>,
    rank: Rank,
    team: usize,
    /// Keeps the team from being forgotten.
    _handle: Arc<()>,
}

impl Job {
    /// The group of all ranks.
    pub fn world(&self) -> Group {
        let (members, _handle) = match self.node().runner().enter() {
            Ok(mut worker) => worker.serve(|Collectives { teams, .. }, _| {
                (Arc::clone(&teams[WORLD].plan.members), Arc::clone(&teams[WORLD].handles))
            }),
            // A forked child gets its error from the group's calls.
            Err(_) => ((0..self.size()).map(Rank).collect(), Arc::default()),
        };
        Group { job: self.clone(), members, rank: self.rank(), team: WORLD, _handle }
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
        let (team, _handle) =
            self.node().runner().enter()?.serve(|collectives: &mut Collectives, portals| {
                let team = collectives.team_of(portals, sorted.into());
                (team, Arc::clone(&collectives.teams[team].handles))
            });
        Ok(Group { job: self.clone(), members: members.into(), rank: Rank(rank as u32), team, _handle })
    }

    /// [`Group::barrier`] on the group of all ranks.
    ///
    /// # Errors
    ///
    /// See [`Group`].
    pub fn barrier(&self) -> Result<()> {
        Caller { job: self, team: WORLD }.run(Call::plain(kind::BARRIER), &mut [], true)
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
        digest_of(&self.members)
    }

    /// The death of a member, if the job has heard of one.
    pub(crate) fn death(&self, worker: &mut Worker) -> Option<Error> {
        worker.serve(|it: &mut Collectives, portals| it.death_in(&portals.core.membership, self.team))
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

    /// Waits until every member has called it.
    ///
    /// # Errors
    ///
    /// See [`Group`].
    pub fn barrier(&self) -> Result<()> {
        self.caller().run(Call::plain(kind::BARRIER), &mut [], true)
    }

    /// Starts a [barrier](Self::barrier).
    ///
    /// # Errors
    ///
    /// Only what is wrong with this rank's call. The request reports the rest.
    pub fn start_barrier(&self) -> Result<Pending<()>> {
        self.caller().start_barrier(Call::plain(kind::BARRIER))
    }

    /// Copies the `values` of the group's rank `root` over those of every other member.
    ///
    /// # Errors
    ///
    /// See [`Group`].
    pub fn broadcast<T: FromBytes + IntoBytes>(&self, root: Rank, values: &mut [T]) -> Result<()> {
        let call = self.broadcast_call(root, size_of_val(values))?;
        self.caller().run(call, values.as_mut_bytes(), root == self.rank)
    }

    /// Starts a [broadcast](Self::broadcast) in `buffer`, which the request gives back.
    ///
    /// # Errors
    ///
    /// As for [`Self::start_barrier`].
    pub fn start_broadcast(&self, root: Rank, buffer: Buffer) -> Result<Pending<Buffer>> {
        self.caller().start_in(self.broadcast_call(root, buffer.len())?, buffer, root == self.rank)
    }

    fn broadcast_call(&self, root: Rank, length: usize) -> Result<Call> {
        self.caller().check(match self.members.get(root.0 as usize) {
            Some(&root) => Ok(Call::broadcast(root, length)),
            None => Err(error!(InvalidArgument, "the root {root} is outside the group of {}", self.size())),
        })
    }

    /// Combines the members' `values` element by element, and gives each member the result. Its
    /// bits are the same on all, and in every run with the same length, members and hosts.
    ///
    /// # Errors
    ///
    /// See [`Group`]. The operation must [accept](Operation::accepts) the type, and not be a swap.
    #[inline]
    pub fn allreduce<T: Element>(&self, operation: Operation, values: &mut [T]) -> Result<()> {
        self.allreduce_bytes(operation, T::DATATYPE, values.as_mut_bytes())
    }

    fn allreduce_bytes(&self, operation: Operation, datatype: Datatype, bytes: &mut [u8]) -> Result<()> {
        self.caller().run(self.allreduce_call(operation, datatype, bytes.len())?, bytes, true)
    }

    /// Starts an [allreduce](Self::allreduce) in `buffer`, which the request gives back.
    ///
    /// # Errors
    ///
    /// As for [`Self::start_barrier`].
    pub fn start_allreduce(
        &self,
        operation: Operation,
        datatype: Datatype,
        buffer: Buffer,
    ) -> Result<Pending<Buffer>> {
        self.caller().start_in(self.allreduce_call(operation, datatype, buffer.len())?, buffer, true)
    }

    #[inline]
    fn allreduce_call(&self, operation: Operation, datatype: Datatype, length: usize) -> Result<Call> {
        let problem = if operation.is_swap() {
            "a swap reduces nothing"
        } else if !operation.accepts(datatype) {
            "it is not defined for that type"
        } else if length & (datatype.size() - 1) != 0 {
            "that is not a whole number of elements"
        } else {
            return Ok(Call::allreduce(operation, datatype, length));
        };
        let cause = error!(
            InvalidArgument,
            "cannot reduce {length} bytes of {datatype:?} by {operation:?}: {problem}"
        );
        self.caller().check(Err(cause))
    }

    /// Gives every member what each has contributed, in the group's order. Contributions may have
    /// any lengths, up to 1 GiB in all.
    ///
    /// # Errors
    ///
    /// See [`Group`]. A member also fails, alone, if a contribution is not a whole number of its `T`.
    pub fn allgather<T: FromBytes + IntoBytes + Immutable>(&self, contribution: &[T]) -> Result<Vec<Vec<T>>> {
        self.start_allgather(contribution)?.wait()
    }

    /// Starts an [allgather](Self::allgather).
    ///
    /// # Errors
    ///
    /// As for [`Self::start_barrier`].
    pub fn start_allgather<T: FromBytes + IntoBytes + Immutable>(
        &self,
        contribution: &[T],
    ) -> Result<Pending<Vec<Vec<T>>>> {
        self.caller().start_allgather(
            Call::plain(kind::ALLGATHER),
            contribution.as_bytes(),
            Arc::clone(&self.members),
        )
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Group(rank {} of {}, on {:?})", self.rank, self.size(), self.node())
    }
}
