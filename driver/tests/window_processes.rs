//! Windows between real processes, which can be stopped, killed, and put on different fabrics.
//!
//! A test's own process is rank 0. It runs itself again for each other rank.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use portcullis::portals::Operation;
use portcullis::window::{Assertions, LockKind, Window};
use portcullis::{Buffer, ErrorKind, FabricKind, Job, Rank, Result, Settings};

const NONE: Assertions = Assertions::empty();
const SHM: Option<FabricKind> = Some(FabricKind::SharedMemory);
const VERBS: Option<FabricKind> = Some(FabricKind::Verbs);

/// The other ranks, as rank 0 holds them. They do not outlive it.
struct Crew(Vec<Child>);

impl Crew {
    fn pid(&self, rank: u32) -> Pid {
        Pid::from_raw(self.0[rank as usize - 1].id() as i32)
    }

    fn stop(&self, rank: u32) {
        kill(self.pid(rank), Signal::SIGSTOP).unwrap();
        let status = waitpid(self.pid(rank), Some(WaitPidFlag::WUNTRACED)).unwrap();
        assert_eq!(status, WaitStatus::Stopped(self.pid(rank), Signal::SIGSTOP));
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        for child in &mut self.0 {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

fn send(mut socket: &UnixStream, bytes: &[u8]) -> io::Result<()> {
    socket.write_all(&[&bytes.len().to_ne_bytes(), bytes].concat())
}

fn receive(mut socket: &UnixStream) -> io::Result<Vec<u8>> {
    let mut length = [0; 8];
    socket.read_exact(&mut length)?;
    let mut bytes = vec![0; usize::from_ne_bytes(length)];
    socket.read_exact(&mut bytes).map(|()| bytes)
}

/// Runs `body` in a process for each of `fabrics`. `None` leaves a rank both.
fn in_processes(fabrics: &[Option<FabricKind>], body: impl Fn(&Job, &Crew) -> Result<()>) {
    let rank = std::env::var("TEST_RANK").map_or(0, |rank| rank.parse().unwrap());
    let (size, mut settings) = (fabrics.len() as u32, Settings::default());
    settings.fabric = fabrics[rank as usize];
    settings.set_secret("the window tests' own");
    let mut crew = Crew(Vec::new());
    if rank > 0 {
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned().unwrap());
        let allgather = move |ours: &[u8]| {
            send(&socket, ours)?;
            (0..size).map(|_| receive(&socket)).collect()
        };
        return body(&Job::join_by(&settings, Rank(rank), size, allgather).unwrap(), &crew).unwrap();
    }
    let (name, mut sockets) = (std::thread::current().name().unwrap().to_owned(), Vec::new());
    for rank in 1..size {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args(["--exact", "--include-ignored", "--nocapture", &name])
            .env("TEST_RANK", rank.to_string());
        crew.0.push(command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).spawn().unwrap());
        sockets.push(ours);
    }
    let allgather = move |ours: &[u8]| {
        let all: Vec<_> =
            [Ok(ours.to_vec())].into_iter().chain(sockets.iter().map(receive)).collect::<io::Result<_>>()?;
        sockets
            .iter()
            .try_for_each(|socket| all.iter().try_for_each(|bytes| send(socket, bytes)))
            .map(|()| all)
    };
    body(&Job::join_by(&settings, Rank(0), size, allgather).unwrap(), &crew).unwrap();
    // A rank that was killed has no code.
    assert!(crew.0.iter_mut().all(|child| child.wait().unwrap().code().is_none_or(|code| code == 0)));
}

fn a_stopped_target_serves_everything(fabric: Option<FabricKind>) {
    in_processes(&[fabric; 3], |job, crew| {
        let window = Window::allocate(&job.world(), 64 << 10)?;
        window.memory().set(8, 40_u64)?;
        job.barrier()?;
        let (target, partner) = (Rank(1), [Rank(2 - job.rank().0)]);
        if job.rank() != target {
            if job.rank() == Rank(0) {
                crew.stop(1);
            }
            let meet = || {
                let exposure = window.post(&partner, NONE)?;
                window.start(&partner, NONE)?.complete()?;
                exposure.wait()
            };
            meet()?;
            for _ in 0..20 {
                let (lock, mut word) = (window.lock(target, LockKind::Exclusive, NONE)?, [0_u64]);
                lock.get(target, 0, &mut word)?;
                lock.put(target, 0, &[word[0] + 1])?;
                assert_eq!(lock.fetch_and_op(target, 8, Operation::Sum, 1_u64)?, 40 + word[0]);
                lock.accumulate(target, 16, Operation::Sum, &[0.5_f64])?;
                lock.unlock()?;
            }
            let lock = window.lock(target, LockKind::Shared, NONE)?;
            lock.put_from(target, 24, &Buffer::from_slice(&[7_u8; 60_000])?)?;
            lock.unlock()?;
            meet()?;
            if job.rank() == Rank(0) {
                kill(crew.pid(1), Signal::SIGCONT).unwrap();
            }
        }
        job.barrier()?;
        if job.rank() == target {
            let memory = window.memory();
            assert_eq!(
                (memory.get::<[u64; 2]>(0)?, memory.get::<f64>(16)?, memory.get::<u8>(60_023)?),
                ([40, 80], 20.0, 7)
            );
        }
        window.free()
    });
}

fn a_killed_holder_ends_every_wait_with_its_name(fabric: Option<FabricKind>) {
    in_processes(&[fabric; 3], |job, crew| {
        let window = Window::allocate(&job.world(), 8)?;
        let _held = (job.rank() == Rank(1)).then(|| window.lock(Rank(0), LockKind::Exclusive, NONE).unwrap());
        job.barrier()?;
        if job.rank() == Rank(1) {
            std::thread::sleep(Duration::from_secs(600));
        } else if job.rank() == Rank(0) {
            let pid = crew.pid(1);
            std::thread::spawn(move || {
                std::thread::sleep(Duration::from_millis(100));
                kill(pid, Signal::SIGKILL)
            });
        }
        let mut errors = vec![window.lock(Rank(0), LockKind::Shared, NONE).unwrap_err()];
        errors.push(window.start(&[Rank(1)], NONE).unwrap_err());
        errors.push(window.lock(Rank(1), LockKind::Shared, NONE).unwrap_err());
        errors.push(window.fence(NONE).unwrap_err());
        for error in errors {
            assert!(
                error.kind() == ErrorKind::PeerFailed && error.to_string().contains("rank 1 (pid"),
                "{error:?}"
            );
        }
        let survivor = [Rank(2 - job.rank().0)];
        let exposure = window.post(&survivor, NONE)?;
        window.start(&survivor, NONE)?.complete()?;
        exposure.wait()?;
        // Whichever leaves first must not take the other's last step with it.
        let exposure = window.post(&survivor, NONE);
        let _ = window.start(&survivor, NONE).map(drop).and(exposure.and_then(|exposure| exposure.wait()));
        Ok(())
    });
}

mod shm {
    #[test]
    fn a_stopped_target_serves_everything() {
        super::a_stopped_target_serves_everything(super::SHM);
    }

    #[test]
    fn a_killed_holder_ends_every_wait_with_its_name() {
        super::a_killed_holder_ends_every_wait_with_its_name(super::SHM);
    }
}

mod verbs {
    use super::*;

    #[test]
    #[ignore = "needs a verbs device"]
    fn a_stopped_target_serves_everything() {
        super::a_stopped_target_serves_everything(VERBS);
    }

    #[test]
    #[ignore = "needs a verbs device"]
    fn a_killed_holder_ends_every_wait_with_its_name() {
        super::a_killed_holder_ends_every_wait_with_its_name(VERBS);
    }

    /// Ranks 0 and 1 share memory, and rank 2 reaches them as if from another host.
    #[test]
    #[ignore = "needs a verbs device"]
    fn the_owner_a_neighbour_and_a_remote_peer_update_one_word_and_lose_nothing() {
        const ROUNDS: u64 = 500;
        in_processes(&[None, None, VERBS], |job, _| {
            for is_given in [false, true] {
                let (world, given) = (job.world(), Buffer::zeroed(16)?);
                let window =
                    if is_given { Window::over(&world, &given) } else { Window::allocate(&world, 16) }?;
                if job.rank() == Rank(0) {
                    let fabrics = [1, 2].map(|rank| job.node().fabric_towards(job.processes()[rank]));
                    assert_eq!(fabrics, [SHM, VERBS]);
                }
                let epoch = window.fence(NONE)?;
                (0..ROUNDS).try_for_each(|_| epoch.accumulate(Rank(0), 0, Operation::Sum, &[1_u64]))?;
                epoch.close()?;
                for _ in 0..10 {
                    let (lock, mut word) = (window.lock(Rank(0), LockKind::Exclusive, NONE)?, [0_u64]);
                    lock.get(Rank(0), 8, &mut word)?;
                    lock.put(Rank(0), 8, &[word[0] + 1])?;
                }
                job.barrier()?;
                assert!(job.rank() != Rank(0) || window.memory().to_vec::<u64>() == [3 * ROUNDS, 30]);
                window.free()?;
            }
            Ok(())
        });
    }
}
