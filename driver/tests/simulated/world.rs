//! The simulator's own guarantees.

use std::time::Duration;

use portcullis::portals::{Action, MemoryDescriptor, Transfer};
use portcullis::sim::{Cause, Rule, World};
use portcullis::{Buffer, ErrorKind, Job, Node, ProgressMode, Rank, Settings};

use crate::member::{Member, pattern};

#[test]
fn the_same_seed_gives_the_same_run() {
    let run = |seed| {
        let outcome = World::new(5, seed).run(|process| {
            let member = Member::join(process, 100_000);
            (0..5).for_each(|rank| assert_eq!(member.put(rank, 100_000).failure, None));
            process.rendezvous();
            process.now()
        });
        format!("{:?}", outcome.unwrap())
    };
    assert_eq!(run(1), run(1));
    assert_ne!(run(1), run(2));
}

#[test]
fn a_wait_that_nothing_can_end_is_a_deadlock_that_names_the_seed_and_the_rank() {
    let failure = World::new(3, 42)
        .run(|process| {
            let member = Member::join(process, 8);
            member.await_arrivals((process.rank() == 1).into());
            process.rendezvous();
        })
        .unwrap_err();
    assert!(matches!(failure.cause, Cause::Deadlock(_)), "{failure}");
    let text = failure.to_string();
    assert!(text.contains("seed 42") && text.contains("rank 1 waits in the library"), "{text}");
}

#[test]
fn polling_for_ever_ends_at_the_time_limit() {
    let mut world = World::new(1, 0);
    world.time_limit = Duration::from_secs(10);
    let failure = world.run(|_| {
        let node = Node::open(&Settings::default()).unwrap();
        std::iter::repeat_with(|| node.progress()).count()
    });
    assert!(matches!(failure.unwrap_err().cause, Cause::TimeLimit(_)));
}

#[test]
fn a_panic_fails_the_run_and_names_its_rank() {
    let failure = World::new(2, 0).run(|process| {
        let member = Member::join(process, 8);
        assert!(process.rank() == 0, "on purpose");
        member.await_arrivals(1);
    });
    assert!(failure.unwrap_err().to_string().ends_with("rank 1 panicked: on purpose"));
}

#[test]
fn a_broken_rule_fails_the_run_and_names_its_rank() {
    const LENGTH: usize = 1 << 20;
    let failure = World::new(2, 0).run(|process| {
        let member = Member::join(process, LENGTH);
        member.put(1 - process.rank(), 8);
        if process.rank() == 1 {
            let mut memory = memmap2::MmapMut::map_anon(LENGTH).unwrap();
            // SAFETY: the rank waits below until the run has failed.
            let buffer = unsafe { Buffer::from_raw_parts(memory.as_mut_ptr(), LENGTH) };
            let descriptor = member.interface.bind(MemoryDescriptor::new(&buffer)).unwrap();
            member.interface.put(&Transfer::new(descriptor, LENGTH, Rank(0), member.portal)).unwrap();
            process.note_new_pages(&memory);
            process.rendezvous();
        }
        process.spend(Duration::from_secs(1));
    });
    let cause = failure.unwrap_err().cause;
    assert!(matches!(&cause, Cause::Violation(1, it) if it.rule == Rule::StaleRegion), "{cause:?}");
}

#[test]
fn a_time_out_passes_in_virtual_time() {
    let outcome = World::new(1, 0).run(|process| {
        let member = Member::join(process, 8);
        member.interface.wait_counter(member.arrived, 1, Duration::from_secs(600)).unwrap_err().kind()
    });
    let outcome = outcome.unwrap();
    assert_eq!((outcome.ranks[0].value, outcome.time.as_secs()), (Some(ErrorKind::TimedOut), 600));
}

#[test]
fn a_trigger_crosses_a_thousand_ranks_while_they_compute() {
    let run = World::new(1000, 0).run(|process| {
        let (member, rank) = (Member::join(process, 8), process.rank());
        let onward = Action::Put(member.transfer((rank + 1) % 1000, 8));
        member.interface.trigger(member.arrived, (rank != 0).into(), onward).unwrap();
        process.spend(Duration::from_secs(5));
        assert_eq!(member.inbox.to_vec::<u8>(), pattern((rank + 999) % 1000, 8));
        process.rendezvous();
    });
    run.unwrap();
}

#[test]
fn a_future_is_woken_by_the_helper() {
    let run = World::new(2, 0).run(|process| {
        let member = Member::join(process, 8);
        if process.rank() == 0 {
            process.spend(Duration::from_millis(5));
            member.put(1, 8);
        } else {
            assert_eq!(
                process.block_on(member.interface.wait_counter_async(member.arrived, 1)).unwrap().success,
                1
            );
        }
    });
    run.unwrap();
}

#[test]
fn ranks_of_one_host_share_its_address_and_its_ports() {
    let outcome = World::new(5, 0).with_ranks_per_host(3).run(|process| {
        let mut settings = Settings::default();
        (settings.port, settings.progress) = (Some(7), ProgressMode::Manual);
        let node = Node::open(&settings);
        process.rendezvous();
        node.map(|node| node.id().to_string()).map_err(|error| assert_eq!(error.kind(), ErrorKind::InUse))
    });
    let ids: Vec<_> =
        outcome.unwrap().ranks.into_iter().filter_map(|rank| rank.value.unwrap().ok()).collect();
    assert_eq!(ids, ["198.18.0.1:7", "198.18.0.2:7"]);
}

#[test]
fn aborting_the_job_ends_every_rank_and_not_the_test() {
    let outcome = World::new(3, 0).run(|process| {
        let job = Job::join_with(&Settings::default()).unwrap();
        process.rendezvous();
        if process.rank() == 2 {
            job.abort(9, "enough");
        }
        process.spend(Duration::from_secs(1));
    });
    let outcome = outcome.unwrap();
    assert_eq!(outcome.abort.map(|abort| abort.status), Some(9));
    assert!(outcome.ranks.iter().all(|rank| rank.value.is_none()));
}
