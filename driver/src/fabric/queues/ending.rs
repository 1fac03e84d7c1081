//! How links end: the device's events, a link that breaks, and its removal.

use std::time::Duration;

use portcullis_verbs::AsyncEvent;

use super::credits::FIRST_WINDOW;
use super::{Link, Queues, SPARE_RECEIVES};
use crate::fabric::links::{Happening, Happenings};

/// The most spare receives that may stand in for those which are [written off](Queues::write_off_receive).
const MOST_WRITTEN_OFF: usize = SPARE_RECEIVES / 2;

/// How long a device gets to say that a queue pair has let go of the shared receives, and how many
/// other events or signals may come first.
const DRAINING: Duration = Duration::from_millis(250);
const MOST_INTERRUPTIONS: usize = 64;

impl Queues {
    /// Destroys a link. What it had in flight ends as failed.
    pub(in crate::fabric) fn remove(&mut self, index: usize, happenings: &mut Happenings) {
        if let Some(reading) = self.reading.take_if(|reading| reading.link == index) {
            self.receives.give_back(reading.slot);
        }
        self.disconnect(index, happenings);
        let link = self.links.remove(index);
        let number = link.queue_pair.endpoint().number;
        self.by_number.remove(&number);
        self.deferred.retain(|&deferred| deferred != index);
        // Some providers drop a destroyed queue pair's completions, and others leave them behind
        // for a successor with the same number. So they are collected both before and after.
        self.collect();
        drop(link.queue_pair);
        self.collect();
        let used = self.forget_completions_of(number);

        self.spare_receives += usize::from(link.credits.window() - FIRST_WINDOW);
        let freed = match link.own_receives {
            Some(posted) => posted.into(),
            None => {
                self.orphaned_receives += usize::from(link.credits.posted());
                self.orphaned_receives = self.orphaned_receives.saturating_sub(used.len());
                used
            }
        };
        freed.into_iter().for_each(|slot| self.receives.give_back(slot));
        link.filling.into_iter().for_each(|filling| self.sends.give_back(filling.slot));
        link.held.into_iter().for_each(|(_, held)| held.release(false, &mut self.sends, happenings));
    }

    /// Stops a link's traffic, and waits until any shared receive that it has taken has completed. That is a
    /// moment's work for the device, like the calls around it. One that never says so is not asked again.
    fn disconnect(&mut self, index: usize, happenings: &mut Happenings) {
        let link = &mut self.links[index];
        link.is_broken = true;
        if link.queue_pair.disconnect().is_err() || link.own_receives.is_some() {
            return;
        }
        for _ in 0..MOST_INTERRUPTIONS {
            if self.links[index].is_drained || !self.reports_draining {
                return;
            }
            self.reports_draining = self.rail.device.await_event(DRAINING);
            self.attend(happenings);
        }
    }

    /// A link is about to be removed, perhaps in the middle of a packet. Soft-RoCE never completes the shared
    /// receive that such a packet has taken, so it is not counted on: a spare one takes its place.
    pub(in crate::fabric) fn write_off_receive(&mut self, index: usize) {
        let link = &mut self.links[index];
        if link.own_receives.is_none()
            && link.credits.posted() > 0
            && self.written_off < MOST_WRITTEN_OFF
            && self.spare_receives > 0
        {
            link.credits.receive(0);
            (self.written_off, self.spare_receives) = (self.written_off + 1, self.spare_receives - 1);
        }
    }

    pub(in crate::fabric) fn outage(&self) -> Option<&str> {
        self.outage.as_deref()
    }

    /// Reads the device's asynchronous events.
    pub(in crate::fabric) fn attend(&mut self, happenings: &mut Happenings) {
        while let Some(event) = self.rail.device.next_event() {
            let name = self.rail.device.description().name.clone();
            match event {
                AsyncEvent::DeviceFailed => {
                    let cause = format!("our adapter {name} failed or was removed");
                    if self.outage.replace(cause.clone()).as_ref() != Some(&cause) {
                        tracing::error!("{cause}");
                    }
                    return self.break_all(&cause, happenings);
                }
                AsyncEvent::QueueFailed(cause) => {
                    self.break_all(&format!("our adapter {name} reports: {cause}"), happenings)
                }
                AsyncEvent::QueuePairFailed { number, cause } => {
                    if let Some(&index) = self.by_number.get(&number) {
                        self.links[index]
                            .break_off(format!("our adapter {name} reports: {cause}"), happenings);
                    }
                }
                AsyncEvent::LastReceiveReached(number) => {
                    if let Some(&index) = self.by_number.get(&number) {
                        self.links[index].is_drained = true;
                    }
                }
                AsyncEvent::PortDown(port) | AsyncEvent::PortUp(port) if port != self.rail.port.number => {}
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

    #[cold]
    pub(super) fn break_all(&mut self, cause: &str, happenings: &mut Happenings) {
        self.links.iter_mut().for_each(|(_, link)| link.break_off(cause.to_owned(), happenings));
    }
}

impl Link {
    /// Reports the link as broken, once.
    #[cold]
    pub(super) fn break_off(&mut self, cause: String, happenings: &mut Happenings) {
        if !std::mem::replace(&mut self.is_broken, true) {
            happenings.push_back(Happening::Broken(self.peer, cause));
        }
    }
}
