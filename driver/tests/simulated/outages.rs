//! Links that fail, and come back or do not.

use std::time::Duration;

use portcullis::message::{Messenger, Tag};
use portcullis::portals::Operation;
use portcullis::sim::{Cable, Pose, Process, Status, World};
use portcullis::window::{Assertions, LockKind, Window};
use portcullis::{Buffer, ErrorKind, Job, Rank, Result, Settings};
use portcullis_verbs::AsyncEvent;

use crate::member::{Member, pattern};

const MINUTE: Duration = Duration::from_secs(60);

fn pair(seed: u64, rails: u8) -> World {
    World::new(2, seed).with_ranks_per_host(1).with_rails(rails)
}

fn in_job<T>(world: World, body: impl Fn(&Job, &Process) -> Result<T>) -> Vec<T> {
    let outcome = world.run(|process| body(&Job::join_with(&Settings::default()).unwrap(), process).unwrap());
    let ranks = outcome.unwrap_or_else(|failure| panic!("{failure}, in {world:?}")).ranks;
    ranks.into_iter().filter_map(|rank| rank.value).collect()
}

/// Both ranks send each other these lengths at once, and check what comes. `between` runs before each send.
fn exchange(messenger: &Messenger, lengths: &[usize], mut between: impl FnMut(usize)) -> Result<()> {
    let (own, other) = (messenger.rank().0, Rank(1 - messenger.rank().0));
    let start = |(turn, &length)| {
        between(turn);
        messenger.start_send(pattern(own + 2 * turn as u32, length), other, Tag(0))
    };
    let sends = lengths.iter().enumerate().map(start).collect::<Result<Vec<_>>>()?;
    for (turn, &length) in (0..).zip(lengths) {
        let (status, bytes) = messenger.start_receive(vec![0_u8; length], other, Tag(0))?.wait()?;
        assert!(status.length == length && bytes == pattern(other.0 + 2 * turn, length), "message {turn}");
    }
    sends.into_iter().try_for_each(|send| send.wait().map(drop))
}

/// Ranks 13 and 14 of 16 have no connection yet, and the one puts to the other.
fn make_a_first_call(process: &Process, member: &Member) {
    match process.rank() {
        13 => assert_eq!(member.put(14, 8).failure, None, "{}", member.failure_of(14)),
        14 => member.await_arrivals(1),
        _ => {}
    }
    member.job.barrier().unwrap();
}

#[test]
fn messages_arrive_once_and_in_order_through_a_minute_with_no_path() {
    let lengths = [8, 3000, 8192, 0, 300_000, 100, 20_000].repeat(6);
    for (seed, (_, pose)) in (0..27).zip(Pose::catalogue().into_iter().cycle()) {
        let times = in_job(pair(seed, 1).with_pose(pose), |job, process| {
            let (messenger, victim) = (Messenger::new(job)?, process.random(lengths.len() as u64) as usize);
            exchange(&messenger, &lengths, |turn| {
                process.spend(Duration::from_nanos(process.random(3000)));
                if turn == victim && job.rank() == Rank(0) {
                    process.cut(Cable::Rail(0), Some(MINUTE));
                    process.cut(Cable::SideChannel, Some(MINUTE));
                }
            })?;
            job.barrier().map(|()| process.now())
        });
        assert!(times.iter().all(|time| (60..80).contains(&time.as_secs())), "seed {seed}: {times:?}");
    }
}

#[test]
fn a_repair_survives_the_loss_of_each_of_its_steps() {
    for (victim, records) in (0..2).flat_map(|victim| (0..8).map(move |records| (victim, records))) {
        in_job(pair(records.into(), 1), |job, process| {
            let messenger = Messenger::new(job)?;
            exchange(&messenger, &[8], |_| ())?;
            if process.rank() == victim {
                process.cut_after_records(records, Duration::from_secs(11));
            }
            for after in [5, 2, 0] {
                process.adapter().fail_request(after, Status::LOCAL_OPERATION);
                exchange(&messenger, &[100, 5000, 100, 40_000, 100, 100, 100, 100], |_| ())?;
            }
            job.barrier()
        });
    }
}

#[test]
fn a_first_call_in_the_middle_of_a_job_survives_the_loss_of_each_of_its_steps() {
    for (victim, records) in
        [13, 14].into_iter().flat_map(|victim| (0..7).map(move |records| (victim, records)))
    {
        let world = World::new(16, records.into()).with_ranks_per_host(1);
        let run = world.run(|process| {
            let member = Member::join(process, 8);
            if process.rank() == victim {
                process.cut_after_records(records, Duration::from_secs(11));
            }
            process.rendezvous();
            make_a_first_call(process, &member);
        });
        run.unwrap_or_else(|failure| panic!("after {records} records of rank {victim}, {failure}"));
    }
}

#[test]
fn traffic_leaves_a_rail_that_is_down_and_returns_when_it_is_repaired() {
    for rail in 0..2 {
        in_job(pair(rail.into(), 2), |job, process| {
            let messenger = Messenger::new(job)?;
            // The bytes that each rail carries of some long messages, once earlier ones have settled which work.
            let shares = || {
                let carried = || Vec::from_iter(process.adapters().iter().map(|it| it.counts().bytes));
                for _ in 0..3 {
                    exchange(&messenger, &[8, 1 << 20], |_| ())?;
                    process.spend(Duration::from_secs(11));
                }
                let before = carried();
                exchange(&messenger, &[1 << 20; 4], |_| ())?;
                Result::<_>::Ok([0, 1].map(|rail| (carried()[rail] - before[rail]) >> 20))
            };
            assert_eq!(shares()?, [2, 2]);
            if job.rank() == Rank(1) {
                process.cut(Cable::Rail(rail), Some(10 * MINUTE));
            }
            assert_eq!(shares()?, if rail == 0 { [0, 4] } else { [4, 0] });
            assert!(process.now() < 3 * MINUTE, "{:?}", process.now());
            process.spend(10 * MINUTE);
            assert_eq!(shares()?, [2, 2]);
            job.barrier()
        });
    }
}

#[test]
fn a_peer_with_no_path_is_given_up_after_five_minutes_and_one_that_dies_at_once() {
    for (dies, seconds) in [(false, 300..330), (true, 30..31)] {
        let run = pair(0, 1).run(|process| {
            let member = Member::join(process, 8);
            if process.rank() == 1 {
                process.cut(Cable::Rail(0), None);
                process.spend(if dies { MINUTE / 2 } else { 6 * MINUTE });
                return process.kill();
            }
            process.spend(Duration::from_millis(1));
            assert!(member.put(1, 8).failure.is_some());
            let cause = if dies { "its process died" } else { "raise PORTCULLIS_OUTAGE" };
            assert!(member.failure_of(1).contains(cause), "{}", member.failure_of(1));
            assert!(seconds.contains(&process.now().as_secs()), "{:?}", process.now());
        });
        run.unwrap();
    }
}

#[test]
fn a_windows_puts_and_gets_go_on_and_an_atomic_in_doubt_fails_by_name() {
    for (seed, rails) in (0..12).zip([1, 2].into_iter().cycle()) {
        in_job(pair(seed, rails), |job, process| {
            let window = Window::allocate(&job.world(), 1 << 16)?;
            let epoch = window.lock_all(Assertions::NO_CHECK)?;
            if job.rank() == Rank(1) {
                assert_eq!(job.barrier().unwrap_err().kind(), ErrorKind::PeerFailed);
                assert!(window.memory().get::<u64>(0)? <= 1);
                return Ok(());
            }
            let cut = || {
                process.spend(Duration::from_nanos(process.random(4000)));
                process.cut(Cable::Rail(0), Some(MINUTE));
            };
            let (expected, mut found) = (pattern(3, 40_000), vec![0_u8; 40_000]);
            for (turn, range) in [0..8, 8..100, 100..9000, 9000..9008, 9008..40_000].into_iter().enumerate() {
                epoch.put(Rank(1), 8 + range.start, &expected[range])?;
                (turn == seed as usize % 5).then(cut);
            }
            epoch.flush(Rank(1))?;
            cut();
            epoch.get(Rank(1), 8, &mut found)?;
            assert!(found == expected && process.now() > MINUTE);
            cut();
            let error = epoch.fetch_and_op(Rank(1), 0, Operation::Sum, 1_u64).unwrap_err();
            assert!(error.to_string().contains("during an atomic operation"), "{error}");
            Ok(())
        });
    }
}

#[test]
fn a_wait_for_a_lock_fails_once_its_holder_has_lost_the_target() {
    let [target, holder, waiter] = [13, 14, 11].map(Rank);
    let run = World::new(16, 0).with_ranks_per_host(1).run(|process| {
        let job = Job::join().unwrap();
        if [target, holder, waiter].contains(&job.rank()) {
            let window = Window::allocate(&job.group(&[target, holder, waiter]).unwrap(), 8).unwrap();
            let lock = || window.lock(Rank(0), LockKind::Exclusive, Assertions::empty());
            if job.rank() == holder {
                let lock = lock().unwrap();
                process.spend(Duration::from_secs(2));
                process.adapter().fail_request(0, Status::REMOTE_ACCESS);
                lock.unlock().unwrap_err();
            } else if job.rank() == waiter {
                process.spend(Duration::from_secs(1));
                let error = lock().map(drop).unwrap_err();
                assert!(error.to_string().contains("cannot be had") && process.now() < MINUTE, "{error}");
            }
            process.spend(2 * MINUTE);
        }
        process.rendezvous();
    });
    run.unwrap();
}

#[test]
fn a_message_is_replayed_ahead_of_puts_that_hold_every_send_buffer() {
    for (seed, (name, pose)) in (0..).zip(Pose::catalogue()) {
        in_job(pair(seed, 1).with_pose(pose), |job, process| {
            let (window, messenger) = (Window::allocate(&job.world(), 4096)?, Messenger::new(job)?);
            let (epoch, data) = (window.lock_all(Assertions::NO_CHECK)?, pattern(1, 4096));
            if job.rank() == Rank(0) {
                epoch.put(Rank(1), 0, &[0_u8])?;
                epoch.flush(Rank(1))?;
                process.cut(Cable::Rail(0), Some(MINUTE));
                messenger.send(&[7_u8], Rank(1), Tag(0))?;
                (0..400).try_for_each(|_| epoch.put(Rank(1), 0, &data))?;
            } else {
                messenger.receive(&mut [0_u8], Rank(0), Tag(0))?;
            }
            epoch.unlock()?;
            job.barrier()?;
            assert!(job.rank() == Rank(0) || window.memory().to_vec::<u8>() == data, "on {name}");
            window.free()
        });
    }
}

#[test]
fn a_peer_that_is_cut_off_holds_up_no_other() {
    in_job(World::new(3, 0).with_ranks_per_host(1), |job, process| {
        let (window, messenger) = (Window::allocate(&job.world(), 4096)?, Messenger::new(job)?);
        let (epoch, data) = (window.lock_all(Assertions::NO_CHECK)?, pattern(1, 4096));
        match job.rank().0 {
            0 => {
                epoch.put(Rank(1), 0, &[0_u8])?;
                epoch.flush(Rank(1))?;
                process.other(1).cut(Cable::Rail(0), Some(MINUTE));
                (0..120).try_for_each(|_| epoch.put(Rank(1), 0, &data))?;
                for _ in 0..100 {
                    messenger.send(&data, Rank(2), Tag(0))?;
                }
            }
            2 => {
                (0..100).try_for_each(|_| messenger.receive_vec::<u8>(Rank(0), Tag(0)).map(drop))?;
                assert!(process.now() < MINUTE / 2);
            }
            _ => {}
        }
        epoch.unlock()?;
        window.free()
    });
}

#[test]
fn a_first_call_passes_over_an_adapter_that_has_failed() {
    for (victim, rail) in [13, 14].into_iter().flat_map(|victim| [(victim, 0), (victim, 1)]) {
        let run = World::new(16, 0).with_ranks_per_host(1).with_rails(2).run(|process| {
            let member = Member::join(process, 8);
            if process.rank() == victim {
                process.adapters()[rail].raise(AsyncEvent::DeviceFailed);
            }
            process.spend(MINUTE);
            make_a_first_call(process, &member);
        });
        run.unwrap_or_else(|failure| panic!("without rail {rail} of rank {victim}, {failure}"));
    }
}

#[test]
fn a_windows_long_puts_and_gets_are_striped() {
    const LENGTH: usize = 8 << 20;
    in_job(pair(1, 2), |job, process| {
        let window = Window::allocate(&job.world(), LENGTH)?;
        let (epoch, other) = (window.lock_all(Assertions::NO_CHECK)?, Rank(1 - job.rank().0));
        let carried = || Vec::from_iter(process.adapters().iter().map(|it| it.counts().bytes));
        let (mut shares, mut back) = ([0; 2], vec![0_u8; LENGTH]);
        // The first round has the second rail's queue pair made.
        for round in 0..2 {
            let (data, before) = (pattern(round + job.rank().0, LENGTH), carried());
            epoch.put(other, 0, &data)?;
            epoch.get(other, 0, &mut back)?;
            let (source, inbox) = (Buffer::from_slice(&pattern(7, LENGTH))?, Buffer::zeroed(LENGTH)?);
            epoch.put_from(other, 0, &source)?;
            epoch.flush(other)?;
            epoch.get_into(other, 0, &inbox)?;
            epoch.flush(other)?;
            assert!(back == data && inbox.to_vec::<u8>() == source.to_vec::<u8>());
            job.barrier()?;
            shares = [0, 1].map(|rail| (carried()[rail] - before[rail]) >> 20);
            job.barrier()?;
        }
        assert_eq!(shares, [16, 16]);
        epoch.unlock()?;
        window.free()
    });
}

/// Each of the two tells the job that the other has died, and needs the answer before it can close.
#[test]
fn two_living_ranks_that_lose_each_other_can_close() {
    for seed in 0..20 {
        in_job(World::new(4, seed).with_ranks_per_host(1), |job, process| {
            let messenger = Messenger::new(job)?;
            job.barrier()?;
            process.spend(MINUTE);
            let source = match job.rank().0 {
                0 => {
                    process.adapter().fail_request(0, Status::REMOTE_ACCESS);
                    messenger.send(&[1_u8], Rank(1), Tag(0))?;
                    Rank(1)
                }
                rank => Rank(rank - 1),
            };
            assert_eq!(
                messenger.receive(&mut [0_u8], source, Tag(1)).unwrap_err().kind(),
                ErrorKind::PeerFailed
            );
            Ok(())
        });
    }
}
