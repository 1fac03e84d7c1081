//! Collectives of all ranks, however many there are.

use anyhow::{Result, ensure};
use portcullis::portals::Operation;

use crate::run::{Run, Samples};

pub fn barrier_lat(run: &Run<'_>) -> Result<Samples> {
    let world = run.job.world();
    run.time(1, || Ok(world.barrier()?))
}

/// Sums the ranks, in as many doubles as the size holds. Every step checks the ends of the vector.
pub fn allreduce_lat(run: &Run<'_>) -> Result<Samples> {
    let (world, size) = (run.job.world(), f64::from(run.job.size()));
    let (own, sum) = (f64::from(run.job.rank().0), size * (size - 1.0) / 2.0);
    let mut values = vec![own; run.size.div_ceil(size_of::<f64>())];
    let samples = run.time(1, || {
        values.fill(own);
        world.allreduce(Operation::Sum, &mut values)?;
        ensure!(
            [values.first(), values.last()].into_iter().flatten().all(|&it| it == sum),
            "the sum is wrong"
        );
        Ok(())
    })?;
    ensure!(values.iter().all(|&value| value == sum), "the sum is wrong");
    Ok(samples)
}
