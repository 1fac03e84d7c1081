//! Calling a peer, calling again, and what the end of a line says about its peer.

use std::io::{self, ErrorKind};
use std::time::Duration;

use super::connect::Call;
use super::contact::{Handshake, Line, Medium};
use super::peer::Stage;
use super::resting::Rest;
use super::{Connections, Peer};
use crate::error::error;
use crate::{Error, Result};

pub(super) const REDIAL_AFTER: Duration = Duration::from_millis(50);

/// Whether a link that is down would explain a failed call.
pub(super) fn may_pass(cause: &io::Error) -> bool {
    use ErrorKind::*;
    matches!(cause.kind(), HostUnreachable | NetworkUnreachable | NetworkDown | TimedOut | AddrNotAvailable)
}

pub(super) const DIED: &str = "its process died, or exited without closing";

pub(super) fn silence(cause: &io::Error) -> String {
    format!("its host does not answer ({cause})")
}

impl Connections {
    /// Starts connecting to a peer unless that is under way. `false` means that it is lost.
    pub(crate) fn reach(&mut self, peer: Peer) -> bool {
        match &self.peers[peer].stage {
            _ if self.is_closed => {
                self.close_link(peer);
                return false;
            }
            stage if self.peers[peer].owner.is_some() => return !matches!(stage, Stage::Lost(_)),
            Stage::Idle => {}
            Stage::Lost(loss) if loss.orderly && self.has_reported_loss(peer) => {}
            stage => return !matches!(stage, Stage::Lost(_)),
        }
        self.peers[peer].stage = Stage::CALLING;
        let started = if self.peers[peer].id == self.id() { self.loop_back(peer) } else { self.dial(peer) };
        started.inspect_err(|cause| self.lose(peer, &cause.to_string())).is_ok()
    }

    /// Whether a lost peer's node is known to be no more. Any other may only be cut off from us.
    pub(crate) fn has_ended(&self, peer: Peer) -> bool {
        let state = &self.peers[peer];
        matches!(&state.stage, Stage::Lost(loss) if loss.orderly || self.absent.contains(&state.id))
    }

    /// Has the next use of a lost peer call it again, as if it had said goodbye: another process may have its id
    /// by now. A rank of a job stays lost.
    pub(crate) fn forgive(&mut self, id: super::ProcessId) {
        if let Some(state) = self.by_id.get(&id).map(|&peer| &mut self.peers[peer])
            && let (Stage::Lost(loss), None) = (&mut state.stage, state.rank)
        {
            loss.orderly = true;
            self.absent.remove(&id);
        }
    }

    fn dial(&mut self, peer: Peer) -> Result<()> {
        let (id, has_adapter) = (self.peers[peer].id, self.adapter().is_some());
        let mut medium = if self.neighbourhood.is_some() { Medium::Local } else { Medium::Network };
        let mut dialled = self.manager.dial(id, medium);
        if medium == Medium::Local
            && dialled.as_ref().is_err_and(|it| it.kind() == ErrorKind::ConnectionRefused)
        {
            if !has_adapter {
                self.absent.insert(id);
                let ports =
                    String::from_iter(self.rails.notes().iter().map(|port| format!("\n  our {port}")));
                return Err(error!(
                    PeerFailed,
                    "no such process is on this host, and no RDMA adapter is in use to reach others; \
                     PORTCULLIS_FABRIC=tcp needs none{ports}"
                ));
            }
            medium = Medium::Network;
            dialled = self.manager.dial(id, medium);
        }
        match dialled {
            Ok(line) => {
                self.peers[peer].line = Some(line);
                let (handshake, since) = (Handshake::dial(self.id(), id, self.manager.random()), self.now());
                self.calls.insert(line, Call::new(handshake, medium, Some(peer), since));
            }
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => self.redial_later(peer),
            Err(cause) if may_pass(&cause) => {
                return self
                    .try_again(peer, Duration::ZERO, self.patience())
                    .ok_or_else(|| error!(PeerFailed, "{}", self.given_up(&silence(&cause))));
            }
            Err(cause) => return Err(Error::system("reach it")(cause)),
        }
        Ok(())
    }

    pub(super) fn redial_later(&mut self, peer: Peer) {
        self.hang_up_on(peer);
        self.redials.push((self.now() + REDIAL_AFTER, peer));
        self.mark_pending();
    }

    /// How long a first call goes on while its peer's host is silent.
    pub(super) fn patience(&self) -> Duration {
        self.timeout + if self.trusts_network { self.outage } else { Duration::ZERO }
    }

    /// The cause of an outage that is not waited for any more, with the cure.
    pub(super) fn given_up(&self, cause: &str) -> String {
        let setting = if self.trusts_network { "OUTAGE" } else { "TIMEOUT" };
        format!("{cause}; check the link, or raise PORTCULLIS_{setting}")
    }

    /// Has a call that failed after `spent` made again, unless another such would pass the `limit`.
    fn try_again(&mut self, peer: Peer, spent: Duration, limit: Duration) -> Option<()> {
        let Stage::Dialling { wasted } = &mut self.peers[peer].stage else { return None };
        *wasted += spent + REDIAL_AFTER;
        (*wasted + spent < limit).then(|| self.redial_later(peer))
    }

    /// Drops a connection that has carried nothing, and calls again.
    pub(super) fn start_afresh(&mut self, peer: Peer) {
        if self.transports.queue_pair(self.link(peer)).is_some_and(|(rc, index)| rc.has_carried(index)) {
            return self.part(peer, super::resuming::FORGOTTEN, false);
        }
        self.end_silence(peer);
        self.drop_link(peer);
        (self.peers[peer].stage, self.peers[peer].session) = (Stage::CALLING, None);
        self.redial_later(peer);
    }

    pub(super) fn redial_if_due(&mut self, now: Duration) {
        self.redial_streams_if_due(now);
        for (_, peer) in self.redials.extract_if(.., |(due, _)| *due <= now).collect::<Vec<_>>() {
            if let (Stage::Dialling { .. }, None) = (&self.peers[peer].stage, self.peers[peer].line)
                && let Err(cause) = self.dial(peer)
            {
                self.lose(peer, &cause.to_string());
            }
        }
    }

    pub(super) fn line_closed(&mut self, line: Line, cause: Option<io::Error>) {
        let call = self.calls.get(&line).and_then(|call| Some((call.peer?, call.since)));
        let is_own = call.is_some_and(|(peer, _)| self.peers[peer].line == Some(line));
        self.hang_up(line);
        let Some((peer, since)) = call else { return };
        if !is_own {
            return self.on_call_ended(peer, since, cause);
        }
        let has_ended = cause.is_none();
        let cause = cause.unwrap_or_else(|| ErrorKind::ConnectionReset.into());
        let is_reset = matches!(cause.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe);
        self.peers[peer].has_hung_up = has_ended;
        let state = &self.peers[peer];
        let can_resume =
            !state.routes.is_empty() && (self.is_up(peer) || !state.leads && state.link.is_some());
        match state.stage {
            _ if cause.kind() == ErrorKind::ConnectionRefused => {
                self.absent.insert(state.id);
                self.lose(peer, "no process is listening there");
            }
            // A peer hangs up on callers that are too many or too slow. The call's own length is
            // not held against it, for either of us may have been stopped meanwhile.
            Stage::Dialling { .. } if is_reset => {
                if self.try_again(peer, Duration::ZERO, self.timeout).is_none() {
                    self.lose(peer, "it keeps hanging up; it may be out of file descriptors");
                }
            }
            Stage::Parting(_) | Stage::Lost(_) => {}
            _ if has_ended && state.rest == Rest::Agreed => self.put_to_rest(peer),
            _ if has_ended => self.part(peer, DIED, false),
            // A kernel that has given a silent line up resets it too, so only another call shows whether it lives.
            _ if can_resume && is_reset => self.fall_silent(peer, DIED.into(), None),
            Stage::Joining
                if is_reset && self.patience() > self.timeout && self.now() > since + self.timeout =>
            {
                self.start_afresh(peer)
            }
            _ if is_reset => self.part(peer, DIED, false),
            _ if can_resume && !self.outage.is_zero() => {
                self.fall_silent(peer, silence(&cause), Some(self.outage))
            }
            Stage::Joining if self.patience() > self.timeout => self.start_afresh(peer),
            _ => {
                if !may_pass(&cause) || self.try_again(peer, self.now() - since, self.patience()).is_none() {
                    self.part(peer, &self.given_up(&silence(&cause)), false);
                }
            }
        }
    }
}
