//! Soft-RoCE, which under Linux 6.12 gets several things wrong when it sends a packet again.
//!
//! Within a host it loses none, but its timer can go off just as a request starts, and have that sent
//! again. So there it gets no timer, and the side channel alone reports a peer's end. Between hosts
//! an ordinary network loses and reorders packets, and the links keep clear of each fault:
//!
//! - Every request is one packet, and longer frames go in [`pieces`](super::pieces). A longer read
//!   can succeed unfinished. A longer send or write that is acknowledged while it is being repeated
//!   can stay unfinished, or shift the numbers of all later packets, which are then carried out twice.
//! - An atomic whose result is wanted waits until all before it is done. The plain acknowledgement
//!   of a repeated send or write can pass for the atomic's, which then succeeds with no result. A
//!   very late repeat could still do that, so the result's place is marked, and looked at afterwards.
//! - Every request is signalled, so that no empty write has to ask for a completion. After one,
//!   that kernel fails a read that it is asked for again.
//! - A fenced request is held back here until all before it are done. In the kernel, one that must
//!   be sent again waits for ever, for itself.
//! - A queue pair has one pause before all its tries. Seven tries that outlast the time-out would
//!   make each lost packet cost a second. Soft-RoCE can try for ever, so it does that at a short
//!   pause, and a [`Vigil`] gives up for it.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use portcullis_verbs::{Endpoint, Operation, Port};

use super::receiving::UNANSWERED;
use super::{Link, Queues};
use crate::Result;
use crate::fabric::links::Happenings;
use crate::fabric::memory::Registered;

const PAUSE: Duration = Duration::from_millis(35);

/// How often links are looked at within the time-out. Looks are counted, and not seconds, for this
/// process may itself be stopped.
const ROUNDS: u32 = 8;

/// Plus a request's number, what its result's place holds until then. Any arbitrary word would do.
const NO_RESULT: u64 = 0xc3a5_c85c_97cb_3127;

const RESULT_LOST: &str = "soft-RoCE lost the result of an atomic operation, as it can when the network both repeats and reorders packets";

/// Whether a link's requests still complete, and with their results.
#[derive(Default)]
pub(super) struct Vigil {
    retired: u64,
    vain_rounds: u32,
    /// The atomics whose results are wanted, oldest first: the request's number, and the place.
    results: VecDeque<(u64, Registered, usize)>,
}

impl Link {
    /// The most bytes of a read or a write that one request moves.
    #[inline]
    pub(super) fn longest(&self, port: &Port) -> usize {
        if self.vigil.is_some() { self.longest_packet } else { port.max_message.clamp(1, 1 << 30) as usize }
    }

    /// Prepares for the next request, whose local end is at `offset` of `memory`, and says whether it needs a fence.
    #[inline]
    pub(super) fn guard_result(&mut self, operation: Operation, memory: &Registered, offset: usize) -> bool {
        let number = self.next_number();
        let (Some(vigil), Operation::FetchAdd(..) | Operation::CompareSwap { .. }) =
            (&mut self.vigil, operation)
        else {
            return false;
        };
        memory.buffer().word(offset).store(NO_RESULT.wrapping_add(number), SeqCst);
        vigil.results.push_back((number, memory.clone(), offset));
        true
    }

    /// Breaks the link if the request that has just completed is an atomic whose result has not come.
    #[inline]
    pub(super) fn has_lost_a_result(&mut self, happenings: &mut Happenings) -> bool {
        let Some(vigil) = &mut self.vigil else { return false };
        // These links signal every request, so each completion ends one.
        let ended = vigil.results.pop_front_if(|(number, ..)| *number == self.queue_pair.retired());
        let is_lost = ended.is_some_and(|(number, memory, offset)| {
            memory.buffer().word(offset).load(SeqCst) == NO_RESULT.wrapping_add(number)
        });
        if is_lost {
            self.break_off(RESULT_LOST.to_owned(), happenings);
        }
        is_lost
    }

    /// How many of the first `count` unposted requests may be posted now.
    #[inline]
    pub(super) fn before_fence(&mut self, count: usize) -> usize {
        let Some(first) = self.unposted.first_mut().filter(|_| self.vigil.is_some()) else { return count };
        first.fenced &= self.queue_pair.retired() != self.queue_pair.posted();
        self.unposted[..count].iter().take_while(|request| !request.fenced).count()
    }
}

impl Queues {
    pub(super) fn connect_in_software(&mut self, index: usize, peer: &Endpoint) -> Result<()> {
        let link = &mut self.links[index];
        if peer.gid == link.queue_pair.endpoint().gid {
            return Ok(link.queue_pair.connect_untimed(peer)?);
        }
        link.queue_pair.connect_tirelessly(peer, PAUSE)?;
        link.longest_packet = 1 << link.queue_pair.endpoint().mtu.min(peer.mtu).clamp(256, 4096).ilog2();
        link.vigil = Some(Box::default());
        self.next_round.get_or_insert(Duration::ZERO);
        Ok(())
    }

    pub(in crate::fabric) fn next_round(&self) -> Option<Duration> {
        self.next_round
    }

    /// Breaks the links that have had work, and finished none, for most of `patience`.
    pub(in crate::fabric) fn keep_vigil(
        &mut self,
        now: Duration,
        patience: Duration,
        happenings: &mut Happenings,
    ) {
        if self.next_round.take_if(|due| *due <= now).is_none() {
            return;
        }
        for (_, link) in &mut self.links {
            let (retired, Some(vigil)) = (link.queue_pair.retired(), &mut link.vigil) else { continue };
            let is_idle = retired == link.queue_pair.posted();
            let has_moved = std::mem::replace(&mut vigil.retired, retired) != retired;
            vigil.vain_rounds = if is_idle || has_moved { 0 } else { vigil.vain_rounds + 1 };
            if vigil.vain_rounds == ROUNDS - 1 {
                link.break_off(UNANSWERED.to_owned(), happenings);
            }
            self.next_round = Some(now + patience / ROUNDS);
        }
    }
}
