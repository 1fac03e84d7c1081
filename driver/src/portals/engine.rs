//! A node's state machine: its fabric, its interfaces, and the services on top of them.
//!
//! The layers above Portals must move while the application does not, so each is a [`Service`]:
//! a state machine with an interface of its own, which the engine runs after every change there.

use std::any::Any;
use std::time::Duration;

use super::state::{Agenda, Portals, State};
use super::tenant::Tenant;
use super::wire::{self, Message};
use super::{InterfaceKind, Limits};
use crate::fabric::{Buffer, Fabric, Notice, Peer};
use crate::inspect::{Inspection, Report, Sighting, Topic};
use crate::progress::{Machine, Pace, Tasks};
use crate::{Error, ProcessId};

/// The first slots are those of the public interfaces, one for each [`InterfaceKind`].
pub(super) const PUBLIC: usize = 4;
pub(super) const SERVICES: usize = 4;

/// The most notices in one pass, after which the caller gets to look at what it waits for.
const PASS: usize = 64;

/// A protocol above Portals.
pub(crate) trait Service: Any + Send {
    /// Runs after its interface has had an event or a count, or its alarm has come.
    fn advance(&mut self, portals: &mut Portals<'_>);

    /// Gets the first look at each message for its interface, and says whether it has served it.
    fn take_at_once(&mut self, _: &mut Portals<'_>, _: &Arrival) -> bool {
        false
    }

    /// Runs after a peer is lost, and what was in flight to it has failed. It may run again for the same peer.
    fn peer_lost(&mut self, portals: &mut Portals<'_>, id: ProcessId, cause: &Error);

    /// The node is closing. It runs until the service says that nothing is left to wait for.
    fn wind_down(&mut self, _: &mut Portals<'_>) -> bool {
        true
    }

    /// Adds what it holds and waits for to a report.
    fn explain(&mut self, portals: &mut Portals<'_>, report: &mut Report);

    /// What a thread's wait is for, if the topic is this service's and still stands.
    fn describe_wait(&self, topic: Topic) -> Option<String>;
}

/// The message that has just come. Its payload is still in the fabric.
pub(crate) struct Arrival {
    pub(super) peer: Peer,
    pub(super) message: Message,
    /// That of its payload.
    pub(super) length: usize,
}

/// Where a service lives. It is the same on every node, below [`SERVICES`], and no other service's.
pub(crate) trait Resident: Service {
    const PLACE: usize;
}

pub(crate) struct Engine {
    pub(crate) fabric: Fabric,
    pub(super) states: [Option<Box<State>>; PUBLIC + SERVICES],
    services: [Option<Box<dyn Service>>; SERVICES],

    pub(super) tenant: Option<Box<dyn Tenant>>,
    pub(super) agenda: Agenda,
    /// Passes that did something, and the news of interfaces now closed.
    pub(super) news: u64,
    pub(super) inspection: Option<Box<Inspection>>,
}

impl Engine {
    pub(crate) fn new(fabric: Fabric) -> Self {
        Self {
            fabric,
            states: Default::default(),
            services: Default::default(),

            tenant: None,
            agenda: Agenda::default(),
            news: 0,
            inspection: None,
        }
    }

    #[inline(always)]
    fn try_portals(&mut self, slot: usize) -> Option<Portals<'_>> {
        Some(Portals {
            state: self.states.get_mut(slot)?.as_mut()?,
            fabric: &mut self.fabric,
            agenda: &mut self.agenda,
        })
    }

    #[inline(always)]
    pub(super) fn portals(&mut self, kind: InterfaceKind) -> Portals<'_> {
        self.try_portals(kind as usize).expect("a handle keeps its interface open")
    }

    /// Opens a matching, logical interface for the service that `make` returns. Until then, what
    /// peers send to it is dropped.
    pub(crate) fn install<S: Resident>(
        &mut self,
        limits: Limits,
        make: impl FnOnce(&mut Portals<'_>) -> crate::Result<S>,
    ) -> crate::Result<()> {
        let mut state =
            Box::new(State::new((PUBLIC + S::PLACE) as u8, InterfaceKind::MatchingLogical, limits));
        let service =
            make(&mut Portals { state: &mut state, fabric: &mut self.fabric, agenda: &mut self.agenda })?;
        self.states[PUBLIC + S::PLACE] = Some(state);
        self.services[S::PLACE] = Some(Box::new(service));

        self.serve(|_: &mut S, _| ());
        Ok(())
    }

    pub(crate) fn is_installed<S: Resident>(&self) -> bool {
        self.services[S::PLACE].is_some()
    }

    /// Lets `call` use an installed service and its interface, and then runs the service if that changed anything.
    #[inline(always)]
    pub(crate) fn serve<S: Resident, T>(&mut self, call: impl FnOnce(&mut S, &mut Portals<'_>) -> T) -> T {
        let service = self.services[S::PLACE].as_mut().expect("the service is installed");
        let state = &mut **self.states[PUBLIC + S::PLACE].as_mut().expect("a service has an interface");
        debug_assert!((&**service as &dyn Any).is::<S>());
        // SAFETY: only `install` fills a place, and each service has its own. Asking its type would cost a call.
        let service = unsafe { &mut *std::ptr::from_mut(&mut **service).cast::<S>() };
        let value = call(service, &mut Portals { state, fabric: &mut self.fabric, agenda: &mut self.agenda });
        if state.is_dirty {
            self.run_service(S::PLACE);
        }
        value
    }

    #[inline]
    pub(super) fn resident(&mut self, place: usize) -> Option<(&mut dyn Service, Portals<'_>)> {
        let state = self.states[PUBLIC + place].as_mut()?;
        Some((
            &mut **self.services[place].as_mut()?,
            Portals { state, fabric: &mut self.fabric, agenda: &mut self.agenda },
        ))
    }

    #[inline(never)]
    pub(super) fn run_services(&mut self) {
        for place in 0..SERVICES {
            if self.states[PUBLIC + place].as_ref().is_some_and(|state| state.is_dirty) {
                self.run_service(place);
            }
        }
    }

    #[inline(never)]
    fn run_service(&mut self, place: usize) {
        let Some((service, mut portals)) = self.resident(place) else { return };
        while portals.state.is_dirty {
            portals.state.is_dirty = false;
            portals.state.news += 1;
            service.advance(&mut portals);
        }
    }

    /// Handles what has come, and sends what that gives rise to.
    #[inline(never)]
    fn pass(&mut self, pace: Pace) -> bool {
        let (mut worked, mut handled, mut stirred) = (self.fabric.do_chores(), 0, false);
        while let Some(notice) = self.fabric.next() {
            stirred |= self.dispatch(notice);
            handled += 1;
            if handled == PASS || (pace == Pace::Eager && self.fabric.is_at_last_known()) {
                self.fabric.rotate();
                break;
            }
        }
        if stirred {
            self.run_services();
        }
        worked |= handled > 0;
        self.fabric.flush();
        if !worked && self.fabric.has_chores() {
            worked = self.fabric.catch_up();
        }
        self.news += u64::from(worked);
        worked
    }

    /// Says whether a service may have to run.
    #[inline(always)]
    fn dispatch(&mut self, notice: Notice) -> bool {
        match notice {
            Notice::Arrived { peer, length } => {
                return self.deliver(&Arrival { peer, message: self.fabric.header(), length });
            }
            Notice::Done(token, succeeded) => {
                if let Some(peer) = wire::unheard_peer(token) {
                    if !succeeded {
                        self.agenda.undelivered.note_lost_to(&self.fabric, peer);
                    }
                } else if let Some((slot, id)) = wire::split_token(token)
                    && let Some(mut portals) = self.try_portals(slot)
                {
                    portals.end_transit(id, succeeded);
                }
            }
            Notice::Worked => {}
            Notice::Lost(peer) => self.mourn(peer),
        }
        true
    }

    #[inline(always)]
    fn deliver(&mut self, arrival: &Arrival) -> bool {
        let slot = usize::from(arrival.message.slot);
        let Some(state) = self.states.get_mut(slot).and_then(Option::as_mut).filter(|state| state.is_open)
        else {
            self.turn_away(arrival.peer, &arrival.message);
            return false;
        };
        let mut portals = Portals { state, fabric: &mut self.fabric, agenda: &mut self.agenda };
        let service = self.services.get_mut(slot.wrapping_sub(PUBLIC)).and_then(Option::as_mut);
        if !service.is_some_and(|service| service.take_at_once(&mut portals, arrival)) {
            portals.receive(arrival);
        }
        slot >= PUBLIC && portals.state.is_dirty
    }

    /// A message has come for an interface that is not open.
    #[cold]
    fn turn_away(&mut self, peer: Peer, message: &Message) {
        if self.offer_to_tenant(peer, message) {
            return;
        }
        tracing::debug!("dropped a message from {}: its interface is not open here", self.fabric.id_of(peer));
        if self.fabric.payload().is_none() {
            self.fabric.land(Buffer::empty(), wire::NO_TOKEN);
        }
        if let Some(refusal) = message.refusal() {
            super::responses::send_bytes(&mut self.fabric, peer, &refusal, &[]);
        }
    }

    #[cold]
    fn mourn(&mut self, peer: Peer) {
        for slot in 0..self.states.len() {
            self.try_portals(slot).into_iter().for_each(|mut portals| portals.learn_rank(peer));
        }
        for slot in 0..self.states.len() {
            self.try_portals(slot).into_iter().for_each(|mut portals| portals.fail_awaited(peer));
        }
        // What the peer said last is handled before its loss.
        self.run_services();
        let (id, Some(cause)) = (self.fabric.id_of(peer), self.fabric.failure(peer)) else { return };
        self.tenant.iter_mut().for_each(|tenant| tenant.peer_lost(peer, &cause));
        for place in 0..SERVICES {
            self.resident(place)
                .into_iter()
                .for_each(|(service, mut portals)| service.peer_lost(&mut portals, id, &cause));
        }
        let Agenda { tasks, senders, .. } = &mut self.agenda;
        if tasks.has_asleep(Topic::EVENTS_AND_COUNTS) && senders.are_all_gone(&mut self.fabric) {
            tasks.wake_range(Topic::EVENTS_AND_COUNTS);
        }
        if self.tenant.is_none() && self.services.iter().all(Option::is_none) {
            self.fabric.let_go(peer);
        }
    }
}

impl Machine for Engine {
    #[inline(always)]
    fn progress_at(&mut self, pace: Pace) -> bool {
        !self.fabric.is_quiet() && self.pass(pace)
    }

    fn attend(&mut self) {
        self.fabric.attend();
        let now = self.fabric.now();
        for state in self.states.iter_mut().flatten() {
            if state.alarm.take_if(|alarm| *alarm <= now).is_some() {
                state.is_dirty = true;
                if usize::from(state.slot) < PUBLIC {
                    self.agenda.tasks.wake_range(Topic::EVENTS_AND_COUNTS);
                }
            }
        }
        self.agenda.tasks.pass_unused_turns(now);
        self.run_services();
        self.attend_to_inspection();
    }

    fn deadline(&self) -> Option<Duration> {
        let alarms =
            self.states.iter().flatten().filter_map(|state| state.alarm).chain(self.fabric.deadline());
        let alarms = alarms.chain(self.agenda.tasks.deadline());
        alarms.chain(self.inspection.as_ref().and_then(|inspection| inspection.waits.alarm())).min()
    }

    fn arm(&mut self) -> bool {
        self.agenda.blocked.note_traffic(&self.fabric);
        self.fabric.arm();
        self.fabric.needs_barrier()
    }

    fn nudge(&mut self) {
        self.fabric.nudge();
    }

    #[inline(always)]
    fn has_chores(&self) -> bool {
        self.agenda.is_changed || self.fabric.has_chores()
    }

    fn news(&mut self) -> u64 {
        let mut news = self.news + u64::from(self.agenda.aborted.is_some());
        for (slot, state) in self.states.iter_mut().enumerate() {
            let Some(state) = state else { continue };
            if slot < PUBLIC {
                state.news += u64::from(std::mem::take(&mut state.is_dirty));
            }
            news += state.news;
        }
        news
    }

    fn tasks(&mut self) -> &mut Tasks {
        let tasks = &mut self.agenda.tasks;
        self.states[..PUBLIC].iter_mut().flatten().for_each(|state| state.wake_tasks(tasks));
        if self.agenda.aborted.is_some() {
            tasks.wake_all();
        }
        self.agenda.is_changed |= tasks.time_turns(|| self.fabric.now());
        tasks
    }

    fn count_blocked(&mut self, change: isize) {
        self.agenda.blocked.count(change, &self.fabric);
    }

    fn observe(&mut self, topic: Topic, sighting: Sighting) {
        if let Topic::Collective(key) = topic {
            self.agenda.collective = matches!(sighting, Sighting::Waiting).then_some(key);
        }
        self.note_wait(topic, sighting);
    }

    fn list_future(&mut self, topic: Topic) -> Option<usize> {
        self.note_future(topic)
    }

    fn unlist_future(&mut self, key: usize) {
        self.inspection.iter_mut().for_each(|inspection| inspection.waits.forget_future(key));
    }

    fn note_deadline(&mut self) {
        self.agenda.is_changed = false;
    }

    #[inline]
    fn aborted(&self) -> Option<Error> {
        self.agenda.aborted.clone()
    }
}
