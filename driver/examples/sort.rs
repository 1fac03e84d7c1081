//! Sample sort: `portcullis run -n 4 sort`. Each rank starts with random keys, and ends with one
//! stretch of the sorted whole.
//!
//! The ranks pool regular samples of their keys, and all pick the same splitters from the pool.
//! Each then sends every other the keys that lie between that one's splitters.

use portcullis::message::{Messenger, Tag, wait_all};
use portcullis::portals::Operation;
use portcullis::{Group, Job, Rank, Result};

const KEYS_PER_RANK: usize = 100_000;
const SAMPLES_PER_RANK: usize = 64;

const KEYS: Tag = Tag(0);

/// The lowest key of each rank but the first.
fn splitters(world: &Group, sorted: &[u64]) -> Result<Vec<u64>> {
    let samples: Vec<u64> =
        (0..SAMPLES_PER_RANK).map(|it| sorted[it * sorted.len() / SAMPLES_PER_RANK]).collect();
    let mut pool = world.allgather(&samples)?.concat();
    pool.sort_unstable();
    Ok(pool.into_iter().step_by(SAMPLES_PER_RANK).skip(1).collect())
}

fn sort(job: &Job, mut keys: Vec<u64>) -> Result<Vec<u64>> {
    let (world, messenger) = (job.world(), Messenger::new(job)?);
    keys.sort_unstable();

    // A request owns its vector until it ends, so all the sends can be in flight while we receive.
    let mut sends = Vec::new();
    let floors = [vec![0], splitters(&world, &keys)?].concat();
    for (&rank, floor) in world.members().iter().zip(floors).rev() {
        let theirs = keys.split_off(keys.partition_point(|&key| key < floor));
        sends.push(messenger.start_send(theirs, rank, KEYS)?);
    }
    for &rank in world.members() {
        keys.extend(messenger.receive_vec::<u64>(rank, KEYS)?.1);
    }
    wait_all(&mut sends, None)?;

    // This sort merges the runs that it finds.
    keys.sort();
    Ok(keys)
}

/// How many keys the job has, and a checksum of them that no order changes.
fn census(world: &Group, keys: &[u64]) -> Result<[u64; 2]> {
    let mut totals = [keys.len() as u64, keys.iter().fold(0, |sum, &key| key.wrapping_add(sum))];
    world.allreduce(Operation::Sum, &mut totals).map(|()| totals)
}

fn main() -> Result<()> {
    let job = Job::join()?;
    let (world, mut random) = (job.world(), fastrand::Rng::with_seed(job.rank().0.into()));
    // Squares crowd towards zero, so equal ranges would not give equal shares.
    let keys: Vec<u64> = (0..KEYS_PER_RANK).map(|_| u64::from(random.u32(..)).pow(2)).collect();

    let before = census(&world, &keys)?;
    let keys = sort(&job, keys)?;
    assert_eq!(census(&world, &keys)?, before, "keys were lost or changed");

    let ends: Vec<u64> = keys.first().into_iter().chain(keys.last()).copied().collect();
    assert!(world.allgather(&ends)?.concat().is_sorted(), "the ranks' stretches overlap");
    let mut largest = [keys.len() as u64];
    world.allreduce(Operation::Max, &mut largest)?;
    if job.rank() == Rank(0) {
        println!("{} ranks sorted {} keys, and none holds more than {}", job.size(), before[0], largest[0]);
    }
    Ok(())
}
