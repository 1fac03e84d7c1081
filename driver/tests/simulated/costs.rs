//! What operations cost the adapter.

use std::time::Duration;

use portcullis::sim::{Counts, Process, World};

use crate::member::Member;

/// What `work` on rank 0 costs each of two ranks, once their credits have grown.
fn cost_of(work: impl Fn(&Process, &Member)) -> [Counts; 2] {
    let outcome = World::new(2, 0).run(|process| {
        let member = Member::join(process, 1 << 20);
        let settle = |work: &dyn Fn()| {
            process.rendezvous();
            if process.rank() == 0 {
                work();
            }
            process.rendezvous();
            process.spend(Duration::from_millis(100));
            process.adapter().counts()
        };
        let before = settle(&|| {
            (0..200).for_each(|_| member.interface.put(&member.transfer(1, 8192)).unwrap());
            member.put(1, 1 << 20);
        });
        let mut after = settle(&|| work(process, &member));
        process.rendezvous();
        after.work_requests -= before.work_requests;
        after.doorbells -= before.doorbells;
        after.registrations -= before.registrations;
        after
    });
    let ranks = outcome.unwrap().ranks;
    [0, 1].map(|rank| ranks[rank].value.unwrap())
}

#[test]
fn a_small_put_costs_one_work_request_and_one_doorbell() {
    let [sender, receiver] = cost_of(|process, member| {
        for _ in 0..160 {
            member.interface.put(&member.transfer(1, 8)).unwrap();
            process.spend(Duration::from_micros(200));
        }
    });
    assert_eq!((sender.work_requests, sender.doorbells, sender.registrations), (160, 160, 0));
    assert!(receiver.work_requests <= 10, "credits go back half a window at a time: {receiver:?}");
}

#[test]
fn a_bundle_of_small_puts_shares_one_work_request() {
    let [sender, _] = cost_of(|_, member| {
        let _bundle = member.interface.bundle();
        (0..100).for_each(|_| member.interface.put(&member.transfer(1, 8)).unwrap());
    });
    assert_eq!((sender.work_requests, sender.doorbells), (1, 1));
}

#[test]
fn a_burst_of_small_puts_shares_doorbells_unasked() {
    let [sender, _] =
        cost_of(|_, member| (0..1000).for_each(|_| member.interface.put(&member.transfer(1, 8)).unwrap()));
    assert!(sender.work_requests <= 25 && sender.doorbells <= 15, "{sender:?}");
}

#[test]
fn a_large_put_costs_a_header_a_read_and_one_answer() {
    let [sender, receiver] = cost_of(|_, member| _ = member.put(1, 1 << 20));
    // The sender also binds a window, and closes it. The receiver reads, says so and acknowledges. The last two may share a packet.
    assert_eq!((sender.work_requests, receiver.doorbells), (3, 2), "{receiver:?}");
    assert_eq!((sender.registrations, receiver.registrations), (0, 0));
}

#[test]
fn an_idle_interface_pins_under_four_mebibytes() {
    let outcome = World::new(1, 0).run(|process| drop(Member::join(process, 8))).unwrap();
    assert!((1..4 << 20).contains(&outcome.ranks[0].counts.peak_pinned_bytes));
}
