//! One TCP connection, as a stream of frames: each is its length in three bytes, its kind, and its bytes.

use std::os::fd::AsRawFd;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{self, MsgFlags};

use crate::forking::Socket;
use crate::transport::{MAX_FRAME, Peer, Shape};

pub(super) const PREFIX: usize = 4;

/// The kind of an empty frame that asks for an acknowledgement at once, which the kernel would delay by 40 ms.
pub(super) const HURRY: u8 = 0;

/// Frames gather up to this length before they are written, and no more are taken while so much is unwritten.
/// It is large enough to spread the cost of a system call, and small enough to stay in the cache.
pub(super) const BATCH: usize = 256 << 10;

pub(super) struct Link {
    pub socket: Socket,
    pub peer: Peer,
    /// Frames, of which those in `unwritten` have yet to reach the kernel. It grows as it is needed.
    output: Vec<u8>,
    unwritten: std::ops::Range<usize>,
    /// The start of a frame whose rest has yet to arrive.
    pub partial: Vec<u8>,
    /// Frames written since the poll numbered `burst_poll`.
    pub burst: u32,
    pub burst_poll: u64,
    /// Whether it is listed in [`Tcp::deferred`](super::Tcp::deferred).
    pub is_deferred: bool,
    /// Whether the socket's buffer was full at the latest write, and whether room there would raise the alarm.
    pub is_blocked: bool,
    pub wakes_for_room: bool,
    /// Whether nothing has been sent since the latest [`HURRY`].
    pub has_hurried: bool,
    /// Why the connection has ended, if it has, and when that is reported.
    pub end: Option<(String, Option<Duration>)>,
}

/// The first frame of `bytes`, with its kind and what follows it.
pub(super) enum Split<'a> {
    Frame(u8, &'a [u8], &'a [u8]),
    Incomplete,
    Malformed,
}

#[inline(always)]
pub(super) fn split(bytes: &[u8]) -> Split<'_> {
    let Some((&[a, b, c, kind], rest)) = bytes.split_first_chunk() else { return Split::Incomplete };
    match u32::from_le_bytes([a, b, c, 0]) as usize {
        length if length > MAX_FRAME => Split::Malformed,
        length => rest
            .split_at_checked(length)
            .map_or(Split::Incomplete, |(frame, rest)| Split::Frame(kind, frame, rest)),
    }
}

impl Link {
    pub fn new(socket: Socket, peer: Peer) -> Self {
        Self {
            socket,
            peer,
            output: Vec::new(),
            unwritten: 0..0,
            partial: Vec::new(),
            burst: 0,
            burst_poll: 0,
            is_deferred: false,
            is_blocked: false,
            wakes_for_room: false,
            has_hurried: true,
            end: None,
        }
    }

    pub fn has_unwritten(&self) -> bool {
        !self.unwritten.is_empty()
    }

    /// Whether its frames should be written before any more are added.
    pub fn is_full(&self) -> bool {
        self.unwritten.end >= BATCH
    }

    #[inline(always)]
    pub fn push(&mut self, Shape { kind, length }: Shape) -> &mut [u8] {
        let (start, end) = (self.unwritten.end, self.unwritten.end + PREFIX + length);
        if end > self.output.len() {
            self.output.resize(end.next_power_of_two().min(BATCH + PREFIX + MAX_FRAME), 0);
        }
        let (prefix, frame) = self.output[start..end].split_at_mut(PREFIX);
        prefix.copy_from_slice(&(length as u32 | u32::from(kind) << 24).to_le_bytes());
        (self.unwritten.end, self.has_hurried) = (end, kind == HURRY);
        frame
    }

    /// Gives the kernel what it takes, and says whether that was anything.
    pub fn write(&mut self) -> bool {
        let bytes = &self.output[self.unwritten.clone()];
        if bytes.is_empty() || self.end.is_some() {
            return false;
        }
        let count = match socket::send(self.socket.as_raw_fd(), bytes, MsgFlags::MSG_NOSIGNAL) {
            Ok(count) => count,
            Err(Errno::EAGAIN | Errno::EINTR | Errno::ENOBUFS | Errno::ENOMEM) => 0,
            // What the peer sent before is still to be read, and reading then finds the end.
            Err(_) => bytes.len(),
        };
        self.is_blocked = count < bytes.len();
        self.unwritten =
            if self.is_blocked { self.unwritten.start + count..self.unwritten.end } else { 0..0 };
        count > 0
    }

    /// Whether the peer's kernel has acknowledged every frame.
    pub fn is_acknowledged(&self) -> bool {
        !self.has_unwritten() && self.queued(libc::TIOCOUTQ) == 0
    }

    pub fn has_unread(&self) -> bool {
        self.end.is_none() && self.queued(libc::FIONREAD) > 0
    }

    fn queued(&self, queue: libc::Ioctl) -> libc::c_int {
        let mut count = 0;
        // SAFETY: both requests store one `int`.
        unsafe { libc::ioctl(self.socket.as_raw_fd(), queue, &raw mut count) };
        count
    }

    pub fn acknowledge_now(&self) {
        let (on, length) = (1 as libc::c_int, size_of::<libc::c_int>() as libc::socklen_t);
        // SAFETY: the option is one `int`. If it is refused, the acknowledgement only comes later.
        unsafe {
            libc::setsockopt(
                self.socket.as_raw_fd(),
                libc::IPPROTO_TCP,
                libc::TCP_QUICKACK,
                (&raw const on).cast(),
                length,
            )
        };
    }
}
