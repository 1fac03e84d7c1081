//! A protocol that shares a node's connections and progress, but needs no matching: its messages
//! pass Portals by, under a slot that no interface has.

use std::any::Any;

use super::engine::Engine;
use super::wire::Message;
use crate::Error;
use crate::fabric::{Buffer, Fabric, Handling, Peer};
use crate::inspect::Report;

const SLOT: u8 = u8::MAX;

pub(crate) trait Tenant: Any + Send {
    /// Runs for each message from a peer's tenant, which is in [`Fabric::payload`].
    fn hear(&mut self, fabric: &mut Fabric, peer: Peer);

    /// Runs after a peer is lost. It may run again for the same peer.
    fn peer_lost(&mut self, peer: Peer, cause: &Error);

    /// Adds what it holds and waits for to a report.
    fn explain(&self, fabric: &Fabric, report: &mut Report);
}

/// Sends a short message to a peer's tenant. `false` means that it has not left yet, or never will.
pub(crate) fn tell(fabric: &mut Fabric, peer: Peer, bytes: &[u8]) -> bool {
    let header = Message { slot: SLOT, ..Message::default() }.header();
    let has_left = fabric.try_send(peer, header, bytes.len(), |frame| frame.copy_from_slice(bytes));
    if !has_left {
        fabric.send(peer, &header, Buffer::empty().snapshot(bytes), Handling::InOrder, None);
    }
    has_left
}

impl Engine {
    /// The tenant, which is made on first use, and the fabric.
    #[inline]
    pub(crate) fn tenant<T: Tenant + Default>(&mut self) -> (&mut T, &mut Fabric) {
        let tenant: &mut dyn Any = &mut **self.tenant.get_or_insert_with(|| Box::new(T::default()));
        (tenant.downcast_mut().expect("a node has one tenant"), &mut self.fabric)
    }

    /// Hands over a message that no interface takes, and says whether it was the tenant's.
    pub(super) fn offer_to_tenant(&mut self, peer: Peer, message: &Message) -> bool {
        let is_ours = message.slot == SLOT && self.fabric.payload().is_some();
        self.tenant.as_mut().filter(|_| is_ours).map(|tenant| tenant.hear(&mut self.fabric, peer)).is_some()
    }
}
