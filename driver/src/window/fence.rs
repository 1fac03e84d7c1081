//! Fences: every member waits for its own operations to take effect, and then for all the others.
//!
//! ```text
//! round k:   rank r ═══ fetch-add on counter k ═══▶ rank r + 2^k
//! ```
//!
//! After log₂ n rounds each has heard, at first or second hand, from all. A member watches only the
//! one that it waits for; if that one is lost, the cause travels the same edges as a control message.

use std::ops::Deref;

use super::epoch::Scope;
use super::signal::Awaited;
use super::state::Opened;
use super::{Assertions, Context, Epoch, Window};
use crate::Result;
use crate::error::error;

/// An epoch in which every member may access every other. It comes from [`Window::fence`].
///
/// End it with [`Self::close`]. Dropping it while it is open abandons it: every later fence of the
/// window fails, on every member. Other epochs go on, and the window can be freed.
#[derive(Debug)]
#[must_use = "unless it is closed, every later fence fails"]
pub struct Fence<'w>(Epoch<'w>);

impl Window {
    /// Waits until every member has called it and all their earlier operations have taken effect.
    /// It then opens an epoch, unless [`NO_SUCCEED`](Assertions::NO_SUCCEED) is asserted. With
    /// [`NO_PRECEDE`](Assertions::NO_PRECEDE) too, it sends nothing and waits for nobody.
    ///
    /// # Errors
    ///
    /// [`InUse`](crate::ErrorKind::InUse) inside any other epoch; to go from one fence epoch to the
    /// next, use [`Fence::fence`]. [`PeerFailed`](crate::ErrorKind::PeerFailed) if a member is lost,
    /// has freed the window, or has dropped an open [`Fence`]. Every later fence then fails too.
    pub fn fence(&self, assertions: Assertions) -> Result<Fence<'_>> {
        let mut epoch = Fence(Epoch::new(self, Scope::Nobody));
        epoch.fence(assertions).map(|()| epoch)
    }

    #[inline]
    fn meet(&self) -> Result<()> {
        self.drain_all(|_, _| true)?;
        for round in 0..self.layout.rounds() {
            self.with(|context| {
                context.state.fault.clone().map_or(Ok(()), Err)?;
                context.state.fences += u64::from(round == 0);
                context.signal_fence(round).map(|()| context.ring_doorbells())
            })?;
            self.await_signals(Awaited::Fence(round), |_| ())?;
        }
        Ok(())
    }
}

impl Fence<'_> {
    /// Ends this epoch and opens the next, as [`Window::fence`] does.
    ///
    /// # Errors
    ///
    /// As for [`Window::fence`], and [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if
    /// [`NO_PRECEDE`](Assertions::NO_PRECEDE) is asserted after an operation.
    #[inline]
    pub fn fence(&mut self, assertions: Assertions) -> Result<()> {
        let (window, both) = (self.0.window, Assertions::NO_PRECEDE | Assertions::NO_SUCCEED);
        window.check_owner()?;
        assertions.check(both, "a fence")?;
        if assertions.contains(Assertions::NO_PRECEDE) && self.0.is_used() {
            return Err(error!(InvalidArgument, "the fence asserts NO_PRECEDE, but operations precede it"));
        }
        if self.0.scope == Scope::Nobody {
            window.with(|Context { state, .. }| {
                let is_free = state.opened == Opened::Nothing && !state.is_exposed;
                state.permit(is_free, "fence")?;
                if let Some(abandoned) = &state.abandoned_fence {
                    return Err(abandoned.cause.clone());
                }
                state.opened = Opened::Fence;
                Ok(())
            })?;
        }
        self.0 = Epoch::new(window, Scope::Everyone);
        let outcome = if assertions == both { Ok(()) } else { window.meet() };
        if let Err(cause) = &outcome {
            window.with(|Context { state, portals, .. }| {
                // All members hear of an abandoned epoch anyway, and it must not fail their `free`.
                if state.fence_obstacle().is_none() {
                    state.spread_fault(portals, cause);
                }
            });
        }
        if outcome.is_err() || assertions.contains(Assertions::NO_SUCCEED) {
            self.end();
        }
        outcome
    }

    /// Ends the epoch with a fence that asserts [`NO_SUCCEED`](Assertions::NO_SUCCEED).
    ///
    /// # Errors
    ///
    /// As for [`Window::fence`].
    pub fn close(mut self) -> Result<()> {
        self.fence(Assertions::NO_SUCCEED)
    }

    fn end(&mut self) {
        if std::mem::replace(&mut self.0.scope, Scope::Nobody) != Scope::Nobody {
            self.0.window.with(|context| context.state.opened = Opened::Nothing);
        }
    }
}

impl<'w> Deref for Fence<'w> {
    type Target = Epoch<'w>;

    #[inline]
    fn deref(&self) -> &Epoch<'w> {
        &self.0
    }
}

impl Drop for Fence<'_> {
    fn drop(&mut self) {
        if self.0.scope != Scope::Nobody && !self.0.window.is_inherited() {
            self.0.window.with(|context| context.abandon_fence());
            self.end();
        }
    }
}
