//! Registering memory outside the worker's lock.
//!
//! Registering and deregistering are system calls that take from microseconds to milliseconds, while other
//! threads wait for the lock. So they are listed here, and the thread that releases the lock does them.

use std::sync::Arc;

use super::Active;
use crate::Buffer;
use crate::connection::Peer;
use crate::memory::{Exposed, Registrar, Role};

/// What waits for a registration.
enum Need {
    /// The first message of the peer's backlog, and the least that is worth registering for it alone.
    Source(Vec<Exposed>, usize),
    /// A fragment, its memory, and the block around that.
    Target(usize, Exposed, Buffer),
}

struct Request {
    need: Need,
    registrar: Arc<Registrar>,
    peer: Peer,
    life: u32,
}

/// Registrations to make and to end, which need no lock.
#[derive(Default)]
pub(crate) struct Pinning {
    requests: Vec<Request>,
    used: Vec<Exposed>,
}

impl Pinning {
    pub(crate) fn run(&mut self) {
        self.used.clear();
        for Request { need, registrar, .. } in &mut self.requests {
            match need {
                Need::Target(_, memory, block) => registrar.expose(memory, Role::Local, block, 0),
                Need::Source(pieces, once_from) => {
                    let is_pinned = |piece: &mut Exposed| {
                        registrar.expose(piece, Role::Source, &piece.buffer.clone(), *once_from);
                        piece.pinned.is_some()
                    };
                    if !pieces.iter_mut().all(is_pinned) {
                        pieces.clear();
                    }
                }
            }
        }
    }
}

impl Active {
    fn registrar(&self, peer: Peer) -> Option<Arc<Registrar>> {
        self.connections.adapter_towards(peer).map(|adapter| Arc::clone(&adapter.registrar))
    }

    fn ask(&mut self, peer: Peer, registrar: Arc<Registrar>, need: Need) {
        self.pinning.requests.push(Request { need, registrar, peer, life: self.connections.life(peer) });
        self.connections.mark_pending();
    }

    /// The pieces of a payload, if they are registered already. Otherwise they go to [`Self::offer_pinned`] once they are.
    pub(super) fn pin_source(
        &mut self,
        peer: Peer,
        mut pieces: Vec<Exposed>,
        once_from: usize,
    ) -> Option<Vec<Exposed>> {
        let registrar = self.registrar(peer)?;
        if pieces.iter_mut().all(|piece| registrar.try_expose(piece, Role::Source)) {
            return Some(pieces);
        }
        self.ask(peer, registrar, Need::Source(pieces, once_from));
        None
    }

    /// Likewise for a fragment's target, which goes to [`Self::read_fragment`].
    pub(super) fn pin_target(
        &mut self,
        peer: Peer,
        fragment: usize,
        mut target: Exposed,
        block: Buffer,
    ) -> Option<Exposed> {
        let registrar = self.registrar(peer)?;
        if registrar.try_expose(&mut target, Role::Local) {
            return Some(target);
        }
        self.ask(peer, registrar, Need::Target(fragment, target, block));
        None
    }

    /// Lets go of memory whose window, if it has one, is closed.
    pub(super) fn unpin(&mut self, mut memory: Exposed) {
        self.connections.rails.adapters.iter().for_each(|adapter| adapter.registrar.recycle(&mut memory));
        if memory.pinned.as_ref().is_some_and(|pinned| pinned.is_sole()) {
            self.pinning.used.push(memory);
            self.connections.mark_pending();
        }
    }

    #[inline]
    pub(crate) fn has_registrations(&self) -> bool {
        !(self.pinning.requests.is_empty() && self.pinning.used.is_empty())
    }

    /// One request at a time, so that its transfer moves while the next is registered.
    pub(crate) fn take_registrations(&mut self) -> Option<Pinning> {
        self.has_registrations().then(|| {
            let Pinning { requests, used } = &mut self.pinning;
            Pinning {
                requests: requests.drain(..requests.len().min(1)).collect(),
                used: std::mem::take(used),
            }
        })
    }

    /// Goes on with what waited for registrations that have [run](Pinning::run).
    pub(crate) fn use_registrations(&mut self, done: Pinning) {
        for Request { need, peer, life, .. } in done.requests {
            let is_current = life == self.connections.life(peer);
            match need {
                Need::Source(pieces, _) if is_current => self.offer_pinned(peer, pieces),
                Need::Target(fragment, memory, _) if is_current => self.read_fragment(fragment, memory),
                Need::Source(pieces, _) => pieces.into_iter().for_each(|piece| self.unpin(piece)),
                Need::Target(_, memory, _) => self.unpin(memory),
            }
        }
        self.drain_backlogs();
        self.connections.transports.flush();
    }
}
