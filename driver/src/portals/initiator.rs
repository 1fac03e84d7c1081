//! Starting puts, gets and atomics.
//!
//! A small operation is written straight into the link, and leaves no state behind unless it wants
//! a response. Anything else becomes a [`Transit`], which ends when its token comes back.

use super::descriptor::{Bound, Reporting, holding};
use super::limits::check_size;
use super::state::{Portals, State};
use super::table::{Id, Table};
use super::target::Parked;
use super::transfer::{Request, operand_size};
use super::wire::{Message, kind};
use super::{
    Ack, Address, Datatype, DescriptorHandle, DescriptorOptions, Event, EventKind, Limits, Operation, Portal,
    Transfer,
};
use crate::active::{HandlerId, Protocol, Token};
use crate::connection::Peer;
use crate::error::error;
use crate::hint::cold_path;
use crate::{Buffer, Result};

/// A target must go on reading while its replies wait for room, so its initiators bound their memory.
const MOST_COPIED_REPLIES: usize = 64 << 20;

/// An operation whose response has yet to come.
pub(super) struct Awaited {
    pub peer: Peer,
    pub target: Address,
    pub portal: Portal,
    pub context: u64,
    pub requested: usize,
    pub wanted: Wanted,
}

pub(super) enum Wanted {
    Ack(Ack, Reporting),
    /// Data, for this descriptor and offset. The operation is one of the descriptor's users.
    Reply(DescriptorHandle, usize),
}

/// A payload that is moving, and what to do when it has.
pub(super) enum Transit {
    /// Out of, or into, one of our descriptors, whose user it is. The event is then reported.
    Own(Peer, DescriptorHandle, Event),
    /// Into or out of an entry.
    Serving(Parked),
}

impl Transit {
    pub(super) fn peer(&self) -> Peer {
        match self {
            Self::Own(peer, ..) => *peer,
            Self::Serving(parked) => parked.peer,
        }
    }
}

/// Refuses arithmetic that Portals does not define. The target checks it too.
#[inline]
pub(super) fn check_arithmetic(
    operation: Operation,
    datatype: Datatype,
    length: usize,
    fetches: bool,
) -> Result<()> {
    let problem = if !operation.accepts(datatype) {
        "it is not defined for that type"
    } else if operation == Operation::Average {
        "only a group's reductions take an average"
    } else if operation.is_swap() && !fetches {
        "a swap must fetch"
    } else if !length.is_multiple_of(datatype.size()) {
        "that is not a whole number of elements"
    } else if operation.takes_operand() && length > datatype.size() {
        "it takes one element"
    } else {
        return Ok(());
    };
    Err(error!(InvalidArgument, "cannot do {operation:?} on {length} bytes of {datatype:?}: {problem}"))
}

impl State {
    /// The message of a put, from which the other requests differ in a few fields.
    #[inline(always)]
    fn put_message(&self, portal: Portal, match_bits: u64, data: u64) -> Message {
        let (interface, rank) = (self.kind as u8, self.map.own.0);
        Message { kind: kind::PUT, interface, portal: portal.0, rank, match_bits, data, ..Message::default() }
    }

    #[inline(always)]
    fn message(&self, transfer: &Transfer, request: Request<'_>, ticket: u32) -> Message {
        let put = self.put_message(transfer.portal, transfer.match_bits, transfer.header_data);
        let put = Message { ticket, offset: transfer.remote_offset as u64, ..put };
        let arithmetic = |kind, operation: Operation, datatype: Datatype| Message {
            kind,
            operation: operation as u8,
            datatype: datatype as u8,
            ..put
        };
        match request {
            Request::Put => put,
            Request::Get => Message { kind: kind::GET, data: transfer.length as u64, ..put },
            Request::Atomic(operation, datatype) => arithmetic(kind::ATOMIC, operation, datatype),
            Request::Fetch(fetch) => arithmetic(kind::FETCH, fetch.operation, fetch.datatype),
        }
    }
}

/// Checks an operation against the limits, and returns its descriptor.
#[inline(always)]
fn check<'a>(
    descriptors: &'a Table<Bound>,
    limits: &Limits,
    transfer: &Transfer,
    request: Request<'_>,
) -> Result<&'a Bound> {
    let (bound, length) =
        (holding(descriptors, transfer.descriptor, transfer.local_offset, transfer.length)?, transfer.length);
    match request {
        Request::Put if length <= bound.longest_plain_put => {}
        Request::Put if length <= limits.message_size => {
            cold_path();
            check_size(length, limits.volatile_size, "volatile_size")?
        }
        Request::Put | Request::Get => check_size(length, limits.message_size, "message_size")?,
        Request::Atomic(operation, datatype) => {
            check_size(length, limits.atomic_size, "atomic_size")?;
            check_arithmetic(operation, datatype, length, false)?;
        }
        Request::Fetch(fetch) => {
            check_size(length, limits.fetch_size, "fetch_size")?;
            check_arithmetic(fetch.operation, fetch.datatype, length, true)?;
            holding(descriptors, fetch.into, fetch.into_offset, length)?;
        }
    }
    Ok(bound)
}

impl Portals<'_> {
    /// The message of a put at offset 0, for a service that sends it from memory with no descriptor.
    #[inline(always)]
    pub(crate) fn put_message(&self, portal: Portal, match_bits: u64, data: u64) -> Message {
        self.state.put_message(portal, match_bits, data)
    }

    /// Sends that message with `data`, if it can go at once.
    #[inline(always)]
    pub(crate) fn try_send(
        &mut self,
        to: (Peer, HandlerId),
        portal: Portal,
        match_bits: u64,
        data: &Buffer,
    ) -> bool {
        let header = || self.state.put_message(portal, match_bits, 0).header();
        self.core.active.try_send(
            to,
            header,
            data.len(),
            #[inline(always)]
            |frame| data.copy_out(0, frame),
        )
    }

    /// Starts an operation, for the services whose speed does not rest on it.
    #[inline(never)]
    pub(crate) fn issue(&mut self, transfer: &Transfer, request: Request<'_>) -> Result<()> {
        self.start(transfer, request).map(|_| self.fire())
    }

    #[inline(always)]
    pub(super) fn check(&mut self, transfer: &Transfer, request: Request<'_>) -> Result<Peer> {
        check(&self.state.descriptors, &self.state.limits, transfer, request)?;
        self.resolve(transfer.target)
    }

    /// Sends a put that leaves no trace here, if it can go at once. `false` leaves all as it was.
    #[inline(always)]
    pub(super) fn try_put(&mut self, handler: HandlerId, transfer: &Transfer) -> bool {
        let state = &*self.state;
        if let (Ack::None, Address::Rank(rank)) = (transfer.ack, transfer.target)
            && let Some(bound) = state.descriptors.get(transfer.descriptor.0)
            && transfer.length < bound.silent_below
            && let Some(payload) = bound.source(transfer.local_offset, transfer.length)
            && let Some(peer) = state.map.known_peer(rank)
        {
            let header = || state.message(transfer, Request::Put, 0).header();
            return self.core.active.try_send((peer, handler), header, transfer.length, payload);
        }
        cold_path();
        false
    }

    /// Starts an operation, and leaves the triggers that it brings due to the caller. It returns the operation's
    /// peer if it has left state behind, of which there may be too much.
    #[inline(always)]
    pub(super) fn start(&mut self, transfer: &Transfer, request: Request<'_>) -> Result<Option<Peer>> {
        let (mut operand, mut reply_to): (&[u8], _) = (&[], None);
        match request {
            Request::Put | Request::Atomic(..) => {}
            Request::Get => reply_to = Some((transfer.descriptor, transfer.local_offset)),
            Request::Fetch(fetch) => {
                operand = &fetch.operand[..operand_size(fetch.operation, fetch.datatype)];
                reply_to = Some((fetch.into, fetch.into_offset));
            }
        }
        let (peer, mut ticket) = (self.resolve(transfer.target)?, 0);
        if reply_to.is_some() || transfer.ack != Ack::None {
            check(&self.state.descriptors, &self.state.limits, transfer, request)?;
            ticket = self.await_response(peer, transfer, reply_to).map_or(0, Id::get);
        }
        let state = &*self.state;
        let bound = check(&state.descriptors, &state.limits, transfer, request)?;
        let (to, message) = ((peer, state.handler), move || state.message(transfer, request, ticket));
        if let Request::Get = request {
            super::responses::send_bytes(self.core, to, message, &[]);
            return Ok(Some(peer));
        }
        let is_sent = self.core.active.try_send(
            to,
            #[inline(always)]
            move || message().header(),
            operand.len() + transfer.length,
            #[inline(always)]
            move |payload| {
                let (front, back) = payload.split_at_mut(operand.len());
                front.copy_from_slice(operand);
                bound.buffer.copy_out(transfer.local_offset, back);
            },
        );
        if !is_sent {
            let message = message();
            self.reborrow().send_later(peer, message, transfer, operand);
            return Ok(Some(peer));
        } else if bound.silent_below == 0 {
            self.state.report(bound.reporting, send_event(transfer));
        }
        Ok(Some(peer).filter(|_| ticket != 0))
    }

    /// Returns the ticket for the response, unless nobody would hear of it.
    #[inline(always)]
    fn await_response(
        &mut self,
        peer: Peer,
        transfer: &Transfer,
        reply_to: Option<(DescriptorHandle, usize)>,
    ) -> Option<Id> {
        let wanted = match reply_to {
            Some((descriptor, offset)) => {
                self.state.descriptors[descriptor.0].users += 1;
                self.state.copied_replies += self.state.copied_of(transfer.length);
                Wanted::Reply(descriptor, offset)
            }
            None => {
                let mut reporting = self.state.descriptors[transfer.descriptor.0].reporting;
                reporting.events = reporting.events.filter(|_| transfer.ack == Ack::Full);
                reporting.counter =
                    reporting.counter.filter(|_| reporting.options.contains(DescriptorOptions::COUNT_ACKS));
                if reporting.events.is_none() && reporting.counter.is_none() {
                    return None;
                }
                Wanted::Ack(transfer.ack, reporting)
            }
        };
        let &Transfer { target, portal, context, length: requested, .. } = transfer;
        Some(self.state.awaited.insert(Awaited { peer, target, portal, context, requested, wanted }))
    }

    #[cold]
    fn send_later(mut self, peer: Peer, message: Message, transfer: &Transfer, operand: &[u8]) {
        let (bound, limits) = (&mut self.state.descriptors[transfer.descriptor.0], &self.state.limits);
        let mut payload = bound.buffer.part(transfer.local_offset, transfer.length);
        let volatile = bound.reporting.options.contains(DescriptorOptions::VOLATILE)
            && payload.len() <= limits.volatile_size;
        if volatile || !operand.is_empty() {
            payload = payload.snapshot(operand);
        }
        let ordered = message.kind != kind::PUT || payload.len() <= limits.ordered_write_size;
        bound.users += 1;
        let token = self.park(Transit::Own(peer, transfer.descriptor, send_event(transfer)));
        let protocol = if ordered { Protocol::InOrder } else { Protocol::Fastest };
        self.core.active.send(
            (peer, self.state.handler),
            &message.header(),
            (payload, protocol),
            Some(token),
        );
    }

    /// Keeps a transit. Its token has its id in the low half, and the interface's kind above that.
    pub(super) fn park(&mut self, transit: Transit) -> Token {
        let id = (self.state.kind as u64) << 32 | u64::from(self.state.transits.insert(transit).get());
        Token { handler: self.state.handler, id }
    }

    /// Whether so much is in flight to `peer` that its initiator should stop to make progress.
    #[inline]
    pub(super) fn is_congested(&self, peer: Peer, backlog: usize, unanswered: usize) -> bool {
        self.core.active.backlog(peer) > backlog
            || self.state.awaited.len() > unanswered
            || self.state.copied_replies > MOST_COPIED_REPLIES
    }
}

#[inline]
pub(super) fn send_event(transfer: &Transfer) -> Event {
    let event = Event::new(EventKind::Send, transfer.portal, transfer.context);
    Event { peer: transfer.target, requested: transfer.length, length: transfer.length, ..event }
}
