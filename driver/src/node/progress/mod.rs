//! Who runs the protocols, and when.
//!
//! The protocols are one state [`Machine`] behind a [`lease`]. A thread inside the library makes
//! progress itself: it [spins, then sleeps](wait). When none has for a while, the [`helper`] thread
//! takes over, spins briefly, arms the alarms and sleeps, so an idle process uses no CPU.
//!
//! One rule keeps work from being stranded: the helper either has a timer running, or has armed
//! every alarm and then found nothing to do. A call that leaves work which no alarm would
//! announce rings the helper's bell on its way out.

mod crowding;
mod future;
mod helper;
mod inheritance;
mod lease;
mod tasks;
#[cfg(test)]
mod tests;
pub(crate) mod threads;
mod wait;
mod watch;

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::task::Waker;
use std::thread::JoinHandle;
use std::time::Duration;

use portcullis_verbs::Owner;

pub(crate) use self::future::Listing;
use self::lease::Lease;
pub use self::lease::this_thread;
pub(crate) use self::tasks::Tasks;
use self::threads::ThreadId;
use crate::connection::Alarms;
use crate::forking::ChildHook;
use crate::inspect::{Sighting, Topic};
use crate::transport::{Bell, Pace};
use crate::{Error, ProgressMode, Result, barrier};

/// Without a helper, the side channel is looked at once in this many polls.
const POLLS_BETWEEN_ATTENDING: u32 = 256;

/// Work that must not hold the machine. It gives what is then left to do with the machine.
pub(crate) type SlowWork<M> = Box<dyn FnOnce() -> Box<dyn FnOnce(&mut M)>>;

/// Protocols that move only when they are called.
pub(crate) trait Machine: Sized + Send + 'static {
    /// Does a bounded amount of work, and says whether there was any.
    fn progress(&mut self) -> bool {
        self.progress_at(Pace::Thorough)
    }

    fn progress_at(&mut self, pace: Pace) -> bool;

    /// Serves the side channel and the timers. It makes system calls.
    fn attend(&mut self);

    /// When [`Self::attend`] is next due, on the connections' clock.
    fn deadline(&self) -> Option<Duration>;

    /// Asks for an alarm when there is work, and says whether it takes a heavy barrier to be sure of one.
    fn arm(&mut self) -> bool;

    /// Prods peers that seem not to be looking.
    fn nudge(&mut self);

    /// Whether there is work, or a new deadline, that no alarm would announce.
    fn has_pending_work(&self) -> bool;

    /// Whether there is [`SlowWork`]. It counts as pending work, and falls to the thread that lets the machine go.
    fn has_slow_work(&self) -> bool {
        false
    }

    fn take_slow_work(&mut self) -> Option<SlowWork<Self>> {
        None
    }

    /// A number that changes whenever a wait may have ended.
    fn news(&mut self) -> u64;

    /// The pending futures. After [`Self::news`], those whose waits may have ended are among the woken.
    fn tasks(&mut self) -> &mut Tasks;

    /// A thread starts (1) or ends (-1) a long wait with no time-out.
    fn count_blocked(&mut self, change: isize);

    /// Hears of the calling thread's wait, once that is slow, in order to explain it.
    fn observe(&mut self, _: Topic, _: Sighting) {}

    /// Hears likewise of a pending future, until the key that it returns comes back.
    fn list_future(&mut self, _: Topic) -> Option<usize> {
        None
    }

    fn unlist_future(&mut self, _: usize) {}

    /// The driver of the machine has seen its latest deadline.
    fn note_deadline(&mut self);

    /// Why no wait may block any more, if that is so.
    fn aborted(&self) -> Option<Error>;
}

/// Stands in for the operating system's scheduler and clock, on the simulator.
pub(crate) trait Sleeper: Send + Sync {
    /// The time on the connections' clock.
    fn now(&self) -> Duration;

    /// Lets everything else run, until this node may have something new or the time has come.
    /// It fails if the caller's process has ended.
    fn sleep(&self, until: Option<Duration>) -> Result<()>;

    /// Takes over the helper thread's work.
    #[cfg(feature = "sim")]
    fn adopt(&self, helper: Helper);
}

/// Does all that can be done now and arms the alarms. Returns whether a wait may have ended, and
/// the next deadline.
#[cfg(feature = "sim")]
pub(crate) type Helper = Arc<dyn Fn() -> (bool, Option<Duration>) + Send + Sync>;

/// How a node's threads sleep.
enum Scheduling {
    Real(Alarms),
    #[cfg_attr(not(feature = "sim"), expect(dead_code, reason = "only the simulator has a sleeper"))]
    Simulated(Box<dyn Sleeper>),
}

/// A thread that waits for news.
struct Waiter {
    waker: Waker,
    /// The news that it has seen.
    seen: u64,
}

struct State<M> {
    machine: M,
    waiters: Vec<Waiter>,
    /// Whether there may be a waiter, or a task in the machine.
    has_sleepers: bool,
    /// Whether it is the helper that has the machine.
    is_helpers_turn: bool,
    /// Whether the helper sleeps without its short timer.
    helper_is_idle: bool,
    /// Whether the helper has made progress since a wait last found itself over from the start.
    helper_has_been: bool,
    /// Whether the first poll of the wait in hand found work.
    has_worked: bool,
    /// Polls with no time-out that have found nothing, in a row.
    vain_polls: u32,
    /// Whether the latest thread to spin found its core wanted. In a shared library, asking the thread would cost a call.
    is_crowded: bool,
    patience: crowding::Patience,
    /// The machine's deadline when it was last handed over.
    deadline: Option<Duration>,
}

impl<M: Machine> State<M> {
    /// Whether nobody needs to hear that the machine has been used.
    #[inline(always)]
    fn is_undisturbed(&self) -> bool {
        !(self.has_sleepers | self.machine.has_pending_work())
    }
}

struct Shared<M> {
    state: Lease<State<M>>,
    /// Polls by the application. It is written under the lease, and read without it.
    polls: AtomicU32,
    /// Application threads that are spinning in a wait.
    spinners: AtomicU32,
    /// Whether a thread or a task may be asleep, waiting for news.
    has_waiters: AtomicBool,
    stopping: AtomicBool,
    /// Whether the helper must look for a new deadline, even while the application polls.
    has_new_deadline: AtomicBool,
    mode: ProgressMode,
    scheduling: Scheduling,
    owner: Owner,
}

/// A machine, and the threads that drive it.
pub(crate) struct Runner<M: Machine> {
    shared: Arc<Shared<M>>,
    helper: Option<(JoinHandle<()>, ThreadId)>,
    _child_hook: Option<ChildHook>,
}

impl<M: Machine> Runner<M> {
    pub(crate) fn start(machine: M, alarms: Alarms, mode: ProgressMode) -> Result<Self> {
        barrier::available();
        let mut runner = Self::new(machine, Scheduling::Real(alarms.clone()), mode);
        runner._child_hook = Some(runner.revoke_in_children());
        if mode != ProgressMode::Manual {
            runner.helper = Some(helper::spawn(Arc::clone(&runner.shared), alarms)?);
        }
        Ok(runner)
    }

    /// A runner with no helper thread: the simulator plays that part.
    #[cfg(feature = "sim")]
    pub(crate) fn simulated(machine: M, sleeper: Box<dyn Sleeper>) -> Self {
        let runner = Self::new(machine, Scheduling::Simulated(sleeper), ProgressMode::Auto);
        let weak = Arc::downgrade(&runner.shared);
        let helper = move || {
            let Some(shared) = weak.upgrade() else { return (false, None) };
            let mut machine = shared.lock();
            let news = machine.news();
            machine.attend();
            machine.arm();
            while machine.progress() {
                drop(machine);
                machine = shared.lock();
            }
            (machine.news() != news, machine.deadline())
        };
        if let Scheduling::Simulated(sleeper) = &runner.shared.scheduling {
            sleeper.adopt(Arc::new(helper));
        }
        runner
    }

    fn new(machine: M, scheduling: Scheduling, mode: ProgressMode) -> Self {
        let shared = Shared {
            state: Lease::new(State {
                machine,
                waiters: Vec::new(),
                has_sleepers: false,
                is_helpers_turn: false,
                helper_is_idle: false,
                helper_has_been: false,
                has_worked: false,
                vain_polls: 0,
                is_crowded: false,
                patience: crowding::Patience::default(),
                deadline: None,
            }),
            polls: AtomicU32::new(0),
            spinners: AtomicU32::new(0),
            has_waiters: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
            has_new_deadline: AtomicBool::new(false),
            mode,
            scheduling,
            owner: Owner::current(),
        };
        Self { shared: Arc::new(shared), helper: None, _child_hook: None }
    }

    /// Takes the machine. Nothing that runs under the guard may call back into the library.
    /// It panics in a forked child, so a call that can fail starts with [`Self::enter`].
    #[inline(always)]
    pub(crate) fn lock(&self) -> Guard<'_, M> {
        self.shared.lock()
    }

    pub(crate) fn helper_thread(&self) -> Option<ThreadId> {
        self.helper.as_ref().map(|&(_, id)| id)
    }
}

impl<M: Machine> Drop for Runner<M> {
    fn drop(&mut self) {
        if self.is_inherited() {
            return std::mem::forget((Arc::clone(&self.shared), self.helper.take()));
        }
        self.shared.stopping.store(true, Relaxed);
        self.shared.bell().into_iter().for_each(Bell::ring);
        // A waker that the helper runs may drop the last handle.
        if let Some((helper, _)) = self.helper.take().filter(|(_, id)| *id != threads::current()) {
            let _ = helper.join();
        }
    }
}

impl<M: Machine> Shared<M> {
    #[inline(always)]
    fn lock(&self) -> Guard<'_, M> {
        self.guard(self.state.enter_quickly().unwrap_or_else(|| self.lock_slowly()))
    }

    #[inline(always)]
    fn guard<'a>(&'a self, state: lease::Guard<'a, State<M>>) -> Guard<'a, M> {
        std::mem::forget(state);
        Guard { shared: self, machine: PhantomData }
    }

    fn bell(&self) -> Option<&Bell> {
        if let Scheduling::Real(alarms) = &self.scheduling { Some(&alarms.bell) } else { None }
    }

    /// Lets the machine go, and does its slow work.
    #[cold]
    #[inline(never)]
    fn hand_over<'a>(&'a self, state: lease::Guard<'a, State<M>>) {
        if state.is_helpers_turn || !state.is_undisturbed() {
            self.finish_business(state);
        }
    }

    #[inline(never)]
    fn finish_business<'a>(&'a self, mut state: lease::Guard<'a, State<M>>) {
        let is_helper = std::mem::take(&mut state.is_helpers_turn);
        let enter = || match self.state.enter_quickly() {
            Some(state) => state,
            None if is_helper => self.state.visit(),
            None => self.state.enter_slowly(),
        };
        while state.machine.has_slow_work() {
            // The helper thread is not called for what this thread is about to do.
            self.release(state, true);
            // The work is taken only now, since a waker that drops a request may have waited for it.
            let work = enter().machine.take_slow_work();
            let rest = work.map(|work| work());
            state = enter();
            if let Some(rest) = rest {
                rest(&mut state.machine);
            }
        }
        self.release(state, is_helper);
    }

    /// Lets the machine go, and then wakes whoever may go on. Wakers are users' code.
    fn release(&self, mut state: lease::Guard<'_, State<M>>, is_helper: bool) {
        if state.is_undisturbed() {
            return;
        }
        let news = if state.has_sleepers { state.machine.news() } else { 0 };
        let tasks = state.machine.tasks();
        let (has_tasks, mut wakers) = (!tasks.is_empty(), Vec::from_iter(tasks.take_woken()));
        let deadline = state.machine.deadline();
        if std::mem::replace(&mut state.deadline, deadline) != deadline {
            self.has_new_deadline.store(true, Relaxed);
        }
        let call_helper =
            !is_helper && state.machine.has_pending_work() && std::mem::take(&mut state.helper_is_idle);
        state.machine.note_deadline();
        wakers.extend(state.waiters.extract_if(.., |waiter| waiter.seen != news).map(|waiter| waiter.waker));
        state.has_sleepers = has_tasks || !state.waiters.is_empty();
        self.has_waiters.store(state.has_sleepers, Relaxed);
        drop(state);
        self.bell().filter(|_| call_helper).into_iter().for_each(Bell::ring);
        for waker in wakers {
            // Another task's panic must not unwind this call, which may have lent its caller's memory to an adapter.
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| waker.wake())) {
                std::mem::forget(panic);
            }
        }
    }
}

/// The machine, for one thread at a time. It stands for a guard of the lease, which it has forgotten so as to be one pointer.
pub(crate) struct Guard<'a, M: Machine> {
    shared: &'a Shared<M>,
    machine: PhantomData<&'a mut M>,
}

impl<M: Machine> Guard<'_, M> {
    #[inline(always)]
    fn state(&mut self) -> &mut State<M> {
        // SAFETY: this is the one guard.
        unsafe { &mut *self.shared.state.value() }
    }

    /// Makes progress on behalf of the application, which keeps the helper away.
    #[inline(always)]
    pub(crate) fn poll(&mut self) -> bool {
        self.poll_at(Pace::Thorough)
    }

    #[inline(always)]
    fn poll_at(&mut self, pace: Pace) -> bool {
        let polls = self.shared.polls.load(Relaxed).wrapping_add(1);
        self.shared.polls.store(polls, Relaxed);
        if polls.is_multiple_of(POLLS_BETWEEN_ATTENDING) && self.shared.mode == ProgressMode::Manual {
            self.attend();
        }
        self.progress_at(pace)
    }

    /// Whether another thread may be waiting for the machine, or for news of it, or it has slow work.
    #[inline(always)]
    fn is_wanted(&mut self) -> bool {
        // SAFETY: it stands in for this guard, and is forgotten again.
        let state = ManuallyDrop::new(unsafe { self.shared.state.resume() });
        state.is_wanted() || state.has_sleepers || state.machine.has_slow_work()
    }

    /// Drops it on a path that is seldom taken, which then shares no code with the usual one.
    #[cold]
    #[inline(never)]
    pub(crate) fn leave_out_of_line(self) {}

    /// A thread or a task is about to sleep, so whoever uses the machine must look whether to wake it.
    fn note_sleeper(&mut self) {
        self.shared.has_waiters.store(true, Relaxed);
        self.state().has_sleepers = true;
    }
}

impl<M: Machine> Deref for Guard<'_, M> {
    type Target = M;

    #[inline]
    fn deref(&self) -> &M {
        // SAFETY: this is the one guard.
        &unsafe { &*self.shared.state.value() }.machine
    }
}

impl<M: Machine> DerefMut for Guard<'_, M> {
    #[inline]
    fn deref_mut(&mut self) -> &mut M {
        &mut self.state().machine
    }
}

impl<M: Machine> Drop for Guard<'_, M> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: it takes the place of this guard.
        let state = unsafe { self.shared.state.resume() };
        let has_business = !state.is_undisturbed();
        if let Some(state) = state.leave_unless(has_business) {
            self.shared.hand_over(state);
        }
    }
}
