//! The algorithms, and the choice among them.
//!
//! The choice rests only on what the members agree on: the call, and the group's [plan](Plan). If they disagree
//! they may choose differently, so every schedule also has the messages of the one [`exchange`], which then meet
//! and show it. Data does not wait for that exchange: only the collective's end does.

mod alltoall;
mod exchange;
mod grid;
mod movement;
mod reduction;
#[cfg(test)]
mod tests;

use super::builder::Builder;
use super::call::{Call, kind};
use super::plan::Plan;
use super::schedule::{Area, Schedule, Span};
use crate::Rank;
use crate::portals::Operation;

/// The longest vector that rides in the messages of the exchange.
const SHORT: usize = 4 << 10;

/// Blocks that are shorter than this on average are packed, so that many share a message.
const PACKED: usize = 8 << 10;

/// Where each of two ranks has a block for the other, a longer one is read.
const LONGEST_CROSSING_STREAM: usize = 256 << 10;

/// All that a rank's schedule depends on, besides its group.
#[derive(Clone, Copy)]
pub(super) struct Shape<'a> {
    pub call: Call,
    /// The members in this rank's order, which is that of its blocks, and a digest of it.
    pub members: &'a [Rank],
    pub order: u64,
    /// With uneven counts, the bytes of each block of the input and of the output. A side that is one block
    /// has one count, and a side that this rank does not use has none.
    pub counts: [&'a [usize]; 2],
}

impl Shape<'_> {
    /// The caller's area, where that is one block or a vector.
    fn block(&self, area: Area) -> Span {
        Span::whole(area, self.counts[area as usize].first().copied().unwrap_or(self.call.length as usize))
    }

    /// The caller's area, where that has a block for each member.
    fn blocks(&self, area: Area) -> Blocks {
        let (counts, mut offset) = (self.counts[area as usize], 0);
        let block = |(place, &member): (usize, &Rank)| {
            let length = counts.get(place).copied().unwrap_or(self.call.length as usize);
            offset += length;
            (member, Span { area, offset: offset - length, length })
        };
        let mut blocks: Vec<_> = self.members.iter().enumerate().map(block).collect();
        blocks.sort_unstable_by_key(|&(member, _)| member);
        Blocks(blocks)
    }
}

/// Each member's block, by ascending rank.
struct Blocks(Vec<(Rank, Span)>);

impl Blocks {
    fn of(&self, member: Rank) -> Span {
        self.0[self.0.partition_point(|&(rank, _)| rank < member)].1
    }

    fn in_order(&self, members: &[Rank]) -> Vec<Span> {
        members.iter().map(|&member| self.of(member)).collect()
    }
}

fn total(blocks: &[Span]) -> usize {
    blocks.iter().map(|block| block.length).sum()
}

impl Builder<'_> {
    /// Contiguous scratch with room for these blocks, and the place of each in it.
    fn mirror(&mut self, blocks: &[Span]) -> (Span, Vec<Span>) {
        let (whole, mut offset) = (self.scratch(total(blocks)), 0);
        let place = |block: &Span| {
            offset += block.length;
            whole.part(offset - block.length, block.length)
        };
        (whole, blocks.iter().map(place).collect())
    }

    /// As [`Self::mirror`], with the blocks copied there.
    fn pack(&mut self, blocks: &[Span]) -> (Span, Vec<Span>) {
        let (whole, places) = self.mirror(blocks);
        self.copy_all(places.iter().copied().zip(blocks.iter().copied()));
        (whole, places)
    }
}

/// This rank's schedule. Its tags start at `first_tag`.
pub(super) fn schedule(plan: &Plan, shape: &Shape<'_>, first_tag: u32) -> Schedule {
    let (mut builder, call) = (Builder::new(plan, first_tag), shape.call);
    let (root, arithmetic) = (Rank(call.detail()), call.arithmetic());
    let reducer = reduction::Reducer { is_average: arithmetic.is_some_and(|it| it.0 == Operation::Average) };
    if let Some((operation, datatype)) = arithmetic {
        builder.arithmetic = (if reducer.is_average { Operation::Sum } else { operation }, datatype);
    }
    // A stream takes both ranks' cores at once, and copies twice. That pays where a read would leave one idle, would
    // land in scratch memory only to be combined, or is short. More ranks may be sharing their cores.
    let both_read = matches!(call.kind(), kind::ALLGATHER | kind::RAGGED | kind::ALLTOALL);
    builder.streams =
        plan.members.len() <= 2 && (!both_read || call.length as usize <= LONGEST_CROSSING_STREAM);
    let b = &mut builder;
    match call.kind() {
        kind::BROADCAST => movement::broadcast(b, root, shape.block(Area::Output)),
        kind::ALLGATHER | kind::RAGGED => movement::allgather(b, shape),
        kind::GATHER => movement::gather(b, root, shape),
        kind::SCATTER => movement::scatter(b, root, shape),
        kind::ALLTOALL => alltoall::alltoall(b, shape),
        kind::ALLREDUCE => reducer.allreduce(b, shape.block(Area::Output)),
        kind::REDUCE => reducer.reduce(b, root, shape),
        kind::REDUCE_SCATTER => reducer.reduce_scatter(b, shape),
        kind::SCAN | kind::EXCLUSIVE_SCAN => reducer.scan(b, shape),
        _ => b.agree(),
    }
    builder.finish()
}
