//! Memory that is registered for sends or for receives.

use super::registry::{Claim, Share};
use super::{Endpoint, Id, Placement};
use crate::error::error;
use crate::memory::Registered;
use crate::{Buffer, Result};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Sending,
    Receiving,
}

/// A registered buffer. It serves all of its endpoint's channels, unless it is read-only and can only be sent from.
///
/// Dropping it waits for the sends and flushes that read it. A channel that still has a receive in
/// it is closed.
pub struct Memory {
    pub(super) id: Id,
    pub(super) needs_flush: bool,
    /// An empty buffer cannot be registered, and need not be. Nor need any over TCP.
    share: Option<Share>,
    buffer: Buffer,
    endpoint: Endpoint,
}

impl Memory {
    pub(super) fn new(
        endpoint: &Endpoint,
        purpose: Purpose,
        buffer: &Buffer,
        placement: Placement<'_>,
    ) -> Result<Self> {
        if endpoint.is_over_tcp() && (placement.on_device || placement.dma_buf.is_some()) {
            return Err(error!(InvalidArgument, "TCP carries only host memory"));
        }
        let needs_flush = placement.on_device && endpoint.node().settings().flush;
        let must_be_writable = purpose == Purpose::Receiving;
        let id = endpoint.try_with(|switch, core| {
            if needs_flush && must_be_writable {
                core.connections().prepare_flushes()?;
            }
            Ok(switch.new_id())
        })?;
        let claim = Claim { id, buffer, placement, must_be_writable };
        let share = (!buffer.is_empty() && !endpoint.is_over_tcp())
            .then(|| endpoint.registry.lock().hold(endpoint.node(), &claim));
        Ok(Self {
            id,
            needs_flush,
            share: share.transpose()?,
            buffer: buffer.clone(),
            endpoint: endpoint.clone(),
        })
    }

    /// The `length` bytes from `offset` on.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if they are out of bounds.
    pub fn span(&self, offset: usize, length: usize) -> Result<Span<'_>> {
        self.buffer.check(offset, length)?;
        Ok(Span { memory: Some(self), offset, length })
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.endpoint.is_inherited() {
            return;
        }
        let users = self.endpoint.with(|switch, core| {
            let users = switch.users_of(self.id);
            for &id in &users {
                if switch.may_be_written(id, Some(self.id)) {
                    switch.shut(core, id, "memory was deregistered under one of its receives");
                }
            }
            users
        });
        self.endpoint.settle(&users, Some(self.id));
        self.endpoint.registry.lock().release(&self.buffer, self.id);
    }
}

/// A part of some [`Memory`]. The default is empty, and needs none.
#[derive(Clone, Copy, Default)]
pub struct Span<'a> {
    memory: Option<&'a Memory>,
    offset: usize,
    length: usize,
}

impl<'a> Span<'a> {
    pub(super) fn len(&self) -> usize {
        self.length
    }

    /// Its memory's id and its bytes, unless it is empty.
    pub(super) fn bytes(&self) -> Option<(Id, Buffer)> {
        self.memory
            .filter(|_| self.length > 0)
            .map(|memory| (memory.id, memory.buffer.part(self.offset, self.length)))
    }

    /// Its memory, the registration and its offset there, unless it is empty or travels over TCP.
    pub(super) fn parts(&self) -> Option<(&'a Memory, &'a Registered, usize)> {
        let memory = self.memory.filter(|_| self.length > 0)?;
        let share = memory.share.as_ref()?;
        Some((memory, &share.registered, share.offset + self.offset))
    }

    /// A key that the adapter refuses would end every channel to the peer, so it is refused here.
    pub(super) fn check(&self, endpoint: &Endpoint, purpose: Purpose) -> Result<()> {
        match self.memory.filter(|_| self.length > 0) {
            Some(memory) if memory.endpoint.node().id() != endpoint.node().id() => {
                Err(error!(StaleHandle, "the memory was registered on another adapter's connection"))
            }
            Some(memory)
                if purpose == Purpose::Receiving
                    && memory.share.as_ref().is_some_and(|it| !it.is_writable) =>
            {
                Err(error!(StaleHandle, "the memory is read-only, so nothing can be received into it"))
            }
            _ => Ok(()),
        }
    }
}
