//! What transfers cost by the model of hardware: counts, and virtual time.

use std::time::Duration;

use portcullis::message::{Messenger, Tag, wait_all};
use portcullis::portals::Operation;
use portcullis::sim::{Costs, Pose, Process, World};
use portcullis::window::{Assertions, Window};
use portcullis::{Buffer, Job, Rank, Result};

const MEBIBYTE: usize = 1 << 20;

/// Runs each rank on a host of its own, with no random delays, and returns the values.
fn steadily<T>(ranks: u32, pose: Pose, body: impl Fn(&Job, &Process) -> Result<T>) -> Vec<T> {
    let mut costs = Costs::default();
    costs.is_steady = true;
    let world =
        World::new(ranks, 0).with_ranks_per_host(1).with_pose(pose).with_costs(costs).watching_memory();
    let outcome = world.run(|process| {
        let job = Job::join_with(&Default::default()).unwrap();
        body(&job, process).and_then(|value| job.barrier().map(|()| value)).unwrap()
    });
    outcome.unwrap().ranks.into_iter().filter_map(|rank| rank.value).collect()
}

/// The registrations, work requests and copied bytes of one message from a reused slice, at its sender and its receiver.
fn counts_of_a_message(length: usize, pose: Pose) -> Vec<[u64; 3]> {
    steadily(2, pose, |job, process| {
        let (messenger, mut bytes) = (Messenger::new(job)?, vec![7_u8; length]);
        let mut rounds = Vec::new();
        for _ in 0..24 {
            let before = process.adapter().counts();
            if job.rank() == Rank(0) {
                process.spend(Duration::from_micros(100));
                messenger.send(&bytes, Rank(1), Tag(0))?;
            } else {
                messenger.receive(&mut bytes, Rank(0), Tag(0))?;
            }
            process.spend(Duration::from_micros(100));
            let after = process.adapter().counts();
            rounds.push([
                after.registrations - before.registrations,
                after.work_requests - before.work_requests,
                after.copied_bytes - before.copied_bytes,
            ]);
            process.rendezvous();
        }
        // Some rounds also return credits.
        assert!(rounds[16..].iter().all(|round| round[0] == 0));
        Ok(rounds[16..].iter().copied().min().unwrap())
    })
}

#[test]
fn a_message_of_each_size_costs_what_its_protocol_says() {
    let [usual, windowless] = [Pose::default(), Pose { has_windows: false, ..Pose::default() }];
    assert_eq!(counts_of_a_message(64, usual), [[0, 1, 64], [0, 0, 64]]);
    assert_eq!(counts_of_a_message(8192, usual), [[0, 1, 8192], [0, 0, 8192]]);
    // The sender binds a window, is ready to send, and closes the window. The receiver reads, and has finished.
    assert_eq!(counts_of_a_message(MEBIBYTE, usual), [[0, 3, 0], [0, 2, 0]]);
    assert_eq!(counts_of_a_message(MEBIBYTE, windowless), [[0, 1, 0], [0, 2, 0]]);
}

#[test]
fn a_region_is_not_used_again_once_its_pages_have_changed() {
    steadily(1, Pose::default(), |job, process| {
        let (messenger, mut pages) = (Messenger::new(job)?, memmap2::MmapMut::map_anon(MEBIBYTE).unwrap());
        let into = Buffer::zeroed(MEBIBYTE)?;
        for round in 0..3 {
            pages.fill(round);
            let receive = messenger.start_receive(into.clone(), Rank(0), Tag(0))?;
            messenger.send(&pages, Rank(0), Tag(0))?;
            assert_eq!(receive.wait()?.1.get::<u8>(MEBIBYTE - 1)?, round);
            // SAFETY: nothing refers to the pages.
            unsafe { pages.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, 8192, 4096) }.unwrap();
            process.note_new_pages(&pages[8192..][..4096]);
        }
        assert_eq!(job.node().registrations(), 4);
        Ok(())
    });
}

#[test]
fn the_cache_stays_within_the_memlock_limit_and_evicts_the_least_recently_used() {
    steadily(1, Pose { memlock: Some(8 << 20), ..Pose::default() }, |job, _| {
        let messenger = Messenger::new(job)?;
        let buffers = (0..6).map(|_| Buffer::zeroed(MEBIBYTE)).collect::<Result<Vec<_>>>()?;
        let mut registrations = Vec::new();
        for source in [1, 2, 3, 1, 4, 1, 3, 2, 5] {
            let before = job.node().registrations();
            let send = messenger.start_send(buffers[source].clone(), Rank(0), Tag(0))?;
            messenger.start_receive(buffers[0].clone(), Rank(0), Tag(0))?.wait()?;
            drop(send.wait()?);
            registrations.push(job.node().registrations() - before);
        }
        assert_eq!(registrations, [2, 1, 1, 0, 1, 0, 0, 1, 1]);
        Ok(())
    });
}

/// The time of the last of three runs of `work`, which all ranks start together.
fn time(job: &Job, process: &Process, mut work: impl FnMut() -> Result<()>) -> Result<Duration> {
    let mut elapsed = Duration::ZERO;
    for _ in 0..3 {
        job.barrier()?;
        let start = process.now();
        work()?;
        elapsed = process.now() - start;
    }
    Ok(elapsed)
}

fn gigabytes_per_second(bytes: usize, time: Duration) -> f64 {
    bytes as f64 / time.as_nanos() as f64
}

#[test]
fn a_paged_cache_moves_nearly_as_fast_as_contiguous_memory() {
    let rate = |page: usize| {
        let times = steadily(2, Pose::default(), |job, process| {
            let messenger = Messenger::new(job)?;
            let cache = Buffer::gather((0..32 * MEBIBYTE / page).map(|_| Buffer::zeroed(page).unwrap()))?;
            time(job, process, || match job.rank() {
                Rank(0) => messenger.start_send(cache.clone(), Rank(1), Tag(0))?.wait().map(drop),
                _ => messenger.start_receive(cache.clone(), Rank(0), Tag(0))?.wait().map(drop),
            })
        });
        gigabytes_per_second(32 * MEBIBYTE, times[1])
    };
    let [whole, large, small] = [32 * MEBIBYTE, MEBIBYTE, 64 << 10].map(rate);
    assert!(whole > 47.5 && large.min(small) > 0.9 * whole, "{whole}, {large} and {small} GB/s");
}

#[test]
fn long_operations_on_a_window_go_in_large_requests() {
    steadily(2, Pose::default(), |job, process| {
        let window = Window::allocate(&job.world(), MEBIBYTE)?;
        let (epoch, mut values) = (window.lock_all(Assertions::NO_CHECK)?, vec![1.0_f32; MEBIBYTE / 4]);
        let mut rate = |work: &dyn Fn(&mut [f32]) -> Result<()>| {
            let work = || {
                if job.rank() == Rank(0) {
                    work(&mut values).and_then(|()| epoch.flush(Rank(1)))
                } else {
                    Ok(())
                }
            };
            time(job, process, work).map(|time| gigabytes_per_second(MEBIBYTE, time))
        };
        let put = rate(&|values| epoch.put(Rank(1), 0, values))?;
        let sum = rate(&|values| epoch.accumulate(Rank(1), 0, Operation::Sum, values))?;
        let get = rate(&|values| epoch.get(Rank(1), 0, values))?;
        if job.rank() == Rank(0) {
            assert!(put > 40.0 && get > 40.0 && sum > 5.0, "{put}, {get} and {sum} GB/s");
            assert!(values.iter().all(|&value| value == 4.0));
        }
        epoch.unlock()?;
        window.free()
    });
}

#[test]
fn a_peer_that_comes_after_many_have_gone_quiet_is_served_like_the_first() {
    let times = steadily(16, Pose::default(), |job, process| {
        let (messenger, mut elapsed) = (Messenger::new(job)?, Duration::ZERO);
        for sender in (1..16).map(Rank) {
            for _ in 0..4 {
                process.rendezvous();
                let start = process.now();
                let buffers = std::iter::repeat_with(|| vec![0_u8; 5000])
                    .take(if job.rank() == sender || job.rank() == Rank(0) { 150 } else { 0 });
                let start_one = |it| {
                    if job.rank() == sender {
                        messenger.start_send(it, Rank(0), Tag(0))
                    } else {
                        messenger.start_receive(it, sender, Tag(0))
                    }
                };
                wait_all(&mut buffers.map(start_one).collect::<Result<Vec<_>>>()?, None)?;
                if job.rank() == sender {
                    messenger.receive::<u8>(&mut [], Rank(0), Tag(1))?;
                    elapsed = process.now() - start;
                } else if job.rank() == Rank(0) {
                    messenger.send::<u8>(&[], sender, Tag(1))?;
                }
            }
        }
        Ok(elapsed)
    });
    assert!(times[2..].iter().all(|&time| time < times[1] * 11 / 10), "{times:?}");
}
