//! How a node explains itself: to `portcullis inspect`, and unasked when a wait grows long. It
//! serves the project's own crates, and is not a stable interface.
//!
//! ```text
//! portcullis inspect ──connect──▶ socket ─┐                  ┌─▶ one write, and a close
//!                                         ├─▶ each layer's ──┤
//! a wait's slow path ───────────▶ waits ──┘   `explain`      └─▶ the log, once for each wait
//! ```
//!
//! Whichever thread attends to the node's timers fills in a report, so the state that it describes
//! is of one moment, and no thread is added. Nothing here runs within a wait's first polls.

#![forbid(unsafe_code)]

mod report;
mod socket;
mod waits;

use std::io::Write;
use std::time::Duration;

pub(crate) use self::report::{Item, List, Report, Section, ranks};
use self::socket::Socket;
pub use self::socket::SocketName;
use self::waits::Waits;
pub(crate) use self::waits::{Moment, Sighting, Topic};
use crate::{ProgressMode, Settings};

/// How many items of each list an inspector gets.
pub(crate) const LISTED_ON_REQUEST: usize = 32;

/// How many the log and an error get.
pub(crate) const LISTED_UNASKED: usize = 8;

/// What a node keeps in order to explain itself. A simulated one has none.
pub(crate) struct Inspection {
    /// `None` if it could not be opened, which is no reason to fail a job.
    pub socket: Option<Socket>,
    pub waits: Waits,
    pub progress: ProgressMode,
    /// Whether the user has chosen a log level, and so what is to be seen.
    has_log_level: bool,
}

impl Inspection {
    pub(crate) fn open(settings: &Settings) -> Self {
        let socket = Socket::open(settings.progress)
            .inspect_err(|cause| tracing::warn!("`portcullis inspect` will not see this process: {cause}"));
        Self {
            socket: socket.ok(),
            waits: Waits::new(settings.explain_after),
            progress: settings.progress,
            has_log_level: settings.log.is_some(),
        }
    }

    /// Warns with the explanation of a long wait.
    pub(crate) fn announce(&self, waited: Duration, report: &Report) {
        let text = format!(
            "a wait has lasted {:.1} s, and goes on (PORTCULLIS_EXPLAIN_AFTER changes or ends this notice)\n{report}",
            waited.as_secs_f64()
        );
        self.warn(text.trim_end());
    }

    /// Logs what a user must not miss. Where nobody has set a log up, standard error gets it.
    pub(crate) fn warn(&self, text: &str) {
        if self.has_log_level || tracing::enabled!(tracing::Level::WARN) {
            tracing::warn!("{text}");
        } else {
            let _ = std::io::stderr().write_all(format!("portcullis: {text}\n").as_bytes());
        }
    }
}
