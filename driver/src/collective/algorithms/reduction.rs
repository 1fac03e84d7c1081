//! Allreduce, reduce, reduce-scatter and scan.
//!
//! Each element is combined in an order that follows from the plan and the length alone. A short vector is combined
//! in that order by every rank, and each block of a long one by one rank, so all members get the same bits.

use super::grid::{Branch, Grid};
use super::{PACKED, SHORT, Shape, total};
use crate::Rank;
use crate::collective::builder::{ALIGNMENT, Builder};
use crate::collective::schedule::{Action, Area, EAGER, Span};
use crate::portals::Datatype;

/// A scan's slab.
const SCAN_SLAB: usize = 2 << 20;

#[derive(Clone, Copy)]
pub(super) struct Reducer {
    pub is_average: bool,
}

/// Whether a vector rides in the exchange. Two ranks send no more that way than by halves.
fn is_short(b: &Builder<'_>, length: usize) -> bool {
    length <= if b.plan.members.len() <= 2 { EAGER } else { SHORT }
}

impl Reducer {
    /// What the terms of an average are divided by before they are summed. A sum of `f16` would soon overflow,
    /// and a power of two costs no precision.
    fn headroom(self, b: &Builder<'_>) -> f64 {
        let is_needed = self.is_average && b.arithmetic.1 == Datatype::F16;
        if is_needed { b.plan.members.len().next_power_of_two() as f64 } else { 1.0 }
    }

    /// This rank's `values`, ready to be combined. They stay where they are unless they are the input.
    fn term(self, b: &mut Builder<'_>, values: Span) -> Span {
        let by = self.headroom(b);
        if by == 1.0 {
            return values;
        }
        let term = if values.area == Area::Input { b.scratch(values.length) } else { values };
        b.locally([term, values], |into, from| Action::Divide { into, from, by });
        term
    }

    /// `sum` has all its terms, of which there are `count`.
    fn conclude(self, b: &mut Builder<'_>, sum: Span, count: usize) {
        let by = count as f64 / self.headroom(b);
        if self.is_average && by != 1.0 {
            b.locally([sum; 2], |into, from| Action::Divide { into, from, by });
        }
    }

    fn in_exchange(self, b: &mut Builder<'_>, vector: Span) {
        self.term(b, vector);
        b.exchange(vector);
        self.conclude(b, vector, b.plan.members.len());
    }

    fn in_grid(self, b: &mut Builder<'_>, grid: &Grid, blocks: &mut [Span], result: Span) {
        blocks.iter_mut().for_each(|block| *block = self.term(b, *block));
        grid.reduce_scatter(b, blocks, result);
        self.conclude(b, result, blocks.len());
    }

    pub fn allreduce(self, b: &mut Builder<'_>, vector: Span) {
        if is_short(b, vector.length) {
            return self.in_exchange(b, vector);
        }
        b.agree_unless_flat();
        let grid = Grid::new(b.plan);
        b.in_slabs(vector.length.div_ceil(grid.slab()), |b, index| {
            let mut blocks = grid.cut(vector.part(index * grid.slab(), grid.slab()));
            let own = blocks[grid.own];
            self.in_grid(b, &grid, &mut blocks, own);
            grid.allgather(b, &blocks, None);
        });
    }

    /// The root works in its output, and the others leave their input as it is.
    pub fn reduce(self, b: &mut Builder<'_>, root: Rank, shape: &Shape<'_>) {
        let vector = shape.block(if b.plan.rank() == root { Area::Output } else { Area::Input });
        let writable =
            |b: &mut Builder<'_>, span: Span| if span.area == Area::Input { b.pack(&[span]).0 } else { span };
        if is_short(b, vector.length) {
            let vector = writable(b, vector);
            return self.in_exchange(b, vector);
        }
        b.agree_unless_flat();
        let mut grid = Grid::new(b.plan);
        grid.is_contiguous = !b.plan.is_flat() && vector.length < PACKED * grid.slots.len();
        let branch = Branch::new(b.plan, &grid.slots, root);
        b.in_slabs(vector.length.div_ceil(grid.slab()), |b, index| {
            let slab = vector.part(index * grid.slab(), grid.slab());
            let mut blocks = grid.cut(if grid.is_contiguous { writable(b, slab) } else { slab });
            let own = blocks[grid.own];
            let result = if own.area == Area::Input { b.scratch(own.length) } else { own };
            self.in_grid(b, &grid, &mut blocks, result);
            grid.gather(b, &mut blocks, &branch);
        });
    }

    pub fn reduce_scatter(self, b: &mut Builder<'_>, shape: &Shape<'_>) {
        let (mut grid, output) = (Grid::new(b.plan), shape.block(Area::Output));
        let input = shape.blocks(Area::Input).in_order(&grid.slots);
        if !b.plan.is_flat() && total(&input) < PACKED * input.len() {
            let (whole, mut blocks) = b.pack(&input);
            let own = blocks[grid.own];
            if whole.length <= SHORT {
                self.in_exchange(b, whole);
            } else {
                b.agree();
                self.in_grid(b, &grid, &mut blocks, own);
            }
            return b.copy(output, own);
        }
        b.agree_unless_flat();
        grid.is_contiguous = false;
        // A slab has the same fraction of each block, so there are no more of them however uneven the blocks are.
        let slabs = total(&input).div_ceil(grid.slab()).max(1);
        b.in_slabs(slabs, |b, index| {
            let part = |block: &Span| {
                let share = block.length.div_ceil(slabs).next_multiple_of(ALIGNMENT).max(PACKED);
                block.part(index * share, share)
            };
            self.in_grid(b, &grid, &mut Vec::from_iter(input.iter().map(part)), part(&output));
        });
    }

    /// Short vectors by doubling, and long ones along a chain, which each rank sends once.
    pub fn scan(self, b: &mut Builder<'_>, shape: &Shape<'_>) {
        let (members, vector) = (shape.members, shape.block(Area::Output));
        let own = members.iter().position(|&member| member == b.plan.rank()).expect("it is a member");
        let ahead = |distance: usize| members.get(own + distance).copied();
        let behind = |distance: usize| own.checked_sub(distance).map(|place| members[place]);
        let is_exclusive = shape.call.kind() == crate::collective::call::kind::EXCLUSIVE_SCAN;
        b.agree();
        b.in_slabs(vector.length.div_ceil(SCAN_SLAB), |b, index| {
            let slab = vector.part(index * SCAN_SLAB, SCAN_SLAB);
            let sum = if is_exclusive { b.pack(&[slab]).0 } else { slab };
            self.term(b, sum);
            if vector.length <= EAGER {
                for distance in (0..members.len().next_power_of_two().ilog2()).map(|round| 1 << round) {
                    ahead(distance).into_iter().for_each(|target| b.send(target, sum));
                    behind(distance).into_iter().for_each(|source| b.fold(source, [sum; 2], true));
                }
                ahead(1).filter(|_| is_exclusive).into_iter().for_each(|target| b.send(target, sum));
                behind(1).filter(|_| is_exclusive).into_iter().for_each(|source| b.receive(source, slab));
            } else {
                match behind(1) {
                    Some(source) if is_exclusive => {
                        b.receive(source, slab);
                        b.locally([sum, slab], |into, left| Action::Combine { into, operands: [left, into] });
                    }
                    Some(source) => b.fold(source, [sum; 2], true),
                    None => {}
                }
                ahead(1).into_iter().for_each(|target| b.send(target, sum));
            }
            if let count @ 1.. = own + usize::from(!is_exclusive) {
                self.conclude(b, slab, count);
            }
        });
    }
}
