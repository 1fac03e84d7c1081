//! Credits, so that no packet ever finds its receiver without a buffer.
//!
//! A credit stands for one posted receive. Credits ride back on other packets, and get a packet of
//! their own once more than half a window is owed. The last credit is spent only on a packet that
//! grants some, so two peers can never both be left without.
//!
//! A window starts small, and doubles when its sender says that it ran short. That of a steady talker
//! grows a little too, so that its receives are replaced several at a time.

/// The window of a new connection.
pub(super) const FIRST_WINDOW: u8 = 4;

/// The widest window.
pub(super) const WIDEST_WINDOW: u8 = 32;

/// The window of a peer that has sent this many packets, though it never ran short.
const STEADY_WINDOW: u8 = 16;
const STEADY_AFTER: u8 = 64;

/// Credits in the low bits, and [`HUNGRY`].
pub(super) type Grant = u8;

/// The sender has run short of credits.
const HUNGRY: Grant = 0x80;

pub(super) struct Credits {
    /// Packets that we may send.
    held: u8,
    /// Receives that we have posted, and not yet granted.
    owed: u8,
    /// Receives that the peer has used, and we have not yet replaced.
    used: u8,
    window: u8,
    peer_is_hungry: bool,
    /// Receives that have been replaced, as far as it counts.
    replaced: u8,
}

impl Credits {
    /// The state once both sides have posted their first window.
    pub(super) fn new() -> Self {
        Self {
            held: FIRST_WINDOW,
            owed: 0,
            used: 0,
            window: FIRST_WINDOW,
            peer_is_hungry: false,
            replaced: 0,
        }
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

    /// Accounts for a packet that arrived. `false` means that the peer broke the rules.
    #[inline]
    pub(super) fn receive(&mut self, grant: Grant) -> bool {
        self.held = self.held.saturating_add(grant & !HUNGRY);
        self.used = self.used.saturating_add(1);
        self.peer_is_hungry |= grant & HUNGRY != 0;
        self.held <= WIDEST_WINDOW && self.used <= self.window - self.owed
    }

    /// How many receives to post now. They are replaced a quarter of a window at a time.
    #[inline]
    pub(super) fn due(&self) -> u8 {
        if self.used >= self.window / 4 { self.used } else { 0 }
    }

    /// By how much the window should grow. Only a hungry peer gets the last of the spare receives.
    #[inline]
    pub(super) fn growth(&self, has_plenty: bool) -> u8 {
        let is_steady = has_plenty && self.replaced >= STEADY_AFTER && self.window < STEADY_WINDOW;
        if self.peer_is_hungry || is_steady { self.window.min(WIDEST_WINDOW - self.window) } else { 0 }
    }

    /// The receives that were [due](Self::due) have been posted, and `growth` more.
    pub(super) fn replenish(&mut self, growth: u8) {
        self.replaced = self.replaced.saturating_add(self.used);
        self.owed += std::mem::take(&mut self.used) + growth;
        self.window += growth;
        self.peer_is_hungry = false;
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

    /// How many receives stand posted for the peer.
    pub(super) fn posted(&self) -> u8 {
        self.window.saturating_sub(self.used)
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
                    assert!(credits.receive(grant), "overrun with seed {seed}");
                    if credits.due() > 0 {
                        credits.replenish(if seed % 2 == 0 { credits.growth(true) } else { 0 });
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
