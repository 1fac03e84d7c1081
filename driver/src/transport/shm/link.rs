//! One peer on this host: a ring each way, a bell, and a way to read its memory.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use nix::errno::Errno;

use super::ring::{Reader, Writer};
use super::segment::{Half, Segment, Side};
use super::wake::{WAKE_FOR_FRAMES, WAKE_FOR_ROOM};
use crate::transport::{Bell, Peer};
use crate::{Buffer, barrier};

/// The process at the other end, as the side channel found it.
pub(crate) struct Neighbour {
    pub peer: Peer,
    pub bell: Bell,
    /// Its pid in our namespace, or 0.
    pub process: i32,
    /// Whether it takes part in asymmetric barriers.
    pub has_barrier: bool,
}

/// Which end of a segment a process holds.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum End {
    Creator,
    Guest,
    /// Both: it is talking to itself.
    Loop,
}

pub(crate) struct Link {
    segment: Segment,
    reader: Reader,
    writer: Writer,
    needs_fence: bool,
    /// Whether the latest write found the ring full.
    blocked: bool,
    nudged_at: usize,
    pub(super) end: End,
    pub(super) neighbour: Neighbour,
}

impl Link {
    pub fn new(file: OwnedFd, end: End, neighbour: Neighbour) -> io::Result<Self> {
        Ok(Self {
            segment: Segment::map(file, [end == End::Guest, end == End::Creator])?,
            reader: Reader::default(),
            writer: Writer::default(),
            needs_fence: !(neighbour.has_barrier && barrier::available()),
            blocked: false,
            nudged_at: 0,
            end,
            neighbour,
        })
    }

    #[inline]
    fn ours(&self) -> &Side {
        self.segment.ours()
    }

    #[inline]
    fn theirs(&self) -> &Side {
        self.segment.theirs()
    }

    #[inline(always)]
    pub fn write(&mut self, kind: u8, length: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let written = self.writer.write(self.segment.outbox(), kind, length, fill);
        self.blocked = !written;
        if written {
            self.wake(WAKE_FOR_FRAMES);
        }
        written
    }

    #[inline]
    pub fn has_frame(&self) -> bool {
        self.reader.has_record(self.segment.inbox())
    }

    /// Its ring and its place there, for reading while the link is lent to a handler.
    #[inline(always)]
    pub(super) fn start_reading(&self) -> (Half, Reader) {
        (self.segment.our_half(), self.reader)
    }

    /// A lone frame is often answered, and its writer spins on the line for the answer. Fetching that line
    /// takes about as long as the way out to the program and back, so it starts now, if the reading `is_over`.
    /// Much earlier, and the spinning peer would take it back.
    #[inline(always)]
    pub(super) fn stop_reading(&mut self, reader: Reader, is_over: bool) {
        if is_over {
            self.writer.prepare(self.segment.outbox());
        }
        self.reader = reader;
        self.wake(WAKE_FOR_ROOM);
    }

    pub(super) fn is_wide(&self) -> bool {
        self.segment.is_wide()
    }

    #[inline(always)]
    fn wake(&self, reason: u32) {
        if self.theirs().wake_for.includes(reason, self.needs_fence) {
            self.ring_if_asleep();
        }
    }

    #[cold]
    fn ring_if_asleep(&self) {
        if self.theirs().wake_for.take() {
            self.neighbour.bell.ring();
        }
    }

    /// Asks the peer to ring our bell when there is something to do.
    pub(super) fn arm(&self) {
        self.ours().wake_for.ask(self.blocked);
    }

    /// Rings the bell, once, of a peer that has left our frames unread. It may be computing, with
    /// its helper thread yet to notice.
    pub(super) fn nudge(&mut self) {
        if let Some(position) =
            self.writer.unread_until(self.segment.outbox()).filter(|&at| at != self.nudged_at)
            && self.theirs().is_pulling.load(Relaxed) == 0
        {
            self.nudged_at = position;
            self.neighbour.bell.ring();
        }
    }

    pub fn is_readable_by_peer(&self) -> bool {
        self.theirs().cannot_pull.load(Relaxed) == 0
    }

    /// Fills `target` from the peer's memory, and says whether that worked.
    pub fn pull(&self, address: u64, target: &Buffer) -> bool {
        self.ours().is_pulling.store(1, Relaxed);
        let worked = self.read_memory(address, target);
        self.ours().is_pulling.store(0, Relaxed);
        worked
    }

    /// Tells the peer not to trust what it reads of our memory from now on.
    pub(super) fn shut(&self) {
        self.ours().closed.store(1, Relaxed);
        fence(SeqCst);
    }

    fn read_memory(&self, address: u64, target: &Buffer) -> bool {
        let Some(start) = target.contiguous() else { return false };
        let mut done = 0;
        while done < target.len() {
            let span = |base: *mut u8| libc::iovec {
                iov_base: base.wrapping_add(done).cast(),
                iov_len: target.len() - done,
            };
            let (local, remote) = (span(start), span(std::ptr::without_provenance_mut(address as usize)));
            // SAFETY: the local range is the buffer's. The kernel checks the remote one.
            match unsafe { libc::process_vm_readv(self.neighbour.process, &local, 1, &remote, 1, 0) } {
                count @ 1.. => done += count as usize,
                _ => {
                    // Short of a bad address, it will fail again: ptrace rules or a container forbid it.
                    self.ours().cannot_pull.store((Errno::last() != Errno::EFAULT).into(), Relaxed);
                    return false;
                }
            }
        }
        // A peer that closed meanwhile may have freed what we read.
        fence(SeqCst);
        self.theirs().closed.load(Relaxed) == 0
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.shut();
    }
}
