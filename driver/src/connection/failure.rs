//! How connections end: a peer leaves or fails, or this node closes.

use std::io::Write;

use super::contact::Step;
use super::peer::{Loss, Stage};
use super::{ConnectionEvent, Connections, Peer, ProcessId};
use crate::error::error;
use crate::{Error, Result};

impl Connections {
    /// Why a peer is gone, if it is. Otherwise it is connected to, so that its going will be noticed.
    pub(crate) fn watch(&mut self, peer: Peer) -> Option<Error> {
        if self.failure(peer).is_none() {
            self.reach(peer);
        }
        self.failure(peer)
    }

    /// Gives a peer up at once. Nothing of ours is touched on its behalf afterwards.
    #[cold]
    pub(crate) fn lose(&mut self, peer: Peer, cause: &str) {
        // An event of the device's may be the reason.
        self.transports.attend(None);
        let peer = self.owner_of(peer);
        let loss = match &self.peers[peer].stage {
            Stage::Lost(_) => return,
            Stage::Parting(loss) => loss.clone(),
            _ => self.loss(peer, cause, false),
        };
        // Or else the end of the line would tell it that we have died.
        if let (Stage::Joining | Stage::Up | Stage::Mending, Some(line)) =
            (&self.peers[peer].stage, self.peers[peer].line)
        {
            let _ = self.say(line, Step::Fail(cause.to_owned()), &[]);
        }
        self.tear_down(peer, loss);
    }

    fn loss(&self, peer: Peer, cause: &str, orderly: bool) -> Loss {
        let state = &self.peers[peer];
        let error = match self.transports.outage(state.link) {
            _ if orderly => error!(PeerFailed, "{state} is gone: {cause}"),
            Some(outage) if !cause.contains(outage) => {
                error!(PeerFailed, "{state} failed: {cause}; {outage}")
            }
            _ => error!(PeerFailed, "{state} failed: {cause}"),
        };
        Loss { error, orderly }
    }

    /// Writes why a peer was lost to standard error, once, unless the log has it. It is for
    /// programs that get a bare code in place of an [`Error`].
    #[cold]
    pub(crate) fn announce_loss(&mut self, peer: Peer) {
        let state = &mut self.peers[peer];
        if let Stage::Lost(loss) = &state.stage
            && !std::mem::replace(&mut state.is_announced, true)
            && (loss.orderly || !tracing::enabled!(tracing::Level::WARN))
        {
            let _ = std::io::stderr().write_all(format!("portcullis: {}\n", loss.error).as_bytes());
        }
    }

    /// Another process has seen a peer die. With no link, it is lost at once. A link's own end is awaited,
    /// which spares its last frames.
    #[cold]
    pub(crate) fn mark_failed(&mut self, peer: Peer, death: &Error) {
        let state = &mut self.peers[peer];
        state.is_known_dead = true;
        if let Stage::Idle = state.stage {
            state.stage = Stage::Lost(Loss { error: death.clone(), orderly: false });
        }
        match state.stage {
            Stage::Lost(_) => self.report_loss(peer),
            Stage::Dialling { .. } => self.tear_down(peer, Loss { error: death.clone(), orderly: false }),
            _ if state.silence.is_some() => {
                self.part(peer, "its process died, as another rank has seen", false)
            }
            _ => {}
        }
    }

    /// Has the layer above hear that a peer is lost, unless it is about to.
    pub(crate) fn report_loss(&mut self, peer: Peer) {
        if !matches!(self.events.back(), Some(&ConnectionEvent::Lost(last)) if last == peer) {
            self.tell(ConnectionEvent::Lost(peer));
        }
    }

    /// The peer's side channel has ended. What it sent before that is still delivered.
    pub(super) fn part(&mut self, peer: Peer, cause: &str, orderly: bool) {
        let loss = self.loss(peer, cause, orderly);
        (self.peers[peer].stage, self.peers[peer].clear_link) = (Stage::Parting(loss), None);
        self.forget_repairs(peer);
        self.parting.push(peer);
        self.mark_pending();
    }

    /// A connection that is ending is not mended, and neither are its lanes.
    pub(super) fn forget_repairs(&mut self, peer: Peer) {
        self.end_silence(peer);
        for link in Vec::from_iter(self.all_links(peer)) {
            self.end_mend(link);
        }
    }

    pub(super) fn finish_partings(&mut self) {
        for peer in std::mem::take(&mut self.parting) {
            let Stage::Parting(loss) = &self.peers[peer].stage else { continue };
            let links = Vec::from_iter(self.with_lanes(peer).filter_map(|it| self.link(it)));
            if links.into_iter().any(|link| self.transports.has_unread(link)) {
                self.parting.push(peer);
                self.mark_pending();
            } else {
                self.tear_down(peer, loss.clone());
            }
        }
    }

    fn tear_down(&mut self, peer: Peer, loss: Loss) {
        if loss.orderly || self.peers[peer].owner.is_some() {
            tracing::debug!("{}", loss.error)
        } else {
            tracing::warn!("{}", loss.error)
        }
        self.hang_up_on(peer);
        self.forget_proof(peer);
        self.forget_repairs(peer);
        // Their reads must end before the layer above hears of the loss.
        for stripe in self.peers[peer].stripes.clone() {
            self.drop_link(stripe);
            self.peers[stripe].forget_link(Stage::Idle);
        }
        self.close_ledger(peer, &loss.error);
        let state = &mut self.peers[peer];
        if let Some(link) = state.link.take() {
            self.transports.close(link, loss.orderly);
        }
        state.forget_link(Stage::Lost(loss.clone()));
        (state.life, state.is_announced) = (state.life.wrapping_add(1), false);
        self.take_link_events();
        self.report_loss(peer);
        self.parcels.retain(|parcel| parcel.peer != peer);
        for lane in self.peers[peer].lanes.clone() {
            if !matches!(self.peers[lane].stage, Stage::Lost(_)) {
                self.tear_down(lane, loss.clone());
            }
            self.peers[lane].epoch = 0;
        }
    }

    /// A peer whose link has frames that would be lost if this process ended now, if there is one.
    pub(crate) fn unflushed(&mut self) -> Option<Peer> {
        let mut found = None;
        for peer in self.peers.all() {
            if self.is_up(peer)
                && !self.is_stripe(peer)
                && self.link(peer).is_some_and(|link| !self.transports.is_flushed(link))
            {
                found = Some(peer);
            }
        }
        found
    }

    /// Whether there is a link to a process, or one is being made.
    pub(crate) fn is_connected(&self, id: ProcessId) -> bool {
        self.by_id.get(&id).is_some_and(|&peer| self.peers[peer].link.is_some())
    }

    #[inline]
    pub(crate) fn check_open(&self) -> Result<()> {
        if self.is_closed { Err(closed()) } else { Ok(()) }
    }

    /// Ends every link, after the goodbye.
    pub(crate) fn close(&mut self) {
        self.peers.all().for_each(|peer| self.close_link(peer));
    }

    pub(super) fn close_link(&mut self, peer: Peer) {
        if !matches!(self.peers[peer].stage, Stage::Lost(_)) {
            self.tear_down(peer, Loss { error: closed(), orderly: true });
        }
    }

    /// Tells every peer that this node is closing on purpose.
    pub(crate) fn say_goodbye(&mut self) {
        self.is_closed = true;
        for line in self.peers.all().filter_map(|peer| self.peers[peer].line).collect::<Vec<_>>() {
            // A peer that has gone first needs no goodbye.
            let _ = self.say(line, Step::Goodbye, &[]);
            // Its hanging up in answer is no death.
            self.hang_up(line);
        }
    }
}

#[cold]
fn closed() -> Error {
    error!(Closed, "the node has been closed")
}
