//! An interface, and the calls that make, change and free its objects.

use std::sync::Arc;

use super::state::Portals;
use super::{
    Address, Count, Counter, DescriptorHandle, EntryHandle, EventQueue, InterfaceKind, Limits, MatchEntry,
    MemoryDescriptor, Portal, PortalOptions, Refusals,
};
#[cfg(doc)]
use crate::ErrorKind::{InUse, InvalidArgument, LimitReached, StaleHandle};
use crate::{Error, Node, ProcessId, Rank, Result};

/// A Portals network interface: a portal table, and the objects that go with it.
///
/// Any number of threads may use it at once. Clones share it, and it closes with the last,
/// taking its objects with it.
#[derive(Debug)]
pub struct Interface {
    pub(super) node: Node,
    pub(super) kind: InterfaceKind,
}

impl Interface {
    #[inline(always)]
    pub(super) fn with<T>(&self, call: impl FnOnce(&mut Portals<'_>) -> T) -> T {
        call(&mut self.node.runner().lock().portals(self.kind))
    }

    #[inline(always)]
    pub(super) fn try_with<T>(&self, call: impl FnOnce(&mut Portals<'_>) -> Result<T>) -> Result<T> {
        call(&mut self.node.runner().enter()?.portals(self.kind))
    }

    /// The node that it belongs to.
    pub fn node(&self) -> &Node {
        &self.node
    }

    /// Which of the four it is.
    #[inline]
    pub fn kind(&self) -> InterfaceKind {
        self.kind
    }

    /// The limits that were granted.
    pub fn limits(&self) -> Limits {
        self.with(|portals| portals.state.limits)
    }

    /// How many incoming operations it has refused.
    pub fn refusals(&self) -> Refusals {
        self.node.progress();
        self.with(|portals| portals.state.status)
    }

    /// Says which process each rank is. It opens no connection.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] on a physical interface, or for an empty map.
    pub fn set_map(&self, processes: impl Into<Arc<[ProcessId]>>) -> Result<()> {
        let processes = processes.into();
        self.try_with(|portals| portals.set_map(processes))
    }

    /// Each rank's process. It is empty until [`Self::set_map`].
    pub fn map(&self) -> Arc<[ProcessId]> {
        self.with(|portals| Arc::clone(&portals.state.map.ids))
    }

    /// This process's rank, if the map has it.
    pub fn rank(&self) -> Option<Rank> {
        self.with(|portals| Some(portals.state.map.own).filter(|&own| own != super::address::NO_RANK))
    }

    /// Why operations with a peer are [undeliverable](super::Failure::Undeliverable), if they are.
    pub fn peer_failure(&self, peer: impl Into<Address>) -> Option<Error> {
        let peer = peer.into();
        self.with(|portals| portals.resolve(peer).ok().and_then(|peer| portals.connections().failure(peer)))
    }

    /// Opens the portal `wanted`, or else the lowest that is free. Its entries post their events to `events`.
    ///
    /// # Errors
    ///
    /// [`InUse`] if it is open; [`LimitReached`] if all are; [`StaleHandle`]; [`InvalidArgument`]
    /// for an index beyond the limit, or flow control without a queue.
    pub fn open_portal(
        &self,
        wanted: Option<Portal>,
        events: Option<EventQueue>,
        options: PortalOptions,
    ) -> Result<Portal> {
        self.try_with(|portals| portals.open_portal(wanted, events, options))
    }

    /// Closes a portal, and forgets its unexpected headers.
    ///
    /// # Errors
    ///
    /// [`InUse`] while it has entries; [`InvalidArgument`] if it is not open.
    pub fn close_portal(&self, portal: Portal) -> Result<()> {
        self.try_with(|portals| portals.close_portal(portal))
    }

    /// Lets a portal take operations again.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] if it is not open.
    pub fn enable_portal(&self, portal: Portal) -> Result<()> {
        self.try_with(|portals| portals.set_enabled(portal, true).map(drop))
    }

    /// Appends an entry. One for the priority list first matches the unexpected headers, oldest
    /// first, and is not linked if that uses it up.
    ///
    /// # Errors
    ///
    /// [`LimitReached`]; [`StaleHandle`]; [`InvalidArgument`] if the portal is not open, or the
    /// entry does not suit this kind of interface.
    #[inline(always)]
    pub fn append(&self, portal: Portal, entry: MatchEntry) -> Result<EntryHandle> {
        self.node.runner().enter()?.portals(self.kind).append(portal, entry)
    }

    /// Takes an entry off its list. If this succeeds, nothing more lands in it.
    ///
    /// # Errors
    ///
    /// [`InUse`] while an operation or an unexpected header needs it; [`StaleHandle`] once it has
    /// unlinked itself. Either way, its events tell the rest.
    pub fn unlink(&self, entry: EntryHandle) -> Result<()> {
        self.try_with(|portals| portals.unlink(entry))
    }

    /// Reports the unexpected headers that `entry` would match, as [search](super::EventKind::Search)
    /// events, and leaves them there.
    ///
    /// # Errors
    ///
    /// As for [`Self::append`].
    pub fn search(&self, portal: Portal, entry: MatchEntry) -> Result<()> {
        self.node.progress();
        self.try_with(|portals| portals.search(portal, entry, false))
    }

    /// Matches the unexpected headers as [`Self::append`] would, but never links `entry`.
    ///
    /// # Errors
    ///
    /// As for [`Self::append`].
    pub fn search_and_claim(&self, portal: Portal, entry: MatchEntry) -> Result<()> {
        self.node.progress();
        self.try_with(|portals| portals.search(portal, entry, true))
    }

    /// Binds a memory descriptor.
    ///
    /// # Errors
    ///
    /// [`LimitReached`]; [`StaleHandle`].
    pub fn bind(&self, descriptor: MemoryDescriptor) -> Result<DescriptorHandle> {
        self.try_with(|portals| portals.bind(descriptor))
    }

    /// Releases a memory descriptor. Acks that it has asked for still come.
    ///
    /// # Errors
    ///
    /// [`InUse`] while an operation or a trigger needs its memory; [`StaleHandle`].
    pub fn release(&self, descriptor: DescriptorHandle) -> Result<()> {
        let release = || self.try_with(|portals| portals.release(descriptor));
        release().or_else(|_| {
            self.node.progress();
            release()
        })
    }

    /// Creates an event queue. Beyond `capacity` it loses its oldest events, unless flow control steps in.
    ///
    /// # Errors
    ///
    /// [`LimitReached`].
    pub fn create_event_queue(&self, capacity: usize) -> Result<EventQueue> {
        self.try_with(|portals| portals.create_event_queue(capacity))
    }

    /// Frees an event queue. Events meant for it are dropped from then on.
    ///
    /// # Errors
    ///
    /// [`StaleHandle`].
    pub fn free_event_queue(&self, queue: EventQueue) -> Result<()> {
        self.try_with(|portals| portals.free_event_queue(queue))
    }

    /// Creates a counter at zero.
    ///
    /// # Errors
    ///
    /// [`LimitReached`].
    pub fn create_counter(&self) -> Result<Counter> {
        self.try_with(|portals| portals.create_counter())
    }

    /// Frees a counter, and cancels the triggers that wait on it.
    ///
    /// # Errors
    ///
    /// [`StaleHandle`].
    pub fn free_counter(&self, counter: Counter) -> Result<()> {
        self.try_with(|portals| portals.free_counter(counter))
    }

    /// Adds to a counter.
    ///
    /// # Errors
    ///
    /// [`StaleHandle`].
    pub fn increment(&self, counter: Counter, more: Count) -> Result<()> {
        self.try_with(|portals| portals.increment(counter, more))
    }

    /// Sets a counter.
    ///
    /// # Errors
    ///
    /// [`StaleHandle`].
    pub fn set_count(&self, counter: Counter, count: Count) -> Result<()> {
        self.try_with(|portals| portals.set_count(counter, count))
    }
}

impl Clone for Interface {
    fn clone(&self) -> Self {
        if !self.node.runner().is_inherited() {
            self.with(|portals| portals.state.users += 1);
        }
        Self { node: self.node.clone(), kind: self.kind }
    }
}
