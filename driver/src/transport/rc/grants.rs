//! Letting a peer read our memory, for one transfer.
//!
//! A memory window is bound by a work request that goes ahead of the frame with its key, and is closed by another
//! when the peer has finished. A bound window must be destroyed before its QP, so the link owns what it has granted.

use portcullis_verbs::SendRequest;

use super::sending::Held;
use super::{Link, Rc};
use crate::memory::Exposed;
use crate::transport::{Events, LinkEvent, Span};

impl Link {
    /// Soft-RoCE does such a request again if it repeats those around it, so there it waits until it is alone.
    fn push_local(&mut self, request: SendRequest) {
        self.unposted.push(SendRequest { fenced: self.watchdog.is_some(), ..request });
    }
}

impl Rc {
    pub(super) fn open_spans(
        &mut self,
        index: usize,
        pieces: Vec<Exposed>,
        events: &mut Events,
    ) -> Vec<Span> {
        let (link, mut spans) = (&mut self.links[index], Vec::with_capacity(pieces.len()));
        link.seal(&self.sends);
        for mut piece in pieces {
            let (mut span, region) =
                (Span::of(&piece.buffer), piece.pinned.as_ref().expect("a source is pinned").region());
            span.key = match &mut piece.window {
                Some(window) => {
                    let (request, key) = window.bind(region, span.address, span.length);
                    link.push_local(request);
                    key
                }
                None => region.remote(std::ptr::null()).key,
            };
            spans.push(Span { grant: link.granted.insert(piece) as u32, ..span });
        }
        if link.is_clear && !self.is_holding {
            link.post(&mut self.sends, events);
        } else {
            self.defer(index, events);
        }
        spans
    }

    pub(super) fn close_spans(&mut self, index: usize, spans: &[Span], events: &mut Events) {
        let link = &mut self.links[index];
        link.seal(&self.sends);
        for grant in spans.iter().map(|span| span.grant as usize) {
            if let Some(window) = &link.granted[grant].window {
                link.push_local(window.invalidate());
                link.held.push_back((link.next_number() - 1, Held::Grant(grant)));
            } else {
                events.push(LinkEvent::Revoked(link.granted.remove(grant)));
            }
        }
        self.defer(index, events);
    }
}
