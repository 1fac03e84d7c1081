//! The descriptor by which a sleeping worker is woken.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::{Error, Result};

/// An `eventfd` that wakes a worker. Its own threads hold it, and so do its peers on this host.
#[derive(Clone)]
pub(crate) struct Bell(Arc<OwnedFd>);

impl Bell {
    pub(crate) fn new() -> Result<Self> {
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        Ok(OwnedFd::from(bell.map_err(Error::system("create an eventfd"))?).into())
    }

    pub(crate) fn ring(&self) {
        // It fails only when it is ringing already.
        let _ = nix::unistd::write(self, &1_u64.to_ne_bytes());
    }
}

impl From<OwnedFd> for Bell {
    fn from(file: OwnedFd) -> Self {
        Self(Arc::new(file))
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
