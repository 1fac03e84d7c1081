//! `portcullis run`, with shell scripts for ranks.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, Stdio};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

/// `pmi REQUEST` leaves the launcher's answer in `$reply`.
const PRELUDE: &str = r#"pmi() { echo "cmd=$*" >&$PMI_FD; read -r reply <&$PMI_FD; }; "#;

fn portcullis_run(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_portcullis"));
    command.arg("run").args(arguments.split(' ')).stdin(Stdio::null());
    command
}

fn job(options: &str, script: &str) -> Command {
    let mut command = portcullis_run(options);
    command.args(["bash", "-c", &format!("{PRELUDE}{script}"), "rank"]);
    command
}

/// The status, the sorted lines of output, and the standard error.
fn finish(command: &mut Command) -> (i32, Vec<String>, String) {
    let output = command.output().unwrap();
    let mut lines: Vec<_> = output.stdout.lines().map(Result::unwrap).collect();
    lines.sort();
    (output.status.code().unwrap(), lines, String::from_utf8(output.stderr).unwrap())
}

/// A job of two ranks that have each printed a line.
struct Running {
    launcher: Child,
    pid: Pid,
    output: BufReader<ChildStdout>,
    greetings: [String; 2],
}

impl Running {
    fn start(command: &mut Command) -> Self {
        let mut launcher = command.stdout(Stdio::piped()).process_group(0).spawn().unwrap();
        let mut output = BufReader::new(launcher.stdout.take().unwrap());
        let greetings = [(); 2].map(|()| (&mut output).lines().next().unwrap().unwrap());
        Self { pid: Pid::from_raw(launcher.id() as i32), launcher, output, greetings }
    }

    fn finish(mut self) -> (Option<i32>, String) {
        let mut rest = String::new();
        self.output.read_to_string(&mut rest).unwrap();
        (self.launcher.wait().unwrap().code(), rest)
    }
}

fn is_alive(pid: &str) -> bool {
    kill(Pid::from_raw(pid.parse().unwrap()), None).is_ok()
}

#[test]
fn ranks_learn_their_place_and_get_their_arguments_untouched() {
    let script = r#"echo "$PMI_RANK/$PMI_SIZE $PORTCULLIS_FABRIC $1 $2$PMIX_RANK""#;
    let (status, lines, _) =
        finish(job("-n 2 --fabric shm", script).args(["$HOME *", "-n"]).env("PMIX_RANK", "7"));
    assert_eq!((status, lines), (0, vec!["0/2 shm $HOME * -n".into(), "1/2 shm $HOME * -n".into()]));
}

#[test]
fn each_job_has_a_secret_of_its_own() {
    let [one, other] = [(); 2].map(|()| finish(&mut job("-n 2", "echo $PORTCULLIS_SECRET")).1);
    assert!(one[0] == one[1] && one[0].len() == 64 && one != other);
}

#[test]
fn the_secret_is_in_no_command_line_of_the_job() {
    // A rank, the keeper and the command. Only their owner may read their environments.
    let script = r#"process=$$; for _ in 1 2 3; do
        [[ $(tr -d '\0' </proc/$process/cmdline) == *$PORTCULLIS_SECRET* ]] || stat -c %a /proc/$process/environ
        process=$(cut -d ' ' -f 4 /proc/$process/stat)
    done"#;
    assert_eq!(finish(&mut job("-n 1", script)).1, ["400"; 3]);
}

#[test]
fn ranks_get_cores_of_their_own_until_there_are_too_few() {
    let allowed = portcullis_topology::Cpus::of_this_thread().unwrap();
    let cpus = allowed.iter().len();
    let bindings = |options: String| {
        let mut lines = finish(&mut job(&options, "grep Cpus_allowed_list /proc/self/status | cut -f 2")).1;
        lines.dedup();
        lines
    };
    assert_eq!(bindings(format!("-n {cpus}")).len(), cpus);
    assert_eq!(bindings(format!("-n {}", cpus + 1)), [allowed.to_string()]);
    assert_eq!(bindings("-n 1 --cores 0".into()), [allowed.to_string()]);
}

#[test]
fn lines_stay_whole_however_they_are_written() {
    let script = "printf $PMI_RANK; pmi barrier_in; printf %099999d 0; pmi barrier_in; echo; printf end";
    let mut expected: Vec<_> = (0..3).map(|rank| format!("{rank}{}", "0".repeat(99999))).collect();
    expected.extend(["end"; 3].map(String::from));
    assert!(finish(&mut job("-n 3", script)).1 == expected);
}

#[test]
fn only_rank_zero_reads_the_input() {
    let script = "((PMI_RANK)) || pmi barrier_in; echo $PMI_RANK:$(cat); ((!PMI_RANK)) || pmi barrier_in";
    let (input, mut writer) = std::io::pipe().unwrap();
    writer.write_all(b"hello").unwrap();
    drop(writer);
    assert_eq!(finish(job("-n 2", script).stdin(input)).1, ["0:hello", "1:"]);
}

#[test]
fn a_failing_rank_ends_the_rest_and_gives_the_job_its_status() {
    for (failure, status, reason) in [
        ("exit 7", 7, "rank 1 exited with status 7"),
        ("kill -KILL $$", 137, "rank 1 was killed by SIGKILL"),
        ("kill -40 $$", 168, "rank 1 was killed by signal 40"),
        ("pmi abort exitcode=9", 9, "rank 1 aborted the job"),
        ("exit 0", 1, "rank 1 has exited, but other ranks wait"),
        ("pmi dance", 1, "cmd=dance"),
    ] {
        let script = format!("trap '' TERM; pmi barrier_in; ((PMI_RANK != 1)) || {failure}; pmi barrier_in");
        let (got, _, errors) = finish(&mut job("-n 3 --grace 0", &script));
        assert!(got == status && errors.contains(reason), "{failure}: {got}, {errors}");
    }
}

#[test]
fn survivors_can_be_left_to_finish() {
    let script = "pmi put key=$PMI_RANK value=$$; pmi barrier_in; ((PMI_RANK)) && exit 3; pmi get key=1
        while kill -0 ${reply##*=}; do :; done; pmi get_appnum; echo survived";
    let (status, lines, _) = finish(&mut job("-n 2 --keep-going", script));
    assert_eq!((status, lines), (3, vec!["survived".into()]));
}

#[test]
fn signals_reach_every_rank() {
    for signal in [Signal::SIGTERM, Signal::SIGUSR1] {
        let script =
            format!("trap 'echo caught; exit 0' {signal}; echo; while :; do read -t 0.05 <&$PMI_FD; done");
        let running = Running::start(&mut job("-n 2 --grace 60", &script));
        kill(running.pid, signal).unwrap();
        assert_eq!(running.finish(), (Some(0), "caught\ncaught\n".into()));
    }
}

#[test]
fn ranks_that_ignore_the_end_are_killed() {
    let running = Running::start(&mut job("-n 2 --grace 0", "trap '' TERM; echo; exec sleep 600"));
    kill(running.pid, Signal::SIGTERM).unwrap();
    assert_eq!(running.finish().0, Some(137));
}

#[test]
fn a_daemon_does_not_outlive_a_job_that_succeeds() {
    let (status, daemons, _) = finish(&mut job("-n 2", "setsid sleep 600 & echo $!"));
    assert_eq!((status, daemons.len()), (0, 2));
    assert!(!daemons.iter().any(|pid| is_alive(pid)));
}

#[test]
fn nothing_outlives_a_sigkill_of_the_launcher_its_group_or_its_keeper() {
    for victim in ["launcher", "group", "keeper"] {
        let running = Running::start(&mut job("-n 2", "setsid sleep 600 & echo $PPID $$ $!; wait"));
        let greetings = running.greetings.clone();
        let processes: Vec<Vec<_>> = greetings.iter().map(|line| line.split(' ').collect()).collect();
        match victim {
            "launcher" => kill(running.pid, Signal::SIGKILL),
            "group" => killpg(running.pid, Signal::SIGKILL),
            _ => kill(Pid::from_raw(processes[0][0].parse().unwrap()), Signal::SIGKILL),
        }
        .unwrap();
        running.finish(); // The output ends when the one that cleans up has exited.
        assert!(!processes.iter().flat_map(|rank| &rank[1..]).any(|pid| is_alive(pid)), "{victim}");
    }
}

#[test]
fn output_that_nobody_reads_does_not_keep_a_killed_job_alive() {
    let mut running = Running::start(job("-n 2", "exec yes").stderr(Stdio::piped()));
    let errors = running.launcher.stderr.take().unwrap();
    kill(running.pid, Signal::SIGKILL).unwrap();
    running.launcher.wait().unwrap();
    let hangup = PollFd::new(std::os::fd::AsFd::as_fd(&errors), PollFlags::empty());
    assert_eq!(poll(&mut [hangup], 60_000u16), Ok(1));
}

#[test]
fn a_reader_that_leaves_ends_the_job_as_in_a_pipeline() {
    let Running { mut launcher, output, .. } = Running::start(&mut job("-n 2", "exec yes"));
    drop(output);
    assert_eq!(launcher.wait().unwrap().code(), Some(141));
}

#[test]
fn output_that_cannot_be_written_fails_the_job() {
    let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    let (status, _, errors) = finish(job("-n 2", "echo hello").stdout(full));
    assert!(status == 1 && errors.contains("No space left"), "{errors}");
}

#[test]
fn bad_commands_are_refused_with_the_cause() {
    for (arguments, status, cause) in [
        ("-n 2 no-such-program", 127, "no-such-program"),
        ("-n 2 /dev/null", 126, "Permission denied"),
        ("-n 0 true", 2, "1..=4096"),
        ("-n 2 --fabric udp true", 2, "verbs, shm, tcp"),
        ("-n 2 --fabrik shm true", 2, "--fabric"),
        ("-n 2", 2, "PROGRAM"),
    ] {
        // A search that meets a folder closed to this user ends in "Permission denied".
        let (got, _, errors) = finish(portcullis_run(arguments).env("PATH", "/usr/bin:/bin"));
        assert!(got == status && errors.contains(cause), "{arguments}: {got}, {errors}");
    }
}

#[test]
fn a_process_with_threads_is_not_forked() {
    let launch = || portcullis_tools::Launch::new(1, "true").run();
    assert!(std::thread::spawn(launch).join().unwrap().unwrap_err().to_string().contains("thread"));
}

#[test]
fn a_rank_that_has_exited_frees_its_place_for_the_next_program_of_a_script() {
    let check = format!("{:?} check >/dev/null", env!("CARGO_BIN_EXE_portcullis"));
    let (status, _, errors) = finish(&mut job("-n 2", &format!("{check} && {check}")));
    assert_eq!(status, 0, "{errors}");
}
