//! The end of a window. A request that meets a revoked key breaks its whole connection, so nobody
//! closes its memory until everybody's operations have ended.
//!
//! A member that lets go tells those that it is connected to, whose epochs must not wait for it. The
//! service then takes it through the [rounds](super::rounds), so dropping a window waits for nobody.

use super::create::CONNECTED_AT_ONCE;
use super::members::Part;
use super::service::{ControlKind, Windows};
use super::signal::Awaited;
use super::state::{Opening, State};
use super::{Context, Window};
use crate::inspect::Topic;
use crate::portals::state::Portals;
use crate::{Group, Node, Rank, Result};

impl State {
    /// Tells the members that might be waiting for us that they would do so in vain. Whoever waits
    /// long has connected to those that it waits for.
    pub(super) fn say_that_we_left(&self, portals: &mut Portals<'_>, group: &Group) {
        let processes = group.processes();
        for (member, &in_job) in (0..).map(Rank).zip(group.members()) {
            if member != self.rank && portals.connections().is_in_touch(processes[in_job.0 as usize]) {
                self.send(portals, in_job, ControlKind::Left);
            }
        }
    }
}

impl Opening {
    /// Shuts others out. `false` means that a software RMA of theirs is still using the memory.
    pub(super) fn close(&mut self, portals: &mut Portals<'_>) -> bool {
        self.registration = None;
        self.entry.take_if(|entry| portals.unlink(*entry).is_ok());
        self.entry.is_none()
    }
}

/// Shuts others out of a window's data, and waits for those that are using it.
pub(super) fn close_data(node: &Node, place: usize) {
    fn opening(windows: &mut Windows, place: usize) -> &mut Opening {
        &mut windows.states[place].openings[Part::Data as usize]
    }
    let close = |windows: &mut Windows, portals: &mut Portals<'_>| {
        opening(windows, place).close(portals).then_some(())
    };
    let topic = || Topic::Other("other members to finish with the memory of a window that it drops");
    while node.runner().wait_on(topic, None, |worker| worker.serve(close)).is_err() {
        // The node is aborted, so each wait only polls.
        node.runner().lock().serve(|windows: &mut Windows, portals| {
            if let Some(entry) = opening(windows, place).entry {
                portals.evict(entry, "it was using a window that was dropped after an abort");
            }
        });
    }
}

impl Context<'_, '_> {
    /// Has a member say so if it has left or given up. In a group that connects on first use, it
    /// may have told only those that it was connected to then.
    pub(super) fn inquire(&mut self, member: Rank) {
        if self.state.layout.members > CONNECTED_AT_ONCE && self.state.inquired.insert(member) {
            self.tell(member, ControlKind::Inquiry);
        }
    }
}

impl Window {
    /// Waits until this rank's operations have ended and every member has freed or dropped the
    /// window. No other rank touches its memory after that.
    ///
    /// # Errors
    ///
    /// [`PeerFailed`](crate::ErrorKind::PeerFailed) if a member is lost before it has let go. Memory
    /// from [`Self::allocate`] then stays open to the survivors until the node closes.
    pub fn free(self) -> Result<()> {
        self.check_owner()?;
        let drained = self.leave();
        let left = self.await_signals(Awaited::Leaving, |_| ());
        if let Err(cause) = &left {
            self.with(|context| context.state.spread_fault(context.portals, cause));
        }
        drained.and(left)
    }

    /// Whether this is a forked child's copy. The worker may have been locked when it was made.
    pub(super) fn is_inherited(&self) -> bool {
        self.group.node().runner().is_inherited()
    }

    /// Fails in a forked child, which shares the members' mapped memory with its parent.
    #[inline]
    pub(super) fn check_owner(&self) -> Result<()> {
        self.group.node().runner().check_owner()
    }

    fn leave(&self) -> Result<()> {
        let drained = self.drain_all(|_, _| true);
        self.with(|context| {
            if context.state.given_up.is_some() && drained.is_err() {
                // Our operations may still be in flight, so the others must keep their memory open.
                return;
            }
            context.state.say_that_we_left(context.portals, &self.group);
            context.state.begin_leaving(context.portals);
            context.ring_doorbells();
        });
        drained
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        let runner = self.group.node().runner();
        if runner.is_inherited() {
            return;
        }
        if !self.with(|context| context.state.is_leaving()) {
            let _ = self.leave();
        }
        // Nothing keeps such memory alive from here on, whoever is still using it.
        if !self.memory.is_allocated() {
            close_data(self.group.node(), self.place);
        }
        runner.lock().serve(|windows: &mut Windows, portals| {
            let state = &mut windows.states[self.place];
            state.is_orphan = true;
            if state.has_left() {
                windows.remove(portals, self.place);
            }
        });
    }
}
