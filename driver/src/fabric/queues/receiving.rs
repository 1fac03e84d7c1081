//! From completions to frames, and the receives that replace what was used.

use portcullis_verbs::{Completion, ReceiveRequest, Status};
use zerocopy::FromBytes;

use super::Queues;

use super::packet::{CREDITS_ONLY, GRANT, PACKET, PREFIX, Prefix};
use super::pool::Slot;
use crate::Result;
use crate::fabric::links::{Frame, Happening, Happenings};

/// Completions taken in one poll.
pub(super) const BATCH: usize = 16;

pub(super) const UNANSWERED: &str =
    "its adapter stopped answering; check the link, or raise PORTCULLIS_TIMEOUT";

/// The packet whose frames are being handed out.
pub(super) struct Reading {
    pub link: usize,
    pub slot: Slot,
    unread: std::ops::Range<usize>,
}

impl Queues {
    /// Whether nothing has completed, and nothing waits to be posted. It counts as a poll.
    #[inline]
    pub(in crate::fabric) fn is_quiet(&mut self) -> bool {
        if self.reading.is_some() || !self.unhandled.is_empty() || self.has_deferred() {
            return false;
        }
        self.flushes += 1;
        // A queue that has died says so again when it is read.
        let Ok(count) = self.queue.poll(&mut self.completions[..BATCH]) else { return false };
        self.unhandled = 0..count;
        count == 0
    }

    /// The next frame of any link. It stays valid until the next read, or its link's removal.
    #[inline]
    pub(in crate::fabric) fn read(&mut self, happenings: &mut Happenings) -> Option<Frame> {
        loop {
            if self.reading.is_some() {
                match self.next_in_packet(happenings) {
                    Some(frame) if frame.kind == CREDITS_ONLY => {
                        if let whole @ Some(_) = self.join(&frame, happenings) {
                            return whole;
                        }
                    }
                    Some(frame) => return Some(frame),
                    None => self.finish_packet(happenings),
                }
            } else if let Some(position) = self.unhandled.next() {
                self.complete(self.completions[position], happenings);
            } else {
                match self.queue.poll(&mut self.completions[..BATCH]) {
                    Ok(0) => return None,
                    Ok(count) => self.unhandled = 0..count,
                    Err(cause) => {
                        self.break_all(&cause.to_string(), happenings);
                        return None;
                    }
                }
            }
        }
    }

    /// Whether the latest frame is the last of all that have been polled.
    #[inline]
    pub(in crate::fabric) fn is_at_last_known(&self) -> bool {
        self.unhandled.is_empty() && self.reading.as_ref().is_some_and(|reading| reading.unread.is_empty())
    }

    /// Is done with the current packet, if all its frames have been read.
    #[inline]
    pub(in crate::fabric) fn release(&mut self, happenings: &mut Happenings) {
        if self.reading.as_ref().is_some_and(|reading| reading.unread.is_empty()) {
            self.finish_packet(happenings);
        }
    }

    #[inline(always)]
    fn next_in_packet(&mut self, happenings: &mut Happenings) -> Option<Frame> {
        let reading = self.reading.as_mut().filter(|reading| !reading.unread.is_empty())?;
        let link = &mut self.links[reading.link];
        // SAFETY: the receive has completed, and is not posted again while it is being read.
        let unread = &unsafe { self.receives.bytes(reading.slot) }[reading.unread.clone()];
        let frame = Prefix::read_from_prefix(unread).ok().and_then(|(prefix, rest)| {
            Some(Frame { peer: link.peer, kind: prefix.kind, bytes: rest.get(..prefix.length.into())? })
        });
        match &frame {
            Some(frame) => reading.unread.start += PREFIX + frame.bytes.len(),
            None => link.break_off("it sent a malformed packet".into(), happenings),
        }
        frame
    }

    #[inline]
    fn complete(&mut self, completion: Completion, happenings: &mut Happenings) {
        let Some(&index) = self.by_number.get(&completion.queue_pair()) else {
            return completion.receive_id().into_iter().for_each(|slot| self.receives.give_back(slot));
        };
        let link = &mut self.links[index];
        if completion.status() != Status::SUCCESS {
            link.break_off(explain(completion.status()), happenings);
        }
        let Some(slot) = completion.receive_id() else { return self.retire(index, &completion, happenings) };
        if let Some(posted) = &mut link.own_receives {
            posted.pop_front();
        }
        // SAFETY: the receive has completed.
        let grant = unsafe { self.receives.bytes(slot) }[GRANT];
        if !link.credits.receive(grant) {
            link.break_off("it sent more than its credits allow".into(), happenings);
        }
        let length = if completion.status() == Status::SUCCESS { completion.length().min(PACKET) } else { 0 };
        self.reading = Some(Reading { link: index, slot, unread: 0..length });
    }

    #[inline(never)]
    fn retire(&mut self, index: usize, completion: &Completion, happenings: &mut Happenings) {
        let link = &mut self.links[index];
        if link.is_broken || link.has_lost_a_result(happenings) {
            return;
        }
        if link.queue_pair.retired() < link.awaited {
            happenings.push_back(Happening::Worked);
        }
        link.queue_pair.retire(completion);
        let retired = link.queue_pair.retired();
        while let Some((_, held)) = link.held.pop_front_if(|(number, _)| *number < retired) {
            held.release(true, &mut self.sends, happenings);
        }
        if !link.unposted.is_empty() {
            self.defer(index);
        }
    }

    #[inline(always)]
    fn finish_packet(&mut self, happenings: &mut Happenings) {
        let Some(Reading { link: index, slot, .. }) = self.reading.take() else { return };
        self.receives.give_back(slot);
        if self.links[index].credits.due() > 0 {
            self.replenish(index, happenings);
        }
        if self.links[index].credits.should_grant() {
            self.defer(index);
        }
    }

    #[inline(never)]
    fn replenish(&mut self, index: usize, happenings: &mut Happenings) {
        let link = &self.links[index];
        if link.is_broken {
            return;
        }
        let (due, wanted) =
            (link.credits.due(), link.credits.growth(self.spare_receives > super::SPARE_RECEIVES / 2));
        let affordable =
            (1..=self.spare_receives).contains(&usize::from(wanted)) && self.stock_receives(wanted).is_ok();
        let growth = if affordable { wanted } else { 0 };
        match self.post_receives(index, due + growth) {
            Ok(()) => {
                self.spare_receives -= usize::from(growth);
                self.links[index].credits.replenish(growth);
            }
            Err(cause) => self.links[index].break_off(cause.to_string(), happenings),
        }
    }

    /// Makes the pool large enough for every window, and `more`.
    pub(super) fn stock_receives(&mut self, more: u8) -> Result<()> {
        let first_windows = self.links.len() * usize::from(super::FIRST_WINDOW);
        let windows = first_windows + super::SPARE_RECEIVES - self.spare_receives + usize::from(more);
        while self.receives.len() < windows {
            self.receives.grow()?;
        }
        Ok(())
    }

    /// Posts `count` receives for a link, behind one doorbell.
    pub(super) fn post_receives(&mut self, index: usize, count: u8) -> Result<()> {
        let (link, mut count) = (&mut self.links[index], usize::from(count));
        if link.own_receives.is_none() {
            let adopted = count.min(self.orphaned_receives);
            self.orphaned_receives -= adopted;
            count -= adopted;
        }
        while self.receives.available() < count {
            self.receives.grow()?;
        }
        let chain = &mut self.receive_chain;
        chain.clear();
        for _ in 0..count {
            let id = self.receives.take().expect("the pool has just been filled");
            chain.push(ReceiveRequest { local: self.receives.slice(id), id });
        }
        // SAFETY: the buffers are out of the pool until they complete, and the pool outlives the queues.
        unsafe {
            match (&mut link.own_receives, &mut self.shared_receives) {
                (None, Some(shared)) => shared.post(chain)?,
                (posted, _) => {
                    posted.get_or_insert_default().extend(chain.iter().map(|request| request.id));
                    link.queue_pair.post_receive(chain)?;
                }
            }
        }
        Ok(())
    }

    /// Empties the completion queue into the unhandled completions.
    pub(in crate::fabric) fn collect(&mut self) {
        loop {
            let end = self.unhandled.end;
            self.completions.resize(self.completions.len().max(end + BATCH), Completion::default());
            match self.queue.poll(&mut self.completions[end..]) {
                Ok(count @ 1..) => self.unhandled.end += count,
                _ => return,
            }
        }
    }

    /// Whether a [collected](Self::collect) completion of this link has yet to be handled.
    pub(in crate::fabric) fn has_unread(&self, index: usize) -> bool {
        let number = self.links[index].queue_pair.endpoint().number;
        self.reading.as_ref().is_some_and(|reading| reading.link == index)
            || self.completions[self.unhandled.clone()]
                .iter()
                .any(|completion| completion.queue_pair() == number)
    }

    /// Drops the unhandled completions of a queue pair, and returns the receive buffers among them.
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
