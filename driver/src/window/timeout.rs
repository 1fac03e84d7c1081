//! Time-outs, and what is left of a window after one.
//!
//! A wait for signals has nothing half done, and just ends. A ticket for a lock cannot be handed
//! back, and work in flight cannot be recalled, so a rank that stops waiting for either gives the
//! window up. It sends no more signals, which might overtake its data, and it tells the others,
//! who would wait for it for ever.

use std::time::Duration;

use super::{Context, Window};
use crate::error::error;
use crate::{Error, Rank, Result};

impl Window {
    /// Bounds each wait that this rank's calls on the window make from now on. At first there is no
    /// bound, which `None` restores. A wait that reaches it fails with
    /// [`TimedOut`](crate::ErrorKind::TimedOut), and names the rank that it missed.
    ///
    /// | The wait was in | Afterwards |
    /// |---|---|
    /// | [`start`](Self::start), [`post`](Self::post) | No epoch has opened, and the call may be repeated. |
    /// | [`Exposure::wait`](super::Exposure::wait) | The exposure has been dropped. Its origins may still write. |
    /// | a fence or [`free`](Self::free), for another member | Every member's fences fail from now on. |
    /// | a lock, or any call that waits for operations | This rank has given the window up: it can open and complete no epoch, and others' waits for it fail. Operations in flight may yet take effect. |
    ///
    /// ```
    /// # use portcullis::window::{Assertions, Window};
    /// # use portcullis::{ErrorKind, Job, Settings};
    /// # Job::in_threads(1, &Settings::default(), |job| {
    /// let mut window = Window::allocate(&job.world(), 8)?;
    /// window.set_timeout(std::time::Duration::from_millis(10))?;
    /// let error = window.start(&[job.rank()], Assertions::empty()).unwrap_err();
    /// assert_eq!(error.kind(), ErrorKind::TimedOut);
    /// # Ok(())
    /// # })?;
    /// # Ok::<(), portcullis::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if it is zero.
    pub fn set_timeout(&mut self, timeout: impl Into<Option<Duration>>) -> Result<()> {
        let timeout = timeout.into();
        if timeout == Some(Duration::ZERO) {
            return Err(error!(InvalidArgument, "a window's time-out cannot be zero; `None` waits for ever"));
        }
        self.timeout = timeout;
        Ok(())
    }

    /// When a wait that begins now times out, on the worker's clock.
    pub(super) fn deadline(&self) -> Option<Duration> {
        self.timeout.and_then(|timeout| self.now().checked_add(timeout))
    }

    /// As much of `nap` as lies before `deadline`, if any does.
    pub(super) fn cut_short(&self, nap: Duration, deadline: Option<Duration>) -> Option<Duration> {
        let Some(deadline) = deadline else { return Some(nap) };
        Some(nap.min(deadline.saturating_sub(self.now()))).filter(|nap| !nap.is_zero())
    }

    fn now(&self) -> Duration {
        self.group.node().runner().lock().core.now()
    }

    /// Ends a wait for work in flight.
    #[cold]
    pub(super) fn give_up_work(&self) -> Error {
        self.with(|context| {
            context.prune();
            let busy = context.state.busy.iter().filter(|(_, busy)| !busy.is_reported);
            let target = busy.map(|(&target, _)| target).min();
            context.give_up(if target.is_some() { "operations on" } else { "room to send" }, target)
        })
    }
}

impl Context<'_, '_> {
    /// This rank has waited too long for `what` of a member. Ranks in the text are the job's.
    #[cold]
    pub(super) fn timed_out(&self, what: &str, member: Option<Rank>) -> Error {
        let (us, timeout) = (self.in_job(self.state.rank), self.window.timeout.unwrap_or_default());
        let whose = member.map(|member| format!(" rank {}", self.in_job(member))).unwrap_or_default();
        error!(TimedOut, "rank {us} waited {timeout:?} in vain for {what}{whose}")
    }

    #[cold]
    pub(super) fn give_up(&mut self, what: &str, member: Option<Rank>) -> Error {
        if let Some(earlier) = &self.state.given_up {
            return earlier.clone();
        }
        let cause = error!(TimedOut, "{}, and has given the window up", self.timed_out(what, member));
        self.state.given_up = Some(cause.clone());
        self.desk.losses += 1;
        self.state.spread_fault(self.portals, &cause);
        self.state.say_that_we_left(self.portals, &self.window.group);
        self.ring_doorbells();
        cause
    }
}
