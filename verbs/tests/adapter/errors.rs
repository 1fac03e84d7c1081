//! Mistakes that fail alike on a device and on the simulator.

use memmap2::MmapMut;
use portcullis_verbs::Operation::*;
use portcullis_verbs::sim::{Pose, Rule};
use portcullis_verbs::*;

use crate::rig::{MEMORY, Rig};

on_every_adapter!(
    a_bad_remote_key_fails_both_queue_pairs,
    a_write_past_the_region_is_refused,
    a_key_grants_only_its_own_access,
    a_bad_local_key_fails_the_request,
    a_send_longer_than_its_receive_fails_at_both_ends,
    a_misaligned_atomic_is_refused,
    a_vanished_peer_is_an_error_once_retries_run_out,
    empty_and_read_only_memory_is_refused,
    a_port_that_does_not_exist_is_named,
);

fn a_bad_remote_key_fails_both_queue_pairs(rig: &Rig) {
    let (mut a, mut b) = rig.pair();
    b.receive(0, 0, 8).unwrap();
    let bad = RemoteAddress { key: b.remote(0).key ^ 0x5500, ..b.remote(0) };
    assert_eq!(a.run(Write(bad), a.local(0, 8)), Status::REMOTE_ACCESS);
    assert_eq!(a.run(Write(b.remote(0)), a.local(0, 8)), Status::FLUSHED);
    assert_ne!(b.next().status(), Status::SUCCESS);
    rig.expect_broken(Rule::UnregisteredMemory);
}

fn a_write_past_the_region_is_refused(rig: &Rig) {
    let (mut a, b) = rig.pair();
    assert_eq!(a.run(Write(b.remote(MEMORY - 7)), a.fill(0, &[1; 8])), Status::REMOTE_ACCESS);
    assert_eq!(b.bytes(MEMORY - 7, 7), [0; 7]);
    rig.expect_broken(Rule::UnregisteredMemory);
}

fn a_key_grants_only_its_own_access(rig: &Rig) {
    let (mut a, b) = rig.pair();
    let readable = b.register(8, Access::REMOTE_READ).unwrap();
    assert_eq!(a.run(Read(readable.remote(b.at(0))), a.local(0, 8)), Status::SUCCESS);
    assert_eq!(a.run(Write(readable.remote(b.at(0))), a.local(0, 8)), Status::REMOTE_ACCESS);
    rig.expect_broken(Rule::UnregisteredMemory);
}

fn a_bad_local_key_fails_the_request(rig: &Rig) {
    let (mut a, b) = rig.pair();
    let bad = LocalSlice { key: a.local(0, 8).key ^ 0x5500, ..a.local(0, 8) };
    // Soft-RoCE reports the request as flushed.
    assert!([Status::LOCAL_PROTECTION, Status::FLUSHED].contains(&a.run(Write(b.remote(0)), bad)));
    rig.expect_broken(Rule::UnregisteredMemory);
}

fn a_send_longer_than_its_receive_fails_at_both_ends(rig: &Rig) {
    let (mut a, mut b) = rig.pair();
    b.receive(0, 0, 8).unwrap();
    assert_ne!(a.run(Send, a.local(0, 9)), Status::SUCCESS);
    assert_ne!(b.next().status(), Status::SUCCESS);
    rig.expect_broken(Rule::ReceiveTooShort);
}

fn a_misaligned_atomic_is_refused(rig: &Rig) {
    let (mut a, b) = rig.pair();
    // Soft-RoCE refuses the post itself.
    let posted = a.post(&[SendRequest::new(FetchAdd(b.remote(4), 1), a.local(0, 8))]);
    assert!(posted.is_err() || a.next().status() == Status::REMOTE_INVALID_REQUEST);
    assert_eq!(b.bytes(0, 16), [0; 16]);
    rig.expect_broken(Rule::AtomicAlignment);
}

fn a_vanished_peer_is_an_error_once_retries_run_out(rig: &Rig) {
    let (mut a, b) = rig.pair();
    let remote = b.remote(0);
    drop(b);
    assert_eq!(a.run(Write(remote), a.local(0, 8)), Status::RETRIES_EXCEEDED);
}

fn empty_and_read_only_memory_is_refused(rig: &Rig) {
    let host = rig.host(1, Pose::default());
    assert!(matches!(host.register(0, Access::empty()), Err(Error::Call { call: "ibv_reg_mr", .. })));
    let memory = MmapMut::map_anon(4096).unwrap().make_read_only().unwrap();
    // SAFETY: each region is dropped at once.
    let register =
        |access| unsafe { Region::new(&host.domain, &Registration::new(memory.as_ptr(), 4096, access)) };
    assert!(register(Access::REMOTE_READ).is_ok());
    assert!(matches!(register(Access::LOCAL_WRITE), Err(Error::Call { call: "ibv_reg_mr", .. })));
}

fn a_port_that_does_not_exist_is_named(rig: &Rig) {
    let host = rig.host(1, Pose::default());
    let error = host.domain.device().description().choose_port(Some(9)).unwrap_err();
    assert!(error.to_string().contains("no port 9"), "{error}");
}

#[test]
#[ignore = "needs a verbs device"]
fn a_wrong_device_name_is_answered_with_the_verbs_devices_present() {
    let message = Hardware::open("nonesuch").err().unwrap().to_string();
    assert!(message.contains("nonesuch") && message.contains(&Hardware::names()[0]), "{message}");
}
