//! The thread that makes progress while the application does not.
//!
//! ```text
//!              no poll for a whole period               nothing for a nap
//!   standby ───────────────────────────────▶ napping ─────────────────────▶ idle
//!      ▲        spin, arm, poll once more       │     heavy barrier, poll    │
//!      └────────────────────────────────────────┴────────────────────────────┘
//!                        woken, and the application has polled
//! ```
//!
//! In standby no alarm is armed, so an application that polls in a loop is never interrupted by
//! its traffic, and keeps its lease. One that has polled but is not inside at the end of a period
//! gets a glance soon after, so a program that mostly computes is relieved early.
//!
//! How soon is the helper's standby delay. It is short while the helper finds work, and doubles each time
//! the application comes back and there was none: one that watches memory between its calls only
//! loses its core to the helper.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::Duration;

use super::threads::ThreadId;
use super::{Guard, Machine, Shared};
use crate::connection::{Alarms, Woken};
use crate::{Error, ProgressMode, Result, barrier, clock};

/// How long the application must stay away before the helper takes over. The period doubles
/// while the application keeps polling, so that the timer costs it little.
const SHORTEST_PERIOD: Duration = Duration::from_micros(250);
const LONGEST_PERIOD: Duration = Duration::from_millis(4);

/// The period after a peer has rung unasked. The application may have just left, or the helper may have
/// pushed it off their core; ending its lease to find out would cost more than looking again. An alarm
/// that the helper armed earns no such haste: it would arm the next, and so follow every message.
const SECOND_LOOK: Duration = Duration::from_micros(30);

/// The range of the helper's standby delay.
const SHORTEST_DELAY: Duration = Duration::from_micros(100);
const LONGEST_DELAY: Duration = Duration::from_millis(2);

/// How long the helper looks for more work before it sleeps.
const SPIN: Duration = Duration::from_micros(20);

/// The first sleep after arming. Most end sooner, and so never pay for a heavy barrier.
pub(super) const NAP: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
enum Posture {
    Standby(Duration),
    /// A standby as long as the delay, and the period to go on with.
    Glancing(Duration),
    Napping,
    Idle,
}

struct Helper<M> {
    shared: Arc<Shared<M>>,
    alarms: Alarms,
    /// The application's count of polls, when last looked at.
    polls: u32,
    deadline: Option<Duration>,
    delay: Duration,
    /// Whether the helper has found work since the application last came back.
    was_needed: bool,
}

pub(super) fn spawn<M: Machine>(
    shared: Arc<Shared<M>>,
    alarms: Alarms,
) -> Result<(JoinHandle<()>, ThreadId)> {
    let helper =
        Helper { shared, alarms, polls: 0, deadline: None, delay: SHORTEST_DELAY, was_needed: false };
    crate::background::spawn("portcullis", || helper.run()).map_err(Error::system("start the helper thread"))
}

impl<M: Machine> Helper<M> {
    fn run(mut self) {
        let _ = nix::sys::prctl::set_timerslack(SECOND_LOOK.as_nanos() as u64 / 4);
        let mut posture = Posture::Standby(SHORTEST_PERIOD);
        while !self.shared.stopping.load(Relaxed) {
            let timer = match posture {
                Posture::Standby(period) => Some(period),
                Posture::Glancing(_) => Some(self.delay),
                _ if self.shared.mode == ProgressMode::Dedicated => Some(Duration::ZERO),
                Posture::Napping => Some(NAP),
                Posture::Idle => None,
            };
            let until_due = self.deadline.map(|due| due.saturating_sub(clock::now()));
            let woken = self.alarms.wait(timer.into_iter().chain(until_due).min());
            posture = self.respond(posture, woken);
        }
    }

    fn visit(&self) -> Guard<'_, M> {
        let mut guard = self.shared.guard(self.shared.state.visit());
        guard.state().is_helpers_turn = true;
        guard.state().helper_is_idle = false;
        guard.state().helper_has_been = true;
        guard
    }

    /// Whether the application has made progress since this was last asked.
    fn application_is_active(&mut self) -> bool {
        let polls = self.shared.polls.load(Relaxed);
        std::mem::replace(&mut self.polls, polls) != polls || self.application_is_inside()
    }

    fn application_is_inside(&self) -> bool {
        self.shared.spinners.load(Relaxed) > 0 || self.shared.state.is_in_use()
    }

    fn respond(&mut self, posture: Posture, woken: Woken) -> Posture {
        let active = self.application_is_active();
        let due = woken.contact || self.deadline.is_some_and(|due| due <= clock::now());
        let unattended = woken.traffic && self.shared.has_waiters.load(Relaxed);
        let mut woke_a_waiter = false;
        let has_new_deadline = self.shared.has_new_deadline.swap(false, Relaxed);
        if due || unattended || has_new_deadline || matches!(posture, Posture::Napping | Posture::Idle) {
            let mut machine = self.visit();
            if due {
                machine.attend();
            }
            // The tasks that this traffic does not wake will not arm the alarms again.
            if woken.traffic && !machine.tasks().is_empty() {
                machine.arm();
            }
            // Some waits watch memory that peers write directly, which makes no news.
            let worked = machine.progress();
            if worked || woken.traffic {
                machine.state().waiters.iter_mut().for_each(|waiter| waiter.seen = u64::MAX);
                woke_a_waiter = !machine.state().waiters.is_empty() || machine.tasks().has_woken();
            }
            let deadline = machine.deadline();
            drop(machine);
            self.deadline = deadline;
            self.was_needed |= worked && !active;
        }
        match posture {
            Posture::Standby(period) if active && !woken.traffic => {
                let next = (period * 2).clamp(SHORTEST_PERIOD, LONGEST_PERIOD);
                if next == SHORTEST_PERIOD || self.application_is_inside() {
                    Posture::Standby(next)
                } else {
                    Posture::Glancing(next)
                }
            }
            Posture::Glancing(next) if active && !woken.traffic => self.stand_down(next),
            _ if woke_a_waiter => Posture::Standby(SHORTEST_PERIOD),
            Posture::Standby(_) | Posture::Glancing(_) if active => Posture::Standby(SECOND_LOOK),
            _ if active => self.stand_down(SHORTEST_PERIOD),
            Posture::Napping if !woken.traffic && !due && self.shared.mode == ProgressMode::Auto => {
                self.go_idle()
            }
            _ => self.take_over(),
        }
    }

    /// The application is back.
    fn stand_down(&mut self, period: Duration) -> Posture {
        self.delay = match std::mem::take(&mut self.was_needed) {
            true => SHORTEST_DELAY,
            false => LONGEST_DELAY.min(self.delay * 2),
        };
        Posture::Standby(period.max(self.delay))
    }

    fn take_over(&mut self) -> Posture {
        let start = clock::now();
        let mut quiet_since = start;
        loop {
            let worked = self.visit().progress();
            let now = clock::now();
            if self.application_is_active() {
                return self.stand_down(SHORTEST_PERIOD);
            }
            self.was_needed |= worked;
            if now - start > LONGEST_PERIOD {
                // A flood must not keep the side channel, the timers or a request to stop waiting.
                return Posture::Standby(Duration::ZERO);
            } else if worked {
                quiet_since = now;
            } else if now - quiet_since > SPIN
                && let Some(posture) = self.arm_and_look()
            {
                return posture;
            }
        }
    }

    /// Arms the alarms and polls once more. Returns how to sleep, unless there was work.
    fn arm_and_look(&mut self) -> Option<Posture> {
        let mut machine = self.visit();
        let needs_barrier = self.shared.mode == ProgressMode::Auto && machine.arm();
        if machine.progress() {
            return None;
        }
        self.deadline = machine.leave_idle();
        Some(if needs_barrier { Posture::Napping } else { Posture::Idle })
    }

    /// It arms anew, for whatever was done since the nap began may have filled a ring.
    fn go_idle(&mut self) -> Posture {
        let quiet = self.arm_and_look().and_then(|_| {
            barrier::heavy_in_host();
            self.arm_and_look()
        });
        if quiet.is_some() { Posture::Idle } else { self.take_over() }
    }
}

impl<M: Machine> Guard<'_, M> {
    /// Marks the helper as idle, so that the next call that leaves pending work rings its bell, and
    /// returns the next deadline.
    fn leave_idle(mut self) -> Option<Duration> {
        self.state().helper_is_idle = true;
        self.deadline()
    }
}
