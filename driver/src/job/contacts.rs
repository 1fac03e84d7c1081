//! The ranks that a relay has had to do with, and how each goes: with a farewell, or by dying.
//!
//! A rank that sees a contact die publishes an obituary, so every rank hears of every death that any has
//! seen. One that leaves tells only the ranks that it is connected to, and those that connect later.

use super::bulletin::{Bulletin, Subject};
use super::relay::{Relay, kind};
use crate::connection::Peer;
use crate::node::{Addressed, Core, Words};
use crate::{Error, Rank};

/// A rank that is said to be dead may only have lost its link to the one that says so. While it is connected to us, it
/// may be waiting for our answer.
fn may_listen(core: &Core, rank: Rank, peer: Peer) -> bool {
    core.membership.is_alive(rank)
        || core.membership.departure(rank).is_none() && core.active.connections.link(peer).is_some()
}

impl Relay {
    /// Says farewell, so that nobody waits for this rank, or takes the end of its connection for a death.
    pub fn leave(&mut self, core: &mut Core) {
        if !std::mem::replace(&mut self.has_left, true) {
            for peer in core.connections().connected() {
                self.say_farewell(core, peer);
            }
        }
    }

    pub fn say_farewell(&self, core: &mut Core, peer: Peer) {
        let is_bare = self.tree.children(self.rank.0).all(|child| self.bare.contains(&Rank(child)));
        // One that has left waits for nothing, and may have closed its link.
        if core.connections().rank_of(peer).is_none_or(|rank| may_listen(core, rank, peer)) {
            core.send_control((peer, Self::ID), [kind::FAREWELL, is_bare.into(), 0], &[]);
        }
    }

    /// Sends a control message to a contact, unless it has gone.
    pub fn tell(&self, core: &mut Core, rank: Rank, words: Words, data: &[u8]) {
        if let Some(&(peer, _)) = self.contacts.get(&rank).filter(|(peer, _)| may_listen(core, rank, *peer)) {
            core.send_control((peer, Self::ID), words, data);
        }
    }

    pub fn meet(&mut self, core: &mut Core, rank: Rank, peer: Peer, is_there: bool) {
        core.connections().set_rank(peer, rank.0);
        self.contacts.entry(rank).or_insert((peer, false)).1 |= is_there;
    }

    /// The connection to a contact has ended. Without a farewell, that may be a death.
    pub fn on_contact_lost(&mut self, core: &mut Core, rank: Rank, cause: &Error) {
        if !core.membership.is_alive(rank) {
            return;
        }
        core.note_gone(rank, cause);
        if core.membership.processes().is_empty() {
            return self.fail_wire_up(core, cause.clone());
        }
        // One that never answered may as well have left before we called. And once we have said
        // farewell, nobody says it to us.
        if !self.has_left && self.contacts.get(&rank).is_some_and(|&(_, was_there)| was_there) {
            self.note_death(core, rank, cause);
            if let Ok(obituary) = Bulletin::encode(Subject::Obituary, rank.0, cause.to_string().as_bytes()) {
                let id = self.publish(core, obituary);
                self.abandon(id);
            }
        }
    }

    pub fn note_death(&mut self, core: &mut Core, rank: Rank, death: &Error) {
        if core.note_death(rank, death) {
            self.inbox.complain(core, death);
        }
    }
}
