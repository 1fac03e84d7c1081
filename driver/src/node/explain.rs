//! Putting a node's [`Report`] together, and when that is done.
//!
//! Each handler explains what it holds, in the words of its users.

use std::fmt::Write;

use super::Worker;
use crate::connection::Peer;
use crate::inspect::{Item, LISTED_ON_REQUEST, LISTED_UNASKED, Moment, Report, Section, Sighting, Topic};

/// Where launchers leave a rank and a size, for a program that has no job and no map.
const PLACE_VARIABLES: [[&str; 2]; 3] = [
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
    ["PMI_RANK", "PMI_SIZE"],
    ["SLURM_PROCID", "SLURM_NTASKS"],
];

impl Worker {
    /// Answers inspectors, and explains a wait that has grown long.
    pub(super) fn attend_to_inspection(&mut self) {
        let Some(inspection) = &mut self.inspection else { return };
        let overdue = inspection.waits.take_overdue(self.core.now());
        if let Some(callers) = inspection.socket.as_ref().map(|it| it.callers()).filter(|it| !it.is_empty()) {
            callers.answer(&self.report(LISTED_ON_REQUEST));
        }
        if let Some(waited) = overdue {
            let report = self.report(LISTED_UNASKED);
            self.inspection.iter().for_each(|inspection| inspection.announce(waited, &report));
        }
    }

    /// Says what a user must not miss, even with no log. A simulated node only logs it.
    pub(crate) fn warn(&self, text: &str) {
        match &self.inspection {
            Some(inspection) => inspection.warn(text),
            None => tracing::warn!("{text}"),
        }
    }

    pub(super) fn note_wait(&mut self, topic: Topic, sighting: Sighting) {
        let (Some(inspection), core) = (&mut self.inspection, &self.core) else { return };
        let alarm = inspection.waits.alarm();
        inspection.waits.note(topic, sighting, || {
            let totals = core.active.totals;
            Moment { time: core.now(), traffic: totals.messages_sent + totals.messages_received }
        });
        self.core.has_new_deadline |= inspection.waits.alarm() != alarm;
    }

    pub(super) fn note_future(&mut self, topic: Topic) -> Option<usize> {
        let waits = &mut self.inspection.as_mut()?.waits;
        let alarm = waits.alarm();
        let key = waits.note_future(topic, self.core.now());
        self.core.has_new_deadline |= waits.alarm() != alarm;
        Some(key)
    }

    #[cold]
    pub(super) fn report(&mut self, listed: usize) -> Report {
        let mut report = Report::new(listed);
        self.explain_waits(&mut report);
        if let Some(cause) = &self.core.aborted {
            report.add(Section::Hints, || Item::new(cause));
        }
        // The higher layers come first, as the ones that users know.
        self.handlers.iter_mut().rev().for_each(|handler| handler.explain(&mut self.core, &mut report));
        self.core.active.explain(&mut report);
        report.process = self.introduce(report.place);
        report.totals = self.sum_up(report.recoveries);
        report
    }

    fn explain_waits(&mut self, report: &mut Report) {
        let (Some(inspection), now) = (self.inspection.take(), self.core.now()) else { return };
        for wait in inspection.waits.current(now) {
            report.add(Section::Waits, || {
                let (thread, seconds) = (wait.thread, (now - wait.since).as_secs_f64());
                let who = thread.map_or("a future".into(), |thread| {
                    format!("thread {thread} ({})", read_name(&format!("/proc/self/task/{thread}/comm")))
                });
                let (verb, what) =
                    (if wait.is_polling { "polling" } else { "waiting" }, self.describe(wait.topic));
                let item = Item::new(format_args!("{who}, {verb} for {seconds:.1} s: {what}"));
                item.with("thread", thread).with("seconds", seconds).with("polling", wait.is_polling)
            });
        }
        self.inspection = Some(inspection);
    }

    /// What a wait is for, as a sentence.
    pub(crate) fn describe(&mut self, topic: Topic) -> String {
        let words = match topic {
            Topic::Other(what) => Some(format!("it waits for {what}")),
            Topic::Room(peer) => {
                Some(format!("it waits for room to {}", self.core.active.describe(Peer(peer))))
            }
            _ => self.handlers.iter_mut().find_map(|handler| handler.describe_wait(topic)),
        };
        words.unwrap_or_else(|| "what it waited for is over".into())
    }

    fn introduce(&self, place: Option<(u32, u32)>) -> Item {
        let (process, program, id) =
            (std::process::id(), read_name("/proc/self/comm"), self.core.active.connections.id());
        let host = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
        let (place, device) = (place.or_else(place_at_launch), self.core.active.connections.device_name());
        let mut text = place.map(|(rank, size)| format!("rank {rank} of {size}, ")).unwrap_or_default();
        let _ = write!(text, "pid {process} ({program}) on {host}, {id}");
        text.extend(device.iter().map(|device| format!(", {device}")));
        let progress = self.inspection.as_ref().map(|it| format!("{:?}", it.progress).to_lowercase());
        let item = Item::new(text).with("pid", process).with("program", program).with("host", host);
        let item = item.with("rank", place.map(|it| it.0)).with("size", place.map(|it| it.1));
        let item = item.with("id", id.to_string()).with("device", device).with("progress", progress);
        item.with("version", env!("CARGO_PKG_VERSION"))
    }

    fn sum_up(&self, recoveries: u64) -> Item {
        let (totals, pinned) = (self.core.active.totals, self.core.active.connections.pinned());
        let registrations = self.core.active.connections.rails.registrations();
        Item::new(format_args!(
            "sent {} messages of {} bytes, and received {} of {} bytes; {recoveries} recoveries; \
             {pinned} bytes pinned; {registrations} registrations",
            totals.messages_sent, totals.bytes_sent, totals.messages_received, totals.bytes_received
        ))
        .with("messages_sent", totals.messages_sent)
        .with("bytes_sent", totals.bytes_sent)
        .with("messages_received", totals.messages_received)
        .with("bytes_received", totals.bytes_received)
        .with("recoveries", recoveries)
        .with("pinned_bytes", pinned)
        .with("registrations", registrations)
    }
}

fn read_name(path: &str) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).trim_end().to_owned()
}

/// It reads the environment as it was at the start, for a C program may be changing its own just now.
fn place_at_launch() -> Option<(u32, u32)> {
    let environment = std::fs::read("/proc/self/environ").ok()?;
    let environment = String::from_utf8_lossy(&environment);
    let number = |name: &str| {
        environment.split('\0').find_map(|entry| entry.strip_prefix(name)?.strip_prefix('=')?.parse().ok())
    };
    PLACE_VARIABLES.iter().find_map(|[rank, size]| number(rank).zip(number(size)))
}
