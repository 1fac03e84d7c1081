//! The calls of a Rust program.

use std::fmt;
use std::time::Duration;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::completion::Notice;
use super::domain::Domain;
use super::receiving::Receive;
use super::sending::reach;
use super::service::Endpoints;
use super::transfer::{Level, Place, Transfer};
use super::{Access, Address, Key, Request, Status};
#[cfg(doc)]
use crate::ErrorKind;
use crate::error::error;
use crate::inspect::Topic;
use crate::portals::state::Portals;
use crate::{Buffer, Node, Result};

/// Sends to and receives from any other endpoint, of any node. A connection is made on first use.
///
/// Threads may share it. Dropping it discards the messages that it has not received, and withdraws those of its own
/// whose sends are not over.
pub struct Endpoint {
    pub(super) domain: Domain,
    pub(super) number: u16,
}

impl Endpoint {
    /// Opens the endpoint with the lowest number that is free on `node`. Messages that have come for that number
    /// before it was first opened have been kept.
    ///
    /// # Errors
    ///
    /// [`LimitReached`](ErrorKind::LimitReached) if 1,024 are open; [`Closed`](ErrorKind::Closed).
    pub fn open(node: &Node) -> Result<Self> {
        let domain = Domain::of(node);
        Ok(Self { number: domain.open_endpoint()?, domain })
    }

    /// What peers send to.
    pub fn address(&self) -> Address {
        self.domain.address_of(self.number)
    }

    /// Its node.
    pub fn node(&self) -> &Node {
        self.domain.node()
    }

    /// Sends a copy of `values`. A long message is waited for until a receive has taken it.
    ///
    /// # Errors
    ///
    /// Those of [`Request::wait`].
    pub fn send<T: IntoBytes + Immutable>(
        &self,
        values: &[T],
        to: impl Into<Address>,
        tag: u64,
    ) -> Result<()> {
        self.start_send(&Buffer::from_slice(values)?, to, tag)?.wait().map(drop)
    }

    /// Starts a send, which is over once `buffer` may be changed. It first waits if four million are unfinished.
    ///
    /// # Errors
    ///
    /// [`Closed`](ErrorKind::Closed). Any other failure is its request's.
    pub fn start_send(&self, buffer: &Buffer, to: impl Into<Address>, tag: u64) -> Result<Request<'_>> {
        self.start(Transfer::send((self.number, to.into()), Some(tag), buffer.clone()))
    }

    /// Starts a send that is over only once a receive has taken its message.
    ///
    /// # Errors
    ///
    /// As for [`Self::start_send`].
    pub fn start_send_synchronous(
        &self,
        buffer: &Buffer,
        to: impl Into<Address>,
        tag: u64,
    ) -> Result<Request<'_>> {
        let transfer = Transfer::send((self.number, to.into()), Some(tag), buffer.clone());
        self.start(Transfer { level: Level::Matched, ..transfer })
    }

    /// Starts writing `buffer` at `offset` of the memory that a peer offers under `key`. It is over once the data is
    /// there. It first waits if 4,096 reads and writes to that node are unfinished.
    ///
    /// # Errors
    ///
    /// As for [`Self::start_send`].
    pub fn start_write(
        &self,
        buffer: &Buffer,
        to: impl Into<Address>,
        key: Key,
        offset: usize,
    ) -> Result<Request<'_>> {
        self.start(Transfer::write(
            (self.number, to.into()),
            Place { key, offset: offset as u64 },
            buffer.clone(),
        ))
    }

    /// Starts filling `buffer` from such memory, likewise.
    ///
    /// # Errors
    ///
    /// As for [`Self::start_send`].
    pub fn start_read(
        &self,
        buffer: &Buffer,
        from: impl Into<Address>,
        key: Key,
        offset: usize,
    ) -> Result<Request<'_>> {
        self.start(Transfer::read(
            (self.number, from.into()),
            Place { key, offset: offset as u64 },
            buffer.clone(),
        ))
    }

    fn start(&self, mut transfer: Transfer) -> Result<Request<'_>> {
        let started =
            self.domain.wait(Topic::Other("room for another transfer"), None, |endpoints, portals| {
                if let Err(cause) = endpoints.check_open() {
                    return Some(Err(cause));
                }
                transfer.notice = endpoints.add_request();
                let is_started = endpoints.start(portals, &transfer);
                if !is_started {
                    endpoints.requests.remove(transfer.notice.context as usize);
                }
                is_started.then_some(Ok(transfer.notice))
            })?;
        Ok(Request::new(self, started.expect("it has no time-out")?, false))
    }

    fn receive_for(&self, from: Option<Address>, tag: Option<u64>) -> Receive {
        let tag = Some(tag.map_or((0, u64::MAX), |tag| (tag, 0)));
        Receive {
            endpoint: self.number,
            source: from,
            tag,
            buffer: Buffer::empty(),
            min_free: 0,
            notice: Notice::NONE,
        }
    }

    /// Starts receiving a message into the start of `buffer`. `None` stands for any sender, and for any tag.
    /// A receive that names its sender fails if that dies or leaves.
    ///
    /// # Errors
    ///
    /// [`LimitReached`](ErrorKind::LimitReached) if four million are posted; [`Closed`](ErrorKind::Closed).
    pub fn start_receive(
        &self,
        buffer: &Buffer,
        from: impl Into<Option<Address>>,
        tag: impl Into<Option<u64>>,
    ) -> Result<Request<'_>> {
        let receive = Receive { buffer: buffer.clone(), ..self.receive_for(from.into(), tag.into()) };
        let notice = self.domain.serve(|endpoints, portals| post(endpoints, portals, receive))??;
        Ok(Request::new(self, notice, true))
    }

    /// Waits until a message that matches has arrived, and leaves it unreceived.
    ///
    /// # Errors
    ///
    /// [`TimedOut`](ErrorKind::TimedOut); [`PeerFailed`](ErrorKind::PeerFailed) if it names a sender that has died or left.
    pub fn probe(
        &self,
        from: impl Into<Option<Address>>,
        tag: impl Into<Option<u64>>,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<Status> {
        self.when_found(&self.receive_for(from.into(), tag.into()), timeout.into(), |_, _, status| Ok(status))
    }

    /// Receives a message of any length into a new vector. The time-out is for its header to arrive, so it loses no message.
    ///
    /// # Errors
    ///
    /// Those of [`Self::probe`]; [`Truncated`](ErrorKind::Truncated) if it is not a whole number of values;
    /// [`System`](ErrorKind::System) if there is no memory for it, and then it stays unreceived.
    pub fn receive_vec<T: FromBytes + IntoBytes>(
        &self,
        from: impl Into<Option<Address>>,
        tag: impl Into<Option<u64>>,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<(Status, Vec<T>)> {
        let receive = self.receive_for(from.into(), tag.into());
        let (buffer, notice) = self.when_found(&receive, timeout.into(), |endpoints, portals, status| {
            let buffer = Buffer::zeroed(status.length)?;
            Ok((buffer.clone(), post(endpoints, portals, Receive { buffer, ..receive })?))
        })?;
        let status = Request::new(self, notice, true).wait()?;
        if !status.length.is_multiple_of(size_of::<T>()) {
            let (length, peer, size) = (status.length, status.peer, size_of::<T>());
            return Err(error!(
                Truncated,
                "a message of {length} bytes from {peer} is no whole number of {size}-byte values"
            ));
        }
        Ok((status, buffer.to_vec()))
    }

    /// Waits for a message that `receive` matches, and calls `then` before any other thread can take it.
    fn when_found<T>(
        &self,
        receive: &Receive,
        timeout: Option<Duration>,
        mut then: impl FnMut(&mut Endpoints, &mut Portals<'_>, Status) -> Result<T>,
    ) -> Result<T> {
        let mut has_called = false;
        self.domain.serve(|endpoints, _| endpoints.probed.extend(receive.source))?;
        let found =
            self.domain.wait(Topic::Other("a message to an endpoint"), timeout, |endpoints, portals| {
                if let Some(id) = endpoints.find(receive) {
                    let status = Status::of(&endpoints.unexpected.messages[id].value.envelope);
                    return Some(then(endpoints, portals, status));
                }
                let connections = portals.connections();
                let peer = connections.peer(receive.source?.node());
                let loss = match std::mem::replace(&mut has_called, true) {
                    true => connections.watch(peer),
                    false => reach(connections, peer).err(),
                };
                loss.map(Err)
            });
        self.domain.serve(|Endpoints { probed, .. }, _| {
            probed.iter().position(|&it| Some(it) == receive.source).map(|place| probed.swap_remove(place))
        })?;
        found?.unwrap_or_else(|| Err(error!(TimedOut, "no such message came to {} in time", self.address())))
    }

    /// Lets peers that know the offer's key read or write `buffer`, through any endpoint of this node. Keys are random.
    ///
    /// # Errors
    ///
    /// [`System`](ErrorKind::System) if there are no random numbers.
    pub fn offer(&self, buffer: &Buffer, access: Access) -> Result<Offer> {
        let key = Key(getrandom::u64().map_err(|cause| error!(System, "cannot make a key: {cause}"))?);
        self.domain.offer(key, buffer.clone(), 0, access)?;
        Ok(Offer { domain: self.domain.clone(), key })
    }

    /// Messages to a peer that has died, or whose link has broken, may have been lost. So all that involves it
    /// fails until it calls this node, or until this call, after which it is called afresh.
    ///
    /// # Errors
    ///
    /// [`StaleHandle`](ErrorKind::StaleHandle) in a forked child.
    pub fn forget_failure(&self, peer: impl Into<Address>) -> Result<()> {
        self.domain.forgive(peer.into())
    }
}

fn post(endpoints: &mut Endpoints, portals: &mut Portals<'_>, receive: Receive) -> Result<Notice> {
    endpoints.check_open()?;
    portals.check_room_to_post()?;
    let notice = endpoints.add_request();
    endpoints.receive(portals, Receive { notice, ..receive }).map(|()| notice)
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let _ = self.domain.close_endpoint(self.number);
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Endpoint({})", self.address())
    }
}

/// Memory that peers may reach. Dropping it waits for the transfers that have begun, and later ones are refused.
#[must_use = "dropping it withdraws the memory"]
pub struct Offer {
    domain: Domain,
    key: Key,
}

impl Offer {
    /// What a peer needs, beside an address of this node.
    pub fn key(&self) -> Key {
        self.key
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        let _ = self.domain.withdraw(self.key);
    }
}

impl fmt::Debug for Offer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Offer(..)")
    }
}
