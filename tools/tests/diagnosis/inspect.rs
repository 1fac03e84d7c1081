//! `portcullis inspect`, and the notice of a long wait. Each test looks only at the job that it starts.

use std::io::{BufRead, BufReader, Lines, Read};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::process::{Child, ChildStderr, Output, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use portcullis::inspect::SocketName;
use serde_json::{Value, json};

use crate::parts::READY;
use crate::portcullis;

const TIMEOUT: Duration = Duration::from_secs(60);

/// A job whose ranks have all said that they are about to hang. Dropping it kills them.
struct Hung {
    launcher: Child,
    log: Lines<BufReader<ChildStderr>>,
}

impl Hung {
    fn start(part: &str, ranks: usize, fabric: &str, settings: &[(&str, &str)]) -> Self {
        let mut command = portcullis();
        command.args(["run", "--cores", "0", "--fabric", fabric, "-n", &ranks.to_string()]);
        // It ends the log that a failing test would read for ever.
        command.args(["timeout", "--foreground", "300"]).arg(std::env::current_exe().unwrap());
        command.args(["--exact", "--nocapture", "--ignored", &format!("parts::{part}")]);
        command.envs(settings.iter().map(|(name, value)| (format!("PORTCULLIS_{name}"), value)));
        let mut launcher = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(launcher.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
        let ready = lines.filter(|line| line.contains(READY)).take(ranks).count();
        let mut job = Self { log: BufReader::new(launcher.stderr.take().unwrap()).lines(), launcher };
        assert_eq!(ready, ranks, "{}", job.end());
        job
    }

    fn inspect(&self, flags: &[&str]) -> Output {
        portcullis().args(["inspect", &self.launcher.id().to_string()]).args(flags).output().unwrap()
    }

    fn text(&self) -> String {
        String::from_utf8(self.inspect(&[]).stdout).unwrap()
    }

    /// Inspects until the answer is as `wanted`, for the ranks may not have got that far yet.
    #[track_caller]
    fn once(&self, wanted: impl Fn(&Value) -> bool) -> Value {
        let start = Instant::now();
        loop {
            let answer = serde_json::from_slice(&self.inspect(&["--json"]).stdout).unwrap();
            if wanted(&answer) {
                return answer;
            }
            assert!(start.elapsed() < TIMEOUT, "{answer:#}");
        }
    }

    /// Reads the log up to its `count`th line that has these words.
    fn log_up_to(&mut self, count: usize, words: &str) -> String {
        let mut log = String::new();
        while log.matches(words).count() < count {
            log += &(self.log.next().unwrap().unwrap() + "\n");
        }
        log
    }

    /// Kills the job, and returns the rest of its log.
    fn end(&mut self) -> String {
        self.launcher.kill().unwrap();
        self.launcher.wait().unwrap();
        self.log.by_ref().map(|line| line.unwrap() + "\n").collect()
    }
}

impl Drop for Hung {
    fn drop(&mut self) {
        self.end();
    }
}

fn first<'a>(rank: &'a Value, list: &str) -> &'a Value {
    &rank[list]["items"][0]
}

fn has_waited(rank: &Value, seconds: f64) -> bool {
    first(rank, "waits")["seconds"].as_f64() >= Some(seconds)
}

/// The sockets of the processes that are wanted.
fn sockets(wanted: impl Fn(SocketName) -> bool) -> Vec<SocketAddr> {
    let table = String::from_utf8_lossy(&std::fs::read("/proc/net/unix").unwrap()).into_owned();
    let names = table.lines().filter_map(|line| SocketName::parse(line.rsplit_once(" @")?.1));
    names
        .filter(|&name| wanted(name))
        .map(|it| SocketAddr::from_abstract_name(it.to_string()).unwrap())
        .collect()
}

const NOTICE: &str = "a wait has lasted";

#[test]
fn a_pending_future_is_a_wait() {
    let mut job = Hung::start("pending_future", 1, "shm", &[("EXPLAIN_AFTER", "300ms")]);
    let answer = job.once(|answer| has_waited(&answer["ranks"][0], 0.0));
    let rank = &answer["ranks"][0];
    assert!(rank["waits"]["count"] == 1 && first(rank, "waits")["thread"].is_null(), "{rank:#}");
    assert!(job.log_up_to(1, "a future, waiting for").trim_end().ends_with("with tag 6 in context 0"));
}

fn a_mistyped_tag_is_plain(fabric: &str, progress: &str) {
    let mut job =
        Hung::start("mistyped_tag", 2, fabric, &[("EXPLAIN_AFTER", "300ms"), ("PROGRESS", progress)]);
    let both = |answer: &Value| (0..2).all(|rank| answer["ranks"][rank]["hints"]["count"] == 1);
    let answer =
        job.once(|answer| both(answer) && (0..2).all(|rank| has_waited(&answer["ranks"][rank], 1.0)));
    let rank = &answer["ranks"][1];
    assert_eq!([&rank["rank"], &rank["size"], &rank["progress"]], [&json!(1), &json!(2), &json!(progress)]);
    let wish = "a message from rank 0 with tag 71 in context 0";
    assert!(first(rank, "waits")["text"].as_str().unwrap().ends_with(wish), "{rank:#}");
    for (list, tag) in [("receives", 71), ("unexpected", 17)] {
        let item = first(rank, list);
        assert_eq!([&item["tag"], &item["source"], &item["bytes"]], [tag, 0, 24], "{rank:#}");
    }
    assert!(rank["totals"]["bytes_received"].as_u64().unwrap() >= 24 && rank["totals"]["recoveries"] == 0);
    let peer = first(rank, "peers");
    assert!(peer["fabric"] == fabric && peer["credits"].is_u64() == (fabric == "verbs"), "{peer}");
    assert_eq!(rank["totals"]["pinned_bytes"] != 0, fabric == "verbs");

    let hint =
        format!("only the tag differs: a receive wants {wish}, and one has come from rank 0 with tag 17");
    let text = job.text();
    let environment = std::fs::read(format!("/proc/{}/environ", rank["pid"])).unwrap();
    let secret = environment.split(|&byte| byte == 0).find_map(|it| it.strip_prefix(b"PORTCULLIS_SECRET="));
    let secret = str::from_utf8(secret.unwrap()).unwrap();
    assert!(text.contains(&hint) && !text.contains(secret) && !answer.to_string().contains(secret), "{text}");

    // On a slow machine, the steps before the receive may have been explained too.
    let log = job.log_up_to(2, "s: a receive waits for") + &job.end();
    assert_eq!(log.matches("s: a receive waits for").count(), 2, "{log}");
    assert!(log.contains(NOTICE) && log.contains("posted receives"), "{log}");
    let killed = Instant::now();
    while !sockets(|name| rank["pid"] == name.process).is_empty() {
        assert!(killed.elapsed() < TIMEOUT, "the socket has outlived its process");
    }
}

fn a_loop_of_polls_on_mistyped_match_bits_is_plain(fabric: &str) {
    let mut job = Hung::start("mistyped_match_bits", 2, fabric, &[("EXPLAIN_AFTER", "300ms")]);
    let answer = job.once(|it| has_waited(&it["ranks"][0], 1.0) && it["ranks"][0]["hints"]["count"] == 2);
    let rank = &answer["ranks"][0];
    assert_eq!(first(rank, "waits")["polling"], true);
    assert_eq!(first(rank, "receives")["match_bits"], "0xa0");
    assert!(rank["unexpected"]["count"] == 40 && rank["unexpected"]["items"].as_array().unwrap().len() == 32);
    assert_eq!(first(&rank["counters"]["items"][0], "triggers")["threshold"], 5);
    let text = job.text();
    for words in [
        "only the match bits differ: an entry wants a message from anyone with match bits 0xa0 on portal 0, \
         and one has come from rank 1 with match bits 0xa1",
        "because no entry at the target matched it",
        "and 8 more unexpected messages",
        "at 5, a put of 8 bytes on portal 0 of rank 1",
    ] {
        assert!(text.contains(words), "{text}");
    }
    assert!(job.log_up_to(2, "s: it waits for an event on queue").contains("polling for"));
}

fn locks_posts_and_collectives_name_whom_they_wait_for(fabric: &str) {
    let mut job = Hung::start("everyone_waits_for_rank_0", 4, fabric, &[("EXPLAIN_AFTER", "off")]);
    // Longer than any nap in these waits.
    let answer = job.once(|answer| (1..4).all(|rank| has_waited(&answer["ranks"][rank], 1.2)));
    let ranks = &answer["ranks"];
    assert_eq!(ranks[0]["waits"]["count"], 0);
    let holder = first(&ranks[0], "windows");
    assert!(holder["access"] == "lock" && holder["lockers"] == json!([0, 1]), "{holder}");
    assert_eq!(first(&ranks[1], "windows")["queued_at"], json!([0]));
    assert_eq!(first(&ranks[2], "windows")["missing_posts"], json!([0, 3]));
    assert_eq!(first(&ranks[3], "collectives")["waits_for"], json!([0]));
    assert_eq!(first(&ranks[0], "collectives")["called"], false);
    let text = job.text();
    assert!(text.contains("s: a barrier, collective 0 of the group [0, 3], waits for rank 0"), "{text}");
    assert!(!job.end().contains(NOTICE));
}

#[test]
fn a_mistyped_tag_is_plain_on_shared_memory() {
    a_mistyped_tag_is_plain("shm", "auto");
}

#[test]
fn a_mistyped_tag_is_plain_with_no_helper_thread() {
    a_mistyped_tag_is_plain("shm", "manual");
}

#[test]
fn a_loop_of_polls_is_explained_on_shared_memory() {
    a_loop_of_polls_on_mistyped_match_bits_is_plain("shm");
}

#[test]
fn windows_and_collectives_are_explained_on_shared_memory() {
    locks_posts_and_collectives_name_whom_they_wait_for("shm");
}

#[test]
#[ignore = "needs a verbs device"]
fn hangs_are_explained_on_verbs() {
    a_mistyped_tag_is_plain("verbs", "auto");
    a_loop_of_polls_on_mistyped_match_bits_is_plain("verbs");
    locks_posts_and_collectives_name_whom_they_wait_for("verbs");
    let text = Hung::start("idle_channel", 1, "verbs", &[]).text();
    assert!(
        text.contains("the receiver has posted nothing") && text.contains("1 NCCL channels wait"),
        "{text}"
    );
}

#[test]
fn a_rank_that_cannot_answer_is_said_to_be_stopped_or_not_calling() {
    let manual = Hung::start("idle_node", 1, "shm", &[("PROGRESS", "manual")]).inspect(&[]);
    assert!(
        !manual.status.success() && String::from_utf8_lossy(&manual.stdout).contains("=manual"),
        "{manual:?}"
    );

    let job = Hung::start("idle_node", 1, "shm", &[]);
    let pid = job.once(|answer| answer["ranks"][0].is_object())["ranks"][0]["pid"].as_i64().unwrap();
    kill(Pid::from_raw(pid as i32), Signal::SIGSTOP).unwrap();
    job.once(|answer| answer["silent"][0]["pid"] == pid && answer["silent"].to_string().contains("stopped"));
    kill(Pid::from_raw(pid as i32), Signal::SIGCONT).unwrap();
    job.once(|answer| answer["ranks"][0]["pid"] == pid);
}

#[test]
fn callers_that_never_read_hold_nothing_up() {
    let job = Hung::start("idle_node", 1, "shm", &[]);
    let answer = job.once(|answer| answer["ranks"][0].is_object());
    let address = sockets(|name| answer["ranks"][0]["pid"] == name.process).remove(0);
    let _silent: Vec<_> = (0..200).map(|_| UnixStream::connect_addr(&address).unwrap()).collect();
    job.once(|answer| answer["ranks"][0].is_object());
}

#[test]
fn a_process_without_a_node_is_an_error_that_says_so() {
    let mut idle = std::process::Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    let pid = idle.id().to_string();
    let complaint = || {
        let output = portcullis().args(["inspect", &pid]).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(complaint().contains("nor any that it started has Portcullis open"));
    idle.wait().unwrap();
    assert!(complaint().contains("there is no process"));
}

#[test]
#[ignore = "needs root, as in the guest with the verbs device"]
fn only_the_owner_is_answered_or_believed_as_root_in_the_verbs_guest() {
    let job = Hung::start("another_user", 1, "shm", &[]);
    let output = job.inspect(&[]);
    assert!(!output.status.success() && output.stdout.is_empty(), "{output:?}");
    let launcher = job.launcher.id();
    let theirs = sockets(|name| name.user == 65_534 && is_below(name.process, launcher));
    let mut answer = Vec::new();
    UnixStream::connect_addr(&theirs[0]).unwrap().read_to_end(&mut answer).unwrap();
    assert!(answer.is_empty());
}

fn is_below(process: u32, ancestor: u32) -> bool {
    let parent = |process: &u32| {
        let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:\t")?.parse().ok())
    };
    std::iter::successors(Some(process), parent).any(|it| it == ancestor)
}
