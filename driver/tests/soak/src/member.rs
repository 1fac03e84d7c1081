//! One rank's part in a job: rounds in which every layer has work in flight at once.

use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result};
use fastrand::Rng;
use portcullis::message::{Messenger, Tag};
use portcullis::portals::Failure;
use portcullis::{ErrorKind, Job, Rank, Settings};

use crate::faults::{Saboteur, compute};
use crate::plan::{Leg, Plan};
use crate::transfers::Port;
use crate::{collectives, messages, watchdog, windows};

/// How a rank may end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Finished,
    /// A call failed, as the planned blow allows, and the rank left.
    LostAPeer,
}

/// One rank in one round.
pub struct Member<'a> {
    pub plan: &'a Plan,
    pub job: &'a Job,
    pub rank: Rank,
    pub round: u32,
    saboteur: Option<Mutex<Saboteur<'a>>>,
    pace: Mutex<Rng>,
    /// Told what the rank is about to do, for the report of a hang.
    report: &'a (dyn Fn(String) + Sync),
}

pub fn take_part(plan: &Plan, report: &(dyn Fn(String) + Sync)) -> Result<Ending> {
    let mut settings = Settings::from_env()?;
    settings.progress = plan.progress;
    let mut round = 0;
    let Err(error) = run_rounds(plan, &settings, &mut round, report) else { return Ok(Ending::Finished) };
    let kind = error.downcast_ref().map(portcullis::Error::kind);
    let is_loss = matches!(kind, Some(ErrorKind::PeerFailed | ErrorKind::Device))
        || matches!(error.downcast_ref(), Some(Failure::Undeliverable | Failure::Dropped));
    report(format!("has left after: {error:#}"));
    if is_loss && plan.may_fail_in(round) { Ok(Ending::LostAPeer) } else { Err(error) }
}

fn run_rounds(
    plan: &Plan,
    settings: &Settings,
    round: &mut u32,
    report: &(dyn Fn(String) + Sync),
) -> Result<()> {
    report("joins".into());
    let job = &Job::join_with(settings)?;
    let (rank, messenger, port) =
        (job.rank(), Messenger::with_options(job, plan.messages)?, Port::open(job)?);
    if plan.is_short_of_memlock {
        connect_to_everyone(plan, &messenger)?;
    }
    let (saboteur, pace) =
        (Saboteur::choose(plan, job)?.map(Mutex::new), Mutex::new(plan.random(("pace", rank))));
    let mut member = Member { plan, job, rank, round: 0, saboteur, pace, report };
    for number in 0..plan.rounds {
        (*round, member.round) = (number, number);
        let outcome = member.play_round(&messenger, &port);
        // Closing waits a whole time-out for sends that nobody will receive, which only virtual time affords.
        if outcome.is_err() && plan.leg != Leg::Sim {
            job.node().abort();
        }
        outcome.with_context(|| format!("rank {rank}, in round {number}"))?;
    }
    // Nobody leaves while the saboteur may yet signal it.
    member.stage("the last barrier", || Ok(job.barrier()?))?;
    report("leaves".into());
    Ok(())
}

/// A connection cannot be made without pinning.
fn connect_to_everyone(plan: &Plan, messenger: &Messenger) -> Result<()> {
    let start = |rank| messenger.start_send(vec![0_u8], rank, Tag(0));
    let mut sends = plan.everyone().map(start).collect::<Result<Vec<_>, _>>()?;
    plan.everyone().try_for_each(|rank| messenger.receive(&mut [0_u8], rank, Tag(0)).map(drop))?;
    Ok(portcullis::message::wait_all(&mut sends, None)?)
}

impl Member<'_> {
    fn play_round(&self, messenger: &Messenger, port: &Port) -> Result<()> {
        let broadcasts = std::thread::scope(|scope| {
            let flood = self.stage("starting a flood", || messages::Flood::start(self, messenger))?;
            let (flood, thread) = match self.plan.is_threaded {
                true => (None, Some(scope.spawn(|| flood.finish(self).map_err(|error| self.give_up(error))))),
                false => (Some(flood), None),
            };
            let broadcasts = self.use_the_other_layers(port).map_err(|error| self.give_up(error))?;
            self.stage("receiving a flood", || {
                flood.map_or(Ok(()), |flood| flood.finish(self))?;
                thread.map_or(Ok(()), |thread| thread.join().expect("the flood's thread ends"))
            })?;
            anyhow::Ok(broadcasts)
        })?;
        self.stage("passing a message round", || messages::pass_round(self, messenger))?;
        self.stage("the round's barrier", || Ok(self.job.barrier()?))?;
        self.stage("receiving broadcasts", || broadcasts.finish(self))
    }

    fn use_the_other_layers(&self, port: &Port) -> Result<collectives::Broadcasts> {
        let broadcasts = self.stage("broadcasting", || collectives::Broadcasts::start(self))?;
        let transfers = self.stage("starting transfers", || port.start(self))?;
        let started = self.stage("collectives", || collectives::start(self))?;
        if self.plan.has_windows {
            self.stage("a window", || windows::use_one(self))?;
        }
        self.stage("finishing transfers", || transfers.finish(self))?;
        self.stage("finishing collectives", || started.into_iter().try_for_each(|finish| finish()))?;
        Ok(broadcasts)
    }

    /// The other thread would wait for ever, and the error with it.
    fn give_up(&self, error: anyhow::Error) -> anyhow::Error {
        if self.plan.is_threaded {
            eprintln!("rank {}, in round {}: {error:#}", self.rank, self.round);
            self.job.node().abort();
        }
        error
    }

    fn stage<T>(&self, name: &'static str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        (self.report)(format!("is in round {}, at {name}", self.round));
        watchdog::step();
        work().context(name)
    }

    /// Called between operations. It is where faults happen, and where ranks fall out of step.
    pub fn step(&self) -> Result<()> {
        watchdog::step();
        let mut pace = self.pace.lock().unwrap();
        // A real pause is long enough for the helper thread to take over, and for peers to sleep.
        let (odds, longest) = if self.plan.leg == Leg::Sim { (10, 300) } else { (100, 6000) };
        let pause = (pace.u8(..odds) == 0).then(|| pace.u64(..longest) >> pace.u32(..6));
        drop(pace);
        if let Some(microseconds) = pause {
            compute(Duration::from_micros(microseconds));
        }
        self.saboteur.as_ref().map_or(Ok(()), |saboteur| saboteur.lock().unwrap().step(self.round))
    }

    /// Random numbers that are the same on every rank that gives the same `subject` in this round.
    pub fn random(&self, subject: impl std::hash::Hash) -> Rng {
        self.plan.random((self.round, subject))
    }
}
