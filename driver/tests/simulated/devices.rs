//! The driver on each kind of adapter.

use portcullis::sim::{Pose, Process, World};
use portcullis::{ErrorKind, Job, Node, Settings};

use crate::member::{Member, pattern};

/// Either side of each inline limit, of a frame, and of the switch to a read.
const SIZES: [usize; 14] = [0, 1, 52, 53, 57, 58, 176, 177, 8192, 8193, 16_383, 16_384, 65_537, 1 << 20];

fn put_and_get_every_size(process: &Process) {
    let (member, rank, size) = (Member::join(process, 1 << 20), process.rank(), process.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    for length in SIZES {
        assert_eq!(member.put(next, length).failure, None);
        member.outbox.write(0, &vec![0_u8; length]).unwrap();
        assert_eq!(member.get(next, length).failure, None);
        process.rendezvous();
        assert!(member.inbox.to_vec::<u8>()[..length] == pattern(previous, length), "a put of {length}");
        assert!(member.outbox.to_vec::<u8>()[..length] == pattern(rank, length), "a get of {length}");
        member.inbox.write(0, &vec![0_u8; length]).unwrap();
        process.rendezvous();
    }
}

#[test]
fn puts_and_gets_of_every_size_work_on_every_kind_of_adapter() {
    for (seed, (name, pose)) in (0..).zip(Pose::catalogue()) {
        let run = World::new(3, seed).with_pose(pose).run(put_and_get_every_size);
        run.unwrap_or_else(|failure| panic!("on {name}, {failure}"));
    }
}

#[test]
fn unlike_adapters_agree_on_the_lesser_limits() {
    let mut modest = Pose::named("no-srq").unwrap();
    (modest.mtu, modest.max_inline, modest.capabilities.max_reads_served) = (1024, 48, 1);
    modest.capabilities.max_queue_depth = 32;
    let run = World::new(2, 0).run(|process| {
        if process.rank() == 1 {
            process.set_pose(modest);
        }
        put_and_get_every_size(process);
    });
    run.unwrap();
}

#[test]
fn large_transfers_are_copied_when_memlock_leaves_no_room_to_pin_them() {
    let pose = Pose { memlock: Some(1 << 20), ..Pose::default() };
    World::new(2, 0).with_pose(pose).run(put_and_get_every_size).unwrap();
}

#[test]
fn a_memlock_limit_too_low_to_start_is_named_with_its_cure() {
    let pose = Pose { memlock: Some(64 << 10), ..Pose::default() };
    let run = World::new(1, 0).with_pose(pose).run(|_| {
        let error = Node::open(&Settings::default()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::LimitReached);
        assert!(["64 KiB", "ulimit -l"].iter().all(|part| error.to_string().contains(part)), "{error}");
    });
    assert_eq!(run.unwrap().ranks[0].counts.pinned_bytes, 0);
}

#[test]
fn the_traffic_class_and_the_service_level_reach_both_ends_of_a_connection() {
    let run = World::new(2, 0).run(|process| {
        let mut settings = Settings::default();
        (settings.traffic_class, settings.service_level) = (104, 3);
        Job::join_with(&settings).unwrap().barrier().unwrap();
        let path = process.adapter().latest_path().unwrap();
        assert_eq!((path.traffic_class, path.service_level), (104, 3));
        settings.service_level = 16;
        assert_eq!(Node::open(&settings).unwrap_err().kind(), ErrorKind::Setting);
    });
    run.unwrap();
}
