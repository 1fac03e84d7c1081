//! `portcullis info`, on whatever host the tests run on, and on soft-RoCE.

use std::process::Command;

use serde_json::{Value, json};

/// Runs `portcullis info` at the end of a shell command, which has `portcullis` as `$0`.
fn info(before: &str, flags: &str) -> String {
    let script = format!("{before} \"$0\" info {flags}");
    let output = Command::new("sh").args(["-c", &script, env!("CARGO_BIN_EXE_portcullis")]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn report(before: &str) -> Value {
    serde_json::from_str(&info(before, "--json")).unwrap()
}

#[test]
fn a_host_offers_verbs_or_is_told_how_to() {
    let (report, text) = (report(""), info("", ""));
    assert!(report["topology"]["threads"].as_u64().unwrap() > 0);
    if report["fabrics"] == json!(["shm"]) {
        assert!(text.contains(report["problems"][0]["problem"].as_str().unwrap()) && text.contains("Cure:"));
    } else {
        assert!(text.contains("(chosen)"), "{text}");
    }
}

#[test]
fn a_small_memlock_limit_comes_with_its_cure() {
    let unprivileged = if nix::unistd::geteuid().is_root() { "setpriv --bounding-set -ipc_lock" } else { "" };
    let report = report(&format!("ulimit -l 64; {unprivileged}"));
    assert_eq!(report["memlock"], json!({ "bytes": 65536, "exempt": false }));
    assert!(report["problems"].to_string().contains("memlock unlimited"));
}

#[test]
#[ignore = "needs a verbs device"]
fn a_verbs_device_shows_its_chosen_port_and_an_ipv4_gid() {
    let report = report("");
    assert_eq!(report["fabrics"], json!(["shm", "verbs"]));
    let device = &report["devices"][0];
    let find = |list: &Value, key, wanted: &Value| {
        list.as_array().unwrap().iter().find(|entry| entry[key] == *wanted).unwrap().clone()
    };
    let port = find(&device["ports"], "number", &device["chosen_port"]);
    let gid = find(&port["gids"], "index", &port["chosen_gid"]);
    assert!(port["lid"].is_u64() || gid["address"].as_str().unwrap().contains('.'), "{port}");
}
