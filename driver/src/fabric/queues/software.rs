//! Soft-RoCE between hosts, where an ordinary network loses and reorders packets.
//!
//! - A read is asked for one packet at a time. If a late packet of a longer read arrives after the
//!   retry, Linux 6.12 reports success for the unfinished read, and breaks the queue pair.
//! - Every request is signalled, so that no empty write has to ask for a completion. After one,
//!   that kernel fails a read that it is asked for again.
//! - A fenced request is held back here until all before it are done. In the kernel, one that must
//!   be sent again waits for ever, for itself.
//! - A queue pair has one pause before all its tries. Seven tries that outlast the time-out would
//!   make each lost packet cost a second. Soft-RoCE can try for ever, so it does that at a short
//!   pause, and a [`Vigil`] gives up for it.

use std::time::Duration;

use portcullis_verbs::{Endpoint, Operation, Port};

use super::receiving::UNANSWERED;
use super::{Link, Queues};
use crate::Result;
use crate::fabric::links::Happenings;

const PAUSE: Duration = Duration::from_millis(35);

/// How often links are looked at within the time-out. Looks are counted, and not seconds, for this
/// process may itself be stopped.
const ROUNDS: u32 = 8;

/// Each piece of a write completes, so that a slow link does not pass for a silent one.
const LONGEST_WRITE: usize = 64 << 10;

/// Whether a link's requests still complete.
pub(super) struct Vigil {
    mtu: u16,
    retired: u64,
    vain_rounds: u32,
}

impl Link {
    /// The most bytes of a read or a write that one request moves.
    #[inline]
    pub(super) fn longest(&self, operation: Operation, port: &Port) -> usize {
        match (&self.vigil, operation) {
            (None, _) => port.max_message.clamp(1, 1 << 30) as usize,
            (Some(vigil), Operation::Read(_)) => vigil.mtu.into(),
            (Some(_), _) => LONGEST_WRITE,
        }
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
    pub(super) fn connect_across(&mut self, index: usize, peer: &Endpoint) -> Result<()> {
        let link = &mut self.links[index];
        link.queue_pair.connect_tirelessly(peer, PAUSE)?;
        let mtu = 1 << link.queue_pair.endpoint().mtu.min(peer.mtu).max(256).ilog2();
        link.vigil = Some(Vigil { mtu, retired: 0, vain_rounds: 0 });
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
