//! Soft-RoCE, which under Linux 6.12 gets several things wrong when it sends a packet again.
//!
//! Within a host it loses none, but its timer can go off just as a request starts, and have that sent
//! again. So there it gets no timer, and the side channel alone reports a peer's end. Between hosts
//! an ordinary network loses and reorders packets, and the links keep clear of each fault:
//!
//! - Every request is one packet, and longer frames go in [`pieces`](super::pieces). A longer read
//!   can succeed unfinished. A longer send or write that is acknowledged while it is being repeated
//!   can stay unfinished, or shift the numbers of all later packets, which are then carried out twice.
//! - A read, or an atomic whose result is wanted, waits until the sends and writes before it are done. The plain
//!   acknowledgement of a repeated one can pass for its own, and it then succeeds with no result. A very late repeat
//!   could still do that, so an atomic's place is marked, and looked at afterwards.
//! - Every read's data is [checked](super::checked_reads) too.
//! - Every request is signalled, so that no empty write has to ask for a completion. After one,
//!   that kernel fails a read that it is asked for again.
//! - A fenced request is held back here until all before it are done. In the kernel, one that must
//!   be sent again waits for ever, for itself.
//! - A queue pair has one pause before all its tries. Seven tries that outlast the time-out would
//!   make each lost packet cost a second. Soft-RoCE can try for ever, so it does that at a short
//!   pause, and a [`Watchdog`] gives up for it.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use portcullis_verbs::{Endpoint, Operation, Port, Result, SendRequest};

use super::checked_reads::CheckedReads;
use super::pool::Pool;
use super::receiving::UNANSWERED;
use super::sending::NO_BUFFER;
use super::{Link, Rc};
use crate::transport::Events;

const PAUSE: Duration = Duration::from_millis(35);

/// How often links are looked at within the time-out. Looks are counted, and not seconds, for this
/// process may itself be stopped.
const ROUNDS: u32 = 8;

/// What the place of a request's result holds until that has come. Any arbitrary word would do.
pub(super) fn mark_of(number: u64) -> u64 {
    0xc3a5_c85c_97cb_3127_u64.wrapping_add(number)
}

const DATA_LOST: &str = "soft-RoCE lost the data of a read";
const RESULT_LOST: &str = "soft-RoCE lost the result of an atomic operation, as it can when the network both repeats and reorders packets";

/// Whether a link's requests still complete, and with their results.
#[derive(Default)]
pub(super) struct Watchdog {
    retired: u64,
    vain_rounds: u32,
    /// The atomics whose results are wanted, oldest first: the request's number, and the result's address.
    results: VecDeque<(u64, u64)>,
    /// The number of the request after the latest read.
    after_read: u64,
    pub reads: CheckedReads,
}

/// # Safety
///
/// The address must be that of a valid, aligned word.
unsafe fn word_at<'a>(address: u64) -> &'a AtomicU64 {
    // SAFETY: the caller's promise.
    unsafe { AtomicU64::from_ptr(std::ptr::with_exposed_provenance_mut(address as usize)) }
}

impl Link {
    /// The most bytes of a read or a write that one request moves.
    #[inline]
    pub(super) fn longest(&self, port: &Port) -> usize {
        if self.watchdog.is_some() {
            self.longest_packet
        } else {
            port.max_message.clamp(1, 1 << 30) as usize
        }
    }

    /// Fences the next request if it is an atomic, or the first of some reads. An atomic's result is also marked.
    ///
    /// # Safety
    ///
    /// An atomic's local memory must be an aligned word that stays valid until the request is retired.
    #[inline]
    pub(super) unsafe fn guard_result(&mut self, request: &mut SendRequest) {
        let (number, address) = (self.next_number(), request.local.address);
        let Some(watchdog) = &mut self.watchdog else { return };
        match request.operation {
            Operation::FetchAdd(..) | Operation::CompareSwap { .. } => {
                // SAFETY: the caller's promise.
                unsafe { word_at(address) }.store(mark_of(number), SeqCst);
                watchdog.results.push_back((number, address));
                request.fenced = true;
            }
            Operation::Read(_) => {
                request.fenced |= std::mem::replace(&mut watchdog.after_read, number + 1) != number
            }
            _ => {}
        }
    }

    /// Fails the link if the request that has just completed is a read or an atomic whose result has not come.
    #[cold]
    pub(super) fn has_lost_a_result(&mut self, sends: &mut Pool, events: &mut Events) -> bool {
        let Some(watchdog) = &mut self.watchdog else { return false };
        // These links signal every request, so each completion ends one.
        if !watchdog.reads.deliver(self.queue_pair.retired(), sends) {
            self.has_lost_track = true;
            self.go_down(DATA_LOST.to_owned(), events);
            return true;
        }
        let ended = watchdog.results.pop_front_if(|(number, ..)| *number == self.queue_pair.retired());
        let is_lost = ended.is_some_and(|(number, address)| {
            // SAFETY: the request is not retired yet.
            unsafe { word_at(address) }.load(SeqCst) == mark_of(number)
        });
        if is_lost {
            self.has_lost_track = true;
            self.break_off(RESULT_LOST.to_owned(), events);
        }
        is_lost
    }

    /// Readies as many of the first `count` unposted requests as may be posted now, and says how many that is.
    #[cold]
    pub(super) fn prepare_in_software(
        &mut self,
        count: usize,
        sends: &mut Pool,
        events: &mut Events,
    ) -> usize {
        let (Some(watchdog), Some(first), false) =
            (&mut self.watchdog, self.unposted.first_mut(), self.is_broken)
        else {
            return 0;
        };
        first.fenced &= self.queue_pair.retired() != self.queue_pair.posted();
        let count = self.unposted[..count].iter().take_while(|request| !request.fenced).count();
        watchdog.reads.divert((&mut self.unposted, count), self.queue_pair.posted(), sends).unwrap_or_else(
            || {
                self.go_down(NO_BUFFER.to_owned(), events);
                0
            },
        )
    }
}

impl Rc {
    pub(super) fn connect_in_software(&mut self, index: usize, peer: &Endpoint) -> Result<()> {
        let link = &mut self.links[index];
        if link.is_within_port {
            return link.queue_pair.connect_untimed(peer);
        }
        link.queue_pair.connect_tirelessly(peer, PAUSE)?;
        link.longest_packet = 1 << link.queue_pair.endpoint().mtu.min(peer.mtu).clamp(256, 4096).ilog2();
        link.watchdog =
            Some(Box::new(Watchdog { reads: CheckedReads::new(&mut self.sends), ..Watchdog::default() }));
        self.next_round.get_or_insert(Duration::ZERO);
        Ok(())
    }

    /// Breaks the links that have had work, and finished none, for most of `timeout`.
    pub(super) fn run_watchdogs(&mut self, now: Duration, timeout: Duration, events: &mut Events) {
        if self.next_round.take_if(|due| *due <= now).is_none() {
            return;
        }
        for (_, link) in &mut self.links {
            let (retired, Some(watchdog)) = (link.queue_pair.retired(), &mut link.watchdog) else { continue };
            let is_idle = retired == link.queue_pair.posted();
            let has_moved = std::mem::replace(&mut watchdog.retired, retired) != retired;
            watchdog.vain_rounds = if is_idle || has_moved { 0 } else { watchdog.vain_rounds + 1 };
            if watchdog.vain_rounds == ROUNDS - 1 {
                link.go_down(UNANSWERED.to_owned(), events);
            }
            self.next_round = Some(now + timeout / ROUNDS);
        }
    }
}
