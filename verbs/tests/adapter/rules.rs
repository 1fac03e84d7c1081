//! Each rule is broken, and the simulator names it. Those that a device also enforces are in `errors`.

use std::net::Ipv4Addr;

use portcullis_verbs::Operation::*;
use portcullis_verbs::sim::{Pose, Rule, Simulated};
use portcullis_verbs::*;

use crate::rig::{DEPTH, Rig, TIMEOUT};

/// A queue pair without the owned types, which would not let most rules be broken.
struct Bare {
    adapter: Simulated,
    completions: Handle,
    queue_pair: Handle,
    number: u32,
}

impl Bare {
    /// Has 4 send slots and room for 2 completions.
    fn new(rig: &Rig, host: u8, pose: Pose) -> Self {
        let adapter = rig.network().attach(Ipv4Addr::new(192, 0, 2, host), pose);
        let domain = adapter.create_domain().unwrap();
        // SAFETY: the handles are this adapter's.
        unsafe {
            let completions = adapter.create_completion_queue(2, None).unwrap();
            let shape = QueuePairShape {
                domain,
                completions,
                shared_receives: None,
                port: 1,
                partition_index: 0,
                send_depth: 4,
                receive_depth: 1,
                inline: 0,
            };
            let NewQueuePair { handle: queue_pair, number, .. } = adapter.create_queue_pair(&shape).unwrap();
            Self { adapter, completions, queue_pair, number }
        }
    }

    fn path_to(&self, peer: &Self) -> Path {
        let port = &peer.adapter.description().ports[0];
        let gid = port.best_gid().unwrap();
        Path {
            traffic_class: 0,
            service_level: 0,
            port: 1,
            lid: port.lid,
            global: port.needs_global_route.then_some((gid.index, gid.address)),
            number: peer.number,
            send_sequence: self.number,
            receive_sequence: peer.number,
            mtu: 1024,
            reads_issued: 4,
            reads_served: 4,
            timeout_exponent: 14,
            retries: 6,
        }
    }

    /// Connects two, after `spoil` has had its way with the first one's path.
    fn connected(rig: &Rig, pose: Pose, spoil: impl Fn(&mut Path)) -> Self {
        let (a, b) = (Self::new(rig, 1, pose), Self::new(rig, 2, pose));
        let mut path = a.path_to(&b);
        spoil(&mut path);
        // SAFETY: the handles are these adapters'.
        unsafe {
            _ = a.adapter.connect(a.queue_pair, &path);
            b.adapter.connect(b.queue_pair, &b.path_to(&a)).unwrap();
        }
        a
    }

    fn write_nothing(&self, signalled: bool) -> bool {
        let request = SendRequest {
            signalled,
            ..SendRequest::new(Write(RemoteAddress::default()), LocalSlice::default())
        };
        // SAFETY: the request names no memory.
        unsafe { self.adapter.post_send(self.queue_pair, &[request]) }.is_ok()
    }

    fn poll(&self) -> Option<usize> {
        // SAFETY: the handle is this adapter's.
        unsafe { self.adapter.poll(self.completions, &mut [Completion::default(); 4]) }.ok()
    }
}

fn rule_broken_by(pose: &str, spoil: impl Fn(&mut Path)) -> Option<Rule> {
    let rig = Rig::simulated(0);
    Bare::connected(&rig, Pose::named(pose).unwrap(), spoil).write_nothing(true);
    rig.settle();
    rig.network().take_violation().map(|violation| violation.rule)
}

#[test]
fn send_slots_are_freed_only_by_polling_a_signalled_completion() {
    let rig = Rig::simulated(0);
    let a = Bare::connected(&rig, Pose::default(), |_| {});
    assert!([false, true, false, false].into_iter().all(|signalled| a.write_nothing(signalled)));
    rig.settle();
    assert!(!a.write_nothing(true));
    rig.expect_broken(Rule::SendQueueOverrun);
    assert_eq!(a.poll(), Some(1));
    assert_eq!([(); 3].map(|()| a.write_nothing(false)), [true, true, false]);
}

#[test]
fn a_completion_queue_that_overruns_is_dead() {
    let rig = Rig::simulated(0);
    let a = Bare::connected(&rig, Pose::default(), |_| {});
    assert!((0..3).all(|_| a.write_nothing(true)));
    rig.settle();
    rig.expect_broken(Rule::CompletionQueueOverrun);
    assert_eq!(a.poll(), None);
    assert!(matches!(a.adapter.next_event(), Some(AsyncEvent::QueueFailed(_))));
}

#[test]
fn a_right_path_breaks_no_rule() {
    for (name, _) in Pose::catalogue() {
        assert_eq!(rule_broken_by(name, |_| {}), None, "{name}");
    }
}

#[test]
fn the_path_mtu_must_suit_both_ends() {
    assert_eq!(rule_broken_by("roce", |path| path.mtu = 2048), Some(Rule::PathMtu));
    assert_eq!(rule_broken_by("roce", |path| path.mtu = 8192), Some(Rule::PathMtu));
}

#[test]
fn the_read_depth_must_suit_the_device_and_the_peer() {
    assert_eq!(rule_broken_by("roce", |path| path.reads_issued = 5), Some(Rule::ReadDepth));
    assert_eq!(rule_broken_by("roce", |path| path.reads_served = 17), Some(Rule::ReadDepth));
}

#[test]
fn wrong_addressing_is_caught() {
    let wrong = Some(Rule::Addressing);
    assert_eq!(rule_broken_by("roce", |path| path.global = None), wrong);
    assert_eq!(rule_broken_by("roce", |path| path.send_sequence += 1), wrong);
    assert_eq!(rule_broken_by("infiniband", |path| path.lid += 1), wrong);
    assert_eq!(rule_broken_by("infiniband-grh", |path| path.global = None), wrong);
    for index in 0..3 {
        assert_eq!(
            rule_broken_by("unroutable-first-gid", |path| path.global.as_mut().unwrap().0 = index),
            wrong
        );
    }
}

#[test]
fn both_ends_must_be_connected_before_a_request() {
    let rig = Rig::simulated(0);
    let (mut a, b) = (rig.host(1, Pose::default()).end(), rig.host(2, Pose::default()).end());
    let write = SendRequest::new(Write(b.remote(0)), a.local(0, 8));
    assert!(a.post(&[write]).is_err());
    rig.expect_broken(Rule::NotConnected);
    a.queue_pair.connect(b.queue_pair.endpoint(), TIMEOUT).unwrap();
    a.post(&[write]).unwrap();
    rig.settle();
    rig.expect_broken(Rule::NotConnected);
}

#[test]
fn a_receive_queue_holds_no_more_than_its_depth() {
    let rig = Rig::simulated(0);
    let (mut a, _b) = rig.pair();
    assert_eq!((0..=DEPTH).filter(|&id| a.receive(id, 0, 8).is_ok()).count(), DEPTH as usize);
    rig.expect_broken(Rule::ReceiveQueueOverrun);
}

#[test]
fn a_send_that_finds_no_receive_is_caught_and_stalls_the_writes_behind_it() {
    let rig = Rig::simulated(0);
    let (mut a, mut b) = rig.pair();
    let write = SendRequest::new(Write(b.remote(8)), a.fill(0, &[1])).signalled();
    a.post(&[SendRequest::new(Send, a.local(0, 1)), write]).unwrap();
    rig.settle();
    rig.expect_broken(Rule::ReceiverNotReady);
    assert_eq!(b.bytes(8, 1), [0]);
    b.receive(0, 0, 1).unwrap();
    assert_eq!((a.next().status(), b.bytes(8, 1)), (Status::SUCCESS, vec![1]));
}

#[test]
fn a_region_must_outlive_its_requests_unless_the_queue_pair_is_stopped() {
    for stopped in [false, true] {
        let rig = Rig::simulated(0);
        let (mut a, b) = rig.pair();
        let region = a.register(8, Access::empty()).unwrap();
        a.post(&[SendRequest::new(Write(b.remote(0)), region.slice(a.at(0), 8))]).unwrap();
        if stopped {
            a.queue_pair.disconnect().unwrap();
        }
        drop(region);
        let broken = rig.network().take_violation().map(|violation| violation.rule);
        assert_eq!(broken, (!stopped).then_some(Rule::RegionInUse));
    }
}

#[test]
fn a_region_must_outlive_the_peers_requests() {
    let rig = Rig::simulated(0);
    let (mut a, b) = rig.pair();
    let region = b.register(8, Access::REMOTE_READ).unwrap();
    a.post(&[SendRequest::new(Read(region.remote(b.at(0))), a.local(0, 8))]).unwrap();
    drop(region);
    assert_eq!(a.next().status(), Status::REMOTE_ACCESS);
    rig.expect_broken(Rule::UnregisteredMemory);
}

#[test]
fn a_region_must_not_be_used_once_its_pages_have_been_replaced() {
    let rig = Rig::simulated(0);
    let (mut a, b) = rig.pair();
    assert_eq!(a.run(Read(b.remote(0)), a.local(0, 8)), Status::SUCCESS);
    rig.network().replace_pages(b.at(4096), 4096);
    assert_eq!(a.run(Read(b.remote(0)), a.local(0, 8)), Status::REMOTE_ACCESS);
    rig.expect_broken(Rule::StaleRegion);
}

#[test]
fn a_device_is_held_to_its_pose() {
    let rig = Rig::simulated(0);
    let (mut a, mut b) = rig.pair_of(Pose::named("inline-101").unwrap(), Pose::named("no-atomics").unwrap());
    assert!(
        a.post(&[SendRequest { inline: true, ..SendRequest::new(Write(b.remote(0)), a.local(0, 102)) }])
            .is_err()
    );
    rig.expect_broken(Rule::Unsupported);
    assert!(b.post(&[SendRequest::new(FetchAdd(a.remote(0), 1), b.local(0, 8))]).is_err());
    rig.expect_broken(Rule::Unsupported);
    assert_eq!(a.run(FetchAdd(b.remote(0), 1), a.local(0, 8)), Status::REMOTE_INVALID_REQUEST);
    rig.expect_broken(Rule::Unsupported);
}

#[test]
fn more_queue_pairs_fit_than_the_largest_completion_queue_serves() {
    let pose = Pose::named("soft-roce").unwrap();
    let mut host = Rig::simulated(0).host(1, pose);
    let port = host.domain.device().description().ports[0].clone();
    let options = QueuePairOptions {
        port: &port,
        gid: None,
        partition_index: 0,
        send_depth: 128,
        receive_depth: 32,
        shared_receives: None,
        sequence: 0,
        traffic_class: 0,
        service_level: 0,
    };
    let made: Vec<_> =
        (0..820).map(|_| QueuePair::new(&host.domain, &mut host.completions, &options)).collect();
    assert!(made.iter().all(Result::is_ok));
}

#[test]
fn a_queue_pair_of_a_shared_receive_queue_must_reach_its_last_receive_before_it_goes() {
    let rig = Rig::simulated(0);
    let mut host = rig.host(1, Pose::default());
    let shared = SharedReceiveQueue::new(&host.domain, 8).unwrap();
    host.queue_pair(shared.as_ref()).disconnect().unwrap();
    rig.expect_broken(Rule::DestroyedTooSoon);
}
