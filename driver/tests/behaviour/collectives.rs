//! Barrier, broadcast, allreduce and allgather, when all goes well.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use portcullis::portals::{Complex, Datatype, Element, Operation};
use portcullis::{Buffer, Group, Job, Rank, Result};

use crate::harness::{TIMEOUT, block_on, compute, pattern};

/// Lengths on both sides of each change of protocol: in the exchange, one frame, several, a stream or a rendezvous.
const LENGTHS: [usize; 7] = [0, 8, 4096, 4104, 9000, 32_776, 140_008];

fn broadcasts(group: &Group, root: u32, length: usize) -> Result<()> {
    let expected = pattern(root as usize + length, length);
    let mut bytes = if group.rank() == Rank(root) { expected.clone() } else { vec![0xee; length] };
    group.broadcast(Rank(root), &mut bytes)?;
    assert!(bytes == expected, "{length} bytes from {root} on {group:?}");
    Ok(())
}

fn sums(group: &Group, count: usize) -> Result<()> {
    let (own, size) = (u64::from(group.rank().0), u64::from(group.size()));
    let mut values: Vec<u64> = (0..count as u64).map(|index| index + (1 << own)).collect();
    group.allreduce(Operation::Sum, &mut values)?;
    let expected = (0..count as u64).map(|index| index * size + (1 << size) - 1);
    assert!(values.into_iter().eq(expected), "{count} values on {group:?}");
    Ok(())
}

/// Every third member contributes nothing.
fn gathers(group: &Group, length: usize) -> Result<()> {
    let share = |rank: &Rank| pattern(rank.0 as usize, length * (rank.0 as usize % 3));
    let gathered = group.allgather(&share(&group.members()[group.rank().0 as usize]))?;
    assert!(gathered.into_iter().eq(group.members().iter().map(share)), "{length} bytes on {group:?}");
    Ok(())
}

/// Checks one operation against `fold`, on short vectors and on long ones.
fn reduces<T: Element + PartialEq>(
    job: &Job,
    operation: Operation,
    of: fn(u8) -> T,
    fold: fn(T, T) -> T,
) -> Result<()> {
    for count in [3, 4097 / size_of::<T>() + 1] {
        let value = |rank: u32, index: usize| of(((index + 2 * rank as usize) % 5) as u8);
        let mut values: Vec<T> = (0..count).map(|index| value(job.rank().0, index)).collect();
        job.world().allreduce(operation, &mut values)?;
        let expected =
            (0..count).filter_map(|index| (0..job.size()).map(|rank| value(rank, index)).reduce(fold));
        assert!(values.into_iter().eq(expected), "{operation:?} of {count} {:?}", T::DATATYPE);
    }
    Ok(())
}

macro_rules! reduces_numbers {
    ($job:ident: $($number:ty),*) => {$(
        let of = |value| value as $number;
        reduces($job, Operation::Min, of, <$number>::min)?;
        reduces($job, Operation::Max, of, <$number>::max)?;
        reduces($job, Operation::Sum, of, |a, b| a + b)?;
        reduces($job, Operation::Product, of, |a, b| a * b)?;
    )*};
}

macro_rules! reduces_integers {
    ($job:ident: $($integer:ty),*) => {$(
        reduces_numbers!($job: $integer);
        let of = |value| value as $integer;
        reduces($job, Operation::LogicalOr, of, |a, b| (a != 0 || b != 0).into())?;
        reduces($job, Operation::LogicalAnd, of, |a, b| (a != 0 && b != 0).into())?;
        reduces($job, Operation::LogicalXor, of, |a, b| ((a != 0) != (b != 0)).into())?;
        reduces($job, Operation::BitwiseOr, of, |a, b| a | b)?;
        reduces($job, Operation::BitwiseAnd, of, |a, b| a & b)?;
        reduces($job, Operation::BitwiseXor, of, |a, b| a ^ b)?;
    )*};
}

macro_rules! reduces_complex {
    ($job:ident: $($part:ty),*) => {$(
        let of = |value| Complex::new(<$part>::from(value), 1.0);
        reduces($job, Operation::Sum, of, |a, b| Complex::new(a.real + b.real, a.imaginary + b.imaginary))?;
        reduces($job, Operation::Product, of, |a, b| {
            Complex::new(a.real * b.real - a.imaginary * b.imaginary, a.real * b.imaginary + a.imaginary * b.real)
        })?;
    )*};
}

/// The C `long double` whose value is 2 to the power `exponent`.
fn long_double(exponent: u16) -> u128 {
    let biased = u128::from(0x3fff + exponent);
    if cfg!(target_arch = "x86_64") { biased << 64 | 1 << 63 } else { biased << 112 }
}

on_every_fabric! {
    fn small_groups_run_every_collective_at_every_length(fabric) {
        for size in [1, 2, 3, 5] {
            fabric.run(size, |job| {
                for (turn, length) in (0..).zip(LENGTHS) {
                    broadcasts(&job.world(), turn % size, length)?;
                    sums(&job.world(), length / 8)?;
                    gathers(&job.world(), length / 4)?;
                }
                Ok(())
            });
        }
    }

    fn large_groups_run_every_collective(fabric) {
        for size in [8, 33] {
            fabric.run(size, |job| {
                for (root, length) in [(size - 1, 8), (size / 2, 3000)] {
                    broadcasts(&job.world(), root, length)?;
                    sums(&job.world(), length / 8)?;
                    gathers(&job.world(), length / 8)?;
                }
                Ok(())
            });
        }
    }

    fn no_rank_passes_a_barrier_before_all_have_come(fabric) {
        for size in [2, 3, 9] {
            let arrived = AtomicU32::new(0);
            fabric.run(size, |job| {
                for round in 1..=size {
                    compute(Duration::from_millis((job.rank().0 + 1 == round).into()));
                    arrived.fetch_add(1, SeqCst);
                    job.barrier()?;
                    assert!(arrived.load(SeqCst) >= round * size);
                }
                Ok(())
            });
        }
    }

    fn every_operation_reduces_every_type_that_it_accepts(fabric) {
        fabric.run(3, |job| {
            reduces_integers!(job: i8, u8, i16, u16, i32, u32, i64, u64);
            reduces_numbers!(job: f32, f64);
            reduces_complex!(job: f32, f64);
            let own = long_double(job.rank().0 as u16 + 1);
            for (operation, datatype, values, expected) in [
                (Operation::Max, Datatype::LongDouble, [own; 2], [long_double(3); 2]),
                (Operation::Product, Datatype::ComplexLongDouble, [own, 0], [long_double(6), 0]),
            ] {
                let mut request = job.world().start_allreduce(operation, datatype, Buffer::from_slice(&values)?)?;
                let padding = if cfg!(target_arch = "x86_64") { 48 } else { 0 };
                let result = request.wait_timeout(TIMEOUT)?.get::<[u128; 2]>(0)?;
                assert_eq!(result.map(|value| value << padding >> padding), expected);
            }
            Ok(())
        });
    }

    fn floating_point_sums_have_the_same_bits_whoever_comes_last(fabric) {
        for count in [5, 10_000] {
            let results = fabric.run(5, |job| {
                let own = job.rank().0;
                let term = |index: u32| f64::from((own * 7 + index) % 11).exp().powi(4) * (f64::from(own) - 2.3);
                let sum_with_late = |late| {
                    compute(Duration::from_millis((own == late).into()));
                    let mut values: Vec<f64> = (0..count).map(term).collect();
                    job.world().allreduce(Operation::Sum, &mut values)?;
                    Ok(values.into_iter().map(f64::to_bits).collect::<Vec<_>>())
                };
                (0..5).map(sum_with_late).collect::<Result<Vec<_>>>()
            });
            assert!(results.iter().flatten().all(|bits| *bits == results[0][0]));
        }
    }

    fn many_collectives_are_in_flight_at_once_and_one_rank_runs_ahead(fabric) {
        fabric.run(5, |job| {
            let (world, own) = (job.world(), job.rank().0);
            compute(Duration::from_millis(if own == 3 { 0 } else { 5 }));
            let start = |round: u32| {
                let values = Buffer::from_slice(&vec![own + round; if round.is_multiple_of(4) { 1000 } else { 1 }])?;
                let sum = world.start_allreduce(Operation::Sum, Datatype::U32, values)?;
                drop(world.start_barrier()?);
                Ok((round, sum, world.start_allgather(&[own as u8, round as u8])?))
            };
            for (round, mut sum, gathered) in (0..12).map(start).collect::<Result<Vec<_>>>()?.into_iter().rev() {
                assert!(sum.wait_timeout(TIMEOUT)?.to_vec::<u32>().iter().all(|&sum| sum == 10 + 5 * round));
                assert!(block_on(gathered)?.into_iter().eq((0..5).map(|rank| [rank, round as u8])));
            }
            Ok(())
        });
    }

    fn groups_overlap_and_are_identified_by_their_members(fabric) {
        fabric.run(5, |job| {
            let mut groups = [[4, 0, 2], [1, 2, 3]].map(|members| members.map(Rank)).to_vec();
            groups.retain(|members| members.contains(&job.rank()));
            for _ in 0..2 {
                for members in &groups {
                    let group = job.group(members)?;
                    assert_eq!((group.size(), group.members()[group.rank().0 as usize]), (3, job.rank()));
                    broadcasts(&group, 0, 5000)?;
                    sums(&group, 1)?;
                    gathers(&group, 10)?;
                }
            }
            // Each rank numbers the whole job from itself.
            let rotated: Vec<Rank> = (0..5).map(|step| Rank((job.rank().0 + step) % 5)).collect();
            gathers(&job.group(&rotated)?, 10)
        });
    }

    fn a_started_collective_finishes_while_its_ranks_compute(fabric) {
        let finished = AtomicU32::new(0);
        fabric.run(9, |job| {
            let (world, own) = (job.world(), job.rank().0);
            let mut sum = world.start_allreduce(Operation::Sum, Datatype::U32, Buffer::from_slice(&[own; 20_000])?)?;
            let mut copy = world.start_broadcast(Rank(2), Buffer::from_slice(&[own; 20_000])?)?;
            // The last rank needs every other's part, and they make no call until it has finished.
            while own != 8 && finished.load(SeqCst) == 0 {
                compute(Duration::from_millis(2));
            }
            let results = (sum.wait_timeout(TIMEOUT), copy.wait_timeout(TIMEOUT));
            finished.store(1, SeqCst);
            assert!(results.0?.to_vec::<u32>() == [36; 20_000] && results.1?.to_vec::<u32>() == [2; 20_000]);
            Ok(())
        });
    }
}
