//! The steps that send and receive. A message travels in one of three ways:
//!
//! ```text
//! up to EAGER    Data ─────────────────────────▶ kept until the receive fires
//!
//! a stream       Stream, ... up to EAGER ──────▶ likewise; then each frame is copied or combined
//!                ◀──────────────────────── Clear  straight from the link, while the next is written
//!                Stream, ... the rest ─────────▶
//!
//! any other      the active messages' rendezvous, which the receive reads when it fires
//! ```

use super::{Progress, Run};
use crate::active::{Body, Header, Outcome, Protocol, Token, WHOLE_PAYLOAD};
use crate::collective::Collectives;
use crate::collective::areas::Term;
use crate::collective::call::{Envelope, role};
use crate::collective::inbox::Inbox;
use crate::collective::schedule::{Action, EAGER, Fold, Route, Span};
use crate::error::error;
use crate::node::{Addressed, Core};
use crate::{Buffer, Error, Rank, Result};

/// The two sides of [`Run::routes`].
const SENDS: usize = 0;
const RECEIVES: usize = 1;

impl Run {
    #[cold]
    fn wrong_length(&self, source: Rank) -> Error {
        let own = self.envelope.source;
        self.disagreement(format_args!("what rank {source} sends to rank {own} is not what that one expects"))
    }

    #[inline(always)]
    fn header(&self, tag: u32, role: u32) -> Header {
        let Envelope { call, group, number, source, .. } = self.envelope;
        zerocopy::transmute!(Envelope { call, group, number, tag, source, role })
    }

    fn lend_token(&mut self, step: usize) -> Token {
        (self.progress[step].is_in_transit, self.in_transit) = (true, self.in_transit + 1);
        Token { handler: Collectives::ID, id: u64::from(self.key) << 32 | step as u64 }
    }

    /// Takes a send as far as it can go.
    #[inline(always)]
    pub(super) fn send(&mut self, core: &mut Core, step: usize) {
        let Action::Send { to: Route { tag, .. }, from, is_stream } = self.schedule.steps[step].action else {
            return;
        };
        let (to, is_long) = ((self.peers[step], Collectives::ID), from.length > EAGER);
        let role = if is_long && is_stream { role::STREAM } else { role::DATA };
        if is_long && !is_stream {
            self.progress[step].moved = from.length as u32;
            let (token, payload) = (self.lend_token(step), (self.areas.part(from), Protocol::Rendezvous));
            return core.active.send(to, &self.header(tag, role), payload, Some(token));
        }
        loop {
            let Progress { moved, is_clear, .. } = self.progress[step];
            if moved as usize >= EAGER && !is_clear {
                return;
            }
            let frame = from.part(moved as usize, WHOLE_PAYLOAD);
            let is_last = frame.end() == from.end();
            self.progress[step].moved += frame.length as u32;
            let header = || self.header(tag, role);
            if !core.active.try_send(to, header, frame.length, |bytes| self.areas.read(frame, bytes)) {
                // A short message is copied, so that it waits for no peer: not even for one that has gone.
                let (payload, token) = match is_long {
                    true => (self.areas.part(frame), Some(self.lend_token(step))),
                    false => (self.areas.part(frame).snapshot(&[]), None),
                };
                self.send_later(core, step, (&self.header(tag, role), payload), token);
                if is_long {
                    return;
                }
            }
            if is_last {
                return self.complete(step);
            }
        }
    }

    #[inline(never)]
    fn send_later(&self, core: &mut Core, step: usize, frame: (&Header, Buffer), token: Option<Token>) {
        let rank = self.schedule.steps[step].action.route().map(|route| route.rank);
        if token.is_some() || rank.is_some_and(|rank| core.membership.departure(rank).is_none()) {
            core.active.send(
                (self.peers[step], Collectives::ID),
                frame.0,
                (frame.1, Protocol::InOrder),
                token,
            );
        }
    }

    #[inline(always)]
    fn step_of(&self, side: usize, envelope: &Envelope) -> Option<usize> {
        let (routes, route) = (&self.routes[side], Route { rank: Rank(envelope.source), tag: envelope.tag });
        routes.binary_search_by_key(&route.key(), |&(key, _)| key).ok().map(|at| routes[at].1 as usize)
    }

    /// Takes a frame or a rendezvous whose call agrees with this rank's.
    #[inline(always)]
    pub fn on_message(
        &mut self,
        (core, inbox): (&mut Core, &mut Inbox),
        envelope: &Envelope,
        data: &[u8],
        rendezvous: Option<Body>,
    ) -> Result<()> {
        if envelope.role == role::CLEAR {
            rendezvous.into_iter().for_each(|body| core.active.discard(body));
            self.on_clear(core, envelope);
            return Ok(());
        }
        match self.step_of(RECEIVES, envelope).filter(|&step| self.progress[step].has_fired()) {
            Some(step) => self.take(core, step, (envelope.role, data), rendezvous),
            None => {
                let arrival = inbox.keep(envelope, data, rendezvous);
                self.list(inbox, arrival);
                Ok(())
            }
        }
    }

    #[inline(never)]
    fn on_clear(&mut self, core: &mut Core, envelope: &Envelope) {
        let Some(step) = self.step_of(SENDS, envelope) else { return };
        let progress = &mut self.progress[step];
        progress.is_clear = true;
        if progress.moved > 0 && !progress.is_done && !progress.is_in_transit {
            self.send(core, step);
        }
    }

    /// Adds an arrival to the list of the step that is to take it, if there is one.
    pub fn list(&mut self, inbox: &mut Inbox, arrival: u32) {
        let Some(step) = self.step_of(RECEIVES, &inbox.arrivals[arrival as usize].envelope) else { return };
        inbox.arrivals[arrival as usize].is_listed = true;
        let kept = &mut self.progress[step].kept;
        if let Some((_, last)) = *kept {
            inbox.arrivals[last as usize].next = Some(arrival);
        }
        *kept = Some((kept.map_or(arrival, |(first, _)| first), arrival));
    }

    #[inline(never)]
    pub(super) fn take_kept(&mut self, core: &mut Core, inbox: &mut Inbox, step: usize) -> Result<()> {
        let mut next = self.progress[step].kept.take().map(|(first, _)| first);
        while let Some(arrival) = next.map(|at| &mut inbox.arrivals[at as usize]) {
            (next, inbox.unread) = (arrival.next, inbox.unread - 1);
            let frame = (arrival.envelope.role, &inbox.bytes[arrival.data.clone()]);
            self.take(core, step, frame, arrival.rendezvous.take())?;
        }
        Ok(())
    }

    /// Gives a receive that has fired the next of its frames, or its rendezvous.
    #[inline(always)]
    fn take(
        &mut self,
        core: &mut Core,
        step: usize,
        (role, data): (u32, &[u8]),
        body: Option<Body>,
    ) -> Result<()> {
        let Action::Receive { from, into, ref fold } = self.schedule.steps[step].action else {
            return Ok(());
        };
        if let Some(body) = body {
            return self.read(core, step, fold.map_or(into, |fold| fold.landing), body);
        }
        let Progress { moved, is_done, is_in_transit, .. } = self.progress[step];
        let part = into.part(moved as usize, WHOLE_PAYLOAD);
        if data.len() != part.length || is_done || is_in_transit {
            return Err(self.wrong_length(from.rank));
        }
        if role == role::STREAM && moved == 0 {
            self.send_later(core, step, (&self.header(from.tag, role::CLEAR), Buffer::empty()), None);
        }
        match *fold {
            Some(Fold { with, is_left, .. }) => {
                self.fold(part, with.part(moved as usize, WHOLE_PAYLOAD), (Term::Frame(data), is_left));
            }
            None => self.areas.write(part, data),
        }
        self.progress[step].moved += data.len() as u32;
        if part.end() == into.end() {
            self.complete(step);
        }
        Ok(())
    }

    #[inline(never)]
    fn read(&mut self, core: &mut Core, step: usize, target: Span, body: Body) -> Result<()> {
        let Progress { moved, is_done, is_in_transit, .. } = self.progress[step];
        if body.length() != target.length || target.length == 0 || moved > 0 || is_done || is_in_transit {
            core.active.discard(body);
            let source = self.schedule.steps[step].action.route().map_or(Rank(0), |route| route.rank);
            return Err(self.wrong_length(source));
        }
        let token = self.lend_token(step);
        core.active.place(body, self.areas.part(target), token);
        Ok(())
    }

    /// A step's token has come back.
    pub fn take_token(&mut self, step: usize) {
        (self.progress[step].is_in_transit, self.in_transit) = (false, self.in_transit - 1);
    }

    /// Goes on with a step whose token has come back.
    pub fn resume(&mut self, core: &mut Core, step: usize, outcome: Outcome) -> Result<()> {
        let action = self.schedule.steps[step].action;
        if outcome != Outcome::Done {
            let rank = action.route().map_or(Rank(0), |route| route.rank);
            let lost = core.connections().failure(self.peers[step]);
            return Err(lost.unwrap_or_else(|| error!(PeerFailed, "a transfer with rank {rank} failed")));
        }
        match action {
            Action::Send { from, .. } if (self.progress[step].moved as usize) < from.length => {
                self.send(core, step)
            }
            Action::Receive { into, fold: Some(Fold { with, is_left, landing }), .. } => {
                self.fold(into, with, (Term::Span(landing), is_left));
                self.complete(step);
            }
            _ => self.complete(step),
        }
        Ok(())
    }
}
