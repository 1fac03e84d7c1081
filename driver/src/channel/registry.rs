//! An endpoint's registrations, so that a buffer is registered once however many channels use it.
//!
//! Whoever holds a [`Memory`](super::Memory) keeps its bytes mapped, so another within those bytes may share
//! its registration. That promise covers the holder's own range, and not the rest of a wider registration that
//! it shares. So holders are looked up, and never registrations, and none that is found can be stale.

use std::collections::BTreeMap;

use portcullis_verbs::Access;

use super::{Id, Placement};
use crate::error::error;
use crate::memory::Registered;
use crate::{Buffer, Node, Result};

/// A registration, and where a holder's bytes start in it.
#[derive(Clone)]
pub(super) struct Share {
    pub registered: Registered,
    pub offset: usize,
    pub is_writable: bool,
}

struct Holder {
    end: usize,
    on_device: bool,
    share: Share,
}

/// The holders, by their first address.
#[derive(Default)]
pub(super) struct Registry(BTreeMap<(usize, Id), Holder>);

/// What a new holder asks for.
pub(super) struct Claim<'a> {
    pub id: Id,
    pub buffer: &'a Buffer,
    pub placement: Placement<'a>,
    pub must_be_writable: bool,
}

impl Registry {
    /// Shares a registration that covers the buffer, or makes one.
    pub fn hold(&mut self, node: &Node, claim: &Claim<'_>) -> Result<Share> {
        let start = claim.buffer.contiguous();
        let start =
            start.ok_or_else(|| error!(InvalidArgument, "an I/O vector cannot be registered"))?.addr();
        let (end, on_device) = (start.saturating_add(claim.buffer.len()), claim.placement.on_device);
        let covering = self.0.range(..=(start, Id::MAX)).rev().find(|(_, it)| {
            end <= it.end && it.on_device == on_device && (it.share.is_writable || !claim.must_be_writable)
        });
        let share = match covering {
            Some(((first, _), it)) => Share { offset: it.share.offset + (start - first), ..it.share.clone() },
            None => register(node, claim)?,
        };
        self.0.insert((start, claim.id), Holder { end, on_device, share: share.clone() });
        Ok(share)
    }

    pub fn release(&mut self, buffer: &Buffer, id: Id) {
        if let Some(start) = buffer.contiguous() {
            self.0.remove(&(start.addr(), id));
        }
    }
}

/// A buffer that is sent from is often received into as well, so it is made writable if it can be. Its key
/// is told to no peer before a receive is posted in it.
fn register(node: &Node, claim: &Claim<'_>) -> Result<Share> {
    let mut access = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
    access.set(Access::REMOTE_READ, claim.placement.on_device && node.settings().flush);
    let with = |access: Access| {
        let registered = node.register(claim.buffer, access, claim.placement.dma_buf)?;
        Ok(Share { registered, offset: 0, is_writable: !access.is_empty() })
    };
    with(access).or_else(|cause| if claim.must_be_writable { Err(cause) } else { with(Access::empty()) })
}
