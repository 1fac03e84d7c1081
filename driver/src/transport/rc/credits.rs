//! Credits, so that no packet ever finds its receiver without a buffer.
//!
//! A credit stands for one posted receive. Credits ride back on other packets, and get a packet of
//! their own once more than half a window is owed. The last credit is spent only on a packet that
//! grants some, so two peers can never both be left without.
//!
//! A peer's window starts small, and doubles when it says that it ran short. A peer that keeps sending one
//! way has its window raised to 16 too, as long as half of the spare receives are unused, so that fewer
//! packets carry nothing but credits.

/// The window of a new connection.
pub(super) const FIRST_WINDOW: u8 = 4;

/// The widest window.
pub(super) const WIDEST_WINDOW: u8 = 32;

/// The window of a peer that sends steadily, though it never ran short.
const STEADY_WINDOW: u8 = 16;

/// Credits in the low bits, and [`HUNGRY`].
pub(super) type Grant = u8;

/// The sender has run short of credits.
const HUNGRY: Grant = 0x80;

pub(super) struct Credits {
    /// Packets that we may send.
    held: u8,
    /// Packets that the peer may send, and has not been told of.
    owed: u8,
    window: u8,
    /// The latest packet's grant.
    latest: Grant,
}

impl Credits {
    /// The state once both sides have posted their first window.
    pub(super) fn new() -> Self {
        Self { held: FIRST_WINDOW, owed: 0, window: FIRST_WINDOW, latest: 0 }
    }

    #[inline]
    pub(super) fn can_spend(&self) -> bool {
        self.held > 1 || (self.held == 1 && self.owed > 0)
    }

    /// Spends a credit, and returns the grant for that packet.
    #[inline]
    pub(super) fn spend(&mut self) -> Grant {
        self.held -= 1;
        std::mem::take(&mut self.owed) | if self.held <= 1 { HUNGRY } else { 0 }
    }

    /// Accounts for a packet that arrived. Unless it says `true`, [`Self::review`] must follow.
    #[inline(always)]
    pub(super) fn receive(&mut self, grant: Grant) -> bool {
        // A hungry grant makes `held` too high, so one comparison finds both it and a false grant.
        (self.held, self.owed, self.latest) =
            (self.held.wrapping_add(grant), self.owed.wrapping_add(1), grant);
        self.held <= WIDEST_WINDOW && self.owed <= self.window / 2
    }

    /// By how much the window should grow, or `None` if the peer broke the rules. Only a hungry peer gets
    /// the last of the spare receives.
    pub(super) fn review(&mut self, widest: u8, has_plenty: bool) -> Option<u8> {
        let hunger = std::mem::take(&mut self.latest) & HUNGRY;
        self.held = self.held.wrapping_sub(hunger);
        if self.held > WIDEST_WINDOW || self.owed > self.window {
            (self.held, self.owed) = (0, 0);
            return None;
        }
        let is_steady = has_plenty && self.should_grant() && self.window < STEADY_WINDOW;
        Some(if hunger != 0 || is_steady { self.window.min(widest.saturating_sub(self.window)) } else { 0 })
    }

    /// The receives for `more` credits have been posted.
    pub(super) fn widen(&mut self, more: u8) {
        (self.owed, self.window) = (self.owed + more, self.window + more);
    }

    /// Whether what is owed deserves a packet of its own, and can have one. A message and such a
    /// packet together do not, or each turn of a ping-pong would prompt another.
    #[inline]
    pub(super) fn should_grant(&self) -> bool {
        self.owed > self.window / 2 && self.held > 0
    }

    pub(super) fn held(&self) -> u8 {
        self.held
    }

    pub(super) fn window(&self) -> u8 {
        self.window
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn two_flooding_peers_never_overrun_never_deadlock_and_fall_silent() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut sides = [(); 2].map(|()| (Credits::new(), random.usize(..200)));
            let mut wires = [VecDeque::new(), VecDeque::new()];
            for _ in 0..20_000 {
                let index = random.usize(..2);
                let (credits, unsent) = &mut sides[index];
                if random.bool() {
                    let Some(grant) = wires[index].pop_front() else { continue };
                    if !credits.receive(grant) {
                        let growth = credits
                            .review(WIDEST_WINDOW, true)
                            .unwrap_or_else(|| panic!("overrun with seed {seed}"));
                        credits.widen(if seed % 2 == 0 { growth } else { 0 });
                    }
                } else if (*unsent > 0 && credits.can_spend()) || credits.should_grant() {
                    *unsent = unsent.saturating_sub(1);
                    wires[1 - index].push_back(credits.spend());
                }
            }
            assert!(
                sides.iter().all(|(credits, unsent)| *unsent == 0 && !credits.should_grant()),
                "seed {seed}"
            );
            assert!(wires.iter().all(VecDeque::is_empty), "credits chatter with seed {seed}");
        }
    }
}
