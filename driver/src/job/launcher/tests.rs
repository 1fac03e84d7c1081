//! The clients against real launchers, and against scripted ones that misbehave.

use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Output, Stdio};
use std::{env, thread};

use super::*;

const TIMEOUT: Duration = Duration::from_secs(60);
const HYDRA: &str = "mpiexec.hydra -iface lo -hosts 127.0.0.1 -n 3";
const OPEN_MPI: &str = "mpirun.openmpi --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo \
                        --mca odls_base_sigkill_timeout 0 -n 3";

fn entry(rank: u32, round: u32) -> Vec<u8> {
    let length = [LONGEST_VALUE, 0, 7][((rank + round) % 3) as usize];
    (0..length).map(|index| index as u8 ^ rank as u8).collect()
}

/// Alone, this is a job of one. The tests below start it as the ranks of larger jobs.
#[test]
fn every_rank_gets_what_every_rank_put() {
    let mut launcher = detect().unwrap().connect(TIMEOUT).unwrap();
    let (rank, size) = (launcher.rank(), launcher.size());
    for round in 0..2 {
        let key = format!("{round:0LONGEST_KEY$}");
        launcher.put(&key, &entry(rank, round)).unwrap();
        launcher.fence().unwrap();
        (0..size).for_each(|peer| assert_eq!(launcher.get(peer, &key).unwrap(), entry(peer, round)));
    }
    assert!(matches!(launcher.put("a b", &[]), Err(LauncherError::Unfit { .. })));
    assert!(matches!(launcher.put("a", &[0; LONGEST_VALUE + 1]), Err(LauncherError::Unfit { .. })));
    assert!(matches!(launcher.get(size, "absent"), Err(LauncherError::Missing { .. })));
    launcher.fence().unwrap();
    // Open MPI 4.1's mpirun can crash or hang if a job aborts while a fence is open, so none is.
    if env::var_os("TEST_ABORT").is_some() {
        if rank == 1 {
            launcher.abort(9, "as; told=\n");
            std::process::exit(9);
        }
        thread::sleep(TIMEOUT);
        panic!("rank {rank} outlived the abort");
    }
    launcher.finalize().unwrap();
    println!("rank {rank} of {size} is done");
}

fn launch(launcher: &str, variables: &[(&str, &str)]) -> Output {
    let module = module_path!().split_once("::").unwrap().1;
    Command::new("timeout")
        .args(["--kill-after=5", "120"])
        .args(launcher.split_whitespace())
        .arg(env::current_exe().unwrap())
        .args(["--exact", "--nocapture", &format!("{module}::every_rank_gets_what_every_rank_put")])
        .envs(variables.iter().copied())
        .stdin(Stdio::null())
        .output()
        .unwrap()
}

fn assert_three_ranks_finish(output: &Output) {
    let printed = String::from_utf8_lossy(&output.stdout);
    let done = (0..3).all(|rank| printed.contains(&format!("rank {rank} of 3 is done")));
    assert!(output.status.success() && done, "{output:?}");
}

#[test]
fn mpich_starts_a_job_over_pmi_1() {
    assert_three_ranks_finish(&launch(HYDRA, &[]));
}

#[test]
fn mpich_starts_a_job_over_pmi_2() {
    assert_three_ranks_finish(&launch(HYDRA, &[("PMI_JOBID", "1.0")]));
}

#[test]
fn open_mpi_starts_a_job_over_pmix_despite_an_outer_launchers_variable() {
    assert_three_ranks_finish(&launch(OPEN_MPI, &[("PMI_FD", "999")]));
}

#[test]
fn an_abort_ends_the_job_with_its_status() {
    for launcher in [HYDRA, OPEN_MPI] {
        let output = launch(launcher, &[("TEST_ABORT", "1")]);
        assert_eq!(output.status.code(), Some(9), "{output:?}");
    }
}

#[test]
fn a_pmix_launcher_that_is_not_there_is_an_error() {
    let output = launch("env", &[("PMIX_NAMESPACE", "gone"), ("PMIX_RANK", "0")]);
    assert!(String::from_utf8_lossy(&output.stderr).contains("PMIx_Init"), "{output:?}");
}

fn detect_with(variables: &[(&str, &str)], timeout: Duration) -> Result<Box<dyn Launcher>> {
    let variable =
        |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| (*value).into());
    detect_in(&variable)?.connect(timeout)
}

#[test]
fn a_broken_environment_is_an_error_and_not_a_job_of_one() {
    let file = std::fs::File::open("/dev/null").unwrap();
    let (socket, _launcher) = UnixStream::pair().unwrap();
    let [file, socket] = [file.as_raw_fd(), socket.as_raw_fd()].map(|number| number.to_string());
    for (variables, cause) in [
        (&[("PMI_FD", "three")][..], "PMI_FD is \"three\""),
        (&[("PMI_FD", "-1")], "no socket"),
        (&[("PMI_FD", &*file)], "no socket"),
        (&[("PMI_FD", &*socket)], "PMI_RANK is not set"),
        (&[("PMI_FD", &*socket), ("PMI_RANK", "2"), ("PMI_SIZE", "2")], "PMI_SIZE is 2"),
        (&[("SLURM_STEP_NUM_TASKS", "4")], "--mpi=pmix"),
    ] {
        let error = detect_with(variables, TIMEOUT).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

/// Connects to a launcher that gives these answers, and hangs up at the request after.
fn scripted(answers: &[&'static str], timeout: Duration) -> Result<Box<dyn Launcher>> {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    let mut answers = Vec::from(answers).into_iter();
    thread::spawn(move || {
        while let (Ok(1..), Some(answer)) = (theirs.read(&mut [0; 1024]), answers.next()) {
            theirs.write_all(answer.as_bytes()).unwrap();
        }
    });
    detect_with(&[("PMI_FD", &ours.as_raw_fd().to_string()), ("PMI_RANK", "0"), ("PMI_SIZE", "2")], timeout)
}

const GREETING: &str = "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0\n";
const NAME: &str = "cmd=my_kvsname kvsname=job\n";

#[test]
fn a_launcher_that_dies_refuses_or_babbles_is_an_error_that_says_so() {
    for (answers, cause) in [
        (&[][..], "lost the launcher during init"),
        (&["HTTP/1.1 400\n"], "nonsense: \"HTTP/1.1 400\\n\""),
        (&["cmd=response_to_init pmi_version=3\n"], "pmi_version=3"),
        (&["cmd=response_to_init pmi_version=2\n", "999999"], "answered fullinit with nonsense"),
        (&[GREETING, "cmd=my_kvsname\n"], "answered get_my_kvsname with nonsense"),
        (&[GREETING, NAME], "lost the launcher during barrier_in"),
        (&[GREETING, NAME, "cmd=put_result rc=0\n"], "answered barrier_in with nonsense"),
        (&[GREETING, NAME, "cmd=barrier_out rc=1 msg=node down\n"], "refused barrier_in: node down"),
        (&[GREETING, NAME, "cmd=barrier_out\n", "cmd=get_result rc=0 value=x1\n"], "value=x1"),
    ] {
        let talk = |mut launcher: Box<dyn Launcher>| launcher.fence().and_then(|()| launcher.get(1, "key"));
        let error = scripted(answers, TIMEOUT).and_then(talk).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_launcher_that_falls_silent_times_out() {
    for answer in ["", "cmd=response_to"] {
        let error = scripted(&[answer], Duration::from_millis(20)).err().unwrap();
        assert!(matches!(error, LauncherError::TimedOut { request: "init", .. }), "{error}");
    }
}

#[test]
fn a_late_reply_is_never_taken_for_the_next_requests() {
    let mut launcher = scripted(&[GREETING, NAME, "noise\n", "cmd=barrier_out\n"], TIMEOUT).unwrap();
    launcher.fence().unwrap_err();
    assert!(launcher.fence().unwrap_err().to_string().contains("an earlier request failed"));
}
