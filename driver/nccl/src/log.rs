//! Sends the library's log to NCCL's logger, which does the filtering.

use std::ffi::{CString, c_int};
use std::fmt::{self, Write};
use std::sync::Once;

use parking_lot::RwLock;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::abi::{LOG_INFO, LOG_WARN, Logger, SUBSYSTEM_ALL, SUBSYSTEM_INIT, SUBSYSTEM_NET};

static LOGGER: RwLock<Option<Logger>> = RwLock::new(None);

/// The shared library has a copy of `tracing` to itself, so no program's subscriber is displaced.
pub fn start(logger: Option<Logger>) {
    static STARTED: Once = Once::new();
    *LOGGER.write() = logger;
    STARTED.call_once(|| {
        let subscriber = tracing_subscriber::registry().with(LevelFilter::DEBUG).with(Forward);
        let _ = tracing::subscriber::set_global_default(subscriber);
    });
}

struct Forward;

impl<S: Subscriber> Layer<S> for Forward {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let Some(logger) = *LOGGER.read() else { return };
        let mut text = String::from("NET/Portcullis:");
        event.record(&mut |_: &Field, value: &dyn fmt::Debug| {
            let _ = write!(text, " {value:?}");
        });
        let source = event.metadata();
        let (level, subsystems) = match *source.level() {
            Level::ERROR | Level::WARN => (LOG_WARN, SUBSYSTEM_ALL),
            Level::INFO => (LOG_INFO, SUBSYSTEM_INIT | SUBSYSTEM_NET),
            _ => (LOG_INFO, SUBSYSTEM_NET),
        };
        let [file, text] = [source.file().unwrap_or(""), &text].map(c_string);
        let line = source.line().unwrap_or(0) as c_int;
        // SAFETY: the format takes one string, and all three end in a zero.
        unsafe { logger(level, subsystems, file.as_ptr(), line, c"%s".as_ptr(), text.as_ptr()) };
    }
}

pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).expect("no zero is left")
}
