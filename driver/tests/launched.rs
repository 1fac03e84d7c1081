//! Jobs of real processes. Each test starts this program as the ranks, under a real launcher.

use std::process::{Command, Output, Stdio};
use std::time::Duration;

use portcullis::portals::Operation;
use portcullis::{ErrorKind, FabricKind, Job, Rank, Result, Settings};

const MPICH: &str = "mpiexec.hydra -iface lo -hosts 127.0.0.1";
const OPEN_MPI: &str = "mpirun.openmpi --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo \
                        --mca odls_base_sigkill_timeout 0";

const TIMEOUT: Duration = Duration::from_secs(60);

/// Runs the test `part` as each rank.
fn launch<'a>(launcher: impl IntoIterator<Item = &'a str>, part: &str) -> Output {
    let mut command = Command::new("timeout");
    command.args(["--kill-after=5", "300"]).args(launcher).arg(std::env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", "--include-ignored", part]).stdin(Stdio::null()).output().unwrap()
}

fn launch_here(launcher: &str, ranks: u32, part: &str) -> Output {
    launch(launcher.split_whitespace().chain(["-n", &ranks.to_string()]), part)
}

#[track_caller]
fn assert_all_finish(output: &Output, ranks: u32) {
    let printed = String::from_utf8_lossy(&output.stdout);
    let finished = (0..ranks).all(|rank| printed.contains(&format!("rank {rank} of {ranks} is done")));
    assert!(output.status.success() && finished, "{output:?}");
}

fn work(job: &Job) -> Result<()> {
    let (world, own, size) = (job.world(), job.rank().0, job.size());
    for count in [1, 100_000] {
        let (mut sums, mut copy) = (vec![own; count], vec![own; count]);
        world.allreduce(Operation::Sum, &mut sums)?;
        world.broadcast(Rank(size - 1), &mut copy)?;
        assert!(sums == vec![size * (size - 1) / 2; count] && copy == vec![size - 1; count]);
    }
    let ids = world.allgather(job.node().id().to_string().as_bytes())?;
    assert!(ids.into_iter().eq(job.processes().iter().map(|id| id.to_string().into_bytes())));
    if own == size / 2 {
        job.start_tagged_broadcast(3, &[9; 50_000])?.wait_timeout(TIMEOUT)?;
    }
    assert!(job.start_receive_broadcast(3).wait_timeout(TIMEOUT)?.payload == [9; 50_000]);
    println!("rank {own} of {size} is done");
    Ok(())
}

/// With no launcher, this is a job of one.
#[test]
fn a_rank_works() -> Result<()> {
    work(&Job::join()?)
}

#[test]
#[ignore = "a part for ranks to play"]
fn a_rank_aborts() -> Result<()> {
    let job = Job::join()?;
    job.barrier()?;
    if job.rank() == Rank(2) {
        job.abort(9, "as planned");
    }
    job.barrier()
}

#[test]
#[ignore = "a part for ranks to play"]
fn a_rank_dies() -> Result<()> {
    let job = Job::join()?;
    job.barrier()?;
    if job.rank() == Rank(1) {
        // The launcher takes this for an end in good order, and lets the others be.
        std::mem::forget(job);
        std::process::exit(0);
    }
    let error = job.barrier().unwrap_err();
    assert!(error.kind() == ErrorKind::PeerFailed && error.to_string().starts_with("rank 1 ("), "{error}");
    let survivors: Vec<Rank> = (0..job.size()).filter(|&rank| rank != 1).map(Rank).collect();
    job.group(&survivors)?.barrier()?;
    println!("rank {} has survived", job.rank());
    Ok(())
}

#[track_caller]
fn assert_join_is_refused(words: &str) {
    let error = Job::join().unwrap_err();
    assert!(error.kind() == ErrorKind::Launcher && error.to_string().contains(words), "{error}");
}

#[test]
#[ignore = "a part for a rank's child to play"]
fn a_child_joins() {
    assert_join_is_refused(&format!("process {} has already joined", std::os::unix::process::parent_id()));
}

#[test]
#[ignore = "a part for ranks to play"]
fn a_rank_joins_again() -> Result<()> {
    // A join that fails before the launcher hears of it does not count.
    let mut wrong = Settings::default();
    wrong.device = Some("absent0".into());
    assert_eq!(Job::join_with(&wrong).unwrap_err().kind(), ErrorKind::Device);
    let job = Job::join()?;
    let is_first = job.rank() == Rank(0);
    let try_again = || {
        if is_first {
            assert_join_is_refused("this process has already joined");
            let mut child = Command::new(std::env::current_exe().unwrap());
            let output = child.args(["--exact", "--ignored", "a_child_joins"]).output().unwrap();
            assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
        }
    };
    try_again();
    work(&job)?;
    drop(job);
    try_again();
    Ok(())
}

#[test]
#[ignore = "a part for ranks to play"]
fn a_rank_works_over_both_fabrics() -> Result<()> {
    let job = Job::join()?;
    work(&job)?;
    let fabric_towards = |rank: usize| job.node().fabric_towards(job.processes()[rank]);
    if job.rank() == Rank(0) {
        assert_eq!([1, 2].map(fabric_towards), [Some(FabricKind::SharedMemory), Some(FabricKind::Verbs)]);
    }
    job.barrier()
}

#[test]
fn mpich_and_open_mpi_each_run_a_job_with_a_tree_of_two_levels() {
    for launcher in [MPICH, OPEN_MPI] {
        assert_all_finish(&launch_here(launcher, 11, "a_rank_works"), 11);
    }
}

#[test]
fn a_second_join_as_one_rank_is_refused_under_each_protocol_and_the_job_goes_on() {
    for launcher in [MPICH, &format!("env PMI_JOBID=1.0 {MPICH}"), OPEN_MPI] {
        assert_all_finish(&launch_here(launcher, 2, "a_rank_joins_again"), 2);
    }
}

#[test]
fn without_a_launcher_each_join_makes_a_job_of_one() -> Result<()> {
    let (first, second) = (Job::join()?, Job::join()?);
    assert_ne!(first.node().id(), second.node().id());
    work(&first).and(work(&second))
}

#[test]
fn an_abort_gives_the_job_its_status_under_each_launcher() {
    for launcher in [MPICH, OPEN_MPI] {
        let output = launch_here(launcher, 3, "a_rank_aborts");
        assert_eq!(output.status.code(), Some(9), "{output:?}");
    }
}

#[test]
fn survivors_name_a_process_that_ends_without_leaving_and_go_on() {
    let output =
        launch_here(&format!("{OPEN_MPI} --mca orte_allowed_exit_without_sync 1"), 11, "a_rank_dies");
    assert_eq!(String::from_utf8_lossy(&output.stdout).matches("has survived").count(), 10, "{output:?}");
}

#[test]
#[ignore = "boots two guests"]
fn two_guests_run_one_job_over_both_fabrics() {
    let vm = concat!(env!("CARGO_MANIFEST_DIR"), "/../tools/vm");
    assert_all_finish(&launch([vm, "--ranks", "4"], "a_rank_works_over_both_fabrics"), 4);
}
