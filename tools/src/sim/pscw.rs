//! Post, start, complete and wait: among random groups, and then from every rank to one.

use std::time::Duration;

use anyhow::ensure;
use portcullis::portals::Operation;
use portcullis::sim::Process;
use portcullis::window::{Assertions, Window};
use portcullis::{Job, Rank};

const ROUNDS: u64 = 6;
const MOST_TARGETS: u64 = 4;
const NONE: Assertions = Assertions::empty();

/// A rank's window holds the round that it has opened, and then the sum of its origins' marks.
const MARKS: usize = 8;

fn mark(origin: Rank) -> u64 {
    u64::from(origin.0 + 1).pow(2)
}

/// The targets of `origin` in a round, which every rank can work out. They may be none, or itself.
fn targets_of(origin: Rank, size: u32, seed: u64) -> impl Iterator<Item = Rank> {
    let mut random = fastrand::Rng::with_seed(seed ^ u64::from(origin.0) << 32);
    (0..random.u64(..=MOST_TARGETS)).map(move |_| Rank(random.u32(..size)))
}

fn epoch(
    window: &Window,
    process: &Process,
    round: u64,
    [origins, targets]: [&[Rank]; 2],
) -> anyhow::Result<()> {
    let dawdle = || process.spend(Duration::from_micros(process.random(100)));
    dawdle();
    window.memory().write(0, &[round, 0])?;
    let exposure = window.post(origins, NONE)?;
    if round == ROUNDS {
        // Every post is made before its one origin looks at any.
        window.group().barrier()?;
    }
    dawdle();
    let access = window.start(targets, NONE)?;
    for &target in targets {
        let mut opened = [0_u64];
        access.get(target, 0, &mut opened)?;
        ensure!(opened == [round], "round {round} started on rank {target}, which is in round {}", opened[0]);
        access.accumulate(target, MARKS, Operation::Sum, &[mark(window.group().rank())])?;
    }
    access.complete()?;
    exposure.wait()?;
    let (found, wanted) =
        (window.memory().get::<u64>(MARKS)?, origins.iter().copied().map(mark).sum::<u64>());
    ensure!(found == wanted, "round {round} ended with marks of {found}, not {wanted}");
    Ok(())
}

pub fn run(job: &Job, process: &Process) -> anyhow::Result<()> {
    let (world, us, size) = (job.world(), job.rank(), job.size());
    let window = Window::allocate(&world, MARKS + 8)?;
    let drawn =
        world.allgather(&process.random(u64::MAX).to_le_bytes()[..if us == Rank(0) { 8 } else { 0 }])?;
    let seed = u64::from_le_bytes(drawn[0].as_slice().try_into()?);
    drop(drawn);
    for round in 0..ROUNDS {
        let targets_of = |origin| targets_of(origin, size, seed.wrapping_add(round));
        let origins: Vec<_> =
            (0..size).map(Rank).filter(|&origin| targets_of(origin).any(|it| it == us)).collect();
        let mut targets: Vec<_> = targets_of(us).collect();
        targets.sort();
        targets.dedup();
        epoch(&window, process, round, [&origins, &targets])?;
    }
    let posters: Vec<_> = (1..size).map(Rank).collect();
    epoch(&window, process, ROUNDS, if us == Rank(0) { [&[], &posters] } else { [&[Rank(0)], &[]] })?;
    Ok(window.free()?)
}
