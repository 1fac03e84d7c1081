//! Applying an atomic at its target.

use super::admission::{Arrival, Match};
use super::initiator::check_arithmetic;
use super::state::State;
use super::transfer::operand_size;
use super::wire::{Message, kind};
use super::{Datatype, EventKind, Failure, Limits, Operation, arithmetic};

/// How much of an atomic is combined at once: whole elements, which stay in the nearest cache.
const PIECE: usize = 4096;

impl State {
    /// Applies an atomic to its entry, and for a fetch leaves the old values in the scratch space.
    /// `read` fills a slice from an offset of the payload on.
    pub(super) fn combine(
        &mut self,
        arrival: Arrival<'_>,
        admitted: Result<Match, Failure>,
        read: impl Fn(usize, &mut [u8]),
    ) {
        self.scratch.clear();
        let (Some((operation, datatype)), Ok(Match { entry, offset, length: length @ 1.., .. })) =
            (arrival.arithmetic, admitted)
        else {
            return;
        };
        let kind = arrival.kind;
        let memory = &self.entries[entry].buffer;
        let operand = &mut [0; 32][..operand_size(operation, datatype)];
        read(0, operand);
        // The program may be using the entry's memory, so each piece is combined in a copy.
        let (kept, piece) = (if kind == EventKind::Fetch { length } else { 0 }, length.min(PIECE));
        self.scratch.resize(kept + 2 * piece, 0);
        let (old, room) = self.scratch.split_at_mut(kept);
        for start in (0..length).step_by(PIECE) {
            let count = piece.min(length - start);
            let (copy, source) = room[..2 * count].split_at_mut(count);
            memory.copy_out(offset + start, copy);
            read(operand.len() + start, source);
            if kind == EventKind::Fetch {
                old[start..][..count].copy_from_slice(copy);
            }
            arithmetic::apply(operation, datatype, copy, source, operand);
            // A swap that fails writes nothing, so it cannot undo a store that the program makes meanwhile.
            if !(operation.takes_operand() && copy == old) {
                memory.copy_in(offset + start, copy);
            }
        }
        self.scratch.truncate(kept);
    }
}

/// An atomic's arithmetic and the length of its data, if it is one that an initiator could have sent.
pub(super) fn decode_atomic(message: &Message, payload: usize) -> Option<((Operation, Datatype), usize)> {
    let (operation, datatype) =
        (Operation::from_code(message.operation)?, Datatype::from_code(message.datatype)?);
    let length =
        payload.checked_sub(operand_size(operation, datatype)).filter(|&it| it <= Limits::LARGEST_COPY)?;
    check_arithmetic(operation, datatype, length, message.kind == kind::FETCH).ok()?;
    matches!(message.kind, kind::ATOMIC | kind::FETCH).then_some(((operation, datatype), length))
}
