//! Collectives of all ranks, however many there are.
//!
//! The size is that of the vector, or of one block where there is one for each rank. Reductions sum doubles.
//! Each test checks one step on values that tell all ranks and places apart, and times steps on zeros.

use std::ops::{Deref, DerefMut};

use anyhow::{Result, ensure};
use portcullis::portals::{Element, Operation::Sum};
use portcullis::{Group, Rank};

use crate::run::{Run, Samples};

const PAGE: usize = 4096;

/// Values that start on a page, as those of the peers' programs do.
struct Aligned<T> {
    room: Vec<T>,
    start: usize,
}

impl<T: Copy + Default> Aligned<T> {
    fn new(values: impl IntoIterator<Item = T>) -> Self {
        let values = Vec::from_iter(values);
        let mut room = Vec::<T>::with_capacity(values.len() + PAGE / size_of::<T>());
        let start = room.as_ptr().align_offset(PAGE);
        room.resize(start, T::default());
        room.extend(values);
        Self { room, start }
    }
}

impl<T> Deref for Aligned<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.room[self.start..]
    }
}

impl<T> DerefMut for Aligned<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.room[self.start..]
    }
}

/// A collective, by its blocks. Each is named by a number below 256, from which its values follow.
struct Case {
    input: Vec<u32>,
    /// The output before and after the first step, whose root is rank 0. A block may be the sum of several.
    before: Vec<u32>,
    after: Vec<Vec<u32>>,
    /// The bytes that the busiest link must carry, in blocks: the factors of nccl-tests' bus bandwidth.
    on_bus: f64,
}

impl Case {
    fn in_place(own: u32, after: impl IntoIterator<Item = u32>, on_bus: f64) -> Self {
        Self { input: Vec::new(), before: vec![own], after: vec![after.into_iter().collect()], on_bus }
    }

    fn moving(
        input: impl IntoIterator<Item = u32>,
        after: impl IntoIterator<Item = u32>,
        ranks: u32,
    ) -> Self {
        let after: Vec<_> = after.into_iter().map(|name| vec![name]).collect();
        Self {
            input: input.into_iter().collect(),
            before: vec![255; after.len()],
            after,
            on_bus: f64::from(ranks - 1),
        }
    }

    /// The root goes round, so that no rank runs ahead.
    fn time<T: Element + Default + PartialEq + From<u8> + std::iter::Sum>(
        self,
        run: &Run<'_>,
        step: impl Fn(&Group, Rank, &[T], &mut [T]) -> portcullis::Result<()>,
    ) -> Result<Samples> {
        let (world, count) = (run.job.world(), run.size.div_ceil(size_of::<T>()));
        let value = |name: u32, index: usize| T::from((name as usize + index + (index >> 8)) as u8);
        let blocks = |names: &[u32]| {
            Aligned::new(names.iter().flat_map(|&name| (0..count).map(move |at| value(name, at))))
        };
        let (mut input, mut output) = (blocks(&self.input), blocks(&self.before));
        step(&world, Rank(0), &input, &mut output)?;
        let sum = |names: &[u32], index| names.iter().map(|&name| value(name, index)).sum::<T>();
        let expected = self.after.iter().flat_map(|names| (0..count).map(|index| sum(names, index)));
        ensure!(output.iter().copied().zip(expected).all(|(found, it)| found == it), "the result is wrong");

        input.fill(T::default());
        output.fill(T::default());
        run.bus_bytes.set(Some(self.on_bus * (count * size_of::<T>()) as f64));
        let (mut root, input, output) = (0, &input[..], &mut output[..]);
        run.time(1, || {
            root = if root + 1 < world.size() { root + 1 } else { 0 };
            Ok(step(&world, Rank(root), input, output)?)
        })
    }
}

fn place(run: &Run<'_>) -> (u32, u32) {
    (run.job.rank().0, run.job.size())
}

pub fn barrier_lat(run: &Run<'_>) -> Result<Samples> {
    let world = run.job.world();
    run.time(1, || Ok(world.barrier()?))
}

pub fn broadcast_lat(run: &Run<'_>) -> Result<Samples> {
    Case::in_place(place(run).0, [0], 1.0)
        .time::<u8>(run, |world, root, _, values| world.broadcast(root, values))
}

pub fn allreduce_lat(run: &Run<'_>) -> Result<Samples> {
    let (own, ranks) = place(run);
    Case::in_place(own, 0..ranks, 2.0 * f64::from(ranks - 1) / f64::from(ranks))
        .time::<f64>(run, |world, _, _, values| world.allreduce(Sum, values))
}

pub fn reduce_lat(run: &Run<'_>) -> Result<Samples> {
    let (own, ranks) = place(run);
    Case::in_place(own, if own == 0 { 0..ranks } else { own..own + 1 }, 1.0)
        .time::<f64>(run, |world, root, _, values| world.reduce(root, Sum, values))
}

pub fn scan_lat(run: &Run<'_>) -> Result<Samples> {
    let own = place(run).0;
    Case::in_place(own, 0..=own, 1.0).time::<f64>(run, |world, _, _, values| world.scan(Sum, values))
}

pub fn reduce_scatter_lat(run: &Run<'_>) -> Result<Samples> {
    let (own, ranks) = place(run);
    let after = vec![(0..ranks).map(|source| 7 * source + own).collect()];
    Case { after, ..Case::moving((0..ranks).map(|target| 7 * own + target), [0], ranks) }
        .time::<f64>(run, |world, _, input, output| world.reduce_scatter(Sum, input, output))
}

pub fn allgather_lat(run: &Run<'_>) -> Result<Samples> {
    let (own, ranks) = place(run);
    Case::moving([own], 0..ranks, ranks)
        .time::<u8>(run, |world, _, input, output| world.allgather_into(input, output))
}

pub fn gather_lat(run: &Run<'_>) -> Result<Samples> {
    let (own, ranks) = place(run);
    Case::moving([own], (0..ranks).map(|source| if own == 0 { source } else { 255 }), ranks)
        .time::<u8>(run, |world, root, input, output| world.gather(root, input, output))
}

pub fn scatter_lat(run: &Run<'_>) -> Result<Samples> {
    let (own, ranks) = place(run);
    Case::moving((0..ranks).map(|target| 7 * own + target), [own], ranks)
        .time::<u8>(run, |world, root, input, output| world.scatter(root, input, output))
}

pub fn alltoall_lat(run: &Run<'_>) -> Result<Samples> {
    let (own, ranks) = place(run);
    Case::moving((0..ranks).map(|target| 7 * own + target), (0..ranks).map(|source| 7 * source + own), ranks)
        .time::<u8>(run, |world, _, input, output| world.alltoall(input, output))
}
