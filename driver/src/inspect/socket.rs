//! The socket that inspectors call.
//!
//! It is abstract, so it goes with its process. A caller says nothing. If the kernel vouches that it
//! is the owner, it gets one write that cannot block: a line of JSON, the same as text, and a NUL.
//! So nothing is kept about a caller, and none can hold the rank up.

use std::fmt;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::socket::{self, AddressFamily, Backlog, MsgFlags, SockFlag, SockType, UnixAddr, sockopt};
use nix::unistd::geteuid;

use super::Report;
use crate::ProgressMode;

const PREFIX: &str = "portcullis-inspect/";

/// The most callers that may wait. One visit answers them all.
const BACKLOG: i32 = 32;

/// What a socket's name claims, so that an inspector can choose whom to call. Anyone can take any
/// name: only the credentials of a connection prove something.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SocketName {
    /// The owner's user id.
    pub user: u32,
    /// The process id.
    pub process: u32,
    /// Whether the node answers only while its program is calling it.
    pub is_manual: bool,
    /// Tells a process's nodes apart, and keeps others from taking the name first.
    nonce: u64,
}

impl SocketName {
    /// Reads an abstract socket's name, if it is one of these.
    pub fn parse(name: &str) -> Option<Self> {
        let [user, process, mode, nonce] = name.strip_prefix(PREFIX)?.split('/').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let (user, process) = (user.parse().ok()?, process.parse().ok()?);
        Some(Self { user, process, is_manual: mode == "manual", nonce: u64::from_str_radix(nonce, 16).ok()? })
    }
}

impl fmt::Display for SocketName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mode = if self.is_manual { "manual" } else { "helped" };
        write!(formatter, "{PREFIX}{}/{}/{mode}/{:x}", self.user, self.process, self.nonce)
    }
}

pub(crate) struct Socket {
    listener: UnixListener,
    /// It reports each call once, so that a caller who cannot be accepted for want of a descriptor
    /// does not keep the node awake.
    calls: Epoll,
}

impl Socket {
    pub(super) fn open(progress: ProgressMode) -> io::Result<Self> {
        let name = SocketName {
            user: geteuid().as_raw(),
            process: std::process::id(),
            is_manual: progress == ProgressMode::Manual,
            nonce: getrandom::u64().map_err(|cause| io::Error::other(cause.to_string()))?,
        };
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let listener = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
        socket::bind(listener.as_raw_fd(), &UnixAddr::new_abstract(name.to_string().as_bytes())?)?;
        socket::listen(&listener, Backlog::new(BACKLOG)?)?;
        let calls = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        calls.add(&listener, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0))?;
        Ok(Self { listener: listener.into(), calls })
    }

    /// Readable while [`Self::callers`] may have some.
    pub(crate) fn descriptor(&self) -> RawFd {
        self.calls.0.as_raw_fd()
    }

    /// The owner's calls that wait. Other users' are hung up on.
    pub(crate) fn callers(&self) -> Callers {
        if self.calls.wait(&mut [EpollEvent::empty()], EpollTimeout::ZERO) != Ok(1) {
            return Callers(Vec::new());
        }
        let is_owner = |caller: &UnixStream| {
            socket::getsockopt(caller, sockopt::PeerCredentials)
                .is_ok_and(|it| it.uid() == geteuid().as_raw())
        };
        let waiting = self.listener.incoming().take(BACKLOG as usize + 1).map_while(Result::ok);
        Callers(waiting.filter(is_owner).collect())
    }
}

/// Closing is not enough while a forked child holds the socket too.
impl Drop for Socket {
    fn drop(&mut self) {
        let _ = socket::shutdown(self.listener.as_raw_fd(), socket::Shutdown::Both);
    }
}

pub(crate) struct Callers(Vec<UnixStream>);

impl Callers {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn answer(self, report: &Report) {
        let answer = format!("{}\n{report}\0", report.to_json());
        for caller in self.0 {
            // A caller that has gone, or gets no NUL, is the only one to lose by it.
            let _ = socket::setsockopt(&caller, sockopt::SndBuf, &(2 * answer.len()));
            let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
            let _ = socket::send(caller.as_raw_fd(), answer.as_bytes(), flags);
        }
    }
}
