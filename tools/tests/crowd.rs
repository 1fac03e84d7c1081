//! Many ranks on one host, within an ordinary user's limit on descriptors.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use nix::libc;
use nix::sys::resource::{Resource, setrlimit};
use portcullis::message::{Messenger, Tag};
use portcullis::window::{Assertions, Window};
use portcullis::{Job, Rank, Result};

/// `CAP_SYS_ADMIN` and `CAP_SYS_RESOURCE`. Either lifts the limit on descriptors in flight.
const PRIVILEGES: [libc::c_ulong; 2] = [21, 24];

/// Runs a job under `ulimit -n DESCRIPTORS`, which binds the launcher too. Root keeps its user id,
/// so that it can still read the build folder.
fn run_unprivileged(ranks: u32, descriptors: u64) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_portcullis"));
    command.args(["run", "--fabric", "shm", "-n", &ranks.to_string()]).arg(std::env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", "--ignored", "a_rank_exchanges_with_all"]).stdin(Stdio::null());
    let confine = move || {
        for privilege in PRIVILEGES {
            // SAFETY: it takes no pointer. It fails for an ordinary user, who has nothing to drop.
            unsafe { libc::prctl(libc::PR_CAPBSET_DROP, privilege, 0, 0, 0) };
        }
        Ok(setrlimit(Resource::RLIMIT_NOFILE, descriptors, descriptors)?)
    };
    // SAFETY: `confine` makes system calls only.
    let output = unsafe { command.pre_exec(confine) }.output().unwrap();
    let done = String::from_utf8_lossy(&output.stdout).matches("has heard from all").count();
    assert!(output.status.success() && done == ranks as usize, "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
#[ignore = "a part for ranks to play"]
fn a_rank_exchanges_with_all() -> Result<()> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let privileges = status.lines().find_map(|line| line.strip_prefix("CapEff:")).unwrap();
    let privileges = u64::from_str_radix(privileges.trim(), 16).unwrap();
    assert!(PRIVILEGES.iter().all(|privilege| privileges >> privilege & 1 == 0));

    let job = Job::join()?;
    let (own, everyone) = (job.rank().0, || (0..job.size()).map(Rank));
    let window = Window::allocate(&job.world(), 4 * job.size() as usize)?;
    let epoch = window.fence(Assertions::NO_PRECEDE)?;
    everyone().try_for_each(|rank| epoch.put(rank, 4 * own as usize, &[own]))?;
    epoch.close()?;
    assert!(window.memory().to_vec::<u32>().into_iter().eq(0..job.size()));
    window.free()?;

    let messenger = Messenger::new(&job)?;
    everyone().try_for_each(|rank| messenger.send(&[own], rank, Tag(0)))?;
    for rank in everyone() {
        let mut greeting = [u32::MAX];
        messenger.receive(&mut greeting, rank, Tag(0))?;
        assert_eq!(greeting, [rank.0]);
    }
    job.barrier()?;
    println!("rank {own} has heard from all");
    Ok(())
}

#[test]
fn four_descriptors_for_each_rank_are_enough() {
    run_unprivileged(64, 256);
}

#[test]
#[ignore = "its connections take 8 GiB of shared memory"]
fn the_usual_limit_is_enough_for_256_ranks() {
    run_unprivileged(256, 1024);
}
