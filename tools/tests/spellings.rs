//! The commands take their options as people type them.

use std::process::{Command, Output};

fn portcullis(arguments: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_portcullis"));
    command.args(arguments.split(' ')).env("PORTCULLIS_FABRIC", "shm").output().unwrap()
}

#[test]
fn a_fabric_is_named_in_any_case_and_overrides_the_environment() {
    for (typed, meant) in [("VERBS", "verbs"), ("rdma", "verbs"), ("Auto", "auto"), ("default", "auto")] {
        let output = portcullis(&format!("run -np 1 --fabric {typed} printenv PORTCULLIS_FABRIC"));
        assert_eq!(output.stdout.trim_ascii(), meant.as_bytes(), "{output:?}");
    }
}

#[test]
fn times_have_units_and_names_have_no_case() {
    for arguments in
        ["run --np 1 --grace 500ms true", "check --timeout 2m", "sim BARRIER -n 2 --adapter RoCE"]
    {
        let output = portcullis(arguments);
        assert!(output.status.success(), "{output:?}");
    }
    let refusal = portcullis("check --timeout soon").stderr;
    assert!(String::from_utf8_lossy(&refusal).contains("such as 30, 30s or 2m"));
}
