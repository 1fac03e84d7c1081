//! The payload of a matched message that waits at its sender: who gets it, and where it lands.
//!
//! The [rendezvous](crate::active) moves it. That goes on if its receive is dropped, so a loop that drops and
//! restarts a receive still gets a long message. The data then lands in *staging* memory, and is copied to the
//! receive that takes it over.

use super::dropping::Dropped;
use super::memory::Tenure;
use super::receiving::Destination;
use super::service::{Key, Messages, Operation, Purpose, Summary};
use crate::active::{Outcome, ReadKey, Rendezvous};
use crate::portals::state::Portals;
use crate::{Buffer, Result};

pub(super) struct Read {
    pub summary: Summary,
    /// The bytes that are being read.
    pub wanted: usize,
    transfer: ReadKey,
    owner: Owner,
    staging: Option<Staging>,
    outcome: Option<Result<()>>,
}

/// Who gets a read's data.
enum Owner {
    Receive(Key, Buffer),
    /// Its message has been returned, and the next receive will.
    Unreceived,
    Nobody,
}

/// Where a read lands, if that is not its receive's memory.
struct Staging {
    buffer: Buffer,
    /// The vector of a dropped receive, if `buffer` points into it.
    _keeper: Option<Box<dyn Send>>,
}

impl Messages {
    pub(super) fn start_read(
        &mut self,
        portals: &mut Portals<'_>,
        (key, summary): (Key, Summary),
        rendezvous: Rendezvous,
        into: Destination,
    ) {
        // A receive that is too short may yet be dropped, when the sender's memory is long gone.
        let needs_whole = into.may_return && summary.length > into.buffer.len();
        let whole = needs_whole.then(|| Buffer::zeroed(summary.length).ok()).flatten();
        let target =
            whole.clone().unwrap_or_else(|| into.buffer.part(0, summary.length.min(into.buffer.len())));
        let (place, wanted) = (self.reads.vacant_entry(), target.len());
        let token = Purpose::Read.token(place.key());
        self.operations[key] = Operation::Reading(place.key());
        self.statistics.fragments += wanted.div_ceil(self.options.fragment_size) as u64;
        place.insert(Read {
            summary,
            wanted,
            transfer: portals.core.active.read(rendezvous, target, self.options.fragment_size, token),
            owner: Owner::Receive(key, into.buffer),
            staging: whole.map(|buffer| Staging { buffer, _keeper: None }),
            outcome: None,
        });
    }

    pub(super) fn on_read_ended(&mut self, portals: &mut Portals<'_>, read: usize, outcome: Outcome) {
        let source = self.reads[read].summary.source;
        let outcome = if outcome == Outcome::Done { Ok(()) } else { Err(self.note_loss(portals, source)) };
        self.reads[read].outcome = Some(outcome);
        self.hand_over(portals, read);
    }

    /// Whether any read has yet to end.
    pub(super) fn is_reading(&self) -> bool {
        self.reads.iter().any(|(_, read)| read.outcome.is_none())
    }

    /// Takes a read from a receive that is being dropped, unless that must wait for data that is landing.
    pub(super) fn divert_read(
        &mut self,
        portals: &mut Portals<'_>,
        key: usize,
        dropped: &mut Dropped,
    ) -> bool {
        let read = &mut self.reads[key];
        if read.staging.is_none() {
            let staging = match dropped.tenure {
                _ if read.wanted < read.summary.length => return false,
                Tenure::Owned => {
                    Staging { buffer: dropped.view.part(0, read.wanted), _keeper: dropped.keeper.take() }
                }
                _ if !portals.core.active.can_redirect(read.transfer, Purpose::Read.token(key)) => {
                    return false;
                }
                _ => {
                    let Ok(buffer) = Buffer::zeroed(read.wanted) else { return false };
                    portals.core.active.redirect(read.transfer, &buffer);
                    Staging { buffer, _keeper: None }
                }
            };
            read.staging = Some(staging);
        }
        read.owner = Owner::Unreceived;
        true
    }

    /// Gives a returned message's read to the receive at `receive`.
    pub(super) fn adopt_read(&mut self, portals: &mut Portals<'_>, read: usize, receive: Key, into: Buffer) {
        self.operations[receive] = Operation::Reading(read);
        self.reads[read].owner = Owner::Receive(receive, into);
        self.hand_over(portals, read);
    }

    pub(super) fn disown_read(&mut self, portals: &mut Portals<'_>, read: usize) {
        self.reads[read].owner = Owner::Nobody;
        self.hand_over(portals, read);
    }

    /// Gives a read's outcome to its owner, if it has both.
    fn hand_over(&mut self, portals: &mut Portals<'_>, key: usize) {
        if self.reads[key].outcome.is_none() || matches!(self.reads[key].owner, Owner::Unreceived) {
            return;
        }
        let Read { summary, owner, staging, outcome, .. } = self.reads.remove(key);
        let (Owner::Receive(receive, into), Some(outcome)) = (owner, outcome) else { return };
        if let (Ok(()), Some(Staging { buffer, .. })) = (&outcome, &staging) {
            into.copy_range(0, buffer, 0, buffer.len().min(into.len()));
            if buffer.len() > into.len() {
                self.overlong.insert(summary.sequence, buffer.to_vec());
            }
        }
        self.finish(portals, receive, outcome.map(|()| summary));
    }
}
