//! Jobs of real processes. Each test starts this program as the ranks, under a real launcher.

use std::process::{Command, Output, Stdio};
use std::time::Duration;

use portcullis::portals::Operation;
use portcullis::{ErrorKind, FabricKind, Job, Rank, Result};

const MPICH: &str = "mpiexec.hydra -iface lo -hosts 127.0.0.1";
const OPEN_MPI: &str = "mpirun.openmpi --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo \
                        --mca odls_base_sigkill_timeout 0";

const PATIENCE: Duration = Duration::from_secs(60);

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
        job.start_tagged_broadcast(3, &[9; 50_000])?.wait_timeout(PATIENCE)?;
    }
    assert!(job.start_receive_broadcast(3).wait_timeout(PATIENCE)?.payload == [9; 50_000]);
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
