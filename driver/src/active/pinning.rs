//! Registering memory outside the worker's lock.
//!
//! Registering and deregistering are system calls that take from microseconds to milliseconds, while other
//! threads wait for the lock. So they are listed here, and the thread that releases the lock does them.

use std::sync::Arc;

use portcullis_verbs::Access;

use super::Active;
use crate::Buffer;
use crate::connection::Peer;
use crate::memory::{Exposed, Registrar};

/// What waits for a registration.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    /// The first message of the peer's backlog.
    Offer,
    Fragment(usize),
}

struct Request {
    /// That of the rail which the peer's link is on.
    registrar: Option<Arc<Registrar>>,
    memory: Exposed,
    access: Access,
    purpose: Purpose,
    peer: Peer,
    life: u32,
}

#[derive(Default)]
pub(super) struct Pinning {
    requests: Vec<Request>,
    used: Vec<Exposed>,
}

/// Registrations to make and to end, which need no lock.
pub(crate) struct Registrations {
    pinning: Pinning,
}

impl Registrations {
    pub(crate) fn run(&mut self) {
        self.pinning.used.clear();
        for Request { registrar, memory, access, .. } in &mut self.pinning.requests {
            memory.pinned = registrar.as_ref().and_then(|it| it.pin(&memory.buffer, *access));
        }
    }
}

impl Active {
    /// The registration that `buffer` keeps. If it has none, one is asked for on behalf of `purpose`.
    pub(super) fn pin(
        &mut self,
        buffer: &Buffer,
        access: Access,
        (peer, purpose): (Peer, Purpose),
    ) -> Option<Exposed> {
        let registrar = self.connections.adapter_towards(peer).map(|adapter| &adapter.registrar);
        let pinned = registrar.and_then(|registrar| registrar.kept(buffer));
        let memory = Exposed { pinned, buffer: buffer.clone() };
        if memory.pinned.is_some() {
            return Some(memory);
        }
        self.pinning.requests.push(Request {
            registrar: registrar.cloned(),
            memory,
            access,
            purpose,
            peer,
            life: self.connections.life(peer),
        });
        self.connections.mark_pending();
        None
    }

    pub(super) fn unpin(&mut self, memory: Exposed) {
        if memory.holds_last_pin() {
            self.pinning.used.push(memory);
            self.connections.mark_pending();
        }
    }

    #[inline]
    pub(crate) fn has_registrations(&self) -> bool {
        !(self.pinning.requests.is_empty() && self.pinning.used.is_empty())
    }

    pub(crate) fn take_registrations(&mut self) -> Option<Registrations> {
        self.has_registrations().then(|| Registrations { pinning: std::mem::take(&mut self.pinning) })
    }

    /// Goes on with what waited for registrations that have [run](Registrations::run).
    pub(crate) fn use_registrations(&mut self, registrations: Registrations) {
        for Request { memory, purpose, peer, life, .. } in registrations.pinning.requests {
            match purpose {
                _ if life != self.connections.life(peer) => self.unpin(memory),
                Purpose::Offer => self.offer_pinned(peer, memory),
                Purpose::Fragment(fragment) => self.read_fragment(fragment, memory),
            }
        }
        self.drain_backlogs();
        self.connections.transports.flush();
    }
}
