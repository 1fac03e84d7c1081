//! Domains. Each is a worker, and those of one process share a context.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;
use portcullis::endpoint::raw;
use portcullis::{ErrorKind, ProcessId};
use rustc_hash::FxHashMap;

use crate::abi::Info;
use crate::constants::*;
use crate::events::Events;
use crate::fabric::Fabric;
use crate::object::{
    Class, Code, Fid, Held, INVALID, Object, Pointer, Result, UNSUPPORTED, status, table, unsupported,
};
use crate::vector::{self, Vector};
use crate::{atomics, counter, deferred, endpoint, info, memory, queue};

/// The open domains that asked for no certain host. A later one opens its worker beside one of them.
static OPEN: Mutex<Vec<(ProcessId, raw::Domain)>> = Mutex::new(Vec::new());

pub struct Domain {
    pub worker: raw::Domain,
    pub fabric: Held<Fabric>,
    /// The `FI_MR_…` bits that it was opened with.
    pub memory_mode: c_int,
    pub last_key: AtomicU64,
    /// The address vector of each endpoint, by its number.
    pub vectors: Mutex<FxHashMap<u16, Held<Vector>>>,
}

impl Class for Domain {
    const CLASS: usize = 2;

    fn close(&self) {
        OPEN.lock().retain(|(id, _)| *id != self.worker.node().id());
    }

    fn bind(&self, other: Pointer<Fid>, flags: u64) -> Result {
        other.object::<Events>().ok_or(INVALID)?;
        if flags & REG_MR == 0 { Ok(()) } else { Err(UNSUPPORTED) }
    }

    fn control(this: &Object<Self>, command: c_int, argument: Pointer<c_void>) -> Result {
        deferred::control(this, command, argument.cast())
    }
}

fn open_worker(info: &Info) -> Result<raw::Domain> {
    let (settings, source) = (info::settings()?, info.source());
    let host = source.map(|source| source.ip()).filter(|host| !host.is_unspecified());
    let port = source.map_or(0, |source| source.port());
    let mut open = OPEN.lock();
    let beside =
        open.last().filter(|_| host.is_none() && port == 0).and_then(|(_, other)| other.beside().ok());
    let worker = beside.map_or_else(|| raw::Domain::open(settings, host, port), Ok).or_else(|cause| {
        match cause.kind() {
            // A port is an endpoint's. A program may open several domains with one `fi_info`, and their endpoints with others.
            ErrorKind::InUse => raw::Domain::open(settings, host, 0),
            _ => Err(cause),
        }
    });
    let worker =
        worker.inspect_err(|cause| eprintln!("portcullis: fi_domain: {cause}")).map_err(Code::from)?;
    if host.is_none() {
        open.push((worker.node().id(), worker.clone()));
    }
    Ok(worker)
}

pub extern "C" fn open(
    fabric: &Object<Fabric>,
    info: Pointer<Info>,
    out: Pointer<Pointer<Object<Domain>>>,
    context: u64,
) -> isize {
    status(|| {
        out.set(Pointer::default())?;
        let memory_mode = match info.get()?.domain_attr.get().map_or(0, |attributes| attributes.mr_mode) {
            MR_BASIC => MR_VIRT_ADDR | MR_PROV_KEY,
            mode => mode,
        };
        let (worker, fabric) = (open_worker(info.get()?)?, fabric.hold());
        let domain =
            Domain { worker, fabric, memory_mode, last_key: AtomicU64::new(0), vectors: Mutex::default() };
        let calls = table![
            vector::open,
            queue::open,
            endpoint::open,
            unsupported,
            counter::open,
            unsupported,
            unsupported,
            unsupported,
            atomics::query,
            unsupported,
        ];
        let memory = table![memory::register, memory::register_pieces, memory::register_with];
        Object::open(domain, &[calls, memory], context, out)
    })
}

impl Domain {
    /// Fails unless an object that belongs to `other` can work with those of this domain.
    pub fn check_same(&self, other: &Self) -> Result {
        if std::ptr::eq(self, other) { Ok(()) } else { Err(Code(EDOMAIN)) }
    }
}
