//! Endpoints: opening, binding, enabling and aliases.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use parking_lot::Mutex;
use portcullis::endpoint::raw::{self, Binding};
use portcullis::portals;

use crate::abi::Info;
use crate::constants::*;
use crate::counter::Counter;
use crate::domain::Domain;
use crate::events::Events;
use crate::object::{
    Class, Code, Fid, Held, INVALID, Object, Pointer, Result, UNSUPPORTED, refuse, status, table, unsupported,
};
use crate::queue::Queue;
use crate::vector::Vector;
use crate::{address, atomics, messages, options, rma};

/// What each of an endpoint's counters counts.
const COUNTED: [u64; 6] = [SEND, RECV, READ, WRITE, REMOTE_READ, REMOTE_WRITE];

pub struct Endpoint {
    pub domain: Held<Domain>,
    pub number: u16,
    pub enabled: OnceLock<Enabled>,
    /// The flags of the calls that take none.
    pub transmit_flags: AtomicU64,
    pub receive_flags: AtomicU64,
    pub min_multi_receive: AtomicUsize,
    /// Whether a receive's source counts.
    pub is_directed: bool,
    bound: Mutex<Bound>,
    /// The endpoint that it is an alias of, if it is one.
    original: Option<Held<Endpoint>>,
}

#[derive(Default)]
struct Bound {
    vector: Option<Held<Vector>>,
    /// For transmitting and for receiving, each with whether its completions are selective.
    queues: [Option<(Held<Queue>, bool)>; 2],
    counters: [Option<Held<Counter>>; 6],
}

/// What transfers need to know. It does not change once the endpoint is enabled.
pub struct Enabled {
    pub vector: Held<Vector>,
    pub transmit: Side,
    pub receive: Side,
    /// For sends, receives, reads and writes.
    pub counters: [Option<portals::Counter>; 4],
}

#[derive(Clone, Copy)]
pub struct Side {
    pub queue: raw::Queue,
    /// [`COMPLETION`], unless completions are selective.
    pub forced_flags: u64,
}

/// `struct fi_alias`.
#[repr(C)]
struct Alias {
    out: Pointer<Pointer<Object<Endpoint>>>,
    flags: u64,
}

impl Class for Endpoint {
    const CLASS: usize = 3;

    fn close(&self) {
        if self.original.is_none() {
            self.domain.vectors.lock().remove(&self.number);
            // It fails only in a forked child, where the endpoint is the parent's.
            let _ = self.domain.worker.close_endpoint(self.number);
        }
    }

    fn bind(&self, other: Pointer<Fid>, flags: u64) -> Result {
        fn fill<T>(place: &mut Option<T>, value: T) -> Result {
            match place {
                Some(_) => Err(refuse(libc::EINVAL, "the endpoint has such an object already")),
                None => Ok(_ = place.insert(value)),
            }
        }
        let bound = &mut *self.bound.lock();
        if self.enabled.get().is_some() {
            Err(refuse(EOPBADSTATE, "nothing can be bound to an endpoint that is enabled"))
        } else if let Some(vector) = other.object::<Vector>() {
            self.domain.check_same(&vector.domain)?;
            fill(&mut bound.vector, vector.hold())
        } else if let Some(queue) = other.object::<Queue>() {
            self.domain.check_same(&queue.domain)?;
            let mut sides = bound.queues.iter_mut().zip([SEND, RECV]).filter(|(_, side)| flags & side != 0);
            sides.try_for_each(|(place, _)| fill(place, (queue.hold(), flags & SELECTIVE_COMPLETION != 0)))
        } else if let Some(counter) = other.object::<Counter>() {
            self.domain.check_same(&counter.domain)?;
            let mut places =
                bound.counters.iter_mut().zip(COUNTED).filter(|(_, counted)| flags & counted != 0);
            places.try_for_each(|(place, _)| fill(place, counter.hold()))
        } else {
            other.object::<Events>().map(drop).ok_or(INVALID)
        }
    }

    fn control(this: &Object<Self>, command: c_int, argument: Pointer<c_void>) -> Result {
        let given = argument.cast::<u64>();
        match command {
            ENABLE => this.enable(),
            GETOPSFLAG => given.set(this.default_flags(*given.get()?)?.load(Relaxed)),
            SETOPSFLAG => this.set_default_flags(*given.get()?),
            ALIAS => {
                let (&Alias { out, flags }, enabled) = (argument.cast().get()?, this.enabled()?);
                let alias = Endpoint {
                    domain: this.domain.hold(),
                    enabled: Enabled { vector: enabled.vector.hold(), ..*enabled }.into(),
                    transmit_flags: this.transmit_flags.load(Relaxed).into(),
                    receive_flags: this.receive_flags.load(Relaxed).into(),
                    min_multi_receive: this.min_multi_receive.load(Relaxed).into(),
                    bound: Mutex::default(),
                    original: Some(this.hold()),
                    ..**this
                };
                alias.set_default_flags(flags)?;
                alias.publish(this.context(), out)
            }
            _ => Err(UNSUPPORTED),
        }
    }
}

impl Endpoint {
    #[inline(always)]
    pub fn enabled(&self) -> Result<&Enabled> {
        self.enabled.get().ok_or(Code(EOPBADSTATE))
    }

    /// Those of the one side that `flags` names.
    fn default_flags(&self, flags: u64) -> Result<&AtomicU64> {
        match flags & (SEND | RECV) {
            SEND => Ok(&self.transmit_flags),
            RECV => Ok(&self.receive_flags),
            _ => Err(refuse(libc::EINVAL, "flags are either FI_TRANSMIT's or FI_RECV's")),
        }
    }

    fn set_default_flags(&self, flags: u64) -> Result {
        self.default_flags(flags).map(|place| place.store(flags & !(SEND | RECV), Relaxed))
    }

    fn enable(&self) -> Result {
        let bound = self.bound.lock();
        if self.enabled.get().is_some() {
            return Ok(());
        }
        let vector = bound.vector.as_ref().ok_or(Code(ENOAV))?;
        let [transmit, receive] = bound.queues.each_ref().map(|queue| Side {
            queue: queue.as_ref().map_or(raw::Queue::NONE, |(queue, _)| queue.handle),
            forced_flags: if matches!(queue, Some((_, false))) { COMPLETION } else { 0 },
        });
        let [counters @ .., reads, writes] =
            bound.counters.each_ref().map(|it| it.as_ref().map(|it| it.handle));
        self.domain.worker.bind(self.number, Binding { queue: receive.queue, writes, reads })?;
        self.domain.vectors.lock().insert(self.number, vector.hold());
        self.enabled.get_or_init(|| Enabled { vector: vector.hold(), transmit, receive, counters });
        Ok(())
    }

    fn publish(self, context: u64, out: Pointer<Pointer<Object<Self>>>) -> Result {
        let naming = table![
            unsupported,
            name,
            unsupported,
            unsupported,
            unsupported,
            unsupported,
            unsupported,
            unsupported,
            unsupported
        ];
        let collectives = table![
            unsupported,
            unsupported,
            unsupported,
            unsupported,
            unsupported,
            unsupported,
            unsupported,
            unsupported,
            unsupported,
            unsupported,
            unsupported
        ];
        let (untagged, tagged) = messages::calls();
        let words = [options::calls(), naming, untagged, rma::calls(), tagged, atomics::calls(), collectives];
        Object::open(self, &words, context, out)
    }
}

pub extern "C" fn open(
    domain: &Object<Domain>,
    info: Pointer<Info>,
    out: Pointer<Pointer<Object<Endpoint>>>,
    context: u64,
) -> isize {
    status(|| {
        out.set(Pointer::default())?;
        let (info, id) = (info.get()?, domain.worker.node().id());
        let (transmit, receive) = (info.tx_attr.get().ok(), info.rx_attr.get().ok());
        if info.ep_attr.get().is_ok_and(|it| !matches!(it.kind, 0 | EP_RDM)) {
            return Err(refuse(libc::EINVAL, "the only kind of endpoint is FI_EP_RDM"));
        } else if let Some(port) =
            info.source().map(|it| it.port()).filter(|&port| port != 0 && port != id.port)
        {
            let reason =
                format_args!("the port {port} is taken, or the domain was opened for another: it is {id}");
            return Err(refuse(libc::EADDRINUSE, reason));
        }
        let endpoint = Endpoint {
            domain: domain.hold(),
            number: domain.worker.open_endpoint()?,
            enabled: OnceLock::new(),
            transmit_flags: transmit.map_or(0, |it| it.op_flags).into(),
            receive_flags: receive.map_or(0, |it| it.op_flags).into(),
            min_multi_receive: options::MIN_MULTI_RECEIVE.into(),
            is_directed: info.caps & DIRECTED_RECV != 0,
            bound: Mutex::default(),
            original: None,
        };
        endpoint.publish(context, out)
    })
}

extern "C" fn name(endpoint: &Object<Endpoint>, into: Pointer<u8>, room: Pointer<usize>) -> isize {
    status(|| {
        let (bytes, &given) =
            (address::encode_endpoint(endpoint.domain.worker.address_of(endpoint.number)), room.get()?);
        into.fill(given, &bytes);
        room.set(bytes.len())?;
        if given < bytes.len() { Err(Code(ETOOSMALL)) } else { Ok(()) }
    })
}
