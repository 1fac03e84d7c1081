//! One process, once, for each rank.
//!
//! A rank's children inherit its environment and its PMI socket, so to the launcher they are that rank.
//! A second join, theirs or its own, would enter a fence that no other rank comes to, and could take
//! the replies that are meant for the first. Launchers do not refuse it, so the first to join holds an
//! abstract socket that is named after its place in the job. The kernel frees the name when it exits.

use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr, sockopt};
use nix::unistd::geteuid;
use sha2::{Digest, Sha256};

use super::{LauncherError, Result};
use crate::forking::Socket;

/// The right to join as a rank. Dropping it gives that up.
#[derive(Default)]
pub(super) struct Claim(Option<Socket>);

impl Claim {
    /// `place` is the same for all who inherit one rank's environment, and for nobody else on this host.
    ///
    /// It fails only if one of this user's processes has the claim. Anyone can take an abstract name,
    /// and no other user may keep a job from starting.
    pub(super) fn take(place: &str) -> Result<Self> {
        let name = format!("portcullis-rank/{}/{:x}", geteuid(), Sha256::digest(place));
        let address = UnixAddr::new_abstract(name.as_bytes()).expect("the name is short enough");
        let listening = Socket::open(|| {
            let listener = stream()?;
            socket::bind(listener.as_raw_fd(), &address)?;
            socket::listen(&listener, Backlog::MAXALLOWABLE).map(|()| listener)
        });
        if listening.as_ref().is_err_and(|&errno| errno == Errno::EADDRINUSE)
            && let Some(process) = holder(&address)
        {
            return Err(LauncherError::Joined { process });
        }
        Ok(Self(listening.ok()))
    }

    /// Holds it until the process ends, since a rank that has left cannot come back either.
    pub(super) fn keep(self) {
        std::mem::forget(self.0);
    }
}

fn stream() -> nix::Result<OwnedFd> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)
}

/// The process that listens there, if it is this user's. The kernel tells, so it need not accept.
fn holder(address: &UnixAddr) -> Option<u32> {
    let caller = stream().ok()?;
    socket::connect(caller.as_raw_fd(), address).ok()?;
    let holder = socket::getsockopt(&caller, sockopt::PeerCredentials).ok()?;
    (holder.uid() == geteuid().as_raw()).then(|| holder.pid().cast_unsigned())
}
