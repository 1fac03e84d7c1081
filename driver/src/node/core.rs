//! What a worker lends to its handlers: active messages, timers, the membership, and the waiting threads and tasks.

use std::time::Duration;

use super::blocked::Blocked;
use super::closing::Undelivered;
use super::progress::Tasks;
use super::{Membership, Words};
use crate::active::{Active, ControlHeader, HANDLERS, HandlerId};
use crate::connection::{Connections, Peer};
use crate::inspect::Topic;
use crate::{Buffer, Error};

pub(crate) struct Core {
    pub active: Active,
    /// The pending futures.
    pub tasks: Tasks,
    pub membership: Membership,
    pub(super) alarms: [Option<Duration>; HANDLERS],
    /// Whether there is a deadline that a sleeping helper thread does not know of.
    pub(super) has_new_deadline: bool,
    /// It changes whenever a wait may have ended.
    pub(super) news: u64,
    pub(super) aborted: Option<Error>,
    pub(super) blocked: Blocked,
    pub(super) undelivered: Undelivered,
}

impl Core {
    pub(super) fn new(connections: Connections) -> Self {
        Self {
            active: Active::new(connections),
            tasks: Tasks::default(),
            membership: Membership::default(),
            alarms: [None; _],
            has_new_deadline: false,
            news: 0,
            aborted: None,
            blocked: Blocked::default(),
            undelivered: Undelivered::default(),
        }
    }

    #[inline(always)]
    pub fn connections(&mut self) -> &mut Connections {
        &mut self.active.connections
    }

    /// The time since some fixed moment. It is virtual on the simulator.
    pub fn now(&self) -> Duration {
        self.active.connections.now()
    }

    /// How long a peer may be silent.
    pub fn timeout(&self) -> Duration {
        self.active.connections.timeout()
    }

    /// Has a handler's [`on_alarm`](super::Handler::on_alarm) run at `time`, unless it will sooner.
    pub fn set_alarm(&mut self, handler: HandlerId, time: Duration) {
        let alarm = &mut self.alarms[usize::from(handler.0)];
        if alarm.is_none_or(|set| time < set) {
            (*alarm, self.has_new_deadline) = (Some(time), true);
        }
    }

    /// Has the sleeping threads look again. A poll that finds work does that by itself.
    #[inline(always)]
    pub fn mark_ready(&mut self) {
        self.news += 1;
    }

    /// Wakes the threads, and the tasks that wait for `topic`.
    #[inline(always)]
    pub fn wake(&mut self, topic: Topic) {
        self.mark_ready();
        self.tasks.wake(topic);
    }

    /// Ends every wait of the worker with `cause`, from now on.
    pub fn abort(&mut self, cause: Error) {
        self.aborted.get_or_insert(cause);
        self.mark_ready();
    }

    #[inline(always)]
    fn control_header(&self, [a, b, c]: Words) -> ControlHeader {
        [self.membership.own().0.into(), a, b, c]
    }

    /// Sends a control message, whose data is copied now. `false` means that it has not left yet, or never will.
    #[inline]
    pub fn send_control(&mut self, to: (Peer, HandlerId), words: Words, data: &[u8]) -> bool {
        self.active.send_control(to, self.control_header(words), data)
    }

    /// Sends a control message whose data will not change, so that many peers cost one copy.
    pub fn send_shared_control(&mut self, to: (Peer, HandlerId), words: Words, data: &Buffer) {
        self.active.send_shared_control(to, self.control_header(words), data.clone());
    }
}
