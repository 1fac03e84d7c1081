//! Gives ranks, helpers and the network their turns, in the order of virtual time.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::time::Duration;

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};
use portcullis_verbs::sim::{HeapUse, Meter};

use super::scene::{Action, Activity, Scene, SharedScene};
use super::{Adapter, Cause, Failure, Outcome, Process, RankOutcome, World};
use crate::assembly::host;

/// Only the pages that a rank touches take memory.
const STACK: usize = 1 << 20;

/// How far apart ranks start, in nanoseconds.
const START_SPREAD: u64 = 100_000;

thread_local! {
    /// The rank that is running on this thread.
    static CURRENT: RefCell<Option<Process>> = const { RefCell::new(None) };
    /// Its way back to the scheduler.
    static YIELDER: Cell<*const Yielder<(), ()>> = const { Cell::new(std::ptr::null()) };
}

pub(super) fn current() -> Option<Process> {
    CURRENT.with_borrow(Clone::clone)
}

/// Charges the running rank, if this thread has one.
fn charge_copy(bytes: usize) {
    if let Ok(Some(process)) = CURRENT.try_with(|current| current.borrow().clone()) {
        let adapter =
            process.scene.lock().latest_station(process.rank).map(|station| station.adapters[0].clone());
        adapter.inspect(|adapter| adapter.charge_copy(bytes));
    }
}

/// Goes back to the scheduler, until the running rank's next turn.
pub(super) fn suspend() {
    let yielder = YIELDER.replace(std::ptr::null());
    assert!(!yielder.is_null(), "a simulated node was waited on from outside its rank");
    // SAFETY: the pointer is set only while the coroutine on whose stack it lies is running.
    unsafe { &*yielder }.suspend(());
    YIELDER.set(yielder);
}

pub(super) struct Scheduler<T> {
    scene: SharedScene,
    coroutines: Vec<Option<Coroutine<(), (), T>>>,
    values: Vec<Option<T>>,
    heaps: Vec<HeapUse>,
}

impl<T> Scheduler<T> {
    pub fn run(world: &World, program: &dyn Fn(&Process) -> T) -> Result<Outcome<T>, Failure> {
        assert!(current().is_none(), "one world cannot run inside another");
        crate::memory::ON_COPY.get_or_init(|| charge_copy);
        let mut scheduler = Self {
            scene: SharedScene::new(world),
            coroutines: Vec::new(),
            values: (0..world.ranks).map(|_| None).collect(),
            heaps: vec![HeapUse::default(); world.ranks as usize],
        };
        let ended = scheduler.start(world.ranks, program).and_then(|()| scheduler.play());
        scheduler.unwind();
        let mut scene = scheduler.scene.lock();
        let (time, abort) = (scene.now(), scene.abort.take());
        ended.map_err(|cause| Failure { seed: world.seed, time, cause })?;
        let parts = (0..world.ranks).zip(&mut scheduler.values).zip(&scheduler.heaps);
        let ranks = parts.map(|((rank, value), heap)| RankOutcome {
            value: value.take(),
            counts: scene.latest_station(rank).iter().flat_map(|it| &it.adapters).map(Adapter::counts).sum(),
            peak_heap: heap.peak(),
        });
        Ok(Outcome { ranks: ranks.collect(), time, abort })
    }

    fn start(&mut self, ranks: u32, program: &dyn Fn(&Process) -> T) -> Result<(), Cause> {
        for rank in 0..ranks {
            let process = Process { scene: self.scene.clone(), rank };
            let body = move |yielder: &Yielder<(), ()>, ()| {
                YIELDER.set(yielder);
                program(&process)
            };
            let stack = DefaultStack::new(STACK).map_err(Cause::Stack)?;
            // SAFETY: `run` drops the scheduler, and so every coroutine, while `program` is borrowed.
            self.coroutines.push(Some(unsafe { Coroutine::with_stack_unchecked(stack, body) }));
        }
        self.scene.lock().release(0..ranks, START_SPREAD);
        Ok(())
    }

    fn play(&mut self) -> Result<(), Cause> {
        loop {
            let next = self.scene.lock().advance()?;
            match next {
                None => return Ok(()),
                Some(action) if self.scene.lock().puts_off(&action) => {}
                Some(Action::Resume(rank)) => self.resume(rank)?,
                Some(Action::Help(station)) => self.help(station)?,
                Some(Action::Deliver(line, signal)) => self.scene.lock().deliver(line, signal),
                Some(Action::Restore(rank, cable)) => self.scene.lock().restore(rank, cable),
            }
        }
    }

    /// Runs `work` on behalf of a rank.
    fn as_rank<R>(&mut self, rank: u32, work: impl FnOnce(&mut Self) -> R) -> Result<R, Cause> {
        let process = Process { scene: self.scene.clone(), rank };
        host::CURRENT.set(Some(Rc::new(process.clone())));
        CURRENT.set(Some(process));
        Meter::charge(Some(self.heaps[rank as usize]));
        let result = catch_unwind(AssertUnwindSafe(|| work(self)));
        self.heaps[rank as usize] = Meter::charge(None).unwrap_or_default();
        let mut scene = self.scene.lock();
        scene.rank(rank).busy_until = scene.network.switch_processor(Duration::ZERO);
        drop(scene);
        CURRENT.set(None);
        host::CURRENT.set(None);
        YIELDER.set(std::ptr::null());
        result.map_err(|payload| Cause::Panic(rank, message_of(&*payload)))
    }

    fn resume(&mut self, rank: u32) -> Result<(), Cause> {
        let index = rank as usize;
        self.scene.lock().rank(rank).activity = Activity::Computing;
        let turn =
            self.as_rank(rank, |this| this.coroutines[index].as_mut().expect("it has not ended").resume(()))?;
        let mut scene = self.scene.lock();
        if let CoroutineResult::Return(value) = turn {
            (self.values[index], self.coroutines[index]) = (Some(value), None);
            scene.end(rank);
        } else {
            // The rank may have left work behind, and has armed nothing.
            scene.rank(rank).stations.clone().into_iter().for_each(|station| scene.help_soon(station));
        }
        Ok(())
    }

    fn help(&mut self, station: usize) -> Result<(), Cause> {
        let mut scene = self.scene.lock();
        let (rank, waited_in) = (scene.stations[station].rank, scene.is_waited_in(station));
        if scene.rank(rank).activity == Activity::Ended || scene.stations[station].manual && !waited_in {
            return Ok(());
        }
        let alarmed = std::mem::take(&mut scene.stations[station].alarmed);
        let Some(helper) = scene.stations[station].helper.clone() else { return Ok(()) };
        drop(scene);
        let (has_news, deadline) = self.as_rank(rank, |_| helper())?;
        let mut scene = self.scene.lock();
        let now = scene.now();
        if let Some(deadline) = deadline {
            scene.help_by(station, deadline.max(now + Duration::from_micros(1)));
        }
        if alarmed || has_news {
            scene.rank(rank).vain_sleeps = 0;
            if waited_in {
                scene.resume_by(rank, now);
            }
        }
        Ok(())
    }

    /// Unwinds the ranks that were killed or are still blocked. The dead wait for nothing.
    fn unwind(&mut self) {
        let mut scene = self.scene.lock();
        (0..scene.world.ranks).for_each(|rank| scene.end(rank));
        drop(scene);
        self.coroutines.clear();
    }
}

impl Scene {
    /// Runs the network up to the next action, or returns `None` once every rank has ended.
    fn advance(&mut self) -> Result<Option<Action>, Cause> {
        loop {
            if let Some(violation) = self.network.take_violation() {
                return Err(Cause::Violation(
                    self.stations[self.station_of(violation.device)].rank,
                    violation,
                ));
            }
            if self.living == 0 {
                return Ok(None);
            }
            while let Some(adapter) = self.network.next_notified() {
                self.alarm(self.station_of(adapter));
            }
            let (ours, networks) = (self.next_time(), self.network.next_step());
            let time =
                ours.into_iter().chain(networks).min().ok_or_else(|| Cause::Deadlock(self.unfinished()))?;
            if time > self.world.time_limit {
                return Err(Cause::TimeLimit(self.unfinished()));
            }
            if networks == Some(time) {
                self.network.step();
            } else {
                self.network.run_until(time);
                return Ok(self.take_next());
            }
        }
    }
}

fn message_of(payload: &(dyn Any + Send)) -> String {
    let text =
        payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
    text.unwrap_or("(no message)").to_owned()
}
