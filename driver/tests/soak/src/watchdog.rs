//! Ends a process whose work has stopped. The simulator finds deadlocks itself, but not endless loops.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

static STEPS: AtomicU64 = AtomicU64::new(0);
static LAST_WORDS: Mutex<String> = Mutex::new(String::new());

/// Exits with the last words if `timeout` goes by without a [`step`].
pub fn start(timeout: Duration) {
    std::thread::spawn(move || {
        loop {
            let before = STEPS.load(Relaxed);
            std::thread::sleep(timeout);
            if STEPS.load(Relaxed) == before {
                eprintln!("a hang: no step in {timeout:?}: {}", LAST_WORDS.lock().unwrap());
                std::process::exit(1);
            }
        }
    });
}

pub fn step() {
    STEPS.fetch_add(1, Relaxed);
}

pub fn set_last_words(words: String) {
    *LAST_WORDS.lock().unwrap() = words;
}
