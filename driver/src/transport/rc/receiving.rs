//! From completions to frames.

use std::collections::VecDeque;
use std::ptr;

use portcullis_verbs::{Completion, Status};

use super::credits::{Change, FIRST_WINDOW, Grant};
use super::packet::{CREDITS_ONLY, Prefix};
use super::pool::{Pool, Slot};
use super::sending::Held;
use super::{Link, Rc};
use crate::hint::cold_path;
use crate::transport::{Events, LinkEvent, Peer, Receiver};

/// Completions taken in one poll.
pub(super) const BATCH: usize = 16;

pub(super) const UNANSWERED: &str = "its adapter stopped answering";

pub(super) const NO_LINK: usize = usize::MAX;

/// While spare receives are scarce, quiet peers are looked for after so many reviews.
const REVIEWS_PER_SWEEP: u32 = 64;

/// Polls the CQ once, and hands over the frames of every packet that it had.
#[inline(always)]
pub(super) fn poll(receiver: &mut impl Receiver<Rc>) -> bool {
    let (rc, events) = receiver.transport();
    rc.polls += 1;
    if !rc.unhandled.is_empty() {
        return take_batch(receiver, 0);
    }
    match rc.queue.poll(&mut rc.polled) {
        // The reply to a lone frame leaves at once.
        Some(1) => match rc.complete(events) {
            Some(packet) => {
                hand_over(receiver, packet);
                true
            }
            None => rc.unhandled.is_empty() || take_batch(receiver, 0),
        },
        Some(0) => false,
        Some(count) => take_batch(receiver, count),
        None => rc.on_queue_failure(events),
    }
}

/// Takes the unhandled completions, and so many that have just been polled. The replies share one doorbell.
#[cold]
fn take_batch(receiver: &mut impl Receiver<Rc>, polled: usize) -> bool {
    let (mut rc, mut events) = receiver.transport();
    rc.unhandled.extend(&rc.polled[..polled]);
    while let Some(completion) = rc.unhandled.pop_front() {
        (rc.polled[0], rc.is_holding) = (completion, true);
        if let Some(packet) = rc.complete(events) {
            hand_over(receiver, packet);
        }
        (rc, events) = receiver.transport();
    }
    rc.is_holding = rc.is_bundling;
    true
}

/// Hands over the frames of what has just been [completed](Rc::complete).
#[inline(always)]
fn hand_over(receiver: &mut impl Receiver<Rc>, (peer, packet): (Peer, *const [u8])) {
    // SAFETY: the receive has completed, and its buffer is not posted again before the next is handled.
    let packet = unsafe { &*packet };
    match Prefix::only(packet) {
        Some((kind, frame)) if kind != CREDITS_ONLY => receiver.on_frame(peer, kind, frame),
        _ => unpack(receiver, peer, packet),
    }
}

/// Hands over the frames of a packet that has several, or one of the link's own.
#[cold]
fn unpack(receiver: &mut impl Receiver<Rc>, peer: Peer, mut unread: &[u8]) {
    let was_holding = std::mem::replace(&mut receiver.transport().0.is_holding, true);
    while receiver.transport().0.reading != NO_LINK {
        let Some((kind, frame, rest)) = Prefix::split(unread) else {
            let (rc, events) = receiver.transport();
            rc.refuse_packet(events);
            break;
        };
        if kind == CREDITS_ONLY {
            super::pieces::join(receiver, peer, frame);
        } else {
            receiver.on_frame(peer, kind, frame);
        }
        unread = rest;
        if unread.is_empty() {
            break;
        }
    }
    receiver.transport().0.is_holding = was_holding;
}

impl Rc {
    /// Accounts for the completion in hand, and returns its packet if it has one.
    #[inline(always)]
    fn complete(&mut self, events: &mut Events) -> Option<(Peer, *const [u8])> {
        if self.stock.has_batch() {
            self.restock(events);
        }
        let completion = &self.polled[0];
        if completion.status() != Status::SUCCESS {
            self.complete_in_vain(events);
            return None;
        }
        let index = self.by_low_bits[usize::from(completion.queue_pair() as u8)] as usize;
        let link = self.links.get_mut(index);
        let Some(link) = link.filter(|link| link.queue_pair.endpoint().number == completion.queue_pair())
        else {
            self.look_again(events);
            return None;
        };
        let Some(slot) = completion.receive_id() else {
            if link.retire(completion, &mut self.sends, events) {
                cold_path();
                self.defer(index, events);
            }
            return None;
        };
        // No receive takes more than its buffer holds.
        let (peer, packet) =
            (link.peer, ptr::slice_from_raw_parts(self.stock.address(slot), completion.length()));
        // SAFETY: the receive has completed, and its buffer is longer than a prefix.
        let grant = unsafe { (*packet.cast::<Prefix>()).grant } as Grant;
        if link.credits.is_routine(grant) {
            self.stock.recycle(slot);
            link.credits.receive(grant);
            (self.reading, link.received) = (index, link.received + 1);
        } else {
            self.review(index, (slot, grant), events);
        }
        Some((peer, packet))
    }

    /// A completion's link was not where its QP's number pointed. If it has one, it is found there the next time.
    #[cold]
    fn look_again(&mut self, events: &mut Events) {
        let completion = self.polled[0];
        let Some(&index) = self.by_number.get(&completion.queue_pair()) else {
            return self.complete_in_vain(events);
        };
        self.by_low_bits[usize::from(completion.queue_pair() as u8)] = index as u32;
        self.unhandled.push_front(completion);
    }

    /// A request has failed, or belongs to a link that is closed.
    #[cold]
    fn complete_in_vain(&mut self, events: &mut Events) {
        let completion = self.polled[0];
        let link = self.by_number.get(&completion.queue_pair()).map(|&index| &mut self.links[index]);
        let is_shared = link.as_ref().is_none_or(|link| link.own_receives.is_none());
        if let Some(link) = link {
            link.is_drained |= !is_shared && completion.receive_id().is_some();
            link.has_lost_track |= completion.receive_id().is_none();
            link.on_failure(completion.status(), events);
        }
        // A link's own receives go back to the pool when it is closed.
        if let Some(slot) = completion.receive_id().filter(|_| is_shared) {
            self.repost(slot, events);
        }
    }

    pub(super) fn repost(&mut self, slot: Slot, events: &mut Events) {
        if let Err(cause) = self.stock.repost(slot) {
            self.fail_all(cause, events);
        }
    }

    #[cold]
    fn restock(&mut self, events: &mut Events) {
        self.stock.post_used().unwrap_or_else(|cause| self.fail_all(cause, events));
    }

    #[cold]
    fn fail_all(&mut self, cause: crate::Error, events: &mut Events) {
        self.break_all(&cause.to_string(), events);
    }

    /// Takes a packet's buffer back, and does what its credits call for: changes the window, or returns credits in a
    /// packet of their own.
    #[cold]
    fn review(&mut self, index: usize, (slot, grant): (Slot, Grant), events: &mut Events) {
        let widest = self.widest_window();
        let link = &mut self.links[index];
        (self.reading, link.received) = (index, link.received + 1);
        link.credits.receive(grant);
        let recycled = self.stock.recycle_any(link, slot);
        match (recycled, link.credits.review(grant, widest, self.stock.has_plenty())) {
            (Err(cause), _) => return self.fail_all(cause, events),
            (_, None) => return link.break_off("it sent more than its credits allow".into(), events),
            (_, Some(Change::Narrowed(credits))) => self.stock.take_back(link, credits),
            (_, Some(Change::Wanted(more))) => {
                let window = link.credits.window();
                if (1..=self.stock.spare).contains(&usize::from(more))
                    && self.stock.provide(link, window, more).is_ok()
                {
                    self.stock.spare -= usize::from(more);
                    link.credits.widen(more);
                    if window == FIRST_WINDOW && !self.widened.contains(&index) {
                        self.widened.push(index);
                    }
                }
            }
        }
        if link.credits.should_grant() {
            self.defer(index, events);
        }
        self.reviews = self.reviews.wrapping_add(1);
        if self.reviews.is_multiple_of(REVIEWS_PER_SWEEP) && !self.stock.has_plenty() {
            self.recall_quiet_peers(events);
        }
    }

    #[cold]
    fn recall_quiet_peers(&mut self, events: &mut Events) {
        self.widened
            .retain(|&index| self.links.get(index).is_some_and(|link| link.credits.window() > FIRST_WINDOW));
        for index in self.widened.clone() {
            self.links[index].credits.recall_if_quiet();
            if self.links[index].credits.should_grant() {
                self.defer(index, events);
            }
        }
    }

    #[cold]
    pub(super) fn refuse_packet(&mut self, events: &mut Events) {
        if let Some(link) = self.links.get_mut(self.reading) {
            link.break_off("it sent a malformed packet".into(), events);
        }
    }

    /// It counts as no work, or a thread would poll a dead CQ for ever.
    #[cold]
    fn on_queue_failure(&mut self, events: &mut Events) -> bool {
        self.break_all("our adapter's completion queue has failed", events);
        false
    }

    /// Empties the CQ into the unhandled completions.
    pub(super) fn collect(&mut self) {
        while let Some(count @ 1..) = self.queue.poll(&mut self.polled) {
            self.unhandled.extend(&self.polled[..count]);
        }
    }

    /// Drops the unhandled completions of a QP, and returns the receive buffers among them.
    pub(super) fn forget_completions_of(&mut self, number: u32) -> Vec<Slot> {
        let theirs: VecDeque<Completion>;
        (theirs, self.unhandled) = self.unhandled.iter().partition(|it| it.queue_pair() == number);
        theirs.iter().filter_map(Completion::receive_id).collect()
    }
}

impl Link {
    /// A send-side request has completed, and with it all those before it. Says whether others wait for their slots.
    #[inline(always)]
    fn retire(&mut self, completion: &Completion, sends: &mut Pool, events: &mut Events) -> bool {
        if self.has_lost_track || self.watchdog.is_some() && self.has_lost_a_result(sends, events) {
            return false;
        }
        self.queue_pair.retire(completion);
        if !self.held.is_empty() {
            self.release_retired(sends, events);
        }
        !self.unposted.is_empty()
    }

    #[inline(never)]
    fn release_retired(&mut self, sends: &mut Pool, events: &mut Events) {
        let retired = self.queue_pair.retired();
        while let Some((_, held)) = self.held.pop_front_if(|(number, _)| *number < retired) {
            match held {
                Held::Grant(grant) => events.push(LinkEvent::Revoked(self.granted.remove(grant))),
                held => held.release(true, sends, events),
            }
        }
    }

    #[cold]
    fn on_failure(&mut self, status: Status, events: &mut Events) {
        match status {
            Status::RETRIES_EXCEEDED => self.go_down(UNANSWERED.to_owned(), events),
            // Soft-RoCE reports a packet that it could not send as a local error.
            Status::FLUSHED | Status::LOCAL_OPERATION => {
                self.go_down(format!("our adapter reports: {status}"), events)
            }
            // The kernel revokes a dying process's keys before it closes its sockets.
            Status::REMOTE_ACCESS | Status::REMOTE_OPERATION => self.break_off(
                format!("its memory is gone ({status}), most likely because its process died"),
                events,
            ),
            _ => self.break_off(format!("our adapter reports: {status}"), events),
        }
    }
}
