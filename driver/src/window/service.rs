//! The windows of one node, and the notes that their members send each other.
//!
//! A note is an empty put. None is needed while all goes well and nobody waits long: they wake
//! sleepers, spread word of a failure, and end a window.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::control::Slot;
use super::errand::Errand;
use super::members::Part;
use super::state::State;
use crate::error::error;
use crate::fabric::Registered;
use crate::inspect::{Report, Topic};
use crate::portals::engine::{Engine, Resident, Service};
use crate::portals::state::Portals;
use crate::portals::transfer::Request;
use crate::portals::{
    Address, DescriptorHandle, Event, EventKind, EventQueue, Limits, MatchEntry, MemoryDescriptor, Portal,
    PortalOptions, Transfer,
};
use crate::{Buffer, Error, ProcessId, Rank, Result};

const NOTES: Portal = Portal(2);

/// Room for the words of a failure.
const CAUSE: usize = 384;

/// The queue is emptied after every pass, and takes memory only for what it holds.
const EVENTS: usize = 1 << 24;

impl Part {
    /// Where this part of every window is listed, under the window's id.
    pub fn portal(self) -> Portal {
        Portal(self as u16)
    }
}

#[derive(Clone, Copy)]
pub(super) enum Note {
    /// Wake me when my slot differs from this.
    SleepingOn(Slot, bool),
    /// Wake me when you have sent this many signals of fences.
    SleepingInFence(u32),
    /// Look again.
    Wake,
    /// I will signal no more.
    Left,
    /// One round of leaving.
    Leaving(u32),
    /// No fence can end. The payload says why.
    Fault,
    /// Have you given the window up?
    Inquiry,
}

impl Note {
    fn encode(self, sender: Rank) -> u64 {
        let (kind, argument): (u8, u32) = match self {
            Self::SleepingOn(slot, seen) => (slot as u8, seen.into()),
            Self::SleepingInFence(signals) => (2, signals),
            Self::Wake => (3, 0),
            Self::Left => (4, 0),
            Self::Leaving(round) => (5, round),
            Self::Fault => (6, 0),
            Self::Inquiry => (7, 0),
        };
        u64::from(kind) << 48 | u64::from(sender.0) << 32 | u64::from(argument)
    }

    fn decode(word: u64) -> Option<(Self, Rank)> {
        let argument = word as u32;
        let note = match word >> 48 {
            0 => Self::SleepingOn(Slot::Post, argument != 0),
            1 => Self::SleepingOn(Slot::Completion, argument != 0),
            2 => Self::SleepingInFence(argument),
            3 => Self::Wake,
            4 => Self::Left,
            5 if argument < u32::BITS => Self::Leaving(argument),
            6 => Self::Fault,
            7 => Self::Inquiry,
            _ => return None,
        };
        Some((note, Rank(((word >> 32) as u16).into())))
    }
}

/// What the windows of a node share.
pub(super) struct Desk {
    pub events: EventQueue,
    pub errands: Slab<Errand>,
    /// Registered memory for results on their way to the caller, while nobody has borrowed it.
    pub bounces: Vec<Registered>,
    /// How many times a peer has been lost, or a window given up.
    pub losses: u64,
    /// How many windows this node has begun to make.
    pub begun: u32,
    outbox: (Buffer, DescriptorHandle),
    inbox: Buffer,
}

pub(super) struct Windows {
    pub states: Slab<State>,
    pub by_id: FxHashMap<u64, usize>,
    pub desk: Desk,
}

impl Desk {
    /// Sends a note to a rank of the job, unless it is lost.
    pub fn send(&self, portals: &mut Portals<'_>, state: &State, to: Rank, note: Note) {
        if portals.resolve(to.into()).is_ok_and(|peer| portals.fabric.failure(peer).is_none()) {
            let length = if let Note::Fault = note { CAUSE } else { 0 };
            let transfer = Transfer::new(self.outbox.1, length, to, NOTES).matching(state.id);
            let sent = portals.issue(&transfer.header_data(note.encode(state.rank)), Request::Put);
            sent.expect("the descriptor and the rank are known");
        }
    }

    /// Ends the window's fences with `cause`, here and, from partner to partner, on every member.
    #[cold]
    pub fn spread_fault(&self, portals: &mut Portals<'_>, state: &mut State, cause: &Error) {
        if state.fault.is_none() {
            state.fault = Some(cause.clone());
            let mut words = cause.to_string().into_bytes();
            words.resize(CAUSE, 0);
            self.outbox.0.copy_in(0, &words);
            state.partners.iter().for_each(|&partner| self.send(portals, state, partner, Note::Fault));
        }
    }
}

impl Windows {
    /// Installs the service, unless an earlier window has.
    pub fn install(engine: &mut Engine, processes: Arc<[ProcessId]>) -> Result<()> {
        if engine.is_installed::<Self>() {
            return Ok(());
        }
        engine.install(Limits::default(), |portals| {
            portals.set_map(processes)?;
            let events = portals.create_event_queue(EVENTS)?;
            for part in [Part::Data, Part::Control] {
                portals.open_portal(Some(part.portal()), None, PortalOptions::empty())?;
            }
            let (inbox, outbox) = (Buffer::zeroed(CAUSE)?, Buffer::zeroed(CAUSE)?);
            portals.open_portal(Some(NOTES), Some(events), PortalOptions::empty())?;
            portals.append(NOTES, MatchEntry::new(&inbox).matching(0, u64::MAX))?;
            let descriptor = portals.bind(MemoryDescriptor::new(&outbox))?;
            let desk = Desk {
                events,
                errands: Slab::new(),
                bounces: Vec::new(),
                losses: 0,
                begun: 0,
                outbox: (outbox, descriptor),
                inbox,
            };
            Ok(Self { states: Slab::new(), by_id: FxHashMap::default(), desk })
        })
    }

    /// Closes a window's memory to everyone, and forgets it.
    pub fn remove(&mut self, portals: &mut Portals<'_>, place: usize) {
        let mut state = self.states.remove(place);
        self.by_id.remove(&state.id);
        for opening in &mut state.openings {
            opening.close(portals);
        }
    }

    fn read_note(&mut self, portals: &mut Portals<'_>, event: &Event) -> Option<()> {
        let ((note, sender), Address::Rank(in_job)) = (Note::decode(event.header_data)?, event.peer) else {
            return None;
        };
        let place = *self.by_id.get(&event.match_bits)?;
        let (state, desk) = (&mut self.states[place], &self.desk);
        if sender.0 >= state.layout.members {
            return None;
        }
        let has_given_up = state.given_up.is_some();
        let mut put_to_sleep = |state: &mut State, is_signalled| {
            if is_signalled {
                desk.send(portals, state, in_job, Note::Wake);
            } else if state.is_leaving() {
                // It was not connected when we told the others.
                desk.send(portals, state, in_job, Note::Left);
            } else {
                state.sleepers.insert(sender);
            }
        };
        match note {
            Note::SleepingOn(..) | Note::SleepingInFence(_) | Note::Inquiry if has_given_up => {
                desk.send(portals, state, in_job, Note::Left);
            }
            Note::Inquiry => {}
            Note::SleepingOn(slot, seen) => {
                let sent = state.slots[slot as usize].sent.contains(sender);
                put_to_sleep(state, sent != seen);
            }
            Note::SleepingInFence(wanted) => {
                let ahead = state.fence_signals.wrapping_sub(wanted).cast_signed();
                put_to_sleep(state, ahead >= 0);
            }
            Note::Wake => state.wakes += 1,
            Note::Left => drop(state.left.insert(sender)),
            Note::Leaving(round) => {
                state.leaves_heard |= 1 << round;
                state.go_on_leaving(desk, portals);
                if state.is_orphan && state.has_left() {
                    self.remove(portals, place);
                }
            }
            Note::Fault => {
                let words = String::from_utf8_lossy(&desk.inbox.to_vec()).replace(char::is_control, "");
                desk.spread_fault(portals, state, &error!(PeerFailed, "{words}"));
            }
        }
        Some(())
    }
}

impl Service for Windows {
    fn explain(&mut self, _: &mut Portals<'_>, report: &mut Report) {
        self.explain_windows(report);
    }

    fn describe_wait(&self, topic: Topic) -> Option<String> {
        let (Topic::Window(place) | Topic::Lock(place)) = topic else { return None };
        self.states.get(place).map(State::describe)
    }

    fn advance(&mut self, portals: &mut Portals<'_>) {
        while let Ok(Some(event)) = portals.take_event(self.desk.events) {
            match event.kind {
                EventKind::Put if event.failure.is_none() => drop(self.read_note(portals, &event)),
                EventKind::Ack | EventKind::Reply => self.end_errand(portals, &event),
                _ => {}
            }
        }
    }

    fn peer_lost(&mut self, _: &mut Portals<'_>, _: ProcessId, _: &Error) {
        self.desk.losses += 1;
    }
}

impl Resident for Windows {
    const PLACE: usize = 3;
}
