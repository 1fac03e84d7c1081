//! From completions to frames.

use portcullis_verbs::{Completion, ReceiveRequest, Status};

use super::Rc;
use super::packet::{CREDITS_ONLY, PACKET, Prefix};
use super::pool::Slot;
use crate::transport::{Events, Peer, Receiver};

/// Completions taken in one poll.
pub(super) const BATCH: usize = 16;

pub(super) const UNANSWERED: &str =
    "its adapter stopped answering; check the link, or raise PORTCULLIS_TIMEOUT";

/// A completed receive.
struct Packet {
    peer: Peer,
    buffer: ReceiveRequest,
    length: usize,
    is_shared: bool,
}

/// Polls the CQ once, and hands over the frames of every packet that it had.
#[inline(always)]
pub(super) fn poll(receiver: &mut impl Receiver<Rc>) -> bool {
    let (rc, events) = receiver.transport();
    rc.polls += 1;
    if rc.unhandled.is_empty() {
        match rc.queue.poll(&mut rc.completions[..BATCH]) {
            Ok(0) => return false,
            Ok(count) => rc.unhandled = 0..count,
            Err(cause) => return rc.on_queue_failure(&cause, events),
        }
    }
    loop {
        let (rc, events) = receiver.transport();
        let Some(position) = rc.unhandled.next() else { return true };
        let Some(packet) = rc.complete(position, events) else { continue };
        let start = std::ptr::with_exposed_provenance(packet.buffer.local.address as usize);
        // SAFETY: the receive has completed, and its buffer is not posted again before `finish_packet`.
        let mut unread = unsafe { std::slice::from_raw_parts(start, packet.length) };
        loop {
            let (rc, events) = receiver.transport();
            let Some((kind, frame, rest)) = Prefix::split(unread) else {
                rc.refuse_packet(events);
                break;
            };
            // Replies to a batch share one doorbell. The reply to a lone frame leaves at once.
            rc.is_holding = rc.is_bundling | !rest.is_empty() | !rc.unhandled.is_empty();
            if kind == CREDITS_ONLY {
                super::pieces::join(receiver, packet.peer, frame);
            } else {
                receiver.on_frame(packet.peer, kind, frame);
            }
            unread = rest;
            if unread.is_empty() || receiver.transport().0.reading.is_none() {
                break;
            }
        }
        let (rc, events) = receiver.transport();
        rc.finish_packet(&packet, events);
    }
}

impl Rc {
    /// The link of a QP, unless that is closed.
    #[inline(always)]
    fn link_of(&mut self, number: u32) -> Option<usize> {
        let guess = self.by_low_bits[usize::from(number as u8)] as usize;
        let is_right = self.links.get(guess).is_some_and(|link| link.queue_pair.endpoint().number == number);
        if is_right { Some(guess) } else { self.look_up(number) }
    }

    #[cold]
    fn look_up(&mut self, number: u32) -> Option<usize> {
        let &index = self.by_number.get(&number)?;
        self.by_low_bits[usize::from(number as u8)] = index as u32;
        Some(index)
    }

    /// Accounts for a completion, and returns its packet if it has one.
    #[inline(always)]
    fn complete(&mut self, position: usize, events: &mut Events) -> Option<Packet> {
        let completion = self.completions[position];
        let index = self.link_of(completion.queue_pair()).filter(|_| completion.status() == Status::SUCCESS);
        let Some(index) = index else {
            self.complete_in_vain(position, events);
            return None;
        };
        let Some(slot) = completion.receive_id() else {
            self.retire(index, position, events);
            return None;
        };
        let (buffer, link) = (self.stock.request(slot), &mut self.links[index]);
        let packet = Packet {
            peer: link.peer,
            buffer,
            length: completion.length().min(PACKET),
            is_shared: link.own_receives.is_none(),
        };
        // SAFETY: the receive has completed.
        let grant = Prefix::grant(unsafe { self.stock.pool.bytes(slot) });
        if !link.credits.receive(grant) | !packet.is_shared {
            self.review_credits(index, events);
        }
        self.reading = Some(index);
        Some(packet)
    }

    /// A request has failed, or belongs to a link that is closed.
    #[cold]
    fn complete_in_vain(&mut self, position: usize, events: &mut Events) {
        let completion = self.completions[position];
        let link = self.by_number.get(&completion.queue_pair()).map(|&index| &mut self.links[index]);
        let is_shared = link.as_ref().is_none_or(|link| link.own_receives.is_none());
        if let Some(link) = link {
            link.break_off(explain(completion.status()), events);
        }
        // A link's own receives go back to the pool when it is closed.
        if let Some(slot) = completion.receive_id().filter(|_| is_shared) {
            self.recycle(slot, events);
        }
    }

    pub(super) fn recycle(&mut self, slot: Slot, events: &mut Events) {
        if let Err(cause) = self.stock.recycle(self.stock.request(slot)) {
            self.break_all(&cause.to_string(), events);
        }
    }

    /// A send-side request has completed, and with it all those before it.
    #[inline(never)]
    fn retire(&mut self, index: usize, position: usize, events: &mut Events) {
        let link = &mut self.links[index];
        if link.is_broken || link.has_lost_a_result(events) {
            return;
        }
        link.queue_pair.retire(&self.completions[position]);
        let retired = link.queue_pair.retired();
        while let Some((_, held)) = link.held.pop_front_if(|(number, _)| *number < retired) {
            held.release(true, &mut self.sends, events);
        }
        if !link.unposted.is_empty() {
            self.defer(index, events);
        }
    }

    /// Does what a packet's credits call for: widens the window, or returns credits in a packet of their own.
    #[inline(never)]
    fn review_credits(&mut self, index: usize, events: &mut Events) {
        let (widest, link) = (self.widest_window(), &mut self.links[index]);
        if let Some(posted) = &mut link.own_receives {
            posted.pop_front();
        }
        let Some(wanted) = link.credits.review(widest, self.stock.has_plenty()) else {
            return link.break_off("it sent more than its credits allow".into(), events);
        };
        if (1..=self.stock.spare).contains(&usize::from(wanted)) && self.stock.provide(link, wanted).is_ok() {
            self.stock.spare -= usize::from(wanted);
            link.credits.widen(wanted);
        }
        if link.credits.should_grant() {
            self.defer(index, events);
        }
    }

    #[inline(always)]
    fn finish_packet(&mut self, packet: &Packet, events: &mut Events) {
        self.is_holding = self.is_bundling;
        if !packet.is_shared {
            self.repost_own(packet.buffer.id, events);
        } else if let Err(cause) = self.stock.recycle(packet.buffer) {
            self.break_all(&cause.to_string(), events);
        }
    }

    #[inline(never)]
    fn repost_own(&mut self, slot: Slot, events: &mut Events) {
        let Some(link) = self.reading.map(|index| &mut self.links[index]) else {
            return self.stock.pool.give_back(slot);
        };
        link.own_receives.get_or_insert_default().push_back(slot);
        // SAFETY: the buffer has been read, and the pool outlives the queue.
        if let Err(cause) = unsafe { link.queue_pair.post_receive(&[self.stock.request(slot)]) } {
            link.break_off(cause.to_string(), events);
        }
    }

    #[cold]
    pub(super) fn refuse_packet(&mut self, events: &mut Events) {
        if let Some(index) = self.reading {
            self.links[index].break_off("it sent a malformed packet".into(), events);
        }
    }

    /// It counts as no work, or a thread would poll a dead CQ for ever.
    #[cold]
    fn on_queue_failure(&mut self, cause: &portcullis_verbs::Error, events: &mut Events) -> bool {
        self.break_all(&cause.to_string(), events);
        false
    }

    /// Empties the CQ into the unhandled completions.
    pub(super) fn collect(&mut self) {
        loop {
            let end = self.unhandled.end;
            self.completions.resize(self.completions.len().max(end + BATCH), Completion::default());
            match self.queue.poll(&mut self.completions[end..]) {
                Ok(count @ 1..) => self.unhandled.end += count,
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

#[cold]
fn explain(status: Status) -> String {
    match status {
        Status::RETRIES_EXCEEDED => UNANSWERED.to_owned(),
        // The kernel revokes a dying process's keys before it closes its sockets.
        Status::REMOTE_ACCESS | Status::REMOTE_OPERATION => {
            format!("its memory is gone ({status}), most likely because its process died")
        }
        _ => format!("our adapter reports: {status}"),
    }
}
