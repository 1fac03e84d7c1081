//! How links end: the device's events, a link that breaks, and its removal.
//!
//! A QP may have taken a receive from the SRQ for a packet that it will never finish. Moving the QP to the
//! error state flushes that receive, and the device then reports `IBV_EVENT_QP_LAST_WQE_REACHED`. So a closed
//! link's QP is kept until that event, and no call waits for it.

use std::time::Duration;

use portcullis_verbs::{AnyAdapter, AsyncEvent, QueuePair};

use super::receiving::NO_LINK;
use super::sending::Held;
use super::{Link, Rc};
use crate::transport::{Events, LinkEvent};

/// How long a device gets to report that a QP has let go of the SRQ.
pub(crate) const DRAINING: Duration = Duration::from_millis(250);

/// How often its events are read, with no pause, when there is no time to wait.
const LOOKS: usize = 64;

/// A QP in the error state. The send buffers of its requests stay out of the pool until it is destroyed.
pub(super) struct Draining {
    queue_pair: QueuePair<AnyAdapter>,
    held: Vec<Held>,
    deadline: Option<Duration>,
}

impl Rc {
    /// Closes a link. What it had in flight ends as failed.
    pub(super) fn remove(&mut self, index: usize, is_orderly: bool, events: &mut Events) {
        let mut link = self.links.remove(index);
        if self.reading == index {
            self.reading = NO_LINK;
        }
        let number = link.queue_pair.endpoint().number;
        self.by_number.remove(&number);
        self.deferred.retain(|&deferred| deferred != index);
        self.stock.release(&link);
        if !is_orderly && link.own_receives.is_none() {
            self.stock.write_off();
        }
        link.filling.iter().for_each(|filling| self.sends.give_back(filling.slot));
        let is_stopped = link.queue_pair.disconnect().is_ok();
        link.granted.clear();
        let salvaged = link.salvage.into_iter().flat_map(|salvage| salvage.held);
        let diverted = link.watchdog.iter().flat_map(|watchdog| watchdog.reads.slots()).map(Held::Copy);
        let held =
            Vec::from_iter(link.held.into_iter().map(|(_, held)| held).chain(salvaged).chain(diverted));
        let holds_users_memory =
            held.iter().any(|held| matches!(held, Held::Read(_) | Held::Memory(_) | Held::Salvaged(_)));
        let draining = Draining { queue_pair: link.queue_pair, held, deadline: None };
        match link.own_receives {
            Some(own) => {
                self.destroy(draining, events);
                self.stock.release_own(*own);
            }
            None if link.is_drained || !is_stopped => self.destroy_shared(draining, events),
            None => {
                self.draining.push(draining);
                if holds_users_memory {
                    self.finish_draining(number, events);
                }
            }
        }
    }

    /// Only destroying a QP makes sure that the adapter has left users' memory, which is about to be given back.
    /// A device usually reports within a few looks. If not, the receive that it may hold has been written off.
    fn finish_draining(&mut self, number: u32, events: &mut Events) {
        for _ in 0..LOOKS {
            if self.draining.iter().any(|it| it.queue_pair.endpoint().number == number) {
                self.attend(None, events);
            }
        }
        self.on_drained(number, events);
    }

    /// Destroys a QP, and returns the receive buffers of its last completions.
    fn destroy(&mut self, Draining { queue_pair, held, .. }: Draining, events: &mut Events) -> Vec<u32> {
        // Some providers drop a destroyed QP's completions, and others leave them behind for a successor
        // with the same number. So they are collected both before and after.
        let number = queue_pair.endpoint().number;
        self.collect();
        drop(queue_pair);
        self.collect();
        held.into_iter().for_each(|held| held.release(false, &mut self.sends, events));
        events.is_pending = true;
        self.forget_completions_of(number)
    }

    fn destroy_shared(&mut self, draining: Draining, events: &mut Events) {
        for slot in self.destroy(draining, events) {
            self.repost(slot, events);
        }
    }

    pub(crate) fn outage(&self) -> Option<&str> {
        self.outage.as_deref()
    }

    pub(crate) fn deadline(&self) -> Option<Duration> {
        let draining = self.draining.iter().map(|it| it.deadline.unwrap_or_default());
        draining.chain(self.next_round).min()
    }

    /// Serves the device's events, and with the time and the time-out, the timers.
    pub(crate) fn attend(&mut self, clock: Option<(Duration, Duration)>, events: &mut Events) {
        self.adapter.distribute_events(&self.inbox);
        self.take_device_events(events);
        let Some((now, timeout)) = clock else { return };
        self.stock.free_latest();
        let is_overdue = |it: &mut Draining| *it.deadline.get_or_insert(now + DRAINING) <= now;
        for draining in Vec::from_iter(self.draining.extract_if(.., is_overdue)) {
            self.destroy_shared(draining, events);
        }
        self.run_watchdogs(now, timeout, events);
    }

    pub(super) fn take_device_events(&mut self, events: &mut Events) {
        let arrived = std::mem::take(&mut *self.inbox.events.lock());
        for event in arrived {
            let name = self.adapter.rail.device.description().name.clone();
            let our_port = self.adapter.rail.port.number;
            match event {
                AsyncEvent::DeviceFailed => {
                    let cause = format!("our adapter {name} failed or was removed");
                    if self.outage.replace(cause.clone()).as_ref() != Some(&cause) {
                        tracing::error!("{cause}");
                    }
                    self.break_all(&cause, events);
                }
                AsyncEvent::QueueFailed(cause) => {
                    self.break_all(&format!("our adapter {name} reports: {cause}"), events)
                }
                AsyncEvent::QueuePairFailed { number, cause } => {
                    if let Some(&index) = self.by_number.get(&number) {
                        self.links[index].go_down(format!("our adapter {name} reports: {cause}"), events);
                    }
                }
                AsyncEvent::LastReceiveReached(number) => self.on_drained(number, events),
                AsyncEvent::PortDown(port) | AsyncEvent::PortUp(port) if port != our_port => {}
                AsyncEvent::PortDown(port) => {
                    tracing::warn!("the link of {name}:{port} went down");
                    self.outage = Some(format!("the link of our adapter {name}:{port} is down"));
                }
                AsyncEvent::PortUp(port) => {
                    tracing::info!("the link of {name}:{port} came up");
                    self.outage = None;
                }
                AsyncEvent::Notice(words) => tracing::debug!("{name} reports: {words}"),
            }
        }
    }

    fn on_drained(&mut self, number: u32, events: &mut Events) {
        if let Some(place) = self.draining.iter().position(|it| it.queue_pair.endpoint().number == number) {
            let draining = self.draining.swap_remove(place);
            self.destroy_shared(draining, events);
        } else if let Some(&index) = self.by_number.get(&number) {
            self.links[index].is_drained = true;
        }
    }

    /// Why the adapter, or a queue that all its links share, has failed for good, if it has.
    pub(crate) fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }

    #[cold]
    pub(super) fn break_all(&mut self, cause: &str, events: &mut Events) {
        self.failure.get_or_insert_with(|| cause.to_owned());
        self.links.iter_mut().for_each(|(_, link)| link.go_down(cause.to_owned(), events));
    }
}

impl Link {
    /// Reports, once, that the QP has failed. Another may take its place.
    #[cold]
    pub(super) fn go_down(&mut self, cause: String, events: &mut Events) {
        self.set_clear(false);
        if !std::mem::replace(&mut self.is_broken, true) {
            events.push(LinkEvent::Down(self.peer, cause));
        }
    }

    /// Reports, once, a fault that another QP would not cure.
    #[cold]
    pub(super) fn break_off(&mut self, cause: String, events: &mut Events) {
        self.set_clear(false);
        self.is_broken = true;
        if !std::mem::replace(&mut self.is_condemned, true) {
            events.push(LinkEvent::Broken(self.peer, cause));
        }
    }

    #[cold]
    pub(super) fn fail(&mut self, cause: portcullis_verbs::Refusal, events: &mut Events) {
        self.break_off(portcullis_verbs::Error::from(cause).to_string(), events);
    }
}

impl Drop for Rc {
    fn drop(&mut self) {
        if !self.draining.is_empty() {
            self.attend(None, &mut Events::default());
        }
    }
}
