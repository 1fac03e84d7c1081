//! One poll: the frames that have arrived, and then the work that no frame prompts.

use super::receiving::{Place, on_frame};
use super::{Active, Dispatch, Outcome};
use crate::connection::{ConnectionEvent, Peer};
use crate::transport::{Pace, Sink, Transports};

impl<D: Dispatch> Sink for D {
    #[inline(always)]
    fn transports(&mut self) -> &mut Transports {
        &mut self.active().connections.transports
    }

    #[inline(always)]
    fn on_frame(&mut self, peer: Peer, kind: u8, frame: &[u8]) {
        on_frame(self, peer, kind, frame);
    }
}

/// Does a bounded amount of work, and says whether there was any.
#[inline(always)]
pub(crate) fn poll(dispatch: &mut impl Dispatch, pace: Pace) -> bool {
    let had_frames = Transports::poll(dispatch, pace);
    if dispatch.active().connections.has_pending_work() {
        do_pending_work(dispatch) | had_frames
    } else {
        had_frames
    }
}

#[cold]
fn do_pending_work(dispatch: &mut impl Dispatch) -> bool {
    let active = dispatch.active();
    active.connections.do_pending_work();
    let mut worked = active.start_fragments() | active.drain_backlogs() | return_tokens(dispatch);
    while let Some(event) = dispatch.active().connections.next_event() {
        worked = true;
        match event {
            ConnectionEvent::Connected(peer) => {
                let active = dispatch.active();
                if active.backlog(peer) == 0 {
                    active.connections.release(peer);
                }
                dispatch.on_connected(peer);
                super::resting::ask_idle_peers(dispatch);
            }
            ConnectionEvent::Rested(peer) => super::resting::on_rested(dispatch, peer),
            ConnectionEvent::Mended(peer) => {
                let active = dispatch.active();
                if active.backlog(peer) == 0 {
                    active.connections.release(peer);
                }
            }
            ConnectionEvent::ReadEnded(read, has_come) => {
                // `Finished` and a handler's ack then share a packet.
                dispatch.active().connections.transports.hold();
                dispatch.active().on_fragment_ended(read, has_come);
            }
            ConnectionEvent::Revoked(memory) => dispatch.active().unpin(memory),
            ConnectionEvent::Lost(peer) => on_lost(dispatch, peer),
            ConnectionEvent::Parcel => {}
        }
        return_tokens(dispatch);
    }
    let active = dispatch.active();
    active.connections.transports.flush();
    // A post that fails here raises no alarm, so it counts as work, and the caller polls again.
    worked |= !active.is_settled();
    if !active.backlogged.is_empty() || active.has_registrations() {
        active.connections.mark_pending();
    }
    worked
}

/// Gives tokens back to their handlers, and says whether there were any.
#[inline(never)]
pub(super) fn return_tokens(dispatch: &mut impl Dispatch) -> bool {
    let had_any = !dispatch.active().ended.is_empty();
    while let Some((peer, token, outcome)) = dispatch.active().ended.pop_front() {
        dispatch.on_done(peer, token, outcome);
    }
    had_any
}

#[cold]
fn on_lost(dispatch: &mut impl Dispatch, peer: Peer) {
    let active = dispatch.active();
    active.connections.reporting_loss = Some(peer);
    active.fail_traffic(peer);
    return_tokens(dispatch);
    dispatch.active().connections.reporting_loss = None;
    dispatch.on_lost(peer);
}

impl Active {
    fn fail_traffic(&mut self, peer: Peer) {
        let traffic = self.traffic.get_mut(peer.0 as usize).map(std::mem::take).unwrap_or_default();
        self.backlogged.retain(|&listed| listed != peer);
        self.readable.retain(|&listed| listed != peer);
        for key in Vec::from_iter(self.offers.iter().filter(|(_, it)| it.peer == peer).map(|(key, _)| key)) {
            let offer = self.offers.remove(key);
            self.end(peer, offer.token, Outcome::Lost);
        }
        traffic.backlog.into_iter().for_each(|outgoing| self.end(peer, outgoing.token, Outcome::Lost));
        if let Some(Place::Buffer(_, token)) = traffic.landing.map(|landing| landing.place) {
            self.end(peer, token, Outcome::Lost);
        }
        self.fail_reads_from(peer);
    }
}
