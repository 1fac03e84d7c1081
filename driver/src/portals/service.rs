//! Protocols that are built on Portals: each has a private interface, and runs after every change there.

use super::state::{Portals, State};
use super::wire::Message;
use super::{InterfaceKind, Limits};
use crate::active::{Body, HandlerId, Header, Outcome};
use crate::connection::Peer;
use crate::inspect::{Report, Topic};
use crate::node::{Addressed, Control, Core, Handler, Worker};
use crate::{Error, Rank, Result};

/// A [`Handler`] with a matching, logical interface of its own. Its methods are those of a handler.
pub(crate) trait Service: Send + 'static {
    const ID: HandlerId;

    /// Runs after its interface has had an event or a count.
    fn advance(&mut self, portals: &mut Portals<'_>);

    #[inline(always)]
    fn on_message(&mut self, portals: &mut Portals<'_>, peer: Peer, message: &Message, payload: &[u8]) {
        portals.on_message_out_of_line(peer, message, payload);
    }

    fn on_long_message(&mut self, portals: &mut Portals<'_>, message: &Message, body: Body, _start: &[u8]) {
        portals.on_long_message(message, body);
    }

    fn on_done(&mut self, portals: &mut Portals<'_>, _: Peer, token: u64, outcome: Outcome) {
        portals.end_transit(token, outcome);
    }

    fn on_control(&mut self, portals: &mut Portals<'_>, control: &Control, data: &[u8]);

    fn on_alarm(&mut self, _: &mut Portals<'_>) {}

    fn on_peer_failure(&mut self, _: &mut Portals<'_>, _: Peer, _cause: &Error) {}

    fn on_departure(&mut self, _: &mut Portals<'_>, _: Rank) {}

    fn wind_down(&mut self, _: &mut Portals<'_>) -> bool {
        true
    }

    fn on_exit(&mut self, _: &mut Portals<'_>) -> bool {
        true
    }

    fn needs_link(&self, _: &Core, _: Peer) -> bool {
        true
    }

    fn on_rested(&mut self, _: &mut Portals<'_>, _: Peer) {}

    fn keeps_lost_peers(&self) -> bool {
        true
    }

    fn explain(&mut self, portals: &mut Portals<'_>, report: &mut Report);

    fn describe_wait(&self, topic: Topic) -> Option<String>;
}

struct Hosted<S> {
    service: S,
    state: State,
}

impl<S: Service> Hosted<S> {
    #[inline(always)]
    fn run<T>(&mut self, core: &mut Core, call: impl FnOnce(&mut S, &mut Portals<'_>) -> T) -> T {
        let value = call(&mut self.service, &mut Portals { state: &mut self.state, core });
        if self.state.is_dirty {
            self.advance(core);
        }
        value
    }

    #[cold]
    fn advance(&mut self, core: &mut Core) {
        core.mark_ready();
        while std::mem::take(&mut self.state.is_dirty) {
            self.service.advance(&mut Portals { state: &mut self.state, core });
        }
    }
}

impl<S: Service> Addressed for Hosted<S> {
    const ID: HandlerId = S::ID;
}

impl<S: Service> Handler for Hosted<S> {
    fn on_message(&mut self, core: &mut Core, peer: Peer, header: &Header, payload: &[u8]) {
        self.run(
            core,
            #[inline(always)]
            |it, portals| it.on_message(portals, peer, Message::of(header), payload),
        );
    }

    fn on_long_message(&mut self, core: &mut Core, header: &Header, body: Body, start: &[u8]) {
        self.run(core, |it, portals| it.on_long_message(portals, Message::of(header), body, start));
    }

    fn on_control(&mut self, core: &mut Core, control: &Control, data: &[u8]) {
        self.run(core, |it, portals| it.on_control(portals, control, data));
    }

    fn on_done(&mut self, core: &mut Core, peer: Peer, token: u64, outcome: Outcome) {
        self.run(core, |it, portals| it.on_done(portals, peer, token, outcome));
    }

    fn on_alarm(&mut self, core: &mut Core) {
        self.run(core, S::on_alarm);
    }

    fn on_peer_failure(&mut self, core: &mut Core, peer: Peer, cause: &Error) {
        self.run(core, |_, portals| portals.fail_awaited(peer));
        self.run(core, |it, portals| it.on_peer_failure(portals, peer, cause));
    }

    fn on_departure(&mut self, core: &mut Core, rank: Rank) {
        self.run(core, |it, portals| it.on_departure(portals, rank));
    }

    fn wind_down(&mut self, core: &mut Core) -> bool {
        self.run(core, S::wind_down)
    }

    fn on_exit(&mut self, core: &mut Core) -> bool {
        self.run(core, S::on_exit)
    }

    fn needs_link(&self, core: &Core, peer: Peer) -> bool {
        self.service.needs_link(core, peer)
    }

    fn on_rested(&mut self, core: &mut Core, peer: Peer) {
        self.run(core, |it, portals| it.on_rested(portals, peer));
    }

    fn keeps_lost_peers(&self) -> bool {
        self.service.keeps_lost_peers()
    }

    fn explain(&mut self, core: &mut Core, report: &mut Report) {
        self.run(core, |it, portals| it.explain(portals, report));
    }

    fn describe_wait(&self, topic: Topic) -> Option<String> {
        self.service.describe_wait(topic)
    }
}

impl Worker {
    /// Installs the service that `make` returns, with its interface.
    pub(crate) fn start_service<S: Service>(
        &mut self,
        limits: Limits,
        make: impl FnOnce(&mut Portals<'_>) -> Result<S>,
    ) -> Result<()> {
        let mut state = State::new(S::ID, InterfaceKind::MatchingLogical, limits);
        let service = make(&mut Portals { state: &mut state, core: &mut self.core })?;
        self.install(Hosted { service, state });
        self.serve(|_: &mut S, _| Ok(()))
    }

    pub(crate) fn has_service<S: Service>(&mut self) -> bool {
        self.has::<Hosted<S>>()
    }

    /// A service, for what needs no interface.
    #[inline(always)]
    pub(crate) fn service<S: Service>(&mut self) -> &mut S {
        &mut self.handler::<Hosted<S>>().0.service
    }

    /// A service and its interface, for what neither posts an event nor counts.
    #[inline(always)]
    pub(crate) fn service_and_portals<S: Service>(&mut self) -> (&mut S, Portals<'_>) {
        let (Hosted { service, state }, core) = self.handler::<Hosted<S>>();
        (service, Portals { state, core })
    }

    /// Lets `call` use a service and its interface, and then runs the service if that changed anything.
    #[inline(always)]
    pub(crate) fn serve<S: Service, T>(&mut self, call: impl FnOnce(&mut S, &mut Portals<'_>) -> T) -> T {
        let (hosted, core) = self.handler::<Hosted<S>>();
        hosted.run(core, call)
    }
}
