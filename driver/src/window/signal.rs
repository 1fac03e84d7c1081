//! Signalling a member through its control memory, and waiting for signals.
//!
//! A signal raises no completion, so it wakes nobody. A waiter looks at its memory after naps that
//! grow. Once they are long it tells the first member that it misses, which then sends a control message with
//! its next signal. The control message only makes the wait end sooner: the naps alone make it end.
//!
//! ```text
//! waiter                                  sender
//!   look, nap, look, nap ...
//!   note: sleeping ─────────────────────────▶
//!   ◀═══════════════════════════════ fetch-add
//!   ◀────────────────────────────── note: wake
//! ```

use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use portcullis_verbs::Operation as Verb;

use super::control::{RankSet, Slot, fence_counter, ranks_in};
use super::members::{Method, Part};
use super::service::ControlKind;
use super::software::Task;
use super::transfer::{Busy, Place};
use super::{Context, Window};
use crate::inspect::Topic;
use crate::portals::{Datatype, Operation};
use crate::transport::rc::{Local, Work};
use crate::{Buffer, Error, Rank, Result};

const FIRST_NAP: Duration = Duration::from_micros(2);

/// From a nap of this length on, the waiter asks to be woken, and watches for lost members.
const LONG_NAP: Duration = Duration::from_millis(1);

const LONGEST_NAP: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Awaited {
    /// From the targets of start.
    Posts,
    /// From the origins of the exposure.
    Completions,
    /// One round of the latest fence.
    Fence(u32),
    /// The last round of leaving.
    Leaving,
}

impl Context<'_, '_> {
    /// Adds to a word of a member's control memory. Through the adapter it follows all that was
    /// started on that queue pair; anything else must be [drained](Window::is_unordered) first.
    fn signal(&mut self, target: Rank, offset: usize, addend: u64) -> Result<()> {
        let (window, place) = (self.window, Place::control(target, offset));
        match window.method(Part::Control) {
            Method::Processor => {
                self.check_alive(target)?;
                window.mapped(place).word(offset).fetch_add(addend, Release);
            }
            Method::Adapter => {
                let operation = Verb::FetchAdd(window.members.remote(target, Part::Control, offset), addend);
                self.start_work(target, Work { operation, local: Local::Result(None), fenced: true })?;
            }
            Method::Portals => {
                let task = Task::Atomic(Operation::Sum, Datatype::U64);
                self.start_software_rma(place, &Buffer::from_slice(&[addend])?, task)?;
            }
        }
        self.wake_if_asleep(target);
        Ok(())
    }

    #[inline]
    fn wake_if_asleep(&mut self, member: Rank) {
        if !self.state.sleepers.is_empty() && self.state.sleepers.remove(&member) {
            self.tell(member, ControlKind::Wake);
        }
    }

    pub(super) fn tell(&mut self, member: Rank, kind: ControlKind) {
        self.state.send(self.portals, self.in_job(member), kind);
    }

    /// Flips our slot at a member. We know how it stands, so an addition does it with no carry.
    #[inline]
    pub(super) fn flip(&mut self, slot: Slot, target: Rank) -> Result<()> {
        let (index, bit) = RankSet::locate(self.state.rank);
        let rises = self.state.slots[slot as usize].sent.flip(target);
        if !self.state.has_byte_slots {
            return self.signal(target, slot.word(index), if rises { bit } else { bit.wrapping_neg() });
        }
        self.check_alive(target)?;
        let place = Place::control(target, slot.word(0) + self.state.rank.0 as usize);
        self.window.mapped(place).byte(place.offset).store(rises.into(), Release);
        self.wake_if_asleep(target);
        Ok(())
    }

    /// Tells our partner in a round of the latest fence that we have got this far.
    #[inline]
    pub(super) fn signal_fence(&mut self, round: u32) -> Result<()> {
        let (partner, _) = self.state.layout.partners(self.state.rank, round);
        self.state.fence_signals = self.state.fence_signals.wrapping_add(1);
        if self.window.method(Part::Control) != Method::Processor {
            return self.signal(partner, fence_counter(round), 1);
        }
        // The counter has one writer, and a store does not stall it as an addition would.
        let place = Place::control(partner, fence_counter(round));
        self.window.mapped(place).word(place.offset).store(self.state.fences, Release);
        self.wake_if_asleep(partner);
        Ok(())
    }

    /// Hands the adapter what a burst has held back.
    #[inline]
    pub(super) fn ring_doorbells(&mut self) {
        if self.window.is_registered {
            self.portals.connections().transports.flush();
        }
    }

    #[inline]
    fn senders(&self, awaited: Awaited) -> (Slot, &RankSet) {
        match awaited {
            Awaited::Posts => (Slot::Post, &self.window.targets),
            _ => (Slot::Completion, &self.state.origins),
        }
    }

    #[inline(always)]
    pub(super) fn has_come(&self, awaited: Awaited) -> bool {
        match awaited {
            Awaited::Posts | Awaited::Completions => {
                let (slot, senders) = self.senders(awaited);
                let has_come = |index| self.state.unsignalled_in(slot, senders, index) == 0;
                has_come(0) && (1..senders.width()).all(has_come)
            }
            Awaited::Fence(round) => {
                self.state.control.word(fence_counter(round)).load(Acquire) >= self.state.fences
            }
            Awaited::Leaving => self.state.has_left(),
        }
    }

    fn missing(&self, awaited: Awaited) -> Vec<Rank> {
        match awaited {
            _ if self.has_come(awaited) => Vec::new(),
            Awaited::Fence(round) => vec![self.state.layout.partners(self.state.rank, round).1],
            Awaited::Leaving => self.state.awaited_in_leaving().into_iter().collect(),
            Awaited::Posts | Awaited::Completions => {
                let (slot, senders) = self.senders(awaited);
                ranks_in(self.state.unsignalled(slot, senders)).collect()
            }
        }
    }

    /// Why something will never come, if that is known.
    pub(super) fn obstacle(&mut self, awaited: Awaited) -> Option<Error> {
        if awaited == Awaited::Leaving {
            // The service watches the members, and gets round those that have ended.
            return self.state.fault.clone().filter(|_| !self.has_come(awaited));
        }
        let is_fence = matches!(awaited, Awaited::Fence(_));
        // A member's last signal has landed by the time that we know it to be gone.
        let lost = self.missing(awaited).into_iter().find_map(|member| self.watch(member).err());
        let abandoned = self.state.fence_obstacle().filter(|_| is_fence);
        abandoned
            .or(lost)
            .or_else(|| self.state.fault.clone().filter(|_| is_fence))
            .filter(|_| !self.has_come(awaited))
    }

    /// The error of a wait that has reached the window's time-out, unless it is over after all.
    fn lateness(&self, awaited: Awaited) -> Result<()> {
        let what = match awaited {
            Awaited::Posts => "the post of",
            Awaited::Completions => "the completion of",
            Awaited::Fence(_) => "word of the fence from",
            Awaited::Leaving => "word of the window's end from",
        };
        self.missing(awaited).first().map_or(Ok(()), |&member| Err(self.timed_out(what, Some(member))))
    }

    fn ask_to_be_woken(&mut self, awaited: Awaited) {
        let missing = self.missing(awaited);
        let Some(&member) = missing.first() else { return };
        self.state.waiting = Some((awaited, missing));
        let kind = match awaited {
            Awaited::Leaving => return,
            // It is as many signals into the fence as we are.
            Awaited::Fence(_) => ControlKind::SleepingInFence(self.state.fence_signals),
            Awaited::Posts | Awaited::Completions => {
                let slot = self.senders(awaited).0;
                ControlKind::SleepingOn(slot, self.state.slots[slot as usize].seen.contains(member))
            }
        };
        self.tell(member, kind);
    }
}

impl Window {
    /// Whether a signal to a target could overtake what is in flight to it.
    #[inline]
    pub(super) fn is_unordered(&self, busy: &Busy) -> bool {
        busy.software_rmas > 0 || busy.failure.is_some() || self.method(Part::Control) != Method::Adapter
    }

    /// Waits for signals, and then lets `then` go on with the worker still in hand.
    #[inline(always)]
    pub(super) fn await_signals<T>(
        &self,
        awaited: Awaited,
        then: impl Fn(&mut Context<'_, '_>) -> T,
    ) -> Result<T> {
        let ready = |context: &mut Context<'_, '_>| context.has_come(awaited).then(|| then(context));
        match self.group.node().runner().wait(Some(FIRST_NAP), |worker| self.within(worker, ready))? {
            Some(value) => Ok(value),
            None => {
                let outcome = self.await_slowly(awaited);
                self.with(|context| {
                    context.state.waiting = None;
                    outcome.map(|()| then(context))
                })
            }
        }
    }

    #[inline(never)]
    fn await_slowly(&self, awaited: Awaited) -> Result<()> {
        let (runner, mut nap, deadline) = (self.group.node().runner(), FIRST_NAP, self.deadline());
        // What might end a long nap, as it stood when last looked at.
        let omens = |context: &Context<'_, '_>| {
            let state = &context.state;
            (state.wakes, context.desk.losses, state.left.len(), state.fault.is_some())
        };
        loop {
            let was_short = nap < LONG_NAP;
            nap = (nap * if was_short { 2 } else { 4 }).min(LONGEST_NAP);
            let mut before = None;
            if nap >= LONG_NAP {
                before = Some(self.with(|context| {
                    context.obstacle(awaited).map_or(Ok(()), Err)?;
                    if was_short {
                        context.ask_to_be_woken(awaited);
                    }
                    Result::<_>::Ok(omens(context))
                })?);
            }
            let Some(length) = self.cut_short(nap, deadline) else {
                return self.with(|context| context.lateness(awaited));
            };
            let topic = || Topic::Window(self.place);
            let has_come = runner.wait_on(topic, Some(length), |worker| {
                self.within(worker, |context| {
                    let has_come = context.has_come(awaited);
                    (has_come || before.is_some_and(|before| before != omens(context))).then_some(has_come)
                })
            })?;
            match has_come {
                Some(true) => return Ok(()),
                // The control message may have overtaken its signal.
                Some(false) => nap = FIRST_NAP,
                None => {}
            }
        }
    }
}
