//! How long data moves: a reduce-scatter, and the allgather that is its mirror image.
//!
//! The members form a grid, with a row for each host. Data is cut into a block for each member. A reduce-scatter
//! first leaves each rank of a host with that host's part of one column's blocks. Then each column does the same
//! among the hosts. So every rank sends (n − 1) / n of the data, and all ranks of a host share what leaves it.
//!
//! ```text
//! a row of up to 8     each sends every other its blocks, at once
//! 2ᵏ ranks             recursive halving: swap halves with rank ^ n/2, quarters with rank ^ n/4, ...
//! any other number     the same on a circle: of the s blocks from its own on, a rank passes the last
//!                      ⌊s/2⌋ to the rank ⌈s/2⌉ ahead, and takes as many from the one as far behind
//! ```
//!
//! Both take ⌈log₂ n⌉ rounds. Where hosts have different numbers of members, a row has their greatest common divisor.

use std::ops::Range;

use crate::Rank;
use crate::collective::builder::{ALIGNMENT, Builder};
use crate::collective::plan::{FLAT, Plan};
use crate::collective::schedule::{Area, Span};

/// A long vector is done in slabs of this much for each member, up to a limit.
const SLAB_PER_MEMBER: usize = 256 << 10;
const LONGEST_SLAB: usize = 32 << 20;

/// One round of a reduce-scatter. Its ranges are of slots.
struct Round {
    to: Rank,
    given: [Range<usize>; 2],
    from: Rank,
    taken: [Range<usize>; 2],
}

pub(super) struct Grid {
    /// The member that has each block: column by column.
    pub slots: Vec<Rank>,
    pub own: usize,
    rounds: Vec<Round>,
    /// Whether all blocks lie end to end on every member, so that a range of them is one message.
    pub is_contiguous: bool,
}

/// This rank's place in a tree over some ranks. Each link has the range of them that lies below it.
pub(super) struct Branch {
    pub parent: Option<(Rank, Range<usize>)>,
    /// The largest first.
    pub children: Vec<(Rank, Range<usize>)>,
}

impl Branch {
    /// A binomial tree: whoever holds a range hands the half that it is not in to a rank there. A flat group has a star.
    pub fn new(plan: &Plan, ranks: &[Rank], root: Rank) -> Self {
        let place = |rank| ranks.iter().position(|&it| it == rank).expect("it is a member");
        let (own, mut holder, mut range) = (place(plan.rank()), place(root), 0..ranks.len());
        let mut branch = Self { parent: None, children: Vec::new() };
        if plan.is_flat() {
            let others = range.filter(|&other| own == holder && other != own);
            branch.children.extend(others.map(|other| (ranks[other], other..other + 1)));
            return Self { parent: (own != holder).then_some((root, own..own + 1)), ..branch };
        }
        while range.len() > 1 {
            let middle = range.start + range.len() / 2;
            let (lower, upper) = (range.start..middle, middle..range.end);
            let (kept, given) = if holder < middle { (lower, upper) } else { (upper, lower) };
            let deputy = given.start + (holder - kept.start) % given.len();
            if own == holder {
                branch.children.push((ranks[deputy], given.clone()));
            } else if own == deputy {
                branch.parent = Some((ranks[holder], given.clone()));
            }
            (holder, range) = if given.contains(&own) { (deputy, given) } else { (holder, kept) };
        }
        branch
    }
}

impl Grid {
    pub fn new(plan: &Plan) -> Self {
        let (by_host, width) = (plan.by_host(), plan.row_width());
        let height = by_host.len() / width;
        let slots: Vec<Rank> =
            (0..by_host.len()).map(|at| by_host[at % height * width + at / height]).collect();
        let own = slots.iter().position(|&rank| rank == plan.rank()).expect("it is a member");
        let mut grid = Self { slots, own, rounds: Vec::new(), is_contiguous: true };
        grid.add_rounds(0..by_host.len(), height, width <= FLAT);
        grid.add_rounds(own - own % height..own - own % height + height, 1, false);
        grid
    }

    /// The members host by host, and no rounds. A tree over these crosses between hosts as seldom as it can.
    pub fn for_tree(plan: &Plan) -> Self {
        let slots = plan.by_host();
        let own = slots.iter().position(|&rank| rank == plan.rank()).expect("it is a member");
        Self { slots, own, rounds: Vec::new(), is_contiguous: true }
    }

    /// The rounds among the ranks that end with `share` blocks each of those in `slots`.
    fn add_rounds(&mut self, slots: Range<usize>, share: usize, is_direct: bool) {
        let (count, own) = (slots.len() / share, (self.own - slots.start) / share);
        let rank = |place: usize| self.slots[slots.start + place % count * share + self.own % share];
        let shares = |first: usize, length: usize| {
            let (first, end) = (first % count, first % count + length);
            [first..end.min(count), 0..end.saturating_sub(count)]
                .map(|range| slots.start + range.start * share..slots.start + range.end * share)
        };
        let mut add = |[to, given]: [usize; 2], [from, taken]: [usize; 2], length| {
            let (given, taken) = (shares(given, length), shares(taken, length));
            self.rounds.push(Round { to: rank(to), given, from: rank(from), taken });
        };
        if is_direct {
            return (1..count).for_each(|step| add([own + step; 2], [own + count - step, own], 1));
        }
        let mut held = count;
        while held > 1 {
            let kept = held.div_ceil(2);
            if count.is_power_of_two() {
                let (partner, first) = (own ^ kept, own & !(kept - 1));
                add([partner, first ^ kept], [partner, first], kept);
            } else {
                add([own + kept; 2], [own + count - kept, own], held - kept);
            }
            held = kept;
        }
    }

    /// The length of a slab.
    pub fn slab(&self) -> usize {
        (self.slots.len() * SLAB_PER_MEMBER).min(LONGEST_SLAB)
    }

    /// A vector as one block for each member.
    pub fn cut(&self, vector: Span) -> Vec<Span> {
        let count = self.slots.len();
        let start = |slot| {
            if slot < count { vector.length / ALIGNMENT * slot / count * ALIGNMENT } else { vector.length }
        };
        (0..count).map(|slot| vector.part(start(slot), start(slot + 1) - start(slot))).collect()
    }

    /// The messages that carry some blocks. In a flat group even an empty one is sent, to stand for the exchange.
    pub fn messages(&self, plan: &Plan, blocks: &[Span]) -> Vec<Span> {
        let mut messages = match blocks {
            [first, ..] if self.is_contiguous => vec![Span { length: super::total(blocks), ..*first }],
            _ => blocks.to_vec(),
        };
        messages.retain(|message| message.length > 0 || plan.is_flat());
        messages
    }

    fn messages_in(&self, plan: &Plan, blocks: &[Span], ranges: &[Range<usize>; 2]) -> Vec<Span> {
        ranges.iter().flat_map(|range| self.messages(plan, &blocks[range.clone()])).collect()
    }

    /// Leaves this rank's block, combined over all members, in `result`. `blocks` then says where the others were last.
    /// Contiguous blocks must be writable, and this rank's must be `result`.
    pub fn reduce_scatter(&self, b: &mut Builder<'_>, blocks: &mut [Span], result: Span) {
        for Round { to, given, from, taken } in &self.rounds {
            self.messages_in(b.plan, blocks, given).into_iter().for_each(|message| b.send(*to, message));
            let terms = self.messages_in(b.plan, blocks, taken);
            for slot in taken.iter().cloned().flatten() {
                if slot == self.own {
                    blocks[slot] = result;
                } else if blocks[slot].area == Area::Input {
                    blocks[slot] = b.scratch(blocks[slot].length);
                }
            }
            let sums = self.messages_in(b.plan, blocks, taken);
            sums.into_iter().zip(terms).for_each(|(sum, term)| b.fold(*from, [sum, term], false));
        }
        b.copy(result, std::mem::replace(&mut blocks[self.own], result));
    }

    /// Fills every block from its member's. Nothing is sent to a rank that `has_all`.
    pub fn allgather(&self, b: &mut Builder<'_>, blocks: &[Span], has_all: Option<Rank>) {
        for Round { to, given, from, taken } in self.rounds.iter().rev() {
            if has_all != Some(*from) {
                self.messages_in(b.plan, blocks, taken)
                    .into_iter()
                    .for_each(|message| b.send(*from, message));
            }
            if has_all != Some(b.plan.rank()) {
                self.messages_in(b.plan, blocks, given)
                    .into_iter()
                    .for_each(|message| b.receive(*to, message));
            }
        }
    }

    /// Brings each member's block up a tree.
    pub fn gather(&self, b: &mut Builder<'_>, blocks: &mut [Span], branch: &Branch) {
        for (child, below) in branch.children.iter().rev() {
            for block in blocks[below.clone()].iter_mut().filter(|block| block.area == Area::Input) {
                *block = b.scratch(block.length);
            }
            self.messages(b.plan, &blocks[below.clone()])
                .into_iter()
                .for_each(|message| b.receive(*child, message));
        }
        if let Some((parent, below)) = &branch.parent {
            self.messages(b.plan, &blocks[below.clone()])
                .into_iter()
                .for_each(|message| b.send(*parent, message));
        }
    }

    /// Brings each member's block down a tree.
    pub fn scatter(&self, b: &mut Builder<'_>, blocks: &[Span], branch: &Branch) {
        if let Some((parent, below)) = &branch.parent {
            self.messages(b.plan, &blocks[below.clone()])
                .into_iter()
                .for_each(|message| b.receive(*parent, message));
        }
        for (child, below) in &branch.children {
            self.messages(b.plan, &blocks[below.clone()])
                .into_iter()
                .for_each(|message| b.send(*child, message));
        }
    }
}
