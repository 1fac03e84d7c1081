//! Job-wide recovery from an overrun, on a binary tree of triggered puts.
//!
//! ```text
//! any rank            root                    every rank
//!   overrun, or a
//!   send refused
//!   raise(epoch) ───▶ takes the first only
//!                     alarm ═══ down ═══▶       halts tentative sends, and awaits their acks
//!                           ◀═══ up ═════       fan-in
//!                     release ═ down ═══▶       takes messages again, backs off, replays in order
//! ```
//!
//! Every threshold is a multiple of the epoch, and no counter is ever reset. The order of messages
//! does not rest on the barrier: a receiver refuses a sender until that one starts its replay. So a
//! rank may stop waiting for a barrier that a lost or stopped rank holds up, and replay alone.

use std::time::Duration;

use portcullis_topology::Tree;

use super::service::{Messages, sure};
use super::wire::RECOVERY;
use crate::portals::state::Portals;
use crate::portals::transfer::Request;
use crate::portals::{
    Action, Count, Counter, DescriptorHandle, EntryOptions, MatchEntry, MemoryDescriptor, PortalOptions,
    Transfer,
};
use crate::{Buffer, Rank, Result};

/// The match bits of each step. Those of a raise also hold its epoch.
const ALARM: u64 = 0;
const FAN_IN: u64 = 1;
const RELEASE: u64 = 2;
const RAISE: u64 = 1 << 63;

/// How long a rank waits for the others before it replays alone.
const LONGEST_HALT: Duration = Duration::from_millis(500);

/// A halt is close to the one before if that ended no longer ago than this.
const CLOSE: Duration = Duration::from_millis(20);

const FIRST_BACK_OFF: Duration = Duration::from_micros(4);
const LONGEST_BACK_OFF: Duration = Duration::from_micros(512);

/// The limit for a rank of whose sends none has been accepted since the last halt, and some refused.
const LONGEST_VAIN_BACK_OFF: Duration = Duration::from_millis(16);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Running,
    Raised,
    Draining,
    InBarrier,
}

pub(super) struct Recovery {
    parent: Option<u32>,
    children: Vec<u32>,
    nothing: DescriptorHandle,
    /// Alarms, which at the root are first raises; arrivals at the barrier; and releases.
    alarms: Counter,
    arrivals: Counter,
    releases: Counter,
    /// The recovery that is under way or comes next, from 1.
    epoch: u64,
    phase: Phase,
    /// While tentative sends are halted, when they go on at the latest.
    resume_at: Option<Duration>,
    resumed_at: Option<Duration>,
    back_off: Duration,
    had_acceptance: bool,
    had_refusal: bool,
    /// Whether a rank is lost, so that no barrier can end.
    is_alone: bool,
}

impl Recovery {
    pub(super) fn new(portals: &mut Portals<'_>, rank: u32, size: u32) -> Result<Self> {
        portals.open_portal(Some(RECOVERY), None, PortalOptions::empty())?;
        let nothing = portals.bind(MemoryDescriptor::new(&Buffer::empty()))?;
        let mut count = |bits| {
            let counter = portals.create_counter()?;
            let entry = MatchEntry::new(&Buffer::empty()).matching(bits, 0).counting(counter);
            portals.append(RECOVERY, entry).map(|_| counter)
        };
        let tree = Tree::new(size, 2);
        let recovery = Self {
            parent: tree.parent(rank),
            children: tree.children(rank).collect(),
            nothing,
            alarms: count(ALARM)?,
            arrivals: count(FAN_IN)?,
            releases: count(RELEASE)?,
            epoch: 1,
            phase: Phase::Running,
            resume_at: None,
            resumed_at: None,
            back_off: Duration::ZERO,
            had_acceptance: false,
            had_refusal: false,
            is_alone: false,
        };
        recovery.arm_alarm(portals, 1).map(|()| recovery)
    }

    pub(super) fn is_halted(&self) -> bool {
        self.resume_at.is_some()
    }

    pub(super) fn note_acceptance(&mut self) {
        self.had_acceptance = true;
    }

    pub(super) fn note_refusal(&mut self) {
        self.had_refusal = true;
    }

    /// A line on the recovery that is under way, if one is.
    pub(super) fn describe(&self) -> Option<String> {
        let state = match self.phase {
            Phase::Running => return None,
            Phase::Raised => "has raised the alarm",
            Phase::Draining => "awaits the acks of its sends",
            Phase::InBarrier => "awaits the other ranks",
        };
        Some(format!("in recovery {}, this rank {state}", self.epoch))
    }

    fn put(&self, rank: u32, bits: u64) -> Transfer {
        Transfer::new(self.nothing, 0, Rank(rank), RECOVERY).matching(bits)
    }

    fn pass_down(&self, portals: &mut Portals<'_>, counter: Counter, epoch: u64, bits: u64) -> Result<()> {
        self.children
            .iter()
            .try_for_each(|&child| portals.trigger(counter, epoch, Action::Put(self.put(child, bits))))
    }

    /// At the root, one entry takes one raise of the epoch. The others, and late ones, match nothing.
    fn arm_alarm(&self, portals: &mut Portals<'_>, epoch: u64) -> Result<()> {
        if self.parent.is_none() {
            let entry = MatchEntry::new(&Buffer::empty()).matching(RAISE | epoch, 0).counting(self.alarms);
            portals.append(RECOVERY, entry.with(EntryOptions::USE_ONCE | EntryOptions::NO_UNLINK_EVENTS))?;
        }
        self.pass_down(portals, self.alarms, epoch, ALARM)
    }

    fn arm_barrier(&self, portals: &mut Portals<'_>) -> Result<()> {
        let action = match self.parent {
            Some(parent) => Action::Put(self.put(parent, FAN_IN)),
            None => Action::Increment(self.releases, Count::successes(1)),
        };
        portals.trigger(self.arrivals, self.epoch * (self.children.len() as u64 + 1), action)?;
        self.pass_down(portals, self.releases, self.epoch, RELEASE)
    }

    fn has_reached(&self, portals: &Portals<'_>, counter: Counter) -> bool {
        portals.count(counter).is_ok_and(|count| count.success >= self.epoch)
    }

    /// Sets the back-off of a halt that starts now.
    fn choose_back_off(&mut self, now: Duration) {
        let was_vain = std::mem::take(&mut self.had_refusal) & !std::mem::take(&mut self.had_acceptance);
        let longest = if was_vain { LONGEST_VAIN_BACK_OFF } else { LONGEST_BACK_OFF };
        let is_close = self.resumed_at.is_some_and(|resumed| now - resumed <= CLOSE);
        self.back_off =
            if is_close { (self.back_off * 2).clamp(FIRST_BACK_OFF, longest) } else { Duration::ZERO };
    }
}

impl Messages {
    /// This rank is overrun, or another has refused a send of ours.
    pub(super) fn raise_alarm(&mut self, portals: &mut Portals<'_>) {
        let starts_one = self.recovery.phase == Phase::Running && !self.recovery.is_alone;
        // A rank that is overrun again while it backs off would never get its turn to replay.
        if starts_one && self.recovery.is_halted() {
            self.resume(portals);
        }
        let recovery = &mut self.recovery;
        if starts_one {
            recovery.phase = Phase::Raised;
            let raise = recovery.put(0, RAISE | recovery.epoch);
            sure(portals, |portals| portals.issue(&raise, Request::Put));
            self.halt(portals, true);
        } else if !recovery.is_halted() {
            self.halt(portals, false);
        }
    }

    /// Stops tentative sends: until the others are done if it is `together`, and else for a back-off.
    fn halt(&mut self, portals: &mut Portals<'_>, together: bool) {
        let (recovery, now) = (&mut self.recovery, portals.core.now());
        if !recovery.is_halted() {
            recovery.choose_back_off(now);
            self.statistics.back_off = recovery.back_off;
        }
        let pause = if together && !recovery.is_alone { LONGEST_HALT } else { recovery.back_off };
        recovery.resume_at = Some(now + pause);
        portals.set_alarm(now + pause);
    }

    /// Catches up with the counters, which the triggers have moved on their own.
    pub(super) fn review_recovery(&mut self, portals: &mut Portals<'_>) {
        if self.recovery.phase == Phase::InBarrier
            && self.recovery.has_reached(portals, self.recovery.releases)
        {
            self.end_recovery(portals);
        }
        let Recovery { phase, alarms, .. } = self.recovery;
        if matches!(phase, Phase::Running | Phase::Raised) && self.recovery.has_reached(portals, alarms) {
            // Every rank replays in every epoch, or one that backs off longer than the rest would starve.
            if phase == Phase::Running && self.recovery.is_halted() {
                self.resume(portals);
            }
            let recovery = &mut self.recovery;
            recovery.phase = Phase::Draining;
            sure(portals, |portals| recovery.arm_alarm(portals, recovery.epoch + 1));
            sure(portals, |portals| recovery.arm_barrier(portals));
            self.halt(portals, true);
            self.join_barrier_if_drained(portals);
        }
    }

    pub(super) fn join_barrier_if_drained(&mut self, portals: &mut Portals<'_>) {
        if self.recovery.phase == Phase::Draining && self.slots.taken == 0 {
            self.recovery.phase = Phase::InBarrier;
            sure(portals, |portals| portals.increment(self.recovery.arrivals, Count::successes(1)));
            self.review_recovery(portals);
        }
    }

    fn end_recovery(&mut self, portals: &mut Portals<'_>) {
        self.recovery.phase = Phase::Running;
        self.recovery.epoch += 1;
        self.statistics.recoveries += 1;
        tracing::debug!("recovery {} is over", self.statistics.recoveries);
        self.overflow.is_overrun = false;
        if self.recovery.back_off.is_zero() {
            self.resume(portals);
        } else if self.recovery.is_halted() {
            self.halt(portals, false);
        }
    }

    pub(super) fn resume_if_due(&mut self, portals: &mut Portals<'_>, now: Duration) {
        match self.recovery.resume_at {
            Some(due) if due <= now => self.resume(portals),
            Some(due) => portals.set_alarm(due),
            None => {}
        }
    }

    fn resume(&mut self, portals: &mut Portals<'_>) {
        (self.recovery.resume_at, self.recovery.resumed_at) = (None, Some(portals.core.now()));
        self.hand_out_slots(portals);
    }

    /// A rank is lost. From now on, each pair recovers by itself.
    pub(super) fn recover_alone(&mut self, portals: &mut Portals<'_>) {
        if !std::mem::replace(&mut self.recovery.is_alone, true) && self.recovery.is_halted() {
            self.halt(portals, false);
        }
    }
}
