//! Everything on the network, its clock, and the events that wait for their time.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::io;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::memory::{DeviceRange, Region};
use super::queues::{CompletionQueue, Receives};
use super::requester::QueuePair;
use super::windows::Window;
use super::{Costs, Counts, Pose, Rule, Violation};
use crate::{AsyncEvent, Path, Port, Status};

/// Virtual time, in nanoseconds.
pub(super) type Time = u64;

/// Names an object, and is never used again. A queue pair's is its number.
pub(super) type Id = u32;

const JITTER: Time = 400;
/// One packet in `STRAGGLER_ODDS` is held up for as long as this, so that others pass it.
const STRAGGLE: Time = 12_000;
const STRAGGLER_ODDS: u32 = 16;

pub(super) fn nanoseconds(duration: Duration) -> Time {
    // Half the range leaves room for sums.
    duration.as_nanos().min(u128::from(Time::MAX / 2)) as Time
}

pub(super) fn refusal(code: i32) -> io::Error {
    io::Error::from_raw_os_error(code)
}

/// The next thing that happens to a request.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    /// The processor has finished posting it.
    Launch,
    /// It, or its next piece, reaches the responder.
    Arrive,
    /// The responder carries out a read's next piece, or an atomic's load or store.
    Serve,
    /// The answer reaches the requester.
    Answer,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Event {
    time: Time,
    order: u64,
    stage: Stage,
    queue_pair: Id,
    request: u64,
}

pub(super) struct Device {
    pub pose: Pose,
    pub port: Port,
    pub counts: Counts,
    pub latest_path: Option<Path>,
    pub events: VecDeque<AsyncEvent>,
    /// Whether it is in [`State::notified`].
    pub notified: bool,
    pub dead: bool,
    pub silent: bool,
    pub delay: Time,
    /// How many more requests it takes, and the error for all later ones.
    pub failing_posts: Option<(u64, i32)>,
    /// How many more requests it carries out, and the status of the one after.
    pub failing_request: Option<(u64, Status)>,
    pub loses_atomic_results: bool,
    pub reads_until_loss: Option<u64>,
    /// Failed queue pairs that may still hold a shared receive.
    pub draining: Vec<Id>,
    /// Bytes to replace in what it sends: the number of the message, the offset and the value.
    pub damage: Vec<(u64, usize, u8)>,
    /// When its link has sent, and has received, all that it was given.
    pub sending_until: Time,
    pub receiving_until: Time,
    /// Writes with relaxed ordering that have yet to land.
    pub relaxed: Vec<(u64, Vec<u8>)>,
    /// The request that holds its atomic unit between a load and a store.
    pub atomic_holder: Option<(Id, u64)>,
    pub device_memory: Vec<DeviceRange>,
}

impl Device {
    pub fn new(pose: Pose, port: Port) -> Self {
        Self {
            pose,
            port,
            counts: Counts::default(),
            latest_path: None,
            events: VecDeque::new(),
            notified: false,
            dead: false,
            silent: false,
            delay: 0,
            failing_posts: None,
            failing_request: None,
            loses_atomic_results: false,
            reads_until_loss: None,
            draining: Vec::new(),
            damage: Vec::new(),
            sending_until: 0,
            receiving_until: 0,
            relaxed: Vec::new(),
            atomic_holder: None,
            device_memory: Vec::new(),
        }
    }

    pub fn pin(&mut self, bytes: u64) -> io::Result<()> {
        let pinned = self.counts.pinned_bytes + bytes;
        if self.pose.memlock.is_some_and(|limit| pinned > limit) {
            return Err(refusal(libc::ENOMEM));
        }
        self.counts.pinned_bytes = pinned;
        self.counts.peak_pinned_bytes = self.counts.peak_pinned_bytes.max(pinned);
        Ok(())
    }

    pub fn unpin(&mut self, bytes: u64) {
        self.counts.pinned_bytes -= bytes;
    }
}

/// No step iterates over a table, which keeps runs repeatable and steps cheap.
pub(super) struct State {
    pub now: Time,
    pub costs: Costs,
    /// When the running process has done all that it was charged for.
    pub busy_until: Time,
    pub windows: FxHashMap<Id, Window>,
    pub random: fastrand::Rng,
    pub devices: Vec<Device>,
    pub regions: FxHashMap<Id, Region>,
    /// The channels that have a notification.
    pub announced: FxHashSet<Id>,
    pub completion_queues: FxHashMap<Id, CompletionQueue>,
    /// Shared receive queues, and each queue pair's own under its number.
    pub receives: FxHashMap<Id, Receives>,
    pub queue_pairs: FxHashMap<Id, QueuePair>,
    pub notified: VecDeque<usize>,
    pub violation: Option<Violation>,
    agenda: BinaryHeap<Reverse<Event>>,
    scheduled: u64,
    last_id: Id,
}

impl State {
    pub fn new(seed: u64) -> Self {
        Self {
            now: 0,
            costs: Costs::default(),
            busy_until: 0,
            windows: FxHashMap::default(),
            random: fastrand::Rng::with_seed(seed),
            devices: Vec::new(),
            regions: FxHashMap::default(),
            announced: FxHashSet::default(),
            completion_queues: FxHashMap::default(),
            receives: FxHashMap::default(),
            queue_pairs: FxHashMap::default(),
            notified: VecDeque::new(),
            violation: None,
            agenda: BinaryHeap::new(),
            scheduled: 0,
            last_id: 1,
        }
    }

    pub fn new_id(&mut self) -> Id {
        self.last_id += 1;
        self.last_id
    }

    /// Keeps the first violation, for later ones tend to follow from it. The dead break no rules.
    #[cold]
    pub fn violate(&mut self, device: usize, rule: Rule, detail: String) {
        if !self.devices[device].dead {
            let time = Duration::from_nanos(self.now);
            self.violation.get_or_insert(Violation { rule, device, time, detail });
        }
    }

    pub fn notify(&mut self, device: usize) {
        if !std::mem::replace(&mut self.devices[device].notified, true) {
            self.notified.push_back(device);
        }
    }

    pub fn raise(&mut self, device: usize, event: AsyncEvent) {
        self.devices[device].events.push_back(event);
        self.notify(device);
    }

    /// A short random time, and now and then a long one.
    pub fn jitter(&mut self) -> Time {
        if self.costs.is_steady {
            return 0;
        }
        let most = if self.random.u32(..STRAGGLER_ODDS) == 0 { STRAGGLE } else { JITTER };
        self.random.u64(1..=most)
    }

    pub fn schedule(&mut self, delay: Time, stage: Stage, queue_pair: Id, request: u64) {
        self.scheduled += 1;
        let event = Event { time: self.now + delay, order: self.scheduled, stage, queue_pair, request };
        self.agenda.push(Reverse(event));
    }

    pub fn next_time(&self) -> Option<Time> {
        self.agenda.peek().map(|Reverse(event)| event.time)
    }

    pub fn step(&mut self) -> bool {
        let Some(Reverse(Event { time, stage, queue_pair, request, .. })) = self.agenda.pop() else {
            return false;
        };
        self.now = time;
        if self.is_outstanding(queue_pair, request) {
            match stage {
                Stage::Launch => self.launch(queue_pair),
                Stage::Arrive => self.arrive(queue_pair, request),
                Stage::Serve => self.serve(queue_pair, request),
                Stage::Answer => self.answer(queue_pair, request),
            }
        }
        true
    }
}
