//! A [`Schedule`] at work: its memory, and how far each step is.
//!
//! Each step counts down those that it follows, and fires at zero, in whichever thread is making progress.

mod messages;

use super::areas::{Areas, Term};
use super::call::{Call, Envelope};
use super::inbox::Inbox;
use super::schedule::{Action, EAGER, Schedule, Span, Step};
use crate::connection::Peer;
use crate::error::error;
use crate::node::Core;
use crate::portals::arithmetic;
use crate::{Error, Rank, Result};

/// What tells one schedule from another.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Signature {
    pub call: Call,
    /// Digests of the members in this rank's order, and of its counts.
    pub order: u64,
    pub counts: u64,
}

/// How far a step is.
#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    /// The steps that it has yet to wait for, and the bytes that it has sent or received.
    needs: u32,
    moved: u32,
    /// The first and the last arrival that waits for it.
    kept: Option<(u32, u32)>,
    pub is_done: bool,
    /// Whether the active messages hold its token, and so may touch its memory.
    pub is_in_transit: bool,
    /// Whether a stream's receiver is ready.
    is_clear: bool,
}

impl Progress {
    pub fn has_fired(&self) -> bool {
        self.needs == 0
    }
}

pub(super) struct Run {
    /// `None` if it is not to be used again.
    pub signature: Option<Signature>,
    pub schedule: Schedule,
    /// The memory that it holds.
    pub bytes: usize,
    /// Whether the ranks that it hears from are being watched.
    pub is_watching: bool,
    pub areas: Areas,
    /// What its messages say, and the key of its operation.
    pub envelope: Envelope,
    key: u32,
    /// By step.
    pub progress: Vec<Progress>,
    peers: Vec<Peer>,
    /// The steps that send, and those that receive, by the ascending [keys](super::schedule::Route::key) of their routes.
    routes: [Vec<(u64, u32)>; 2],
    /// The steps that have fired or are about to, in that order. The first `roots` follow no other.
    due: Vec<u32>,
    roots: usize,
    fired: usize,
    /// How many steps are not done, and how many are in transit.
    pub left: usize,
    pub in_transit: usize,
}

impl Run {
    pub fn new(core: &mut Core, schedule: Schedule, signature: Option<Signature>) -> Result<Box<Self>> {
        let (mut routes, mut peers, mut due) = ([Vec::new(), Vec::new()], Vec::new(), Vec::new());
        for (index, step) in (0..).zip(&schedule.steps) {
            let (route, is_receive) = (step.action.route(), matches!(step.action, Action::Receive { .. }));
            routes[usize::from(is_receive)].extend(route.map(|route| (route.key(), index)));
            peers.push(route.and_then(|route| core.peer_of(route.rank)).unwrap_or(Peer(u32::MAX)));
            due.extend((step.needs == 0).then_some(index));
        }
        routes.iter_mut().for_each(|routes| routes.sort_unstable());
        Ok(Box::new(Self {
            signature,
            bytes: schedule.room.iter().sum::<usize>()
                + peers.len() * (size_of::<Step>() + size_of::<Progress>()),
            is_watching: false,
            areas: Areas::new(schedule.room)?,
            envelope: Envelope::default(),
            key: 0,
            progress: vec![Progress::default(); peers.len()],
            peers,
            routes,
            roots: due.len(),
            due,
            fired: 0,
            left: 0,
            in_transit: 0,
            schedule,
        }))
    }

    /// Makes it ready for its first [advance](Self::advance).
    #[inline(always)]
    pub fn rewind(&mut self, envelope: Envelope, key: usize) {
        (self.envelope, self.key, self.fired, self.left) = (envelope, key as u32, 0, self.progress.len());
        self.due.truncate(self.roots);
        for (progress, step) in self.progress.iter_mut().zip(&self.schedule.steps) {
            *progress = Progress { needs: step.needs, ..Progress::default() };
        }
    }

    /// The steps that send or receive, and are not done.
    pub fn unfinished(&self) -> impl Iterator<Item = (&Action, Rank, &Progress)> {
        let steps = self.schedule.steps.iter().zip(&self.progress).filter(|(_, progress)| !progress.is_done);
        steps.filter_map(|(step, progress)| Some((&step.action, step.action.route()?.rank, progress)))
    }

    /// Whether a step that is not done can end only if its peer does something more.
    pub fn needs_peer(action: &Action, progress: &Progress, inbox: &Inbox) -> bool {
        let kept = std::iter::successors(progress.kept.map(|(first, _)| first), |&at| {
            inbox.arrivals[at as usize].next
        });
        let has_come =
            kept.map(|at| inbox.arrivals[at as usize].data.len()).reduce(|sum, length| sum + length);
        match action {
            _ if progress.is_in_transit => false,
            Action::Receive { into, .. } => has_come.is_none_or(|length| length < into.length),
            Action::Send { from, .. } => from.length > EAGER,
            _ => false,
        }
    }

    /// The peers that may touch its memory.
    pub fn peers_in_transit(&self) -> impl Iterator<Item = Peer> {
        self.progress
            .iter()
            .zip(&self.peers)
            .filter(|(progress, _)| progress.is_in_transit)
            .map(|(_, &peer)| peer)
    }

    #[inline(always)]
    pub fn has_due(&self) -> bool {
        self.fired < self.due.len()
    }

    /// Fires every step that is due.
    #[inline(never)]
    pub fn advance(&mut self, core: &mut Core, inbox: &mut Inbox) -> Result<()> {
        while let Some(&step) = self.due.get(self.fired) {
            self.fired += 1;
            match self.schedule.steps[step as usize].action {
                Action::Send { .. } => self.send(core, step as usize),
                Action::Receive { .. } if self.progress[step as usize].kept.is_none() => {}
                Action::Receive { .. } => self.take_kept(core, inbox, step as usize)?,
                _ => self.work(step as usize)?,
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn complete(&mut self, step: usize) {
        (self.progress[step].is_done, self.left) = (true, self.left - 1);
        let followers = &self.schedule.steps[step].followers;
        for &follower in &self.schedule.followers[followers.start as usize..followers.end as usize] {
            let needs = &mut self.progress[follower as usize].needs;
            *needs -= 1;
            if *needs == 0 {
                self.due.push(follower);
            }
        }
    }

    fn work(&mut self, step: usize) -> Result<()> {
        match self.schedule.steps[step].action {
            Action::Copy { into, from } => self.areas.copy(into, from),
            Action::Combine { into, operands } => self.combine(into, operands.map(Term::Span)),
            Action::Divide { into, from, by } => {
                let datatype = self.schedule.arithmetic.1;
                self.areas.compute(into, [Term::Span(from); 2], |it| arithmetic::divide(datatype, it, by));
            }
            Action::Set { into, word } => self.areas.write(into, &word.to_ne_bytes()),
            Action::CheckCounts(sum) if self.areas.part(sum).get::<u64>(0)? != 0 => {
                return Err(
                    self.disagreement(format_args!("what one sends another is not what that one expects"))
                );
            }
            _ => {}
        }
        self.complete(step);
        Ok(())
    }

    #[inline(always)]
    fn combine(&self, into: Span, terms: [Term<'_>; 2]) {
        let (operation, datatype) = self.schedule.arithmetic;
        self.areas.compute(into, terms, |vectors| arithmetic::combine(operation, datatype, vectors, &[]));
    }

    #[inline(always)]
    fn fold(&self, into: Span, with: Span, (term, is_left): (Term<'_>, bool)) {
        self.combine(into, if is_left { [term, Term::Span(with)] } else { [Term::Span(with), term] });
    }

    #[cold]
    fn disagreement(&self, how: std::fmt::Arguments<'_>) -> Error {
        let Envelope { number, call, .. } = self.envelope;
        error!(
            InvalidArgument,
            "the ranks disagree on the counts of their group's collective {number}, {call}: {how}"
        )
    }
}
