//! Long puts, gets and accumulates.

use portcullis::Rank;
use portcullis::portals::Operation;
use portcullis::window::{Assertions, Window};

use crate::harness::pattern;

on_every_fabric! {
    fn a_long_slice_is_free_again_when_its_put_returns(fabric) {
        fabric.run(2, |job| {
            let (window, peer) = (Window::allocate(&job.world(), 500_008)?, Rank(1 - job.rank().0));
            let (epoch, mut bytes) = (window.lock_all(Assertions::NO_CHECK)?, vec![0; 500_000]);
            for seed in 0..2 {
                bytes.copy_from_slice(&pattern(seed, 500_000));
                epoch.put(peer, 3, &bytes)?;
                bytes.fill(0);
                epoch.flush(peer)?;
                epoch.get(peer, 3, &mut bytes)?;
                assert!(bytes == pattern(seed, 500_000));
            }
            epoch.unlock()?;
            window.free()
        });
    }

    fn long_accumulates_lose_no_update_of_any_other_atomic(fabric) {
        const COUNT: usize = 1100;
        const ROUNDS: usize = 8;
        fabric.run(3, |job| {
            let window = Window::allocate(&job.world(), 8 * COUNT)?;
            let (epoch, target) = (window.lock_all(Assertions::NO_CHECK)?, Rank(1));
            // The first word is a counter. As a float it is subnormal, and adding zero keeps its bits.
            let mut ones = vec![1.0_f64; COUNT];
            ones[0] = 0.0;
            for round in 0..ROUNDS {
                if (round + job.rank().0 as usize).is_multiple_of(2) {
                    epoch.accumulate(target, 0, Operation::Sum, &ones)?;
                    continue;
                }
                for _ in 0..4 {
                    epoch.fetch_and_op(target, 0, Operation::Sum, 1_u64)?;
                    epoch.accumulate(target, 0, Operation::Sum, &[1_u64])?;
                    epoch.accumulate(target, 8 * (COUNT - 1), Operation::Sum, &[0.25_f64])?;
                }
            }
            epoch.flush_all()?;
            job.barrier()?;
            let (mut sums, each) = (vec![0.0_f64; COUNT], (3 * ROUNDS / 2) as f64);
            epoch.fetch_and_accumulate(target, 0, Operation::Sum, &mut sums)?;
            assert_eq!((sums[0].to_bits(), sums[COUNT - 1]), (8 * each as u64, 2.0 * each));
            assert!(sums[1..COUNT - 1].iter().all(|&sum| sum == each));
            epoch.unlock()?;
            window.free()
        });
    }
}
