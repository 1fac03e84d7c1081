//! Long accumulates through an adapter, which has no atomic wider than a word.
//!
//! The origin reads the elements, combines them, and writes them back. No other atomic may come between, so it
//! holds the target's *latch*: a [ticket lock](super::tickets) that short atomics then hold shared. That costs each of
//! them a round trip, so a window does without latches until its first long accumulate. Meanwhile that goes a word at a
//! time, so no call waits for another member's processor.
//!
//! ```text
//! origin ──Wanted──▶ member 0 ══UseLatches══▶ down a binary tree: each uses latches from now on,
//!        ◀─Granted──          ◀════Using═════ and answers when its earlier atomics have ended
//! ```

use std::time::Duration;

use portcullis_verbs::Operation as Verb;

use super::Window;
use super::atomic::Update;
use super::control::LATCH;
use super::service::ControlKind;
use super::state::State;
use super::tickets::{READER, TICKET, Word};
use super::transfer::Place;
use crate::connection::Ticket;
use crate::error::error;
use crate::inspect::Topic;
use crate::portals::arithmetic::apply;
use crate::portals::state::Portals;
use crate::transport::rc::{Local, Work};
use crate::{Buffer, Rank, Result};

/// From this length on, an accumulate is long. It holds the latch for a piece at a time.
pub(super) const LONG: usize = 8 << 10;
const PIECE: usize = 1 << 20;

/// How long the first is done a word at a time before it looks whether latches have been granted.
pub(super) const MEANWHILE: usize = 512;

/// The range of the pauses of a waiter, which are also those between a member's looks at its earlier atomics.
const PAUSES: (Duration, Duration) = (Duration::from_micros(2), Duration::from_millis(1));

/// A latch does not say who holds it. One that stands still for this long after a member was lost is taken for that member's.
const ORPHANED_AFTER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Latching {
    pub is_used: bool,
    has_asked: bool,
    is_granted: bool,
    /// Calls that are doing atomics without a latch, and the work that such calls have left in flight.
    pub unlatched: u32,
    earlier: Option<Vec<Ticket>>,
    /// Children that have yet to answer, and one more until this member has done its part.
    missing: u32,
    /// At member 0, those who wait to be granted.
    askers: Vec<Rank>,
}

/// The steps of the diagram above.
#[derive(Clone, Copy)]
pub(super) enum Step {
    Wanted,
    UseLatches,
    Using,
    Granted,
}

impl Step {
    pub(super) const ALL: [Self; 4] = [Self::Wanted, Self::UseLatches, Self::Using, Self::Granted];
}

impl State {
    fn say(&self, portals: &mut Portals<'_>, member: Rank, step: Step) {
        self.send(portals, self.in_job(member), ControlKind::Latch(step));
    }

    pub(super) fn on_latch_step(&mut self, portals: &mut Portals<'_>, sender: Rank, step: Step) {
        match step {
            Step::Granted => self.latching.is_granted = true,
            Step::Using => self.latching.missing = self.latching.missing.saturating_sub(1),
            Step::Wanted => self.latching.askers.push(sender),
            Step::UseLatches => {}
        }
        if !std::mem::replace(&mut self.latching.is_used, true) {
            let children =
                (1..=2).map(|side| 2 * self.rank.0 + side).filter(|&child| child < self.layout.members);
            self.latching.missing = 1 + children
                .inspect(|&child| self.say(portals, Rank(child), Step::UseLatches))
                .count() as u32;
            // A call that is polling may have an atomic in flight that it has yet to count.
            portals.set_alarm(portals.core.now());
        } else if !matches!(step, Step::Granted | Step::UseLatches) {
            self.answer_if_all_use_latches(portals);
        }
    }

    /// Does this member's part, if its atomics without a latch have ended.
    pub(super) fn review_latching(&mut self, portals: &mut Portals<'_>) {
        let Latching { is_used: true, unlatched, earlier, .. } = &mut self.latching else { return };
        if earlier.as_ref().is_some_and(Vec::is_empty) {
            return;
        }
        if *unlatched == 0 {
            let earlier =
                earlier.get_or_insert_with(|| self.busy.values().filter_map(|busy| busy.ticket).collect());
            earlier.retain(|&ticket| portals.connections().outcome(ticket).is_none());
            if earlier.is_empty() {
                self.latching.missing = self.latching.missing.saturating_sub(1);
                return self.answer_if_all_use_latches(portals);
            }
        }
        portals.set_alarm(portals.core.now() + PAUSES.1);
    }

    fn answer_if_all_use_latches(&mut self, portals: &mut Portals<'_>) {
        if self.latching.missing > 0 {
            return;
        } else if let Some(above) = self.rank.0.checked_sub(1) {
            return self.say(portals, Rank(above / 2), Step::Using);
        }
        for asker in std::mem::take(&mut self.latching.askers) {
            self.say(portals, asker, Step::Granted);
        }
    }
}

impl Window {
    /// Whether every member uses latches. If not, they are asked to.
    pub(super) fn may_latch(&self) -> bool {
        self.with(|context| {
            if !std::mem::replace(&mut context.state.latching.has_asked, true) {
                context.state.say(context.portals, Rank(0), Step::Wanted);
            }
            context.state.latching.is_granted
        })
    }

    /// Runs short atomics on a member's data, which keep clear of long accumulates.
    pub(super) fn sharing_latch(&self, target: Rank, atomics: impl FnOnce() -> Result<()>) -> Result<()> {
        let is_used = self.with(|context| {
            let latching = &mut context.state.latching;
            latching.unlatched += u32::from(!latching.is_used);
            latching.is_used
        });
        if !is_used {
            let outcome = atomics();
            self.with(|context| context.state.latching.unlatched -= 1);
            return outcome;
        }
        // One that finds a queue joins it, and has the latch to itself in its turn.
        let release = match self.add_to_latch(target, READER)?.has_queue() {
            true => self.queue_at_latch(target, TICKET - READER)?,
            false => READER.wrapping_neg(),
        };
        atomics().and(self.release_latch(target, release))
    }

    /// Updates the elements a piece at a time, each under the latch. `old` is empty, or else takes their old values.
    pub(super) fn update_under_latch(&self, place: Place, update: Update<'_>, old: &mut [u8]) -> Result<()> {
        let mut copy =
            self.with(|context| context.desk.copies.pop()).map_or_else(|| Buffer::zeroed(PIECE), Ok)?;
        for (offset, source) in (0..).step_by(PIECE).zip(update.source.chunks(PIECE)) {
            let (place, release) = (place.plus(offset), self.queue_at_latch(place.target, TICKET)?);
            let mut combine = || {
                self.read_into(place, &copy.part(0, source.len())).and_then(|()| self.drain(place.target))?;
                if let Some(old) = old.get_mut(offset..offset + source.len()) {
                    copy.copy_out(0, old);
                }
                copy.modify(source.len(), |values| {
                    apply(update.operation, update.datatype, values, source, &[])
                });
                self.write_from(place, &copy.part(0, source.len())).and_then(|()| self.drain(place.target))
            };
            combine().and(self.release_latch(place.target, release))?;
        }
        self.with(|context| context.desk.copies.push(copy));
        Ok(())
    }

    fn add_to_latch(&self, target: Rank, addend: u64) -> Result<Word> {
        self.fetch_add(Place::control(target, LATCH), addend).map(Word)
    }

    fn release_latch(&self, target: Rank, addend: u64) -> Result<()> {
        let latch = Place::control(target, LATCH);
        let operation = Verb::FetchAdd(self.members.remote(target, latch.part, latch.offset), addend);
        self.send_work(target, Work { operation, local: Local::Result(None), fenced: true })
    }

    /// Takes a ticket by `addend`, and waits for its turn. Returns what then releases the latch.
    fn queue_at_latch(&self, target: Rank, addend: u64) -> Result<u64> {
        let old = self.add_to_latch(target, addend)?;
        let (ticket, mut word) = (old.next_ticket(), Word(old.0.wrapping_add(addend)));
        let (deadline, mut pause, mut still) = (self.deadline(), PAUSES.0, Duration::ZERO);
        while word.serving() != ticket || word.readers() > 0 {
            let Some(nap) = self.cut_short(pause, deadline) else {
                return Err(self.with(|context| context.give_up("an accumulate on", Some(target))));
            };
            self.group.node().runner().wait_on(|| Topic::Window(self.place), Some(nap), |_| None::<()>)?;
            let before = std::mem::replace(&mut word, self.add_to_latch(target, 0)?);
            still = if before.serving() == word.serving() { still + nap } else { Duration::ZERO };
            if still > ORPHANED_AFTER {
                self.check_latch_holders(target)?;
            }
            pause = (pause * 5 / 4).min(PAUSES.1);
        }
        Ok(Word::after(ticket))
    }

    #[cold]
    fn check_latch_holders(&self, target: Rank) -> Result<()> {
        self.with(|context| {
            let mut deaths = context.portals.core.membership.deaths().iter();
            let death = deaths.find(|(rank, _)| self.group.members().contains(rank)).map(|(_, cause)| cause);
            let (state, target) = (&context.state, context.state.in_job(target));
            match death.or(state.fault.as_ref()).or(state.cut_off.get(&target)) {
                Some(cause) => Err(error!(
                    PeerFailed,
                    "atomics on rank {target} are held up by a member that is lost: {cause}"
                )),
                None => Ok(()),
            }
        })
    }
}
