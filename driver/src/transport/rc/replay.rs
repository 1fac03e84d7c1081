//! Moving a link's unfinished traffic to a new queue pair, so that each frame takes effect once, and in order.
//!
//! The old queue pair is *stopped* and drained, and then each end knows how many packets it has received. What a link
//! may have to send again is its *salvage*. The peer's count *settles* which part that is, and the new link *replays* it.
//!
//! One-sided work leaves no count. Whatever went ahead of a packet that arrived has been done. Any other write or read
//! is repeated, which is harmless until its origin has been told that it has ended. An atomic is never repeated.

use std::collections::VecDeque;

use portcullis_verbs::{Operation, SendRequest};

use super::Rc;
use super::packet::{CREDITS_ONLY, Prefix};
use super::sending::Held;
use crate::transport::{Events, Shape};

const ATOMIC_IN_DOUBT: &str =
    "its link failed during an atomic operation, so whether that took effect cannot be known";
const PACKET_LOST: &str = "its link failed, and lost a packet that its adapter had acknowledged";

/// The packet of what is known not to have arrived.
const UNSENT: u64 = u64::MAX;

enum Item {
    Frame {
        kind: u8,
        bytes: Box<[u8]>,
    },
    /// A packet that has been let go of.
    Acknowledged,
    Work {
        request: SendRequest,
        data: Box<[u8]>,
    },
}

#[derive(Default)]
pub(crate) struct Salvage {
    /// In order, each with the first packet whose arrival shows that it has been done.
    items: VecDeque<(u64, Item)>,
    /// The memory that its work names.
    pub(super) held: Vec<Held>,
    /// The numbers that the peer may give as its count, until that is settled.
    counts: Option<std::ops::RangeInclusive<u64>>,
    received: u64,
    /// The start of a frame whose other pieces are yet to come.
    pieces: Vec<u8>,
    /// How many requests are done, and the number for the next.
    done: u64,
    next_number: u64,
}

impl Salvage {
    fn has_work(&self) -> bool {
        self.items.iter().any(|(_, item)| matches!(item, Item::Work { .. }))
    }

    fn add_packet(&mut self, packet: u64, mut unread: &[u8]) {
        while let Some((kind, frame, rest)) = Prefix::split(unread) {
            if kind != CREDITS_ONLY || !frame.is_empty() {
                self.items.push_back((packet, Item::Frame { kind, bytes: frame.into() }));
            }
            unread = rest;
        }
    }
}

fn is_atomic(request: &SendRequest) -> bool {
    matches!(request.operation, Operation::FetchAdd(..) | Operation::CompareSwap { .. })
}

impl Rc {
    /// Ends a link's traffic in both directions. What has arrived is still handed over.
    pub(crate) fn stop(&mut self, index: usize) {
        let link = &mut self.links[index];
        link.set_clear(false);
        link.is_broken = true;
        link.is_drained |= link.queue_pair.disconnect().is_err();
    }

    /// Whether the device has said that a stopped link will get no more completions.
    pub(crate) fn is_drained(&self, index: usize) -> bool {
        self.links[index].is_drained
    }

    /// Whether a stopped link may have taken a shared receive for a packet that it never finished.
    pub(crate) fn may_hold_a_receive(&self, index: usize) -> bool {
        let link = &self.links[index];
        if self.adapter.rail.device.description().is_software {
            link.is_within_port
        } else {
            !link.is_drained
        }
    }

    /// Whether more than its proof has come on a link.
    pub(crate) fn has_carried(&self, index: usize) -> bool {
        self.links[index].received > self.links[index].watchdog.is_some().into()
    }

    /// How many packets have come on a link, and on those that it has replaced.
    pub(crate) fn received(&self, index: usize) -> u64 {
        self.links[index].received
    }

    /// Whether the peer's adapter has acknowledged all that a link had to replay.
    pub(crate) fn has_recovered(&self, index: usize) -> bool {
        let link = &self.links[index];
        link.queue_pair.retired() >= link.replay_end
    }

    /// Whether a link has unfinished work, which names memory by its two rails' keys.
    pub(crate) fn has_work(&self, index: usize) -> bool {
        let link = &self.links[index];
        link.journal.has_work(link.queue_pair.retired())
            || link.held.iter().any(|(_, held)| matches!(held, Held::Salvaged(all) if !all.is_empty()))
            || link.salvage.as_ref().is_some_and(|salvage| salvage.has_work() || !salvage.held.is_empty())
    }

    /// Empties a link that has been stopped and drained. It must be closed next.
    pub(crate) fn salvage(&mut self, index: usize) -> Result<Salvage, &'static str> {
        let (done, link) = (self.retired(index), &mut self.links[index]);
        link.seal(&mut self.sends);
        let (posted, retired) = (link.queue_pair.posted(), link.queue_pair.retired());
        let (mut work, earlier) = (VecDeque::new(), link.salvage.take().unwrap_or_default());
        work.extend(std::iter::from_fn(|| link.journal.take_work(retired)));
        if link.journal.lone_atomics > retired
            || work.iter().any(|(entry, _)| entry.number < posted && is_atomic(&entry.request))
        {
            link.salvage = Some(earlier);
            return Err(ATOMIC_IN_DOUBT);
        }

        let packets = link.journal.doubtful(link.first_packet);
        let mut salvage = Salvage {
            counts: Some(earlier.counts.clone().unwrap_or(packets.start..=packets.end)),
            received: link.received,
            pieces: std::mem::take(&mut link.pieces.received),
            done,
            next_number: link.next_number() + 1,
            ..Salvage::default()
        };
        for packet in packets.start..=packets.end {
            while let Some((entry, data)) = work.pop_front_if(|(entry, _)| entry.packets <= packet) {
                let is_read = matches!(entry.request.operation, Operation::Read(_));
                let shown_by = if is_read { UNSENT } else { entry.packets };
                salvage.items.push_back((shown_by, Item::Work { request: entry.request, data }));
            }
            let buffer = link.held.iter().find_map(|(_, held)| match *held {
                Held::Packet { number, slot, length } if number == packet => Some((slot, length)),
                _ => None,
            });
            match (buffer, link.journal.inline(packet)) {
                _ if packet == packets.end => {}
                (Some((slot, length)), _) => {
                    // SAFETY: the queue pair has been stopped, and only ever read the buffer.
                    salvage.add_packet(packet, &unsafe { self.sends.bytes(slot) }[..length])
                }
                (None, Some(bytes)) => salvage.add_packet(packet, bytes),
                (None, None) => salvage.items.push_back((packet, Item::Acknowledged)),
            }
        }
        if link.has_unsent_pieces() {
            let bytes = std::mem::take(&mut link.pieces.unsent).into();
            salvage.items.push_back((UNSENT, Item::Frame { kind: CREDITS_ONLY, bytes }));
        }
        let Salvage { items, held, .. } = *earlier;
        salvage.items.extend(items);
        salvage.held = held;
        for (number, held) in std::mem::take(&mut link.held) {
            match held {
                Held::Copy(_) | Held::Memory(_) => salvage.held.push(held),
                Held::Salvaged(all) => salvage.held.extend(all),
                held => link.held.push_back((number, held)),
            }
        }
        Ok(salvage)
    }

    /// Has a new link go on from a salvage. If that has work, it must be this rail's.
    pub(crate) fn adopt(&mut self, index: usize, mut salvage: Salvage) {
        let link = &mut self.links[index];
        link.queue_pair.number_from(salvage.next_number);
        (link.first_request, link.received) = (salvage.next_number, salvage.received);
        (link.work_done, link.work_resumes, link.replay_end) = (salvage.done, u64::MAX, u64::MAX);
        link.pieces.received = std::mem::take(&mut salvage.pieces);
        link.salvage = Some(Box::new(salvage));
    }

    /// Drops from a link's salvage what the peer has, by its count of packets.
    pub(crate) fn settle(&mut self, index: usize, count: u64) -> Result<(), &'static str> {
        let link = &mut self.links[index];
        let salvage = link.salvage.get_or_insert_default();
        salvage.items.retain(|&(shown_by, _)| shown_by >= count);
        if salvage.counts.take().is_some_and(|counts| !counts.contains(&count))
            || salvage.items.iter().any(|(_, item)| matches!(item, Item::Acknowledged))
        {
            return Err(PACKET_LOST);
        }
        salvage.items.iter_mut().for_each(|(shown_by, _)| *shown_by = UNSENT);
        (link.journal.packets, link.first_packet) = (count, count);
        Ok(())
    }

    /// Sends as much of a settled salvage as there is room for, and says whether that was all.
    pub(crate) fn replay(&mut self, index: usize, events: &mut Events) -> bool {
        let Some(mut salvage) = self.links[index].salvage.take() else { return true };
        self.defer(index, events);
        while let Some((shown_by, item)) = salvage.items.pop_front() {
            if let Some(item) = self.replay_one(index, item, events) {
                salvage.items.push_front((shown_by, item));
                break;
            }
            self.links[index].seal(&mut self.sends);
            self.links[index].awaited = self.links[index].next_number();
        }
        let link = &mut self.links[index];
        if !salvage.has_work() && link.work_resumes == u64::MAX {
            link.work_resumes = link.awaited;
            let held = Held::Salvaged(std::mem::take(&mut salvage.held));
            if link.awaited > link.queue_pair.retired() {
                link.held.push_back((link.awaited - 1, held));
            } else {
                held.release(true, &mut self.sends, events);
            }
        }
        if !salvage.items.is_empty() || link.has_unsent_pieces() {
            link.salvage = Some(salvage);
            return false;
        }
        link.replay_end = link.awaited;
        true
    }

    /// Gives an item back if there is no room for it.
    fn replay_one(&mut self, index: usize, item: Item, events: &mut Events) -> Option<Item> {
        let link = &mut self.links[index];
        match item {
            _ if link.has_unsent_pieces() => return Some(item),
            Item::Frame { kind: CREDITS_ONLY, bytes } => link.pieces.unsent = bytes.into(),
            Item::Frame { kind, ref bytes } => match self.reserve(index, Shape { kind, length: bytes.len() })
            {
                Some(frame) => frame.copy_from_slice(bytes),
                None => return Some(item),
            },
            Item::Work { mut request, data } => {
                link.seal(&mut self.sends);
                if request.inline {
                    request.local = SendRequest::inline(request.operation, &data).local;
                    link.held.push_back((link.next_number(), Held::Inline { _bytes: data }));
                }
                // SAFETY: the salvage and then `held` keep its memory, as the old link did.
                unsafe {
                    if request.fenced || !is_atomic(&request) {
                        link.guard_result(&mut request);
                    }
                    link.add_work(request);
                }
            }
            Item::Acknowledged => unreachable!("a salvage with a lost packet is not settled"),
        }
        if self.links[index].has_unsent_pieces() {
            self.send_pieces(index, events);
        }
        None
    }
}
