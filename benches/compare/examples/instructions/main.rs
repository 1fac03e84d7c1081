//! Counts the instructions of each step of each operation under Callgrind, leaving out the verbs provider's.
//!
//! ```text
//! instructions FOLDER      keeps Callgrind's files there; PORTCULLIS_FABRIC chooses the fabric
//! ```
//!
//! Two ranks take turns, so no step ever waits, and the counts do not depend on the machine's speed.

mod steps;

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

/// The argument with which the program runs itself under Callgrind.
const INSIDE: &str = "--inside";

fn main() -> Result<()> {
    let argument = std::env::args_os().nth(1).context("give a folder for Callgrind's files")?;
    if argument == INSIDE {
        return Ok(steps::run()?);
    }
    fs::create_dir_all(&argument)?;
    let file = Path::new(&argument).join("callgrind").display().to_string();
    let output = Command::new("valgrind")
        .args(["-q", "--tool=callgrind", "--compress-strings=no", "--compress-pos=no", "--dump-instr=yes"])
        .args(["--toggle-collect=*steps::counted", "--dump-after=*steps::dump", "--fair-sched=yes"])
        .arg(format!("--callgrind-out-file={file}"))
        .args([std::env::current_exe()?.as_os_str(), INSIDE.as_ref()])
        .output()
        .context("cannot run valgrind")?;
    ensure!(output.status.success(), "the steps failed: {}", String::from_utf8_lossy(&output.stderr));
    let mut overhead = None;
    for (line, number) in String::from_utf8(output.stdout)?.lines().zip(1..) {
        let [steps, operations, name] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else {
            bail!("a step has no name")
        };
        let (steps, count) =
            (steps.parse::<u64>()?, own_instructions(&fs::read_to_string(format!("{file}.{number}"))?));
        // The first step does nothing, and shows what calling one costs.
        let overhead = *overhead.get_or_insert(count / steps);
        if number > 1 {
            println!("{:>6}  {name}", (count - overhead * steps) / operations.parse::<u64>()?);
        }
    }
    Ok(())
}

/// What a profile counts, less the calls into rdma-core.
fn own_instructions(profile: &str) -> u64 {
    let is_provider = |object: &str| object.contains("ibverbs") || object.contains("-rdmav");
    let (mut total, mut providers) = (0, 0);
    let (mut in_provider, mut calls_provider, mut is_call) = (false, false, false);
    for line in profile.lines() {
        match line.split_once('=') {
            Some(("ob", object)) => in_provider = is_provider(object),
            Some(("cob", object)) => calls_provider = is_provider(object),
            Some(("calls", _)) => is_call = true,
            _ if line.starts_with("0x") => {
                let cost = line.split(' ').nth(2).and_then(|cost| cost.parse().ok()).unwrap_or(0);
                if !std::mem::take(&mut is_call) {
                    total += cost;
                } else if std::mem::take(&mut calls_provider) && !in_provider {
                    providers += cost;
                }
            }
            _ => {}
        }
    }
    total - providers
}
