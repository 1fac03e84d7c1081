//! All that changes in one window on one rank.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use rustc_hash::{FxHashMap, FxHashSet};

use super::abandon::AbandonedFence;
use super::control::{BYTE_SLOTS, Layout, RankSet, Slot, low_bits};
use super::latch::Latching;
use super::members::Method;
use super::rounds::Rounds;
use super::signal::Awaited;
use super::transfer::Busy;
use crate::error::error;
use crate::memory::Registered;
use crate::portals::EntryHandle;
use crate::{Buffer, Error, Rank, Result};

/// The kind of epoch in which this rank is an origin.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Opened {
    Nothing,
    Start,
    Fence,
    /// Those in [`State::locks`].
    Locks,
    AllLocks,
}

/// One kind of slot. A slot holds a signal while it differs from what has been seen.
pub(super) struct Slots {
    /// The state of our slot at each member.
    pub sent: RankSet,
    pub seen: RankSet,
}

/// What lets others into one part of this rank's memory.
#[derive(Default)]
pub(super) struct Opening {
    pub entry: Option<EntryHandle>,
    pub registration: Option<Registered>,
}

pub(super) struct State {
    pub id: u64,
    pub rank: Rank,
    members: Arc<[Rank]>,
    pub layout: Layout,
    pub control: Buffer,
    pub openings: [Opening; 2],
    /// The rank in the job of the member that we tell in each round.
    pub partners: Vec<Rank>,

    pub opened: Opened,
    pub is_exposed: bool,
    pub slots: [Slots; 2],
    /// Whether each slot is a byte. It then has one writer, whose store does not stall it as an addition would.
    pub has_byte_slots: bool,
    /// Those whom the open exposure has posted to.
    pub origins: RankSet,
    /// Origins of exposures that ended without their completions.
    pub overdue: BTreeSet<Rank>,
    /// An origin that has abandoned the open exposure, and is no longer among its origins.
    pub abandoned_by: Option<Rank>,
    pub abandoned_fence: Option<AbandonedFence>,
    /// Fences that have been entered, and rounds of them that we have signalled.
    pub fences: u64,
    pub fence_signals: u32,
    /// Targets whose lock is held or being taken, or can never be taken again.
    pub locks: FxHashSet<Rank>,
    pub broken_locks: BTreeMap<Rank, Error>,
    /// Targets with operations in flight.
    pub busy: FxHashMap<Rank, Busy>,
    pub latching: Latching,

    /// Members that want a control message with our next signal.
    pub sleepers: BTreeSet<Rank>,
    /// How many control messages have told us to look again.
    pub wakes: u64,
    /// What a thread has long been waiting for, and the members that held it up then.
    pub waiting: Option<(Awaited, Vec<Rank>)>,
    /// Targets for whose lock a thread is queued.
    pub queued_at: BTreeSet<Rank>,
    /// Members that have said that they are leaving.
    pub left: BTreeSet<Rank>,
    /// Members that have been asked whether they left before we were connected.
    pub inquired: BTreeSet<Rank>,
    /// The ranks in the job that some member has lost, and why. They may live, and reach all the others.
    pub cut_off: BTreeMap<Rank, Error>,
    /// Why no step that needs every member can end any more.
    pub fault: Option<Error>,
    /// The time-out after which this rank gave the window up.
    pub given_up: Option<Error>,
    pub leaving: Rounds,
    /// Whether the [`Window`](super::Window) is gone.
    pub is_orphan: bool,
}

impl State {
    pub fn new(id: u64, rank: Rank, members: Arc<[Rank]>, (control, signals): (Buffer, Method)) -> Self {
        let layout = Layout { members: members.len() as u32 };
        let set = || RankSet::new(layout.members);
        Self {
            id,
            rank,
            layout,
            control,
            openings: Default::default(),
            partners: (0..layout.rounds())
                .map(|round| members[layout.partners(rank, round).0.0 as usize])
                .collect(),
            members,
            opened: Opened::Nothing,
            is_exposed: false,
            slots: [(); 2].map(|()| Slots { sent: set(), seen: set() }),
            has_byte_slots: signals == Method::Processor && layout.members <= BYTE_SLOTS,
            origins: set(),
            overdue: BTreeSet::new(),
            abandoned_by: None,
            abandoned_fence: None,
            fences: 0,
            fence_signals: 0,
            locks: FxHashSet::default(),
            broken_locks: BTreeMap::new(),
            busy: FxHashMap::default(),
            latching: Latching::default(),
            sleepers: BTreeSet::new(),
            wakes: 0,
            waiting: None,
            queued_at: BTreeSet::new(),
            left: BTreeSet::new(),
            inquired: BTreeSet::new(),
            cut_off: BTreeMap::new(),
            fault: None,
            given_up: None,
            leaving: Rounds::default(),
            is_orphan: false,
        }
    }

    pub fn has_member(&self, in_job: Rank) -> bool {
        self.members.contains(&in_job)
    }

    /// A member's rank in the job.
    pub fn in_job(&self, member: Rank) -> Rank {
        self.members[member.0 as usize]
    }

    /// Of `senders`, the bits of those whose slots hold no signal.
    #[inline]
    pub fn unsignalled(&self, slot: Slot, senders: &RankSet) -> impl Iterator<Item = u64> {
        (0..senders.width()).map(move |index| self.unsignalled_in(slot, senders, index))
    }

    /// One word of [`Self::unsignalled`].
    #[inline(always)]
    pub fn unsignalled_in(&self, slot: Slot, senders: &RankSet, index: usize) -> u64 {
        let word = self.control.word(slot.word(index)).load(Acquire);
        let bits = if self.has_byte_slots { low_bits(word) } else { word };
        senders.word(index) & !(bits ^ self.slots[slot as usize].seen.word(index))
    }

    /// Refuses to `act` unless that is `allowed`.
    #[inline]
    pub fn permit(&self, allowed: bool, act: &str) -> Result<()> {
        self.check_kept()?;
        if allowed { Ok(()) } else { Err(self.refusal(act)) }
    }

    /// Fails if this rank has given the window up.
    #[inline]
    pub fn check_kept(&self) -> Result<()> {
        self.given_up.as_ref().map_or(Ok(()), |cause| Err(cause.clone()))
    }

    #[cold]
    fn refusal(&self, act: &str) -> Error {
        error!(InUse, "cannot {act} while the window has {} open; end that first", self.epochs())
    }
}
