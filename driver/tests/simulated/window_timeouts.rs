//! Windows: time-outs at moments that only virtual time can choose.

use std::time::Duration;

use portcullis::sim::{Pose, World};
use portcullis::window::{Assertions, Lock, LockKind, Window};
use portcullis::{Buffer, ErrorKind, Job, Rank, Settings};

use crate::seeds;

const NONE: Assertions = Assertions::empty();
const SECOND: Duration = Duration::from_secs(1);

#[test]
fn a_time_out_comes_on_time_and_ends_the_wait_of_a_stranger_behind_it() {
    // Beyond 64 members, the two waiters have no connection when the first gives up.
    for (seed, ranks) in seeds(4).zip([41, 70].into_iter().cycle()) {
        let outcome = World::new(ranks, seed).run(|process| {
            let job = Job::join_with(&Settings::default()).unwrap();
            let mut window = Window::allocate(&job.world(), 8).unwrap();
            window.set_timeout((process.rank() == 13).then_some(SECOND)).unwrap();
            process.rendezvous();
            let lock = || window.lock(Rank(0), LockKind::Exclusive, NONE);
            let held = (process.rank() == 0).then(|| lock().unwrap());
            process.rendezvous();
            let began = process.now();
            if process.rank() == 13 {
                let error = lock().unwrap_err();
                assert!(error.to_string().contains("1s in vain for the lock of rank 0"), "{error}");
                assert!((SECOND..SECOND * 101 / 100).contains(&(process.now() - began)));
            }
            process.spend(2 * SECOND);
            held.map_or(Ok(()), Lock::unlock).unwrap();
            if process.rank() == 40 {
                let error = lock().unwrap_err();
                assert!(error.kind() == ErrorKind::PeerFailed && error.to_string().contains("rank 13 has"));
                assert!(process.now() - began < 4 * SECOND);
            }
            process.rendezvous();
        });
        outcome.unwrap();
    }
}

#[test]
fn no_epoch_ends_at_its_target_without_its_data_whenever_the_origin_times_out() {
    const LENGTH: usize = 1 << 20;
    let mut endings = [0; 2];
    for seed in seeds(40) {
        let pose = Pose::named(if seed % 2 == 0 { "no-atomics" } else { "roce" }).unwrap();
        let outcome = World::new(2, seed).with_pose(pose).run(|process| {
            let job = Job::join_with(&Settings::default()).unwrap();
            let mut window = Window::allocate(&job.world(), LENGTH).unwrap();
            if process.rank() == 1 {
                let ending = window.post(&[Rank(0)], NONE).unwrap().wait();
                assert!(ending.is_err() || window.memory().to_vec::<u8>() == [9; LENGTH]);
                process.rendezvous();
                return ending.is_ok();
            }
            process.spend(SECOND);
            window.set_timeout(Duration::from_micros(5 << (seed / 2 % 10))).unwrap();
            let access = window.start(&[Rank(1)], NONE).unwrap();
            let put = access.put_from(Rank(1), 0, &Buffer::from_slice(&vec![9_u8; LENGTH]).unwrap());
            let ending = put.and(access.complete());
            assert!(ending.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::TimedOut));
            process.rendezvous();
            ending.is_ok()
        });
        endings[usize::from(outcome.unwrap().ranks[1].value.unwrap())] += 1;
    }
    assert!(endings.iter().all(|&count| count > 0), "failed and succeeded: {endings:?}");
}
