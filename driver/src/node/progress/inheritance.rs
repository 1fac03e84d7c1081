//! Keeps a forked child out of its parent's machine.
//!
//! The child's copy names the parent's rings, queues and sockets, and may have been taken in the middle
//! of another thread's turn. So no call may use it. The holder of the lease pays nothing for that check:
//! a fork revokes the lease in the child, and only the slow way in asks who owns the machine.

use std::sync::Arc;

use super::{Guard, Machine, Runner, Shared, State, lease};
use crate::error::error;
use crate::forking::ChildHook;
use crate::{Error, Result};

#[cold]
fn inherited() -> Error {
    error!(
        StaleHandle,
        "this process is a forked child, and cannot use what its parent opened; open a node of its own"
    )
}

impl<M: Machine> Runner<M> {
    pub(super) fn revoke_in_children(&self) -> ChildHook {
        let shared = Arc::downgrade(&self.shared);
        ChildHook::new(move || {
            if let Some(shared) = shared.upgrade() {
                shared.state.revoke();
            }
        })
    }

    /// Whether this is a forked child's copy, whose destructors must leave the machine alone.
    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.shared.owner.is_ancestor()
    }

    /// Fails in a forked child.
    #[inline]
    pub(crate) fn check_owner(&self) -> Result<()> {
        if self.is_inherited() { Err(inherited()) } else { Ok(()) }
    }

    /// As [`Self::lock`], but a forked child gets an error.
    #[inline(always)]
    pub(crate) fn enter(&self) -> Result<Guard<'_, M>> {
        let state = match self.shared.state.enter_quickly() {
            Some(state) => state,
            None => {
                self.check_owner()?;
                self.shared.lock_slowly()
            }
        };
        Ok(self.shared.guard(state))
    }
}

impl<M: Machine> Shared<M> {
    #[cold]
    pub(super) fn lock_slowly(&self) -> lease::Guard<'_, State<M>> {
        assert!(!self.owner.is_ancestor(), "{}", inherited());
        self.state.enter_slowly()
    }
}
