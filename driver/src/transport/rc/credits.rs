//! Credits, so that no packet ever finds its receiver without a buffer.
//!
//! A credit stands for one posted receive. Credits ride back on other packets, and get a packet of
//! their own once more than half a window is owed. The last credit is spent only on a packet that
//! grants some, so two peers can never both be left without.
//!
//! A peer's window starts small, and doubles when it says that it ran short. A peer that keeps sending one
//! way has its window raised to 16 too, as long as half of the spare receives are unused, so that fewer
//! packets carry nothing but credits. Once spares are scarce, a peer that has gone quiet is *recalled*, and
//! surrenders the credits that it holds beyond a first window.

/// The window of a new connection.
pub(super) const FIRST_WINDOW: u8 = 4;

/// The widest window.
pub(super) const WIDEST_WINDOW: u8 = 32;

/// The window of a peer that sends steadily, though it never ran short.
const STEADY_WINDOW: u8 = 16;

/// Credits in the low six bits, and one of the three marks below.
pub(super) type Grant = u8;

/// The sender has run short of credits.
const HUNGRY: Grant = 0x80;
/// The sender wants back the credits that it has granted.
const RECALL: Grant = 0x40;
/// The credits are not granted but given up.
const SURRENDER: Grant = HUNGRY | RECALL;

pub(super) struct Credits {
    /// Packets that we may send.
    held: u8,
    /// Packets that the peer may send, and has not been told of.
    owed: u8,
    window: u8,
    /// With more owed than this, a packet is [reviewed](Self::review).
    unreviewed: u8,
    reviews_all: bool,
    /// [`RECALL`] or [`SURRENDER`], if the next packet is to say so.
    mark: Grant,
    /// Whether a packet has been reviewed since the last [sweep](Self::recall_if_quiet).
    is_busy: bool,
}

/// How a review changes the window.
#[derive(Debug, PartialEq)]
pub(super) enum Change {
    /// It should be [widened](Credits::widen) by so much.
    Wanted(u8),
    Narrowed(u8),
}

impl Credits {
    /// The state once both sides have posted their first window. With `reviews_all`, no packet goes unreviewed.
    pub(super) fn new(reviews_all: bool) -> Self {
        let mut credits = Self {
            held: FIRST_WINDOW,
            owed: 0,
            window: 0,
            unreviewed: 0,
            reviews_all,
            mark: 0,
            is_busy: false,
        };
        credits.set_window(FIRST_WINDOW);
        credits
    }

    fn set_window(&mut self, window: u8) {
        (self.window, self.unreviewed) = (window, if self.reviews_all { 0 } else { window / 2 });
    }

    #[inline]
    pub(super) fn can_spend(&self) -> bool {
        self.held > 1 || (self.held == 1 && self.owed > 0)
    }

    /// Whether a credit can be spent without running short.
    #[inline(always)]
    pub(super) fn has_enough(&self) -> bool {
        self.held > 2
    }

    /// Spends one of [enough](Self::has_enough), and returns the grant for that packet.
    #[inline(always)]
    pub(super) fn spend_plainly(&mut self) -> Grant {
        self.held -= 1;
        std::mem::take(&mut self.owed)
    }

    /// Spends a credit, and returns the grant for that packet.
    #[inline]
    pub(super) fn spend(&mut self) -> Grant {
        let mark = std::mem::take(&mut self.mark);
        if mark == SURRENDER && self.held > FIRST_WINDOW {
            return SURRENDER | (std::mem::replace(&mut self.held, FIRST_WINDOW - 1) - FIRST_WINDOW);
        }
        self.spend_plainly()
            | if mark == RECALL {
                RECALL
            } else if self.held <= 1 {
                HUNGRY
            } else {
                0
            }
    }

    /// Whether a packet that has arrived needs no [review](Self::review).
    #[inline(always)]
    pub(super) fn is_routine(&self, grant: Grant) -> bool {
        // A mark makes the sum too high, so one comparison finds both it and a false grant.
        self.held.wrapping_add(grant) <= WIDEST_WINDOW && self.owed < self.unreviewed
    }

    /// Accounts for it.
    #[inline(always)]
    pub(super) fn receive(&mut self, grant: Grant) {
        (self.held, self.owed) = (self.held.wrapping_add(grant), self.owed.wrapping_add(1));
    }

    /// `None` means that the peer broke the rules. Only a hungry peer gets the last of the spare receives.
    pub(super) fn review(&mut self, grant: Grant, widest: u8, has_plenty: bool) -> Option<Change> {
        let mark = grant & SURRENDER;
        let surrendered = if mark == SURRENDER { grant - mark } else { 0 };
        self.held = self.held.wrapping_sub(mark + surrendered);
        if self.held > WIDEST_WINDOW || self.owed.saturating_add(surrendered) > self.window {
            (self.held, self.owed) = (0, 0);
            return None;
        }
        self.is_busy |= mark == HUNGRY || self.owed > self.window / 2;
        if mark == RECALL {
            self.mark = SURRENDER;
        } else if mark == SURRENDER {
            // What it is owed goes too, as far as a first window is left.
            let narrowed = (surrendered + self.owed).min(self.window - FIRST_WINDOW);
            self.owed = self.owed + surrendered - narrowed;
            self.set_window(self.window - narrowed);
            return Some(Change::Narrowed(narrowed));
        }
        let is_steady = has_plenty && self.owed > self.window / 2 && self.window < STEADY_WINDOW;
        Some(Change::Wanted(if mark == HUNGRY || is_steady {
            self.window.min(widest.saturating_sub(self.window))
        } else {
            0
        }))
    }

    /// The receives for `more` credits have been posted.
    pub(super) fn widen(&mut self, more: u8) {
        self.owed += more;
        self.set_window(self.window + more);
    }

    /// Recalls a peer with a wide window that has not been busy since the last call.
    pub(super) fn recall_if_quiet(&mut self) {
        if !std::mem::take(&mut self.is_busy) && self.window > FIRST_WINDOW && self.mark == 0 {
            self.mark = RECALL;
        }
    }

    /// Whether a mark, or what is owed, deserves a packet of its own, and can have one. A message and such a
    /// packet together do not, or each turn of a ping-pong would prompt another.
    #[inline]
    pub(super) fn should_grant(&self) -> bool {
        self.owed > self.window / 2 && self.held > 0 || self.mark != 0 && self.held > 1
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
            let mut sides = [(); 2].map(|()| (Credits::new(seed % 3 == 0), random.usize(..200)));
            let mut wires = [VecDeque::new(), VecDeque::new()];
            for step in 0..20_000 {
                let index = random.usize(..2);
                let (credits, unsent) = &mut sides[index];
                if step < 10_000 && random.u8(..50) == 0 {
                    credits.recall_if_quiet();
                } else if random.bool() {
                    let Some(grant) = wires[index].pop_front() else { continue };
                    let is_routine = credits.is_routine(grant);
                    credits.receive(grant);
                    if !is_routine {
                        match credits.review(grant, WIDEST_WINDOW, true) {
                            Some(Change::Wanted(growth)) if seed % 2 == 0 => credits.widen(growth),
                            change => assert!(change.is_some(), "overrun with seed {seed}"),
                        }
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
