//! What long lists cost. Each of these is compared with itself at another `--depth`.

use anyhow::{Result, ensure};
use portcullis::Buffer;
use portcullis::portals::{Action, Count, EntryOptions, MatchEntry};

use crate::run::{Run, Samples};
use crate::transfers::{End, Tally};

/// The bits that every entry here ignores, as an MPI receive ignores its protocol bits.
const IGNORED: u64 = 0xf << 60;

/// The match bits of what waits and never matches.
fn idle_bits(run: &Run<'_>) -> impl Iterator<Item = u64> {
    100..100 + run.depth as u64
}

/// A ping-pong in which each put finds an entry that was appended for it.
fn ping_pong_once_each(run: &Run<'_>, mut end: End) -> Result<Samples> {
    let entry =
        MatchEntry::new(&end.inbox).matching(1, IGNORED).source(run.peer()).with(EntryOptions::USE_ONCE);
    let (entry, leads) = (entry.counting(end.arrivals.counter), run.leads());
    end.interface.append(end.put.portal, entry.clone())?;
    let samples = run.time(2, || {
        end.interface.append(end.put.portal, entry.clone())?;
        end.ping_pong(leads)
    })?;
    end.finish(run, true, samples)
}

pub fn match_lat(run: &Run<'_>) -> Result<Samples> {
    let end = End::closed(run)?;
    for bits in idle_bits(run) {
        end.interface.append(
            end.put.portal,
            MatchEntry::new(&Buffer::empty()).matching(bits, IGNORED).source(run.peer()),
        )?;
    }
    ping_pong_once_each(run, end)
}

pub fn unexpected_lat(run: &Run<'_>) -> Result<Samples> {
    let end = End::closed(run)?;
    let mut kept = Tally::new(&end.interface)?;
    let catch_all = MatchEntry::new(&Buffer::empty()).matching(0, u64::MAX).overflow().counting(kept.counter);
    end.interface.append(end.put.portal, catch_all)?;
    run.job.barrier()?;
    idle_bits(run).try_for_each(|bits| end.interface.put(&end.put.matching(bits)))?;
    kept.wait(&end.interface, run.depth)?;
    ping_pong_once_each(run, end)
}

pub fn entry_cost(run: &Run<'_>) -> Result<Samples> {
    ensure!(run.depth > 0, "it needs a --depth of at least 1");
    let (End { interface, put, inbox, .. }, mut handles) = (End::closed(run)?, Vec::with_capacity(run.depth));
    run.time(run.depth, || {
        for bits in idle_bits(run) {
            handles.push(interface.append(put.portal, MatchEntry::new(&inbox).matching(bits, IGNORED))?);
        }
        Ok(handles.drain(..).try_for_each(|handle| interface.unlink(handle))?)
    })
}

pub fn trigger_cost(run: &Run<'_>) -> Result<Samples> {
    ensure!(run.depth > 0, "it needs a --depth of at least 1");
    let End { interface, arrivals: cause, acks: mut effect, .. } = End::closed(run)?;
    let (depth, add_one) = (run.depth as u64, Action::Increment(effect.counter, Count::successes(1)));
    run.time(run.depth, || {
        (1..=depth)
            .try_for_each(|ahead| interface.trigger(cause.counter, effect.seen + ahead, add_one.clone()))?;
        interface.increment(cause.counter, Count::successes(depth))?;
        effect.wait(&interface, run.depth)
    })
}
