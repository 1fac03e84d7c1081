//! Callers that have yet to prove the secret: how many may wait, and for how long.
//!
//! Hanging up on a real peer costs it only time, for it calls again. Whoever has the most calls
//! waiting is the first to lose one, so a flood from one place pushes out nobody else.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::Connections;
use super::connect::Call;
use super::contact::{Caller, Handshake, Line, Medium};

/// The most that may wait. Nor do they get more than half of the descriptors that are left.
const MOST: usize = 256;

/// So many may wait however few descriptors are left.
const LEAST: usize = 2;

pub(super) struct Stranger {
    pub line: Line,
    origin: u64,
}

impl Connections {
    pub(super) fn pick_up(&mut self, line: Line, medium: Medium) {
        let (handshake, since) = (Handshake::answer(self.id(), self.manager.random()), self.now());
        self.calls.insert(line, Call::new(handshake, medium, None, since));
        let Caller { origin, descriptors_left } = self.manager.caller(line);
        self.strangers.push_back(Stranger { line, origin });
        let room = (descriptors_left.saturating_add(self.strangers.len()) / 2).clamp(LEAST, MOST);
        while self.strangers.len() > room {
            self.hang_up(self.oldest_of_the_pushiest());
        }
    }

    fn oldest_of_the_pushiest(&self) -> Line {
        let mut calls = FxHashMap::<u64, usize>::default();
        self.strangers.iter().for_each(|stranger| *calls.entry(stranger.origin).or_default() += 1);
        let pushiest = self.strangers.iter().rev().max_by_key(|stranger| calls[&stranger.origin]);
        pushiest.expect("there are too many strangers").line
    }

    /// When the oldest stranger's time is up.
    pub(super) fn next_dismissal(&self) -> Option<Duration> {
        self.strangers.front().map(|oldest| self.calls[&oldest.line].since + self.timeout)
    }

    pub(super) fn dismiss_strangers(&mut self, now: Duration) {
        while self.next_dismissal().is_some_and(|due| due <= now) {
            tracing::info!("turned a caller away: it proved nothing in {:?}", self.timeout);
            self.hang_up(self.strangers[0].line);
        }
    }
}
