//! The transport over TCP, for hosts with no RDMA adapter. It is used only when it is asked for.
//!
//! A [`link`] is one connection. A peer's memory cannot be read, so payloads of any size go in frames. A system
//! call costs microseconds, so a lone frame is written at once, and frames that come together share one.
//!
//! The side channel says why a peer has gone, and usually a moment after its link has ended. So a link that ends
//! is reported only if it is still open after the time-out.

mod link;

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::socket::{self, MsgFlags, sockopt};
use slab::Slab;

use self::link::{BATCH, HURRY, Link, Split, split};
use super::{Events, LinkEvent, Pace, Peer, Read, Receiver, Shape, Traits, Transport};
use crate::forking::Socket;
use crate::{Error, FabricKind, Result};

/// After so many frames to one peer with no poll between, more are held back.
const BURST: u32 = 4;

/// A frame of this length is a piece of a longer payload, so another follows.
const PIECE: usize = 8 << 10;

/// With so few links, reading each costs less than asking which to read.
const FEW: usize = 2;

/// Nothing announces an acknowledgement, so it is looked for after pauses that grow from the first to the second.
const PAUSES: [Duration; 2] = [Duration::from_micros(200), Duration::from_millis(50)];

/// Readable once something has happened since the transport was [armed](Transport::arm).
#[derive(Clone)]
pub(crate) struct Alarm(Arc<Epoll>);

impl Alarm {
    /// Ends its being readable.
    pub(crate) fn take(&self) {
        let _ = self.0.wait(&mut [EpollEvent::empty()], EpollTimeout::ZERO);
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}

pub(crate) struct Tcp {
    links: Slab<Link>,
    /// The sockets of the links that have not ended. The alarm watches this, once for each arming.
    sockets: Epoll,
    pub alarm: Alarm,
    /// What one link has sent, while its frames are handed over; and that link, until it is closed.
    input: Vec<u8>,
    reading: Option<usize>,
    /// Links with frames that the kernel has yet to take.
    deferred: Vec<usize>,
    /// Links whose acknowledgements are waited for, when they are next looked for, and the pause before that.
    awaited: Vec<usize>,
    next_look: Option<Duration>,
    pause: Duration,
    /// How many links have ended.
    ended: usize,
    polls: u64,
    is_bundling: bool,
    is_holding: bool,
}

impl Tcp {
    pub(crate) fn new() -> Result<Self> {
        let open = || {
            let (sockets, alarm) =
                (Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?, Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?);
            alarm.add(&sockets.0, EpollEvent::new(EpollFlags::EPOLLONESHOT, 0)).map(|()| (sockets, alarm))
        };
        let (sockets, alarm) = open().map_err(Error::system("create an epoll set"))?;
        Ok(Self {
            links: Slab::new(),
            sockets,
            alarm: Alarm(Arc::new(alarm)),
            input: vec![0; BATCH],
            reading: None,
            deferred: Vec::new(),
            awaited: Vec::new(),
            next_look: None,
            pause: PAUSES[0],
            ended: 0,
            polls: 0,
            is_bundling: false,
            is_holding: false,
        })
    }

    pub(super) fn insert(&mut self, socket: Socket, peer: Peer) -> Result<usize> {
        // A process that is stopped takes no data, which is no reason to give it up.
        socket::setsockopt(&socket, sockopt::TcpUserTimeout, &0)
            .and_then(|()| socket::setsockopt(&socket, sockopt::KeepAlive, &false))
            .and_then(|()| {
                self.sockets
                    .add(&socket, EpollEvent::new(EpollFlags::EPOLLIN, self.links.vacant_key() as u64))
            })
            .map_err(Error::system("watch a TCP connection"))?;
        Ok(self.links.insert(Link::new(socket, peer)))
    }

    pub(super) fn set_bundling(&mut self, is_bundling: bool) {
        (self.is_bundling, self.is_holding) = (is_bundling, is_bundling);
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        let ended =
            self.links.iter().take_while(|_| self.ended > 0).filter_map(|(_, link)| link.end.as_ref());
        ended.map(|(_, due)| due.unwrap_or_default()).chain(self.next_look).min()
    }

    /// Serves the timers.
    pub(super) fn attend(&mut self, now: Duration, timeout: Duration, events: &mut Events) {
        if self.next_look.is_some_and(|due| due <= now) {
            self.next_look = (!self.awaited.is_empty()).then(|| now + self.pause);
            self.pause = if self.awaited.is_empty() { PAUSES[0] } else { PAUSES[1].min(2 * self.pause) };
        }
        for (_, link) in self.links.iter_mut().take_while(|_| self.ended > 0) {
            if let Some((cause, due)) = &mut link.end
                && *due.get_or_insert(now + timeout) <= now
            {
                events.push(LinkEvent::Broken(link.peer, format!("its TCP connection has ended ({cause})")));
                *due = Some(now + timeout);
            }
        }
    }

    fn defer(&mut self, index: usize, events: &mut Events) {
        if !std::mem::replace(&mut self.links[index].is_deferred, true) {
            self.deferred.push(index);
            events.is_pending = true;
        }
    }

    /// Writes what waits, and says whether the kernel took any.
    fn write_deferred(&mut self) -> bool {
        let mut has_written = false;
        self.deferred.retain(|&index| {
            let link = &mut self.links[index];
            has_written |= link.write();
            link.is_deferred = link.has_unwritten() && link.end.is_none();
            if !link.is_deferred && std::mem::take(&mut link.wakes_for_room) {
                let _ = self
                    .sockets
                    .modify(&link.socket, &mut EpollEvent::new(EpollFlags::EPOLLIN, index as u64));
            }
            link.is_deferred
        });
        has_written
    }

    /// Reads what a link has sent, behind the rest of its last frame. Returns how many bytes that makes, if any came.
    fn fill(&mut self, index: usize, events: &mut Events) -> Option<usize> {
        let link = self.links.get_mut(index).filter(|link| link.end.is_none())?;
        let (kept, room) = self.input.split_at_mut(link.partial.len());
        let cause = match socket::recv(link.socket.as_raw_fd(), room, MsgFlags::empty()) {
            Err(Errno::EAGAIN | Errno::EINTR) => return None,
            Ok(0) => "the other end closed it",
            Err(cause) => cause.desc(),
            Ok(count) => {
                kept.copy_from_slice(&link.partial);
                return Some(kept.len() + count);
            }
        };
        self.end(index, cause, events);
        None
    }

    #[cold]
    fn end(&mut self, index: usize, cause: &str, events: &mut Events) {
        let link = &mut self.links[index];
        let _ = self.sockets.delete(&link.socket);
        (link.end, self.ended, events.is_pending) = (Some((cause.to_owned(), None)), self.ended + 1, true);
    }

    /// Hands over the frames that one link has, and says whether it had any bytes.
    fn deliver(receiver: &mut impl Receiver<Self>, index: usize) -> bool {
        let (tcp, events) = receiver.transport();
        let Some(length) = tcp.fill(index, events) else { return false };
        let (input, peer) = (std::mem::take(&mut tcp.input), tcp.links[index].peer);
        let mut unread = &input[..length];
        tcp.reading = Some(index);
        while let Split::Frame(kind, frame, rest) = split(unread) {
            let (tcp, _) = receiver.transport();
            if tcp.reading.is_none() {
                break;
            }
            // Replies to a batch share one write. The reply to a lone frame leaves at once.
            tcp.is_holding = tcp.is_bundling || !rest.is_empty();
            if kind == HURRY {
                tcp.links[index].acknowledge_now()
            } else {
                receiver.on_frame(peer, kind, frame)
            }
            unread = rest;
        }
        let (tcp, events) = receiver.transport();
        match (tcp.reading.take(), split(unread)) {
            (None, _) => {}
            (Some(_), Split::Incomplete) => unread.clone_into(&mut tcp.links[index].partial),
            (Some(_), _) => {
                tcp.end(index, "it was malformed", events);
                events.push(LinkEvent::Broken(peer, "it sent a malformed frame".into()));
            }
        }
        (tcp.input, tcp.is_holding) = (input, tcp.is_bundling);
        true
    }
}

impl Tcp {
    /// The place of a frame, if there is room.
    #[inline(never)]
    fn reserve(&mut self, index: usize, shape: Shape) -> Option<&mut [u8]> {
        let link = &mut self.links[index];
        (!link.is_full()).then(|| link.push(shape))
    }

    /// The reserved frame has been written.
    #[inline(never)]
    fn commit(&mut self, index: usize, length: usize, events: &mut Events) {
        let link = &mut self.links[index];
        link.burst = if link.burst_poll == self.polls { link.burst.saturating_add(1) } else { 1 };
        link.burst_poll = self.polls;
        let is_lone = link.burst <= BURST && !self.is_holding && length < PIECE;
        if (is_lone || link.is_full()) && !link.is_blocked {
            link.write();
        }
        if link.has_unwritten() {
            self.defer(index, events);
        }
    }
}

impl Transport for Tcp {
    #[inline(always)]
    fn try_send(
        &mut self,
        index: usize,
        shape: Shape,
        events: &mut Events,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let Some(frame) = self.reserve(index, shape) else { return false };
        fill(frame);
        self.commit(index, shape.length, events);
        true
    }

    #[inline(never)]
    fn poll(receiver: &mut impl Receiver<Self>, _: Pace) -> bool {
        let (tcp, _) = receiver.transport();
        tcp.polls += 1;
        let mut worked = tcp.write_deferred();
        worked |= tcp.awaited.extract_if(.., |index| tcp.links[*index].is_acknowledged()).count() > 0;
        let mut ready = [EpollEvent::empty(); 16];
        let count = if tcp.links.len() > FEW {
            tcp.sockets.wait(&mut ready, EpollTimeout::ZERO).unwrap_or(0)
        } else {
            let all = tcp.links.iter().map(|(index, _)| EpollEvent::new(EpollFlags::EPOLLIN, index as u64));
            ready.iter_mut().zip(all).map(|(slot, event)| *slot = event).count()
        };
        ready[..count]
            .iter()
            .fold(worked, |worked, event| worked | Self::deliver(receiver, event.data() as usize))
    }

    /// Nobody offers memory on a link that is not readable, so the payload is asked for in frames.
    fn read(&mut self, _: usize, read: Read, events: &mut Events) {
        events.push(LinkEvent::ReadEnded(read, false));
    }

    fn hold(&mut self) {
        self.is_holding = true;
    }

    /// Room that a write makes is news for whatever waits behind it, so a link that is blocked is left to a poll.
    fn flush(&mut self, events: &mut Events) {
        // A timer counts as pending work, for the helper thread may not know of it.
        events.is_pending |= !self.awaited.is_empty() || self.ended > 0;
        self.is_holding = self.is_bundling;
        for &index in &self.deferred {
            if !self.links[index].is_blocked {
                self.links[index].write();
            }
        }
    }

    fn arm(&mut self, _: &mut Events) -> bool {
        // These fail only for a descriptor that is not in the set, which then has nothing to report.
        for &index in &self.deferred {
            let link = &mut self.links[index];
            if link.has_unwritten() && !std::mem::replace(&mut link.wakes_for_room, true) {
                let both = EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT;
                let _ = self.sockets.modify(&link.socket, &mut EpollEvent::new(both, index as u64));
            }
        }
        let once = EpollFlags::EPOLLIN | EpollFlags::EPOLLONESHOT;
        let _ = self.alarm.0.modify(&self.sockets.0, &mut EpollEvent::new(once, 0));
        false
    }

    fn has_unread(&mut self, link: usize) -> bool {
        self.links[link].has_unread()
    }

    /// Closing a socket that has unread bytes resets it, and drops what it has yet to send. So frames are safe
    /// only once they are acknowledged.
    fn is_flushed(&mut self, index: usize, events: &mut Events) -> bool {
        let link = &mut self.links[index];
        if link.is_acknowledged() {
            return true;
        }
        if !link.has_hurried && !link.is_full() {
            link.push(Shape { kind: HURRY, length: 0 });
            self.defer(index, events);
        }
        if !self.awaited.contains(&index) {
            self.awaited.push(index);
            (self.next_look, events.is_pending) = (Some(Duration::ZERO), true);
        }
        false
    }

    fn close(&mut self, index: usize, _: bool, _: &mut Events) {
        let link = self.links.remove(index);
        // Closing is not enough while a child that has yet to `exec` holds the socket too.
        let _ = self.sockets.delete(&link.socket);
        let _ = socket::shutdown(link.socket.as_raw_fd(), socket::Shutdown::Both);
        self.ended -= usize::from(link.end.is_some());
        self.reading.take_if(|reading| *reading == index);
        self.deferred.retain(|&listed| listed != index);
        self.awaited.retain(|&listed| listed != index);
    }

    fn traits(&self, _: usize) -> Traits {
        Traits {
            kind: FabricKind::Tcp,
            needs_registration: false,
            is_readable: false,
            read_from: usize::MAX,
            read_attended_from: usize::MAX,
            read_pieces_from: usize::MAX,
            read_unregistered_from: usize::MAX,
            credits: None,
        }
    }
}
