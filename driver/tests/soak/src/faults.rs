//! What the saboteur does between its own steps, while the others are wherever they happen to be.

use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use portcullis::sim::{Cable, Process, Status};
use portcullis::{Job, Rank};

use crate::plan::{Blow, Doom, Plan};

/// So many outages of a link, of up to a second each, still fit within the time-out.
const MOST_OUTAGES: u32 = 3;

/// So many longer ones, end to end, still fit within the wait for a path.
const MOST_BREAKS: u32 = 6;

/// Keeps a rank away from the library, on the real or the virtual clock.
pub fn compute(time: Duration) {
    Process::current().map_or_else(|| std::thread::sleep(time), |process| process.spend(time));
}

pub struct Saboteur<'a> {
    plan: &'a Plan,
    random: Rng,
    pids: Vec<Pid>,
    /// The doom, until it has come. Its steps count down.
    doom: Option<Doom>,
    outages: u32,
    breaks: u32,
}

impl<'a> Saboteur<'a> {
    /// Every rank calls this, and one gets the part.
    pub fn choose(plan: &'a Plan, job: &Job) -> Result<Option<Self>> {
        let pids = job.world().allgather(&Pid::this().as_raw().to_ne_bytes())?;
        let pid = |bytes: Vec<u8>| Ok(Pid::from_raw(i32::from_ne_bytes(bytes[..].try_into()?)));
        let pids = pids.into_iter().map(pid).collect::<Result<_>>()?;
        let random = plan.random("faults");
        Ok((job.rank() == plan.saboteur).then_some(Self {
            plan,
            random,
            pids,
            doom: plan.doom,
            outages: 0,
            breaks: 0,
        }))
    }

    pub fn step(&mut self, round: u32) -> Result<()> {
        if let Some(doom) = self.doom.as_mut().filter(|doom| round >= doom.round) {
            doom.step = doom.step.saturating_sub(1);
        }
        if let Some(doom) = self.doom.take_if(|doom| round >= doom.round && doom.step == 0) {
            return self.strike(doom);
        }
        if self.plan.has_outages && self.breaks < MOST_BREAKS && self.random.u8(..25) == 0 {
            self.breaks += 1;
            self.break_a_link();
        }
        if self.random.u8(..40) > 0 {
            return Ok(());
        }
        let rank = Rank(self.random.u32(..self.plan.ranks));
        match Process::current() {
            Some(process) => self.trouble(&process.other(rank.0)),
            // After a blow, ranks exit, and their pids are no longer theirs.
            None if rank == self.plan.saboteur || self.doom.is_none() && self.plan.doom.is_some() => {}
            None => self.pause(self.pids[rank.0 as usize])?,
        }
        Ok(())
    }

    fn strike(&mut self, Doom { blow, victim, .. }: Doom) -> Result<()> {
        let Some(process) = Process::current() else {
            return Ok(kill(self.pids[victim.0 as usize], Signal::SIGKILL)?);
        };
        let (victim, after) = (process.other(victim.0), self.random.u64(..20));
        match blow {
            Blow::Kill => victim.kill(),
            Blow::CutOff => victim.cut_off(),
            Blow::FailRequest => victim.adapter().fail_request(after, Status::REMOTE_ACCESS),
            Blow::FailPosts => victim.adapter().fail_posts(after, nix::libc::EINVAL),
        }
        Ok(())
    }

    /// Makes a link fail now, or at a later step of whatever is going on, which may be its repair.
    fn break_a_link(&mut self) {
        let victim =
            Process::current().expect("only simulated links break").other(self.random.u32(..self.plan.ranks));
        let (rail, time) =
            (self.random.u8(..self.plan.rails), Duration::from_millis(self.random.u64(5_000..30_000)));
        match self.random.u8(..4) {
            0 => victim.cut(Cable::Rail(rail), Some(time)),
            1 => (0..self.plan.rails)
                .map(Cable::Rail)
                .chain([Cable::SideChannel])
                .for_each(|it| victim.cut(it, Some(time))),
            2 => victim.cut(Cable::SideChannel, Some(time)),
            _ => {}
        }
        if self.random.bool() && self.plan.doom.is_none() {
            victim.adapters()[usize::from(rail)].fail_request(self.random.u64(..30), Status::LOCAL_OPERATION);
        }
        if self.random.bool() {
            victim.cut_after_records(self.random.u32(..12), Duration::from_secs(11));
        }
    }

    /// Stops a process as a debugger would. That also interrupts its system calls.
    fn pause(&mut self, pid: Pid) -> Result<()> {
        kill(pid, Signal::SIGSTOP)?;
        compute(self.time_up_to(20_000));
        Ok(kill(pid, Signal::SIGCONT)?)
    }

    /// Gives a simulated adapter trouble that the job must get over.
    fn trouble(&mut self, process: &Process) {
        let (adapter, has_struck) = (process.adapter(), self.doom.is_none() && self.plan.doom.is_some());
        if self.plan.is_short_of_memlock {
            adapter.set_memlock((self.random.u8(..4) > 0).then_some(0));
        } else if self.outages < MOST_OUTAGES && !has_struck && !self.plan.has_outages && self.random.bool() {
            self.outages += 1;
            adapter.set_silent(true);
            compute(self.time_up_to(1_000_000));
            adapter.set_silent(false);
        } else {
            adapter.set_delay(self.time_up_to(500));
        }
    }

    fn time_up_to(&mut self, microseconds: u64) -> Duration {
        Duration::from_micros(self.random.u64(..microseconds) >> self.random.u32(..10))
    }
}
