//! The simulator does what hardware may do and soft-RoCE does not, so code that assumes otherwise fails.

use portcullis_verbs::Operation::*;
use portcullis_verbs::sim::Pose;
use portcullis_verbs::*;

use crate::rig::{Rig, join, pattern, post};

#[test]
fn a_write_overtakes_an_earlier_read_or_atomic_unless_fenced() {
    let overtakes = |first: fn(RemoteAddress) -> Operation, fenced| {
        Rig::seeds_where(|rig| {
            let (mut a, b) = rig.pair();
            let write = SendRequest { fenced, ..SendRequest::new(Write(b.remote(0)), a.fill(8, &[2; 8])) };
            a.post(&[SendRequest::new(first(b.remote(0)), a.local(0, 8)), write.signalled()]).unwrap();
            a.next();
            a.word(0) != 0
        })
    };
    for first in [Read, |word| FetchAdd(word, 1)] {
        assert!(overtakes(first, false) > 0);
        assert_eq!(overtakes(first, true), 0);
    }
}

#[test]
fn an_atomic_overtakes_an_earlier_one_but_a_read_does_not() {
    let overtakes = |second: fn(RemoteAddress) -> Operation| {
        Rig::seeds_where(|rig| {
            let (mut a, b) = rig.pair();
            let first = SendRequest::new(FetchAdd(b.remote(0), 1), a.local(0, 8));
            a.post(&[first, SendRequest::new(second(b.remote(0)), a.local(8, 8)).signalled()]).unwrap();
            a.next();
            a.word(8) == 0
        })
    };
    assert!(overtakes(|word| FetchAdd(word, 1)) > 0);
    assert_eq!(overtakes(Read), 0);
}

#[test]
fn the_last_byte_of_a_write_can_land_before_the_first() {
    let early = Rig::seeds_where(|rig| {
        let (mut a, mut b) = rig.pair();
        a.post(&[SendRequest::new(Write(b.remote(0)), a.fill(0, &[1; 64]))]).unwrap();
        b.host.until(|host| (host.bytes(63, 1) == [1]).then_some(()));
        b.bytes(0, 1) == [0]
    });
    assert!(early > 0);
}

#[test]
fn separate_queue_pairs_are_unordered() {
    let swapped = Rig::seeds_where(|rig| {
        let (mut a, mut b) = rig.pair();
        let (mut ours, mut theirs) = (a.host.queue_pair(None), b.host.queue_pair(None));
        join(&mut ours, &mut theirs);
        a.post(&[SendRequest::new(Write(b.remote(0)), a.fill(0, &[1]))]).unwrap();
        post(&mut ours, &[SendRequest::new(Write(b.remote(0)), a.fill(1, &[2]))]).unwrap();
        rig.settle();
        b.bytes(0, 1) == [1]
    });
    assert!((1..200).contains(&swapped));
}

#[test]
fn a_source_buffer_is_read_after_the_post_returns() {
    let rig = Rig::simulated(0);
    let (mut a, b) = rig.pair();
    a.post(&[SendRequest::new(Write(b.remote(0)), a.fill(0, &[1; 8]))]).unwrap();
    a.fill(0, &[2; 8]);
    rig.settle();
    assert_eq!(b.bytes(0, 8), [2; 8]);
}

#[test]
fn atomics_lose_the_processors_updates_unless_they_are_global() {
    let lost = |atomics| {
        let rig = Rig::simulated(0);
        let pose = Pose {
            capabilities: Capabilities { atomics, ..Pose::default().capabilities },
            ..Pose::default()
        };
        let (mut a, b) = rig.pair_of(pose, pose);
        a.post(&[SendRequest::new(FetchAdd(b.remote(0), 1), a.local(0, 8))]).unwrap();
        let mut updates = 1;
        while rig.network().step() {
            b.fill(0, &(b.word(0) + 1).to_ne_bytes());
            updates += 1;
        }
        updates - b.word(0)
    };
    assert_eq!((lost(Atomics::Device), lost(Atomics::Global)), (1, 0));
}

#[test]
fn atomics_from_many_queue_pairs_lose_none_of_each_other() {
    Rig::with_each_seed(|rig| {
        let (mut a, mut b) = (rig.host(1, Pose::default()), rig.host(2, Pose::default()));
        let mut pairs: Vec<_> = (0..4).map(|_| (a.queue_pair(None), b.queue_pair(None))).collect();
        for (ours, theirs) in &mut pairs {
            join(ours, theirs);
            post(ours, &[SendRequest::new(FetchAdd(b.remote(0), 1), a.local(0, 8)); 16]).unwrap();
        }
        rig.settle();
        assert_eq!(b.word(0), 64);
    });
}

#[test]
fn device_memory_stays_stale_until_the_adapter_reads_it() {
    let rig = Rig::simulated(0);
    let (mut a, mut b) = rig.pair();
    // SAFETY: the mark is dropped before the host.
    let _mark = unsafe { b.node().mark_device_memory(b.at(0), 4096) };
    b.receive(0, 0, 100).unwrap();
    a.run(Send, a.fill(0, &pattern(100)));
    assert_eq!(b.next().status(), Status::SUCCESS);
    a.run(Read(b.remote(4096)), a.local(0, 1));
    assert_eq!(b.bytes(0, 100), [0; 100]);
    a.run(Read(b.remote(0)), a.local(0, 1));
    assert_eq!(b.bytes(0, 100), pattern(100));
}

#[test]
fn the_same_seed_gives_the_same_run() {
    let time = |seed| {
        let rig = Rig::simulated(seed);
        let (mut a, b) = rig.pair();
        (0..20).for_each(|_| _ = a.run(Read(b.remote(0)), a.local(0, 999)));
        rig.network().now()
    };
    assert_eq!(time(1), time(1));
    assert_ne!(time(1), time(2));
}
