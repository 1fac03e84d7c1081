//! Schedules that have run, with their scratch memory. Programs repeat their collectives, so most calls build nothing.

use super::run::{Run, Signature};

/// The most schedules that are kept, and the most bytes that they hold. A long reduce-scatter over many hosts holds
/// three of the longest slabs, and must leave room for the collectives that alternate with it.
const MOST_RUNS: usize = 32;
const MOST_BYTES: usize = 128 << 20;

#[derive(Default)]
pub(super) struct Cache {
    /// The latest to be used is last.
    #[expect(clippy::vec_box, reason = "they move to operations and back")]
    runs: Vec<Box<Run>>,
    bytes: usize,
}

impl Cache {
    #[inline(always)]
    pub fn take(&mut self, signature: Signature) -> Option<Box<Run>> {
        let place = self.runs.iter().rposition(|run| run.signature == Some(signature))?;
        let run = if place + 1 == self.runs.len() { self.runs.pop()? } else { self.runs.remove(place) };
        self.bytes -= run.bytes;
        Some(run)
    }

    #[inline(always)]
    pub fn keep(&mut self, mut run: Box<Run>) {
        if run.signature.is_some() {
            run.areas.unbind();
            self.bytes += run.bytes;
            self.runs.push(run);
            while self.runs.len() > MOST_RUNS || self.bytes > MOST_BYTES && self.runs.len() > 1 {
                self.bytes -= self.runs.remove(0).bytes;
            }
        }
    }
}
