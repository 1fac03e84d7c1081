//! One-sided windows between two ranks. The first four do what perftest's tests of the same names do.

use anyhow::{Result, ensure};
use portcullis::portals::Operation;
use portcullis::window::{Assertions, LockKind, Window};
use portcullis::{Buffer, Rank};

use crate::run::{Run, Samples, pattern, verify};

const NONE: Assertions = Assertions::empty();

/// Looks at a flag between two checks that its writer is alive.
const LOOKS: u32 = 1 << 16;

/// A window, and the bytes that this rank writes.
fn open(run: &Run<'_>) -> Result<(Window, Vec<u8>)> {
    Ok((Window::allocate(&run.job.world(), run.size.max(8))?, pattern(run.job.rank(), run.size)))
}

/// Frees the window, and checks that it starts with `length` of the peer's bytes.
fn finish(run: &Run<'_>, window: Window, length: usize, samples: Samples) -> Result<Samples> {
    let memory = window.memory().slice(0, length)?;
    window.free()?;
    verify(&memory.to_vec(), run.peer()).map(|()| samples)
}

/// Only rank 0 takes the steps. Its target's CPU has no part in them.
fn time_alone(
    run: &Run<'_>,
    operations: usize,
    mut step: impl FnMut() -> portcullis::Result<()>,
) -> Result<Samples> {
    run.time(operations, || Ok(if run.leads() { step() } else { Ok(()) }?))
}

/// Each side watches the last byte of its window, and answers with a write and its completion.
pub fn write_lat(run: &Run<'_>) -> Result<Samples> {
    ensure!(run.size > 0, "it needs a byte to watch");
    let ((window, bytes), peer, last) = (open(run)?, run.peer(), run.size - 1);
    let (epoch, source) = (window.lock_all(Assertions::NO_CHECK)?, Buffer::from_slice(&bytes)?);
    let (mut bytes, mut turn) = (bytes, 0_u8);
    let samples = run.time(2, || {
        turn = turn.wrapping_add(1);
        for writes in [run.leads(), !run.leads()] {
            if !writes {
                while (0..LOOKS).all(|_| window.memory().get::<u8>(last).is_ok_and(|flag| flag != turn)) {
                    epoch.flush(peer)?;
                    std::thread::yield_now();
                }
                continue;
            }
            if run.size <= 256 {
                bytes[last] = turn;
                epoch.put(peer, 0, &bytes)?;
            } else {
                source.set(last, turn)?;
                epoch.put_from(peer, 0, &source)?;
            }
            epoch.flush(peer)?;
        }
        Ok(())
    })?;
    epoch.unlock()?;
    finish(run, window, last, samples)
}

pub fn read_lat(run: &Run<'_>) -> Result<Samples> {
    let ((window, bytes), inbox) = (open(run)?, Buffer::zeroed(run.size)?);
    window.memory().write(0, &bytes)?;
    let epoch = window.lock_all(Assertions::NO_CHECK)?;
    let samples =
        time_alone(run, 1, || epoch.get_into(Rank(1), 0, &inbox).and_then(|()| epoch.flush(Rank(1))))?;
    epoch.unlock()?;
    if run.leads() {
        verify(&inbox.to_vec(), Rank(1))?;
    }
    finish(run, window, 0, samples)
}

pub fn fadd_lat(run: &Run<'_>) -> Result<Samples> {
    ensure!(run.size == 8, "it adds to a word of 8 bytes");
    let (window, _) = open(run)?;
    let (epoch, mut expected, mut wrong) = (window.lock_all(Assertions::NO_CHECK)?, 0, 0);
    let samples = time_alone(run, 1, || {
        wrong |= epoch.fetch_and_op(Rank(1), 0, Operation::Sum, 1_u64)? ^ expected;
        expected += 1;
        Ok(())
    })?;
    epoch.unlock()?;
    ensure!(wrong == 0, "a fetch-add returned the wrong value");
    finish(run, window, 0, samples)
}

pub fn write_bw(run: &Run<'_>) -> Result<Samples> {
    let ((window, bytes), count) = (open(run)?, run.window());
    let (epoch, source) = (window.lock_all(Assertions::NO_CHECK)?, Buffer::from_slice(&bytes)?);
    let samples = time_alone(run, count, || {
        (0..count).try_for_each(|_| epoch.put_from(Rank(1), 0, &source))?;
        epoch.flush(Rank(1))
    })?;
    epoch.unlock()?;
    finish(run, window, if run.leads() { 0 } else { run.size }, samples)
}

pub fn pscw_lat(run: &Run<'_>) -> Result<Samples> {
    let ((window, bytes), peer) = (open(run)?, run.peer());
    let samples = run.time(1, || {
        let exposure = window.post(&[peer], NONE)?;
        let access = window.start(&[peer], NONE)?;
        access.put(peer, 0, &bytes)?;
        access.complete()?;
        Ok(exposure.wait()?)
    })?;
    finish(run, window, run.size, samples)
}

pub fn fence_lat(run: &Run<'_>) -> Result<Samples> {
    let ((window, bytes), peer) = (open(run)?, run.peer());
    let mut epoch = window.fence(NONE)?;
    let samples = run.time(1, || {
        epoch.put(peer, 0, &bytes)?;
        Ok(epoch.fence(NONE)?)
    })?;
    epoch.close()?;
    finish(run, window, run.size, samples)
}

pub fn lock_lat(run: &Run<'_>) -> Result<Samples> {
    let (window, bytes) = open(run)?;
    let samples = time_alone(run, 1, || {
        let lock = window.lock(Rank(1), LockKind::Exclusive, NONE)?;
        lock.put(Rank(1), 0, &bytes)?;
        lock.unlock()
    })?;
    finish(run, window, if run.leads() { 0 } else { run.size }, samples)
}
