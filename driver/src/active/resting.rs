//! The frames with which two ends agree to close an idle connection, as [`Rest`] tells.

use super::frame::kind;
use super::sending::{Outgoing, Step};
use super::{Active, Dispatch, HandlerId};
use crate::Buffer;
use crate::connection::{Peer, Rest};

fn is_idle(dispatch: &mut impl Dispatch, peer: Peer) -> bool {
    let active = dispatch.active();
    active.connections.may_rest(peer)
        && active.backlog(peer) == 0
        && active.traffic(peer).landing.is_none()
        && active.offers.iter().all(|(_, offer)| offer.peer != peer)
        && active.reads.iter().all(|(_, read)| read.rendezvous.peer() != peer)
        && !dispatch.needs_link(peer)
}

pub(super) fn ask_idle_peers(dispatch: &mut impl Dispatch) {
    for peer in dispatch.active().connections.idle_peers() {
        if is_idle(dispatch, peer) {
            dispatch.active().signal(peer, kind::REST);
        }
    }
}

/// Whatever has come to need the connection since its end was agreed calls again.
pub(super) fn on_rested(dispatch: &mut impl Dispatch, peer: Peer) {
    dispatch.on_rested(peer);
    if dispatch.active().backlog(peer) > 0 || dispatch.needs_link(peer) {
        dispatch.active().connections.reach(peer);
    } else {
        dispatch.let_go(peer);
    }
}

/// `None` means that the frame makes no sense.
#[cold]
pub(super) fn on_rest_frame(dispatch: &mut impl Dispatch, peer: Peer, frame: u8) -> Option<()> {
    let active = dispatch.active();
    // A `REST` that waits for room is about to be sent, and counts as that.
    let is_about_to_ask =
        active.traffic(peer).backlog.front().is_some_and(|it| it.step == Step::Frame(kind::REST));
    let connections = &mut active.connections;
    match (frame, connections.rest_of(peer)) {
        (kind::RESTING, Rest::Asked) => connections.put_to_rest(peer),
        (kind::AWAKE, Rest::Asked) => connections.set_rest(peer, Rest::Awake),
        // If both ask at once, the lower id's question stands.
        (kind::REST, rest)
            if (rest == Rest::Asked || is_about_to_ask) && connections.id() < connections.id_of(peer) => {}
        (kind::REST, Rest::Asked | Rest::Awake) => {
            connections.set_rest(peer, Rest::Awake);
            active.traffic(peer).backlog.pop_front_if(|_| is_about_to_ask);
            let answer = if is_idle(dispatch, peer) { kind::RESTING } else { kind::AWAKE };
            dispatch.active().signal(peer, answer);
        }
        _ => return None,
    }
    Some(())
}

impl Active {
    fn signal(&mut self, peer: Peer, kind: u8) {
        self.enqueue(peer, Outgoing::new(HandlerId(0), Step::Frame(kind), &[], Buffer::empty(), None));
    }

    /// Stops sending to a peer if the frame that has just left was meant to be the last.
    pub(super) fn note_last_frame(&mut self, peer: Peer, step: Step) {
        match step {
            Step::Frame(kind::REST) => self.connections.set_rest(peer, Rest::Asked),
            Step::Frame(kind::RESTING) => self.connections.set_rest(peer, Rest::Agreed),
            _ => {}
        }
    }
}
