//! Atomics of every operation and type, built from those on an aligned 64-bit word.
//!
//! Adding to a 64-bit integer and comparing-and-swapping one are the adapter's or the CPU's own.
//! Anything else reads the words around its elements, and swaps in the results if they are still
//! as they were. So all of them may meet on one word. An element of two words fits neither way,
//! and always goes to the target's Portals layer.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use portcullis_verbs::Operation as Verb;

use super::Window;
use super::latch::{LONG, MEANWHILE};
use super::members::{Method, Part};
use super::software::Task;
use super::transfer::Place;
use crate::connection::Ticket;
use crate::portals::arithmetic::apply;
use crate::portals::{Datatype, Operation};
use crate::transport::rc::{Local, Work};
use crate::{Buffer, Rank, Result};

/// How many words are in flight at once.
const BATCH: usize = 64;

/// The most bytes that one software RMA combines.
const SOFTWARE_PIECE: usize = 8 << 10;

/// What is done to some elements.
#[derive(Clone, Copy)]
pub(super) struct Update<'a> {
    pub operation: Operation,
    pub datatype: Datatype,
    pub source: &'a [u8],
    /// Empty unless the operation takes one.
    pub operand: &'a [u8],
}

/// The aligned words that an update touches. It starts `lead` bytes into the first.
#[derive(Clone, Copy)]
struct Words<'a> {
    update: Update<'a>,
    first: Place,
    lead: usize,
}

fn word_of(bytes: &[u8]) -> u64 {
    u64::from_ne_bytes(*bytes.first_chunk().expect("the element is a word"))
}

impl Words<'_> {
    /// As [`Work::moved`].
    #[inline(always)]
    fn moved(self) -> Self {
        Self { update: Update { ..self.update }, first: Place { ..self.first }, lead: self.lead }
    }

    #[inline]
    fn count(&self) -> usize {
        (self.lead + self.update.source.len()).div_ceil(8)
    }

    /// Where the update's bytes lie in a word, and which of them they are.
    #[inline]
    fn overlap(&self, index: usize) -> (Range<usize>, Range<usize>) {
        let (start, end) =
            ((8 * index).max(self.lead), (8 * index + 8).min(self.lead + self.update.source.len()));
        (start - 8 * index..end - 8 * index, start - self.lead..end - self.lead)
    }

    #[inline(always)]
    fn updated(&self, index: usize, old: u64) -> u64 {
        let ((here, ours), mut word) = (self.overlap(index), old.to_ne_bytes());
        let Update { operation, datatype, source, operand } = self.update;
        apply(operation, datatype, &mut word[here], &source[ours], operand);
        u64::from_ne_bytes(word)
    }

    /// Copies a word's share of the old values, if they are wanted.
    #[inline]
    fn report(&self, index: usize, word: u64, old: &mut [u8]) {
        let (here, ours) = self.overlap(index);
        if let Some(old) = old.get_mut(ours) {
            old.copy_from_slice(&word.to_ne_bytes()[here]);
        }
    }

    /// What is added to a word, if that is all that happens to it.
    #[inline]
    fn addend(&self, index: usize) -> Option<u64> {
        self.is(Operation::Sum).then(|| word_of(&self.update.source[8 * index..]))
    }

    #[inline]
    fn is(&self, operation: Operation) -> bool {
        self.update.operation == operation && matches!(self.update.datatype, Datatype::I64 | Datatype::U64)
    }
}

impl Window {
    /// Adds to a word, after all earlier reads and atomics, and waits for its old value.
    #[inline]
    pub(super) fn fetch_add(&self, word: Place, addend: u64) -> Result<u64> {
        if self.method(word.part) == Method::Processor {
            return Ok(self.mapped(word).word(word.offset).fetch_add(addend, SeqCst));
        }
        let (source, mut old) = (&addend.to_ne_bytes(), [0; 8]);
        let update = Update { operation: Operation::Sum, datatype: Datatype::U64, source, operand: &[] };
        self.update(word, update, &mut old).map(|()| u64::from_ne_bytes(old))
    }

    /// Memory that the CPU does the atomics on.
    #[inline]
    pub(super) fn mapped(&self, place: Place) -> &Buffer {
        self.members.mapped(place.target, place.part).expect("the method needs every member mapped")
    }

    /// Updates elements, each atomically. `old` is empty, or else takes their old values.
    #[inline(always)]
    pub(super) fn update(&self, place: Place, update: Update<'_>, old: &mut [u8]) -> Result<()> {
        let lead = (self.members.remote(place.target, place.part, place.offset).address % 8) as usize;
        let words = Words { update, first: Place { offset: place.offset - lead, ..place }, lead };
        match self.method(place.part) {
            _ if update.datatype.size() > 8 => {
                self.update_in_software(Place { ..place }, Update { ..update }, old)
            }
            Method::Portals => self.update_in_software(Place { ..place }, Update { ..update }, old),
            Method::Adapter => self.update_by_adapter(words, old),
            Method::Processor => {
                let memory = self.mapped(place);
                for index in 0..words.count() {
                    let word = memory.word(words.first.offset + 8 * index);
                    let before = match words.addend(index) {
                        Some(addend) => word.fetch_add(addend, SeqCst),
                        None => word
                            .fetch_update(SeqCst, SeqCst, |it| {
                                Some(words.updated(index, it)).filter(|&new| new != it)
                            })
                            .unwrap_or_else(|unchanged| unchanged),
                    };
                    words.report(index, before, old);
                }
                // A caller may be spinning on the word of a neighbour that has died.
                if old.is_empty() { Ok(()) } else { self.with(|context| context.check_alive(place.target)) }
            }
        }
    }

    /// Has the adapter do one atomic, after all earlier reads and atomics, and waits for the word's old value.
    /// `None` means that nothing was done, because every result word is lent, or it needs a latch.
    #[inline(always)]
    fn exchange(&self, (target, part): (Rank, Part), operation: Verb) -> Result<Option<u64>> {
        let mut worker = self.group.node().runner().enter()?;
        let found = self.within(
            &mut worker,
            #[inline(always)]
            |context| {
                context
                    .check_alive(target)
                    .map(|()| (context.queue_pair(target), context.state.latching.is_used))
            },
        );
        let ((peer, uses_latches), connections) = (found?, worker.core.connections());
        if uses_latches && part == Part::Data {
            return Ok(None);
        }
        let Some(word) = connections.lend_word() else { return Ok(None) };
        let ticket =
            connections.post(peer, Work { operation, local: Local::Result(Some(&word)), fenced: true });
        let outcome = match worker.spin_briefly(
            #[inline(always)]
            |worker| worker.core.connections().outcome(ticket),
        ) {
            Some(outcome) => outcome,
            None => {
                crate::hint::cold_path();
                self.within(&mut worker, |context| context.state.latching.unlatched += 1);
                drop(worker);
                // If this fails, the adapter may yet write the result, so its word is never lent again.
                let outcome = self.await_ticket(target, ticket)?;
                worker = self.group.node().runner().lock();
                outcome
            }
        };
        let old = worker.core.connections().return_word(word);
        outcome.map(|()| Some(old))
    }

    #[inline(never)]
    fn await_ticket(&self, target: Rank, ticket: Ticket) -> Result<Result<()>> {
        let outcome = self.until_time_out(|context| context.portals.connections().outcome(ticket).map(Ok));
        // One that has been given up may still land, and so stays counted.
        if matches!(outcome, Ok(Some(_))) {
            self.with(|context| context.state.latching.unlatched -= 1);
        }
        outcome?.ok_or_else(|| {
            self.with(|context| context.state.busy.entry(target).or_default().ticket = Some(ticket));
            self.give_up_work()
        })
    }

    #[inline(always)]
    fn update_by_adapter(&self, words: Words<'_>, old: &mut [u8]) -> Result<()> {
        let (Place { target, part, offset }, Update { source, operand, .. }) = (words.first, words.update);
        let word = self.members.remote(target, part, offset);
        let operation = if old.len() == 8 && words.is(Operation::Sum) {
            Verb::FetchAdd(word, word_of(source))
        } else if old.len() == 8 && words.is(Operation::CompareSwap) {
            Verb::CompareSwap { word, expected: word_of(operand), new: word_of(source) }
        } else {
            return self.update_in_steps(words.moved(), old);
        };
        match self.exchange((target, part), operation)? {
            Some(value) => old.copy_from_slice(&value.to_ne_bytes()),
            None => {
                crate::hint::cold_path();
                self.update_in_steps(words.moved(), old)?
            }
        }
        Ok(())
    }

    /// Does what is more than one of the adapter's atomics, with the [latch](super::latch) that it needs.
    #[inline(never)]
    fn update_in_steps(&self, words: Words<'_>, mut old: &mut [u8]) -> Result<()> {
        let (mut place, mut update) = (words.first.plus(words.lead), words.update);
        if place.part == Part::Control {
            return self.update_words_by_adapter(words, old);
        }
        while !update.source.is_empty() {
            let is_long = update.source.len() >= LONG;
            if is_long && self.may_latch() {
                return self.update_under_latch(place, update, old);
            }
            let (source, later) =
                update.source.split_at(if is_long { MEANWHILE } else { update.source.len() });
            let (theirs, rest) = old.split_at_mut(source.len().min(old.len()));
            let words = Words {
                update: Update { source, ..update },
                first: Place { offset: place.offset - words.lead, ..place },
                ..words
            };
            self.sharing_latch(place.target, || self.update_words_by_adapter(words, theirs))?;
            (place, update.source, old) = (place.plus(source.len()), later, rest);
        }
        Ok(())
    }

    fn update_words_by_adapter(&self, words: Words<'_>, old: &mut [u8]) -> Result<()> {
        let Place { target, part, offset } = words.first;
        let remote = |index: usize| self.members.remote(target, part, offset + 8 * index);
        if old.is_empty() && words.is(Operation::Sum) {
            // Additions commute, and every other atomic has ended before its call returns.
            return (0..words.count()).try_for_each(|index| {
                let operation = Verb::FetchAdd(remote(index), words.addend(index).unwrap_or_default());
                self.send_work(target, Work { operation, local: Local::Result(None), fenced: false })
            });
        }
        self.with_bounce(|bounce| {
            let start = |slot: usize, length, operation, fenced| {
                self.send_work(
                    target,
                    Work { operation, local: Local::Registered(bounce, 8 * slot, length), fenced },
                )
            };
            let result = |slot: usize| bounce.buffer().word(8 * slot).load(SeqCst);
            for first in (0..words.count()).step_by(BATCH) {
                let count = BATCH.min(words.count() - first);
                if words.is(Operation::Sum) {
                    for slot in 0..count {
                        let addend = words.addend(first + slot).unwrap_or_default();
                        start(slot, 8, Verb::FetchAdd(remote(first + slot), addend), slot == 0)?;
                    }
                    self.drain(target)?;
                } else {
                    start(0, 8 * count, Verb::Read(remote(first)), false)?;
                    self.drain(target)?;
                    // A word is done when the adapter found it as expected, or it needs no change.
                    let mut expectations = [None; BATCH];
                    let mut pending = u64::MAX >> (BATCH - count);
                    while pending != 0 {
                        for (slot, expectation) in expectations.iter_mut().enumerate() {
                            if pending & 1 << slot == 0 {
                                continue;
                            }
                            let expected = result(slot);
                            let new = words.updated(first + slot, expected);
                            if expectation.replace(expected) == Some(expected) || new == expected {
                                pending &= !(1 << slot);
                            } else {
                                start(
                                    slot,
                                    8,
                                    Verb::CompareSwap { word: remote(first + slot), expected, new },
                                    false,
                                )?;
                            }
                        }
                        self.drain(target)?;
                    }
                }
                (0..count).for_each(|slot| words.report(first + slot, result(slot), old));
            }
            Ok(())
        })
    }

    fn update_in_software(&self, place: Place, update: Update<'_>, old: &mut [u8]) -> Result<()> {
        let Update { operation, datatype, source, operand } = update;
        for (offset, piece) in (0..).step_by(SOFTWARE_PIECE).zip(source.chunks(SOFTWARE_PIECE)) {
            let place = place.plus(offset);
            if old.is_empty() && !operation.is_swap() {
                self.send_software_rma(
                    place,
                    &Buffer::from_slice(piece)?,
                    Task::Atomic(operation, datatype),
                )?;
                continue;
            }
            let halves = Buffer::zeroed(2 * piece.len())?;
            halves.copy_in(0, piece);
            self.send_software_rma(place, &halves, Task::Fetch(operation, datatype, operand))?;
            if let Some(old) = old.get_mut(offset..offset + piece.len()) {
                self.drain(place.target)?;
                halves.copy_out(piece.len(), old);
            }
        }
        Ok(())
    }
}
