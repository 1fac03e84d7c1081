//! Letting a peer read our memory, for one transfer.
//!
//! A memory window is bound by a work request that goes ahead of the frame with its key, and is closed by another
//! when the peer has finished. A bound window must be destroyed before its QP, so the link owns what it has granted.

use portcullis_verbs::{Operation, SendRequest};

use super::sending::Held;
use super::{Link, Rc};
use crate::memory::Exposed;
use crate::transport::{Events, Grant, LinkEvent};

impl Link {
    /// Soft-RoCE does such a request again if it repeats those around it, so there it waits until it is alone.
    fn push_local(&mut self, request: SendRequest) {
        self.unposted.push(SendRequest { fenced: self.watchdog.is_some(), ..request });
    }
}

impl Rc {
    pub(super) fn open_span(&mut self, index: usize, mut piece: Exposed) -> Grant {
        let (link, region) =
            (&mut self.links[index], piece.pinned.as_ref().expect("a source is pinned").region());
        link.seal(&mut self.sends);
        let key = match &mut piece.window {
            Some(window) => {
                let (request, key) =
                    window.bind(region, piece.buffer.address_of(0) as u64, piece.buffer.len() as u64);
                link.push_local(request);
                key
            }
            None => region.remote(std::ptr::null()).key,
        };
        Grant { key, id: link.granted.insert(piece) as u32 }
    }

    pub(super) fn post_binds(&mut self, index: usize, is_awaited: bool, events: &mut Events) -> u64 {
        let link = &mut self.links[index];
        if !link.unposted.last().is_some_and(|last| matches!(last.operation, Operation::Bind { .. })) {
            return 0;
        }
        let count = link.next_number();
        if is_awaited {
            link.awaited = count;
        }
        if link.is_clear && !self.is_holding {
            link.post(&mut self.sends, events);
        } else {
            self.defer(index, events);
        }
        count
    }

    pub(super) fn close_span(&mut self, index: usize, grant: usize, events: &mut Events) {
        let link = &mut self.links[index];
        let Some(window) = &link.granted[grant].window else {
            return events.push(LinkEvent::Revoked(link.granted.remove(grant)));
        };
        let request = window.invalidate();
        link.seal(&mut self.sends);
        link.push_local(request);
        link.held.push_back((link.next_number() - 1, Held::Grant(grant)));
        self.defer(index, events);
    }
}
