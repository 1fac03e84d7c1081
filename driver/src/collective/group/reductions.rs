//! The collectives that combine the members' values, element by element.

use zerocopy::IntoBytes;

use super::Group;
use super::arguments::Arguments;
use crate::collective::call::kind;
use crate::portals::{Datatype, Element, Operation};
use crate::{Buffer, Pending, Rank, Result};

impl Group {
    /// Combines the members' `values` element by element, and gives each member the result. Its
    /// bits are the same on all, and in every run with the same length, members and hosts.
    ///
    /// # Errors
    ///
    /// See [`Group`]. The operation must [accept](Operation::accepts) the type, and not be a swap.
    #[inline]
    pub fn allreduce<T: Element>(&self, operation: Operation, values: &mut [T]) -> Result<()> {
        self.run(Arguments::reducing(kind::ALLREDUCE, operation, T::DATATYPE), &[], values.as_mut_bytes())
    }

    /// Starts [`Self::allreduce`], and gives back `buffer`.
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
        self.start(Arguments::reducing(kind::ALLREDUCE, operation, datatype), Buffer::empty(), buffer)
    }

    /// As [`Self::allreduce`], but only `root` gets the result. The others' `values` stay as they are.
    ///
    /// # Errors
    ///
    /// See [`Group`].
    #[inline]
    pub fn reduce<T: Element>(&self, root: Rank, operation: Operation, values: &mut [T]) -> Result<()> {
        let bytes = values.as_mut_bytes();
        let (input, output): (&[u8], &mut [u8]) =
            if root == self.rank { (&[], bytes) } else { (bytes, &mut []) };
        self.run(Arguments::reducing(kind::REDUCE, operation, T::DATATYPE).rooted(root), input, output)
    }

    /// Starts [`Self::reduce`], and gives back `buffer`.
    ///
    /// # Errors
    ///
    /// As for [`Self::start_barrier`].
    pub fn start_reduce(
        &self,
        root: Rank,
        operation: Operation,
        datatype: Datatype,
        buffer: Buffer,
    ) -> Result<Pending<Buffer>> {
        self.start(
            Arguments::reducing(kind::REDUCE, operation, datatype).rooted(root),
            buffer.clone(),
            buffer,
        )
    }

    /// Combines the members' `input`, and fills each member's `output` with its block of the result.
    ///
    /// # Errors
    ///
    /// See [`Group`].
    #[inline]
    pub fn reduce_scatter<T: Element>(
        &self,
        operation: Operation,
        input: &[T],
        output: &mut [T],
    ) -> Result<()> {
        self.run(
            Arguments::reducing(kind::REDUCE_SCATTER, operation, T::DATATYPE),
            input.as_bytes(),
            output.as_mut_bytes(),
        )
    }

    /// Starts [`Self::reduce_scatter`], and gives back `output`.
    ///
    /// # Errors
    ///
    /// As for [`Self::start_barrier`].
    pub fn start_reduce_scatter(
        &self,
        operation: Operation,
        datatype: Datatype,
        input: Buffer,
        output: Buffer,
    ) -> Result<Pending<Buffer>> {
        self.start(Arguments::reducing(kind::REDUCE_SCATTER, operation, datatype), input, output)
    }

    /// As [`Self::reduce_scatter`], where the blocks have `counts` elements. All give the same counts.
    ///
    /// # Errors
    ///
    /// See [`Group`].
    #[inline]
    pub fn reduce_scatter_uneven<T: Element>(
        &self,
        operation: Operation,
        input: &[T],
        counts: &[usize],
        output: &mut [T],
    ) -> Result<()> {
        self.run(
            Arguments::reducing(kind::REDUCE_SCATTER, operation, T::DATATYPE).counted(counts, &[]),
            input.as_bytes(),
            output.as_mut_bytes(),
        )
    }

    /// Starts [`Self::reduce_scatter_uneven`], and gives back `output`.
    ///
    /// # Errors
    ///
    /// As for [`Self::start_barrier`].
    pub fn start_reduce_scatter_uneven(
        &self,
        operation: Operation,
        datatype: Datatype,
        input: Buffer,
        counts: &[usize],
        output: Buffer,
    ) -> Result<Pending<Buffer>> {
        self.start(
            Arguments::reducing(kind::REDUCE_SCATTER, operation, datatype).counted(counts, &[]),
            input,
            output,
        )
    }

    /// Replaces each member's `values` with the combination of those of the members up to and including it.
    /// The members must list the group in the same order.
    ///
    /// # Errors
    ///
    /// See [`Group`].
    #[inline]
    pub fn scan<T: Element>(&self, operation: Operation, values: &mut [T]) -> Result<()> {
        self.run(Arguments::reducing(kind::SCAN, operation, T::DATATYPE), &[], values.as_mut_bytes())
    }

    /// Starts [`Self::scan`], and gives back `buffer`.
    ///
    /// # Errors
    ///
    /// As for [`Self::start_barrier`].
    pub fn start_scan(
        &self,
        operation: Operation,
        datatype: Datatype,
        buffer: Buffer,
    ) -> Result<Pending<Buffer>> {
        self.start(Arguments::reducing(kind::SCAN, operation, datatype), Buffer::empty(), buffer)
    }

    /// As [`Self::scan`], without each member's own. The first member's `values` stay as they are.
    ///
    /// # Errors
    ///
    /// See [`Group`].
    #[inline]
    pub fn exclusive_scan<T: Element>(&self, operation: Operation, values: &mut [T]) -> Result<()> {
        self.run(
            Arguments::reducing(kind::EXCLUSIVE_SCAN, operation, T::DATATYPE),
            &[],
            values.as_mut_bytes(),
        )
    }

    /// Starts [`Self::exclusive_scan`], and gives back `buffer`.
    ///
    /// # Errors
    ///
    /// As for [`Self::start_barrier`].
    pub fn start_exclusive_scan(
        &self,
        operation: Operation,
        datatype: Datatype,
        buffer: Buffer,
    ) -> Result<Pending<Buffer>> {
        self.start(Arguments::reducing(kind::EXCLUSIVE_SCAN, operation, datatype), Buffer::empty(), buffer)
    }
}
