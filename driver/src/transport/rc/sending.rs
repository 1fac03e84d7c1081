//! From frames to work requests.
//!
//! A lone frame is posted at once, inline if it fits. Frames are held back, packed into one
//! packet and posted behind one doorbell in three cases: while more arrivals are in hand,
//! inside a bundle, and once a peer has been sent a [`BURST`] of packets with no poll between.

use portcullis_verbs::{LocalSlice, Operation, RemoteAddress, SendRequest};

use super::packet::{CREDITS_ONLY, PREFIX, Prefix};
use super::pool::{Pool, Slot};
use super::{Link, Rc, no_such_link};
use crate::hint::cold_path;
use crate::memory::Registered;
use crate::transport::{Events, LinkEvent, Read, Shape};

const BURST: u64 = 12;

/// The most send buffers. Beyond them, frames wait for completions, if their own link has any to come.
pub(super) const SEND_BUFFERS: usize = 128;

pub(super) const NO_BUFFER: &str = "the memlock limit leaves no buffer for a packet";

/// A packet that has spent its credit, and still takes frames.
pub(super) struct Filling {
    pub slot: Slot,
    used: usize,
}

/// What a request needs until it is done.
pub(super) enum Held {
    Packet {
        number: u64,
        slot: Slot,
        length: usize,
    },
    /// The data of a write.
    Copy(Slot),
    Inline {
        _bytes: Box<[u8]>,
    },
    /// What the work that is being replayed had held.
    Salvaged(Vec<Held>),
    Read(Read),
    Memory(Registered),
    /// A window that is being closed, by its place in [`Link::granted`].
    Grant(usize),
}

impl Held {
    #[inline]
    pub(super) fn release(self, succeeded: bool, sends: &mut Pool, events: &mut Events) {
        match self {
            Self::Packet { slot, .. } | Self::Copy(slot) => sends.give_back(slot),
            Self::Memory(memory) => drop(memory),
            Self::Salvaged(all) => all.into_iter().for_each(|held| held.release(succeeded, sends, events)),
            Self::Grant(_) | Self::Inline { .. } => {}
            Self::Read(read) => events.push(LinkEvent::ReadEnded(read, succeeded)),
        }
    }
}

impl Link {
    /// The number that the next request will get.
    #[inline]
    pub(super) fn next_number(&self) -> u64 {
        self.queue_pair.posted() + self.unposted.len() as u64
    }

    /// Whether a request may be posted at once, and need not be signalled. `poll` numbers the latest poll.
    #[inline(always)]
    pub(super) fn may_post_plainly(&mut self, poll: &u64) -> bool {
        self.queue_pair.posted() < self.lone_until || self.renew(*poll)
    }

    #[cold]
    fn renew(&mut self, poll: u64) -> bool {
        let posted = self.queue_pair.posted();
        if std::mem::replace(&mut self.burst_poll, poll) != poll {
            self.burst_end = posted + BURST;
        }
        self.lone_until =
            if self.is_clear { self.burst_end.min(self.queue_pair.unsignalled_limit()) } else { 0 };
        posted < self.lone_until
    }

    /// Whether a request that may not be posted plainly is lone all the same.
    pub(super) fn may_post_now(&self) -> bool {
        self.is_clear && self.queue_pair.posted() < self.burst_end && self.queue_pair.room() > 0
    }

    pub(super) fn set_clear(&mut self, is_clear: bool) {
        self.is_clear = is_clear;
        if !is_clear {
            self.lone_until = 0;
        }
    }

    /// Closes the packet being filled, and queues its request.
    #[inline]
    pub(super) fn seal(&mut self, sends: &mut Pool) {
        let Some(Filling { slot, used }) = self.filling.take() else { return };
        if used <= usize::from(self.longest_inline) {
            let kept = self.journal.add_packet(used as u8);
            // SAFETY: no request has named the buffer.
            kept.copy_from_slice(&unsafe { sends.bytes(slot) }[..used]);
            self.unposted.push(SendRequest::inline(Operation::Send, kept));
            sends.give_back(slot);
        } else {
            let packet = Held::Packet { number: self.journal.packets, slot, length: used };
            self.held.push_back((self.next_number(), packet));
            self.journal.add_packet(0);
            let local = LocalSlice { length: used as u32, ..sends.slice(slot) };
            self.unposted.push(SendRequest::new(Operation::Send, local));
        }
    }

    /// Posts what waits, as far as the send queue has room.
    pub(super) fn post(&mut self, sends: &mut Pool, events: &mut Events) {
        self.seal(sends);
        let mut count = self.unposted.len().min(self.queue_pair.room());
        if self.watchdog.is_some() {
            count = self.prepare_in_software(count, sends, events);
        }
        self.set_clear(count == self.unposted.len() && !(self.is_deferred || self.is_broken));
        if count == 0 || self.is_broken {
            return;
        }
        let (first, whole) = (self.queue_pair.posted(), count == self.unposted.len());
        let chain = &mut self.unposted[..count];
        // Buffers come back only with a completion, unless the post has copied them.
        let copied = whole
            && chain
                .iter()
                .all(|request| request.inline || matches!(request.operation, Operation::Bind { .. }));
        chain[count - 1].signalled |= !copied || self.awaited > first;
        // SAFETY: `held` keeps each request's memory until it is retired, or the queue pair is gone.
        if let Err(cause) = unsafe { self.queue_pair.post(chain) } {
            return self.break_off(cause.to_string(), events);
        }
        self.unposted.drain(..count);
        let is_free =
            |(number, held): &mut (u64, Held)| copied && *number >= first && matches!(held, Held::Copy(_));
        while let Some((_, held)) = self.held.pop_back_if(is_free) {
            held.release(true, sends, events);
        }
    }
}

impl Rc {
    #[inline(always)]
    pub(super) fn write(
        &mut self,
        index: usize,
        shape: Shape,
        events: &mut Events,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let Some(link) = self.links.get_mut(index) else { no_such_link() };
        if link.may_post_plainly(&self.polls)
            && PREFIX + shape.length <= usize::from(link.longest_inline)
            && link.credits.has_enough()
            && !self.is_holding
        {
            let (grant, length) = (link.credits.spend_plainly(), (PREFIX + shape.length) as u8);
            let packet = link.journal.add_packet(length);
            fill(Prefix::open(packet, shape, grant));
            if let Err(cause) = link.queue_pair.post_inline(packet) {
                link.fail(cause, events);
            }
        } else {
            cold_path();
            let Some(frame) = self.reserve(index, shape) else { return false };
            fill(frame);
            self.commit(index, events);
        }
        true
    }

    /// The place of a frame in the packet that is being filled, or in a new one.
    #[inline(never)]
    pub(super) fn reserve(&mut self, index: usize, shape: Shape) -> Option<&mut [u8]> {
        let (link, length) = (&mut self.links[index], PREFIX + shape.length);
        let (mut filling, grant) =
            match link.filling.take_if(|filling| filling.used + length <= link.longest_packet) {
                Some(filling) => (filling, 0),
                None if length > link.longest_packet || link.has_unsent_pieces() => {
                    return self.reserve_to_cut(index, shape);
                }
                None if !link.credits.can_spend() || link.is_broken => return None,
                None => {
                    let slot = self.sends.take().or_else(|| grow_for(link, &mut self.sends))?;
                    link.seal(&mut self.sends);
                    (Filling { slot, used: 0 }, link.credits.spend())
                }
            };
        // SAFETY: a packet is not posted while it is being filled.
        let bytes = &mut unsafe { self.sends.bytes(filling.slot) }[filling.used..];
        filling.used += length;
        link.filling = Some(filling);
        Some(Prefix::open(bytes, shape, grant))
    }

    /// The reserved frame has been written.
    #[inline(never)]
    fn commit(&mut self, index: usize, events: &mut Events) {
        let link = &mut self.links[index];
        if link.has_unsent_pieces() {
            self.send_pieces(index, events);
        } else if link.may_post_now() && !self.is_holding {
            link.post(&mut self.sends, events);
        } else {
            self.defer(index, events);
        }
    }

    pub(super) fn start_read(&mut self, index: usize, read: Read, events: &mut Events) {
        let (link, target) = (&mut self.links[index], &read.target.buffer);
        let Some(pinned) = &read.target.pinned else { return events.push(LinkEvent::ReadEnded(read, false)) };
        let longest = link.longest(&self.adapter.rail.port);
        link.seal(&mut self.sends);
        for (offset, length) in link.cut(Operation::Read(read.source), target.len(), longest) {
            let start = std::ptr::with_exposed_provenance(target.address_of(offset));
            let local = pinned.region().slice(start, length as u32);
            let source =
                RemoteAddress { address: read.source.address.wrapping_add(offset as u64), ..read.source };
            let mut request = SendRequest::new(Operation::Read(source), local).signalled();
            // SAFETY: it is no atomic.
            unsafe { link.guard_result(&mut request) };
            link.unposted.push(request);
        }
        link.held.push_back((link.next_number() - 1, Held::Read(read)));
        self.defer(index, events);
    }

    /// Lists a link for the next flush.
    #[inline]
    pub(super) fn defer(&mut self, index: usize, events: &mut Events) {
        let link = &mut self.links[index];
        if !std::mem::replace(&mut link.is_deferred, true) {
            link.set_clear(false);
            events.is_pending = true;
            self.deferred.push(index);
        }
    }

    /// Posts what was held back, with one doorbell for each peer, and grants the credits that are due.
    pub(super) fn flush_deferred(&mut self, events: &mut Events) {
        for position in 0..self.deferred.len() {
            let index = self.deferred[position];
            if self.links[index].has_unsent_pieces() {
                self.send_pieces(index, events);
            }
            let link = &mut self.links[index];
            if link.credits.should_grant() && !link.has_unsent_pieces() {
                link.seal(&mut self.sends);
                self.reserve(index, Shape { kind: CREDITS_ONLY, length: 0 });
            }
            // A grant that found no buffer is tried again. Requests that found no slot wait for a completion.
            let link = &mut self.links[index];
            link.is_deferred = (link.credits.should_grant() || link.has_unsent_pieces()) && !link.is_broken;
            link.post(&mut self.sends, events);
        }
        self.deferred.retain(|&index| self.links[index].is_deferred);
        events.is_pending |= !self.deferred.is_empty();
    }

    /// Sends an empty request on a new link, unless that crosses no network. Its completion proves the path.
    pub(crate) fn probe(&mut self, index: usize, events: &mut Events) -> bool {
        let link = &mut self.links[index];
        if link.is_within_port {
            return false;
        }
        if link.watchdog.is_some() {
            // An empty write would upset soft-RoCE's later reads.
            if self.reserve(index, Shape { kind: CREDITS_ONLY, length: 0 }).is_none() {
                self.links[index].go_down(NO_BUFFER.into(), events);
            }
        } else {
            let nothing = Operation::Write(RemoteAddress::default());
            link.unposted.push(SendRequest::new(nothing, LocalSlice::default()).signalled());
        }
        self.defer(index, events);
        true
    }

    /// Whether a link's first request has completed.
    pub(crate) fn is_proved(&self, index: usize) -> bool {
        self.links[index].queue_pair.retired() > self.links[index].first_request
    }

    /// Whether the peer's adapter has acknowledged all that a link was given. If no completion
    /// would say so, an empty write asks for one.
    pub(super) fn confirm(&mut self, index: usize, events: &mut Events) -> bool {
        let link = &mut self.links[index];
        let idle = link.filling.is_none()
            && link.unposted.is_empty()
            && !link.has_unsent_pieces()
            && link.salvage.is_none();
        let must_ask = idle && !link.queue_pair.last_is_signalled();
        if must_ask {
            let nothing = Operation::Write(RemoteAddress::default());
            link.unposted.push(SendRequest::new(nothing, LocalSlice::default()).signalled());
            self.defer(index, events);
            return false;
        }
        idle && link.queue_pair.retired() == link.queue_pair.posted()
    }
}

#[cold]
fn grow_for(link: &Link, sends: &mut Pool) -> Option<Slot> {
    // The other links may keep theirs through an outage, and so does the work that this one has yet to replay.
    let has_none =
        || link.filling.is_none() && !link.held.iter().any(|(_, it)| matches!(it, Held::Packet { .. }));
    (sends.len() < SEND_BUFFERS || has_none()).then(|| sends.grow_and_take())?
}
