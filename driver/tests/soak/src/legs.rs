//! Runs one job after another, in the simulator or as processes, and says how to replay one that fails.

use std::ffi::OsString;
use std::ops::Range;
use std::process::{Command, ExitCode, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use portcullis::sim::{Pose, World};
use portcullis_tools::{Fabric, Launch};

use crate::member::{Ending, take_part};
use crate::plan::{Leg, Plan};
use crate::{Options, watchdog};

/// A simulated job takes some time-outs at most. One that goes on beyond this polls for ever.
const VIRTUAL_LIMIT: Duration = Duration::from_secs(3000);

const BETWEEN_REPORTS: Duration = Duration::from_secs(60);

pub fn run(options: &Options, seeds: Range<u64>) -> Result<ExitCode> {
    let (start, mut reports) = (Instant::now(), 1);
    let (mut whole, mut struck, mut failed) = (0, 0, 0);
    let report = |whole, struck, failed| {
        let (leg, seconds) = (options.leg, start.elapsed().as_secs());
        println!(
            "{leg}: in {seconds} s, {whole} jobs finished, {struck} ended on a planned fault, {failed} failed"
        );
    };
    if options.leg == Leg::Sim {
        watchdog::start(options.timeout);
    }
    for seed in seeds {
        let plan = Plan::new(options.leg, seed);
        match if plan.leg == Leg::Sim { simulate(&plan) } else { spawn(options, &plan) } {
            Ok(Ending::Finished) => whole += 1,
            Ok(Ending::LostAPeer) => struck += 1,
            Err(error) => {
                eprintln!("seed {seed} failed: {error:#}\n{}\n", replay(&plan));
                failed += 1;
            }
        }
        if failed > 0 && !options.keep_going || options.time.is_some_and(|time| start.elapsed() >= time) {
            break;
        }
        if start.elapsed() > BETWEEN_REPORTS * reports {
            reports += 1;
            report(whole, struck, failed);
        }
    }
    report(whole, struck, failed);
    Ok(ExitCode::from(u8::from(failed > 0)))
}

fn replay(plan: &Plan) -> String {
    let (program, Plan { leg, seed, .. }) = (std::env::args().next().unwrap_or_default(), plan);
    format!("{plan:?}\nto replay it: {program} {leg} --seeds {seed}..{}", seed + 1)
}

fn simulate(plan: &Plan) -> Result<Ending> {
    watchdog::set_last_words(replay(plan));
    let pose = Pose::named(plan.adapter).expect("the plan chose from the catalogue");
    let mut world = World::new(plan.ranks, plan.seed)
        .with_ranks_per_host(plan.ranks_per_host)
        .with_rails(plan.rails)
        .with_pose(pose);
    world.time_limit = VIRTUAL_LIMIT;
    let (stages, first_error) = (Mutex::new(vec![String::new(); plan.ranks as usize]), Mutex::new(None));
    let outcome = world.run(|process| {
        let rank = process.rank();
        let report = |stage| stages.lock().unwrap()[rank as usize] = format!("\n  rank {rank} {stage}");
        take_part(plan, &report).map_err(|error| _ = first_error.lock().unwrap().get_or_insert(error))
    });
    let stages = stages.into_inner()?.concat();
    if let Some(error) = first_error.into_inner()? {
        return Err(anyhow!("{error:#}{stages}"));
    }
    let ranks = outcome.map_err(|failure| anyhow!("{failure}{stages}"))?.ranks;
    let pinning = ranks.iter().position(|rank| rank.value.is_some() && rank.counts.pinned_bytes > 0);
    ensure!(pinning.is_none(), "rank {pinning:?} has left memory pinned");
    let is_whole = ranks.iter().all(|rank| rank.value == Some(Ok(Ending::Finished)));
    let is_explained = plan.doom.is_some() || stages.contains("during an atomic operation");
    ensure!(is_whole || is_explained, "a peer was lost, though no atomic was in doubt{stages}");
    Ok(if is_whole { Ending::Finished } else { Ending::LostAPeer })
}

fn arguments(options: &Options, seed: u64, role: &str) -> Vec<OsString> {
    let timeout = options.timeout.as_nanos();
    let line = format!("{} --seeds {seed}..{} --timeout {timeout}ns --role {role}", options.leg, seed + 1);
    line.split(' ').map(OsString::from).collect()
}

/// A launcher's status is its first failed rank's, so each rank prints how it ended.
fn spawn(options: &Options, plan: &Plan) -> Result<Ending> {
    let mut launcher = Command::new(std::env::current_exe()?);
    let output = launcher.args(arguments(options, plan.seed, "launcher")).stdin(Stdio::null()).output()?;
    let endings = String::from_utf8_lossy(&output.stdout);
    let count = |ending: Ending| endings.lines().filter(|line| *line == format!("{ending:?}")).count() as u32;
    if count(Ending::Finished) == plan.ranks && output.status.success() {
        return Ok(Ending::Finished);
    }
    let survivors = count(Ending::Finished) + count(Ending::LostAPeer);
    let was_killed = plan.doom.is_some() && output.status.code() == Some(128 + nix::libc::SIGKILL);
    ensure!(
        was_killed && survivors == plan.ranks - 1,
        "\n{}",
        String::from_utf8_lossy(&output.stderr).trim_end()
    );
    Ok(Ending::LostAPeer)
}

pub fn launch(options: &Options, seed: u64) -> Result<ExitCode> {
    let plan = Plan::new(options.leg, seed);
    let mut launch = Launch::new(plan.ranks, std::env::current_exe()?);
    launch.arguments = arguments(options, seed, "rank");
    launch.fabric = Some(if plan.leg == Leg::Verbs { Fabric::Verbs } else { Fabric::Shm });
    (launch.cores, launch.keep_going) = (None, true);
    Ok(launch.run()?.into())
}

pub fn be_a_rank(options: &Options, seed: u64) -> Result<ExitCode> {
    let rank = std::env::var("PMI_RANK")?;
    let report = |stage| watchdog::set_last_words(format!("rank {rank} {stage}"));
    report("starts".into());
    watchdog::start(options.timeout);
    println!("{:?}", take_part(&Plan::new(options.leg, seed), &report)?);
    Ok(ExitCode::SUCCESS)
}
