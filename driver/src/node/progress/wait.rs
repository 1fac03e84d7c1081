//! Waiting: spin, then yield, then sleep.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use super::crowding::{is_crowded, yield_core};
use super::helper::NAP;
use super::{Guard, Machine, Runner, Scheduling, Shared, Sleeper, Waiter, threads};
use crate::connection::Alarms;
use crate::hint::cold_path;
use crate::inspect::{Sighting, Topic};
use crate::transport::{Bell, Pace};
use crate::{Result, barrier, clock};

/// Polls between two looks at the clock, for a thread that has its core to itself.
const POLLS_PER_ROUND: u32 = 1024;

/// Polls with no time-out, in a row and in vain, after which a crowded thread yields, and another nudges.
const VAIN_POLLS_WHEN_CROWDED: u32 = 16;
const VAIN_POLLS_TO_NUDGE: u32 = 4 * POLLS_PER_ROUND;

/// The turns that a wait on a crowded core takes unwatched, unless its time-out is shorter than they may last.
const TURNS: u32 = 4;
const TURNS_WITHIN: Duration = Duration::from_millis(100);

/// After this long with nothing happening, peers that have left our frames unread are prodded.
const NUDGE_AFTER: Duration = Duration::from_micros(20);

/// After this long with nothing happening, the thread sleeps.
const SLEEP_AFTER: Duration = Duration::from_millis(2);

/// Without a helper, threads share one bell, and one of them may take another's ring.
const LONGEST_UNAIDED_SLEEP: Duration = Duration::from_millis(50);

/// What a poll costs on the simulator, so that a loop of polls lets time pass.
const SIMULATED_POLL: Duration = Duration::from_micros(1);

enum Rouser {
    Unpark(Thread),
    Ring(Bell),
}

impl Wake for Rouser {
    fn wake(self: Arc<Self>) {
        match &*self {
            Self::Unpark(thread) => thread.unpark(),
            Self::Ring(bell) => bell.ring(),
        }
    }
}

/// Counts a thread among the spinners. It is made and dropped outside the lease.
struct Spinning<'a, M>(&'a Shared<M>);

impl<'a, M> Spinning<'a, M> {
    fn start(shared: &'a Shared<M>) -> Self {
        shared.spinners.fetch_add(1, Relaxed);
        Self(shared)
    }
}

impl<M> Drop for Spinning<'_, M> {
    fn drop(&mut self) {
        self.0.spinners.fetch_sub(1, Relaxed);
    }
}

/// Counts a thread among those that only a peer can set going again.
struct Blocked<'a, M: Machine>(&'a Shared<M>);

impl<'a, M: Machine> Blocked<'a, M> {
    fn start(shared: &'a Shared<M>) -> Self {
        shared.lock().count_blocked(1);
        Self(shared)
    }
}

impl<M: Machine> Drop for Blocked<'_, M> {
    fn drop(&mut self) {
        self.0.lock().count_blocked(-1);
    }
}

impl<M: Machine> Guard<'_, M> {
    /// The start of every wait, and the whole of most: asks `ready`, polls, and asks again.
    #[inline(always)]
    pub(crate) fn try_once<T>(&mut self, mut ready: impl FnMut(&mut M) -> Option<T>) -> Option<T> {
        let found = if let found @ Some(_) = ready(self) {
            // If a helper ended every wait before it began, it would never see the application poll, and would go on
            // being woken for each.
            if std::mem::take(&mut self.state().helper_has_been) {
                cold_path();
                self.poll();
            }
            found
        } else {
            let worked = self.poll_at(Pace::Eager);
            let found = ready(self);
            if found.is_none() {
                cold_path();
                self.state().has_worked = worked;
                return None;
            }
            found
        };
        self.state().vain_polls = 0;
        found
    }

    /// Polls until `ready` gives a value, for about as long as an adapter takes to answer, and never lets the machine go.
    #[inline(always)]
    pub(crate) fn spin_briefly<T>(&mut self, mut ready: impl FnMut(&mut M) -> Option<T>) -> Option<T> {
        for _ in 0..POLLS_PER_ROUND {
            self.poll();
            if let found @ Some(_) = ready(self) {
                return found;
            } else if self.is_wanted() || self.state().is_crowded || self.shared.bell().is_none() {
                break;
            }
        }
        None
    }

    /// A program that waits in a loop of its own polls, as Open MPI does, yields and nudges as a wait would.
    #[cold]
    fn rest(mut self, topic: impl FnOnce() -> Topic) {
        let (rounds, crowded) = (self.state().vain_polls / VAIN_POLLS_WHEN_CROWDED + 1, is_crowded());
        if !crowded && rounds.is_multiple_of(VAIN_POLLS_TO_NUDGE / VAIN_POLLS_WHEN_CROWDED) {
            self.nudge();
        }
        let ends_round = rounds.is_multiple_of(POLLS_PER_ROUND / VAIN_POLLS_WHEN_CROWDED);
        if ends_round {
            let is_first = self.state().vain_polls < POLLS_PER_ROUND;
            self.observe(topic(), Sighting::Polling { is_first });
        }
        if crowded || ends_round {
            drop(self);
            yield_core();
        }
    }

    /// Has `waker` woken at the next news.
    fn enlist(&mut self, waker: &Waker) {
        self.note_sleeper();
        let state = self.state();
        state.waiters.push(Waiter { waker: waker.clone(), seen: state.machine.news() });
    }
}

impl<M: Machine> Runner<M> {
    /// Makes progress until `ready` gives a value, or else `timeout` has passed. With a time-out of
    /// zero it polls once. `ready` is asked first, so a wait that is already over seldom polls.
    #[inline(always)]
    pub(crate) fn wait<T>(
        &self,
        timeout: Option<Duration>,
        ready: impl FnMut(&mut M) -> Option<T>,
    ) -> Result<Option<T>> {
        self.wait_on(|| Topic::UNNAMED, timeout, ready)
    }

    /// As [`Self::wait`]. If it turns out slow, `topic` says what it is for.
    #[inline(always)]
    pub(crate) fn wait_on<T>(
        &self,
        topic: impl FnOnce() -> Topic,
        timeout: Option<Duration>,
        mut ready: impl FnMut(&mut M) -> Option<T>,
    ) -> Result<Option<T>> {
        let mut machine = self.enter()?;
        match machine.try_once(
            #[inline(always)]
            |machine| ready(machine),
        ) {
            None => self.wait_further(machine, topic, timeout, ready),
            found => Ok(found),
        }
    }

    /// Goes on with a wait that [`Guard::try_once`] has not ended.
    #[inline(never)]
    pub(crate) fn wait_further<'a, T>(
        &'a self,
        mut machine: Guard<'a, M>,
        topic: impl FnOnce() -> Topic,
        timeout: Option<Duration>,
        mut ready: impl FnMut(&mut M) -> Option<T>,
    ) -> Result<Option<T>> {
        let real = matches!(self.shared.scheduling, Scheduling::Real(_));
        let (brief, mut worked) = (timeout == Some(Duration::ZERO), machine.state().has_worked);
        let is_crowded = machine.state().is_crowded;
        let polls = match (brief || !real, is_crowded) {
            (false, false) => POLLS_PER_ROUND,
            (false, true) if machine.state().patience.is_worth_trying() => POLLS_PER_ROUND / 2,
            _ => worked.into(),
        };
        for _ in 0..polls {
            if machine.is_wanted() {
                drop(machine);
                machine = self.lock_after_others();
            }
            worked = machine.poll_at(if worked { Pace::Thorough } else { Pace::Eager });
            if let found @ Some(_) = ready(&mut machine) {
                machine.state().vain_polls = 0;
                if is_crowded && polls > 1 {
                    machine.state().patience.note(true);
                }
                return Ok(found);
            }
        }
        if is_crowded && polls > 1 {
            machine.state().patience.note(false);
        }
        if brief && real {
            machine.aborted().map_or(Ok(()), Err)?;
            let vain = &mut machine.state().vain_polls;
            *vain = if worked { 0 } else { vain.wrapping_add(1) };
            if *vain % VAIN_POLLS_WHEN_CROWDED == VAIN_POLLS_WHEN_CROWDED - 1 {
                machine.rest(topic);
            }
            return Ok(None);
        }
        drop(machine);
        let mut value = None;
        let mut is_over = |machine: &mut M| {
            value = ready(machine);
            value.is_some()
        };
        if is_crowded && timeout.is_none_or(|it| it >= TURNS_WITHIN) && self.take_turns(&mut is_over) {
            return Ok(value);
        }
        let watch = self.watch(topic());
        self.wait_long(timeout, &mut is_over)?;
        if value.is_none() {
            watch.time_out(timeout);
        }
        Ok(value)
    }

    /// Polls once in each of a few turns on a crowded core, and says whether the wait is over. Most such waits end
    /// so, before they have read the clock or made themselves known.
    #[inline(never)]
    fn take_turns(&self, ready: &mut dyn FnMut(&mut M) -> bool) -> bool {
        let _spinning = Spinning::start(&self.shared);
        (0..TURNS).take_while(|_| is_crowded()).any(|_| {
            yield_core();
            let mut machine = self.lock();
            machine.poll();
            ready(&mut machine)
        })
    }

    /// Takes the machine again, after giving a thread that waits for it the time to get in.
    #[cold]
    fn lock_after_others(&self) -> Guard<'_, M> {
        std::hint::spin_loop();
        self.lock()
    }

    #[inline(never)]
    fn wait_long(&self, timeout: Option<Duration>, ready: &mut dyn FnMut(&mut M) -> bool) -> Result<()> {
        let alarms = match &self.shared.scheduling {
            Scheduling::Real(alarms) => alarms,
            Scheduling::Simulated(sleeper) => return self.wait_simulated(&**sleeper, timeout, ready),
        };
        let deadline = timeout.and_then(|timeout| clock::now().checked_add(timeout));
        if !self.spin(deadline, ready)? {
            let _blocked = timeout.is_none().then(|| Blocked::start(&self.shared));
            while !self.sleep(alarms, deadline, ready)? && !self.spin(deadline, ready)? {}
        }
        Ok(())
    }

    /// Polls until the wait is over (`true`), or nothing has happened for a while.
    fn spin(&self, deadline: Option<Duration>, ready: &mut dyn FnMut(&mut M) -> bool) -> Result<bool> {
        let _spinning = Spinning::start(&self.shared);
        let mut quiet_since = clock::now();
        loop {
            yield_core();
            let (mut machine, mut worked, crowded) = (self.lock(), false, is_crowded());
            machine.state().is_crowded = crowded;
            for _ in 0..if crowded { 1 } else { POLLS_PER_ROUND } {
                worked |= machine.poll();
                if ready(&mut machine) {
                    return Ok(true);
                }
                // The peer may be copying for us on the other thread of this core.
                std::hint::spin_loop();
                if machine.is_wanted() {
                    drop(machine);
                    machine = self.lock_after_others();
                }
            }
            machine.aborted().map_or(Ok(()), Err)?;
            let now = clock::now();
            if deadline.is_some_and(|deadline| deadline <= now) {
                return Ok(true);
            }
            if machine.deadline().is_some_and(|due| due <= now) {
                machine.attend();
            }
            if worked {
                quiet_since = now;
            } else if now - quiet_since > SLEEP_AFTER {
                return Ok(false);
            } else if now - quiet_since > NUDGE_AFTER && !crowded {
                machine.nudge();
            }
        }
    }

    /// Sleeps until something happens. Returns `true` if the wait turned out to be over instead.
    fn sleep(
        &self,
        alarms: &Alarms,
        deadline: Option<Duration>,
        ready: &mut dyn FnMut(&mut M) -> bool,
    ) -> Result<bool> {
        // A waker that the helper runs may wait, by dropping the last handle.
        let unaided = self.helper_thread().is_none_or(|helper| helper == threads::current());
        let rouser =
            if unaided { Rouser::Ring(alarms.bell.clone()) } else { Rouser::Unpark(thread::current()) };
        let waker = Waker::from(Arc::new(rouser));
        let mut napped = false;
        loop {
            let mut machine = self.lock();
            let nap = (machine.arm() && !napped).then_some(NAP);
            let worked = machine.progress();
            if ready(&mut machine) {
                return Ok(true);
            }
            machine.aborted().map_or(Ok(()), Err)?;
            let now = clock::now();
            if worked || deadline.is_some_and(|deadline| deadline <= now) {
                return Ok(false);
            }
            let until = deadline.into_iter().chain(machine.deadline().filter(|_| unaided)).min();
            let limits =
                [until.map(|until| until.saturating_sub(now)), nap, unaided.then_some(LONGEST_UNAIDED_SLEEP)];
            machine.enlist(&waker);
            drop(machine);

            let longest = limits.into_iter().flatten().min();
            let heard = unaided && alarms.wait(longest).traffic;
            if !unaided {
                thread::park_timeout(longest.unwrap_or(Duration::MAX));
            }
            let mut machine = self.lock();
            let waiters = &mut machine.state().waiters;
            let roused = waiters.extract_if(.., |waiter| waiter.waker.will_wake(&waker)).count() == 0;
            if unaided {
                machine.attend();
            }
            drop(machine);
            if roused || heard {
                return Ok(false);
            }
            if nap.is_some() {
                barrier::heavy_in_host();
                napped = true;
            }
        }
    }

    fn wait_simulated(
        &self,
        sleeper: &dyn Sleeper,
        timeout: Option<Duration>,
        ready: &mut dyn FnMut(&mut M) -> bool,
    ) -> Result<()> {
        let deadline = timeout.and_then(|timeout| sleeper.now().checked_add(timeout.max(SIMULATED_POLL)));
        let _blocked = timeout.is_none().then(|| Blocked::start(&self.shared));
        loop {
            let mut machine = self.lock();
            let worked = machine.progress();
            if ready(&mut machine) {
                return Ok(());
            }
            machine.aborted().map_or(Ok(()), Err)?;
            drop(machine);
            if deadline.is_some_and(|deadline| deadline <= sleeper.now()) {
                return Ok(());
            }
            if !worked {
                sleeper.sleep(deadline)?;
            }
        }
    }
}
