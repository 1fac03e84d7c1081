//! Each collective on the whole job, with ranks that come to it at different times.

use std::time::Duration;

use anyhow::{Result, ensure};
use portcullis::portals::Operation;
use portcullis::sim::Process;
use portcullis::{Job, Rank};

/// Vectors of 8-byte values that ride in the exchange, and that take a pipeline.
const COUNTS: [u64; 2] = [1, 2000];

/// The latest that a rank comes.
const SKEW: Duration = Duration::from_micros(100);

fn dawdle(process: &Process) {
    process.spend(Duration::from_nanos(process.random(SKEW.as_nanos() as u64)));
}

/// In each round, one rank holds all back until a time that all know.
pub fn barrier(job: &Job, process: &Process) -> Result<()> {
    let mut opening = [process.now().as_nanos() as u64];
    for late in [0, job.size() / 2, job.size() - 1] {
        job.world().allreduce(Operation::Max, &mut opening)?;
        let time = Duration::from_nanos(opening[0]) + 100 * SKEW;
        dawdle(process);
        if job.rank() == Rank(late) {
            process.spend(time.saturating_sub(process.now()));
        }
        job.barrier()?;
        ensure!(process.now() >= time, "it passed a barrier before rank {late} had come");
        opening = [process.now().as_nanos() as u64];
    }
    Ok(())
}

pub fn broadcast(job: &Job, process: &Process) -> Result<()> {
    let values_of = |rank: Rank, count| (0..count).map(move |index| index << 32 | u64::from(rank.0));
    for (root, count) in [Rank(job.size() - 1), Rank(job.size() / 3)].into_iter().zip(COUNTS) {
        dawdle(process);
        let mut values: Vec<u64> = values_of(job.rank(), count).collect();
        job.world().broadcast(root, &mut values)?;
        ensure!(values.into_iter().eq(values_of(root, count)), "it has the wrong values from rank {root}");
    }
    let (origin, text) = (Rank(job.size() / 2), "through the root, compressed once; ".repeat(500));
    if job.rank() == origin {
        job.start_tagged_broadcast(1, text.as_bytes())?.wait()?;
    }
    let tagged = job.start_receive_broadcast(1).wait()?;
    ensure!(
        tagged.origin == origin && tagged.payload == text.as_bytes(),
        "it has the wrong tagged broadcast"
    );
    Ok(())
}

pub fn allgather(job: &Job, process: &Process) -> Result<()> {
    let share = |rank: u32| rank.to_le_bytes().into_iter().take(rank as usize % 5);
    dawdle(process);
    let shares = job.world().allgather(&share(job.rank().0).collect::<Vec<_>>())?;
    ensure!(shares.len() == job.size() as usize, "it has {} contributions", shares.len());
    for (rank, found) in (0..).zip(shares) {
        ensure!(share(rank).eq(found), "it has the wrong contribution from rank {rank}");
    }
    Ok(())
}

pub fn allreduce(job: &Job, process: &Process) -> Result<()> {
    let (own, size) = (u64::from(job.rank().0), u64::from(job.size()));
    for count in COUNTS {
        dawdle(process);
        let mut values: Vec<f64> = (0..count).map(|index| (index + own) as f64).collect();
        job.world().allreduce(Operation::Sum, &mut values)?;
        let sums = (0..count).map(|index| (index * size + size * (size - 1) / 2) as f64);
        ensure!(values.into_iter().eq(sums), "it has the wrong sums of {count} values");
    }
    Ok(())
}
