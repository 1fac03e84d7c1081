//! The collectives that move data as it is.

use std::sync::Arc;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Group;
use super::arguments::Arguments;
use crate::collective::algorithms::Shape;
use crate::collective::call::{digest_of, kind};
use crate::collective::ragged;
use crate::collective::schedule::Area;
use crate::{Buffer, Pending, Rank, Result};

impl Group {
    /// Copies the `values` of the group's rank `root` over those of every other member.
    ///
    /// # Errors
    ///
    /// See [`Group`].
    #[inline]
    pub fn broadcast<T: FromBytes + IntoBytes>(&self, root: Rank, values: &mut [T]) -> Result<()> {
        self.run(Arguments::moving::<T>(kind::BROADCAST).rooted(root), &[], values.as_mut_bytes())
    }

    /// Starts [`Self::broadcast`], and gives back `buffer`.
    ///
    /// # Errors
    ///
    /// As for [`Self::start_barrier`].
    pub fn start_broadcast(&self, root: Rank, buffer: Buffer) -> Result<Pending<Buffer>> {
        self.start(Arguments::moving::<u8>(kind::BROADCAST).rooted(root), Buffer::empty(), buffer)
    }

    /// Gives every member what each has contributed, in the group's order. Contributions may have any lengths,
    /// up to 1 GiB in all. Where the lengths are known, [`Self::allgather_into`] is faster, and has no limit.
    ///
    /// # Errors
    ///
    /// See [`Group`]. A member also fails, alone, if a contribution is not a whole number of its `T`.
    pub fn allgather<T: FromBytes + IntoBytes + Immutable>(&self, contribution: &[T]) -> Result<Vec<Vec<T>>> {
        self.start_allgather(contribution)?.wait()
    }

    /// Starts [`Self::allgather`].
    ///
    /// # Errors
    ///
    /// As for [`Self::start_barrier`].
    pub fn start_allgather<T: FromBytes + IntoBytes + Immutable>(
        &self,
        contribution: &[T],
    ) -> Result<Pending<Vec<Vec<T>>>> {
        let (call, memory) =
            self.caller().check(ragged::begin(self.members.len(), contribution.as_bytes()))?;
        let (members, mut ascending) = (Arc::clone(&self.members), self.members.to_vec());
        ascending.sort_unstable();
        let shape = Shape { call, members: &ascending, order: digest_of(&ascending), counts: [&[]; 2] };
        self.caller().start(&shape, memory, move |operation| {
            let output = operation.run.as_ref().expect("it has ended well").areas.of(Area::Output);
            ragged::contributions(output, &operation.places, &members)
        })
    }

    /// Fills every member's `output` with each member's `input`, which are all as long.
    ///
    /// # Errors
    ///
    /// See [`Group`].
    #[inline]
    pub fn allgather_into<T: FromBytes + IntoBytes + Immutable>(
        &self,
        input: &[T],
        output: &mut [T],
    ) -> Result<()> {
        self.run(Arguments::moving::<T>(kind::ALLGATHER), input.as_bytes(), output.as_mut_bytes())
    }

    /// Starts [`Self::allgather_into`], and gives back `output`.
    ///
    /// # Errors
    ///
    /// As for [`Self::start_barrier`].
    pub fn start_allgather_into(&self, input: Buffer, output: Buffer) -> Result<Pending<Buffer>> {
        self.start(Arguments::moving::<u8>(kind::ALLGATHER), input, output)
    }

    /// As [`Self::allgather_into`], where the members' inputs have `counts` elements. All give the same counts.
    ///
    /// # Errors
    ///
    /// See [`Group`].
    #[inline]
    pub fn allgather_uneven<T: FromBytes + IntoBytes + Immutable>(
        &self,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
    ) -> Result<()> {
        self.run(
            Arguments::moving::<T>(kind::ALLGATHER).counted(&[], counts),
            input.as_bytes(),
            output.as_mut_bytes(),
        )
    }

    /// Starts [`Self::allgather_uneven`], and gives back `output`.
    ///
    /// # Errors
    ///
    /// As for [`Self::start_barrier`].
    pub fn start_allgather_uneven(
        &self,
        input: Buffer,
        output: Buffer,
        counts: &[usize],
    ) -> Result<Pending<Buffer>> {
        self.start(Arguments::moving::<u8>(kind::ALLGATHER).counted(&[], counts), input, output)
    }

    /// Fills the `output` of `root` with each member's `input`, which are all as long. The others' is unused.
    ///
    /// # Errors
    ///
    /// See [`Group`].
    #[inline]
    pub fn gather<T: FromBytes + IntoBytes + Immutable>(
        &self,
        root: Rank,
        input: &[T],
        output: &mut [T],
    ) -> Result<()> {
        self.run(Arguments::moving::<T>(kind::GATHER).rooted(root), input.as_bytes(), output.as_mut_bytes())
    }

    /// Starts [`Self::gather`], and gives back `output`.
    ///
    /// # Errors
    ///
    /// As for [`Self::start_barrier`].
    pub fn start_gather(&self, root: Rank, input: Buffer, output: Buffer) -> Result<Pending<Buffer>> {
        self.start(Arguments::moving::<u8>(kind::GATHER).rooted(root), input, output)
    }

    /// As [`Self::gather`], where the members' inputs have `counts` elements. Only the root's counts are used.
    ///
    /// # Errors
    ///
    /// See [`Group`].
    #[inline]
    pub fn gather_uneven<T: FromBytes + IntoBytes + Immutable>(
        &self,
        root: Rank,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
    ) -> Result<()> {
        self.run(
            Arguments::moving::<T>(kind::GATHER).rooted(root).counted(&[], counts),
            input.as_bytes(),
            output.as_mut_bytes(),
        )
    }

    /// Starts [`Self::gather_uneven`], and gives back `output`.
    ///
    /// # Errors
    ///
    /// As for [`Self::start_barrier`].
    pub fn start_gather_uneven(
        &self,
        root: Rank,
        input: Buffer,
        output: Buffer,
        counts: &[usize],
    ) -> Result<Pending<Buffer>> {
        self.start(Arguments::moving::<u8>(kind::GATHER).rooted(root).counted(&[], counts), input, output)
    }

    /// Fills each member's `output` with its block of the `input` of `root`. The others' input is unused.
    ///
    /// # Errors
    ///
    /// See [`Group`].
    #[inline]
    pub fn scatter<T: FromBytes + IntoBytes + Immutable>(
        &self,
        root: Rank,
        input: &[T],
        output: &mut [T],
    ) -> Result<()> {
        self.run(Arguments::moving::<T>(kind::SCATTER).rooted(root), input.as_bytes(), output.as_mut_bytes())
    }

    /// Starts [`Self::scatter`], and gives back `output`.
    ///
    /// # Errors
    ///
    /// As for [`Self::start_barrier`].
    pub fn start_scatter(&self, root: Rank, input: Buffer, output: Buffer) -> Result<Pending<Buffer>> {
        self.start(Arguments::moving::<u8>(kind::SCATTER).rooted(root), input, output)
    }

    /// As [`Self::scatter`], where the blocks have `counts` elements. Only the root's counts are used.
    ///
    /// # Errors
    ///
    /// See [`Group`].
    #[inline]
    pub fn scatter_uneven<T: FromBytes + IntoBytes + Immutable>(
        &self,
        root: Rank,
        input: &[T],
        counts: &[usize],
        output: &mut [T],
    ) -> Result<()> {
        self.run(
            Arguments::moving::<T>(kind::SCATTER).rooted(root).counted(counts, &[]),
            input.as_bytes(),
            output.as_mut_bytes(),
        )
    }

    /// Starts [`Self::scatter_uneven`], and gives back `output`.
    ///
    /// # Errors
    ///
    /// As for [`Self::start_barrier`].
    pub fn start_scatter_uneven(
        &self,
        root: Rank,
        input: Buffer,
        counts: &[usize],
        output: Buffer,
    ) -> Result<Pending<Buffer>> {
        self.start(Arguments::moving::<u8>(kind::SCATTER).rooted(root).counted(counts, &[]), input, output)
    }

    /// Sends each member its block of `input`, and fills `output` with the block that each sends to this one.
    ///
    /// # Errors
    ///
    /// See [`Group`].
    #[inline]
    pub fn alltoall<T: FromBytes + IntoBytes + Immutable>(
        &self,
        input: &[T],
        output: &mut [T],
    ) -> Result<()> {
        self.run(Arguments::moving::<T>(kind::ALLTOALL), input.as_bytes(), output.as_mut_bytes())
    }

    /// Starts [`Self::alltoall`], and gives back `output`.
    ///
    /// # Errors
    ///
    /// As for [`Self::start_barrier`].
    pub fn start_alltoall(&self, input: Buffer, output: Buffer) -> Result<Pending<Buffer>> {
        self.start(Arguments::moving::<u8>(kind::ALLTOALL), input, output)
    }

    /// As [`Self::alltoall`], where this rank sends each member `sent` elements, and gets `received` from each.
    /// An [`alltoall`](Self::alltoall) of the one list gives the other.
    ///
    /// # Errors
    ///
    /// See [`Group`].
    #[inline]
    pub fn alltoall_uneven<T: FromBytes + IntoBytes + Immutable>(
        &self,
        input: &[T],
        sent: &[usize],
        output: &mut [T],
        received: &[usize],
    ) -> Result<()> {
        self.run(
            Arguments::moving::<T>(kind::ALLTOALL).counted(sent, received),
            input.as_bytes(),
            output.as_mut_bytes(),
        )
    }

    /// Starts [`Self::alltoall_uneven`], and gives back `output`.
    ///
    /// # Errors
    ///
    /// As for [`Self::start_barrier`].
    pub fn start_alltoall_uneven(
        &self,
        input: Buffer,
        sent: &[usize],
        output: Buffer,
        received: &[usize],
    ) -> Result<Pending<Buffer>> {
        self.start(Arguments::moving::<u8>(kind::ALLTOALL).counted(sent, received), input, output)
    }
}
