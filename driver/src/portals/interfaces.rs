//! The four interfaces that a program can open, as one handler of its worker.

use std::time::Duration;

use super::state::{Portals, State};
use super::wire::Message;
use super::{Interface, InterfaceKind, Limits};
use crate::active::{Body, HandlerId, Header, Outcome};
use crate::connection::Peer;
use crate::inspect::{Report, Topic};
use crate::node::{Addressed, Core, Handler, Worker};
use crate::{Error, Node, Result};

/// One for each [`InterfaceKind`]. One that nobody has open has no portals, and so refuses all that arrives.
pub(crate) struct Interfaces([State; 4]);

impl Addressed for Interfaces {
    const ID: HandlerId = HandlerId(0);
}

fn closed(kind: InterfaceKind) -> State {
    State { users: 0, is_open: false, ..State::new(Interfaces::ID, kind, Limits::default()) }
}

impl Default for Interfaces {
    fn default() -> Self {
        use InterfaceKind::{ListLogical, ListPhysical, MatchingLogical, MatchingPhysical};
        Self([MatchingLogical, MatchingPhysical, ListLogical, ListPhysical].map(closed))
    }
}

impl Interfaces {
    #[inline(always)]
    fn at<'a>(&'a mut self, kind: u8, core: &'a mut Core) -> Portals<'a> {
        Portals { state: &mut self.0[usize::from(kind & 3)], core }
    }
}

impl Handler for Interfaces {
    fn on_message(&mut self, core: &mut Core, peer: Peer, header: &Header, payload: &[u8]) {
        let message = Message::of(header);
        self.at(message.interface, core).on_message(peer, message, payload);
    }

    fn on_long_message(&mut self, core: &mut Core, header: &Header, body: Body, _: &[u8]) {
        let message = Message::of(header);
        self.at(message.interface, core).on_long_message(message, body);
    }

    fn on_done(&mut self, core: &mut Core, _: Peer, token: u64, outcome: Outcome) {
        self.at((token >> 32) as u8, core).end_transit(token, outcome);
    }

    fn on_alarm(&mut self, core: &mut Core) {
        core.tasks.wake_range(Topic::EVENTS_AND_COUNTS);
    }

    fn on_peer_failure(&mut self, core: &mut Core, peer: Peer, _: &Error) {
        (0..4).for_each(|kind| self.at(kind, core).learn_rank(peer));
        (0..4).for_each(|kind| self.at(kind, core).fail_awaited(peer));
        let are_awaited = core.tasks.has_asleep(Topic::EVENTS_AND_COUNTS);
        if are_awaited && (0..4).any(|kind| self.at(kind, core).has_lost_all_senders()) {
            core.tasks.wake_range(Topic::EVENTS_AND_COUNTS);
        }
    }

    fn publish(&mut self, core: &mut Core) {
        for state in &mut self.0 {
            if std::mem::take(&mut state.is_dirty) {
                core.mark_ready();
                state.wake_tasks(&mut core.tasks);
            }
        }
    }

    fn wind_down(&mut self, _: &mut Core) -> bool {
        self.0.iter_mut().for_each(State::shut);
        self.0.iter().all(|state| state.transits.len() == 0)
    }

    fn needs_link(&self, _: &Core, peer: Peer) -> bool {
        self.0.iter().any(|state| !state.awaited.select(|awaited| awaited.peer == peer).is_empty())
    }

    fn keeps_lost_peers(&self) -> bool {
        false
    }

    fn explain(&mut self, core: &mut Core, report: &mut Report) {
        self.0
            .iter()
            .filter(|it| it.users > 0 || it.transits.len() > 0)
            .for_each(|it| it.explain(&core.active.connections, report));
    }

    fn describe_wait(&self, topic: Topic) -> Option<String> {
        self.0.iter().find_map(|state| state.describe(topic))
    }
}

impl Worker {
    #[inline(always)]
    pub(super) fn portals(&mut self, kind: InterfaceKind) -> Portals<'_> {
        let (interfaces, core) = self.handler::<Interfaces>();
        interfaces.at(kind as u8, core)
    }
}

impl Node {
    /// Opens the interface of this kind. If it is open already, it is shared, and keeps its limits.
    ///
    /// # Errors
    ///
    /// [`Aborted`](crate::ErrorKind::Aborted) if the node is aborted while its predecessor is closing;
    /// [`Closed`](crate::ErrorKind::Closed).
    pub fn interface(&self, kind: InterfaceKind, limits: Limits) -> Result<Interface> {
        self.runner().enter()?.core.connections().check_open()?;
        self.runner().wait(None, |worker| {
            let state = worker.portals(kind).state;
            match state.users {
                0 if state.is_closing => return None,
                0 => *state = State::new(Interfaces::ID, kind, limits),
                _ => state.users += 1,
            }
            Some(())
        })?;
        Ok(Interface { node: self.clone(), kind })
    }
}

/// After the last handle, nothing touches the interface's memory any more.
impl Drop for Interface {
    fn drop(&mut self) {
        let (runner, kind) = (self.node.runner(), self.kind);
        let Ok(mut worker) = runner.enter() else { return };
        let state = worker.portals(kind).state;
        state.users -= 1;
        if state.users > 0 {
            return;
        }
        state.shut();
        state.is_closing = true;
        drop(worker);
        let topic = || Topic::Other("the transfers of an interface to end, before it closes");
        // A panic is a failure, which peers should hear of at once.
        let timeout = std::thread::panicking().then_some(Duration::ZERO);
        let _ = runner
            .wait_on(topic, timeout, |worker| (worker.portals(kind).state.transits.len() == 0).then_some(()));
        let mut worker = runner.lock();
        let Portals { state, core } = worker.portals(kind);
        let state = std::mem::replace(state, closed(kind));
        for (_, transit) in state.transits.iter() {
            core.connections()
                .lose(transit.peer(), "a transfer with it was unfinished when our interface closed");
        }
        core.mark_ready();
        // Its buffers may be registered, and are freed outside the lock.
        drop(worker);
    }
}
