//! How connections end: a peer leaves or fails, or this node closes.

use std::io::Write;
use std::time::Duration;

use super::contact::Step;
use super::links::Route;
use super::peer::{Loss, Stage};
use super::{Fabric, Notice, Peer, ProcessId};
use crate::error::error;
use crate::{Error, Result};

impl Fabric {
    /// How long a peer may be silent.
    pub(crate) fn patience(&self) -> Duration {
        self.patience
    }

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
        self.links.queues.iter_mut().for_each(|queues| queues.attend(&mut self.links.happenings));
        let loss = match &self.peers[peer].stage {
            Stage::Lost(_) => return,
            Stage::Parting(loss) => loss.clone(),
            _ => self.loss(peer, cause, false),
        };
        // Or else the end of the line would tell it that we have died.
        if let (Stage::Joining | Stage::Up, Some(line)) = (&self.peers[peer].stage, self.peers[peer].line) {
            let _ = self.say(line, Step::Fail(cause.to_owned()), &[]);
        }
        self.bury(peer, loss);
    }

    fn loss(&self, peer: Peer, cause: &str, orderly: bool) -> Loss {
        let state = &self.peers[peer];
        let outage = self.links.queues.as_ref().and_then(|queues| queues.outage());
        let error = match outage.filter(|_| !matches!(state.route, Some(Route::Shared(_)))) {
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

    /// Records that a peer has died, on the word of any rank, and says whether that is news. With
    /// no link, it is lost at once. A link's own end is awaited, which spares its last frames.
    #[cold]
    pub(crate) fn condemn(&mut self, peer: Peer, death: &Error) -> bool {
        let state = &mut self.peers[peer];
        if self.condemned.iter().any(|(id, _)| *id == state.id) {
            return false;
        }
        self.condemned.push((state.id, death.clone()));
        if let Stage::Idle = state.stage {
            state.stage = Stage::Lost(Loss { error: death.clone(), orderly: false });
        }
        match state.stage {
            Stage::Lost(_) => self.tell(Notice::Lost(peer)),
            Stage::Dialling { .. } => self.bury(peer, Loss { error: death.clone(), orderly: false }),
            _ => {}
        }
        true
    }

    /// The peers that are known to have died, unlike those that left or were never reached.
    pub(crate) fn condemned(&self) -> &[(ProcessId, Error)] {
        &self.condemned
    }

    /// The peer's side channel has ended. What it sent before that is still delivered.
    pub(super) fn part(&mut self, peer: Peer, cause: &str, orderly: bool) {
        let loss = self.loss(peer, cause, orderly);
        (self.peers[peer].stage, self.peers[peer].clear_route) = (Stage::Parting(loss), None);
        self.parting.push(peer);
        self.has_chores = true;
    }

    pub(super) fn finish_partings(&mut self) {
        for peer in std::mem::take(&mut self.parting) {
            let Stage::Parting(loss) = &self.peers[peer].stage else { continue };
            if self.peers[peer].route.is_some_and(|route| self.links.has_unread(route)) {
                self.parting.push(peer);
            } else {
                self.bury(peer, loss.clone());
            }
        }
    }

    fn bury(&mut self, peer: Peer, loss: Loss) {
        if loss.orderly {
            tracing::debug!("{}", loss.error)
        } else {
            tracing::warn!("{}", loss.error)
        }
        self.hang_up_on(peer);
        self.close_ledger(peer, &loss.error);
        let state = &mut self.peers[peer];
        if let (false, Some(Route::Queued(index)), Some(queues)) =
            (loss.orderly, state.route, &mut self.links.queues)
        {
            queues.write_off_receive(index);
        }
        (state.stage, state.clear_route, state.is_announced) = (Stage::Lost(loss), None, false);
        state.route.take().into_iter().for_each(|route| self.links.remove(route));
        self.backlogged.retain(|&listed| listed != peer);
        self.handle_happenings();

        let state = &mut self.peers[peer];
        let mut tokens = Vec::new();
        self.offers.retain(|_, offered| {
            tokens.extend(offered.token.filter(|_| offered.peer == peer));
            offered.peer != peer
        });
        tokens.extend(std::mem::take(&mut state.backlog).iter().filter_map(|outgoing| outgoing.token));
        tokens.extend(state.landing.take().into_iter().chain(state.asked_again.drain(..)).map(|it| it.token));
        self.notices.extend(tokens.into_iter().map(|token| Notice::Done(token, false)));
        self.tell(Notice::Lost(peer));
        self.parcels.retain(|parcel| parcel.peer != peer);
        if let (Some(twin), Stage::Lost(loss)) = (self.peers[peer].twin, &self.peers[peer].stage)
            && !matches!(self.peers[twin].stage, Stage::Lost(_))
        {
            self.bury(twin, loss.clone());
        }
    }

    /// A peer that has yet to get all that it was sent, if there is one.
    pub(crate) fn unflushed(&mut self) -> Option<Peer> {
        let mut found = self.offers.iter().next().map(|(_, offered)| offered.peer);
        for peer in self.peers.all() {
            let state = &self.peers[peer];
            let confirmed = match (&state.stage, state.route, &mut self.links.queues) {
                (Stage::Up, Some(Route::Queued(index)), Some(queues)) => queues.confirm(index),
                _ => true,
            };
            if !confirmed || !state.backlog.is_empty() {
                found = Some(peer);
            }
        }
        found
    }

    /// Whether the layer above has heard of all that has happened.
    pub(crate) fn is_settled(&self) -> bool {
        self.notices.is_empty()
    }

    /// Whether there is a link to a process, or one is being made.
    pub(crate) fn is_connected(&self, id: ProcessId) -> bool {
        self.by_id.get(&id).is_some_and(|&peer| self.peers[peer].route.is_some())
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
            self.bury(peer, Loss { error: closed(), orderly: true });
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
