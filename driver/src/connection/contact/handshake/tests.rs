use super::*;

const KEY: &[u8] = b"the job's secret";

fn id(port: u16) -> ProcessId {
    ProcessId { host: [127, 0, 0, 1].into(), port }
}

/// A caller and a callee that have traded nonces, and the caller's proof under `key`.
fn up_to_the_proof(key: &[u8], callee_nonce: u8) -> (Handshake, Record) {
    let (mut caller, mut callee) =
        (Handshake::dial(id(1), id(2), [1; 16]), Handshake::answer(id(2), [callee_nonce; 16]));
    assert_eq!(callee.hear(KEY, &caller.compose(key, Step::Hello)), Heard::Reply(Step::Challenge));
    assert_eq!(caller.hear(key, &callee.compose(KEY, Step::Challenge)), Heard::Reply(Step::Proof));
    (callee, caller.compose(key, Step::Proof))
}

#[test]
fn a_caller_with_the_secret_is_proven() {
    let (mut callee, proof) = up_to_the_proof(KEY, 2);
    assert_eq!(callee.hear(KEY, &proof), Heard::Proven(id(1)));
}

#[test]
fn a_caller_without_it_is_refused() {
    let (mut callee, proof) = up_to_the_proof(b"a guess", 2);
    assert_eq!(callee.hear(KEY, &proof), Heard::Reject(Refusal::Secret));
}

#[test]
fn a_proof_from_an_earlier_call_is_refused() {
    let ((_, recorded), (mut callee, _)) = (up_to_the_proof(KEY, 2), up_to_the_proof(KEY, 3));
    assert_eq!(callee.hear(KEY, &recorded), Heard::Reject(Refusal::Secret));
}

#[test]
fn no_change_to_a_proof_goes_unnoticed() {
    for position in 0..size_of::<Record>() {
        let (mut callee, mut proof) = up_to_the_proof(KEY, 2);
        proof.as_mut_bytes()[position] ^= 1;
        assert!(matches!(callee.hear(KEY, &proof), Heard::Reject(_)), "byte {position}");
    }
}

#[test]
fn a_peer_of_another_wire_version_is_refused_by_name() {
    let mut hello = Handshake::dial(id(1), id(2), [1; 16]).compose(KEY, Step::Hello);
    hello.version = 7;
    let Heard::Reject(refusal) = Handshake::answer(id(2), [2; 16]).hear(KEY, &hello) else {
        panic!("it was let in")
    };
    assert!(refusal.to_string().starts_with("it speaks wire version 7, and we speak "), "{refusal}");
}
