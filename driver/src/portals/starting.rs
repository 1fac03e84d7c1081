//! The calls of an interface that start operations, at once or from a trigger, and their back-pressure.

use super::interfaces::Interfaces;
use super::state::Portals;
use super::transfer::Request;
use super::{
    Action, Counter, Datatype, EntryHandle, Fetch, Interface, MatchEntry, Operation, Portal, Transfer,
};
#[cfg(doc)]
use crate::ErrorKind::{Aborted, Closed, InvalidArgument, LimitReached, StaleHandle};
use crate::Result;
use crate::connection::Peer;
use crate::hint::cold_path;
use crate::inspect::Topic;
use crate::node::progress::Guard;
use crate::node::{Addressed, Worker};

/// With more messages than this waiting for room to one peer, or more operations unanswered, a
/// call that starts another waits.
const MOST_BACKLOG: usize = 4096;
const MOST_UNANSWERED: usize = 1 << 16;

/// With more operations than this unanswered, a call that starts another looks for answers.
const FEW_UNANSWERED: usize = 256;

impl Interface {
    /// Starts a put. What becomes of it shows in the descriptor's events, not here.
    ///
    /// The call waits only while 4,096 messages to that peer are waiting for room, or 65,536
    /// operations for their responses. So do the three below.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] for an unknown target, or a range beyond the descriptor or a limit;
    /// [`StaleHandle`]; [`Closed`]; [`Aborted`] if it had to wait, and then the put has been started.
    pub fn put(&self, transfer: &Transfer) -> Result<()> {
        let mut worker = self.node.runner().enter()?;
        if worker.portals(self.kind).try_put(Interfaces::ID, transfer) {
            return Ok(());
        }
        cold_path();
        self.issue_put(worker, transfer)
    }

    #[inline(never)]
    fn issue_put(&self, worker: Guard<'_, Worker>, transfer: &Transfer) -> Result<()> {
        self.issue(worker, transfer, Request::Put)
    }

    /// Starts a get.
    ///
    /// # Errors
    ///
    /// As for [`Self::put`].
    pub fn get(&self, transfer: &Transfer) -> Result<()> {
        self.issue(self.node.runner().enter()?, transfer, Request::Get)
    }

    /// Starts an atomic, which combines each element with the one in the target's entry. It is
    /// atomic against the other operations on the target's node, and not against its processors.
    ///
    /// # Errors
    ///
    /// As for [`Self::put`], and [`InvalidArgument`] for arithmetic that Portals does not define.
    pub fn atomic(&self, transfer: &Transfer, operation: Operation, datatype: Datatype) -> Result<()> {
        self.issue(self.node.runner().enter()?, transfer, Request::Atomic(operation, datatype))
    }

    /// Starts an atomic or a swap, and fetches the old values.
    ///
    /// # Errors
    ///
    /// As for [`Self::atomic`].
    pub fn fetch(&self, transfer: &Transfer, fetch: &Fetch) -> Result<()> {
        self.issue(self.node.runner().enter()?, transfer, Request::Fetch(fetch))
    }

    #[inline(always)]
    fn issue(&self, mut worker: Guard<'_, Worker>, transfer: &Transfer, request: Request<'_>) -> Result<()> {
        let mut portals = worker.portals(self.kind);
        let peer = portals.start(transfer, request)?;
        portals.fire();
        let Some(peer) = peer else { return Ok(()) };
        if !portals.is_congested(peer, 0, FEW_UNANSWERED) {
            return portals.connections().check_open();
        }
        drop(worker);
        self.wait_for_room(peer)
    }

    #[cold]
    fn wait_for_room(&self, peer: Peer) -> Result<()> {
        self.node.runner().lock().poll();
        self.wait_for_connection(peer);
        let has_room = |portals: Portals<'_>| !portals.is_congested(peer, MOST_BACKLOG, MOST_UNANSWERED);
        self.node
            .runner()
            .wait_on(|| Topic::Room(peer.0), None, |worker| has_room(worker.portals(self.kind)).then_some(()))
            .map(drop)
    }

    /// Does `action` once the successes and failures of `counter` add up to `threshold`, with no
    /// call from the application. If they already do, it is done now.
    ///
    /// ```
    /// # use portcullis::portals::{Action, Count};
    /// # let interface = portcullis::Job::join()?.interface()?;
    /// let (parts, wholes) = (interface.create_counter()?, interface.create_counter()?);
    /// interface.trigger(parts, 3, Action::Increment(wholes, Count::successes(1)))?;
    /// interface.increment(parts, Count::successes(3))?;
    /// assert_eq!(interface.wait_counter(wholes, 1, None)?, Count::successes(1));
    /// # Ok::<(), portcullis::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Those of the action's own call, and [`LimitReached`].
    pub fn trigger(&self, counter: Counter, threshold: u64, action: Action) -> Result<()> {
        self.node.runner().enter()?.portals(self.kind).trigger(counter, threshold, action)
    }

    /// As [`Self::trigger`], for [`Self::append`].
    ///
    /// # Errors
    ///
    /// As for [`Self::append`].
    pub fn trigger_append(
        &self,
        counter: Counter,
        threshold: u64,
        portal: Portal,
        entry: MatchEntry,
    ) -> Result<EntryHandle> {
        self.with(|portals| portals.trigger_append(counter, threshold, portal, entry))
    }

    /// Cancels the triggers that wait on a counter.
    ///
    /// # Errors
    ///
    /// [`StaleHandle`].
    pub fn cancel_triggers(&self, counter: Counter) -> Result<()> {
        self.try_with(|portals| portals.cancel_triggers(counter))
    }
}
