//! Threads that send to themselves, each on a worker and a core of its own. Rank 1 only lends its core.

use std::sync::Barrier;

use anyhow::{Context, Result};
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;
use portcullis::message::{Messenger, Tag, wait_all};
use portcullis::{Buffer, Rank};

use crate::run::{Run, Samples, pattern, verify};

/// A thread sends this many bytes, or this many windows if that is less, so that starting it hardly counts.
pub const THREAD_BYTES: usize = 64 << 20;
pub const THREAD_WINDOWS: usize = 1000;

pub fn self_rate(run: &Run<'_>) -> Result<Samples> {
    send_to_selves(run, 1)
}

pub fn worker_rate(run: &Run<'_>) -> Result<Samples> {
    send_to_selves(run, 2)
}

fn send_to_selves(run: &Run<'_>, threads: usize) -> Result<Samples> {
    let cores = run.job.world().allgather(&[sched_getcpu()?])?.concat();
    let workers =
        (0..threads).map(|_| Ok(Messenger::new(&run.job.worker()?)?)).collect::<Result<Vec<_>>>()?;
    let (shape, leads) = ((run.window(), run.size), run.leads());
    let windows = (THREAD_BYTES / (run.window() * run.size.max(1))).clamp(1, THREAD_WINDOWS);
    let placed = Barrier::new(threads);
    run.time(threads * windows * run.window(), || {
        std::thread::scope(|scope| {
            // A thread starts on its parent's core, and could not leave it while another was at work there.
            let placed = &placed;
            let start = |(messenger, &core)| {
                scope.spawn(move || {
                    let moved = move_to(core);
                    placed.wait();
                    moved.and_then(|()| stream(messenger, shape, windows))
                })
            };
            let running = Vec::from_iter(workers.iter().zip(&cores).filter(|_| leads).map(start));
            running.into_iter().try_for_each(|thread| thread.join().ok().context("a thread panicked")?)
        })
    })
}

fn move_to(core: usize) -> Result<()> {
    let mut cores = CpuSet::new();
    cores.set(core)?;
    Ok(sched_setaffinity(Pid::from_raw(0), &cores)?)
}

fn stream(messenger: &Messenger, (window, size): (usize, usize), windows: usize) -> Result<()> {
    let (bytes, mut requests) = (pattern(Rank(0), size), Vec::with_capacity(window));
    let mut slots = (0..window).map(|_| Buffer::zeroed(size)).collect::<Result<Vec<_>, _>>()?;
    for _ in 0..windows {
        for slot in slots.drain(..) {
            requests.push(messenger.start_receive(slot, Rank(0), Tag(0))?);
        }
        (0..window).try_for_each(|_| messenger.send(&bytes, Rank(0), Tag(0)))?;
        wait_all(&mut requests, None)?;
        slots.extend(requests.drain(..).filter_map(|request| request.into_memory().ok()));
    }
    slots.iter().try_for_each(|slot| verify(&slot.to_vec(), Rank(0)))
}
