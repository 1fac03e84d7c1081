//! The faults that a test can inject, and the counts that it can read.

use std::time::Duration;

use portcullis_verbs::Operation::*;
use portcullis_verbs::*;

use crate::rig::{Rig, TIMEOUT};

#[test]
fn a_dead_peer_goes_unnoticed_until_a_request_times_out() {
    let rig = Rig::simulated(0);
    let (mut a, b) = rig.pair();
    b.node().kill();
    rig.settle();
    assert!(a.host.poll().is_none() && a.domain.device().next_event().is_none());
    let start = rig.network().now();
    assert_eq!(a.run(Write(b.remote(0)), a.fill(0, &[1])), Status::RETRIES_EXCEEDED);
    assert!((TIMEOUT / 2..=TIMEOUT).contains(&(rig.network().now() - start)));
    assert_eq!(b.bytes(0, 1), [0]);
}

#[test]
fn a_request_outlasts_a_short_silence() {
    let rig = Rig::simulated(0);
    let (mut a, b) = rig.pair();
    b.node().set_silent(true);
    a.post(&[SendRequest::new(Write(b.remote(0)), a.fill(0, &[1])).signalled()]).unwrap();
    rig.network().run_until(TIMEOUT / 4);
    assert_eq!(b.bytes(0, 1), [0]);
    b.node().set_silent(false);
    assert_eq!((a.next().status(), b.bytes(0, 1)), (Status::SUCCESS, vec![1]));
}

#[test]
fn a_delay_holds_packets_back() {
    let rig = Rig::simulated(0);
    let (mut a, b) = rig.pair();
    a.node().set_delay(Duration::from_millis(3));
    a.run(Write(b.remote(0)), a.local(0, 1));
    assert_eq!(rig.network().now().as_millis(), 3);
}

#[test]
fn a_chain_that_fails_halfway_counts_only_what_was_taken() {
    let rig = Rig::simulated(0);
    let (mut a, b) = rig.pair();
    a.node().fail_posts(2, libc::EINVAL);
    let error = a.post(&[SendRequest::new(Write(b.remote(0)), a.local(0, 1)); 5]).unwrap_err();
    assert!(error.to_string().contains("ibv_post_send failed: Invalid argument"), "{error}");
    assert_eq!(a.queue_pair.posted(), 2);
}

#[test]
fn an_error_completion_flushes_the_requests_behind_it() {
    let rig = Rig::simulated(0);
    let (mut a, b) = rig.pair();
    a.node().fail_request(1, Status::REMOTE_ACCESS);
    a.post(&[SendRequest::new(Write(b.remote(0)), a.local(0, 1)); 3]).unwrap();
    assert_eq!([a.next().status(), a.next().status()], [Status::REMOTE_ACCESS, Status::FLUSHED]);
    assert_eq!(a.queue_pair.retired(), 3);
}

#[test]
fn overlapping_regions_each_count_against_the_memlock_limit() {
    let rig = Rig::simulated(0);
    let (a, _b) = rig.pair();
    let limit = a.node().counts().pinned_bytes + 4096;
    a.node().set_memlock(Some(limit));
    let first = a.register(1, Access::empty()).unwrap();
    let error = a.register(1, Access::empty()).err().unwrap();
    assert!(matches!(error, Error::Memlock { limit: named, .. } if named == limit));
    assert!(error.to_string().contains("ulimit -l"));
    drop(first);
    assert!(a.register(1, Access::empty()).is_ok());
}

#[test]
fn counts_follow_the_work_and_the_pins() {
    let rig = Rig::simulated(0);
    let (mut a, mut b) = rig.pair();
    b.receive(0, 0, 8).unwrap();
    a.post(&[SendRequest::new(Write(b.remote(0)), a.local(0, 100)), SendRequest::new(Send, a.local(0, 8))])
        .unwrap();
    rig.settle();
    let node = a.node().clone();
    let counts = node.counts();
    assert_eq!((counts.work_requests, counts.doorbells, counts.messages, counts.bytes), (2, 1, 1, 108));
    assert_eq!((counts.connections, counts.queue_pairs), (1, 1));
    drop(a);
    assert_eq!((node.counts().pinned_bytes, node.counts().queue_pairs), (0, 0));
}

#[test]
fn only_an_armed_queue_or_an_event_wakes_a_device() {
    let rig = Rig::simulated(0);
    let (mut a, b) = rig.pair();
    a.run(Write(b.remote(0)), a.local(0, 1));
    assert_eq!(rig.network().next_notified(), None);
    a.host.completions.arm().unwrap();
    a.run(Write(b.remote(0)), a.local(0, 1));
    b.node().raise(AsyncEvent::PortDown(1));
    assert_eq!([(); 3].map(|()| rig.network().next_notified()), [Some(0), Some(1), None]);
    assert_eq!(b.domain.device().next_event(), Some(AsyncEvent::PortDown(1)));
}
