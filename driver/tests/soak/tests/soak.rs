//! A taste of each leg of `make soak`.

use std::process::{Command, Output};

fn soak(arguments: &str) -> Output {
    Command::new(env!("CARGO_BIN_EXE_portcullis-soak")).args(arguments.split(' ')).output().unwrap()
}

/// Some of the jobs must finish, and some must lose a rank.
fn passes(arguments: &str) {
    let Output { status, stdout, stderr } = soak(arguments);
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
    let report = String::from_utf8(stdout).unwrap();
    assert!(!report.contains(" 0 jobs finished") && !report.contains(" 0 ended"), "{report}");
}

#[test]
fn simulated() {
    passes("sim --seeds 0..60");
}

#[test]
fn a_rank_that_is_overrun_in_every_recovery_still_gets_its_own_sends_out() {
    passes("sim --seeds 625..635");
}

#[test]
fn shm() {
    passes("shm --seeds 2..7");
}

#[test]
#[ignore = "needs a verbs device"]
fn verbs() {
    let Output { status, stderr, .. } = soak("verbs --seeds 0..2");
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
}

#[test]
fn a_hang_fails_the_run_and_prints_the_command_that_replays_it() {
    let Output { status, stderr, .. } = soak("shm --seeds 7..100 --timeout 1us");
    let complaint = String::from_utf8(stderr).unwrap();
    assert!(!status.success() && complaint.contains("a hang: no step in 1µs: rank"), "{complaint}");
    assert!(complaint.contains("portcullis-soak shm --seeds 7..8\n"), "{complaint}");
}
