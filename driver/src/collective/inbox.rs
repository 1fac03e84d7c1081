//! What has come for a collective before its call, or before the step that takes it has fired.

use std::ops::Range;

use super::call::Envelope;
use super::schedule::EAGER;
use crate::active::{Active, Body};

/// The most memory that an empty inbox keeps.
const KEPT: usize = 8 * EAGER;

/// A frame, or a rendezvous.
pub(super) struct Arrival {
    pub envelope: Envelope,
    pub data: Range<usize>,
    pub rendezvous: Option<Body>,
    /// Whether a step has it on its list, and the next on that list.
    pub is_listed: bool,
    pub next: Option<u32>,
}

#[derive(Default)]
pub(super) struct Inbox {
    pub arrivals: Vec<Arrival>,
    pub bytes: Vec<u8>,
    /// How many of the arrivals no step has taken.
    pub unread: usize,
}

impl Inbox {
    pub fn keep(&mut self, envelope: &Envelope, data: &[u8], rendezvous: Option<Body>) -> u32 {
        if self.unread == 0 {
            self.arrivals.clear();
            self.bytes.clear();
        }
        let start = self.bytes.len();
        self.bytes.extend_from_slice(data);
        let data = start..self.bytes.len();
        self.arrivals.push(Arrival { envelope: *envelope, data, rendezvous, is_listed: false, next: None });
        self.unread += 1;
        self.arrivals.len() as u32 - 1
    }

    /// Forgets all, and lets the senders that wait for a read go on.
    #[inline(always)]
    pub fn discard(&mut self, active: &mut Active) {
        if !self.arrivals.is_empty() {
            self.arrivals
                .drain(..)
                .filter_map(|arrival| arrival.rendezvous)
                .for_each(|body| active.discard(body));
            self.bytes.clear();
            self.bytes.shrink_to(KEPT);
            self.unread = 0;
        }
    }
}
