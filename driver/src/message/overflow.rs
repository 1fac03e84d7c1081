//! A receiver's room for messages that no receive has matched, and refusing those that do not fit.
//!
//! A message within its sender's share always has room. Any other is accepted or refused. The first refusal
//! *overruns* the receiver and starts a [recovery](super::recovery); until then it keeps nothing more, though
//! a posted receive still takes its message. A sender that has been refused stays *barred* until it starts
//! its replay, so nothing that it sent later can overtake what it must send again.

use rustc_hash::FxHashSet;

use super::service::{Messages, Summary};
use super::unreceived::{Envelope, Rest, Unreceived};
use super::wire::{self, CHARGED, ControlKind, HEADER_COST, RESUMED, Verdict};
use crate::active::Rendezvous;
use crate::portals::state::Portals;
use crate::portals::wire::Message;

#[derive(Default)]
pub(super) struct Overflow {
    pub is_overrun: bool,
    barred: FxHashSet<u32>,
}

impl Overflow {
    /// Whether a message beyond its sender's share must be refused unseen. One that starts a replay lifts the bar.
    #[inline(never)]
    pub(super) fn is_barred(&mut self, source: u32, bits: u64) -> bool {
        if bits & RESUMED != 0 {
            self.is_overrun = false;
            self.barred.remove(&source);
        }
        self.barred.contains(&source)
    }
}

impl Messages {
    /// Keeps a message that no receive has matched, or refuses it.
    #[inline(never)]
    pub(super) fn on_unexpected(
        &mut self,
        portals: &mut Portals<'_>,
        message: &Message,
        eager: &[u8],
        rendezvous: Option<Rendezvous>,
    ) {
        let (bits, ticket) = (message.match_bits, message.data);
        let length = rendezvous.as_ref().map_or(eager.len(), |rendezvous| rendezvous.length);
        let summary =
            Summary { source: message.rank, tag: wire::tag_of(bits), length, sequence: self.next_sequence() };
        if bits & CHARGED == 0 {
            let has_room = self.unreceived.len() < self.options.headers()
                && (eager.is_empty() || self.unreceived.bytes + eager.len() <= self.options.overflow_size);
            if self.overflow.is_overrun || !has_room {
                self.refuse(portals, message, eager.len(), rendezvous);
                if !std::mem::replace(&mut self.overflow.is_overrun, true) {
                    self.raise_alarm(portals);
                }
                return;
            }
            self.tell(portals, summary.source, ControlKind::Accepted, ticket);
        }
        let charge = if bits & CHARGED == 0 { 0 } else { HEADER_COST + eager.len() };
        let envelope = Envelope { context: wire::context_of(bits), summary, ticket, charge };
        let (eager, rest) = (self.unreceived.copy(eager), rendezvous.map_or(Rest::Nothing, Rest::AtSender));
        self.unreceived.push(Unreceived { envelope, eager, rest });
        self.announce(portals, envelope.context, summary);
    }

    #[cold]
    pub(super) fn refuse(
        &mut self,
        portals: &mut Portals<'_>,
        message: &Message,
        eager: usize,
        rendezvous: Option<Rendezvous>,
    ) {
        self.overflow.barred.insert(message.rank);
        portals.core.discount(rendezvous.as_ref().map_or(eager, |rendezvous| rendezvous.length));
        if let Some(rendezvous) = rendezvous {
            portals.core.active.finish(rendezvous, Verdict::Refused as u32);
        }
        self.tell(portals, message.rank, ControlKind::Refused, message.data);
    }
}
