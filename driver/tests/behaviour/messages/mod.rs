//! Tagged messages.

mod basics;
mod closing;
mod dropping;
mod flood;
mod model;
mod rendezvous;
mod requests;
mod scopes;
mod stalls;

use std::time::Duration;

use portcullis::message::{Messenger, Options};
use portcullis::{Job, Rank, Result};

use crate::harness::{Fabric, compute};

const FIRST: Rank = Rank(0);
const SECOND: Rank = Rank(1);

/// Room for 16 headers, or eight eager messages of the longest size, 512 bytes.
fn tiny(shares: bool) -> impl Fn(&mut Options) + Sync {
    move |options| {
        (options.overflow_size, options.fragment_size) = (4096, 1024);
        (options.send_slots, options.shares) = (4, shares);
    }
}

fn messenger_with(job: &Job, change: impl Fn(&mut Options)) -> Result<Messenger> {
    let mut options = Options::new(job.node().settings());
    change(&mut options);
    Messenger::with_options(job, options)
}

/// Runs `body` on each rank, and keeps every messenger until the last rank has finished.
fn run<T: Send>(
    fabric: Fabric,
    ranks: u32,
    change: impl Fn(&mut Options) + Sync,
    body: impl Fn(&Job, &Messenger) -> Result<T> + Sync,
) -> Vec<T> {
    fabric.run_with(ranks, &fabric.settings(), |job| {
        let messenger = messenger_with(job, &change)?;
        let value = body(job, &messenger)?;
        job.barrier().map(|()| value)
    })
}

/// Stays out of the protocols' way until `is_so`.
#[track_caller]
fn compute_until(mut is_so: impl FnMut() -> bool) {
    let step = Duration::from_micros(200);
    let is_reached = (0..crate::harness::TIMEOUT.as_micros() / step.as_micros()).any(|_| {
        compute(step);
        is_so()
    });
    assert!(is_reached, "it never came about");
}
