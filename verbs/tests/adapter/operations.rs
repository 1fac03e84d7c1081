//! Every operation, used rightly.

use portcullis_verbs::Operation::*;
use portcullis_verbs::sim::Pose;
use portcullis_verbs::*;

use crate::rig::{DEPTH, MEMORY, Rig, TIMEOUT, join, pattern, post};

on_every_adapter!(
    a_send_lands_in_the_next_receive,
    inline_data_is_copied_during_the_post_and_needs_no_key,
    a_write_lands_without_a_completion_at_the_peer,
    a_write_with_immediate_completes_a_receive,
    a_read_fetches_the_peers_memory,
    a_window_opens_its_own_bytes_until_it_is_invalidated,
    fetch_add_returns_the_old_value,
    compare_swap_replaces_only_the_expected_value,
    every_transfer_works_at_length_zero,
    a_chain_runs_in_order_and_one_completion_retires_it,
    a_fenced_write_waits_for_the_read_before_it,
    queue_pairs_draw_from_one_shared_receive_queue,
    a_queue_pair_can_be_its_own_peer,
    an_armed_queue_notifies_its_channel_once,
    slots_come_back_though_no_request_asks_for_a_completion,
    the_completion_queue_grows_and_keeps_its_entries,
    disconnecting_flushes_the_receives,
    disconnecting_from_a_shared_receive_queue_is_announced,
);

fn a_send_lands_in_the_next_receive(rig: &Rig) {
    let (mut a, mut b) = rig.pair();
    for (id, length) in [(7, 1), (8, 4097), (u32::MAX, 100_000)] {
        b.receive(id, 64, 100_000).unwrap();
        assert_eq!(a.run(Send, a.fill(3, &pattern(length))), Status::SUCCESS);
        let arrived = b.next();
        assert_eq!((arrived.receive_id(), arrived.length(), arrived.immediate()), (Some(id), length, None));
        assert_eq!(arrived.queue_pair(), b.queue_pair.endpoint().number);
        assert_eq!(b.bytes(64, length), pattern(length));
    }
}

fn inline_data_is_copied_during_the_post_and_needs_no_key(rig: &Rig) {
    let (mut a, mut b) = rig.pair();
    let length = a.queue_pair.max_inline();
    assert!(length >= 48);
    b.receive(0, 0, length).unwrap();
    let mut data = pattern(length);
    let local =
        LocalSlice { address: data.as_ptr().expose_provenance() as u64, length: length as u32, key: 0 };
    a.post(&[SendRequest { inline: true, ..SendRequest::new(Send, local) }]).unwrap();
    data.fill(0);
    assert_eq!(b.next().length(), length);
    assert_eq!(b.bytes(0, length), pattern(length));
}

fn a_write_lands_without_a_completion_at_the_peer(rig: &Rig) {
    let (mut a, mut b) = rig.pair();
    assert_eq!(a.run(Write(b.remote(5)), a.fill(0, &pattern(MEMORY - 5))), Status::SUCCESS);
    assert_eq!((b.bytes(0, 5), b.bytes(5, MEMORY - 5)), (vec![0; 5], pattern(MEMORY - 5)));
    assert!(b.host.poll().is_none());
}

fn a_write_with_immediate_completes_a_receive(rig: &Rig) {
    let (mut a, mut b) = rig.pair();
    b.receive(3, 0, 0).unwrap();
    assert_eq!(
        a.run(WriteWithImmediate(b.remote(8), 0x0102_0304), a.fill(0, &pattern(5000))),
        Status::SUCCESS
    );
    let arrived = b.next();
    assert_eq!(
        (arrived.receive_id(), arrived.length(), arrived.immediate()),
        (Some(3), 5000, Some(0x0102_0304))
    );
    assert_eq!(b.bytes(8, 5000), pattern(5000));
}

fn a_read_fetches_the_peers_memory(rig: &Rig) {
    let (mut a, b) = rig.pair();
    b.fill(9, &pattern(70_001));
    assert_eq!(a.run(Read(b.remote(9)), a.local(1, 70_001)), Status::SUCCESS);
    assert_eq!(a.bytes(1, 70_001), pattern(70_001));
}

fn fetch_add_returns_the_old_value(rig: &Rig) {
    let (mut a, b) = rig.pair();
    b.fill(16, &40_u64.to_ne_bytes());
    assert_eq!(a.run(FetchAdd(b.remote(16), 2), a.local(0, 8)), Status::SUCCESS);
    assert_eq!((a.word(0), b.word(16)), (40, 42));
    assert_eq!(a.run(FetchAdd(b.remote(16), u64::MAX), a.local(0, 8)), Status::SUCCESS);
    assert_eq!((a.word(0), b.word(16)), (42, 41));
}

fn compare_swap_replaces_only_the_expected_value(rig: &Rig) {
    let (mut a, b) = rig.pair();
    b.fill(0, &5_u64.to_ne_bytes());
    for (expected, after) in [(4, 5), (5, 9)] {
        assert_eq!(
            a.run(CompareSwap { word: b.remote(0), expected, new: 9 }, a.local(0, 8)),
            Status::SUCCESS
        );
        assert_eq!((a.word(0), b.word(0)), (5, after));
    }
}

fn every_transfer_works_at_length_zero(rig: &Rig) {
    let (mut a, mut b) = rig.pair();
    let nowhere = RemoteAddress::default();
    b.receive(0, 0, 0).unwrap();
    b.receive(1, 0, 0).unwrap();
    for operation in [Send, Write(nowhere), WriteWithImmediate(nowhere, 1), Read(nowhere)] {
        assert_eq!(a.run(operation, LocalSlice::default()), Status::SUCCESS, "{operation:?}");
    }
    for immediate in [None, Some(1)] {
        let arrived = b.next();
        assert_eq!(
            (arrived.status(), arrived.length(), arrived.immediate()),
            (Status::SUCCESS, 0, immediate)
        );
    }
}

fn a_chain_runs_in_order_and_one_completion_retires_it(rig: &Rig) {
    let (mut a, mut b) = rig.pair();
    b.receive(0, 8192, 8).unwrap();
    let chain = [
        SendRequest::new(Write(b.remote(0)), a.fill(0, &[1; 4000])),
        SendRequest::new(Write(b.remote(0)), a.fill(4000, &[2; 2000])),
        SendRequest::new(Send, a.local(0, 8)).signalled(),
    ];
    a.post(&chain).unwrap();
    b.next();
    assert_eq!((b.bytes(0, 2000), b.bytes(2000, 2000)), (vec![2; 2000], vec![1; 2000]));
    assert_eq!((a.queue_pair.posted(), a.queue_pair.retired()), (3, 0));
    a.next();
    assert_eq!((a.queue_pair.retired(), a.queue_pair.room()), (3, DEPTH as usize));
}

fn a_fenced_write_waits_for_the_read_before_it(rig: &Rig) {
    let (mut a, b) = rig.pair();
    b.fill(0, &[1; 64]);
    let write = SendRequest { fenced: true, ..SendRequest::new(Write(b.remote(0)), a.fill(64, &[2; 64])) };
    a.post(&[SendRequest::new(Read(b.remote(0)), a.local(0, 64)), write.signalled()]).unwrap();
    a.next();
    assert_eq!((a.bytes(0, 64), b.bytes(0, 64)), (vec![1; 64], vec![2; 64]));
}

fn queue_pairs_draw_from_one_shared_receive_queue(rig: &Rig) {
    let (mut a, mut b) = (rig.host(1, Pose::default()), rig.host(2, Pose::default()));
    let mut shared = SharedReceiveQueue::new(&b.domain, 100).unwrap().expect("the device has such queues");
    // More than one doorbell's worth.
    let buffers: Vec<_> =
        (0..100).map(|id| ReceiveRequest { local: b.local(id as usize * 8, 8), id }).collect();
    // SAFETY: the host's memory outlives the queue.
    unsafe { shared.post(&buffers) }.unwrap();
    for id in 0..3 {
        let (mut sender, mut receiver) = (a.queue_pair(None), b.queue_pair(Some(&shared)));
        join(&mut sender, &mut receiver);
        post(&mut sender, &[SendRequest::new(Send, a.fill(0, &[id + 1; 8])).signalled()]).unwrap();
        let arrived = b.next();
        assert_eq!(
            (arrived.receive_id(), arrived.queue_pair()),
            (Some(id.into()), receiver.endpoint().number)
        );
        assert_eq!(b.bytes(usize::from(id) * 8, 8), [id + 1; 8]);
        assert_eq!(a.next().status(), Status::SUCCESS);
    }
}

fn a_queue_pair_can_be_its_own_peer(rig: &Rig) {
    let mut a = rig.host(1, Pose::default()).end();
    let itself = *a.queue_pair.endpoint();
    a.queue_pair.connect(&itself, TIMEOUT).unwrap();
    assert_eq!(a.run(FetchAdd(a.remote(8), 3), a.local(0, 8)), Status::SUCCESS);
    assert_eq!(a.run(Read(a.remote(8)), a.local(16, 8)), Status::SUCCESS);
    assert_eq!(a.word(16), 3);
}

fn an_armed_queue_notifies_its_channel_once(rig: &Rig) {
    let (mut a, b) = rig.pair();
    a.run(Write(b.remote(0)), a.local(0, 8));
    assert!(!a.channel.drain());
    a.host.completions.arm().unwrap();
    a.post(&[SendRequest::new(Write(b.remote(0)), a.local(0, 8)).signalled()]).unwrap();
    a.host.until(|host| host.channel.drain().then_some(()));
    assert!(a.host.poll().is_some());
    a.run(Write(b.remote(0)), a.local(0, 8));
    assert!(!a.channel.drain());
}

fn slots_come_back_though_no_request_asks_for_a_completion(rig: &Rig) {
    let (mut a, b) = rig.pair();
    let write = SendRequest::new(Write(b.remote(0)), a.local(0, 8));
    let mut completions = 0;
    for _ in 0..10 * DEPTH {
        if a.queue_pair.room() == 0 {
            assert!(matches!(a.post(&[write]), Err(Error::QueueFull)));
            assert_eq!(a.next().status(), Status::SUCCESS);
            completions += 1;
        }
        a.post(&[write]).unwrap();
    }
    assert_eq!(completions, 12);
}

fn the_completion_queue_grows_and_keeps_its_entries(rig: &Rig) {
    let (mut a, mut b) = (rig.host(1, Pose::default()), rig.host(2, Pose::default()));
    let mut pairs = Vec::new();
    for _ in 0..6 {
        let (mut ours, mut theirs) = (a.queue_pair(None), b.queue_pair(None));
        join(&mut ours, &mut theirs);
        let write = SendRequest::new(Write(b.remote(0)), a.fill(0, &[1])).signalled();
        b.fill(0, &[0]);
        post(&mut ours, &[write; DEPTH as usize]).unwrap();
        b.until(|host| (host.bytes(0, 1) == [1]).then_some(()));
        pairs.push((ours, theirs));
    }
    for _ in 0..6 * DEPTH {
        assert_eq!(a.next().status(), Status::SUCCESS);
    }
}

fn disconnecting_flushes_the_receives(rig: &Rig) {
    let (mut a, _b) = rig.pair();
    a.receive(5, 0, 8).unwrap();
    a.queue_pair.disconnect().unwrap();
    let flushed = a.next();
    assert_eq!((flushed.status(), flushed.receive_id()), (Status::FLUSHED, Some(5)));
}

fn disconnecting_from_a_shared_receive_queue_is_announced(rig: &Rig) {
    let mut host = rig.host(1, Pose::default());
    let shared = SharedReceiveQueue::new(&host.domain, 8).unwrap();
    let mut queue_pair = host.queue_pair(shared.as_ref());
    queue_pair.disconnect().unwrap();
    let (device, number) = (host.domain.device(), queue_pair.endpoint().number);
    let start = std::time::Instant::now();
    let tries = std::iter::repeat_with(|| device.next_event());
    let event = tries.take_while(|_| start.elapsed() < 10 * TIMEOUT).flatten().next();
    assert_eq!(event, Some(AsyncEvent::LastReceiveReached(number)));
}

#[test]
fn every_pose_connects_to_its_like_and_to_a_lesser_one() {
    for (name, pose) in Pose::catalogue() {
        let rig = Rig::simulated(0);
        let capabilities = Capabilities { max_reads_served: 1, ..pose.capabilities };
        for peer in [pose, Pose { mtu: 1024, capabilities, ..pose }] {
            let (mut a, mut b) = rig.pair_of(pose, peer);
            assert!(a.queue_pair.max_inline() <= pose.max_inline as usize, "{name}");
            assert_eq!(a.run(Read(b.remote(0)), a.local(0, 5000)), Status::SUCCESS, "{name}");
            assert_eq!(b.run(Read(a.remote(0)), b.local(0, 5000)), Status::SUCCESS, "{name}");
            let has_none = SharedReceiveQueue::new(&a.domain, 8).unwrap_or_default().is_none();
            assert_eq!(has_none, ["no-srq", "infiniband-grh"].contains(&name), "{name}");
        }
        assert_eq!(rig.network().take_violation(), None, "{name}");
    }
}

fn a_window_opens_its_own_bytes_until_it_is_invalidated(rig: &Rig) {
    for (offset, is_closed) in [(1, false), (0, true)] {
        let (mut a, mut b) = rig.pair();
        // Soft-RoCE checks a read against the region alone.
        if !is_closed && b.domain.device().description().is_software {
            continue;
        }
        let region = b.register(4096, Access::LOCAL_WRITE | Access::BIND | Access::RELAXED_ORDERING).unwrap();
        let (mut window, address) =
            (MemoryWindow::new(&b.domain).unwrap(), b.fill(100, &pattern(64)).address);
        // It is used again and again, until its keys have come round.
        for _ in 0..260 {
            let (bind, _) = window.bind(&region, address, 1);
            assert_eq!(b.run(bind.operation, bind.local), Status::SUCCESS);
            assert_eq!(b.run(window.invalidate().operation, LocalSlice::default()), Status::SUCCESS);
        }
        let (bind, key) = window.bind(&region, address, 64);
        assert_eq!(b.run(bind.operation, bind.local), Status::SUCCESS);
        assert_eq!(a.run(Read(RemoteAddress { address, key }), a.local(0, 64)), Status::SUCCESS);
        assert_eq!(a.bytes(0, 64), pattern(64));
        if is_closed {
            assert_eq!(b.run(window.invalidate().operation, LocalSlice::default()), Status::SUCCESS);
        }
        assert_eq!(
            a.run(Read(RemoteAddress { address: address + offset, key }), a.local(0, 64)),
            Status::REMOTE_ACCESS
        );
        rig.expect_broken(sim::Rule::UnregisteredMemory);
    }
}
