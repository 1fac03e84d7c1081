//! Records of the side channel that carry descriptors.
//!
//! Linux counts the descriptors that all of a user's processes have sent and nobody has yet received.
//! While that count is above the sender's `ulimit -n`, it refuses more with `ETOOMANYREFS`. Ranks that
//! all connect at once reach it easily, and it falls as they read. So a refused record waits here, in
//! order. Nothing announces that the count has fallen, so a timer tries again.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use super::Connections;
use super::contact::{Line, Step};
use crate::{Error, Result};

const RETRY_AFTER: Duration = Duration::from_millis(10);

/// A descriptor that stays open until it has been sent. A duplicate would count against the limit too.
pub(super) type SharedFile = Arc<dyn AsFd + Send + Sync>;

struct Handover {
    line: Line,
    step: Step,
    files: Vec<SharedFile>,
}

/// The records that have yet to be sent, oldest first.
#[derive(Default)]
pub(super) struct Handovers {
    waiting: VecDeque<Handover>,
    /// When to try again.
    pub due: Option<Duration>,
    /// When a wait that has sent nothing will be worth a warning.
    warn_at: Option<Duration>,
}

impl Connections {
    /// Sends a record with `files`, now or once the kernel takes them. If that fails, the peer is lost.
    pub(super) fn hand_over(&mut self, line: Line, step: Step, files: Vec<SharedFile>) {
        self.handovers.waiting.push_back(Handover { line, step, files });
        if self.handovers.due.is_none() {
            self.send_handovers();
        }
    }

    pub(super) fn retry_handovers(&mut self, now: Duration) {
        if self.handovers.due.take_if(|due| *due <= now).is_some() {
            self.send_handovers();
        }
    }

    fn send_handovers(&mut self) {
        while let Some(handover) = self.handovers.waiting.pop_front() {
            let mut is_refused = false;
            self.go_on(handover.line, |this| {
                this.try_hand_over(&handover).map(|is_sent| is_refused = !is_sent)
            });
            if is_refused {
                self.handovers.waiting.push_front(handover);
                return self.postpone_handovers();
            }
            self.handovers.warn_at = None;
        }
    }

    /// Says whether the kernel has taken the record.
    fn try_hand_over(&mut self, Handover { line, step, files }: &Handover) -> Result<bool> {
        let files: Vec<_> = files.iter().map(|file| file.as_fd()).collect();
        match self.send_record(*line, step.clone(), &files)? {
            Err(cause) if cause.raw_os_error() == Some(libc::ETOOMANYREFS) => return Ok(false),
            sent => sent.map_err(Error::system("write to the side channel"))?,
        }
        // The callee reads our ring once it has this record. Earlier frames would be lost if we closed.
        if let (Step::Ready(_), Some(peer)) = (step, self.calls[line].peer) {
            self.bring_up(peer);
        }
        Ok(true)
    }

    fn postpone_handovers(&mut self) {
        let now = self.now();
        if *self.handovers.warn_at.get_or_insert(now + self.timeout) <= now {
            self.handovers.warn_at = Some(Duration::MAX);
            tracing::warn!(
                "cannot pass shared memory to a peer while this user's processes have more descriptors in \
                 flight than `ulimit -n`; raise it, or continue the processes that are stopped"
            );
        }
        self.handovers.due = Some(now + RETRY_AFTER);
        self.mark_pending();
    }
}
