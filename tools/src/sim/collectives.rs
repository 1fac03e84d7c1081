//! Each collective on the whole job, with ranks that come to it at different times.

use std::time::Duration;

use anyhow::{Result, ensure};
use portcullis::portals::Operation;
use portcullis::sim::Process;
use portcullis::{Job, Rank};

/// The 8-byte values in the vector of `--size`. Without one: a vector that rides in the exchange, and a longer one.
fn counts(size: Option<usize>) -> Vec<u64> {
    size.map_or(vec![1, 2000], |bytes| vec![bytes.div_ceil(size_of::<u64>()) as u64])
}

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

pub fn broadcast(job: &Job, process: &Process, size: Option<usize>) -> Result<()> {
    let values_of = |rank: Rank, count| (0..count).map(move |index| index << 32 | u64::from(rank.0));
    for (root, count) in [Rank(job.size() - 1), Rank(job.size() / 3)].into_iter().zip(counts(size)) {
        dawdle(process);
        let mut values: Vec<u64> = values_of(job.rank(), count).collect();
        job.world().broadcast(root, &mut values)?;
        ensure!(values.into_iter().eq(values_of(root, count)), "it has the wrong values from rank {root}");
    }
    if size.is_some() {
        return Ok(());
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

pub fn allgather(job: &Job, process: &Process, size: Option<usize>) -> Result<()> {
    if size.is_some() {
        let (own, ranks) = (u64::from(job.rank().0), u64::from(job.size()));
        let block = counts(size)[0].div_ceil(ranks);
        let mut all = vec![0; (block * ranks) as usize];
        dawdle(process);
        job.world().allgather_into(&Vec::from_iter(own * block..(own + 1) * block), &mut all)?;
        ensure!(all.into_iter().eq(0..block * ranks), "it has the wrong blocks of {block} values");
        return Ok(());
    }
    let share = |rank: u32| rank.to_le_bytes().into_iter().take(rank as usize % 5);
    dawdle(process);
    let shares = job.world().allgather(&share(job.rank().0).collect::<Vec<_>>())?;
    ensure!(shares.len() == job.size() as usize, "it has {} contributions", shares.len());
    for (rank, found) in (0..).zip(shares) {
        ensure!(share(rank).eq(found), "it has the wrong contribution from rank {rank}");
    }
    Ok(())
}

pub fn allreduce(job: &Job, process: &Process, bytes: Option<usize>) -> Result<()> {
    let (own, size) = (u64::from(job.rank().0), u64::from(job.size()));
    for count in counts(bytes) {
        dawdle(process);
        let mut values: Vec<f64> = (0..count).map(|index| (index + own) as f64).collect();
        job.world().allreduce(Operation::Sum, &mut values)?;
        let sums = (0..count).map(|index| (index * size + size * (size - 1) / 2) as f64);
        ensure!(values.into_iter().eq(sums), "it has the wrong sums of {count} values");
    }
    Ok(())
}

pub fn reduce_scatter(job: &Job, process: &Process, bytes: Option<usize>) -> Result<()> {
    let (own, size) = (u64::from(job.rank().0), u64::from(job.size()));
    for block in counts(bytes).into_iter().map(|count| count.div_ceil(size)) {
        dawdle(process);
        let (values, mut ours) = (Vec::from_iter(own..own + block * size), vec![0; block as usize]);
        job.world().reduce_scatter(Operation::Sum, &values, &mut ours)?;
        let sums = (own * block..(own + 1) * block).map(|index| index * size + size * (size - 1) / 2);
        ensure!(ours.into_iter().eq(sums), "it has the wrong sums in its block of {block} values");
    }
    Ok(())
}

pub fn alltoall(job: &Job, process: &Process, bytes: Option<usize>) -> Result<()> {
    let (own, size) = (u64::from(job.rank().0), u64::from(job.size()));
    let block = counts(bytes)[0].div_ceil(size);
    let between =
        |source: u64, target: u64| (target * block..(target + 1) * block).map(move |it| it * size + source);
    let (values, mut ours) =
        (Vec::from_iter((0..size).flat_map(|to| between(own, to))), vec![0; (block * size) as usize]);
    dawdle(process);
    job.world().alltoall(&values, &mut ours)?;
    ensure!(ours.into_iter().eq((0..size).flat_map(|from| between(from, own))), "it has the wrong blocks");
    Ok(())
}
