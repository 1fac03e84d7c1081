//! Closing a context, and closing the node.
//!
//! ```text
//! closing rank ── Finished(discarded) ▶ the sender of each long or synchronous message that it has not received
//!              ── Leaving ────────────▶ each connected rank, after the last message to it
//!              ◀─ Finished ───────────  its own sends end as usual, however long that takes
//! ```
//!
//! Two ranks that close with messages to each other discard them, so neither waits. A rank that waits
//! for a message from the closing one gets an error, and so can go on to close too.

use super::service::Messages;
use super::wire::{ControlKind, ReceivePattern, Verdict};
use crate::Result;
use crate::error::error;
use crate::inspect::Topic;
use crate::portals::state::Portals;

#[derive(Default)]
pub(super) struct Closing {
    pub has_begun: bool,
}

impl Closing {
    #[inline]
    pub(super) fn check(&self) -> Result<()> {
        if self.has_begun { Err(error!(Closed, "the node has been closed")) } else { Ok(()) }
    }
}

impl Messages {
    pub(super) fn close_context(&mut self, portals: &mut Portals<'_>, context: u32) {
        self.contexts.remove(&context);
        self.discard_unreceived(portals, context);
    }

    pub(super) fn discard_unreceived(&mut self, portals: &mut Portals<'_>, context: u32) {
        while let Some(message) =
            self.take_unreceived(portals, ReceivePattern { context, source: None, tag: None })
        {
            let (source, tag, rank) =
                (message.envelope.summary.source, message.envelope.summary.tag, self.rank);
            portals.core.note_undelivered(|| {
                error!(Closed, "rank {rank} closed without receiving it from rank {source}, with tag {tag}")
            });
            self.discard(portals, message, Verdict::Discarded);
        }
    }

    /// Takes the closing of the node as far as it can go now, and says whether every transfer has ended.
    pub(super) fn close(&mut self, portals: &mut Portals<'_>) -> bool {
        if !std::mem::replace(&mut self.closing.has_begun, true) {
            for (key, _) in self.posted() {
                self.unpost(portals, key, error!(Closed, "the node has been closed"));
            }
            for context in Vec::from_iter(self.contexts.keys().copied()) {
                self.close_context(portals, context);
            }
            portals.core.tasks.wake_range(Topic::PROBES);
            self.lanes.iter_mut().for_each(|lane| lane.hold());
            self.pairs.values_mut().for_each(|pair| pair.waiters += 1);
            if self.give_notice(portals) {
                self.look_round_soon(portals);
            }
            portals.core.mark_ready();
        }
        self.is_drained()
    }

    pub(super) fn is_drained(&self) -> bool {
        self.slots.unfinished == 0 && !self.is_reading()
    }

    /// While closing has to wait, tells the ranks that may be waiting for us. It says whether it still has to.
    pub(super) fn give_notice(&mut self, portals: &mut Portals<'_>) -> bool {
        if !self.closing.has_begun || self.is_drained() {
            return false;
        }
        for rank in 0..self.lanes.len() as u32 {
            if portals.connections().is_connected(self.processes[rank as usize])
                && !self.pair(rank).is_held()
                && !std::mem::replace(&mut self.pair(rank).has_had_notice, true)
            {
                self.tell(portals, rank, ControlKind::Leaving, 0);
            }
        }
        true
    }
}
