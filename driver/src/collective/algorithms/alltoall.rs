//! All-to-all.

use super::Shape;
use crate::Rank;
use crate::collective::builder::Builder;
use crate::collective::plan::FLAT;
use crate::collective::schedule::{Area, Span};

/// The longest blocks that are relayed, to save messages.
const LONGEST_RELAYED: usize = 256;

/// A rank's sends run this many peers ahead of its receives, so no rank is flooded.
const PACE: usize = 8;

pub(super) fn alltoall(b: &mut Builder<'_>, shape: &Shape<'_>) {
    let (mut input, mut output) = (shape.blocks(Area::Input).0, shape.blocks(Area::Output).0);
    if shape.call.is_uneven() {
        b.agree_on_counts(&input, &output);
    } else {
        b.agree_unless_flat();
    }
    // Both now start with this rank. The one goes on to those ahead of it, and the other to those behind.
    let own = input.partition_point(|&(rank, _)| rank < b.plan.rank());
    input.rotate_left(own);
    output.rotate_left(own);
    output[1..].reverse();
    if input.len() > FLAT && !shape.call.is_uneven() && shape.call.length as usize <= LONGEST_RELAYED {
        bruck(b, &input, &output);
    } else {
        pairs(b, &input, &output);
    }
}

/// In round k, every block whose distance has the bit k set goes 2ᵏ ranks ahead.
fn bruck(b: &mut Builder<'_>, input: &[(Rank, Span)], output: &[(Rank, Span)]) {
    let mut blocks: Vec<Span> = input.iter().map(|&(_, block)| block).collect();
    for bit in (0..input.len().next_power_of_two().ilog2()).map(|round| 1 << round) {
        let distances = (0..input.len()).filter(|distance| distance & bit != 0);
        let moving: Vec<Span> = distances.clone().map(|distance| blocks[distance]).collect();
        let ((outgoing, _), (incoming, places)) = (b.pack(&moving), b.mirror(&moving));
        b.send(input[bit].0, outgoing);
        b.receive(output[bit].0, incoming);
        distances.zip(places).for_each(|(distance, place)| blocks[distance] = place);
    }
    b.copy_all(output.iter().map(|&(_, block)| block).zip(blocks));
}

fn pairs(b: &mut Builder<'_>, input: &[(Rank, Span)], output: &[(Rank, Span)]) {
    let mut received = [None; PACE];
    for (turn, (&(target, sent), &(source, expected))) in input.iter().zip(output).skip(1).enumerate() {
        // In a large group, ranks that have nothing for each other need no connection.
        if sent.length > 0 || b.plan.is_flat() {
            b.gate = received[turn % PACE];
            b.send(target, sent);
        }
        if expected.length > 0 || b.plan.is_flat() {
            b.receive(source, expected);
            received[turn % PACE] = Some(b.next() - 1);
        }
    }
    b.copy_last(output[0].1, input[0].1);
}
