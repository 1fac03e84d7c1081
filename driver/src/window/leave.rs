//! The end of a window. A request that meets a revoked key breaks its whole connection, so nobody
//! closes its memory until everybody's operations have ended.
//!
//! The members tell each other in the rounds of a [fence](super::fence), but by notes, which the
//! service passes on by itself. So a window that is only dropped waits for no other member.
//!
//! ```text
//! first:     rank r ─── note: left ────────▶ every member that it is connected to
//! round k:   rank r ─── note: leaving k ───▶ rank r + 2^k
//! ```

use super::members::Part;
use super::service::{Note, Windows};
use super::signal::Awaited;
use super::state::{Opening, State};
use super::{Context, Window};
use crate::Result;
use crate::inspect::Topic;
use crate::portals::state::Portals;

impl State {
    pub(super) fn has_left(&self) -> bool {
        self.leaving == Some(self.layout.rounds())
    }

    fn enter_round(&mut self, round: u32, portals: &mut Portals<'_>) {
        self.leaving = Some(round);
        if let Some(&partner) = self.partners.get(round as usize) {
            self.send(portals, partner, Note::Leaving(round));
        }
    }

    pub(super) fn go_on_leaving(&mut self, portals: &mut Portals<'_>) {
        while let Some(round) =
            self.leaving.filter(|round| self.leaves_heard & 1 << round != 0 && !self.has_left())
        {
            self.enter_round(round + 1, portals);
        }
    }
}

impl Opening {
    /// Shuts others out. `false` means that an errand of theirs is still using the memory.
    pub(super) fn close(&mut self, portals: &mut Portals<'_>) -> bool {
        self.registration = None;
        self.entry.take_if(|entry| portals.unlink(*entry).is_ok());
        self.entry.is_none()
    }
}

impl Context<'_, '_> {
    /// Tells the members that might be waiting for us that they would do so in vain. Whoever waits
    /// long has connected to those that it waits for.
    pub(super) fn say_that_we_left(&mut self) {
        let (fabric, us) = (&*self.portals.fabric, self.state.rank);
        let processes = self.window.group.processes();
        let members = (0..).map(crate::Rank).zip(self.window.group.members());
        let connected: Vec<_> = members
            .filter(|&(member, in_job)| member != us && fabric.is_in_touch(processes[in_job.0 as usize]))
            .collect();
        connected.into_iter().for_each(|(member, _)| self.tell(member, Note::Left));
    }
}

impl Window {
    /// Waits until this rank's operations have ended and every member has freed or dropped the
    /// window. No other rank touches its memory after that.
    ///
    /// # Errors
    ///
    /// [`PeerFailed`](crate::ErrorKind::PeerFailed) if a member is lost. Memory from
    /// [`Self::allocate`] then stays open to the survivors until the node closes.
    pub fn free(self) -> Result<()> {
        self.check_owner()?;
        let drained = self.leave();
        let left = self.await_signals(Awaited::Leaving, |_| ());
        if let Err(cause) = &left {
            self.with(|context| context.state.spread_fault(context.portals, cause));
        }
        drained.and(left)
    }

    /// Whether this is a forked child's copy. The engine may have been locked when it was made.
    pub(super) fn is_inherited(&self) -> bool {
        self.group.node().runner().is_inherited()
    }

    /// Fails in a forked child, which shares the members' mapped memory with its parent.
    #[inline]
    pub(super) fn check_owner(&self) -> Result<()> {
        self.group.node().runner().check_owner()
    }

    /// Whether a destructor may take part in a protocol.
    pub(super) fn may_communicate(&self) -> bool {
        !std::thread::panicking() && !self.is_inherited()
    }

    fn leave(&self) -> Result<()> {
        let drained = self.drain_all(|_, _| true);
        self.with(|context| {
            if context.state.given_up.is_some() && drained.is_err() {
                // Our operations may still be in flight, so the others must keep their memory open.
                return;
            }
            context.say_that_we_left();
            context.state.enter_round(0, context.portals);
            context.state.go_on_leaving(context.portals);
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
        if std::thread::panicking() {
            self.with(|context| context.say_that_we_left());
        } else if !self.with(|context| context.state.is_leaving()) {
            let _ = self.leave();
        }
        // Nothing keeps such memory alive from here on, whoever is still using it.
        if !self.memory.stays_pinned() {
            let close = |context: &mut Context<'_, '_>| {
                context.state.openings[Part::Data as usize].close(context.portals).then_some(())
            };
            let topic = || Topic::Other("other members to finish with the memory of a window that it drops");
            while runner.wait_on(topic, None, |engine| self.within(engine, close)).is_err() {
                // The node is aborted, so each wait only polls.
                self.with(|context| {
                    if let Some(entry) = context.state.openings[Part::Data as usize].entry {
                        context.portals.evict(entry, "it was using a window that was dropped after an abort");
                    }
                });
            }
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
