//! Payloads: their lengths, their bytes, and the memory that holds them.

use std::fmt::Debug;

use anyhow::{Result, bail, ensure};
use fastrand::Rng;
use portcullis::Buffer;

/// Where one protocol gives way to the next.
const EDGES: [usize; 12] = [0, 16, 56, 101, 256, 512, 2048, 4096, 8192, 16_384, 32_768, 65_536];

/// A length up to `longest`: mostly short, often beside a change of protocol, and seldom long.
pub fn length(random: &mut Rng, longest: usize) -> usize {
    let length = match random.u8(..50) {
        0 => random.usize(..=longest),
        1..10 => (EDGES[random.usize(..EDGES.len())] + random.usize(..3)).saturating_sub(1),
        10..14 => EDGES[random.usize(..EDGES.len())].saturating_sub(random.usize(..64)),
        _ => random.usize(..1 << 14) >> random.u32(..14),
    };
    length.min(longest)
}

/// The bytes that `key` stands for.
pub fn bytes(key: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    Rng::with_seed(key).fill(&mut bytes);
    bytes
}

pub fn xor(target: &mut [u8], source: &[u8]) {
    target.iter_mut().zip(source).for_each(|(target, source)| *target ^= source);
}

/// A buffer that holds `bytes`: a whole allocation, or the inside of one.
pub fn contiguous(random: &mut Rng, bytes: &[u8]) -> Result<Buffer> {
    let margin = if random.bool() { 0 } else { random.usize(..70) };
    let buffer = Buffer::zeroed(bytes.len() + 2 * margin)?.slice(margin, bytes.len())?;
    buffer.write(0, bytes)?;
    Ok(buffer)
}

/// As [`contiguous`], but sometimes in two parts.
pub fn buffer(random: &mut Rng, bytes: &[u8]) -> Result<Buffer> {
    if random.u8(..6) > 0 {
        return contiguous(random, bytes);
    }
    let (front, back) = bytes.split_at(random.usize(..=bytes.len()));
    Ok(Buffer::gather([contiguous(random, front)?, contiguous(random, back)?])?)
}

/// Fails unless `found` is `expected`, and says where they differ.
pub fn compare(found: &[u8], expected: &[u8], what: impl Debug) -> Result<()> {
    if found == expected {
        return Ok(());
    }
    let length = expected.len();
    ensure!(found.len() == length, "{what:?} has {} bytes, not {length}", found.len());
    let wrong: Vec<_> = (0..length).filter(|&index| found[index] != expected[index]).collect();
    bail!(
        "{what:?} has {} wrong bytes of {length}, from {} to {}",
        wrong.len(),
        wrong[0],
        wrong[wrong.len() - 1]
    )
}
