//! `portcullis check`, under real launchers.

use std::process::{Command, Output, Stdio};

use serde_json::{Value, json};

use crate::portcullis;

const PORTCULLIS: &str = env!("CARGO_BIN_EXE_portcullis");

/// Far more than it needs, even on a crowded machine.
const CHECK: [&str; 5] = [PORTCULLIS, "check", "--json", "--timeout", "300"];

#[track_caller]
fn report(output: &Output) -> Value {
    let report = serde_json::Deserializer::from_slice(&output.stdout).into_iter().next();
    report.and_then(Result::ok).unwrap_or_else(|| panic!("{output:?}"))
}

/// Asserts that nothing failed, and returns each pair's fabric. Whether a pair is slow is the machine's business.
#[track_caller]
fn fabrics_of_sound(launcher: &mut Command, ranks: u32) -> Vec<Value> {
    let output = launcher.args(CHECK).stdin(Stdio::null()).output().unwrap();
    let report = report(&output);
    assert!(
        output.status.success() && report["verdict"] != "failed" && report["ranks"] == ranks,
        "{output:?}"
    );
    let operations = report["operations"].as_array().unwrap();
    assert!(operations.len() == 13 && operations.iter().all(|it| it["passed"] == ranks), "{report:#}");
    let pairs = report["pairs"].as_array().unwrap();
    for figure in ["latency_microseconds", "put_bytes_per_second", "get_bytes_per_second"] {
        assert!(pairs.iter().all(|pair| pair[figure].as_f64() > Some(0.0)), "{report:#}");
    }
    pairs.iter().map(|pair| pair["fabric"].clone()).collect()
}

#[test]
fn every_launcher_runs_it_on_shared_memory() {
    for (launcher, ranks) in [
        (&*format!("{PORTCULLIS} run"), 5),
        ("mpiexec.hydra -iface lo -hosts 127.0.0.1", 2),
        ("mpirun.openmpi --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo", 3),
    ] {
        let mut command = Command::new("env");
        command.arg("PORTCULLIS_FABRIC=shm").args(launcher.split(' ')).args(["-n", &ranks.to_string()]);
        assert_eq!(fabrics_of_sound(&mut command, ranks), ["shm"]);
    }
}

#[test]
fn with_no_launcher_it_checks_one_rank_and_keeps_the_secret() {
    let output = portcullis().arg("check").env("PORTCULLIS_SECRET", "hunter2").output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.contains("Passed in") && !text.contains("hunter2"), "{output:?}");
}

#[test]
#[ignore = "needs a verbs device"]
fn it_passes_on_verbs() {
    assert_eq!(fabrics_of_sound(portcullis().args(["run", "-n", "2", "--fabric", "verbs"]), 2), ["verbs"]);
}

#[test]
#[ignore = "boots two guests"]
fn two_guests_are_measured_within_and_between() {
    let mut vm = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/vm"));
    assert_eq!(fabrics_of_sound(vm.args(["--ranks", "4"]), 4), ["shm", "verbs", "shm"]);
}

#[test]
#[ignore = "boots two guests"]
fn two_guests_are_told_which_of_their_rails_leads_nowhere() {
    let script = "rdma link add rxe1 type rxe netdev eth1; ip link add cut0 type dummy; ip link set cut0 up
        ip address add 203.0.113.$((PMI_RANK + 1))/24 dev cut0; rdma link add rxe2 type rxe netdev cut0; exec \"$@\"";
    let mut vm = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/vm"));
    let output = vm
        .args(["--ranks", "2", "sh", "-c", script, "sh"])
        .args(CHECK)
        .stdin(Stdio::null())
        .output()
        .unwrap();
    let report = report(&output);
    let (rails, others) = report["operations"].as_array().unwrap().split_last().unwrap();
    assert!(others.iter().all(|it| it["passed"] == 2) && rails["failed"] == 2, "{report:#}");
    let text = rails["failures"][0]["text"].as_str().unwrap();
    assert!(text.starts_with("rank 1 is not reached from rxe2:1: ") && text.contains("no path"), "{text}");
}

#[test]
fn it_passes_over_tcp() {
    let mut command = portcullis();
    command.env("PORTCULLIS_ADDRESS", "lo").args(["run", "-n", "3", "--fabric", "tcp"]);
    assert_eq!(fabrics_of_sound(&mut command, 3), ["tcp"]);
}

/// Runs the check as ranks 0 and 1, and a shell command as rank 2. It has this program for `$1`.
fn beside(third: &str, seconds: u32) -> Output {
    let script = format!("[ $PMI_RANK = 2 ] && exec {third}; exec \"$0\" check --json --timeout {seconds}");
    let mut command = portcullis();
    command.args(["run", "-n", "3", "--fabric", "shm", "sh", "-c", &script, PORTCULLIS]);
    command.arg(std::env::current_exe().unwrap()).output().unwrap()
}

#[test]
fn a_rank_that_takes_no_part_is_named_and_the_job_ends() {
    let output = beside("\"$1\" --exact --ignored parts::idle_rank >&2", 8);
    let report = report(&output);
    assert_eq!((output.status.code(), &report["verdict"]), (Some(1), &json!("failed")));
    assert_eq!(report["silent"], json!([2]));
    assert!(report["operations"][0]["failures"].to_string().contains("waits for rank 2"), "{report:#}");
}

#[test]
fn a_rank_that_never_joins_is_no_hang() {
    let output = beside("sleep 600", 1);
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && complaint.contains("not every rank has started"), "{output:?}");
}
