//! Rendezvous, at the receiver: a matched message's data is pulled in fragments.
//!
//! ```text
//! sender                                   receiver
//!   link entry(ticket)
//!   header(length, ticket) ──────────────▶   matches a receive, now or later
//!          ◀──────────────────── get(ticket, offset)     up to four fragments' worth in flight
//!          ═════ data, or a refusal ═════▶   a refused fragment alone is asked for again
//!          ◀──────────────────── Received(ticket)
//!   unlink
//! ```
//!
//! A pull ends only when every one of its gets has come back, so it ends once however many fail.
//!
//! It goes on if its receive is dropped, so a loop that drops and restarts a receive still gets a long
//! message. The data then lands in *staging* memory, and is copied to the receive that takes it over.

use std::time::Duration;

use slab::Slab;

use super::dropping::Dropped;
use super::memory::Tenure;
use super::receiving::{Destination, summary_of};
use super::service::{Key, Messages, Operation, Summary};
use super::wire::{EXPOSED, Note, Ticket};
use crate::error::error;
use crate::portals::direct::Envelope;
use crate::portals::state::Portals;
use crate::portals::transfer::Request;
use crate::portals::{DescriptorHandle, Event, Failure, MemoryDescriptor, Transfer};
use crate::{Buffer, Error, Rank};

/// How many whole fragments may be in flight from one rank.
const PIPELINE: usize = 4;

/// A refused get waits as long again as it has been refused, within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_micros(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

pub(super) type PullKey = usize;

pub(super) struct Pull {
    pub summary: Summary,
    ticket: Ticket,
    descriptor: DescriptorHandle,
    owner: Owner,
    staging: Option<Staging>,
    /// The bytes to pull.
    pub wanted: usize,
    /// The bytes that have been asked for.
    pub asked: usize,
    /// Its fragments that have yet to land or to fail.
    open: usize,
    failure: Option<Error>,
    has_ended: bool,
}

/// Who gets a pull's data.
enum Owner {
    Receive(Key, Buffer),
    /// Its message has been returned, and the next receive will.
    Unreceived,
    Nobody,
}

/// Where a pull lands, if that is not its receive's memory.
struct Staging {
    buffer: Buffer,
    /// The vector of a dropped receive, if `buffer` points into it.
    keeper: Option<Box<dyn Send>>,
}

#[derive(Clone, Copy)]
struct Fragment {
    key: PullKey,
    offset: usize,
    length: usize,
    first_refused: Option<Duration>,
}

#[derive(Default)]
pub(super) struct Fragments {
    pub pulls: Slab<Pull>,
    open: Slab<Fragment>,
    /// Those that were refused, and when each is asked for again.
    refused: Vec<(Duration, usize)>,
    /// The sends whose entries a test is keeping unlinked.
    #[cfg(feature = "sim")]
    pub unlinked: Option<Vec<Ticket>>,
}

impl Fragments {
    pub(super) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    #[cfg(feature = "sim")]
    pub(super) fn delays_link(&mut self, ticket: Ticket) -> bool {
        self.unlinked.as_mut().map(|tickets| tickets.push(ticket)).is_some()
    }
}

impl Messages {
    pub(super) fn pull(
        &mut self,
        portals: &mut Portals<'_>,
        key: Key,
        envelope: &Envelope,
        into: Destination,
    ) {
        let (summary, ticket) = (summary_of(envelope), envelope.label);
        // A receive that is too short may yet be dropped, when the sender's memory is long gone.
        let needs_whole = into.may_return && summary.length > into.buffer.len();
        let whole = needs_whole.then(|| Buffer::zeroed(summary.length).ok()).flatten();
        let buffer = whole.clone().unwrap_or_else(|| into.buffer.clone());
        let wanted = summary.length.min(buffer.len());
        let descriptor = MemoryDescriptor { buffer, ..MemoryDescriptor::default() }.reporting_to(self.events);
        match self.reach(portals, summary.source).and_then(|()| portals.bind(descriptor)) {
            Ok(descriptor) => {
                let pull = self.fragments.pulls.insert(Pull {
                    summary,
                    ticket,
                    descriptor,
                    owner: Owner::Receive(key, into.buffer),
                    staging: whole.map(|buffer| Staging { buffer, keeper: None }),
                    wanted,
                    asked: 0,
                    open: 0,
                    failure: None,
                    has_ended: false,
                });
                self.operations[key] = Operation::Pulling(pull);
                self.pair(summary.source).pulls.push_back(pull);
                self.ask_for_more(portals, summary.source);
            }
            Err(cause) => {
                self.tell(portals, summary.source, Note::Unreadable, ticket);
                self.finish(portals, key, Err(cause));
            }
        }
    }

    fn pull_at(&mut self, key: PullKey) -> &mut Pull {
        &mut self.fragments.pulls[key]
    }

    /// Takes a pull from a receive that is being dropped, unless that must wait for data that is landing.
    pub(super) fn divert_pull(
        &mut self,
        portals: &mut Portals<'_>,
        key: PullKey,
        dropped: &mut Dropped,
    ) -> bool {
        let pull = self.pull_at(key);
        if pull.staging.is_none() {
            let view = dropped.view.part(0, pull.wanted);
            let staging = match dropped.tenure {
                _ if pull.wanted < pull.summary.length => return false,
                Tenure::Owned => Staging { buffer: view, keeper: dropped.keeper.take() },
                _ if portals.is_landing(pull.descriptor) => return false,
                _ => {
                    let Ok(buffer) = Buffer::zeroed(pull.wanted) else { return false };
                    buffer.copy_range(0, &view, 0, pull.asked);
                    portals.rebind(pull.descriptor, buffer.clone());
                    Staging { buffer, keeper: None }
                }
            };
            pull.staging = Some(staging);
        }
        pull.owner = Owner::Unreceived;
        true
    }

    /// Gives a returned message's pull to the receive at `receive`.
    pub(super) fn adopt_pull(&mut self, portals: &mut Portals<'_>, key: PullKey, receive: Key, into: Buffer) {
        self.operations[receive] = Operation::Pulling(key);
        self.pull_at(key).owner = Owner::Receive(receive, into);
        self.hand_over(portals, key);
    }

    pub(super) fn disown_pull(&mut self, portals: &mut Portals<'_>, key: PullKey) {
        self.pull_at(key).owner = Owner::Nobody;
        self.hand_over(portals, key);
    }

    /// Gives a pull's outcome to its owner, if it has both.
    fn hand_over(&mut self, portals: &mut Portals<'_>, key: PullKey) {
        if !self.pull_at(key).has_ended || matches!(self.pull_at(key).owner, Owner::Unreceived) {
            return;
        }
        let Pull { summary, owner, staging, failure, .. } = self.fragments.pulls.remove(key);
        let Owner::Receive(receive, into) = owner else { return };
        if let (None, Some(Staging { buffer, keeper })) = (&failure, staging) {
            into.copy_range(0, &buffer, 0, buffer.len().min(into.len()));
            if buffer.len() > into.len() {
                let whole = if keeper.is_some() { buffer.snapshot(&[]) } else { buffer };
                portals.keep_overlong(summary.sequence, whole);
            }
        }
        self.finish(portals, receive, failure.map_or(Ok(summary), Err));
    }

    /// Fills the pipeline from a rank.
    fn ask_for_more(&mut self, portals: &mut Portals<'_>, rank: u32) {
        let (size, slots) = (self.options.fragment_size, self.options.send_slots);
        while let Some(pair) = self.pairs.get_mut(&rank)
            && pair.loss.is_none()
            && pair.gets < slots
            && pair.bytes_asked < PIPELINE * size
            && let Some(&key) = pair.pulls.front()
        {
            let pull = &mut self.fragments.pulls[key];
            let (offset, length) = (pull.asked, (pull.wanted - pull.asked).min(size));
            (pull.asked, pull.open) = (offset + length, pull.open + 1);
            (pair.gets, pair.bytes_asked) = (pair.gets + 1, pair.bytes_asked + length);
            if pull.asked == pull.wanted {
                pair.pulls.pop_front();
            }
            let fragment = self.fragments.open.insert(Fragment { key, offset, length, first_refused: None });
            self.statistics.fragments += 1;
            self.get(portals, fragment);
        }
    }

    fn get(&mut self, portals: &mut Portals<'_>, fragment: usize) {
        let Fragment { key, offset, length, .. } = self.fragments.open[fragment];
        let &mut Pull { descriptor, ticket, summary, .. } = self.pull_at(key);
        let get = Transfer::new(descriptor, length, Rank(summary.source), EXPOSED).matching(ticket);
        let get = get.offsets(offset, offset).context(fragment as u64);
        if let Some(cause) = self.loss(summary.source).or_else(|| portals.issue(&get, Request::Get).err()) {
            self.close_fragment(portals, fragment, Some(cause));
        }
    }

    pub(super) fn replied(&mut self, portals: &mut Portals<'_>, event: &Event) {
        let (index, patience) = (event.context as usize, self.patience);
        let Fragment { key, length, .. } = self.fragments.open[index];
        let source = self.pull_at(key).summary.source;
        let failure = match event.failure {
            None if event.length == length => None,
            None => Some(error!(PeerFailed, "rank {source} has less of a message than it announced")),
            Some(Failure::Undeliverable) => Some(self.note_loss(portals, source)),
            Some(refusal) => {
                let now = portals.fabric.now();
                let refused_for = now - *self.fragments.open[index].first_refused.get_or_insert(now);
                if refused_for < patience && self.pull_at(key).failure.is_none() {
                    let due = now + refused_for.clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
                    self.fragments.refused.push((due, index));
                    return self.wake_at(portals, due);
                }
                Some(error!(
                    TimedOut,
                    "rank {source} announced a message, but refused the gets for its data for {patience:?} \
                     (PORTCULLIS_TIMEOUT): {refusal}"
                ))
            }
        };
        self.close_fragment(portals, index, failure);
        self.ask_for_more(portals, source);
    }

    pub(super) fn reissue_if_due(&mut self, portals: &mut Portals<'_>, now: Duration) {
        for (due, fragment) in std::mem::take(&mut self.fragments.refused) {
            if due <= now {
                self.statistics.reissued_gets += 1;
                self.get(portals, fragment);
            } else {
                self.fragments.refused.push((due, fragment));
                self.wake_at(portals, due);
            }
        }
    }

    /// A fragment has landed or failed, and gives its slot back either way.
    fn close_fragment(&mut self, portals: &mut Portals<'_>, fragment: usize, failure: Option<Error>) {
        let Fragment { key, length, .. } = self.fragments.open.remove(fragment);
        let pull = self.pull_at(key);
        pull.open -= 1;
        let source = pull.summary.source;
        let pair = self.pair(source);
        (pair.gets, pair.bytes_asked) = (pair.gets - 1, pair.bytes_asked - length);
        self.settle_pull(portals, key, failure);
    }

    /// Stops asking after a failure, and ends the pull if nothing of it is in flight.
    fn settle_pull(&mut self, portals: &mut Portals<'_>, key: PullKey, failure: Option<Error>) {
        let pull = self.pull_at(key);
        let &mut Pull { summary, ticket, descriptor, .. } = pull;
        if pull.failure.is_none() && failure.is_some() {
            (pull.failure, pull.asked) = (failure, pull.wanted);
            self.pair(summary.source).pulls.retain(|&listed| listed != key);
        }
        let pull = self.pull_at(key);
        if pull.open == 0 && pull.asked == pull.wanted {
            pull.failure = pull.failure.take().or(portals.release(descriptor).err());
            pull.has_ended = true;
            let note = if pull.failure.is_none() { Note::Received } else { Note::Unreadable };
            self.hand_over(portals, key);
            self.tell(portals, summary.source, note, ticket);
        }
    }

    pub(super) fn fail_pulls_from(&mut self, portals: &mut Portals<'_>, rank: u32, cause: &Error) {
        for key in std::mem::take(&mut self.pair(rank).pulls) {
            self.settle_pull(portals, key, Some(cause.clone()));
        }
    }
}

#[cfg(feature = "sim")]
impl Messages {
    pub(super) fn delay_links(&mut self, portals: &mut Portals<'_>, on: bool) -> crate::Result<()> {
        for ticket in std::mem::replace(&mut self.fragments.unlinked, on.then(Vec::new)).unwrap_or_default() {
            let key = ticket as u32 as Key;
            if matches!(self.operations.get(key), Some(Operation::Sending(send)) if send.ticket(key) == ticket)
            {
                self.link_exposed(portals, key)?;
            }
        }
        Ok(())
    }
}
