//! Direct puts: a service's short way through the same match lists.
//!
//! A direct put is written straight from its bytes and fits one frame. It matches a use-once entry
//! that [`Portals::post`] has appended, which yields a [`Delivery`] in place of an event, or else
//! lands in an overflow entry and leaves an unexpected header, as any put does.
//!
//! A service may keep its newest entries off the list, and [look](Portals::unclaimed) at each put first.
//!
//! Flow control differs in three ways, which [`arrival`] enforces:
//!
//! - An [assured](Admission::Assured) put is never refused. Its initiator answers for the room.
//! - A disabled portal still lets a put into a posted entry, which takes no room.
//! - An initiator that has been refused stays refused until it [resumes](Admission::Resumed), so
//!   nothing that it sent later can overtake what it must send again.

mod arrival;
mod posting;

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};

pub(crate) use self::posting::Wish;
use super::initiator::{Awaited, Wanted};
use super::state::Portals;
use super::table::Id;
use super::wire::{self, Message, kind};
use super::{Ack, DescriptorHandle, Portal};
use crate::fabric::{Handling, Peer};
use crate::{Buffer, Rank};

/// The longest direct put.
pub(crate) const LONGEST: usize = crate::fabric::WHOLE_PAYLOAD;

/// The label of a put that its initiator will never refer to.
pub(crate) const NO_LABEL: u64 = u64::MAX;

/// What a direct put says besides its payload.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Envelope {
    pub bits: u64,
    pub data: u64,
    /// A second word of header data.
    pub label: u64,
    /// The other end's rank: the target on sending, and the initiator on arrival.
    pub rank: u32,
    /// On arrival, its place among all that the node has received, from 1.
    pub sequence: u64,
}

/// A direct put that has landed in a posted entry.
#[derive(Clone, Copy)]
pub(crate) struct Delivery {
    pub envelope: Envelope,
    pub context: usize,
}

/// On what terms a direct put may take overflow space.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Admission {
    /// It gets memory of its own if no overflow entry has room, and is not acknowledged.
    Assured,
    /// It is acknowledged, or refused.
    Tentative,
    /// The first tentative put after a refusal. It enables the portal.
    Resumed,
}

/// An interface's part in direct puts.
#[derive(Default)]
pub(super) struct Direct {
    /// The one portal that takes them. Any other would take them past its entries' permissions.
    portal: Option<Portal>,
    deliveries: VecDeque<Delivery>,
    /// The ranks that have been refused, and have yet to resume.
    barred: FxHashSet<u32>,
    /// The unexpected headers that have a label, by initiator and label.
    labelled: FxHashMap<(u32, u64), Id>,
    /// The whole payloads of puts that were longer than their entries, by sequence.
    overlong: FxHashMap<u64, Buffer>,
}

/// Where a direct put goes.
#[derive(Clone, Copy)]
pub(crate) struct Destination {
    pub peer: Peer,
    pub portal: Portal,
}

impl Portals<'_> {
    /// Lets direct puts into a portal. Its entries must take no other kind.
    pub(crate) fn admit_direct(&mut self, portal: Portal) {
        self.state.direct.portal = Some(portal);
    }

    #[inline(always)]
    fn direct_message(&self, portal: Portal, envelope: &Envelope, admission: Admission) -> Message {
        Message {
            kind: kind::DIRECT,
            slot: self.state.slot,
            portal: portal.0,
            rank: self.state.map.own.map_or(u32::MAX, |rank| rank.0),
            operation: admission as u8,
            match_bits: envelope.bits,
            data: envelope.data,
            offset: envelope.label,
            ..Message::default()
        }
    }

    /// Writes an assured put into the link, unless that is full or not up.
    #[inline(always)]
    pub(crate) fn try_put_assured(&mut self, to: Destination, envelope: &Envelope, payload: &Buffer) -> bool {
        let header = self.direct_message(to.portal, envelope, Admission::Assured).header();
        self.fabric.try_send(
            to.peer,
            header,
            payload.len(),
            #[inline(always)]
            move |frame| payload.copy_out(0, frame),
        )
    }

    /// Sends a copy of `payload`. Unless it is assured, its ack goes to `reporter`'s queue with `context`.
    pub(crate) fn put_direct(
        &mut self,
        Destination { peer, portal }: Destination,
        (envelope, payload): (&Envelope, &Buffer),
        admission: Admission,
        (reporter, context): (DescriptorHandle, u64),
    ) {
        let mut message = self.direct_message(portal, envelope, admission);
        if admission != Admission::Assured {
            let wanted = Wanted::Ack(Ack::Full, self.state.descriptors[reporter.0].reporting);
            let target = Rank(envelope.rank).into();
            let awaited = Awaited { peer, target, portal, context, requested: payload.len(), wanted };
            message.ticket = self.state.awaited.insert(awaited).get();
        }
        if !self.fabric.try_send(peer, message.header(), payload.len(), |frame| payload.copy_out(0, frame)) {
            let token = (message.ticket == 0).then(|| wire::unheard_token(peer));
            self.fabric.send(peer, &message.header(), payload.snapshot(&[]), Handling::InOrder, token);
        }
    }

    /// Takes the oldest delivery, if there is one.
    #[inline]
    pub(crate) fn take_delivery(&mut self) -> Option<Delivery> {
        self.state.direct.deliveries.pop_front()
    }

    /// Keeps the whole of a payload that was truncated, until it is [taken](Self::take_overlong).
    pub(crate) fn keep_overlong(&mut self, sequence: u64, payload: Buffer) {
        self.state.direct.overlong.insert(sequence, payload);
    }

    pub(crate) fn take_overlong(&mut self, sequence: u64) -> Option<Buffer> {
        self.state.direct.overlong.remove(&sequence)
    }

    /// Whether the service's alarm has yet to come.
    #[inline]
    pub(crate) fn alarm_is_set(&self) -> bool {
        self.state.alarm.is_some()
    }

    /// Has the service run, and its waiters look again.
    pub(crate) fn stir(&mut self) {
        self.state.is_dirty = true;
    }
}
