//! A fault is an error that names its cause, never a hang.

use std::time::Duration;

use portcullis::portals::{Ack, EventKind, Failure};
use portcullis::sim::{Process, Status, World};
use portcullis::{ErrorKind, Job, Rank};
use portcullis_verbs::AsyncEvent;

use crate::member::Member;
use crate::seeds;

const UNDELIVERABLE: Option<Failure> = Some(Failure::Undeliverable);

/// Rank 0 runs `test` once it is connected to rank 1, which computes.
fn with_a_connected_peer(seed: u64, test: impl Fn(&Process, &Member)) {
    let run = World::new(2, seed).run(|process| {
        let member = Member::join(process, 1 << 20);
        if process.rank() == 0 {
            assert_eq!(member.put(1, 8).failure, None);
            test(process, &member);
        }
        process.rendezvous();
    });
    assert!(run.unwrap().ranks.iter().all(|rank| rank.counts.pinned_bytes == 0));
}

#[test]
fn a_post_that_fails_for_good_surfaces_and_is_not_retried() {
    for length in [8, 9000, 1 << 20] {
        with_a_connected_peer(0, |process, member| {
            let before = process.adapter().counts().doorbells;
            process.adapter().fail_posts(0, libc::EINVAL);
            assert_eq!(member.put(1, length).failure, UNDELIVERABLE);
            assert!(member.failure_of(1).contains("ibv_post_send failed: Invalid argument"));
            process.spend(Duration::from_secs(60));
            assert_eq!(process.adapter().counts().doorbells, before + 1);
        });
    }
}

#[test]
fn a_fault_at_any_request_of_a_transfer_ends_it_at_the_initiator() {
    for seed in seeds(200) {
        with_a_connected_peer(seed, |process, member| {
            let (adapter, after) = (process.other(process.random(2) as u32).adapter(), process.random(8));
            match seed % 2 {
                0 => adapter.fail_posts(after, libc::EINVAL),
                _ => adapter.fail_request(after, Status::REMOTE_ACCESS),
            }
            let length = [8, 12_000, 1 << 20][process.random(3) as usize];
            let attempt = |round| if round % 2 == 0 { member.put(1, length) } else { member.get(1, length) };
            assert_eq!((0..20).map(attempt).find_map(|event| event.failure), UNDELIVERABLE);
            assert!(member.failure_of(1).contains("rank 1"));
        });
    }
}

/// A dying process loses its registered memory before its sockets.
#[test]
fn a_peer_whose_memory_is_gone_is_said_to_have_died() {
    for status in [Status::REMOTE_ACCESS, Status::REMOTE_OPERATION] {
        with_a_connected_peer(0, |process, member| {
            process.adapter().fail_request(0, status);
            assert_eq!(member.put(1, 8).failure, UNDELIVERABLE);
            assert!(member.failure_of(1).ends_with("because its process died"), "{}", member.failure_of(1));
        });
    }
}

#[test]
fn a_peer_that_dies_at_any_moment_of_a_large_get_ends_it() {
    let failed = std::cell::Cell::new(0);
    for seed in seeds(100) {
        with_a_connected_peer(seed, |process, member| {
            member.interface.get(&member.transfer(1, 1 << 20)).unwrap();
            process.spend(Duration::from_micros(seed % 100 * 3));
            process.other(1).kill();
            if member.event(EventKind::Reply).failure.is_some() {
                assert!(member.failure_of(1).contains("rank 1 (pid 1001 on host0"));
                failed.set(failed.get() + 1);
            }
            assert!(process.now() < Duration::from_secs(1), "the side channel tells at once");
        });
    }
    assert!(
        (1..seeds(100).count()).contains(&failed.get()),
        "some gets end before the death, and some do not"
    );
}

#[test]
fn a_peer_that_is_cut_off_fails_once_its_outage_is_over() {
    with_a_connected_peer(0, |process, member| {
        let start = process.now();
        process.other(1).cut_off();
        assert_eq!(member.put(1, 8).failure, UNDELIVERABLE);
        let (settings, waited) = (member.job.node().settings(), process.now() - start);
        assert!((settings.outage..settings.outage + 3 * settings.timeout).contains(&waited), "{waited:?}");
    });
}

#[test]
fn every_operation_that_waited_for_a_lost_peer_fails() {
    with_a_connected_peer(0, |process, member| {
        process.other(1).cut_off();
        (0..1000).for_each(|_| member.interface.put(&member.transfer(1, 8192).ack(Ack::Full)).unwrap());
        let events = std::iter::repeat_with(|| member.event(EventKind::Ack));
        for ack in events.filter(|event| event.kind == EventKind::Ack).take(1000) {
            assert_eq!(ack.failure, UNDELIVERABLE);
        }
    });
}

#[test]
fn a_short_outage_of_the_link_loses_nothing() {
    with_a_connected_peer(0, |process, member| {
        process.adapter().set_silent(true);
        (0..100).for_each(|_| member.interface.put(&member.transfer(1, 9000)).unwrap());
        process.spend(Duration::from_secs(2));
        process.adapter().set_silent(false);
        assert_eq!(member.put(1, 8).failure, None);
    });
}

#[test]
fn the_adapters_events_become_the_cause_at_both_ends() {
    let events = [
        (AsyncEvent::DeviceFailed, "failed or was removed"),
        (AsyncEvent::QueueFailed("CQ error".into()), "reports: CQ error"),
    ];
    for (event, cause) in events {
        let run = World::new(2, 0).run(|process| {
            let (member, other) = (Member::join(process, 8), 1 - process.rank());
            if process.rank() == 0 {
                process.adapter().raise(event.clone());
            }
            process.spend(Duration::from_millis(10));
            assert_eq!(member.put(other, 8).failure, UNDELIVERABLE);
            let failure = member.failure_of(other);
            assert!(failure.contains(cause) && failure.contains("gave up") == (other == 0), "{failure}");
        });
        run.unwrap();
    }
}

#[test]
fn a_port_that_is_down_is_part_of_the_cause() {
    with_a_connected_peer(0, |process, member| {
        process.adapter().raise(AsyncEvent::PortDown(1));
        process.adapter().set_silent(true);
        assert_eq!(member.put(1, 8).failure, UNDELIVERABLE);
        assert!(member.failure_of(1).contains(":1 is down"), "{}", member.failure_of(1));
    });
}

#[test]
fn a_caller_that_dies_before_it_is_addressed_is_named_by_its_rank() {
    let run = World::new(3, 0).run(|process| {
        let member = Member::join(process, 8);
        if process.rank() == 2 {
            assert_eq!(member.put(1, 8).failure, None);
            process.kill();
        }
        process.spend(Duration::from_secs(1));
        assert!(member.failure_of(2).starts_with("rank 2 (pid 1002"), "{}", member.failure_of(2));
    });
    run.unwrap();
}

#[test]
fn ranks_that_disagree_on_a_groups_members_are_told_by_a_time_out() {
    let told = std::cell::Cell::new(0);
    let run = World::new(3, 0).run(|process| {
        let job = Job::join_with(&Default::default()).unwrap();
        let members = Vec::from_iter((0..if process.rank() == 0 { 2 } else { 3 }).map(Rank));
        let mut barrier = job.group(&members).unwrap().start_barrier().unwrap();
        let error = barrier.wait_timeout(Duration::from_secs(1)).unwrap_err().to_string();
        told.set(
            told.get() + u32::from(error.contains("has started a barrier in a group with other members")),
        );
        process.rendezvous();
    });
    run.unwrap();
    assert!(told.get() > 0);
}

#[test]
fn ranks_that_disagree_on_a_groups_members_and_block_fail_with_both_groups() {
    for seed in seeds(60) {
        let size = 3 + seed as u32 % 4 * 3;
        let run = World::new(size, seed).with_ranks_per_host(1 + seed as u32 % 3).run(|process| {
            let job = Job::join_with(&Default::default()).unwrap();
            // One rank leaves the last out.
            let is_odd = process.rank() == seed as u32 / 4 % (size - 1);
            let group = job.group(&Vec::from_iter((0..size - u32::from(is_odd)).map(Rank))).unwrap();
            let error = group.barrier().unwrap_err();
            let text = error.to_string();
            // Those who hear only through the odd one are told when it leaves.
            if is_odd || !text.contains("has left the job") && !text.contains("closed its node") {
                assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{text}");
                assert!(
                    [size - 1, size - 2].iter().all(|last| text.contains(&format!("[0-{last}]"))),
                    "{text}"
                );
            }
        });
        run.unwrap();
    }
}

#[test]
fn a_group_that_is_made_late_behind_a_slow_rank_is_no_disagreement() {
    let run = World::new(3, 0).run(|process| {
        let job = Job::join_with(&Default::default()).unwrap();
        let barrier = |members: [u32; 2]| job.group(&members.map(Rank)).unwrap().barrier().unwrap();
        if process.rank() == 2 {
            process.spend(Duration::from_secs(100));
        }
        [[1, 2], [0, 1]].into_iter().filter(|members| members.contains(&process.rank())).for_each(barrier);
        process.rendezvous();
    });
    run.unwrap();
}
