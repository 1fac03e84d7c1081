//! Memory registration. Local memory needs none, so it offers memory to peers, and fills the registration cache early.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use portcullis::ErrorKind;
use portcullis::endpoint::{Access, Key};

use crate::abi::{Piece, Pieces};
use crate::constants::*;
use crate::counter::Counter;
use crate::domain::Domain;
use crate::endpoint::Endpoint;
use crate::object::{Class, Fid, Held, INVALID, Object, Pointer, Result, UNSUPPORTED, refuse, status};

pub struct Region {
    domain: Held<Domain>,
    /// `None` if peers may not reach it.
    key: Option<Key>,
    counter: Mutex<Option<Held<Counter>>>,
}

/// `struct fi_mr_attr`.
#[repr(C)]
pub struct Attributes {
    pieces: Pointer<Piece>,
    count: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    context: u64,
}

type Out = Pointer<Pointer<Object<Region>>>;

impl Class for Region {
    const CLASS: usize = 12;

    fn close(&self) {
        // It fails only in a forked child, which offers nothing.
        let _ = self.key.map(|key| self.domain.worker.withdraw(key));
    }

    fn bind(&self, other: Pointer<Fid>, flags: u64) -> Result {
        let Some(counter) = other.object::<Counter>() else {
            return other.object::<Endpoint>().map(drop).ok_or(INVALID);
        };
        self.domain.check_same(&counter.domain)?;
        if flags != REMOTE_WRITE {
            return Err(refuse(EBADFLAGS, "a region's counter counts FI_REMOTE_WRITE"));
        } else if let Some(key) = self.key {
            self.domain.worker.count_writes(key, counter.handle)?;
        }
        *self.counter.lock() = Some(counter.hold());
        Ok(())
    }

    /// A region is in force from the start, and follows its pages wherever they are mapped.
    fn control(_: &Object<Self>, command: c_int, _: Pointer<c_void>) -> Result {
        if matches!(command, ENABLE | REFRESH) { Ok(()) } else { Err(UNSUPPORTED) }
    }
}

fn open(domain: &Object<Domain>, pieces: &[Piece], attributes: &Attributes, flags: u64, out: Out) -> Result {
    out.set(Pointer::default())?;
    if flags & MR_DMABUF != 0 {
        return Err(refuse(EBADFLAGS, "only the host's own memory can be registered"));
    }
    let (mut access, mode) = (Access::empty(), domain.memory_mode);
    access.set(Access::READ, attributes.access & REMOTE_READ != 0);
    access.set(Access::WRITE, attributes.access & REMOTE_WRITE != 0);
    let key = if mode & MR_PROV_KEY == 0 {
        attributes.requested_key
    } else {
        domain.last_key.fetch_add(1, Relaxed) + 1
    };
    let buffer = Pieces::of(pieces).buffer(1)?;
    domain.worker.prepare(&buffer);
    if !access.is_empty() {
        let base = pieces
            .first()
            .filter(|_| mode & MR_VIRT_ADDR != 0)
            .map_or(attributes.offset, |it| it.start.address());
        let offered = domain.worker.offer(Key(key), buffer, base, access);
        offered.map_err(|cause| {
            if cause.kind() == ErrorKind::InUse { refuse(ENOKEY, cause) } else { cause.into() }
        })?;
    }
    let region = Region {
        domain: domain.hold(),
        key: (!access.is_empty()).then_some(Key(key)),
        counter: Mutex::default(),
    };
    Object::open(region, &[ptr::null(), ptr::without_provenance(key as usize)], attributes.context, out)
}

pub extern "C" fn register(
    domain: &Object<Domain>,
    start: Pointer<u8>,
    length: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    flags: u64,
    out: Out,
    context: u64,
) -> isize {
    let attributes =
        Attributes { pieces: Pointer::default(), count: 1, access, offset, requested_key, context };
    status(|| open(domain, &[Piece { start, length }], &attributes, flags, out))
}

pub extern "C" fn register_pieces(
    domain: &Object<Domain>,
    pieces: Pointer<Piece>,
    count: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    flags: u64,
    out: Out,
    context: u64,
) -> isize {
    register_with(
        domain,
        Some(&Attributes { pieces, count, access, offset, requested_key, context }),
        flags,
        out,
    )
}

pub extern "C" fn register_with(
    domain: &Object<Domain>,
    attributes: Option<&Attributes>,
    flags: u64,
    out: Out,
) -> isize {
    status(|| {
        let attributes = attributes.ok_or(INVALID)?;
        open(domain, attributes.pieces.slice(attributes.count)?, attributes, flags, out)
    })
}
