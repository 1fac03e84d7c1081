//! A node's endpoints, queues, counters and offered memory, by number. Both [`Endpoint`](super::Endpoint) and the
//! libfabric provider make their calls here. No call but a wait or a closing blocks.

use std::mem::ManuallyDrop;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::task::{Context, Poll};
use std::time::Duration;

use super::completion::{Completion, Fault, Found, Queue};
use super::deferred::{Deferred, Work};
use super::receiving::Receive;
use super::service::{Binding, Endpoints, Stage};
use super::transfer::Transfer;
use super::unexpected::Look;
use super::{Access, Address, Key};
use crate::connection::Peer;
use crate::connection::contact::contact_address;
use crate::inspect::Topic;
use crate::node::Worker;
use crate::node::progress::Listing;
use crate::portals::state::Portals;
use crate::portals::{Count, Counter};
use crate::settings::Network;
use crate::{Buffer, Node, Result, Settings};

/// What fits less memory is copied. More is pinned only where it is used, for much of it may never be.
const PREPARED: RangeInclusive<usize> = 64 << 10..=16 << 20;

#[derive(Clone)]
pub struct Domain(Node);

/// Keeps a waker's place among those that wait for a queue.
#[derive(Default)]
pub struct Listener(Option<Box<Listing<Worker>>>);

/// An address of the family that a node with these settings listens on. It opens no adapter.
pub fn own_host(settings: &Settings) -> Result<IpAddr> {
    contact_address(settings, &[])
}

impl Domain {
    pub fn of(node: &Node) -> Self {
        Self(node.clone())
    }

    /// Opens a node for a C program. It listens on `host` if there is one, and on `port` unless that is 0.
    pub fn open(settings: &Settings, host: Option<IpAddr>, port: u16) -> Result<Self> {
        let mut settings = Settings { port: Some(port).filter(|&port| port != 0), ..settings.clone() };
        if let Some(host) = host {
            (settings.address, settings.network) = (None, Some(Network::Address(host)));
        }
        Self(Node::open(&settings)?).announcing()
    }

    /// Another worker in the same context.
    pub fn beside(&self) -> Result<Self> {
        Self(self.0.worker()?).announcing()
    }

    fn announcing(self) -> Result<Self> {
        self.serve(|endpoints, _| endpoints.announces_losses = true)?;
        Ok(self)
    }

    #[inline]
    pub fn node(&self) -> &Node {
        &self.0
    }

    pub fn address_of(&self, endpoint: u16) -> Address {
        Address::new(self.0.id(), endpoint)
    }

    #[inline(always)]
    pub(super) fn serve<T>(&self, call: impl FnOnce(&mut Endpoints, &mut Portals<'_>) -> T) -> Result<T> {
        Ok(self.0.runner().enter()?.serve(call))
    }

    #[inline(always)]
    pub(super) fn wait<T>(
        &self,
        topic: Topic,
        timeout: Option<Duration>,
        mut ready: impl FnMut(&mut Endpoints, &mut Portals<'_>) -> Option<T>,
    ) -> Result<Option<T>> {
        self.0.runner().wait_on(|| topic, timeout, |worker| worker.serve(&mut ready))
    }

    pub fn open_endpoint(&self) -> Result<u16> {
        self.serve(Endpoints::open)?
    }

    pub fn bind(&self, endpoint: u16, binding: Binding) -> Result<()> {
        self.serve(|endpoints, _| endpoints.endpoint(endpoint).binding = binding)
    }

    /// Once it returns, no operation of the endpoint touches the program's memory.
    pub fn close_endpoint(&self, number: u16) -> Result<()> {
        self.serve(|endpoints, portals| endpoints.close(portals, number))?;
        self.reclaim(|endpoints, portals| endpoints.holders_of_endpoint(portals, number))?;
        self.serve(|endpoints, _| endpoints.endpoint(number).stage = Stage::Closed)
    }

    /// Waits until no peer holds some memory. Those that still do after the time-out are given up.
    fn reclaim(&self, holders: impl Fn(&mut Endpoints, &mut Portals<'_>) -> Vec<Peer>) -> Result<()> {
        let topic = Topic::Other("transfers to end, before their memory is given back");
        let timeout = if std::thread::panicking() { Duration::ZERO } else { self.0.settings().timeout };
        // If the wait is aborted, they are given up at once.
        let _ = self.wait(topic, Some(timeout), |it, portals| holders(it, portals).is_empty().then_some(()));
        self.serve(|endpoints, portals| {
            for peer in holders(endpoints, portals) {
                portals
                    .connections()
                    .lose(peer, "a transfer with it was unfinished when its memory was taken back");
            }
        })
    }

    /// Has the next operation call a peer that has failed, for another process may have its address by now.
    pub fn forgive(&self, address: Address) -> Result<()> {
        self.serve(|_, portals| portals.connections().forgive(address.node()))
    }

    /// Starts a transfer, and says whether there was room for it.
    #[inline(always)]
    pub fn start(&self, transfer: Transfer) -> Result<bool> {
        // Drop code takes an address, even where it only runs in a panic, and that would keep the transfer in memory.
        let transfer = ManuallyDrop::new(transfer);
        let is_started = self.serve(
            #[inline(always)]
            |endpoints, portals| endpoints.start(portals, &transfer),
        );
        let Transfer { payload, result, .. } = ManuallyDrop::into_inner(transfer);
        drop(payload);
        drop(result);
        if let Ok(false) = is_started {
            self.progress();
        }
        is_started
    }

    #[inline(never)]
    pub fn progress(&self) {
        self.0.progress();
    }

    #[inline(always)]
    pub fn receive(&self, receive: Receive) -> Result<()> {
        self.serve(
            #[inline(always)]
            |endpoints, portals| endpoints.receive(portals, receive),
        )?
    }

    /// A program may look in a loop, and each look ends at once. So it makes progress if there is nothing to find.
    pub fn look(&self, receive: &Receive, look: Look) -> Result<()> {
        let topic = Topic::Other("a message, which it peeks for");
        self.wait(topic, Some(Duration::ZERO), |endpoints, _| endpoints.find(receive))?;
        self.serve(|endpoints, portals| endpoints.look(portals, receive, look))?
    }

    pub fn receive_claimed(&self, receive: &Receive, discards: bool) -> Result<()> {
        self.serve(|endpoints, portals| endpoints.receive_claimed(portals, receive, discards))?
    }

    /// Cancels a receive or a piece of deferred work that has not begun, and says whether there was one.
    pub fn cancel(&self, endpoint: u16, context: u64) -> Result<bool> {
        self.serve(|endpoints, portals| endpoints.cancel(portals, endpoint, context))
    }

    /// Offers memory whose first byte has the offset `base`.
    pub fn offer(&self, key: Key, buffer: Buffer, base: u64, access: Access) -> Result<()> {
        self.serve(|endpoints, _| endpoints.offer(key, buffer, base, access))?
    }

    /// Has the cache register memory now, so that the first transfer into it does not wait for that.
    pub fn prepare(&self, buffer: &Buffer) {
        if PREPARED.contains(&buffer.len()) {
            self.0.pin(buffer, usize::MAX);
        }
    }

    /// Counts the writes and atomics on offered memory.
    pub fn count_writes(&self, key: Key, counter: Counter) -> Result<()> {
        self.serve(|endpoints, _| {
            if let Some(region) = endpoints.regions.get_mut(&key) {
                region.counter = Some(counter);
            }
        })
    }

    /// Once it returns, no peer touches the memory.
    pub fn withdraw(&self, key: Key) -> Result<()> {
        self.serve(|endpoints, _| endpoints.regions.get_mut(&key).map(|region| region.access.take()))?;
        self.reclaim(|endpoints, _| endpoints.holders_of_region(key))?;
        // Its buffer may be registered, and is freed outside the lock.
        self.serve(|endpoints, _| endpoints.regions.remove(&key)).map(drop)
    }

    pub fn open_queue(&self) -> Result<Queue> {
        self.serve(|endpoints, _| endpoints.open_queue())
    }

    pub fn close_queue(&self, queue: Queue) -> Result<()> {
        self.serve(|endpoints, _| endpoints.close_queue(queue))
    }

    /// Waits for completions, and gives `take` up to `most` of them, each with its place. It runs under the lock.
    #[inline(always)]
    pub fn read(
        &self,
        queue: Queue,
        (most, timeout): (usize, Option<Duration>),
        mut take: impl FnMut(usize, &Completion),
    ) -> Result<Found> {
        let (runner, key, may_wait) = (self.0.runner(), queue.0 as usize, timeout != Some(Duration::ZERO));
        let mut worker = runner.enter()?;
        // A wait's first poll takes one frame, which is quickest for a lone message. A stream is taken in batches.
        // A read of nothing is a call for progress, whatever the queue holds.
        if most != 1
            && let state = &mut worker.service::<Endpoints>().queues[key]
            && (most == 0 || std::mem::take(&mut state.was_fruitful) && state.completions.len() < most)
        {
            worker.poll();
        }
        let found = match worker.try_once(
            #[inline(always)]
            |worker| worker.service::<Endpoints>().queues[key].take(most, may_wait, &mut take),
        ) {
            None => {
                let signals = worker.service::<Endpoints>().queues[key].signals;
                let ready = move |worker: &mut Worker| {
                    let state = &mut worker.service::<Endpoints>().queues[key];
                    state
                        .take(most, may_wait, &mut take)
                        .or((state.signals != signals).then_some(Found::Nothing))
                };
                runner.wait_further(worker, || Topic::Completion(queue.0), timeout, ready)?
            }
            found => found,
        };
        Ok(found.unwrap_or(Found::Nothing))
    }

    /// Takes the oldest completion of a queue, if that has failed.
    pub fn take_failure(&self, queue: Queue) -> Result<Option<(Completion, Fault)>> {
        self.serve(|endpoints, _| endpoints.queues[queue.0 as usize].take_failure())
    }

    /// Ends the waits for a queue, or else the next.
    pub fn signal(&self, queue: Queue) -> Result<()> {
        self.serve(|endpoints, portals| {
            let state = &mut endpoints.queues[queue.0 as usize];
            (state.is_signalled, state.signals) = (true, state.signals.wrapping_add(1));
            portals.core.mark_ready();
        })
    }

    /// Ready if a queue has a completion. Otherwise the context's waker is woken once it has.
    pub fn poll_queue(
        &self,
        queue: Queue,
        context: &Context<'_>,
        listener: &mut Listener,
    ) -> Poll<Result<()>> {
        self.0.runner().poll(context, (Topic::Completion(queue.0), &mut listener.0), |worker| {
            worker.service::<Endpoints>().queues[queue.0 as usize].completions.oldest().map(drop)
        })
    }

    pub fn open_counter(&self) -> Result<Counter> {
        self.serve(|_, portals| portals.create_counter())?
    }

    /// The work that waits for it is dropped.
    pub fn close_counter(&self, counter: Counter) -> Result<()> {
        self.serve(|endpoints, portals| {
            endpoints.take_deferred(|deferred| deferred.counter == counter);
            portals.free_counter(counter)
        })?
    }

    pub fn change_count(&self, counter: Counter, change: impl FnOnce(Count) -> Count) -> Result<()> {
        self.serve(|_, portals| portals.set_count(counter, change(portals.count(counter)?)))?
    }

    /// Waits until a count `is_reached`, and returns the latest one either way.
    #[inline]
    pub fn wait_count(
        &self,
        counter: Counter,
        timeout: Option<Duration>,
        mut is_reached: impl FnMut(Count) -> bool,
    ) -> Result<Count> {
        let mut count = Ok(Count::default());
        self.wait(Topic::Other("a counter of an endpoint"), timeout, |_, portals| {
            count = portals.count(counter);
            count.as_ref().map_or(true, |&count| is_reached(count)).then_some(())
        })?;
        count
    }

    /// Does `work` once a counter's successes and failures add up to `threshold`.
    pub fn defer(&self, (counter, threshold): (Counter, u64), name: u64, work: Work) -> Result<()> {
        self.serve(|endpoints, portals| {
            endpoints.defer(portals, Deferred { work, counter, threshold, name })
        })?
    }

    /// Forgets the waiting work that `is_meant`, by its counter and its name, and says how much that was.
    pub fn drop_deferred(&self, is_meant: impl Fn(Counter, u64) -> bool) -> Result<usize> {
        self.serve(|endpoints, _| endpoints.take_deferred(|it| is_meant(it.counter, it.name)).len())
    }
}
