//! The futures that are pending, by what each waits for.
//!
//! A sleeping thread looks again at any news, since there are few of them. There may be 100,000 tasks,
//! so a layer says which [`Topic`] has changed, and only the tasks that wait for it are woken.
//!
//! Where several wait for the next of something, such as an event of one queue, the oldest alone is
//! woken and *has the turn*. It passes the turn on when it ends or is dropped. A program may also keep a
//! future that it no longer polls, so a turn that goes unused is passed on after [`LONGEST_TURN`].

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::task::Waker;
use std::time::Duration;

use slab::Slab;

use crate::inspect::Topic;

const LONGEST_TURN: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
pub(crate) struct TaskKey(usize);

struct Task {
    topic: Topic,
    /// Its place among those with the same topic.
    order: u64,
    /// `None` from when it is woken until it is polled.
    waker: Option<Waker>,
    has_turn: bool,
}

/// Wakers are users' code, so none is run or dropped here: each is handed back to the caller.
#[derive(Default)]
pub(crate) struct Tasks {
    tasks: Slab<Task>,
    asleep: BTreeMap<(Topic, u64), TaskKey>,
    last_order: u64,
    woken: Vec<Waker>,
    /// Tasks that were given the turn ahead of others, and when those that have not used it lose it.
    turns: Vec<TaskKey>,
    turns_end: Option<Duration>,
}

fn places(topics: &RangeInclusive<Topic>) -> RangeInclusive<(Topic, u64)> {
    (*topics.start(), 0)..=(*topics.end(), u64::MAX)
}

impl Tasks {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    pub(super) fn insert(&mut self, topic: Topic) -> TaskKey {
        self.last_order += 1;
        TaskKey(self.tasks.insert(Task { topic, order: self.last_order, waker: None, has_turn: false }))
    }

    /// Has a task woken through `waker`, and returns its earlier one.
    pub(super) fn sleep(&mut self, key: TaskKey, waker: Waker) -> Option<Waker> {
        let task = &mut self.tasks[key.0];
        task.has_turn = false;
        self.asleep.insert((task.topic, task.order), key);
        task.waker.replace(waker)
    }

    pub(super) fn remove(&mut self, key: TaskKey) -> Option<Waker> {
        let Task { topic, order, waker, has_turn } = self.tasks.remove(key.0);
        self.asleep.remove(&(topic, order));
        if has_turn {
            self.wake_oldest(topic);
        }
        waker
    }

    pub(crate) fn has_asleep(&self, topics: RangeInclusive<Topic>) -> bool {
        self.asleep.range(places(&topics)).next().is_some()
    }

    /// Wakes the tasks that wait for `topic`.
    #[inline(always)]
    pub(crate) fn wake(&mut self, topic: Topic) {
        if !self.is_empty() {
            crate::hint::cold_path();
            self.wake_range(topic..=topic);
        }
    }

    #[inline(never)]
    pub(crate) fn wake_range(&mut self, topics: RangeInclusive<Topic>) {
        while self.wake_first(&topics).is_some() {}
    }

    pub(crate) fn wake_all(&mut self) {
        for key in std::mem::take(&mut self.asleep).into_values() {
            self.woken.extend(self.tasks[key.0].waker.take());
        }
    }

    /// Gives the turn to the oldest task that waits for `topic`.
    pub(crate) fn wake_oldest(&mut self, topic: Topic) {
        let Some(key) = self.wake_first(&(topic..=topic)) else { return };
        self.tasks[key.0].has_turn = true;
        if self.has_asleep(topic..=topic) {
            self.turns.push(key);
        }
    }

    fn wake_first(&mut self, topics: &RangeInclusive<Topic>) -> Option<TaskKey> {
        let (&place, &key) = self.asleep.range(places(topics)).next()?;
        self.asleep.remove(&place);
        self.woken.extend(self.tasks[key.0].waker.take());
        Some(key)
    }

    pub(super) fn has_woken(&self) -> bool {
        !self.woken.is_empty()
    }

    pub(super) fn take_woken(&mut self) -> impl Iterator<Item = Waker> {
        self.woken.drain(..)
    }

    /// Starts timing the turns that have been given, and says whether that is a new deadline.
    pub(crate) fn time_turns(&mut self, now: impl FnOnce() -> Duration) -> bool {
        let is_new = !self.turns.is_empty() && self.turns_end.is_none();
        if is_new {
            self.turns_end = Some(now() + LONGEST_TURN);
        }
        is_new
    }

    pub(crate) fn deadline(&self) -> Option<Duration> {
        self.turns_end
    }

    pub(crate) fn pass_unused_turns(&mut self, now: Duration) {
        if self.turns_end.take_if(|end| *end <= now).is_none() {
            return;
        }
        for key in std::mem::take(&mut self.turns) {
            if let Some(task) = self.tasks.get_mut(key.0).filter(|task| task.has_turn) {
                task.has_turn = false;
                let topic = task.topic;
                self.wake_oldest(topic);
            }
        }
    }
}
