//! First contact: a side channel on which two nodes prove the secret and trade the halves of a link.
//!
//! It is a Unix socket within a host, and TCP between hosts. It carries no data, but stays open,
//! because it is the only thing that reports a dead peer: an idle queue pair never does.

mod address;
#[cfg(feature = "sim")]
pub(crate) mod fuzz;
mod handshake;
mod port;
mod record;
mod secret;
mod sockets;

use std::io;
use std::net::IpAddr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

pub(crate) use self::address::contact_address;
pub(super) use self::address::stream;
pub(super) use self::handshake::{Handshake, Heard, Session};
pub(super) use self::port::{PortNote, RailNote};
pub(super) use self::record::{Details, Step};
pub(crate) use self::record::{Identity, Record};
pub(super) use self::secret::Secrets;
pub(super) use self::sockets::Sockets;
use super::ProcessId;
use crate::forking::Socket;

/// One connection of the side channel. A number is never used twice.
pub(crate) type Line = u64;

/// What carries a line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Medium {
    /// A Unix socket, which leads to shared memory.
    Local,
    /// TCP, which leads to a queue pair, or to a second connection.
    Network,
}

/// What the kernel says of the process at the other end of a local line.
#[derive(Clone, Copy)]
pub(crate) struct Credentials {
    pub process: i32,
    pub user: u32,
}

/// What can be said of a caller that has proved nothing.
pub(crate) struct Caller {
    /// The same for all calls from one host, one other user, or one process of our own user.
    pub origin: u64,
    /// About how many more descriptors this process could open when it called.
    pub descriptors_left: usize,
}

/// Something that happened on a line.
pub(crate) enum LineEvent {
    /// Someone has dialled us.
    Incoming(Line, Medium),
    /// A line that we dialled is open.
    Answered(Line),
    Heard(Line, Box<Record>, Vec<OwnedFd>),
    /// The other end closed it (`None`), or it failed.
    Closed(Line, Option<io::Error>),
}

/// All that a worker takes from the operating system besides its links: lines, time and chance.
/// No call blocks.
pub(crate) trait ConnectionManager: Send {
    fn id(&self) -> ProcessId;

    fn identity(&self) -> Identity;

    /// The time since some fixed moment.
    fn now(&self) -> Duration;

    /// Bytes that nobody can guess.
    fn random(&mut self) -> [u8; 16];

    /// Starts a call, which ends in [`LineEvent::Answered`] or [`LineEvent::Closed`].
    fn dial(&mut self, to: ProcessId, medium: Medium) -> io::Result<Line>;

    /// Likewise over the network, at another address than its id's.
    fn dial_at(&mut self, to: ProcessId, _address: IpAddr) -> io::Result<Line> {
        self.dial(to, Medium::Network)
    }

    /// Whether it can also be called at the first address of each rail.
    fn listens_on_rails(&self) -> bool {
        false
    }

    /// Has a line outlast a silence of this long.
    fn prolong(&mut self, _line: Line, _silence: Duration) {}

    /// `None` unless the line is local.
    fn credentials(&self, line: Line) -> Option<Credentials>;

    /// Who is on a line that has just come in.
    fn caller(&self, _line: Line) -> Caller {
        Caller { origin: 0, descriptors_left: usize::MAX }
    }

    fn send(&mut self, line: Line, record: &Record, files: &[BorrowedFd<'_>]) -> io::Result<()>;

    fn hang_up(&mut self, line: Line);

    /// Gives a line's socket away, open. Nothing of it has been read beyond the latest record.
    fn detach(&mut self, _line: Line) -> Option<Socket> {
        None
    }

    fn next(&mut self) -> Option<LineEvent>;
}
