//! `portcullis check`: is this fabric to be trusted, and if not, what is broken?
//!
//! Each rank measures its [`links`] and then verifies every kind of operation in [`steps`], with the
//! few partners that the [`plan`] gives it. That runs in a thread of its own, which may never come
//! back from a broken fabric. The main thread waits for it only so long, and then broadcasts what has
//! been [found](findings), for broadcasts find their way around the dead. Rank 0 prints the [`report`].

mod findings;
mod links;
mod origin;
mod plan;
mod rails;
mod report;
mod steps;
#[cfg(test)]
mod tests;
mod text;

use std::process::ExitCode;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use portcullis::portals::Interface;
use portcullis::{ErrorKind, Job, Rank, Settings};

use self::findings::{Finding, Findings, Host};
use self::origin::Clock;
use self::plan::Plan;
use self::report::Report;

/// The tags of the broadcasts: a rank's findings, and rank 0's word on whether the check has failed.
const FINDINGS: u32 = 1;
const VERDICT: u32 = 2;

/// How long the launcher gets to pass the report on, before it is asked to end the job.
const TIME_TO_FORWARD: Duration = Duration::from_millis(500);

/// Verify every kind of operation between the ranks of a job, and measure its links
///
/// Start it as the program of a job, with any launcher: `srun --mpi=pmix portcullis check`. Rank 0
/// prints a report that can be attached to a bug. The exit status is 1 if anything failed.
#[derive(Debug, clap::Args)]
pub struct Check {
    /// Print one JSON object
    #[arg(long)]
    json: bool,

    /// How long the ranks may take to join, and then how long the check may take
    #[arg(long, value_name = "SECONDS", default_value = "55", value_parser = super::time(1))]
    timeout: Duration,
}

impl Check {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let limit = self.timeout;
        let job = join(limit).map_err(findings::with_problems_of_host)?;
        let (start, plan) = (Instant::now(), Plan::new(job.processes()));
        let until = |share: f64| limit.mul_f64(share).saturating_sub(start.elapsed());

        // A partner that is late may need this rank's entries after its own thread has given up.
        let interface = job.interface()?;
        let (found, finds) = mpsc::channel();
        let worker = std::thread::spawn({
            let (job, interface, plan) = (job.clone(), interface.clone(), plan.clone());
            move || {
                let clock = Clock::new(&job, limit, Box::new(move || start.elapsed()));
                let tell = |finding| drop(found.send(finding));
                plan.host_led_by(job.rank())
                    .into_iter()
                    .for_each(|it| tell(Finding::Host(Host::new(&job, it))));
                examine(&Examiner {
                    job: &job,
                    interface: &interface,
                    plan: &plan,
                    clock: &clock,
                    tell: &tell,
                });
            }
        });
        let mut own = Findings::default();
        let is_stuck = loop {
            match finds.recv_timeout(until(0.8)) {
                Ok(finding) => own.add(finding),
                Err(cause) => break cause == RecvTimeoutError::Timeout,
            }
        };
        if is_stuck {
            own.cut_short(format!("it did not end in time: {}", job.node().waits().join("; ")));
        } else if worker.join().is_err() {
            own.cut_short("the check itself panicked".into());
        }

        drop(job.start_tagged_broadcast(FINDINGS, &serde_json::to_vec(&own)?)?);
        if job.rank() != Rank(0) {
            return Ok(await_verdict(&job, &own, || until(1.0)));
        }
        let report = Report::new(&job, &plan, gather(&job, own, || until(0.9)), start.elapsed());
        super::print_report(&report, self.json)?;
        drop(job.start_tagged_broadcast(VERDICT, &[report.has_failed().into()])?);
        if report.has_failed() {
            // Only the launcher can end ranks that are stopped or cut off.
            std::thread::sleep(TIME_TO_FORWARD);
            job.abort(1, "the check has failed");
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Stays until rank 0 has printed the report, for a launcher ends all ranks when one fails.
fn await_verdict(job: &Job, own: &Findings, left: impl Fn() -> Duration) -> ExitCode {
    match receive(job, VERDICT, left) {
        Some(verdict) if verdict.payload == [0] => return ExitCode::SUCCESS,
        Some(_) => std::thread::sleep(4 * TIME_TO_FORWARD),
        None => {
            let failures: String = own.failures().map(|failure| format!("\n  {failure}")).collect();
            eprintln!("portcullis: rank {} has lost touch with rank 0{failures}", job.rank());
        }
    }
    // Leaving in good order would wait for ranks that do not answer.
    std::process::exit(1)
}

/// A link that is down is a finding, and is not waited for.
fn join_impatiently() -> portcullis::Result<Job> {
    let mut settings = Settings::from_env()?;
    settings.outage = Duration::ZERO;
    Job::join_with(&settings)
}

/// Joins the job, and gives up long before the library would.
fn join(limit: Duration) -> anyhow::Result<Job> {
    let (joined, outcome) = mpsc::channel();
    std::thread::spawn(move || joined.send(join_impatiently()));
    let late = || anyhow!("not every rank has started and connected within {} s", limit.as_secs());
    outcome.recv_timeout(limit).map_err(|_| late()).and_then(|job| Ok(job?)).context("cannot join the job")
}

/// What one rank needs for its part in the check.
struct Examiner<'a> {
    job: &'a Job,
    interface: &'a Interface,
    plan: &'a Plan,
    clock: &'a Clock,
    tell: &'a dyn Fn(Finding),
}

fn examine(examiner: &Examiner<'_>) {
    if let Err(cause) = links::measure(examiner).and_then(|()| steps::run(examiner)) {
        (examiner.tell)(Finding::Failed(format!("{cause:#}")));
    }
}

/// Each rank's findings, if they come in time.
fn gather(job: &Job, own: Findings, left: impl Fn() -> Duration) -> Vec<Option<Findings>> {
    let mut all: Vec<_> = std::iter::once(Some(own)).chain((1..job.size()).map(|_| None)).collect();
    for broadcast in std::iter::from_fn(|| receive(job, FINDINGS, &left)).take(all.len()) {
        if let Some(place @ None) = all.get_mut(broadcast.origin.0 as usize) {
            *place = serde_json::from_slice(&broadcast.payload).ok();
        }
    }
    all
}

/// The next broadcast with this tag. A death that it meets is some other rank's business.
fn receive(job: &Job, tag: u32, left: impl Fn() -> Duration) -> Option<portcullis::Broadcast> {
    loop {
        match job.start_receive_broadcast(tag).wait_timeout(left()) {
            Err(cause) if cause.kind() == ErrorKind::PeerFailed && !left().is_zero() => {}
            outcome => return outcome.ok(),
        }
    }
}
