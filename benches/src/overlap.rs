//! How much of an operation is hidden while the program makes no call into the library.
//!
//! The program is away for twice as long as the operation takes when it is waited for at once. It
//! sleeps meanwhile, so a core is free on any machine. What is not hidden is the time that it then
//! spends in the two calls, on the rank that spends most.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use portcullis::message::{Messenger, Tag};
use portcullis::portals::{Datatype, Operation};
use portcullis::{Buffer, Rank};

use crate::run::{Run, Samples, pattern, verify};

const STEPS: u64 = 20;

/// Runs `operation`, which is given what to do between its start and its wait.
fn hide(run: &Run<'_>, mut operation: impl FnMut(&mut dyn FnMut()) -> Result<()>) -> Result<Samples> {
    let (world, iterations) = (run.job.world(), run.iterations.unwrap_or(STEPS));
    let mut seconds_in_calls = |away_for: Duration| {
        world.barrier()?;
        let (start, mut away) = (Instant::now(), Duration::ZERO);
        operation(&mut || {
            let left = Instant::now();
            std::thread::sleep(away_for);
            away = left.elapsed();
        })?;
        let mut longest = [(start.elapsed() - away).as_secs_f64()];
        world.allreduce(Operation::Max, &mut longest)?;
        anyhow::Ok(longest[0])
    };
    let mut alone = (0..5).map(|_| seconds_in_calls(Duration::ZERO)).collect::<Result<Vec<_>>>()?;
    alone.sort_by(f64::total_cmp);
    let exposed = |_| Ok((seconds_in_calls(Duration::from_secs_f64(2.0 * alone[2]))? / alone[2]).min(1.0));
    Ok(Samples { micros: (0..iterations).map(exposed).collect::<Result<_>>()?, iterations })
}

pub fn message(run: &Run<'_>) -> Result<Samples> {
    let (messenger, peer) = (Messenger::new(run.job)?, run.peer());
    let buffer = Buffer::from_slice(&pattern(run.job.rank(), run.size))?;
    let samples = hide(run, |go_away| {
        let request = match run.leads() {
            true => messenger.start_send(buffer.clone(), peer, Tag(0))?,
            false => messenger.start_receive(buffer.clone(), peer, Tag(0))?,
        };
        go_away();
        Ok(request.wait().map(drop)?)
    })?;
    verify(&buffer.to_vec(), Rank(0)).map(|()| samples)
}

/// The greatest of the ranks, in as many doubles as the size holds.
pub fn allreduce(run: &Run<'_>) -> Result<Samples> {
    let (world, count) = (run.job.world(), run.size.div_ceil(size_of::<f64>()));
    let buffer = Buffer::from_slice(&vec![f64::from(run.job.rank().0); count])?;
    let samples = hide(run, |go_away| {
        let pending = world.start_allreduce(Operation::Max, Datatype::F64, buffer.clone())?;
        go_away();
        Ok(pending.wait().map(drop)?)
    })?;
    ensure!(buffer.to_vec::<f64>() == vec![f64::from(run.job.size() - 1); count], "the result is wrong");
    Ok(samples)
}
