//! Each target on its corpus, and on seeded changes to that.

use std::fs;
use std::panic::catch_unwind;
use std::path::Path;

use fastrand::Rng;

fn corpus(name: &str) -> Vec<Vec<u8>> {
    let folder = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(name));
    let mut inputs: Vec<_> =
        folder.into_iter().flatten().map(|file| fs::read(file.unwrap().path()).unwrap()).collect();
    inputs.push(Vec::new());
    inputs.sort();
    inputs
}

/// Replaces a few stretches of one input, by noise or by a piece of another.
fn mutant(random: &mut Rng, corpus: &[Vec<u8>]) -> Vec<u8> {
    let mut input = random.choice(corpus).unwrap().clone();
    for _ in 0..random.u8(1..4) {
        let donor = random.choice(corpus).unwrap();
        let piece: Vec<_> = match random.bool() {
            true => donor[random.usize(..=donor.len())..].iter().take(random.usize(..20)).copied().collect(),
            false => (0..random.u8(1..14)).map(|_| random.u8(..)).collect(),
        };
        let start = random.usize(..=input.len());
        let end = input.len().min(start + piece.len() * random.usize(..2));
        input.splice(start..end, piece);
    }
    input
}

fn holds(name: &str, mutants: usize) {
    let (_, target) = portcullis_fuzz::TARGETS.into_iter().find(|(known, _)| *known == name).unwrap();
    let (corpus, mut random) = (corpus(name), Rng::with_seed(1));
    for input in corpus.iter().cloned().chain((0..mutants).map(|_| mutant(&mut random, &corpus))) {
        assert!(catch_unwind(|| target(&input)).is_ok(), "{name} fails on {input:?}");
    }
}

#[test]
fn no_damaged_packet_makes_a_rank_panic() {
    holds("wire", 500);
}

#[test]
fn no_damaged_packet_makes_an_endpoint_panic() {
    holds("endpoints", 300);
}

#[test]
fn an_address_from_libfabric_is_refused_or_means_what_it_says() {
    holds("ofi-address", 10_000);
}

#[test]
fn a_handshake_takes_no_forged_record() {
    holds("handshake", 3000);
}

#[test]
fn a_broadcast_is_refused_or_has_the_length_that_it_claims() {
    holds("broadcast", 10_000);
}

#[test]
fn a_pmi_reply_is_judged_alike_however_it_is_cut() {
    holds("pmi-reply", 10_000);
}

#[test]
fn the_pmi_server_answers_each_request_with_one_line_at_most() {
    holds("pmi-request", 10_000);
}
