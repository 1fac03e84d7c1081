//! Open devices, protection domains, and the ownership that every other object shares.

use std::any::Any;
use std::os::fd::RawFd;
use std::sync::Arc;

use crate::{Adapter, AsyncEvent, Description, Error, Handle, Object, Port, Result};

/// An open device. Clones share it.
pub struct Device<A: Adapter>(Arc<A>);

impl<A: Adapter> Device<A> {
    /// Takes ownership of an open adapter.
    pub fn new(adapter: A) -> Self {
        Self(Arc::new(adapter))
    }

    /// Its name, limits and ports.
    pub fn description(&self) -> &Description {
        self.0.description()
    }

    /// A port as it is now, if it can change and the device answers.
    pub fn survey_port(&self, number: u8) -> Option<Port> {
        self.0.survey_port(number)
    }

    /// How many bytes may be pinned through it, or `None` if there is no limit.
    pub fn memlock_limit(&self) -> Option<u64> {
        self.0.memlock_limit()
    }

    /// A descriptor that is readable while [`Self::next_event`] has something, if there is one.
    pub fn event_descriptor(&self) -> Option<RawFd> {
        self.0.event_descriptor()
    }

    /// The next asynchronous event, if one is waiting.
    pub fn next_event(&self) -> Option<AsyncEvent> {
        self.0.next_event()
    }

    #[inline]
    pub(crate) fn adapter(&self) -> &A {
        &self.0
    }

    /// Wraps a new object, which keeps `parents` alive until it is destroyed.
    pub(crate) fn own(&self, kind: Object, handle: Handle, parents: impl Any + Send + Sync) -> Owned<A> {
        Owned { device: self.clone(), kind, handle, _parents: Box::new(parents) }
    }
}

impl<A: Adapter> Clone for Device<A> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

/// An adapter's object, destroyed on drop, before the objects that it was made from.
pub(crate) struct Owned<A: Adapter> {
    pub(crate) device: Device<A>,
    pub(crate) handle: Handle,
    kind: Object,
    _parents: Box<dyn Any + Send + Sync>,
}

impl<A: Adapter> Owned<A> {
    #[inline]
    pub(crate) fn adapter(&self) -> &A {
        self.device.adapter()
    }
}

impl<A: Adapter> Drop for Owned<A> {
    fn drop(&mut self) {
        // SAFETY: the handle is ours alone, and whatever depends on it holds this value alive.
        unsafe { self.adapter().destroy(self.kind, self.handle) }
    }
}

/// A protection domain: a key opens memory only to the queue pairs of its own domain. Clones share it.
pub struct Domain<A: Adapter>(pub(crate) Arc<Owned<A>>);

impl<A: Adapter> Domain<A> {
    /// Allocates a domain.
    ///
    /// # Errors
    ///
    /// If the device refuses.
    pub fn new(device: &Device<A>) -> Result<Self> {
        let handle = device.adapter().create_domain().map_err(|cause| Error::call("ibv_alloc_pd", cause))?;
        Ok(Self(Arc::new(device.own(Object::Domain, handle, ()))))
    }

    /// The device that it belongs to.
    pub fn device(&self) -> &Device<A> {
        &self.0.device
    }
}

impl<A: Adapter> Clone for Domain<A> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}
