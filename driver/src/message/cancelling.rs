//! Ending an operation early: by cancelling it, by dropping its request, or by force.
//!
//! ```text
//! sender ── Cancel(ticket) ───▶ receiver
//!        ◀─ Cancelled(ticket)   if the header was still unmatched; otherwise Received, as usual
//! ```

use super::sending::{Stage, cancelled};
use super::service::{Key, Messages, Operation};
use super::wire::Note;
use crate::portals::state::Portals;

impl Messages {
    /// Cancels an operation at once if nothing of it has left. A send that has left is cancelled
    /// if its receiver has yet to match it. Otherwise the operation ends as it would have.
    pub(super) fn cancel(&mut self, portals: &mut Portals<'_>, key: Key) {
        portals.stir();
        let Operation::Sending(send) = &mut self.operations[key] else {
            return self.unpost(portals, key, cancelled());
        };
        let (target, ticket) = (send.target, send.ticket(key));
        match (send.stage, std::mem::replace(&mut send.is_cancelling, true)) {
            (Stage::Queued, _) => {
                let pair = self.pair(target);
                pair.queue.retain(|&queued| queued != key);
                pair.refused.retain(|&refused| refused != key);
                self.end_send(portals, key, Err(cancelled()));
                self.pump(portals, target);
            }
            (Stage::Announced, false) => self.tell(portals, target, Note::Cancel, ticket),
            _ => {}
        }
    }

    /// A request is dropped. A receive that has not matched is cancelled, and anything else goes
    /// on with `memory`. Without it, the operation is made to let go of its buffer now.
    pub(super) fn detach(&mut self, portals: &mut Portals<'_>, key: Key, memory: Option<Box<dyn Send>>) {
        if memory.is_none() || matches!(self.operations[key], Operation::Posted(_)) {
            self.cancel(portals, key);
        }
        let peer = match &self.operations[key] {
            Operation::Sending(send) => send.target,
            Operation::Pulling(pull) => pull.summary.source,
            _ => return drop(self.operations.remove(key)),
        };
        if memory.is_none() {
            self.break_with(portals, peer, "a message was in transit when our wait for it was aborted");
            // Nothing is sent to a lost rank, or lands from it, so only an entry could reach the memory.
            if let Operation::Sending(_) = self.operations[key] {
                self.withdraw_data(portals, key);
            }
        }
        self.orphans.insert(key, memory.unwrap_or_else(|| Box::new(())));
    }
}
