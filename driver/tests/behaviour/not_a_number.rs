//! A minimum or a maximum has the same bits whichever rank holds a NaN or a negative zero.

use portcullis::portals::{Ack, Datatype, EventKind, MatchEntry, Operation, Transfer};
use portcullis::window::{Assertions, Window};
use portcullis::{Buffer, Job, Rank, Result};

use crate::harness::Bench;

const RANKS: u32 = 3;

/// Has each rank in turn hold the odd value. `reduce` is given this rank's, and returns the result.
fn check(job: &Job, mut reduce: impl FnMut(Operation, f64) -> Result<f64>) -> Result<()> {
    let nan = f64::from_bits(0xfff8_0000_0000_0007);
    for (operation, odd, usual, expected) in [
        (Operation::Min, nan, 1.0, f64::NAN),
        (Operation::Max, nan, 1.0, f64::NAN),
        (Operation::Min, -0.0, 0.0, -0.0),
        (Operation::Max, 0.0, -0.0, 0.0),
    ] {
        for holder in (0..RANKS).map(Rank) {
            let result = reduce(operation, if job.rank() == holder { odd } else { usual })?;
            assert_eq!(result.to_bits(), expected.to_bits(), "{operation:?} with {odd} on rank {holder}");
        }
    }
    Ok(())
}

fn others(job: &Job) -> impl Iterator<Item = Rank> {
    (0..RANKS).map(Rank).filter(|&rank| rank != job.rank())
}

on_every_fabric! {
    fn in_short_and_long_allreduces(fabric) {
        fabric.run(RANKS, |job| {
            [1, 3000].into_iter().try_for_each(|length| {
                check(job, |operation, value| {
                    let mut values = vec![value; length];
                    job.world().allreduce(operation, &mut values).map(|()| values[length - 1])
                })
            })
        });
    }

    fn in_portals_atomics(fabric) {
        fabric.run(RANKS, |job| {
            let (bench, target, source) = (Bench::new(job)?, Buffer::zeroed(8)?, Buffer::zeroed(8)?);
            bench.interface.append(bench.portal, MatchEntry::new(&target))?;
            let descriptor = bench.bind(&source)?;
            check(job, |operation, value| {
                target.set(0, value).and(source.set(0, value))?;
                job.barrier()?;
                for rank in others(job) {
                    let transfer = Transfer::new(descriptor, 8, rank, bench.portal).ack(Ack::Full);
                    bench.interface.atomic(&transfer, operation, Datatype::F64)?;
                    bench.outgoing(EventKind::Ack);
                }
                job.barrier().and_then(|()| target.get(0))
            })
        });
    }

    fn in_window_accumulates(fabric) {
        fabric.run(RANKS, |job| {
            let window = Window::allocate(&job.world(), 8)?;
            check(job, |operation, value| {
                window.memory().set(0, value)?;
                let epoch = window.fence(Assertions::empty())?;
                others(job).try_for_each(|rank| epoch.accumulate(rank, 0, operation, &[value]))?;
                epoch.close().and_then(|()| window.memory().get(0))
            })?;
            window.free()
        });
    }
}
