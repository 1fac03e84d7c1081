//! `portcullis sim`, as a user runs it.

use std::process::{Command, Output};

use serde_json::Value;

fn sim(arguments: &str) -> Output {
    Command::new(env!("CARGO_BIN_EXE_portcullis")).arg("sim").args(arguments.split(' ')).output().unwrap()
}

fn report(arguments: &str) -> Value {
    let output = sim(&format!("{arguments} --json"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// The scenarios, from the list that a wrong name is answered with.
fn scenarios() -> Vec<String> {
    let refusal = String::from_utf8(sim("nonesuch").stderr).unwrap();
    let list = refusal.split_once("[possible values: ").unwrap().1.split_once(']').unwrap().0;
    list.split(", ").map(String::from).collect()
}

#[test]
fn every_scenario_passes_and_its_report_follows_from_the_seed() {
    for scenario in scenarios() {
        let run = |seed| report(&format!("{scenario} --ranks 33 --seed {seed}"));
        let first = run(7);
        assert_eq!((&first["ok"], &first["ranks"]), (&true.into(), &33.into()), "{first}");
        assert!(
            ["max_pinned_bytes", "max_heap_bytes"].iter().all(|key| first[key].as_u64() > Some(0)),
            "{first}"
        );
        assert_eq!(run(7), first);
        assert_ne!(run(8)["virtual_time_microseconds"], first["virtual_time_microseconds"]);
    }
}

#[test]
fn a_reader_that_has_gone_is_no_error() {
    let nobody = std::io::pipe().unwrap().1;
    let mut command = Command::new(env!("CARGO_BIN_EXE_portcullis"));
    assert!(command.args(["sim", "wireup", "-n", "2"]).stdout(nobody).status().unwrap().success());
}

#[test]
fn a_flood_forces_recoveries_and_survives_them() {
    for (ranks, seed) in (0..20).map(|seed| (16, seed)).chain([(1, 0), (200, 0)]) {
        let report = report(&format!("flood --ranks {ranks} --seed {seed}"));
        assert!(report["ok"] == true && report["recoveries"].as_u64() > Some(0), "{report}");
    }
}

#[test]
fn a_job_of_one_is_reported_in_words() {
    let text = String::from_utf8(sim("wireup --ranks 1 --adapter infiniband").stdout).unwrap();
    assert!(text.starts_with("wireup, 1 rank, seed 1: ok\n") && text.contains("virtual time"), "{text}");
}

#[test]
fn a_size_out_of_range_is_refused_with_the_limit() {
    for ranks in [0, 100_000] {
        let output = sim(&format!("wireup --ranks {ranks}"));
        assert_eq!(output.status.code(), Some(2));
        assert!(String::from_utf8_lossy(&output.stderr).contains("1..=16384"));
    }
}

/// The bytes count all that a rank's adapter sends, wire-up and headers included. The ratios fall as the vector grows.
#[test]
fn the_busiest_rank_sends_little_more_than_the_least_that_is_possible() {
    for (ranks, vector) in [(24, 2 << 20), (64, 2 << 20)] {
        for (scenario, most) in
            [("allreduce", 2.1), ("broadcast", 2.1), ("reduce-scatter", 1.05), ("allgather", 1.05)]
        {
            let report = report(&format!("{scenario} --ranks {ranks} --ranks-per-host 1 --size {vector}"));
            let times = report["max_bytes_sent"].as_f64().unwrap() / f64::from(vector);
            assert!((0.9..=most).contains(&times), "{report}");
        }
    }
}

/// The formulas of docs/scale.md.
#[test]
fn connections_and_memory_stay_within_their_formulas() {
    for (scenario, ranks) in [("barrier", 16_u64), ("allreduce", 200), ("barrier", 1024)] {
        let report = report(&format!("{scenario} --ranks {ranks}"));
        let [connections, pinned, heap] = ["max_connections", "max_pinned_bytes", "max_heap_bytes"]
            .map(|key| report[key].as_u64().unwrap());
        assert!(connections <= 23 + u64::from(ranks.div_ceil(8).next_power_of_two().ilog2()), "{report}");
        assert!((65 * connections..=922 + 65 * connections + 3072).contains(&(pinned >> 10)), "{report}");
        // The allreduce has its vectors on the heap too.
        let most_heap = (64 + 12 * connections) * 1024 + 40 * ranks;
        assert!(scenario != "barrier" || (24 * ranks..=most_heap).contains(&heap), "{report}");
    }
}

#[test]
fn eight_rails_carry_a_stream_nearly_eight_times_as_fast_as_one() {
    let rate =
        |rails| report(&format!("stream --size 16M --rails {rails}"))["bandwidth_gb_s"].as_f64().unwrap();
    assert!(rate(8) >= 7.5 * rate(1), "{} and {} GB/s", rate(8), rate(1));
}

#[test]
fn a_stream_meets_the_models_targets() {
    let stream = |size: usize, memory: &str| {
        let arguments = ["sim", "stream", "--json", "--size", &size.to_string(), "--memory", memory];
        let output =
            std::process::Command::new(env!("CARGO_BIN_EXE_portcullis")).args(arguments).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        ["latency_microseconds", "bandwidth_gb_s", "registrations"].map(|name| report[name].as_f64().unwrap())
    };
    for memory in ["buffer", "reused"] {
        let [small, large] = [64 << 10, 1 << 20].map(|size| stream(size, memory));
        assert!(small[1] >= 47.5 && large[1] >= 47.5 && large[0] <= 26.0, "{memory}: {small:?}, {large:?}");
        assert_eq!([small[2], large[2]], [0.0; 2], "{memory}");
        for last in [172, 8192] {
            let [before, after] = [last, last + 1].map(|size| stream(size, memory)[0]);
            assert!(after <= 1.5 * before, "{memory}: {before} µs at {last} bytes, and then {after}");
        }
    }
    let fresh = stream(1 << 20, "fresh");
    assert!(fresh[1] >= 10.0 && fresh[2] >= 128.0, "{fresh:?}");
}
