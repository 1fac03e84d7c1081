//! Which threads and tasks wait, for what, and since when.
//!
//! To its caller, a wait that times out and is begun again at once is one wait, and so is a loop of
//! polls while nothing comes or goes. Both count as one here.

use std::cell::Cell;
use std::ops::RangeInclusive;
use std::time::Duration;

use slab::Slab;

/// A wait that has timed out goes on if it is begun again within this time.
const PAUSE: Duration = Duration::from_millis(250);

/// What a wait is for. It is a few plain words, which the layer that owns them explains on demand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Topic {
    /// Completes the sentence "it waits for".
    Other(&'static str),
    /// An event on the queue with this handle, or on so many others.
    Event {
        queue: u32,
        others: usize,
    },
    /// The counter with this handle, or one of so many others. Without a threshold it is only read.
    Count {
        counter: u32,
        threshold: Option<u64>,
        others: usize,
    },
    /// Room for more messages to this peer.
    Room(u32),
    /// The send or receive with this key.
    Message(usize),
    Probe {
        context: u32,
        source: Option<u32>,
        tag: Option<u32>,
    },
    /// A completion on the endpoints' queue with this key.
    Completion(u32),
    /// The endpoint's request with this key.
    Request(usize),
    /// The collective with this key.
    Collective(usize),
    /// The delivery of our broadcast with this id.
    Broadcast(u64),
    /// A broadcast with this tag.
    BroadcastTag(u32),
    /// Something in the window at this place.
    Window(usize),
    /// A lock of the window at this place. Its waiter reads the lock between two naps.
    Lock(usize),
}

impl Topic {
    /// For the waits that end by themselves, and soon.
    pub(crate) const UNNAMED: Self = Self::Other("a step inside the library");

    /// For a wait on an empty list.
    pub(crate) const NOTHING: Self = Self::Other("its time-out alone");

    /// Every wait for an event or a count.
    pub(crate) const EVENTS_AND_COUNTS: RangeInclusive<Self> = Self::Event { queue: 0, others: 0 }
        ..=Self::Count { counter: u32::MAX, threshold: Some(u64::MAX), others: usize::MAX };

    /// Every probe.
    pub(crate) const PROBES: RangeInclusive<Self> = Self::Probe { context: 0, source: None, tag: None }
        ..=Self::Probe { context: u32::MAX, source: Some(u32::MAX), tag: Some(u32::MAX) };

    /// Every wait for a broadcast to come.
    pub(crate) const BROADCAST_TAGS: RangeInclusive<Self> =
        Self::BroadcastTag(0)..=Self::BroadcastTag(u32::MAX);

    /// An event on any of the queues with these handles.
    pub(crate) fn event(mut queues: impl ExactSizeIterator<Item = u32>) -> Self {
        queues.next().map_or(Self::NOTHING, |queue| Self::Event { queue, others: queues.len() })
    }
}

/// What the calling thread is doing.
#[derive(Clone, Copy)]
pub(crate) enum Sighting {
    /// Its wait has outlasted the first polls.
    Waiting,
    /// That wait is over.
    Done,
    /// That wait has timed out, and may be begun again.
    Paused,
    /// It has polled in vain many times in a row, and this is the first word of that run or not.
    Polling { is_first: bool },
}

/// The time, and how many messages have come and gone by then.
#[derive(Clone, Copy)]
pub(crate) struct Moment {
    pub time: Duration,
    pub traffic: u64,
}

pub(crate) struct Wait {
    /// `None` for a future.
    pub thread: Option<i32>,
    pub topic: Topic,
    pub since: Duration,
    pub is_polling: bool,
    /// When it was last seen and for how long that counts, unless the thread is inside it now.
    seen: Option<(Moment, Duration)>,
    is_explained: bool,
}

impl Wait {
    fn is_current(&self, now: Duration) -> bool {
        self.seen.is_none_or(|(seen, counts_for)| now.saturating_sub(seen.time) <= counts_for)
    }
}

pub(crate) struct Waits {
    waits: Vec<Wait>,
    futures: Slab<Wait>,
    /// The node's polls are counted together, so it has one run of them at most.
    polling: Option<Wait>,
    notice_after: Option<Duration>,
    /// No wait is overdue before this. It is left alone as waits end, so that few of them move it.
    alarm: Option<Duration>,
    process: u32,
}

impl Waits {
    pub(super) fn new(notice_after: Option<Duration>) -> Self {
        Self {
            waits: Vec::with_capacity(4),
            futures: Slab::new(),
            polling: None,
            notice_after,
            alarm: None,
            process: std::process::id(),
        }
    }

    /// The kernel's id for the calling thread. A forked child has a copy of the one that is kept.
    fn thread(&self) -> i32 {
        thread_local!(static KNOWN: Cell<(u32, i32)> = const { Cell::new((0, 0)) });
        if KNOWN.get().0 != self.process {
            KNOWN.set((self.process, nix::unistd::gettid().as_raw()));
        }
        KNOWN.get().1
    }

    /// When [`Self::take_overdue`] may next have something.
    pub(crate) fn alarm(&self) -> Option<Duration> {
        self.alarm
    }

    /// Notes what the calling thread is doing. The end of a wait does not ask for the time.
    pub(crate) fn note(&mut self, topic: Topic, sighting: Sighting, now: impl FnOnce() -> Moment) {
        let thread = Some(self.thread());
        let is_ours = |wait: &Wait| wait.thread == thread && wait.topic == topic;
        let new =
            |since, is_polling| Wait { thread, topic, since, is_polling, seen: None, is_explained: false };
        let wait = match sighting {
            Sighting::Done => return self.waits.retain(|wait| !is_ours(wait)),
            Sighting::Paused => {
                let seen = Some((now(), PAUSE));
                return self.waits.iter_mut().filter(|wait| is_ours(wait)).for_each(|wait| wait.seen = seen);
            }
            Sighting::Waiting => {
                let now = now();
                self.waits.retain(|wait| wait.is_current(now.time));
                // A message that came in the pause may have ended the wait, unseen from here.
                let goes_on = |wait: &Wait| {
                    matches!(topic, Topic::Lock(_)) || wait.seen.is_none_or(|it| it.0.traffic == now.traffic)
                };
                let earlier = self.waits.iter().position(is_ours).map(|index| self.waits.swap_remove(index));
                let wait = earlier.filter(goes_on).unwrap_or(new(now.time, false));
                self.waits.push(Wait { seen: None, ..wait });
                self.waits.last()
            }
            Sighting::Polling { is_first } => {
                let now = now();
                let goes_on =
                    |wait: &Wait| !is_first && wait.seen.is_some_and(|it| it.0.traffic == now.traffic);
                let wait = self.polling.take().filter(goes_on).unwrap_or(new(now.time, true));
                // A slow loop is seen seldom.
                let interval = wait.seen.map_or(Duration::ZERO, |(seen, _)| now.time - seen.time);
                let seen = Some((now, PAUSE + 2 * interval));
                self.polling = Some(Wait { thread, topic, seen, ..wait });
                // Nothing says when a loop stops, so only a sighting can find it overdue.
                self.polling.as_ref().filter(|wait| self.due(wait).is_some_and(|due| due <= now.time))
            }
        };
        self.alarm = self.alarm.into_iter().chain(wait.and_then(|wait| self.due(wait))).min();
    }

    /// Notes a future that is pending, until its key is [given back](Self::forget_future).
    pub(crate) fn note_future(&mut self, topic: Topic, since: Duration) -> usize {
        let wait = Wait { thread: None, topic, since, is_polling: false, seen: None, is_explained: false };
        self.alarm = self.alarm.into_iter().chain(self.due(&wait)).min();
        self.futures.insert(wait)
    }

    pub(crate) fn forget_future(&mut self, key: usize) {
        self.futures.try_remove(key);
    }

    fn all(&self) -> impl Iterator<Item = &Wait> {
        self.waits.iter().chain(&self.polling).chain(self.futures.iter().map(|(_, wait)| wait))
    }

    fn due(&self, wait: &Wait) -> Option<Duration> {
        wait.since.checked_add(self.notice_after.filter(|_| !wait.is_explained)?)
    }

    /// The waits that go on, oldest first.
    pub(crate) fn current(&self, now: Duration) -> Vec<&Wait> {
        let mut waits: Vec<_> = self.all().filter(|it| it.is_current(now)).collect();
        waits.sort_by_key(|wait| wait.since);
        waits
    }

    /// The length of the longest wait that is overdue and has not been explained. The explanation
    /// names every thread, so it also stands for the waits that are more than half way there.
    pub(crate) fn take_overdue(&mut self, now: Duration) -> Option<Duration> {
        self.alarm.take_if(|alarm| *alarm <= now)?;
        let notice_after = self.notice_after?;
        // A pause may be the end of the wait. If it is not, the alarm is set again.
        let is_open = |wait: &Wait| !wait.is_explained && (wait.is_polling || wait.seen.is_none());
        let length = |wait: &Wait| wait.seen.map_or(now, |(seen, _)| seen.time).saturating_sub(wait.since);
        let open = self.all().filter(|wait| is_open(wait));
        let longest = open.map(length).max().filter(|&longest| longest >= notice_after);
        let futures = self.futures.iter_mut().map(|(_, wait)| wait);
        for wait in self.waits.iter_mut().chain(&mut self.polling).chain(futures) {
            wait.is_explained |= longest.is_some() && length(wait) >= notice_after / 2;
        }
        self.alarm = self
            .waits
            .iter()
            .chain(self.futures.iter().map(|(_, wait)| wait))
            .filter(|wait| is_open(wait))
            .filter_map(|wait| self.due(wait))
            .min();
        longest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays sightings at their times in milliseconds, and returns when a wait of a second was explained.
    fn explained(script: impl IntoIterator<Item = (u64, u64, Sighting)>) -> Vec<u64> {
        let (mut waits, mut times) = (Waits::new(Some(Duration::from_secs(1))), Vec::new());
        for (time, traffic, sighting) in script {
            let time = Duration::from_millis(time);
            let mut ring = |waits: &mut Waits| {
                while let Some(alarm) = waits.alarm().filter(|&alarm| alarm <= time) {
                    times.extend(waits.take_overdue(alarm).map(|_| alarm.as_millis() as u64));
                }
            };
            ring(&mut waits);
            waits.note(Topic::Message(0), sighting, || Moment { time, traffic });
            ring(&mut waits);
        }
        times
    }

    #[test]
    fn each_long_wait_is_explained_once_and_no_short_one_is() {
        let spans = [(0, 900), (950, 1900), (2000, 9000), (9001, 11_000)];
        let script = spans.map(|(from, to)| [(from, 0, Sighting::Waiting), (to, 0, Sighting::Done)]);
        assert_eq!(explained(script.concat()), [3000, 10_001]);
    }

    #[test]
    fn a_wait_that_times_out_goes_on_unless_something_came_or_it_paused_long() {
        let slices = |pause: u64, traffic: u64| {
            (0..40).flat_map(move |slice| {
                let (start, traffic) = (slice * (90 + pause), slice * traffic);
                [(start, traffic, Sighting::Waiting), (start + 90, traffic, Sighting::Paused)]
            })
        };
        assert_eq!(explained(slices(1, 0)), [1000]);
        assert_eq!(explained(slices(1, 1)), [0; 0]);
        assert_eq!(explained(slices(300, 0)), [0; 0]);
    }

    #[test]
    fn a_loop_of_polls_is_a_wait_while_nothing_happens() {
        let polls = |run: u64, traffic: u64| {
            (0..50).map(move |it| (it * 100, it * traffic, Sighting::Polling { is_first: it % run == 0 }))
        };
        assert_eq!(explained(polls(50, 0)), [1000]);
        assert_eq!(explained(polls(9, 0)), [0; 0]);
        assert_eq!(explained(polls(50, 1)), [0; 0]);
    }
}
