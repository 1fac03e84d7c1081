//! List entries and match entries. To the worker, both are a [`MatchEntry`].

use std::ffi::{c_int, c_void};
use std::net::Ipv4Addr;

use portcullis::portals::{EntryHandle, EntryOptions, Interface, List, MatchEntry, Source};
use portcullis::{ErrorKind, ProcessId, Rank};

use crate::abi::*;
use crate::counters::optional_counter;
use crate::interfaces::portal;
use crate::library::{on_interface, on_object};
use crate::memory::buffer;
use crate::pointers::{In, Out};
use crate::refusal::{Outcome, check_options, invalid};

/// What differs between the two kinds of entry.
trait Entry: Copy {
    const IS_MATCHING: bool;
    const OPTIONS: u32;
    fn widen(&self) -> PtlMe;
}

impl Entry for PtlMe {
    const IS_MATCHING: bool = true;
    const OPTIONS: u32 = PTL_ME_APPEND_OPTIONS_MASK;

    #[inline]
    fn widen(&self) -> PtlMe {
        *self
    }
}

impl Entry for PtlLe {
    const IS_MATCHING: bool = false;
    const OPTIONS: u32 = PTL_LE_APPEND_OPTIONS_MASK;

    #[inline]
    fn widen(&self) -> PtlMe {
        let (&Self { start, length, ct_handle, uid, options }, match_id) =
            (self, PtlProcess { nid: 0, pid: 0 });
        PtlMe { start, length, ct_handle, uid, options, match_id, match_bits: 0, ignore_bits: 0, min_free: 0 }
    }
}

#[inline]
fn check_kind<E: Entry>(interface: &Interface) -> Outcome<()> {
    match interface.kind().is_matching() {
        matching if matching == E::IS_MATCHING => Ok(()),
        true => Err(invalid!("a matching interface has match entries, not list entries")),
        false => Err(invalid!("a non-matching interface has list entries, not match entries")),
    }
}

#[inline]
fn source(PtlProcess { nid, pid }: PtlProcess, is_logical: bool) -> Source {
    // No process has the highest port, so a pid that is out of range matches nobody.
    let (host, port) = (Ipv4Addr::from_bits(nid), pid.try_into().unwrap_or(u16::MAX));
    match (nid, pid) {
        (PTL_RANK_ANY, _) if is_logical => Source::Any,
        (rank, _) if is_logical => Source::Rank(Rank(rank)),
        (PTL_NID_ANY, PTL_PID_ANY) => Source::Any,
        (PTL_NID_ANY, _) => Source::Port(port),
        (_, PTL_PID_ANY) => Source::Host(host),
        _ => Source::Process(ProcessId { host, port }),
    }
}

/// All but the list.
#[inline(always)]
fn translate<E: Entry>(interface: &Interface, given: &PtlMe, user_ptr: *mut c_void) -> Outcome<MatchEntry> {
    check_kind::<E>(interface)?;
    let options = check_options(given.options, E::OPTIONS)?;
    let mut entry = MatchEntry::default();
    entry.buffer = buffer(interface, given.start, given.length, options)?;
    entry.options = EntryOptions::from_bits_retain(options & !PTL_IOVEC);
    (entry.match_bits, entry.ignore_bits, entry.min_free) =
        (given.match_bits, given.ignore_bits, given.min_free);
    entry.source = source(given.match_id, interface.kind().is_logical());
    entry.user = Some(given.uid).filter(|&uid| uid != PTL_UID_ANY);
    entry.counter = optional_counter(given.ct_handle);
    // Sandia OpenSHMEM gives the invalid handle to entries that take operations and count none.
    if given.ct_handle == PTL_INVALID_HANDLE
        && entry.options.intersects(EntryOptions::PUT | EntryOptions::GET)
        && !entry.options.intersects(EntryOptions::COUNT_OPERATIONS | EntryOptions::COUNT_OVERFLOWS)
    {
        entry.counter = None;
    }
    entry.context = user_ptr.addr() as u64;
    Ok(entry)
}

#[inline(always)]
fn append<E: Entry>(
    interface: &Interface,
    index: u32,
    given: In<E>,
    list: u8,
    user_ptr: *mut c_void,
    handle: Out<Handle>,
) -> Outcome {
    let place = handle.place("the entry's handle")?;
    let mut entry = translate::<E>(interface, &given.get("the entry")?.widen(), user_ptr)?;
    entry.list = match list {
        PTL_PRIORITY_LIST => List::Priority,
        PTL_OVERFLOW_LIST => List::Overflow,
        _ => return Err(invalid!("there is no list {}", { list })),
    };
    place.set(interface.append(portal(index)?, entry)?.to_bits());
    Ok(PTL_OK)
}

fn search<E: Entry>(
    interface: &Interface,
    index: u32,
    given: In<E>,
    operation: u8,
    user_ptr: *mut c_void,
) -> Outcome {
    let mut given = given.get("the entry")?.widen();
    // A search touches no memory, so it need not name any.
    if given.start.is_null() {
        (given.start, given.options) = (std::ptr::dangling_mut(), given.options & !PTL_IOVEC);
    }
    let entry = translate::<E>(interface, &given, user_ptr)?;
    match operation {
        PTL_SEARCH_ONLY => interface.search(portal(index)?, entry)?,
        PTL_SEARCH_DELETE => interface.search_and_claim(portal(index)?, entry)?,
        _ => return Err(invalid!("there is no search operation {operation}")),
    }
    Ok(PTL_OK)
}

fn unlink<E: Entry>(interface: &Interface, handle: Handle) -> Outcome {
    check_kind::<E>(interface)?;
    let entry = EntryHandle::from_bits(handle);
    match interface.unlink(entry) {
        // Sandia's library leaves such an entry for the program to unlink, and programs do.
        Err(cause) if cause.kind() == ErrorKind::StaleHandle && interface.take_filled_at_once(entry) => {
            Ok(PTL_OK)
        }
        unlinked => Ok(unlinked.map(|()| PTL_OK)?),
    }
}

#[unsafe(no_mangle)]
extern "C" fn PtlLEAppend(
    ni_handle: Handle,
    pt_index: u32,
    le: In<PtlLe>,
    ptl_list: u8,
    user_ptr: *mut c_void,
    le_handle: Out<Handle>,
) -> c_int {
    on_interface("PtlLEAppend", ni_handle, |open| {
        append(&open.interface, pt_index, le, ptl_list, user_ptr, le_handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn PtlMEAppend(
    ni_handle: Handle,
    pt_index: u32,
    me: In<PtlMe>,
    ptl_list: u8,
    user_ptr: *mut c_void,
    me_handle: Out<Handle>,
) -> c_int {
    on_interface("PtlMEAppend", ni_handle, |open| {
        append(&open.interface, pt_index, me, ptl_list, user_ptr, me_handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn PtlLESearch(
    ni_handle: Handle,
    pt_index: u32,
    le: In<PtlLe>,
    search_op: u8,
    user_ptr: *mut c_void,
) -> c_int {
    on_interface("PtlLESearch", ni_handle, |open| search(&open.interface, pt_index, le, search_op, user_ptr))
}

#[unsafe(no_mangle)]
extern "C" fn PtlMESearch(
    ni_handle: Handle,
    pt_index: u32,
    me: In<PtlMe>,
    search_op: u8,
    user_ptr: *mut c_void,
) -> c_int {
    on_interface("PtlMESearch", ni_handle, |open| search(&open.interface, pt_index, me, search_op, user_ptr))
}

#[unsafe(no_mangle)]
extern "C" fn PtlLEUnlink(le_handle: Handle) -> c_int {
    on_object("PtlLEUnlink", le_handle, |interface| unlink::<PtlLe>(interface, le_handle))
}

#[unsafe(no_mangle)]
extern "C" fn PtlMEUnlink(me_handle: Handle) -> c_int {
    on_object("PtlMEUnlink", me_handle, |interface| unlink::<PtlMe>(interface, me_handle))
}
