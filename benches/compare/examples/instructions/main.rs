//! Counts the instructions of each step of each operation under Callgrind, leaving out the verbs provider's.
//!
//! PORTCULLIS_FABRIC chooses the fabric. Two ranks take turns, so no step ever waits, and the counts do not
//! depend on the machine's speed.

mod steps;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use portcullis::Settings;
use serde::Serialize;

#[derive(Parser)]
struct Options {
    /// Where Callgrind's files are kept.
    #[arg(required_unless_present = "inside")]
    folder: Option<PathBuf>,
    /// Print one JSON object for each row.
    #[arg(long)]
    json: bool,
    /// Also count UCX's steps, with this build of benches/ucx_steps.c.
    #[arg(long, value_name = "PROGRAM")]
    ucx: Option<PathBuf>,
    /// Also count those of our libfabric provider, with this build of benches/ofi_steps.c.
    #[arg(long, value_name = "PROGRAM")]
    libfabric: Option<PathBuf>,
    /// Run the steps. This is how the program calls itself under Callgrind.
    #[arg(long, hide = true)]
    inside: bool,
}

#[derive(Serialize)]
struct Row {
    step: String,
    fabric: String,
    instructions: u64,
    /// UCX's count for the same step.
    #[serde(skip_serializing_if = "Option::is_none")]
    ucx: Option<u64>,
    /// Ours, through libfabric.
    #[serde(skip_serializing_if = "Option::is_none")]
    libfabric: Option<u64>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let Some(folder) = options.folder else { return Ok(steps::run()?) };
    let fabric = Settings::from_env()?.fabric.context("set PORTCULLIS_FABRIC")?.to_string();
    fs::create_dir_all(&folder)?;
    let ours = count(&folder.join("callgrind"), (&std::env::current_exe()?, "*steps::"), "--inside")?;
    let count_in_c = |name: &str, program: Option<PathBuf>| {
        program.map(|program| count(&folder.join(name), (&program, "steps_"), &fabric)).transpose()
    };
    let others = [count_in_c("ucx", options.ucx)?, count_in_c("libfabric", options.libfabric)?];
    for (step, instructions) in ours {
        let [ucx, libfabric] = others
            .each_ref()
            .map(|rows| rows.iter().flatten().find(|(name, _)| *name == step).map(|&(_, count)| count));
        let row = Row { step, fabric: fabric.clone(), instructions, ucx, libfabric };
        if options.json {
            println!("{}", serde_json::to_string(&row)?);
        } else {
            let beside =
                |who, count: Option<u64>| count.map(|it| format!(" ({who}: {it})")).unwrap_or_default();
            println!(
                "{instructions:>6}  {}{}{}",
                row.step,
                beside("UCX", ucx),
                beside("libfabric", libfabric)
            );
        }
    }
    Ok(())
}

/// Runs a program that has the functions `counted` and `dump` in `module`, and returns the instructions of each step that it
/// names. Of a step that is dumped several times, the least counts.
fn count(file: &Path, (program, module): (&Path, &str), argument: &str) -> Result<Vec<(String, u64)>> {
    let file = file.display();
    let output = Command::new("valgrind")
        .args([
            "-q",
            "--tool=callgrind",
            "--compress-strings=no",
            "--compress-pos=no",
            "--dump-instr=yes",
            "--fair-sched=yes",
        ])
        .args([format!("--toggle-collect={module}counted"), format!("--dump-after={module}dump")])
        .arg(format!("--callgrind-out-file={file}"))
        .args([program.as_os_str(), argument.as_ref()])
        .output()
        .context("cannot run valgrind")?;
    ensure!(output.status.success(), "the steps failed: {}", String::from_utf8_lossy(&output.stderr));
    let (mut overhead, mut rows) = (None, Vec::<(String, u64)>::new());
    for (line, number) in String::from_utf8(output.stdout)?.lines().zip(1..) {
        let [steps, operations, name] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else {
            bail!("a step has no name")
        };
        let (steps, count) =
            (steps.parse::<u64>()?, own_instructions(&fs::read_to_string(format!("{file}.{number}"))?));
        // The first step does nothing, and shows what calling one costs.
        let overhead = *overhead.get_or_insert(count / steps);
        let each = (count - overhead * steps) / operations.parse::<u64>()?;
        match rows.last_mut() {
            Some((last, least)) if last == name => *least = each.min(*least),
            _ if name != "nothing" => rows.push((name.to_owned(), each)),
            _ => {}
        }
    }
    Ok(rows)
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
