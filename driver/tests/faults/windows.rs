//! Windows between real processes, which can be stopped, killed, and put on different fabrics.

use std::time::Duration;

use nix::sys::signal::Signal;
use nix::sys::timer::Expiration;
use portcullis::portals::Operation;
use portcullis::window::{LockKind, Window};
use portcullis::{Buffer, ErrorKind, FabricKind, Rank};

use crate::alone::alone;
use crate::crew::{assert_says, in_processes, now, settings, signal_at, with_casualties};
use crate::protocols::NONE;

on_real_fabrics! {
    fn a_stopped_target_serves_everything(fabric) {
        // Over TCP it takes the target's processor.
        if fabric == portcullis::FabricKind::Tcp {
            return;
        }
        in_processes(3, |crew| {
            let job = crew.join(&settings(fabric))?;
            let window = Window::allocate(&job.world(), 64 << 10)?;
            window.memory().set(8, 40_u64)?;
            job.barrier()?;
            // One rank may leave a barrier while the target has yet to pass it on to another.
            crew.meet();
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
                    crew.signal(1, Signal::SIGCONT);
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

    fn a_killed_holder_ends_every_wait_with_its_name(fabric) {
        let killed = with_casualties(3, |crew| {
            let job = crew.join(&settings(fabric))?;
            let window = Window::allocate(&job.world(), 8)?;
            let _held = (job.rank() == Rank(1)).then(|| window.lock(Rank(0), LockKind::Exclusive, NONE).unwrap());
            job.barrier()?;
            if job.rank() == Rank(1) {
                signal_at(Signal::SIGKILL, Expiration::OneShot((now() + Duration::from_millis(100)).into()));
                std::thread::sleep(Duration::MAX);
            }
            let mut errors = vec![window.lock(Rank(0), LockKind::Shared, NONE).unwrap_err()];
            errors.push(window.start(&[Rank(1)], NONE).unwrap_err());
            errors.push(window.lock(Rank(1), LockKind::Shared, NONE).unwrap_err());
            errors.push(window.fence(NONE).unwrap_err());
            for error in errors {
                assert_says(&error, ErrorKind::PeerFailed, &["rank 1 (pid"]);
            }
            let survivor = [Rank(2 - job.rank().0)];
            let exposure = window.post(&survivor, NONE)?;
            window.start(&survivor, NONE)?.complete()?;
            exposure.wait()?;
            crew.meet();
            Ok(())
        });
        assert_eq!(killed, [1]);
    }
}

/// Ranks 0 and 1 share memory, and rank 2 reaches them as if from another host.
#[test]
#[ignore = "needs a verbs device"]
fn the_owner_a_neighbour_and_a_verbs_peer_update_one_word_and_lose_nothing() {
    const ROUNDS: u64 = 500;
    alone(|| {
        in_processes(3, |crew| {
            let job = crew.join(&settings((crew.rank == 2).then_some(FabricKind::Verbs)))?;
            for is_given in [false, true] {
                let (world, given) = (job.world(), Buffer::zeroed(16)?);
                let window =
                    if is_given { Window::over(&world, &given) } else { Window::allocate(&world, 16) }?;
                if job.rank() == Rank(0) {
                    let fabrics = [1, 2].map(|rank| job.node().fabric_towards(job.processes()[rank]));
                    assert_eq!(fabrics, [FabricKind::SharedMemory, FabricKind::Verbs].map(Some));
                }
                let epoch = window.fence(NONE)?;
                (0..ROUNDS).try_for_each(|_| epoch.accumulate(Rank(0), 0, Operation::Sum, &[1_u64]))?;
                epoch.close()?;
                for _ in 0..10 {
                    let (lock, mut word) = (window.lock(Rank(0), LockKind::Exclusive, NONE)?, [0_u64]);
                    lock.get(Rank(0), 8, &mut word)?;
                    lock.put(Rank(0), 8, &[word[0] + 1])?;
                    lock.unlock()?;
                }
                job.barrier()?;
                assert!(job.rank() != Rank(0) || window.memory().to_vec::<u64>() == [3 * ROUNDS, 30]);
                window.free()?;
            }
            Ok(())
        })
    });
}
