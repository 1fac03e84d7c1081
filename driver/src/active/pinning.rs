//! Registering memory outside the worker's lock.
//!
//! Registering and deregistering are system calls that take from microseconds to milliseconds, while other
//! threads wait for the lock. So they are listed here, and the thread that releases the lock does them.

use std::sync::Arc;

use super::Active;
use crate::Buffer;
use crate::connection::{Path, Peer, Rails};
use crate::memory::{Exposed, Registrar, Role};

/// A contiguous part of a payload, and the path by which it is read.
pub(super) struct Piece {
    pub path: Path,
    pub memory: Exposed,
}

impl Piece {
    pub(super) fn all(buffer: &Buffer, path: Path) -> impl Iterator<Item = Self> + use<> {
        buffer.pieces().into_iter().map(move |piece| Self { path, memory: piece.into() })
    }
}

/// What waits for a registration.
enum Need {
    /// The first message of the peer's backlog, each piece's rail, and the least that is worth registering for it alone.
    Source(Vec<Piece>, Vec<u8>, usize),
    /// A fragment, its memory and rail, and the block around that.
    Target(usize, Exposed, u8, Buffer),
}

struct Request {
    need: Need,
    rails: Arc<Rails>,
    peer: Peer,
    life: u32,
}

fn registrar(rails: &Rails, rail: u8) -> &Registrar {
    &rails.adapters[usize::from(rail)].registrar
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
        for Request { need, rails, .. } in &mut self.requests {
            match need {
                Need::Target(_, memory, rail, block) => {
                    registrar(rails, *rail).expose(memory, Role::Local, block, 0)
                }
                Need::Source(pieces, numbers, once_from) => {
                    let is_pinned = |(Piece { memory, .. }, &rail): (&mut Piece, _)| {
                        registrar(rails, rail).expose(
                            memory,
                            Role::Source,
                            &memory.buffer.clone(),
                            *once_from,
                        );
                        memory.pinned.is_some()
                    };
                    if !pieces.iter_mut().zip(&*numbers).all(is_pinned) {
                        pieces.clear();
                    }
                }
            }
        }
    }
}

impl Active {
    fn rail_on(&self, peer: Peer, path: Path) -> u8 {
        self.connections
            .link_on(peer, path)
            .and_then(|link| link.rail())
            .expect("its path has just been found")
    }

    fn ask(&mut self, peer: Peer, need: Need) {
        let (rails, life) = (Arc::clone(&self.connections.rails), self.connections.life(peer));
        self.pinning.requests.push(Request { need, rails, peer, life });
        self.connections.mark_pending();
    }

    /// The pieces of a payload, if they are registered already. Otherwise they go to [`Self::offer_pinned`] once they are.
    pub(super) fn pin_source(
        &mut self,
        peer: Peer,
        mut pieces: Vec<Piece>,
        once_from: usize,
    ) -> Option<Vec<Piece>> {
        let is_at_hand = |Piece { path, memory }: &mut Piece| {
            registrar(&self.connections.rails, self.rail_on(peer, *path)).try_expose(memory, Role::Source)
        };
        if pieces.iter_mut().all(is_at_hand) {
            return Some(pieces);
        }
        let rails = pieces.iter().map(|piece| self.rail_on(peer, piece.path)).collect();
        self.ask(peer, Need::Source(pieces, rails, once_from));
        None
    }

    /// Likewise for a fragment's target, which goes to [`Self::read_fragment`].
    pub(super) fn pin_target(
        &mut self,
        (peer, rail): (Peer, u8),
        fragment: usize,
        mut target: Exposed,
        block: Buffer,
    ) -> Option<Exposed> {
        if registrar(&self.connections.rails, rail).try_expose(&mut target, Role::Local) {
            return Some(target);
        }
        self.ask(peer, Need::Target(fragment, target, rail, block));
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
                Need::Source(pieces, ..) if is_current => self.offer_pinned(peer, pieces),
                Need::Target(fragment, memory, ..) if is_current => self.read_fragment(fragment, memory),
                Need::Source(pieces, ..) => pieces.into_iter().for_each(|piece| self.unpin(piece.memory)),
                Need::Target(_, memory, ..) => self.unpin(memory),
            }
        }
        self.drain_backlogs();
        self.connections.transports.flush();
    }
}
