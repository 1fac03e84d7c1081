//! Broadcast, allgather, gather and scatter.

use super::grid::{Branch, Grid};
use super::{PACKED, SHORT, Shape};
use crate::Rank;
use crate::collective::builder::Builder;
use crate::collective::call::kind;
use crate::collective::schedule::{Area, Span};

/// The longest broadcast that goes whole down a tree. There the root sends it log₂ n times, and beyond twice.
const LONGEST_IN_TREE: usize = 64 << 10;

fn down_tree(b: &mut Builder<'_>, branch: &Branch, vector: Span) {
    branch.parent.iter().for_each(|&(parent, _)| b.receive(parent, vector));
    branch.children.iter().for_each(|&(child, _)| b.send(child, vector));
}

pub(super) fn broadcast(b: &mut Builder<'_>, root: Rank, vector: Span) {
    if !b.plan.is_flat() && vector.length <= SHORT {
        let part = if b.plan.rank() == root { vector } else { Span::EMPTY };
        return b.exchange_parts(vector, part, part);
    }
    if b.plan.is_flat() || vector.length <= LONGEST_IN_TREE {
        b.agree_beside(|source, _| source == root);
        return down_tree(b, &Branch::new(b.plan, &b.plan.by_host(), root), vector);
    }
    b.agree();
    let grid = Grid::new(b.plan);
    let branch = Branch::new(b.plan, &grid.slots, root);
    b.in_slabs(vector.length.div_ceil(grid.slab()), |b, index| {
        let blocks = grid.cut(vector.part(index * grid.slab(), grid.slab()));
        grid.scatter(b, &blocks, &branch);
        grid.allgather(b, &blocks, Some(root));
    });
}

pub(super) fn allgather(b: &mut Builder<'_>, shape: &Shape<'_>) {
    let (input, output) = (shape.block(Area::Input), shape.blocks(Area::Output));
    let is_packed =
        !b.plan.is_flat() && output.0.iter().map(|it| it.1.length).sum::<usize>() < PACKED * output.0.len();
    // Windows and messengers are made with these. A tree takes one connection for each member, and a grid log₂ n.
    let is_by_tree = is_packed && shape.call.kind() == kind::RAGGED;
    let mut grid = if is_by_tree { Grid::for_tree(b.plan) } else { Grid::new(b.plan) };
    let mut output = output.in_order(&grid.slots);
    if !is_packed {
        b.agree_unless_flat();
        grid.is_contiguous = false;
        let own = std::mem::replace(&mut output[grid.own], input);
        grid.allgather(b, &output, None);
        return b.copy_last(own, input);
    }
    let (whole, mut blocks) = b.mirror(&output);
    if whole.length <= SHORT {
        b.exchange_parts(whole, blocks[grid.own], input);
    } else {
        b.agree();
        b.copy(blocks[grid.own], input);
        if is_by_tree {
            let branch = Branch::new(b.plan, &grid.slots, grid.slots[0]);
            grid.gather(b, &mut blocks, &branch);
            down_tree(b, &branch, whole);
        } else {
            grid.allgather(b, &blocks, None);
        }
    }
    b.copy_all(output.into_iter().zip(blocks));
}

/// A gather or a scatter of short blocks in a large group, which are packed and go by a tree.
struct Packed {
    grid: Grid,
    branch: Branch,
    /// By slot. Only those at and below this rank have memory.
    blocks: Vec<Span>,
}

impl Packed {
    fn new(b: &mut Builder<'_>, root: Rank, shape: &Shape<'_>) -> Option<Self> {
        let length = shape.call.length as usize;
        if b.plan.is_flat() || shape.call.is_uneven() || length >= PACKED {
            return None;
        }
        b.agree();
        let grid = Grid::for_tree(b.plan);
        let (branch, mut blocks) =
            (Branch::new(b.plan, &grid.slots, root), vec![Span::EMPTY; grid.slots.len()]);
        let below = branch.parent.as_ref().map_or(0..blocks.len(), |(_, below)| below.clone());
        blocks.splice(below.clone(), b.mirror(&vec![Span::whole(Area::Input, length); below.len()]).1);
        Some(Self { grid, branch, blocks })
    }
}

/// The blocks in `area` at the root, and none elsewhere.
fn roots_blocks(b: &Builder<'_>, root: Rank, shape: &Shape<'_>, area: Area) -> Vec<(Rank, Span)> {
    if b.plan.rank() == root { shape.blocks(area).0 } else { Vec::new() }
}

pub(super) fn gather(b: &mut Builder<'_>, root: Rank, shape: &Shape<'_>) {
    let (own, input) = (b.plan.rank(), shape.block(Area::Input));
    if let Some(Packed { grid, branch, mut blocks }) = Packed::new(b, root, shape) {
        b.copy(blocks[grid.own], input);
        grid.gather(b, &mut blocks, &branch);
        if own == root {
            b.copy_all(shape.blocks(Area::Output).in_order(&grid.slots).into_iter().zip(blocks));
        }
        return;
    }
    let output = roots_blocks(b, root, shape, Area::Output);
    if shape.call.is_uneven() {
        b.agree_on_counts(&[(root, input)], &output);
    } else {
        b.agree_beside(|_, target| target == root);
    }
    if own != root {
        return b.send(root, input);
    }
    output.iter().filter(|block| block.0 != own).for_each(|&(source, block)| b.receive(source, block));
    output.iter().filter(|block| block.0 == own).for_each(|&(_, block)| b.copy_last(block, input));
}

pub(super) fn scatter(b: &mut Builder<'_>, root: Rank, shape: &Shape<'_>) {
    let (own, output) = (b.plan.rank(), shape.block(Area::Output));
    if let Some(Packed { grid, branch, blocks }) = Packed::new(b, root, shape) {
        if own == root {
            b.copy_all(blocks.iter().copied().zip(shape.blocks(Area::Input).in_order(&grid.slots)));
        }
        grid.scatter(b, &blocks, &branch);
        return b.copy(output, blocks[grid.own]);
    }
    let input = roots_blocks(b, root, shape, Area::Input);
    if shape.call.is_uneven() {
        b.agree_on_counts(&input, &[(root, output)]);
    } else {
        b.agree_beside(|source, _| source == root);
    }
    if own != root {
        return b.receive(root, output);
    }
    input.iter().filter(|block| block.0 != own).for_each(|&(target, block)| b.send(target, block));
    input.iter().filter(|block| block.0 == own).for_each(|&(_, block)| b.copy_last(output, block));
}
