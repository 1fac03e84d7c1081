//! The windows of one node, and the control messages that their members send each other.
//!
//! None is needed while all goes well and nobody waits long: they wake sleepers, spread word of a failure, turn
//! [latches](super::latch) on, and end a window.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::abandon::AbandonedFence;
use super::control::Slot;
use super::latch::Step;
use super::members::Part;
use super::software::SoftwareRma;
use super::state::{Opening, State};
use crate::active::{HandlerId, Outcome};
use crate::connection::Peer;
use crate::error::error;
use crate::inspect::{Report, Topic};
use crate::memory::Registered;
use crate::node::{Control, Words, Worker};
use crate::portals::service::Service;
use crate::portals::state::Portals;
use crate::portals::{EventKind, EventQueue, Limits, Portal, PortalOptions};
use crate::{Error, ProcessId, Rank, Result};

/// The queue is emptied after every pass, and takes memory only for what it holds.
const EVENTS: usize = 1 << 24;

impl Part {
    /// Where this part of every window is listed, under the window's id.
    pub fn portal(self) -> Portal {
        Portal(self as u16)
    }
}

#[derive(Clone, Copy)]
pub(super) enum ControlKind {
    /// Wake me when my slot differs from this.
    SleepingOn(Slot, bool),
    /// Wake me when you have sent this many signals of fences.
    SleepingInFence(u32),
    /// Look again.
    Wake,
    /// I will signal no more.
    Left,
    /// I have reached this [round](super::rounds) of leaving.
    Leaving(u32),
    /// You are this member. Tell me when you reach this round.
    RoundInquiry(Rank, u32),
    /// No fence can end. Its data says why.
    Fault,
    /// Have you left, or given the window up?
    Inquiry,
    /// I will not complete my access epoch on you.
    AbandonedAccess,
    /// The epoch that this fence opened will not end. Its data says why.
    AbandonedFence(u32),
    Latch(Step),
    /// A member has lost this rank of the job. Its data says why.
    CutOff(Rank),
}

impl ControlKind {
    fn encode(self, window: u64, sender: Rank) -> Words {
        let (kind, argument): (u8, u32) = match self {
            Self::SleepingOn(slot, seen) => (slot as u8, seen.into()),
            Self::SleepingInFence(signals) => (2, signals),
            Self::Wake => (3, 0),
            Self::Left => (4, 0),
            Self::Leaving(round) => (5, round),
            Self::Fault => (6, 0),
            Self::Inquiry => (7, 0),
            Self::AbandonedAccess => (8, 0),
            Self::AbandonedFence(fence) => (9, fence),
            Self::RoundInquiry(member, round) => (10, round << 16 | member.0),
            Self::Latch(step) => (11, step as u32),
            Self::CutOff(rank) => (12, rank.0),
        };
        [window, u64::from(kind) << 32 | u64::from(argument), sender.0.into()]
    }

    /// The control message, its window, and its sender's rank there.
    fn decode([window, word, sender]: Words) -> Option<(Self, u64, Rank)> {
        let argument = word as u32;
        let kind = match word >> 32 {
            0 => Self::SleepingOn(Slot::Post, argument != 0),
            1 => Self::SleepingOn(Slot::Completion, argument != 0),
            2 => Self::SleepingInFence(argument),
            3 => Self::Wake,
            4 => Self::Left,
            5 if argument < u32::BITS => Self::Leaving(argument),
            6 => Self::Fault,
            7 => Self::Inquiry,
            8 => Self::AbandonedAccess,
            9 => Self::AbandonedFence(argument),
            10 => Self::RoundInquiry(Rank(argument & 0xffff), argument >> 16),
            11 => Self::Latch(*Step::ALL.get(argument as usize)?),
            12 => Self::CutOff(Rank(argument)),
            _ => return None,
        };
        Some((kind, window, Rank(sender.try_into().ok()?)))
    }
}

/// What the windows of a node share.
pub(super) struct Desk {
    pub events: EventQueue,
    pub software_rmas: Slab<SoftwareRma>,
    /// Registered memory for results on their way to the caller, while nobody has borrowed it.
    pub bounces: Vec<Registered>,
    /// Where long accumulates are combined, likewise.
    pub copies: Vec<crate::Buffer>,
    /// What is left of forgotten windows whose memory a software RMA was still using.
    closing: Vec<Opening>,
    /// How many times a peer has been lost, or a window given up.
    pub losses: u64,
    /// How many windows this node has begun to make.
    pub begun: u32,
}

pub(super) struct Windows {
    pub states: Slab<State>,
    pub by_id: FxHashMap<u64, usize>,
    pub desk: Desk,
}

impl State {
    /// Sends a control message to a rank of the job, unless it is lost.
    pub fn send(&self, portals: &mut Portals<'_>, to: Rank, kind: ControlKind) {
        if let Some(peer) =
            portals.resolve(to.into()).ok().filter(|&it| portals.connections().failure(it).is_none())
        {
            let cause = match kind {
                ControlKind::Fault => self.fault.as_ref(),
                ControlKind::CutOff(rank) => self.cut_off.get(&rank),
                ControlKind::AbandonedFence(_) => self.abandoned_fence.as_ref().map(|fence| &fence.cause),
                _ => None,
            };
            let text = cause.map(Error::to_string).unwrap_or_default();
            portals.send_control(peer, kind.encode(self.id, self.rank), text.as_bytes());
        }
    }

    /// Ends the window's fences with `cause`, here and, from partner to partner, on every member.
    #[cold]
    pub fn spread_fault(&mut self, portals: &mut Portals<'_>, cause: &Error) {
        if self.fault.is_none() {
            self.fault = Some(cause.clone());
            self.partners.iter().for_each(|&partner| self.send(portals, partner, ControlKind::Fault));
        }
    }

    /// Tells every member, likewise, that one has lost `rank`. Two that have lost only each other cannot release each
    /// other's locks and latches, and nothing else would show that to those who wait there.
    #[cold]
    fn spread_loss(&mut self, portals: &mut Portals<'_>, rank: Rank, cause: &Error) {
        if self.has_member(rank) && !self.cut_off.contains_key(&rank) {
            self.cut_off.insert(rank, cause.clone());
            self.partners.iter().for_each(|&partner| self.send(portals, partner, ControlKind::CutOff(rank)));
        }
    }
}

impl Windows {
    /// Installs the service, unless an earlier window has.
    pub fn install(worker: &mut Worker, processes: Arc<[ProcessId]>) -> Result<()> {
        if worker.has_service::<Self>() {
            return Ok(());
        }
        worker.start_service(Limits::default(), |portals| {
            portals.set_map(processes)?;
            let events = portals.create_event_queue(EVENTS)?;
            for part in [Part::Data, Part::Control] {
                portals.open_portal(Some(part.portal()), None, PortalOptions::empty())?;
            }
            let desk = Desk {
                events,
                software_rmas: Slab::new(),
                bounces: Vec::new(),
                copies: Vec::new(),
                closing: Vec::new(),
                losses: 0,
                begun: 0,
            };
            Ok(Self { states: Slab::new(), by_id: FxHashMap::default(), desk })
        })
    }

    /// Closes a window's memory to everyone, and forgets it.
    pub fn remove(&mut self, portals: &mut Portals<'_>, place: usize) {
        let state = self.states.remove(place);
        self.by_id.remove(&state.id);
        self.desk.closing.extend(state.openings);
        self.desk.closing.retain_mut(|opening| !opening.close(portals));
    }

    fn go_on_leaving(&mut self, portals: &mut Portals<'_>, place: usize) {
        let state = &mut self.states[place];
        state.go_on_leaving(portals);
        if state.is_orphan && state.has_left() {
            self.remove(portals, place);
        }
    }

    fn read_control(&mut self, portals: &mut Portals<'_>, control: &Control, data: &[u8]) -> Option<()> {
        let ((kind, window, sender), in_job) = (ControlKind::decode(control.words)?, control.source);
        let Some(&place) = self.by_id.get(&window) else {
            // A window is forgotten after its last round.
            if let ControlKind::RoundInquiry(us, round) = kind {
                portals.send_control(control.peer, ControlKind::Leaving(round).encode(window, us), &[]);
            }
            return None;
        };
        let state = &mut self.states[place];
        if sender.0 >= state.layout.members {
            return None;
        }
        let has_given_up = state.given_up.is_some();
        let mut put_to_sleep = |state: &mut State, is_signalled| {
            if is_signalled {
                state.send(portals, in_job, ControlKind::Wake);
            } else if state.is_leaving() {
                // It was not connected when we told the others.
                state.send(portals, in_job, ControlKind::Left);
            } else {
                state.sleepers.insert(sender);
            }
        };
        match kind {
            ControlKind::SleepingOn(..) | ControlKind::SleepingInFence(_) | ControlKind::Inquiry
                if has_given_up =>
            {
                state.send(portals, in_job, ControlKind::Left);
            }
            ControlKind::Inquiry if state.is_leaving() => state.send(portals, in_job, ControlKind::Left),
            ControlKind::Inquiry => {}
            ControlKind::AbandonedAccess => state.on_abandoned_access(sender),
            ControlKind::AbandonedFence(opened_by) => {
                state.spread_abandoned_fence(portals, AbandonedFence { opened_by, cause: reported(data) });
            }
            ControlKind::SleepingOn(slot, seen) => {
                let sent = state.slots[slot as usize].sent.contains(sender);
                put_to_sleep(state, sent != seen);
            }
            ControlKind::SleepingInFence(wanted) => {
                let ahead = state.fence_signals.wrapping_sub(wanted).cast_signed();
                put_to_sleep(state, ahead >= 0);
            }
            ControlKind::Latch(step) => state.on_latch_step(portals, sender, step),
            ControlKind::Wake => state.wakes += 1,
            ControlKind::Left => drop(state.left.insert(sender)),
            ControlKind::Leaving(round) => {
                state.on_round_reached(sender, round);
                self.go_on_leaving(portals, place);
            }
            ControlKind::RoundInquiry(_, round) => state.on_round_asked(portals, sender, round),
            ControlKind::Fault => state.spread_fault(portals, &reported(data)),
            ControlKind::CutOff(rank) => state.spread_loss(portals, rank, &reported(data)),
        }
        Some(())
    }
}

/// The error that a control message's data stands for.
fn reported(text: &[u8]) -> Error {
    error!(PeerFailed, "{}", String::from_utf8_lossy(text).replace(char::is_control, ""))
}

impl Service for Windows {
    const ID: HandlerId = HandlerId(3);

    fn explain(&mut self, _: &mut Portals<'_>, report: &mut Report) {
        self.explain_windows(report);
    }

    fn describe_wait(&self, topic: Topic) -> Option<String> {
        let (Topic::Window(place) | Topic::Lock(place)) = topic else { return None };
        self.states.get(place).map(State::describe)
    }

    fn advance(&mut self, portals: &mut Portals<'_>) {
        while let Ok(Some(event)) = portals.take_event(self.desk.events) {
            if matches!(event.kind, EventKind::Ack | EventKind::Reply) {
                self.end_software_rma(portals, &event);
            }
        }
    }

    fn on_done(&mut self, portals: &mut Portals<'_>, _: Peer, token: u64, outcome: Outcome) {
        portals.end_transit(token, outcome);
        self.desk.closing.retain_mut(|opening| !opening.close(portals));
    }

    fn on_control(&mut self, portals: &mut Portals<'_>, control: &Control, data: &[u8]) {
        self.read_control(portals, control, data);
    }

    fn on_alarm(&mut self, portals: &mut Portals<'_>) {
        self.states.iter_mut().for_each(|(_, state)| state.review_latching(portals));
    }

    fn on_peer_failure(&mut self, portals: &mut Portals<'_>, peer: Peer, cause: &Error) {
        self.desk.losses += 1;
        if let Some(rank) =
            portals.connections().rank_of(peer).filter(|_| portals.connections().has_failed(peer))
        {
            self.states.iter_mut().for_each(|(_, state)| state.spread_loss(portals, rank, cause));
        }
        let leaving = self.states.iter().filter(|(_, state)| state.is_leaving());
        for place in leaving.map(|(place, _)| place).collect::<Vec<_>>() {
            self.go_on_leaving(portals, place);
        }
    }
}
