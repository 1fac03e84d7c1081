//! Checking a call's arguments, which is the same for slices and for buffers.

use super::Group;
use crate::collective::areas::Memory;
use crate::collective::call::{Call, kind, mix};
use crate::error::error;
use crate::portals::{Datatype, Operation};
use crate::{Buffer, Error, Pending, Rank, Result};

/// A call as the program makes it.
#[derive(Clone, Copy)]
pub(super) struct Arguments<'a> {
    kind: u8,
    /// The bytes of one element.
    unit: usize,
    root: Option<Rank>,
    arithmetic: Option<(Operation, Datatype)>,
    /// If they are uneven: those of the input, and of the output. Only a side that has blocks uses its own.
    counts: Option<[&'a [usize]; 2]>,
}

impl<'a> Arguments<'a> {
    #[inline(always)]
    pub fn moving<T>(kind: u8) -> Self {
        Self { kind, unit: size_of::<T>(), root: None, arithmetic: None, counts: None }
    }

    #[inline(always)]
    pub fn reducing(kind: u8, operation: Operation, datatype: Datatype) -> Self {
        Self {
            kind,
            unit: datatype.size(),
            root: None,
            arithmetic: Some((operation, datatype)),
            counts: None,
        }
    }

    #[inline(always)]
    pub fn rooted(self, root: Rank) -> Self {
        Self { root: Some(root), ..self }
    }

    #[inline(always)]
    pub fn counted(self, input: &'a [usize], output: &'a [usize]) -> Self {
        Self { counts: Some([input, output]), ..self }
    }
}

/// What one side of a call holds on this rank.
#[derive(Clone, Copy, PartialEq)]
enum Holds {
    Nothing,
    OneBlock,
    AllBlocks,
}

use Holds::{AllBlocks, Nothing, OneBlock};

const SIDES: [&str; 2] = ["input", "output"];

/// The bytes of each block of the input and of the output, if the counts are uneven.
type Counts = [Vec<usize>; 2];

impl Group {
    #[inline(always)]
    fn sides(&self, arguments: &Arguments<'_>) -> [Holds; 2] {
        let is_root = arguments.root == Some(self.rank);
        let at_root = if is_root { AllBlocks } else { Nothing };
        match arguments.kind {
            kind::ALLGATHER => [OneBlock, AllBlocks],
            kind::REDUCE_SCATTER => [AllBlocks, OneBlock],
            kind::ALLTOALL => [AllBlocks, AllBlocks],
            kind::GATHER => [OneBlock, at_root],
            kind::SCATTER => [at_root, OneBlock],
            kind::REDUCE if !is_root => [OneBlock, Nothing],
            _ => [Nothing, OneBlock],
        }
    }

    /// The call that `arguments` make on memory of these `lengths`.
    #[inline(always)]
    fn check(&self, arguments: &Arguments<'_>, lengths: [usize; 2]) -> Result<(Call, Counts)> {
        let (sides, size) = (self.sides(arguments), self.members.len());
        let block = match sides {
            [OneBlock, _] => lengths[0],
            [_, OneBlock] => lengths[1],
            _ => lengths[0] / (size * arguments.unit.max(1)) * arguments.unit,
        };
        let mut call = Call::new(arguments.kind, block);
        if let Some(root) = arguments.root {
            let outside = || error!(InvalidArgument, "the root {root} is outside the group of {size}");
            call = call.with_detail(self.members.get(root.0 as usize).ok_or_else(outside)?.0);
        } else if matches!(arguments.kind, kind::SCAN | kind::EXCLUSIVE_SCAN) {
            call = call.with_detail(self.order as u32);
        }
        if let Some((operation, datatype)) = arguments.arithmetic {
            check_arithmetic(operation, datatype, block)?;
            call = call.reducing(operation, datatype);
        }
        if let Some(counts) = arguments.counts {
            return self.check_counts(call, sides, (counts, arguments.unit), lengths);
        }
        for side in 0..2 {
            if sides[side] == AllBlocks && Some(lengths[side]) != block.checked_mul(size) {
                return Err(unequal_blocks(SIDES[side], lengths[side], size, block));
            }
        }
        Ok((call, Counts::default()))
    }

    #[inline(never)]
    fn check_counts(
        &self,
        mut call: Call,
        sides: [Holds; 2],
        (counts, unit): ([&[usize]; 2], usize),
        lengths: [usize; 2],
    ) -> Result<(Call, Counts)> {
        let (mut bytes, mut own) = (Counts::default(), Vec::new());
        for side in (0..2).filter(|&side| sides[side] != Nothing) {
            let (name, length, size) = (SIDES[side], lengths[side], self.members.len());
            if sides[side] == OneBlock {
                bytes[side].push(length);
                own.push(length);
                continue;
            }
            bytes[side].extend(counts[side].iter().map(|count| count.saturating_mul(unit)));
            let total = bytes[side].iter().fold(0_usize, |sum, &count| sum.saturating_add(count));
            if bytes[side].len() != size {
                let found = bytes[side].len();
                return Err(error!(InvalidArgument, "the {name} has {found} counts, for a group of {size}"));
            } else if total != length {
                return Err(error!(
                    InvalidArgument,
                    "the {name} has {length} bytes, but its counts add up to {total}"
                ));
            }
            own.push(bytes[side][self.rank.0 as usize]);
        }
        if let [given, taken] = own[..]
            && given != taken
        {
            return Err(error!(
                InvalidArgument,
                "this rank's own block has {given} bytes in the input, and {taken} in the output"
            ));
        }
        call.length = 0;
        if matches!(call.kind(), kind::ALLGATHER | kind::REDUCE_SCATTER) {
            // All members know all counts, though each may list them in its own order.
            let side = usize::from(call.kind() == kind::ALLGATHER);
            let digest =
                |(member, &count): (&Rank, &usize)| mix(mix(member.0.into(), 0), count as u64) as u32;
            call = call
                .with_detail(self.members.iter().zip(&bytes[side]).map(digest).fold(0, u32::wrapping_add));
            call.length = lengths[side] as u64;
        }
        Ok((call.uneven(), bytes))
    }

    /// Two buffers may share bytes only where the one is this rank's own block of the other.
    fn check_overlap(&self, sides: [Holds; 2], counts: &Counts, buffers: [&Buffer; 2]) -> Result<()> {
        let own_block = |side: usize| match (sides[side], &counts[side][..]) {
            (AllBlocks, []) => buffers[side].len() / self.members.len() * self.rank.0 as usize,
            (AllBlocks, counts) => counts[..self.rank.0 as usize].iter().sum(),
            _ => 0,
        };
        let is_in_place = |[input, output]: [usize; 2]| {
            sides.contains(&OneBlock) && input + own_block(1) == output + own_block(0)
        };
        if sides.contains(&Nothing) || buffers[0].overlaps(buffers[1]).into_iter().all(is_in_place) {
            return Ok(());
        }
        Err(error!(
            InvalidArgument,
            "the input and the output overlap, and neither is this rank's own block of the other"
        ))
    }

    #[inline(always)]
    pub(super) fn run(&self, arguments: Arguments<'_>, input: &[u8], output: &mut [u8]) -> Result<()> {
        let (call, counts) = self.caller().check(self.check(&arguments, [input.len(), output.len()]))?;
        self.caller().run(&self.shape(call, [&counts[0], &counts[1]]), input, output)
    }

    /// Starts a collective that gives back its `output`.
    pub(super) fn start(
        &self,
        arguments: Arguments<'_>,
        input: Buffer,
        output: Buffer,
    ) -> Result<Pending<Buffer>> {
        let (call, counts) = self.caller().check(self.check(&arguments, [input.len(), output.len()]))?;
        self.caller().check(self.check_overlap(self.sides(&arguments), &counts, [&input, &output]))?;
        let memory = Memory::shared(input, output.clone());
        self.caller().start(&self.shape(call, [&counts[0], &counts[1]]), memory, move |_| Ok(output.clone()))
    }
}

#[inline(always)]
fn check_arithmetic(operation: Operation, datatype: Datatype, length: usize) -> Result<()> {
    let problem = if operation.is_swap() {
        "a swap reduces nothing"
    } else if !operation.accepts(datatype) {
        "it is not defined for that type"
    } else if length & (datatype.size() - 1) != 0 {
        "that is not a whole number of elements"
    } else {
        return Ok(());
    };
    Err(error!(InvalidArgument, "cannot reduce {length} bytes of {datatype:?} by {operation:?}: {problem}"))
}

#[cold]
fn unequal_blocks(side: &str, length: usize, size: usize, block: usize) -> Error {
    error!(
        InvalidArgument,
        "the {side} has {length} bytes, and not a block of {block} for each of {size} members"
    )
}
