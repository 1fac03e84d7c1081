//! Cancelling an operation.
//!
//! ```text
//! sender ── Cancel(ticket) ───▶ receiver
//!        ◀─ Finished(cancelled)   if the header was still unmatched; otherwise it is received as usual
//! ```

use super::sending::{Stage, cancelled};
use super::service::{Key, Messages, Operation};
use super::wire::ControlKind;
use crate::portals::state::Portals;

impl Messages {
    /// Cancels an operation at once if nothing of it has left. A send that has left is cancelled
    /// if its receiver has yet to match it. Otherwise the operation ends as it would have.
    pub(super) fn cancel(&mut self, portals: &mut Portals<'_>, key: Key) {
        let Operation::Sending(send) = &mut self.operations[key] else {
            return self.unpost(portals, key, cancelled());
        };
        let (target, ticket) = (send.target, send.ticket(key));
        let sequence = send.sequence;
        match (send.stage, std::mem::replace(&mut send.is_cancelling, true)) {
            (Stage::Queued, _) => {
                let pair = self.pair(target);
                pair.queue.remove(&sequence);
                pair.refused.retain(|&refused| refused != key);
                self.end_send(portals, key, Err(cancelled()));
                self.pump(portals, target);
            }
            (Stage::Announced, false) => self.tell(portals, target, ControlKind::Cancel, ticket),
            _ => {}
        }
    }

    /// Cancels sends from the newest to the oldest, so that no receive gets one in place of an earlier one.
    pub(super) fn cancel_sends(&mut self, portals: &mut Portals<'_>, keys: impl Iterator<Item = Key>) {
        let sequence_of = |key| match &self.operations[key] {
            Operation::Sending(send) => Some((send.sequence, key)),
            _ => None,
        };
        let mut sends = Vec::from_iter(keys.filter_map(sequence_of));
        sends.sort_unstable();
        for (_, key) in sends.into_iter().rev() {
            self.cancel(portals, key);
        }
    }
}
