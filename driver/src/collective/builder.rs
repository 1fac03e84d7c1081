//! Turns an algorithm, written as if its steps ran one after another, into a [`Schedule`].
//!
//! A step follows only those that touch its memory, so all else overlaps. Long steps are cut into pieces, so a
//! piece moves on while the next one arrives. The nth message that a rank sends to another meets the nth that
//! the other receives from it, so both must cut their data alike.
//!
//! A long send ends only when its receive has fired. So an algorithm must not receive into what it is sending,
//! unless that is at most [`EAGER`] bytes.

use rustc_hash::FxHashMap;

use super::hazards::Hazards;
use super::plan::Plan;
use super::schedule::{AREAS, Action, Area, EAGER, Fold, Route, Schedule, Span, Step};
use crate::Rank;
use crate::portals::{Datatype, Operation};

/// The longest step.
const PIECE: usize = 512 << 10;

/// How many pieces of one message may be offered at once.
const OFFERED: usize = 8;

/// Scratch spans and cuts of a vector start at multiples of this, which every datatype's size divides.
pub(super) const ALIGNMENT: usize = 64;

pub(super) struct Builder<'a> {
    pub plan: &'a Plan,
    pub arithmetic: (Operation, Datatype),
    /// Whether long messages are streamed. That is for ranks that share memory.
    pub streams: bool,
    /// Steps that every new step follows, and one that every new send does.
    pub after: Vec<u32>,
    pub gate: Option<u32>,
    steps: Vec<Step>,
    /// Pairs of a step and one that follows it.
    edges: Vec<(u32, u32)>,
    hazards: Hazards,
    /// How many messages each rank has been sent, and has sent.
    tags: FxHashMap<Rank, [u32; 2]>,
    first_tag: u32,
    /// Where scratch spans come from, how much of that is taken, and the most that has been of each area.
    area: Area,
    taken: usize,
    room: [usize; AREAS],
}

/// The offset of each piece. Even an empty message has one.
fn pieces(span: Span) -> impl Iterator<Item = usize> {
    (0..span.length.max(1)).step_by(PIECE)
}

impl<'a> Builder<'a> {
    pub fn new(plan: &'a Plan, first_tag: u32) -> Self {
        Self {
            plan,
            arithmetic: (Operation::BitwiseOr, Datatype::U8),
            streams: false,
            after: Vec::new(),
            gate: None,
            steps: Vec::new(),
            edges: Vec::new(),
            hazards: Hazards::default(),
            tags: FxHashMap::default(),
            first_tag,
            area: Area::Scratch,
            taken: 0,
            room: [0; _],
        }
    }

    /// The number of the next step.
    pub fn next(&self) -> u32 {
        self.steps.len() as u32
    }

    pub fn scratch(&mut self, length: usize) -> Span {
        let span = Span { area: self.area, offset: self.taken, length };
        self.taken = span.end().next_multiple_of(ALIGNMENT);
        self.room[self.area as usize] = self.room[self.area as usize].max(span.end());
        span
    }

    /// Runs `slab` for each of `count` parts of a long vector. Two are under way at once, and share two
    /// areas of scratch, so that the memory does not grow with the vector.
    pub fn in_slabs(&mut self, count: usize, mut slab: impl FnMut(&mut Self, usize)) {
        let (before, mut ends) = ((self.area, self.taken), [None; 2]);
        for index in 0..count {
            let first = self.next();
            (self.area, self.taken) = ([Area::Even, Area::Odd][index % 2], 0);
            self.gate = ends[index % 2];
            slab(self, index);
            if index + 2 < count {
                ends[index % 2] = Some(self.add(Action::Join, (first..self.next()).collect()));
            }
        }
        ((self.area, self.taken), self.gate) = (before, None);
    }

    pub fn add(&mut self, action: Action, mut follows: Vec<u32>) -> u32 {
        let (step, none) = (self.next(), Span::EMPTY);
        let (reads, writes) = match action {
            Action::Send { from, .. } | Action::CheckCounts(from) => ([from, none], [none; 2]),
            Action::Receive { into, fold: Some(fold), .. } => ([fold.with, none], [into, fold.landing]),
            Action::Receive { into, .. } | Action::Set { into, .. } => ([none; 2], [into, none]),
            Action::Copy { into, from } | Action::Divide { into, from, .. } => ([from, none], [into, none]),
            Action::Combine { into, operands } => (operands, [into, none]),
            Action::Join => ([none; 2], [none; 2]),
        };
        reads.into_iter().for_each(|span| self.hazards.read(step, span, &mut follows));
        writes.into_iter().for_each(|span| self.hazards.write(step, span, &mut follows));
        follows.extend(&self.after);
        follows.retain(|&earlier| earlier != step);
        follows.sort_unstable();
        follows.dedup();
        self.edges.extend(follows.iter().map(|&earlier| (earlier, step)));
        self.steps.push(Step { action, needs: follows.len() as u32, followers: 0..0 });
        step
    }

    fn route(&mut self, rank: Rank, is_incoming: bool) -> Route {
        let count = &mut self.tags.entry(rank).or_default()[usize::from(is_incoming)];
        *count += 1;
        Route { rank, tag: self.first_tag + *count - 1 }
    }

    pub fn send(&mut self, target: Rank, span: Span) {
        let (first, is_stream) = (self.next(), self.streams && self.plan.shares_memory_with(target));
        for offset in pieces(span) {
            let paced = self.next().checked_sub(if is_stream { 1 } else { OFFERED as u32 });
            let follows = self.gate.into_iter().chain(paced.filter(|&earlier| earlier >= first)).collect();
            let to = self.route(target, false);
            self.add(Action::Send { to, from: span.part(offset, PIECE), is_stream }, follows);
        }
    }

    pub fn receive(&mut self, source: Rank, span: Span) {
        for offset in pieces(span) {
            let from = self.route(source, true);
            self.add(Action::Receive { from, into: span.part(offset, PIECE), fold: None }, Vec::new());
        }
    }

    /// Receives a message, and leaves in `into` its combination with `with`.
    pub fn fold(&mut self, source: Rank, [into, with]: [Span; 2], is_left: bool) {
        let landing = if into.length > EAGER { self.scratch(into.length) } else { Span::EMPTY };
        for offset in pieces(into) {
            let [into, with, landing] = [into, with, landing].map(|span| span.part(offset, PIECE));
            let (from, fold) = (self.route(source, true), Some(Fold { with, is_left, landing }));
            self.add(Action::Receive { from, into, fold: fold.filter(|_| into.length > 0) }, Vec::new());
        }
    }

    /// Adds the step that `action` makes of each piece of two spans.
    pub fn locally(&mut self, [into, from]: [Span; 2], action: impl Fn(Span, Span) -> Action) {
        for offset in (0..into.length).step_by(PIECE) {
            self.add(action(into.part(offset, PIECE), from.part(offset, PIECE)), Vec::new());
        }
    }

    pub fn copy(&mut self, into: Span, from: Span) {
        if into != from {
            self.locally([into, from], |into, from| Action::Copy { into, from });
        }
    }

    /// Copies from the second of each pair to the first, in one step where both sides are contiguous.
    pub fn copy_all(&mut self, pairs: impl IntoIterator<Item = (Span, Span)>) {
        let mut run = (Span::EMPTY, Span::EMPTY);
        for (into, from) in pairs {
            run = run.0.join(into).zip(run.1.join(from)).unwrap_or_else(|| {
                self.copy(run.0, run.1);
                (into, from)
            });
        }
        self.copy(run.0, run.1);
    }

    /// A copy that nothing waits for. A long one follows a receive, so the call that starts the collective is brief.
    pub fn copy_last(&mut self, into: Span, from: Span) {
        let receive = self.steps.iter().rposition(|step| matches!(step.action, Action::Receive { .. }));
        self.after.extend(receive.filter(|_| into.length > EAGER).map(|step| step as u32));
        self.copy(into, from);
        self.after.clear();
    }

    pub fn finish(self) -> Schedule {
        let Self { mut steps, mut edges, room, arithmetic, .. } = self;
        edges.sort_unstable();
        let mut start = 0;
        for run in edges.chunk_by(|one, next| one.0 == next.0) {
            steps[run[0].0 as usize].followers = start..start + run.len() as u32;
            start += run.len() as u32;
        }
        steps.shrink_to_fit();
        Schedule { steps, followers: edges.iter().map(|edge| edge.1).collect(), room, arithmetic }
    }
}
