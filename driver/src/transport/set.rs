//! The transports that a worker has open. This is the one place that tells them apart.

use std::net::Ipv4Addr;
use std::time::Duration;

use portcullis_verbs::Endpoint;

use super::rc::Rc;
use super::shm::{self, Shm};
use super::{Events, Pace, Peer, Read, Receiver, Shape, Traits, Transport};
use crate::Result;
use crate::error::error;

/// The path to one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Link(Place);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
    Shm(u32),
    Rc(u32),
}

pub(crate) struct Transports {
    shm: Shm,
    rc: Option<Rc>,
    pub events: Events,
}

/// Takes the frames of all transports.
pub(crate) trait Sink {
    fn transports(&mut self) -> &mut Transports;

    fn on_frame(&mut self, peer: Peer, kind: u8, frame: &[u8]);
}

impl<S: Sink> Receiver<Shm> for S {
    #[inline(always)]
    fn transport(&mut self) -> (&mut Shm, &mut Events) {
        let Transports { shm, events, .. } = self.transports();
        (shm, events)
    }

    #[inline(always)]
    fn on_frame(&mut self, peer: Peer, kind: u8, frame: &[u8]) {
        Sink::on_frame(self, peer, kind, frame);
    }
}

impl<S: Sink> Receiver<Rc> for S {
    #[inline(always)]
    fn transport(&mut self) -> (&mut Rc, &mut Events) {
        let Transports { rc, events, .. } = self.transports();
        (rc.as_mut().expect("only an open transport is polled"), events)
    }

    #[inline(always)]
    fn on_frame(&mut self, peer: Peer, kind: u8, frame: &[u8]) {
        Sink::on_frame(self, peer, kind, frame);
    }
}

/// Calls a method of the transport that has a link, with the link's index as its first argument.
macro_rules! on_link {
    ($set:ident.$borrow:ident(), $link:expr, $method:ident($($argument:expr),*)) => {
        match $link.0 {
            Place::Shm(index) => $set.shm.$method(index as usize, $($argument),*),
            Place::Rc(index) => {
                $set.rc.$borrow().expect("a link's transport is open").$method(index as usize, $($argument),*)
            }
        }
    };
}

impl Transports {
    pub fn new(rc: Option<Rc>) -> Self {
        Self { shm: Shm::default(), rc, events: Events::default() }
    }

    #[inline(always)]
    pub fn try_send(&mut self, link: Link, shape: Shape, fill: impl FnOnce(&mut [u8])) -> bool {
        on_link!(self.as_mut(), link, try_send(shape, &mut self.events, fill))
    }

    #[inline(always)]
    pub fn poll(sink: &mut impl Sink, pace: Pace) -> bool {
        Shm::poll(sink, pace) | (sink.transports().rc.is_some() && Rc::poll(sink, pace))
    }

    pub fn read(&mut self, link: Link, read: Read) {
        on_link!(self.as_mut(), link, read(read, &mut self.events))
    }

    pub fn hold(&mut self) {
        self.shm.hold();
        self.rc.iter_mut().for_each(Rc::hold);
    }

    pub fn flush(&mut self) {
        self.shm.flush(&mut self.events);
        if let Some(rc) = &mut self.rc {
            rc.flush(&mut self.events);
        }
    }

    pub fn arm(&mut self) -> bool {
        self.shm.arm(&mut self.events) | self.rc.as_mut().is_some_and(|rc| rc.arm(&mut self.events))
    }

    pub fn nudge(&mut self) {
        self.shm.nudge();
        self.rc.iter_mut().for_each(Rc::nudge);
    }

    pub fn has_unread(&mut self, link: Link) -> bool {
        on_link!(self.as_mut(), link, has_unread())
    }

    pub fn is_flushed(&mut self, link: Link) -> bool {
        on_link!(self.as_mut(), link, is_flushed(&mut self.events))
    }

    pub fn close(&mut self, link: Link, is_orderly: bool) {
        on_link!(self.as_mut(), link, close(is_orderly, &mut self.events))
    }

    pub fn traits(&self, link: Link) -> Traits {
        on_link!(self.as_ref(), link, traits())
    }

    /// While this is on, frames may be packed together and wait for [`Self::flush`].
    pub fn set_bundling(&mut self, is_bundling: bool) {
        self.rc.iter_mut().for_each(|rc| rc.set_bundling(is_bundling));
    }

    /// Serves the device's events, and with the time and the time-out, its timers.
    pub fn attend(&mut self, clock: Option<(Duration, Duration)>) {
        if let Some(rc) = &mut self.rc {
            rc.attend(clock, &mut self.events);
        }
    }

    /// When [`Self::attend`] is next due.
    pub fn deadline(&self) -> Option<Duration> {
        self.rc.as_ref()?.deadline()
    }

    /// What is wrong with our own adapter, if that could explain the failure of `link`, or of a link yet to be made.
    pub fn outage(&self, link: Option<Link>) -> Option<&str> {
        self.rc.as_ref().filter(|_| !matches!(link, Some(Link(Place::Shm(_)))))?.outage()
    }
}

/// Making links, and work that only an adapter can do.
impl Transports {
    pub fn add_ring(&mut self, link: shm::Link) -> Link {
        Link(Place::Shm(self.shm.insert(link) as u32))
    }

    /// Makes a queue pair, which carries nothing until it is [connected](Rc::connect).
    pub fn add_queue_pair(
        &mut self,
        peer: Peer,
        towards: Ipv4Addr,
        sequence: u32,
    ) -> Result<(Link, Endpoint)> {
        let rc = self.rc.as_mut().ok_or_else(|| error!(Device, "no RDMA adapter is in use"))?;
        rc.open(peer, towards, sequence).map(|(index, endpoint)| (Link(Place::Rc(index as u32)), endpoint))
    }

    #[inline(always)]
    pub fn rdma(&self) -> Option<&Rc> {
        self.rc.as_ref()
    }

    #[inline(always)]
    pub fn rdma_mut(&mut self) -> Option<&mut Rc> {
        self.rc.as_mut()
    }

    /// The transport and the index of a link, if it can do RDMA writes and atomics.
    #[inline(always)]
    pub fn queue_pair(&self, link: Option<Link>) -> Option<(&Rc, usize)> {
        let Some(Link(Place::Rc(index))) = link else { return None };
        Some((self.rc.as_ref()?, index as usize))
    }

    #[inline(always)]
    pub fn queue_pair_mut(&mut self, link: Option<Link>) -> Option<(&mut Rc, usize, &mut Events)> {
        let Some(Link(Place::Rc(index))) = link else { return None };
        Some((self.rc.as_mut()?, index as usize, &mut self.events))
    }
}
