//! From frames to work requests.
//!
//! A lone frame is posted at once, inline if it fits. Frames are held back, packed into one
//! packet and posted behind one doorbell in three cases: during a pass over incoming frames,
//! inside a bundle, and once a peer has been sent a [`BURST`] of packets with no poll between.

use portcullis_verbs::{LocalSlice, Operation, RemoteAddress, SendRequest};
use zerocopy::IntoBytes;

use super::packet::{CREDITS_ONLY, PREFIX, Prefix};
use super::pool::{Pool, Slot};
use super::{Link, Queues};
use crate::fabric::links::{Happening, Happenings, Pull};
use crate::fabric::memory::{Pinned, Registered};

const BURST: u32 = 12;

/// The longest packet that is built on the stack.
const LONE_PACKET: usize = 128;

/// The most send buffers. Beyond them, frames wait for completions.
pub(super) const SEND_BUFFERS: usize = 128;

/// A packet that has spent its credit, and still takes frames.
pub(super) struct Filling {
    pub slot: Slot,
    used: usize,
}

/// What a request needs until it is done.
pub(super) enum Held {
    Packet(Slot),
    Pull(Pinned, Pull),
    Memory(Registered),
}

impl Held {
    #[inline]
    pub(super) fn release(self, succeeded: bool, sends: &mut Pool, happenings: &mut Happenings) {
        match self {
            Self::Packet(slot) => sends.give_back(slot),
            Self::Memory(memory) => drop(memory),
            Self::Pull(pinned, pull) => {
                drop(pinned);
                happenings.push_back(Happening::Pulled(pull, succeeded));
            }
        }
    }
}

impl Link {
    /// The number that the next request will get.
    #[inline]
    pub(super) fn next_number(&self) -> u64 {
        self.queue_pair.posted() + self.unposted.len() as u64
    }

    /// How long the run of packets and work since the poll numbered `poll` would be, with one more.
    #[inline(always)]
    fn burst_after(&self, poll: u64) -> u32 {
        if self.burst_poll == poll { self.burst.saturating_add(1) } else { 1 }
    }

    /// Counts that one more, and says whether it makes a burst.
    #[inline(always)]
    pub(super) fn note_packet(&mut self, poll: u64) -> bool {
        (self.burst, self.burst_poll) = (self.burst_after(poll), poll);
        self.burst > BURST
    }

    /// Closes the packet being filled, and queues its request.
    #[inline]
    pub(super) fn seal(&mut self, sends: &Pool) {
        if let Some(Filling { slot, used }) = self.filling.take() {
            self.held.push_back((self.next_number(), Held::Packet(slot)));
            let local = LocalSlice { length: used as u32, ..sends.slice(slot) };
            let inline = used <= self.queue_pair.max_inline();
            self.unposted.push(SendRequest { inline, ..SendRequest::new(Operation::Send, local) });
        }
    }

    /// Posts what waits, as far as the send queue has room.
    pub(super) fn post(&mut self, sends: &mut Pool, happenings: &mut Happenings) {
        self.seal(sends);
        let count = self.before_fence(self.unposted.len().min(self.queue_pair.room()));
        if count == 0 || self.is_broken {
            return;
        }
        let (first, whole) = (self.queue_pair.posted(), count == self.unposted.len());
        let chain = &mut self.unposted[..count];
        // Buffers come back only with a completion, unless the post has copied them.
        let copied = whole && chain.iter().all(|request| request.inline);
        chain[count - 1].signalled |= !copied || self.awaited > first;
        // SAFETY: `held` keeps each request's memory until it is retired, or the queue pair is gone.
        if let Err(cause) = unsafe { self.queue_pair.post(chain) } {
            return self.break_off(cause.to_string(), happenings);
        }
        self.unposted.drain(..count);
        while let Some((_, held)) = self.held.pop_back_if(|(number, _)| copied && *number >= first) {
            held.release(true, sends, happenings);
        }
    }

    /// Whether a new request would be the next to be posted, and could be at once.
    #[inline(always)]
    pub(super) fn is_clear(&self) -> bool {
        !(self.is_deferred || self.is_broken) && self.unposted.is_empty() && self.queue_pair.room() > 0
    }

    /// Posts a short packet with nothing waiting ahead of it. The post copies it, so it needs no buffer.
    #[inline(always)]
    fn post_inline(&mut self, packet: &[u8], happenings: &mut Happenings) {
        let local = LocalSlice {
            address: packet.as_ptr().expose_provenance() as u64,
            length: packet.len() as u32,
            key: 0,
        };
        let request = SendRequest { inline: true, ..SendRequest::new(Operation::Send, local) };
        // SAFETY: inline data is not used after the post.
        if let Err(cause) = unsafe { self.queue_pair.post(&mut [request]) } {
            self.break_off(cause.to_string(), happenings);
        }
    }
}

impl Queues {
    /// Lets `fill` write a frame in place. `false` means that there is no credit or no buffer.
    #[inline(never)]
    pub(in crate::fabric) fn write(
        &mut self,
        index: usize,
        (kind, length): (u8, usize),
        hold: bool,
        happenings: &mut Happenings,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let link = &mut self.links[index];
        if hold
            || PREFIX + length > link.queue_pair.max_inline().min(LONE_PACKET)
            || !(link.is_clear() && link.credits.can_spend())
            || link.burst_after(self.flushes) > BURST
        {
            return self.pack(index, (kind, length), hold, happenings, fill);
        }
        link.note_packet(self.flushes);
        let mut words = [0_u64; LONE_PACKET / 8];
        let packet = words.as_mut_bytes();
        fill(Prefix::open(packet, (kind, length), link.credits.spend()));
        link.post_inline(&packet[..PREFIX + length], happenings);
        true
    }

    /// Adds a frame to the packet that is being filled, or starts one in a buffer.
    #[inline(always)]
    pub(super) fn pack(
        &mut self,
        index: usize,
        (kind, length): (u8, usize),
        hold: bool,
        happenings: &mut Happenings,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let link = &mut self.links[index];
        let (mut filling, grant) =
            match link.filling.take_if(|filling| filling.used + PREFIX + length <= link.longest_packet) {
                Some(filling) => (filling, 0),
                None if PREFIX + length > link.longest_packet || link.has_unsent_pieces() => {
                    return self.cut(index, (kind, length), hold, happenings, fill);
                }
                None => {
                    if !link.credits.can_spend() || link.is_broken {
                        return false;
                    }
                    let Some(slot) = self.sends.take().or_else(|| grow_and_take(&mut self.sends)) else {
                        return false;
                    };
                    link.seal(&self.sends);
                    (Filling { slot, used: 0 }, link.credits.spend())
                }
            };
        // SAFETY: a packet is not posted while it is being filled.
        let bytes = unsafe { self.sends.bytes(filling.slot) };
        fill(Prefix::open(&mut bytes[filling.used..], (kind, length), grant));
        filling.used += PREFIX + length;

        link.filling = Some(filling);
        if link.note_packet(self.flushes) || hold || !link.is_clear() {
            self.defer(index);
        } else {
            link.post(&mut self.sends, happenings);
        }
        true
    }

    /// Starts reading the peer's memory into `pull`'s target, which `pinned` covers.
    pub(in crate::fabric) fn pull(
        &mut self,
        index: usize,
        source: RemoteAddress,
        pinned: Pinned,
        pull: Pull,
    ) {
        let link = &mut self.links[index];
        let longest = link.longest(&self.rail.port);
        let length = pull.target.len();
        for offset in (0..length).step_by(longest) {
            let start = std::ptr::with_exposed_provenance(pull.target.address_of(offset));
            let local = pinned.region().slice(start, (length - offset).min(longest) as u32);
            let source = RemoteAddress { address: source.address.wrapping_add(offset as u64), ..source };
            link.unposted.push(SendRequest::new(Operation::Read(source), local).signalled());
        }
        link.held.push_back((link.next_number() - 1, Held::Pull(pinned, pull)));
        self.defer(index);
    }

    /// Lists a link for the next flush.
    #[inline]
    pub(super) fn defer(&mut self, index: usize) {
        if !std::mem::replace(&mut self.links[index].is_deferred, true) {
            self.deferred.push(index);
        }
    }

    #[inline]
    pub(in crate::fabric) fn has_deferred(&self) -> bool {
        !self.deferred.is_empty()
    }

    /// Posts what was held back, with one doorbell for each peer, and grants the credits that are due.
    #[inline]
    pub(in crate::fabric) fn flush(&mut self, happenings: &mut Happenings) {
        self.flushes += 1;
        if self.has_deferred() {
            self.flush_deferred(happenings);
        }
    }

    fn flush_deferred(&mut self, happenings: &mut Happenings) {
        for position in 0..self.deferred.len() {
            let index = self.deferred[position];
            if self.links[index].has_unsent_pieces() {
                self.send_pieces(index, true, happenings);
            }
            let link = &mut self.links[index];
            if link.credits.should_grant() {
                link.seal(&self.sends);
                self.pack(index, (CREDITS_ONLY, 0), true, happenings, |_| ());
            }
            self.links[index].post(&mut self.sends, happenings);
        }
        // A grant that found no buffer is tried again. Requests that found no slot wait for a completion.
        self.deferred.retain(|&index| {
            let link = &mut self.links[index];
            link.is_deferred = (link.credits.should_grant() || link.has_unsent_pieces()) && !link.is_broken;
            link.is_deferred
        });
    }

    /// Whether the peer's adapter has acknowledged all that a link was given. If no completion
    /// would say so, an empty write asks for one.
    pub(in crate::fabric) fn confirm(&mut self, index: usize) -> bool {
        let link = &mut self.links[index];
        let idle = link.filling.is_none() && link.unposted.is_empty() && !link.has_unsent_pieces();
        let must_ask = idle && !link.queue_pair.last_is_signalled();
        // A completion that nobody awaits is no news, and would leave the caller asleep.
        link.awaited = link.next_number() + u64::from(must_ask || link.has_unsent_pieces());
        if must_ask {
            let nothing = Operation::Write(RemoteAddress::default());
            link.unposted.push(SendRequest::new(nothing, LocalSlice::default()).signalled());
            self.defer(index);
            return false;
        }
        idle && link.queue_pair.retired() == link.queue_pair.posted()
    }
}

#[cold]
fn grow_and_take(sends: &mut Pool) -> Option<Slot> {
    (sends.len() < SEND_BUFFERS && sends.grow().is_ok()).then(|| sends.take())?
}
