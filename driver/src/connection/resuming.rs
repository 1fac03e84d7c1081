//! Replacing a side channel that has fallen silent. Meanwhile the queue pairs go on, if they can.
//!
//! Both ends call again, at each address of the other's in turn, and name their [session](super::contact::Session).
//! Only the leader's call becomes the new line, so that two can never cross. The follower's is answered `Busy`, and
//! serves to tell an outage from a death: a host that refuses the call, or a node that does not know the session.

use std::io::{self, ErrorKind};
use std::time::Duration;

use super::connect::Call;
use super::contact::{Handshake, Line, Medium, Session, Step};
use super::dialling::{DIED, silence};
use super::mending::pause;
use super::peer::Stage;
use super::resting::Rest;
use super::{Connections, Peer, ProcessId};
use crate::Result;

pub(super) const FORGOTTEN: &str = "it has given up the connection, or another process has taken its place";

/// A peer that has no line.
pub(super) struct Silence {
    pub since: Duration,
    pub cause: String,
    /// When a call that fails is the last, and whether the line was reset, which is usually a death.
    limit: Duration,
    was_reset: bool,
    /// The call that is being made, or when the next is.
    call: std::result::Result<Line, Duration>,
    tries: usize,
}

impl Connections {
    /// A peer's line has timed out, and it is waited for through an `outage`; or the line has been reset.
    pub(super) fn fall_silent(&mut self, peer: Peer, cause: String, outage: Option<Duration>) {
        let (since, was_reset) = (self.now(), outage.is_none());
        if !was_reset {
            tracing::warn!("waiting for a path to {}: {cause}", self.peers[peer]);
        }
        let (limit, tries) = (since + outage.unwrap_or(self.timeout), usize::from(!was_reset));
        self.peers[peer].silence =
            Some(Box::new(Silence { since, cause, limit, was_reset, call: Err(since), tries }));
        self.silent.push(peer);
        self.mark_pending();
    }

    pub(super) fn end_silence(&mut self, peer: Peer) {
        if let Some(silence) = self.peers[peer].silence.take() {
            self.silent.retain(|&listed| listed != peer);
            silence.call.into_iter().for_each(|line| self.hang_up(line));
        }
    }

    fn next_call(&self, peer: Peer) -> Option<Duration> {
        self.peers[peer].silence.as_ref()?.call.err()
    }

    pub(super) fn next_resumption(&self) -> Option<Duration> {
        self.silent.iter().filter_map(|&peer| self.next_call(peer)).min()
    }

    pub(super) fn resume_if_due(&mut self, now: Duration) {
        for peer in self.silent.clone() {
            if self.next_call(peer).is_some_and(|due| due <= now)
                && let Err(cause) = self.call_again(peer, now)
            {
                self.fail_to_resume(peer, Some(cause));
            }
        }
    }

    fn call_again(&mut self, peer: Peer, now: Duration) -> io::Result<()> {
        let state = &mut self.peers[peer];
        let Some(silence) = &mut state.silence else { return Ok(()) };
        let line = match (silence.tries % (state.addresses.len() + 1)).checked_sub(1) {
            Some(place) => self.manager.dial_at(state.id, state.addresses[place])?,
            None => self.manager.dial(state.id, Medium::Network)?,
        };
        let mut handshake = Handshake::dial(self.manager.id(), state.id, self.manager.random());
        (handshake.resumes, silence.call) = (state.session, Ok(line));
        self.calls.insert(line, Call::new(handshake, Medium::Network, Some(peer), now));
        Ok(())
    }

    /// A call to resume, which was made at `since`, has ended.
    pub(super) fn on_call_ended(&mut self, peer: Peer, since: Duration, cause: Option<io::Error>) {
        let now = self.now();
        // A peer hangs up on a caller that was stopped, and that time is no outage.
        if let Some(silence) = &mut self.peers[peer].silence
            && cause.as_ref().is_none_or(|cause| cause.kind() == ErrorKind::ConnectionReset)
        {
            silence.limit += now - since;
        }
        self.fail_to_resume(peer, cause);
    }

    /// Whether a refusal of the present call would be the peer's own. A further address may lead to a firewall.
    fn is_conclusive(&self, peer: Peer) -> bool {
        let state = &self.peers[peer];
        state.silence.as_ref().is_some_and(|it| it.was_reset || it.tries % (state.addresses.len() + 1) == 0)
    }

    pub(super) fn fail_to_resume(&mut self, peer: Peer, cause: Option<io::Error>) {
        let (now, is_conclusive) = (self.now(), self.is_conclusive(peer));
        let Some(waited) = &mut self.peers[peer].silence else { return };
        match cause {
            Some(cause) if cause.kind() == ErrorKind::ConnectionRefused && is_conclusive => {
                self.part(peer, DIED, false)
            }
            _ if now >= waited.limit && waited.was_reset => self.part(peer, DIED, false),
            cause if now >= waited.limit => {
                let cause = cause.as_ref().map_or_else(|| waited.cause.clone(), silence);
                self.part(peer, &self.given_up(&cause), false);
            }
            _ => {
                (waited.call, waited.tries) = (Err(now + pause(now - waited.since)), waited.tries + 1);
                self.mark_pending();
            }
        }
    }

    /// A caller has proved the secret, and wants to go on with a connection.
    pub(super) fn readmit(&mut self, line: Line, id: ProcessId, session: Session) -> Result<()> {
        if self.is_closed {
            return self.say(line, Step::Goodbye, &[]).inspect(|()| self.hang_up(line));
        }
        let known = self.by_id.get(&id).copied().filter(|&peer| self.peers[peer].session == Some(session));
        let Some(peer) = known.filter(|&peer| !matches!(self.peers[peer].stage, Stage::Parting(_))) else {
            return self.say(line, Step::Unknown, &[]);
        };
        if self.peers[peer].leads {
            if self.is_up(peer) {
                return self.say(line, Step::Busy, &[]);
            }
            self.start_afresh(peer);
            return self.say(line, Step::Unknown, &[]);
        }
        self.strangers.retain(|stranger| stranger.line != line);
        self.calls.get_mut(&line).expect("the caller has looked it up").peer = Some(peer);
        self.hang_up_on(peer);
        self.say(line, Step::Resumed, &[]).map(|()| self.on_resumed(peer, line))
    }

    /// Acts on the answer to our call to resume.
    pub(super) fn hear_on_resuming(&mut self, line: Line, peer: Peer, step: Step) {
        let (limit, is_up) = (self.now() + self.outage.max(self.timeout), self.is_up(peer));
        if matches!(step, Step::Refuse(_)) && !self.is_conclusive(peer) {
            self.hang_up(line);
            return self.fail_to_resume(peer, None);
        }
        let has_agreed = self.peers[peer].rest == Rest::Agreed;
        let Some(silence) = &mut self.peers[peer].silence else { return };
        match step {
            Step::Resumed => {
                silence.call = Err(Duration::MAX);
                self.on_resumed(peer, line);
            }
            Step::Busy => {
                (silence.limit, silence.was_reset) = (limit, false);
                self.hang_up(line);
                self.fail_to_resume(peer, None);
            }
            Step::Goodbye => self.part(peer, "it closed its node", true),
            _ if !is_up => self.start_afresh(peer),
            _ if has_agreed => self.put_to_rest(peer),
            _ => self.part(
                peer,
                "it has given up the connection, or another process has taken its place",
                false,
            ),
        }
    }

    fn on_resumed(&mut self, peer: Peer, line: Line) {
        self.end_silence(peer);
        self.peers[peer].line = Some(line);
        tracing::info!("the side channel to {} is back", self.peers[peer]);
        // The leader resumes only what is up, so its `Go` was lost.
        if !self.is_up(peer) {
            self.bring_up(peer);
        }
        self.repeat_mends(peer);
    }
}
