//! The ranks that a relay has had to do with, and how each goes: with a farewell, or by dying.
//!
//! A rank that sees a contact die publishes an obituary, so every rank hears of every death that
//! any has seen. One that leaves tells only its contacts.

use super::bulletin::{Bulletin, Subject};
use super::relay::{Relay, kind};
use crate::fabric::Peer;
use crate::portals::mailbox::Words;
use crate::portals::state::Portals;
use crate::{Error, Rank};

pub(super) struct Gone {
    /// Whether all below it have gone too.
    pub is_bare: bool,
    pub death: Option<Error>,
}

impl Relay {
    /// Says farewell, so that nobody takes the end of the connection for a death.
    pub fn leave(&mut self, portals: &mut Portals<'_>) {
        if std::mem::replace(&mut self.has_left, true) {
            return;
        }
        let words = self.farewell();
        self.contacts.keys().for_each(|&rank| self.tell(portals, rank, words, &[]));
    }

    fn farewell(&self) -> Words {
        let is_bare = |child| self.gone.get(&Rank(child)).is_some_and(|gone| gone.is_bare);
        [kind::FAREWELL, self.tree.children(self.rank.0).all(is_bare).into(), 0]
    }

    /// Sends a note to a contact, unless it has gone.
    pub fn tell(&self, portals: &mut Portals<'_>, rank: Rank, words: Words, data: &[u8]) {
        if let Some(&(peer, _)) = self.contacts.get(&rank).filter(|_| !self.gone.contains_key(&rank)) {
            portals.send_note(peer, words, data);
        }
    }

    pub fn meet(&mut self, portals: &mut Portals<'_>, rank: Rank, peer: Peer, is_there: bool) {
        portals.fabric.set_rank(peer, rank.0);
        match self.contacts.get_mut(&rank) {
            Some((_, was_there)) => *was_there |= is_there,
            None => {
                self.contacts.insert(rank, (peer, is_there));
                if self.has_left {
                    self.tell(portals, rank, self.farewell(), &[]);
                }
            }
        }
    }

    /// A contact has ended without a farewell.
    pub fn mourn(&mut self, portals: &mut Portals<'_>, rank: Rank, cause: &Error) {
        if self.gone.contains_key(&rank) {
            return;
        }
        let was_there = self.contacts.get(&rank).is_some_and(|&(_, was_there)| was_there);
        // One that never answered may as well have left before we called. And once we have said
        // farewell, nobody says it to us.
        let death = (was_there && !self.has_left && !self.processes.is_empty()).then(|| cause.clone());
        self.bypass(portals, rank, Gone { is_bare: false, death: death.clone() });
        if self.processes.is_empty() {
            self.fail_wire_up(portals, cause.clone());
        } else if let Some(death) = death {
            self.note_death(portals, rank, death);
            if let Ok(obituary) = Bulletin::encode(Subject::Obituary, rank.0, cause.to_string().as_bytes()) {
                let id = self.publish(portals, obituary);
                self.abandon(id);
            }
        }
    }

    /// Makes a death known to every layer of this rank.
    pub fn note_death(&mut self, portals: &mut Portals<'_>, rank: Rank, death: Error) {
        let Some(&process) = self.processes.get(rank.0 as usize).filter(|_| rank != self.rank) else {
            return;
        };
        let peer = portals.fabric.peer(process);
        if portals.fabric.condemn(peer, &death) {
            self.inbox.complain(portals, &death);
            self.bypass(portals, rank, Gone { is_bare: false, death: Some(death) });
        }
    }
}
