//! `portcullis-perf`, as a user runs it. Each test checks its own data, and no timing is asserted.

use std::io::{BufRead, BufReader};
use std::process::{Command, Output, Stdio};

use serde_json::Value;

fn perf(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_portcullis-perf"));
    command.args(arguments.split(' '));
    command
}

fn rows(output: Output) -> Vec<Value> {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout.lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect()
}

fn reports(test: &str, fabric: &str) {
    let arguments = format!("{test} -n 3 -s 8 --depth 20 --fabric {fabric} --json");
    let [row] = &rows(perf(&arguments).output().unwrap())[..] else { panic!("{test} should print one row") };
    assert_eq!((&row["test"], &row["fabric"], &row["size"]), (&test.into(), &fabric.into(), &8.into()));
    // Nothing of so short an operation need be hidden.
    let is_share = row["unit"] == "%" && row["value"] == 0.0;
    assert!(is_share || row["value"].as_f64() > Some(0.0) && row["unit"].is_string(), "{row}");
}

#[test]
fn every_test_reports_over_shared_memory() {
    let refusal = String::from_utf8(perf("nonesuch").output().unwrap().stderr).unwrap();
    let names = refusal.split_once("[possible values: ").unwrap().1.split_once(']').unwrap().0;
    // These two need an adapter, and the C library.
    for test in names.split(", ").filter(|test| !["flush_lat", "c_put_lat"].contains(test)) {
        reports(test, "shm");
    }
}

#[test]
#[ignore = "needs a verbs device"]
fn a_test_of_each_layer_reports_over_verbs() {
    for test in ["put_lat", "trigger_lat", "tag_bw", "allreduce_lat", "pscw_lat", "flush_lat"] {
        reports(test, "verbs");
    }
}

#[test]
fn a_sweep_has_a_row_for_each_power_of_two() {
    let swept = rows(perf("put_lat -a -n 2 --fabric shm --json").output().unwrap());
    assert!(swept.iter().map(|row| row["size"].as_u64().unwrap()).eq((0..=24).map(|power| 1 << power)));
}

#[test]
fn a_collectives_bus_bandwidth_has_the_factors_of_nccl_tests() {
    for (test, factor) in [("allreduce", 1.5), ("broadcast", 1.0), ("reduce_scatter", 3.0), ("alltoall", 3.0)]
    {
        let row =
            &rows(perf(&format!("{test}_lat -n 2 -s 8000 --ranks 4 --fabric shm --json")).output().unwrap())
                [0];
        let bytes = row["bus_gb_s"].as_f64().unwrap() * row["value"].as_f64().unwrap() * 1e3;
        assert!((bytes - factor * 8000.0).abs() < 1.0, "{row}");
    }
}

#[test]
fn a_client_and_a_server_pair_by_hand_if_they_agree() {
    for (server_size, agree) in [(8, true), (16, false)] {
        let arguments = format!("put_lat -n 5 -s {server_size} --fabric shm --server 127.0.0.1:0");
        let mut server = perf(&arguments).stderr(Stdio::piped()).spawn().unwrap();
        let mut said = BufReader::new(server.stderr.take().unwrap()).lines();
        let greeting = said.next().unwrap().unwrap();
        let address = greeting.rsplit(' ').next().unwrap();
        let client = perf(&format!("put_lat -n 5 --fabric shm --json --client {address}")).output().unwrap();
        assert_eq!(server.wait().unwrap().success(), agree);
        if agree {
            assert_eq!(rows(client).len(), 1);
        } else {
            assert!(String::from_utf8_lossy(&client.stderr).contains("the two sides differ"));
        }
    }
}
