//! Epochs that are dropped before they have ended, by `?` or by a panic.
//!
//! Such an epoch may have done only some of its operations. So its rank never sends the signal that
//! would end it. It tells those who would wait for that signal, and their waits fail.
//!
//! ```text
//! access   origin ─── note, in place of the completion ─────▶ each target
//! fence    member ─── note, from partner to partner ────────▶ every member
//! lock     holder ═══ write: its interest is "abandoned" ═══▶ the target's memory, where waiters look
//! ```
//!
//! All of this is found on the slow path of a wait, so an epoch that ends well pays nothing for it.

use super::service::ControlKind;
use super::state::State;
use super::{Context, Window};
use crate::error::error;
use crate::portals::state::Portals;
use crate::{Error, Rank};

/// A fence epoch that some member will never end. No later fence can end either.
pub(super) struct AbandonedFence {
    /// The fence that opened it, as [`State::fences`] counts, modulo 2³².
    pub opened_by: u32,
    pub cause: Error,
}

impl Window {
    /// Ends the access epoch, and fails its targets' waits. Its operations end first, so that none
    /// of them lands in a target's next exposure.
    #[cold]
    pub(super) fn abandon_access(&self) {
        let _ = self.drain_all(|target, _| self.targets.contains(target));
        self.with(|context| {
            for target in self.targets.iter() {
                context.tell(target, ControlKind::AbandonedAccess);
            }
            context.ring_doorbells();
            context.close_access();
        });
    }
}

impl Context<'_, '_> {
    #[cold]
    pub(super) fn abandon_fence(&mut self) {
        // An epoch is often dropped because an operation has met a death, and this news may outrun the death's.
        let loss = (0..self.state.layout.members).find_map(|member| self.check_alive(Rank(member)).err());
        let cause = error!(
            PeerFailed,
            "rank {} abandoned a fence epoch, so no later fence of the window can end; {}",
            self.in_job(self.state.rank),
            loss.map_or("end each with `close`".into(), |loss| loss.to_string())
        );
        let opened_by = self.state.fences as u32;
        self.state.spread_abandoned_fence(self.portals, AbandonedFence { opened_by, cause });
        self.ring_doorbells();
    }

    /// The error of an exposure that `origin` has abandoned.
    #[cold]
    pub(super) fn abandoned_access(&self, origin: Rank) -> Error {
        error!(
            PeerFailed,
            "rank {} abandoned its access epoch, so only some of its operations may have been done; end \
             each with `complete`",
            self.in_job(origin)
        )
    }
}

impl State {
    /// An origin will not complete. Neither side flips its slot, so their later epochs are in step.
    pub(super) fn on_abandoned_access(&mut self, origin: Rank) {
        let is_awaited = self.origins.contains(origin);
        if !self.overdue.remove(&origin) && is_awaited {
            self.origins.flip(origin);
            self.abandoned_by.get_or_insert(origin);
        }
    }

    pub(super) fn spread_abandoned_fence(&mut self, portals: &mut Portals<'_>, fence: AbandonedFence) {
        if self.abandoned_fence.is_none() {
            let kind = ControlKind::AbandonedFence(fence.opened_by);
            self.abandoned_fence = Some(fence);
            self.wakes += 1;
            self.partners.iter().for_each(|&partner| self.send(portals, partner, kind));
        }
    }

    /// Why the latest fence cannot end, if that is an abandoned epoch. The news may overtake the
    /// last signals of the fence that opened that epoch, which ends all the same.
    pub(super) fn fence_obstacle(&self) -> Option<Error> {
        let abandoned = self.abandoned_fence.as_ref()?;
        (abandoned.opened_by != self.fences as u32).then(|| abandoned.cause.clone())
    }
}
