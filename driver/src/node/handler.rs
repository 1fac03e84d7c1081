//! The seam between a worker and the protocols that it runs.
//!
//! Every protocol above active messages must move while the program does not, so each is a [`Handler`]: a
//! state machine that the worker calls with whatever concerns it. A handler never blocks, and reaches the
//! rest of the worker only through its [`Core`].

use std::any::Any;

use super::Core;
use crate::active::{Body, HANDLERS, HandlerId, Header, Outcome};
use crate::connection::Peer;
use crate::inspect::{Report, Topic};
use crate::{Error, Rank};

/// What a control message says, in words that mean what its handler likes.
pub(crate) type Words = [u64; 3];

/// A control message that has arrived.
#[derive(Clone, Copy)]
pub(crate) struct Control {
    pub peer: Peer,
    /// Its sender's rank, as that claims.
    pub source: Rank,
    pub words: Words,
}

/// A protocol that a worker runs. What it does not expect, it ignores.
pub(crate) trait Handler: Any + Send {
    /// A data message has come whole.
    fn on_message(&mut self, _: &mut Core, _: Peer, _: &Header, _payload: &[u8]) {}

    /// The header of a data message has come. `start` is its payload, if that came too.
    fn on_long_message(&mut self, core: &mut Core, _: &Header, body: Body, _start: &[u8]) {
        core.active.discard(body);
    }

    fn on_control(&mut self, _: &mut Core, _: &Control, _data: &[u8]) {}

    /// One of its tokens has come back.
    fn on_done(&mut self, _: &mut Core, _: Peer, _token: u64, _: Outcome) {}

    /// The time that it gave to [`Core::set_alarm`] has come.
    fn on_alarm(&mut self, _: &mut Core) {}

    fn on_connected(&mut self, _: &mut Core, _: Peer) {}

    /// A connection has ended, and the tokens for it have come back. It may run again for the same peer.
    fn on_peer_failure(&mut self, _: &mut Core, _: Peer, _cause: &Error) {}

    /// The [membership](super::Membership) has learnt that a rank is gone, or that it has died.
    fn on_departure(&mut self, _: &mut Core, _: Rank) {}

    /// Someone sleeps. The handler wakes the tasks, and counts the news, that it has not yet.
    fn publish(&mut self, _: &mut Core) {}

    /// The node is closing. It runs until the handler says that nothing is left to wait for.
    fn wind_down(&mut self, _: &mut Core) -> bool {
        true
    }

    /// The process is exiting with the node open. It runs until the handler says that no completed send depends on it.
    fn on_exit(&mut self, _: &mut Core) -> bool {
        true
    }

    /// Whether it relies on the connection to a peer, which must then stay open however idle it is.
    fn needs_link(&self, _: &Core, _: Peer) -> bool {
        true
    }

    /// An idle connection has been closed. Either end may forget the other before it is made again.
    fn on_rested(&mut self, _: &mut Core, _: Peer) {}

    /// Whether it may keep a [`Peer`] after that is lost, so that the number must not be used again.
    fn keeps_lost_peers(&self) -> bool {
        true
    }

    /// Adds what it holds and waits for to a report.
    fn explain(&mut self, core: &mut Core, report: &mut Report);

    /// What a wait is for, if the topic is this handler's and still stands.
    fn describe_wait(&self, _: Topic) -> Option<String> {
        None
    }
}

/// A handler with its place, which no other type has.
pub(crate) trait Addressed: Handler {
    const ID: HandlerId;
}

/// A worker's handlers, by id.
#[derive(Default)]
pub(super) struct Handlers([Option<Box<dyn Handler>>; HANDLERS]);

impl Handlers {
    pub(super) fn install<H: Addressed>(&mut self, handler: H) {
        let earlier = self.0[usize::from(H::ID.0)].replace(Box::new(handler));
        assert!(earlier.is_none(), "two handlers have one id");
    }

    #[inline(always)]
    pub(super) fn at(&mut self, id: HandlerId) -> Option<&mut dyn Handler> {
        self.0[usize::from(id.0)].as_deref_mut()
    }

    #[inline(always)]
    pub(super) fn get<H: Addressed>(&mut self) -> Option<&mut H> {
        let handler = self.at(H::ID)?;
        debug_assert!((&*handler as &dyn Any).is::<H>());
        // SAFETY: only `install` fills a place, and no two types have one id. Asking its type would cost a call.
        Some(unsafe { &mut *std::ptr::from_mut(handler).cast::<H>() })
    }

    pub(super) fn iter_mut(&mut self) -> impl DoubleEndedIterator<Item = &mut Box<dyn Handler>> {
        self.0.iter_mut().flatten()
    }
}
