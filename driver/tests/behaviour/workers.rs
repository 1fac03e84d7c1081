//! Several workers in one context.

use portcullis::message::{ANY_SOURCE, Messenger, Tag};
use portcullis::portals::Operation;
use portcullis::{Buffer, ErrorKind, Job, Rank, Result};

use crate::harness::{assert_refused, pattern};

/// Passes a message of each protocol round the ring, and sums `seed` over the job.
fn exchange(job: &Job, seed: usize) -> Result<()> {
    let (messenger, next) = (Messenger::new(job)?, Rank((job.rank().0 + 1) % job.size()));
    for length in [8, 200_000] {
        let send = messenger.start_send(pattern(seed, length), next, Tag(0))?;
        assert!(messenger.receive_vec::<u8>(ANY_SOURCE, Tag(0))?.1 == pattern(seed, length));
        drop(send.wait()?);
    }
    let mut sum = [seed as u32];
    job.world().allreduce(Operation::Sum, &mut sum)?;
    assert_eq!(sum, [seed as u32 * job.size()]);
    job.barrier()
}

on_every_fabric! {
    #[not_simulated]
    fn threads_with_a_worker_each_hear_only_their_own_traffic(fabric) {
        fabric.run(2, |job| {
            let worker = job.worker()?;
            assert_ne!(worker.node().id(), job.node().id());
            std::thread::scope(|scope| {
                let other = scope.spawn(|| exchange(&worker, 1));
                exchange(job, 2).and(other.join().unwrap())
            })
        });
    }

    fn a_buffer_travels_by_any_worker_and_a_closed_worker_leaves_its_job_whole(fabric) {
        fabric.run(2, |job| {
            let (worker, peer) = (job.worker()?, Rank(1 - job.rank().0));
            let shared = Buffer::from_slice(&pattern(job.rank().0 as usize, 100_000))?;
            for job in [&worker, job] {
                let messenger = Messenger::new(job)?;
                let send = messenger.start_send(shared.clone(), peer, Tag(0))?;
                assert!(messenger.receive_vec::<u8>(peer, Tag(0))?.1 == pattern(peer.0 as usize, 100_000));
                drop(send.wait()?);
            }
            worker.close()?;
            assert_refused(worker.barrier(), ErrorKind::Closed, "closed");
            exchange(job, 3)
        });
    }

    fn aborting_a_node_ends_the_waits_of_its_workers(fabric) {
        fabric.run_with(1, &fabric.settings(), |job| {
            let messenger = Messenger::new(&job.worker()?)?;
            let request = messenger.start_receive(vec![0_u8], Rank(0), Tag(0))?;
            job.node().abort();
            assert_refused(request.wait(), ErrorKind::Aborted, "aborted");
            Ok(())
        });
    }
}
