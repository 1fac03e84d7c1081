//! Post, start, complete and wait.
//!
//! ```text
//! target                                        origin
//!   post ═══ fetch-add: flip the target's slot ═══▶ start: the slot differs from its shadow
//!        ◀══════════════════ writes, reads, atomics
//!   wait ◀═══ fenced fetch-add: flip the origin's slot ═══ complete
//! ```
//!
//! A target cannot post to an origin again before that origin has completed, so a pair has one
//! signal outstanding at most, and one bit holds it. A slot is never full and nothing is retried.
//! A post that comes early, or for a later group, stays in its slot until a start names its sender.

use std::ops::Deref;
use std::time::Duration;

use super::control::{RankSet, Slot};
use super::epoch::Scope;
use super::service::ControlKind;
use super::signal::Awaited;
use super::state::Opened;
use super::{Assertions, Context, Epoch, Window};
use crate::error::error;
use crate::inspect::Topic;
use crate::{Error, Rank, Result};

/// An epoch in which some origins may access this rank's memory. It comes from [`Window::post`].
///
/// Dropping it waits for nothing. The next post to one of its origins then waits for that origin.
#[derive(Debug)]
#[must_use = "the origins' data has arrived only once this has been waited for"]
pub struct Exposure<'w> {
    window: &'w Window,
    is_open: bool,
    /// Why it ended badly, for the calls that follow the [`Self::test`] which found that.
    failure: Option<Error>,
}

/// An epoch in which this rank may access some targets. It comes from [`Window::start`].
///
/// Dropping it abandons it: each target's [`Exposure::wait`] fails, and later epochs go on. It cannot be
/// completed twice, or used afterwards:
///
/// ```compile_fail,E0382
/// # use portcullis::{Rank, window::{Assertions, Window}};
/// # fn misuse(window: &Window) -> portcullis::Result<()> {
/// let epoch = window.start(&[Rank(1)], Assertions::empty())?;
/// epoch.complete()?;
/// epoch.put(Rank(1), 0, &[1_u8])
/// # }
/// ```
#[derive(Debug)]
#[must_use = "unless it is completed, its targets' waits fail"]
pub struct Access<'w>(Epoch<'w>);

impl Window {
    /// Opens this rank's memory to `origins`, which may be none, and may include itself. It does
    /// not wait for them. With [`NO_CHECK`](Assertions::NO_CHECK) it sends nothing.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if a rank is outside the group or is
    /// named twice; [`InUse`](crate::ErrorKind::InUse) inside another exposure or a fence epoch;
    /// [`PeerFailed`](crate::ErrorKind::PeerFailed) if an origin is lost.
    #[inline]
    pub fn post(&self, origins: &[Rank], assertions: Assertions) -> Result<Exposure<'_>> {
        self.check_owner()?;
        assertions.check(Assertions::NO_CHECK, "post")?;
        let announce = |context: &mut Context<'_, '_>| {
            if !assertions.contains(Assertions::NO_CHECK) {
                // An origin that is lost from here on is reported by the wait.
                origins.iter().for_each(|&origin| drop(context.flip(Slot::Post, origin)));
                context.ring_doorbells();
            }
        };
        let is_announced = self.with(|context| {
            let state = &*context.state;
            state.permit(!state.is_exposed && state.opened != Opened::Fence, "post")?;
            self.fill(&state.origins, origins)?;
            let alive = origins.iter().try_for_each(|&origin| context.check_alive(origin));
            alive.inspect_err(|_| context.state.origins.clear())?;
            context.state.is_exposed = true;
            Result::<_>::Ok(context.state.overdue.is_empty().then(|| announce(context)).is_some())
        })?;
        let exposure = Exposure { window: self, is_open: true, failure: None };
        if !is_announced {
            self.await_overdue(origins)?;
            self.with(announce);
        }
        Ok(exposure)
    }

    /// Waits for the completions that `origins` owe to exposures which were given up.
    #[cold]
    fn await_overdue(&self, origins: &[Rank]) -> Result<()> {
        self.with(|Context { state, .. }| {
            for &origin in origins.iter().filter(|origin| !state.overdue.remove(origin)) {
                state.origins.flip(origin);
            }
        });
        // Nobody waits for those exposures, so it does not matter whether they were abandoned.
        let _abandoned_by = self.await_signals(Awaited::Completions, |context| context.take_completions())?;
        self.with(|context| self.fill(&context.state.origins, origins))
    }

    /// Waits until each of `targets` has posted to this rank, and opens an epoch on them. With
    /// [`NO_CHECK`](Assertions::NO_CHECK) it does not wait.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if a rank is outside the group or is
    /// named twice; [`InUse`](crate::ErrorKind::InUse) inside another epoch of access;
    /// [`PeerFailed`](crate::ErrorKind::PeerFailed) if a target is lost, or frees the window,
    /// before it posts. The posts of the others are then kept for a later start.
    #[inline]
    pub fn start(&self, targets: &[Rank], assertions: Assertions) -> Result<Access<'_>> {
        self.check_owner()?;
        assertions.check(Assertions::NO_CHECK, "start")?;
        self.with(|Context { state, .. }| {
            state.permit(state.opened == Opened::Nothing, "start")?;
            self.fill(&self.targets, targets).map(|()| state.opened = Opened::Start)
        })?;
        if !assertions.contains(Assertions::NO_CHECK) {
            self.await_signals(Awaited::Posts, |context| {
                context.state.slots[Slot::Post as usize].seen.flip_all(&self.targets);
            })
            .inspect_err(|_| self.with(|context| context.close_access()))?;
        }
        Ok(Access(Epoch::new(self, Scope::Started)))
    }

    /// Puts `ranks` into an empty set, which stays empty if they are not distinct members.
    #[inline]
    fn fill(&self, set: &RankSet, ranks: &[Rank]) -> Result<()> {
        let add = |&rank| {
            self.check_member(rank)?;
            if set.flip(rank) { Ok(()) } else { Err(error!(InvalidArgument, "rank {rank} is named twice")) }
        };
        ranks.iter().try_for_each(add).inspect_err(|_| set.clear())
    }

    #[inline]
    fn complete(&self) -> Result<()> {
        // One lost target must not keep the others waiting, so every step is taken.
        let signal = |context: &mut Context<'_, '_>, has_failed: bool| {
            let outcomes = self.targets.iter().map(|target| {
                if has_failed && context.state.busy.get(&target).is_some_and(|busy| self.is_unordered(busy)) {
                    // Its operations have failed, or a completion could overtake them.
                    context.tell(target, ControlKind::AbandonedAccess);
                    return Ok(());
                }
                context.flip(Slot::Completion, target)
            });
            outcomes.fold(Ok(()), Result::and)
        };
        let at_once = self.with(|context| {
            (!self.is_registered && context.state.busy.is_empty()).then(|| {
                let outcome = signal(context, false);
                context.close_access();
                outcome
            })
        });
        at_once.unwrap_or_else(|| {
            let ordered =
                self.drain_all(|target, busy| self.targets.contains(target) && self.is_unordered(busy));
            let signalled = self.with(|context| signal(context, ordered.is_err()));
            let arrived = self.drain_all(|target, _| self.targets.contains(target));
            self.with(|context| context.close_access());
            ordered.and(signalled).and(arrived)
        })
    }
}

impl Context<'_, '_> {
    #[inline]
    pub(super) fn close_access(&mut self) {
        self.window.targets.clear();
        self.state.opened = Opened::Nothing;
    }

    /// Returns an origin that abandoned its epoch in place of completing it, if one did.
    #[inline]
    fn take_completions(&mut self) -> Option<Rank> {
        self.state.slots[Slot::Completion as usize].seen.flip_all(&self.state.origins);
        self.state.origins.clear();
        self.state.abandoned_by.take()
    }

    #[inline]
    fn close_exposure(&mut self) -> Result<()> {
        let abandoned_by = self.take_completions();
        self.state.is_exposed = false;
        if !self.state.busy.is_empty() {
            self.prune();
        }
        abandoned_by.map_or(Ok(()), |origin| Err(self.abandoned_access(origin)))
    }
}

impl Access<'_> {
    /// Ends the epoch. Its operations have then taken effect, and each target is told after them.
    ///
    /// # Errors
    ///
    /// [`PeerFailed`](crate::ErrorKind::PeerFailed) if a target is lost. The others are still told.
    #[inline]
    pub fn complete(self) -> Result<()> {
        let window = self.0.window;
        window.check_owner()?;
        std::mem::forget(self);
        window.complete()
    }
}

impl<'w> Deref for Access<'w> {
    type Target = Epoch<'w>;

    #[inline]
    fn deref(&self) -> &Epoch<'w> {
        &self.0
    }
}

impl Drop for Access<'_> {
    fn drop(&mut self) {
        if !self.0.window.is_inherited() {
            self.0.window.abandon_access();
        }
    }
}

impl Exposure<'_> {
    /// Waits until every origin has completed. What they wrote is then in [`Window::memory`].
    ///
    /// # Errors
    ///
    /// [`PeerFailed`](crate::ErrorKind::PeerFailed) if an origin is lost, or frees the window, first.
    /// Also if one has dropped its [`Access`], once the others have completed.
    #[inline]
    pub fn wait(mut self) -> Result<()> {
        if !self.is_open {
            return self.outcome();
        }
        let outcome = self.window.await_signals(Awaited::Completions, |context| context.close_exposure())?;
        self.is_open = false;
        outcome
    }

    /// Whether every origin has completed, in which case the epoch has ended. It does not wait.
    ///
    /// # Errors
    ///
    /// As for [`Self::wait`].
    pub fn test(&mut self) -> Result<bool> {
        let window = self.window;
        if self.is_open {
            let ready = |context: &mut Context<'_, '_>| {
                context.has_come(Awaited::Completions).then(|| context.close_exposure())
            };
            let (runner, topic) = (window.group.node().runner(), || Topic::Window(window.place));
            let ending =
                runner.wait_on(topic, Some(Duration::ZERO), |worker| window.within(worker, ready))?;
            let Some(outcome) = ending else {
                return window.with(|context| context.obstacle(Awaited::Completions)).map_or(Ok(false), Err);
            };
            (self.is_open, self.failure) = (false, outcome.err());
        }
        self.outcome().map(|()| true)
    }

    fn outcome(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }
}

impl Drop for Exposure<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.is_open && !self.window.is_inherited() {
            self.window.with(|Context { state, .. }| {
                state.overdue.extend(state.origins.iter());
                state.origins.clear();
                (state.is_exposed, state.abandoned_by) = (false, None);
            });
        }
    }
}
