//! One-sided windows: memory that the members of a group read and write with no help from its owner.
//!
//! A [`Window`] is made by a whole [`Group`]. Puts, gets and atomics are methods of an [`Epoch`],
//! which one of three kinds of synchronisation opens:
//!
//! | Call | Gives | Who takes part |
//! |---|---|---|
//! | [`Window::post`] and [`Window::start`] | [`Exposure`] and [`Access`] | each target and its origins |
//! | [`Window::fence`] | [`Fence`] | every member |
//! | [`Window::lock`] and [`Window::lock_all`] | [`Lock`] | the origin alone |
//!
//! ```
//! use portcullis::portals::Operation;
//! use portcullis::window::{Assertions, Window};
//! use portcullis::{Job, Rank, Settings};
//!
//! Job::in_threads(4, &Settings::default(), |job| {
//!     let window = Window::allocate(&job.world(), 8)?;
//!     let epoch = window.fence(Assertions::NO_PRECEDE)?;
//!     epoch.accumulate(Rank(0), 0, Operation::Sum, &[10_u64])?;
//!     epoch.close()?;
//!     if job.rank() == Rank(0) {
//!         assert_eq!(window.memory().get::<u64>(0)?, 40);
//!     }
//!     window.free()
//! })?;
//! # Ok::<(), portcullis::Error>(())
//! ```
//!
//! An epoch that has ended cannot be used:
//!
//! ```compile_fail,E0382
//! # use portcullis::{Rank, window::{Assertions, LockKind, Window}};
//! # fn misuse(window: &Window) -> portcullis::Result<()> {
//! let epoch = window.lock(Rank(1), LockKind::Exclusive, Assertions::empty())?;
//! epoch.unlock()?;
//! epoch.put(Rank(1), 0, &[1_u8])
//! # }
//! ```
//!
//! Nor can a window be freed under an open one:
//!
//! ```compile_fail,E0505
//! # use portcullis::{Rank, window::{Assertions, Window}};
//! # fn misuse(window: Window) -> portcullis::Result<()> {
//! let epoch = window.fence(Assertions::empty())?;
//! window.free()?;
//! epoch.put(Rank(1), 0, &[1_u8])
//! # }
//! ```
//!
//! Each epoch is ended by a call: [`Access::complete`], [`Fence::close`] or [`Lock::unlock`]. One that
//! is dropped instead, as `?` and a panic do, is abandoned, and the waits that depend on it fail.
//!
//! Ranks are places in the window's group, and offsets are in bytes. A call waits for as long as the
//! ranks that it needs are alive, unless [`Window::set_timeout`] bounds that.

// The layout, for readers of the source. `create` and `leave` are a window's two ends. `members`
// says where each member's memory is, and `control` what lies in the part that synchronises.
// `transfer` and `atomic` reach that memory by the CPU, the adapter or `software` RMA. `active`, `fence`
// and `lock` are the epochs. `signal` is how the first two wait, and `tickets` how a lock does.
// `borrowed` moves long slices with no copy, and `latch` makes long accumulates atomic.
// `abandon` ends an epoch that was dropped, and `rounds` finds out when all members have left.
// `service` holds all that changes, so that it can answer control messages while the application computes.

#![deny(unsafe_code)]

mod abandon;
mod active;
mod atomic;
mod borrowed;
mod connect;
mod control;
mod create;
mod epoch;
mod explain;
mod fence;
mod latch;
mod leave;
mod lock;
mod members;
mod rounds;
mod service;
mod signal;
mod software;
mod state;
#[cfg(all(test, feature = "sim"))]
mod tests;
mod tickets;
mod timeout;
mod transfer;

use std::fmt;
use std::time::Duration;

pub use self::active::{Access, Exposure};
use self::control::{Layout, RankSet};
pub use self::epoch::{Assertions, Epoch};
pub use self::fence::Fence;
pub use self::lock::{Lock, LockKind};
use self::members::{Members, Method, Part};
use self::service::{Desk, Windows};
use self::state::State;
use crate::connection::Peer;
use crate::error::error;
use crate::inspect::Topic;
use crate::node::Worker;
use crate::portals::state::Portals;
use crate::{Buffer, Error, Group, Rank, Result};

/// Memory on each member of a group, which all of them can reach. Threads may share it.
///
/// End it with [`Self::free`]. Dropping it waits only for this rank's own operations: its memory
/// then stays open to the others until all have let go, or the node closes.
pub struct Window {
    group: Group,
    /// The same on every member, and on no other window of the job.
    id: u64,
    /// Where the service keeps its state.
    place: usize,
    memory: Buffer,
    members: Members,
    layout: Layout,
    /// Who does the atomics on each [`Part`]. A word has one atomic domain, so it is the same for all.
    methods: [Method; 2],
    /// Whether its memory is registered with every member's adapter.
    is_registered: bool,
    /// Whether every member has several rails, and a helper thread to serve a transfer over them.
    may_stripe: bool,
    /// The targets of the epoch that [`Self::start`] has opened.
    targets: RankSet,
    /// The longest that any one wait lasts.
    timeout: Option<Duration>,
}

/// A window, with the worker in hand. No method blocks.
struct Context<'a, 'b> {
    window: &'a Window,
    state: &'a mut State,
    desk: &'a mut Desk,
    portals: &'a mut Portals<'b>,
}

impl Window {
    /// The most members.
    pub const MAX_RANKS: u32 = u16::MAX as u32;

    /// The group that made it.
    pub fn group(&self) -> &Group {
        &self.group
    }

    /// This rank's memory. Others may change it whenever their epochs allow.
    pub fn memory(&self) -> &Buffer {
        &self.memory
    }

    /// How many bytes a member has, or `None` if there is no such member.
    pub fn len_of(&self, rank: Rank) -> Option<usize> {
        self.members.len_of(rank)
    }

    #[inline]
    fn method(&self, part: Part) -> Method {
        self.methods[part as usize]
    }

    #[inline]
    fn check_member(&self, rank: Rank) -> Result<()> {
        if rank.0 < self.members.count() { Ok(()) } else { Err(self.no_such_member(rank)) }
    }

    #[cold]
    fn no_such_member(&self, rank: Rank) -> Error {
        let last = self.members.count() - 1;
        error!(InvalidArgument, "rank {rank} is not in the window's group, whose ranks are 0 to {last}")
    }

    #[inline(always)]
    fn within<T>(&self, worker: &mut Worker, call: impl FnOnce(&mut Context<'_, '_>) -> T) -> T {
        worker.serve(
            #[inline(always)]
            |windows: &mut Windows, portals| {
                let (state, desk) = (&mut windows.states[self.place], &mut windows.desk);
                call(&mut Context { window: self, state, desk, portals })
            },
        )
    }

    #[inline]
    fn with<T>(&self, call: impl FnOnce(&mut Context<'_, '_>) -> T) -> T {
        self.within(&mut self.group.node().runner().lock(), call)
    }

    /// Waits for work in flight, or for room for more.
    #[inline]
    fn until<T>(&self, ready: impl FnMut(&mut Context<'_, '_>) -> Option<Result<T>>) -> Result<T> {
        self.until_time_out(ready)?.ok_or_else(|| self.give_up_work())
    }

    /// `None` means that the window's time-out has passed.
    #[inline(always)]
    fn until_time_out<T>(
        &self,
        mut ready: impl FnMut(&mut Context<'_, '_>) -> Option<Result<T>>,
    ) -> Result<Option<T>> {
        let (runner, topic) = (self.group.node().runner(), || Topic::Window(self.place));
        let outcome = runner.wait_on(
            topic,
            self.timeout,
            #[inline(always)]
            |worker| {
                self.within(
                    worker,
                    #[inline(always)]
                    |context| ready(context).or_else(|| context.state.check_kept().err().map(Err)),
                )
            },
        );
        outcome?.transpose()
    }
}

impl Context<'_, '_> {
    /// A member's rank in the job.
    #[inline]
    fn in_job(&self, member: Rank) -> Rank {
        self.window.group.members()[member.0 as usize]
    }

    #[inline]
    fn peer(&mut self, member: Rank) -> Peer {
        self.portals.resolve(self.in_job(member).into()).expect("every member is in the map")
    }

    /// Fails if a member is known to be lost, or we have given up. Mapped memory would not say so.
    #[inline(always)]
    fn check_alive(&mut self, member: Rank) -> Result<()> {
        if self.desk.losses == 0 { Ok(()) } else { self.check_after_losses(member) }
    }

    #[cold]
    fn check_after_losses(&mut self, member: Rank) -> Result<()> {
        self.state.check_kept()?;
        let peer = self.peer(member);
        self.portals.connections().failure(peer).map_or(Ok(()), Err)
    }

    /// Makes sure that a member's loss would be noticed, and fails if it is lost or has left.
    fn watch(&mut self, member: Rank) -> Result<()> {
        self.state.check_kept()?;
        if member == self.state.rank {
            // Its own signals may go through the adapter, and that queue pair can fail too.
            let own = if self.window.is_registered { self.queue_pair(member) } else { self.peer(member) };
            return self.portals.connections().failure(own).map_or(Ok(()), Err);
        }
        let peer = self.peer(member);
        self.portals.connections().failure(peer).map_or(Ok(()), Err)?;
        self.portals.connections().reach(peer);
        self.inquire(member);
        if self.state.left.contains(&member) {
            let member = self.in_job(member);
            return Err(error!(PeerFailed, "rank {member} has freed or dropped the window, or given it up"));
        }
        Ok(())
    }
}

/// Shows its open epochs, and whom they wait for.
impl fmt::Debug for Window {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = self.with(|context| context.state.describe());
        formatter.write_str(&words)
    }
}
