//! A worker: the queues, the links and the protocol state that one lock guards.
//!
//! It is a state machine that never blocks. A poll takes what the transports have, and calls the
//! [`Handler`](super::Handler) that each message names.

use std::time::Duration;

use super::handler::Handlers;
use super::progress::{Machine, SlowWork, Tasks};
use super::{Addressed, Control, Core};
use crate::active::{
    self, Active, Body, ControlHeader, Dispatch, HANDLERS, HandlerId, Header, Outcome, Token,
};
use crate::connection::{Connections, Peer};
use crate::inspect::{Inspection, Sighting, Topic};
use crate::transport::Pace;
use crate::{Error, Rank};

pub(crate) struct Worker {
    /// Declared first, so that peers lose their access to memory before the handlers release it.
    pub(crate) core: Core,
    pub(super) handlers: Handlers,
    pub(super) inspection: Option<Box<Inspection>>,
}

impl Worker {
    pub(crate) fn new(connections: Connections) -> Self {
        Self { core: Core::new(connections), handlers: Handlers::default(), inspection: None }
    }

    /// Adds a handler. Until then, what peers send to it is dropped.
    pub(crate) fn install<H: Addressed>(&mut self, handler: H) {
        self.handlers.install(handler);
    }

    pub(crate) fn has<H: Addressed>(&mut self) -> bool {
        self.handlers.get::<H>().is_some()
    }

    /// An installed handler, and what it works with.
    #[inline(always)]
    pub(crate) fn handler<H: Addressed>(&mut self) -> (&mut H, &mut Core) {
        (self.handlers.get().expect("the handler is installed"), &mut self.core)
    }

    /// Lets `call` use an installed handler, and then tells all handlers of the departures that it has found.
    pub(crate) fn with<H: Addressed, T>(&mut self, call: impl FnOnce(&mut H, &mut Core) -> T) -> T {
        let (handler, core) = self.handler();
        let value = call(handler, core);
        self.announce_departures();
        value
    }

    #[inline(always)]
    fn announce_departures(&mut self) {
        while let Some(rank) = self.core.membership.unannounced.pop_front() {
            self.announce_departure(rank);
        }
    }

    #[cold]
    fn announce_departure(&mut self, rank: Rank) {
        self.handlers.iter_mut().for_each(|handler| handler.on_departure(&mut self.core, rank));
        self.core.mark_ready();
    }
}

impl Dispatch for Worker {
    #[inline(always)]
    fn active(&mut self) -> &mut Active {
        &mut self.core.active
    }

    #[inline(always)]
    fn on_message(&mut self, handler: HandlerId, peer: Peer, header: &Header, payload: &[u8]) {
        if let Some(handler) = self.handlers.at(handler) {
            handler.on_message(&mut self.core, peer, header, payload);
        }
    }

    fn on_long_message(&mut self, handler: HandlerId, header: &Header, body: Body, start: &[u8]) {
        match self.handlers.at(handler) {
            Some(handler) => handler.on_long_message(&mut self.core, header, body, start),
            None => self.core.active.discard(body),
        }
    }

    #[inline]
    fn on_control(&mut self, handler: HandlerId, peer: Peer, [source, a, b, c]: ControlHeader, data: &[u8]) {
        self.core.discount(data.len());
        if let Some(handler) = self.handlers.at(handler) {
            handler.on_control(
                &mut self.core,
                &Control { peer, source: Rank(source as u32), words: [a, b, c] },
                data,
            );
            self.announce_departures();
        }
    }

    fn on_done(&mut self, peer: Peer, token: Token, outcome: Outcome) {
        if let Some(handler) = self.handlers.at(token.handler) {
            handler.on_done(&mut self.core, peer, token.id, outcome);
        }
    }

    fn on_connected(&mut self, peer: Peer) {
        self.handlers.iter_mut().for_each(|handler| handler.on_connected(&mut self.core, peer));
    }

    fn needs_link(&mut self, peer: Peer) -> bool {
        self.handlers.iter_mut().any(|handler| handler.needs_link(&self.core, peer))
    }

    fn on_rested(&mut self, peer: Peer) {
        self.handlers.iter_mut().for_each(|handler| handler.on_rested(&mut self.core, peer));
    }

    fn let_go(&mut self, peer: Peer) {
        if !self.handlers.iter_mut().any(|handler| handler.keeps_lost_peers()) {
            self.core.connections().let_go(peer);
        }
    }

    #[cold]
    fn on_lost(&mut self, peer: Peer) {
        let core = &mut self.core;
        let rank = core.membership.rank_of(core.active.connections.id_of(peer));
        if let Some(rank) = rank {
            core.connections().set_rank(peer, rank.0);
        }
        for handler in self.handlers.iter_mut() {
            // A handler may give the peer a rank, which the cause then names, or may call it again.
            let Some(cause) = core.connections().failure(peer) else { return };
            handler.on_peer_failure(core, peer, &cause);
        }
        if let (Some(rank), Some(cause)) = (rank, core.connections().failure(peer)) {
            core.note_gone(rank, &cause);
        }
        self.announce_departures();
        self.let_go(peer);
    }
}

impl Machine for Worker {
    #[inline(never)]
    fn progress_at(&mut self, pace: Pace) -> bool {
        let worked = active::poll(self, pace);
        self.core.news += u64::from(worked);
        worked
    }

    fn attend(&mut self) {
        self.core.connections().attend();
        let now = self.core.now();
        for id in (0..HANDLERS as u8).map(HandlerId) {
            if self.core.alarms[usize::from(id.0)].take_if(|alarm| *alarm <= now).is_some()
                && let Some(handler) = self.handlers.at(id)
            {
                handler.on_alarm(&mut self.core);
                self.core.mark_ready();
            }
        }
        self.announce_departures();
        self.core.tasks.pass_unused_turns(now);
        self.attend_to_inspection();
    }

    fn deadline(&self) -> Option<Duration> {
        let others = [
            self.core.active.connections.deadline(),
            self.core.tasks.deadline(),
            self.inspection.as_ref().and_then(|inspection| inspection.waits.alarm()),
        ];
        self.core.alarms.into_iter().chain(others).flatten().min()
    }

    fn arm(&mut self) -> bool {
        self.core.note_traffic();
        self.core.connections().transports.arm()
    }

    fn nudge(&mut self) {
        self.core.connections().transports.nudge();
    }

    #[inline(always)]
    fn has_pending_work(&self) -> bool {
        self.core.has_new_deadline | self.core.active.connections.has_pending_work()
    }

    #[inline(always)]
    fn has_slow_work(&self) -> bool {
        self.core.active.connections.has_pending_work() && self.core.active.has_registrations()
    }

    fn take_slow_work(&mut self) -> Option<SlowWork<Self>> {
        let mut registrations = self.core.active.take_registrations()?;
        Some(Box::new(move || {
            registrations.run();
            Box::new(move |worker: &mut Self| worker.core.active.use_registrations(registrations))
        }))
    }

    fn news(&mut self) -> u64 {
        self.handlers.iter_mut().for_each(|handler| handler.publish(&mut self.core));
        self.core.news
    }

    fn tasks(&mut self) -> &mut Tasks {
        let Core { tasks, aborted, has_new_deadline, active, .. } = &mut self.core;
        if aborted.is_some() {
            tasks.wake_all();
        }
        *has_new_deadline |= tasks.time_turns(|| active.connections.now());
        tasks
    }

    fn count_blocked(&mut self, change: isize) {
        self.core.count_blocked(change);
    }

    fn observe(&mut self, topic: Topic, sighting: Sighting) {
        self.core.blocked.latest_wait = matches!(sighting, Sighting::Waiting).then_some(topic);
        self.note_wait(topic, sighting);
    }

    fn list_future(&mut self, topic: Topic) -> Option<usize> {
        self.note_future(topic)
    }

    fn unlist_future(&mut self, key: usize) {
        self.inspection.iter_mut().for_each(|inspection| inspection.waits.forget_future(key));
    }

    fn note_deadline(&mut self) {
        self.core.has_new_deadline = false;
    }

    #[inline]
    fn aborted(&self) -> Option<Error> {
        self.core.aborted.clone()
    }
}
