//! From completions to frames.

use portcullis_verbs::{Completion, Status};

use super::credits::{Change, FIRST_WINDOW, Grant};
use super::packet::{CREDITS_ONLY, PACKET, Prefix};
use super::pool::{Pool, Slot};
use super::sending::Held;
use super::{Link, Rc};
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
    let (mut rc, mut events) = receiver.transport();
    rc.polls += 1;
    if rc.unhandled.is_empty() {
        match rc.queue.poll(&mut rc.completions[..BATCH]) {
            Some(0) => return false,
            Some(count) => rc.unhandled = 0..count,
            None => return rc.on_queue_failure(events),
        }
    }
    while let Some(position) = rc.unhandled.next() {
        let Some((peer, packet)) = rc.complete(position, events) else { continue };
        // SAFETY: the receive has completed, and its buffer is not posted again before the next is handled.
        let packet = unsafe { &*packet };
        // Replies to a batch share one doorbell. The reply to a lone frame leaves at once.
        if !rc.unhandled.is_empty() {
            rc.is_holding = true;
        }
        match Prefix::split(packet) {
            Some((prefix, frame, [])) if prefix.kind != CREDITS_ONLY => {
                receiver.on_frame(peer, prefix.kind, frame)
            }
            _ => unpack(receiver, peer, packet),
        }
        (rc, events) = receiver.transport();
    }
    rc.is_holding = rc.is_bundling;
    true
}

/// Hands over the frames of a packet that has several, or one of the link's own.
#[inline(never)]
fn unpack(receiver: &mut impl Receiver<Rc>, peer: Peer, mut unread: &[u8]) {
    receiver.transport().0.is_holding = true;
    while receiver.transport().0.reading != NO_LINK {
        let Some((prefix, frame, rest)) = Prefix::split(unread) else {
            let (rc, events) = receiver.transport();
            return rc.refuse_packet(events);
        };
        if prefix.kind == CREDITS_ONLY {
            super::pieces::join(receiver, peer, frame);
        } else {
            receiver.on_frame(peer, prefix.kind, frame);
        }
        unread = rest;
        if unread.is_empty() {
            return;
        }
    }
}

impl Rc {
    /// Accounts for a completion, and returns its packet if it has one.
    #[inline(always)]
    fn complete(&mut self, position: usize, events: &mut Events) -> Option<(Peer, *const [u8])> {
        let completion = &self.completions[position];
        let (number, is_good) = (completion.queue_pair(), completion.status() == Status::SUCCESS);
        let index = self.by_low_bits[usize::from(number as u8)] as usize;
        let Some(link) =
            self.links.get_mut(index).filter(|link| link.queue_pair.endpoint().number == number && is_good)
        else {
            self.look_again(position, events);
            return None;
        };
        let Some(slot) = completion.receive_id() else {
            if link.retire(completion, &mut self.sends, events) {
                self.defer(index, events);
            }
            return None;
        };
        let (peer, start, length) = (link.peer, self.stock.address(slot), completion.length().min(PACKET));
        // SAFETY: the receive has completed, and its buffer is longer than a prefix.
        let grant = unsafe { start.add(std::mem::offset_of!(Prefix, grant)).read() };
        (self.reading, link.received) = (index, link.received + 1);
        if !link.credits.receive(grant) {
            self.review(slot, grant, events);
        } else if let Err(cause) = self.stock.recycle(slot) {
            self.fail_all(cause, events);
        }
        Some((peer, std::ptr::slice_from_raw_parts(start, length)))
    }

    /// A completion's link was not where its QP's number pointed. If it has one, it is found there the next time.
    #[cold]
    fn look_again(&mut self, position: usize, events: &mut Events) {
        let completion = &self.completions[position];
        match self.by_number.get(&completion.queue_pair()).filter(|_| completion.status() == Status::SUCCESS)
        {
            Some(&index) => {
                self.by_low_bits[usize::from(completion.queue_pair() as u8)] = index as u32;
                self.unhandled.start = position;
            }
            None => self.complete_in_vain(position, events),
        }
    }

    /// A request has failed, or belongs to a link that is closed.
    #[cold]
    fn complete_in_vain(&mut self, position: usize, events: &mut Events) {
        let completion = self.completions[position];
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
    fn fail_all(&mut self, cause: crate::Error, events: &mut Events) {
        self.break_all(&cause.to_string(), events);
    }

    /// Takes a packet's buffer back, and does what its credits call for: changes the window, or returns credits in a
    /// packet of their own.
    #[inline(never)]
    fn review(&mut self, slot: Slot, grant: Grant, events: &mut Events) {
        let (index, widest) = (self.reading, self.widest_window());
        let link = &mut self.links[index];
        let recycled =
            if link.own_receives.is_some() { self.stock.recycle_own(link) } else { self.stock.recycle(slot) };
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
        loop {
            let end = self.unhandled.end;
            self.completions.resize(self.completions.len().max(end + BATCH), Completion::default());
            match self.queue.poll(&mut self.completions[end..]) {
                Some(count @ 1..) => self.unhandled.end += count,
                _ => return,
            }
        }
    }

    /// Drops the unhandled completions of a QP, and returns the receive buffers among them.
    pub(super) fn forget_completions_of(&mut self, number: u32) -> Vec<Slot> {
        let unhandled = self.completions[self.unhandled.clone()].iter();
        let (theirs, others): (Vec<Completion>, Vec<_>) = unhandled.partition(|it| it.queue_pair() == number);
        self.completions[..others.len()].copy_from_slice(&others);
        self.unhandled = 0..others.len();
        theirs.iter().filter_map(Completion::receive_id).collect()
    }
}

impl Link {
    /// A send-side request has completed, and with it all those before it. Says whether others wait for their slots.
    #[inline(always)]
    fn retire(&mut self, completion: &Completion, sends: &mut Pool, events: &mut Events) -> bool {
        if self.has_lost_track || self.watchdog.is_some() && self.has_lost_a_result(events) {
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
