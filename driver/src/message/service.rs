//! The state of the message layer, and the dispatch of what happens to it.

use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::closing::Closing;
use super::dropping::Orphans;
use super::operations::Operations;
pub(super) use super::operations::{Key, Operation, Summary};
use super::overflow::Overflow;
use super::peers::{Lane, Pair};
use super::reading::Read;
use super::recovery::Recovery;
use super::scope::Loan;
use super::sending::Slots;
use super::sources::Context;
use super::stall::Watch;
use super::unreceived::Store;
use super::wire::{ControlKind, MESSAGES};
use super::{Options, Statistics};
use crate::active::{Body, HandlerId, Outcome, Token};
use crate::connection::Peer;
use crate::inspect::{Report, Topic};
use crate::node::Control;
use crate::portals::PortalOptions;
use crate::portals::service::Service;
use crate::portals::state::Portals;
use crate::portals::wire::Message;
use crate::{Error, ProcessId, Rank, Result};

/// What a token stands for. Its kind is in the high half, and a key in the low one.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    /// A transit of the interface, which takes the kind of a matching, logical interface.
    Transit = 0,
    /// A copy of an eager message whose send has ended.
    Copy = 1,
    Send = 2,
    Read = 3,
}

impl Purpose {
    pub(super) fn token(self, key: usize) -> Token {
        Token { handler: Messages::ID, id: (self as u64) << 32 | key as u64 }
    }
}

pub(super) struct Messages {
    pub options: Options,
    pub rank: u32,
    pub processes: Arc<[ProcessId]>,
    pub longest_eager: usize,
    /// Credit goes back once this much is owed.
    pub credit_batch: usize,
    /// How long a pair stands still before it is looked into.
    pub timeout: Duration,
    pub operations: Operations,
    /// How many messages have arrived.
    pub arrivals: u64,
    pub unreceived: Store,
    /// The whole of each message that was truncated, by its sequence, in case its receive is dropped.
    pub overlong: FxHashMap<u64, Vec<u8>>,
    pub overflow: Overflow,
    pub reads: Slab<Read>,
    pub orphans: Orphans,
    pub loans: FxHashMap<Key, Loan>,
    pub closing: Closing,
    pub lanes: Vec<Lane>,
    pub pairs: FxHashMap<u32, Pair>,
    pub contexts: FxHashMap<u32, Context>,
    pub next_context: u32,
    pub slots: Slots,
    pub recovery: Recovery,
    pub watch: Watch,
    pub statistics: Statistics,
}

impl Messages {
    pub(super) fn new(portals: &mut Portals<'_>, options: Options) -> Result<Self> {
        let (rank, processes) =
            (portals.core.membership.own().0, Arc::clone(portals.core.membership.processes()));
        portals.set_map(Arc::clone(&processes))?;
        portals.open_portal(Some(MESSAGES), None, PortalOptions::empty())?;
        let share = options.share(processes.len());
        Ok(Self {
            options,
            rank,
            longest_eager: options.longest_eager(),
            credit_batch: (share / 4).max(1),
            timeout: portals.core.timeout(),
            operations: Operations::default(),
            arrivals: 0,
            unreceived: Store::default(),
            overlong: FxHashMap::default(),
            overflow: Overflow::default(),
            reads: Slab::new(),
            orphans: Orphans::default(),
            loans: FxHashMap::default(),
            closing: Closing::default(),
            lanes: vec![Lane::new(share); processes.len()],
            pairs: FxHashMap::default(),
            contexts: FxHashMap::default(),
            next_context: 0,
            slots: Slots::default(),
            recovery: Recovery::new(portals, rank, processes.len() as u32)?,
            watch: Watch::default(),
            statistics: Statistics::default(),
            processes,
        })
    }

    #[inline(never)]
    pub(super) fn tell(&mut self, portals: &mut Portals<'_>, rank: u32, kind: ControlKind, argument: u64) {
        if self.reach(portals, rank).is_ok() {
            portals.send_control(self.lanes[rank as usize].peer, [kind as u64, argument, 0], &[]);
        }
    }
}

/// Takes a step that no limit should refuse. If one does, the protocol cannot go on, and no wait may hang.
pub(super) fn sure(portals: &mut Portals<'_>, step: impl FnOnce(&mut Portals<'_>) -> Result<()>) {
    if let Err(cause) = step(portals) {
        portals.core.abort(cause);
    }
}

impl Service for Messages {
    const ID: HandlerId = HandlerId(4);

    /// Only a recovery counts anything.
    fn advance(&mut self, portals: &mut Portals<'_>) {
        self.review_recovery(portals);
    }

    #[inline(always)]
    fn on_message(&mut self, portals: &mut Portals<'_>, peer: Peer, message: &Message, payload: &[u8]) {
        if message.portal == MESSAGES.0 {
            self.on_whole(portals, peer, message, payload);
        } else {
            crate::hint::cold_path();
            portals.reborrow().on_message_out_of_line(peer, message, payload);
        }
    }

    fn on_long_message(&mut self, portals: &mut Portals<'_>, message: &Message, body: Body, start: &[u8]) {
        match body {
            Body::Rendezvous(rendezvous) if message.portal == MESSAGES.0 => {
                self.on_arrival(portals, rendezvous.peer(), message, start, Some(rendezvous));
            }
            _ => portals.connections().lose(body.peer(), "it sent a message that makes no sense"),
        }
    }

    fn on_done(&mut self, portals: &mut Portals<'_>, peer: Peer, token: u64, outcome: Outcome) {
        let key = token as u32 as usize;
        match [Purpose::Transit, Purpose::Copy, Purpose::Send, Purpose::Read][(token >> 32) as usize] {
            Purpose::Transit => portals.end_transit(token, outcome),
            Purpose::Copy if outcome == Outcome::Lost => portals.core.note_lost_to(peer),
            Purpose::Copy => {}
            Purpose::Send => self.on_answer(portals, key, outcome),
            Purpose::Read => self.on_read_ended(portals, key, outcome),
        }
    }

    fn on_control(&mut self, portals: &mut Portals<'_>, control: &Control, _: &[u8]) {
        let &Control { peer, source: Rank(rank), words: [kind, argument, _] } = control;
        match ControlKind::from_word(kind).filter(|_| (rank as usize) < self.lanes.len()) {
            Some(ControlKind::Credit) => self.credited(portals, rank, argument),
            Some(ControlKind::Accepted) => self.acknowledged(portals, rank, argument, true),
            Some(ControlKind::Refused) => self.acknowledged(portals, rank, argument, false),
            Some(ControlKind::Cancel) => self.forget_message(portals, rank, argument),
            Some(ControlKind::Question) => self.answer_question(portals, rank),
            Some(ControlKind::Answer) => self.take_answer(portals, rank, argument),
            Some(ControlKind::Stalled) => self.hear_of_stall(rank),
            Some(ControlKind::Leaving) => self.on_leaving(portals, rank),
            None => portals.connections().lose(peer, "it sent a control message that makes no sense"),
        }
    }

    /// Each part does what is due, and asks for its next alarm.
    fn on_alarm(&mut self, portals: &mut Portals<'_>) {
        let now = portals.core.now();
        self.resume_if_due(portals, now);
        self.look_round_if_due(portals, now);
    }

    fn on_peer_failure(&mut self, portals: &mut Portals<'_>, peer: Peer, cause: &Error) {
        if let Some(Rank(rank)) = portals.core.membership.rank_of(portals.core.active.connections.id_of(peer))
        {
            self.on_rank_lost(portals, rank, cause);
        }
    }

    fn wind_down(&mut self, portals: &mut Portals<'_>) -> bool {
        self.close(portals)
    }

    fn explain(&mut self, portals: &mut Portals<'_>, report: &mut Report) {
        self.explain_messages(portals, report);
    }

    fn describe_wait(&self, topic: Topic) -> Option<String> {
        self.describe_topic(topic)
    }
}
