//! Every collective against a plain serial reference, for random groups, orders, counts and types.

use fastrand::Rng;
use portcullis::half::{bf16, f16};
use portcullis::portals::{Element, Operation};
use portcullis::sim::World;
use portcullis::{Buffer, Group, Job, Pending, Rank, Result, Settings};

/// The collectives, most of which also have uneven counts.
const KINDS: u64 = 10;

/// A type, and its values as the reference sees them.
trait Number: Element + PartialEq {
    const HAS_AVERAGE: bool;
    fn of(value: f64) -> Self;
}

macro_rules! numbers {
    ($($number:ty: $has_average:literal, $of:expr;)*) => {$(
        impl Number for $number {
            const HAS_AVERAGE: bool = $has_average;
            fn of(value: f64) -> Self {
                $of(value)
            }
        }
    )*};
}

numbers! {
    u8: false, |value| value as u8;
    i32: false, |value| value as i32;
    f32: true, |value| value as f32;
    f64: true, |value| value;
    f16: true, f16::from_f64;
    bf16: true, bf16::from_f64;
}

/// One collective. All members draw the same, but for `is_started`.
struct Case {
    seed: u64,
    /// As this rank lists it.
    group: Group,
    root: Rank,
    operation: Operation,
    count: usize,
    is_uneven: bool,
    is_started: bool,
}

impl Case {
    /// What a rank of the job has at `index` of its block for another. Sums of these are exact in every type.
    fn value(&self, source: Rank, target: Rank, index: usize) -> f64 {
        let mixed =
            (index as u64 + 1).wrapping_mul(self.seed * 2 + 1) ^ u64::from(source.0 * 131 + target.0 * 17);
        (mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 61) as f64
    }

    /// The elements of that block. With uneven counts, about a third have none.
    fn count(&self, source: Rank, target: Rank) -> usize {
        let mut random = Rng::with_seed(self.seed << 16 | u64::from(source.0 << 8 | target.0));
        if self.is_uneven { random.usize(..=3 * self.count).saturating_sub(self.count) } else { self.count }
    }

    fn block<T: Number>(&self, source: Rank, target: Rank) -> Vec<T> {
        (0..self.count(source, target)).map(|index| T::of(self.value(source, target, index))).collect()
    }

    /// The reduction of what `sources` have for `target`.
    fn reduced<T: Number>(&self, sources: &[Rank], target: Rank, count: usize) -> Vec<T> {
        let element = |index| {
            let terms = sources.iter().map(|&source| self.value(source, target, index));
            T::of(match self.operation {
                Operation::Max => terms.fold(0.0, f64::max),
                Operation::Average => terms.sum::<f64>() / sources.len() as f64,
                _ => terms.sum(),
            })
        };
        (0..count).map(element).collect()
    }

    /// Runs the blocking or the started form, on an output that starts as `before`.
    fn expect<T: Number>(
        &self,
        [input, mut before, expected]: [Vec<T>; 3],
        blocking: impl Fn(&[T], &mut [T]) -> Result<()>,
        start: impl Fn(Buffer, Buffer) -> Result<Pending<Buffer>>,
    ) -> Result<()> {
        if self.is_started {
            before = start(Buffer::from_slice(&input)?, Buffer::from_slice(&before)?)?.wait()?.to_vec();
        } else {
            blocking(&input, &mut before)?;
        }
        let wrong = before.iter().zip(&expected).position(|(found, expected)| found != expected);
        assert!(
            wrong.is_none() && before.len() == expected.len(),
            "case {} is wrong at {wrong:?}",
            self.seed
        );
        Ok(())
    }

    fn moves<T: Number>(&self) -> Result<()> {
        let Self { group, root, is_uneven, .. } = self;
        let (members, root) = (group.members(), *root);
        let (own, head, is_root) =
            (members[group.rank().0 as usize], members[root.0 as usize], group.rank() == root);
        let all = |block: &dyn Fn(Rank) -> Vec<T>| -> (Vec<T>, Vec<usize>, Vec<usize>) {
            let blocks: Vec<_> = members.iter().map(|&member| block(member)).collect();
            let counts = |unit| blocks.iter().map(|block| block.len() * unit).collect();
            (blocks.concat(), counts(1), counts(size_of::<T>()))
        };
        let into = |input, expected: Vec<T>| [input, vec![T::of(9.0); expected.len()], expected];
        let at_root = |block: &dyn Fn(Rank) -> Vec<T>| if is_root { all(block) } else { Default::default() };
        match self.seed % KINDS {
            0 => {
                let [_, other, expected] = into(Vec::new(), self.block(head, head));
                let memory = [Vec::new(), if is_root { expected.clone() } else { other }, expected];
                self.expect(
                    memory,
                    |_, it| group.broadcast(root, it),
                    |_, it| group.start_broadcast(root, it),
                )
            }
            1 => {
                let (expected, counts, bytes) = all(&|source| self.block(source, head));
                assert!(
                    group.allgather(&self.block::<T>(own, head))?.concat() == expected,
                    "case {}",
                    self.seed
                );
                self.expect(
                    into(self.block(own, head), expected),
                    |i, o| {
                        if *is_uneven {
                            group.allgather_uneven(i, o, &counts)
                        } else {
                            group.allgather_into(i, o)
                        }
                    },
                    |i, o| match is_uneven {
                        true => group.start_allgather_uneven(i, o, &bytes),
                        false => group.start_allgather_into(i, o),
                    },
                )
            }
            2 => {
                let (expected, counts, bytes) = at_root(&|source| self.block(source, head));
                self.expect(
                    into(self.block(own, head), expected),
                    |i, o| {
                        if *is_uneven {
                            group.gather_uneven(root, i, o, &counts)
                        } else {
                            group.gather(root, i, o)
                        }
                    },
                    |i, o| match is_uneven {
                        true => group.start_gather_uneven(root, i, o, &bytes),
                        false => group.start_gather(root, i, o),
                    },
                )
            }
            3 => {
                let (input, counts, bytes) = at_root(&|target| self.block(head, target));
                self.expect(
                    into(input, self.block(head, own)),
                    |i, o| {
                        if *is_uneven {
                            group.scatter_uneven(root, i, &counts, o)
                        } else {
                            group.scatter(root, i, o)
                        }
                    },
                    |i, o| match is_uneven {
                        true => group.start_scatter_uneven(root, i, &bytes, o),
                        false => group.start_scatter(root, i, o),
                    },
                )
            }
            _ => {
                let (sent, got) =
                    (all(&|target| self.block(own, target)), all(&|source| self.block(source, own)));
                self.expect(
                    into(sent.0, got.0),
                    |i, o| {
                        if *is_uneven {
                            group.alltoall_uneven(i, &sent.1, o, &got.1)
                        } else {
                            group.alltoall(i, o)
                        }
                    },
                    |i, o| match is_uneven {
                        true => group.start_alltoall_uneven(i, &sent.2, o, &got.2),
                        false => group.start_alltoall(i, o),
                    },
                )
            }
        }
    }

    fn reduces<T: Number>(&self) -> Result<()> {
        let Self { ref group, root, operation, count, .. } = *self;
        let (members, place, datatype) = (group.members(), group.rank().0 as usize, T::DATATYPE);
        let (own, head) = (members[place], members[root.0 as usize]);
        let of = |sources: &[Rank]| self.reduced::<T>(sources, head, count);
        let from = |sources: &[Rank]| [Vec::new(), of(&[own]), of(sources)];
        match self.seed % KINDS {
            5 => self.expect(
                from(members),
                |_, it| group.allreduce(operation, it),
                |_, it| group.start_allreduce(operation, datatype, it),
            ),
            6 => self.expect(
                from(if own == head { members } else { &members[place..=place] }),
                |_, it| group.reduce(root, operation, it),
                |_, it| group.start_reduce(root, operation, datatype, it),
            ),
            7 => self.expect(
                from(&members[..=place]),
                |_, it| group.scan(operation, it),
                |_, it| group.start_scan(operation, datatype, it),
            ),
            8 => self.expect(
                from(&members[..place.max(1)]),
                |_, it| group.exclusive_scan(operation, it),
                |_, it| group.start_exclusive_scan(operation, datatype, it),
            ),
            _ => {
                let counts: Vec<_> = members.iter().map(|&target| self.count(head, target)).collect();
                let input =
                    members.iter().zip(&counts).flat_map(|(&to, &count)| self.reduced(&[own], to, count));
                self.expect::<T>(
                    [
                        input.collect(),
                        vec![T::of(9.0); counts[place]],
                        self.reduced(members, own, counts[place]),
                    ],
                    |i, o| match self.is_uneven {
                        true => group.reduce_scatter_uneven(operation, i, &counts, o),
                        false => group.reduce_scatter(operation, i, o),
                    },
                    |i, o| match self.is_uneven {
                        true => group.start_reduce_scatter_uneven(operation, datatype, i, &counts, o),
                        false => group.start_reduce_scatter(operation, datatype, i, o),
                    },
                )
            }
        }
    }
}

/// Runs the case of this seed, if this rank is a member. No block or vector has many more bytes than `longest`.
fn check_as<T: Number>(job: &Job, seed: u64, random: &mut Rng, longest: usize) -> Result<()> {
    let mut members: Vec<Rank> = (0..job.size()).map(Rank).collect();
    random.shuffle(&mut members);
    members.truncate(random.usize(1..=2 * members.len()));
    if !members.contains(&job.rank()) {
        return Ok(());
    }
    let (head, mut own) = (members[0], Rng::with_seed(seed << 8 | u64::from(job.rank().0)));
    // A scan alone needs one order on all.
    if ![7, 8].contains(&(seed % KINDS)) {
        own.shuffle(&mut members);
    }
    let bytes = if random.bool() { longest } else { longest >> random.u32(..longest.ilog2()) };
    let case = Case {
        seed,
        group: job.group(&members)?,
        root: Rank(members.iter().position(|&member| member == head).unwrap() as u32),
        operation: [Operation::Sum, Operation::Max, Operation::Average]
            [random.usize(..2 + usize::from(T::HAS_AVERAGE))],
        count: random.usize(bytes / 2..=bytes) / size_of::<T>(),
        is_uneven: random.bool(),
        is_started: own.bool(),
    };
    if seed % KINDS < 5 { case.moves::<T>() } else { case.reduces::<T>() }
}

fn check(job: &Job, seed: u64, longest: usize) -> Result<()> {
    let mut random = Rng::with_seed(seed);
    let types = [
        check_as::<u8>,
        check_as::<i32>,
        check_as::<f32>,
        check_as::<f64>,
        check_as::<f16>,
        check_as::<bf16>,
    ];
    types[random.usize(..types.len())](job, seed, &mut random, longest)
}

/// The simulator has hosts, and so the algorithms for many.
#[test]
fn every_collective_agrees_with_the_reference_on_hosts_of_every_shape() {
    for (turn, (ranks, per_host, longest)) in (1..).zip([
        (13, 1, 3000),
        (16, 4, 600),
        (14, 4, 20_000),
        (18, 18, 300),
        (6, 3, 150_000),
        (3, 1, 1_800_000),
    ]) {
        let cases = KINDS * if longest > 100_000 { 2 } else { 6 };
        let run = World::new(ranks, turn).with_ranks_per_host(per_host).run(|_| {
            let job = Job::join_with(&Settings::default()).unwrap();
            (0..cases)
                .try_for_each(|case| check(&job, 1000 * turn + case, longest))
                .and(job.barrier())
                .unwrap();
        });
        run.unwrap();
    }
}

on_every_fabric! {
    fn every_collective_agrees_with_the_reference(fabric) {
        // Only shared memory streams, and it alone is quick enough for several slabs.
        let [longest, rounds] = if fabric == Fabric::SharedMemory { [1_700_000, 6] } else { [70_000, 1] };
        for (turn, (ranks, longest)) in (0..).zip([(2, longest), (5, longest / 6), (10, 2000)]) {
            let cases = 0..KINDS * rounds as u64;
            fabric.run(ranks, |job| cases.clone().try_for_each(|case| check(job, 100 * turn + case, longest)));
        }
    }

    fn an_average_of_f16_does_not_overflow_on_its_way(fabric) {
        fabric.run(3, |job| {
            [1, 3000].into_iter().try_for_each(|count| {
                let mut values = vec![f16::from_f32(49_152.0); count];
                job.world().allreduce(Operation::Average, &mut values)?;
                assert!(values.iter().all(|value| value.to_f32() == 49_152.0));
                Ok(())
            })
        });
    }

    fn a_started_collective_works_in_place_and_in_an_io_vector(fabric) {
        fabric.run(3, |job| {
            for count in [2, 12_000] {
                let (world, own) = (job.world(), job.rank().0 as usize);
                let whole = Buffer::from_slice(&Vec::from_iter(0..3 * count as u32))?;
                let block = whole.slice(4 * count * own, 4 * count)?;
                world.start_reduce_scatter(Operation::Sum, u32::DATATYPE, whole.clone(), block.clone())?.wait()?;
                world.start_allgather_into(block, whole.clone())?.wait()?;
                let parts = Buffer::gather([whole.slice(0, 6)?, whole.slice(6, whole.len() - 6)?])?;
                world.start_allreduce(Operation::Sum, u32::DATATYPE, parts)?.wait()?;
                assert!(whole.to_vec::<u32>().into_iter().eq((0..3 * count as u32).map(|index| 9 * index)));
            }
            Ok(())
        });
    }

    fn a_split_orders_each_colour_by_key_and_then_by_place(fabric) {
        fabric.run(7, |job| {
            let (own, reversed) = (job.rank().0, job.group(&Vec::from_iter((0..7).rev().map(Rank)))?);
            let half = reversed.split(own % 2, if own == 2 { -1 } else { 0 })?;
            let expected: &[u32] = if own % 2 == 0 { &[2, 6, 4, 0] } else { &[5, 3, 1] };
            assert_eq!(half.allgather(&[own])?.concat(), expected);
            assert_eq!(half.split(own, 0)?.members(), [job.rank()]);
            Ok(())
        });
    }
}
