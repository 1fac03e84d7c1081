//! Regions, their keys, and the only code that touches simulated users' memory.

use std::io;
use std::ops::Range;
use std::ptr;

use super::state::{Id, State, refusal};
use super::{Costs, Rule};
use crate::{Access, Keys, Registration};

const PAGE: u64 = 4096;

/// Asking whether memory is still mapped is a system call, so it is left out for anything as short as a packet.
const CHECKED_FROM: u32 = 9 << 10;

pub(super) struct Region {
    device: usize,
    domain: Id,
    range: Range<u64>,
    access: Access,
    /// Outstanding requests that name it as their local memory, and windows that are bound to it.
    pub users: u32,
    is_stale: bool,
}

impl Region {
    pub fn allows(&self, access: Access, range: &Range<u64>) -> bool {
        self.access.contains(access) && self.range.start <= range.start && range.end <= self.range.end
    }
}

/// Memory of another device, and the writes to it that are not yet visible.
pub(super) struct DeviceRange {
    pub range: Range<u64>,
    pub hidden: Vec<(u64, Vec<u8>)>,
}

/// The two keys of a region differ, so that one cannot pass for the other.
#[derive(Clone, Copy, Debug)]
pub(super) enum Key {
    Local(u32),
    Remote(u32),
}

impl Key {
    pub fn region(self) -> Option<Id> {
        match self {
            Self::Local(key) => (key & 1 == 0).then_some(key >> 1),
            Self::Remote(key) => (key & 1 == 1).then_some(key >> 1),
        }
    }
}

/// What a request wants of some memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct Claim {
    pub key: Key,
    pub address: u64,
    pub length: u32,
    pub access: Access,
}

pub(super) fn whole_pages(bytes: u64) -> u64 {
    bytes.next_multiple_of(PAGE)
}

fn pinned_by(range: &Range<u64>) -> u64 {
    whole_pages(range.end - range.start / PAGE * PAGE)
}

fn pointer(address: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}

/// Unlike real pinning this faults no page in, so thousands of devices' idle buffers cost nothing.
fn is_mapped(range: &Range<u64>) -> bool {
    // SAFETY: `sysconf` has no precondition, and an asynchronous `msync` only looks the range up.
    unsafe {
        let start = range.start & !(libc::sysconf(libc::_SC_PAGESIZE) as u64 - 1);
        libc::msync(pointer(start).cast(), (range.end - start) as usize, libc::MS_ASYNC) == 0
    }
}

fn is_read_only(address: u64) -> bool {
    let byte = libc::iovec { iov_base: pointer(address).cast(), iov_len: 1 };
    // SAFETY: the kernel copies one byte onto itself, or reports that it cannot.
    let copied = unsafe { libc::process_vm_writev(libc::getpid(), &byte, 1, &byte, 1, 0) };
    copied < 0 && io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT)
}

impl State {
    pub fn register(
        &mut self,
        device: usize,
        domain: Id,
        memory: &Registration<'_>,
    ) -> io::Result<(Id, Keys)> {
        let Registration { address, length, access, .. } = *memory;
        let range = address..address.checked_add(length as u64).ok_or_else(|| refusal(libc::EINVAL))?;
        let writable = access.contains(Access::LOCAL_WRITE);
        if length == 0 || !writable && access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC) {
            return Err(refusal(libc::EINVAL));
        }
        if !is_mapped(&range) || writable && is_read_only(address) {
            return Err(refusal(libc::EFAULT));
        }
        self.devices[device].pin(pinned_by(&range))?;
        self.devices[device].counts.registrations += 1;
        let Costs { registration_microseconds: each, registration_nanoseconds_per_byte: per_byte, .. } =
            self.costs;
        self.charge(each * 1e3 + per_byte * length as f64);
        let id = self.new_id();
        self.regions.insert(id, Region { device, domain, range, access, users: 0, is_stale: false });
        Ok((id, Keys { local: id << 1, remote: id << 1 | 1 }))
    }

    pub fn deregister(&mut self, id: Id) {
        let Region { device, range, users, .. } = self.regions.remove(&id).expect("a live region");
        self.devices[device].unpin(pinned_by(&range));
        self.land_relaxed(device);
        if users > 0 {
            let length = range.end - range.start;
            let detail =
                format!("a region of {length} bytes was deregistered under {users} requests or windows");
            self.violate(device, Rule::RegionInUse, detail);
        }
    }

    pub fn replace_pages(&mut self, range: Range<u64>) {
        for region in self.regions.values_mut() {
            region.is_stale |= region.range.start < range.end && range.start < region.range.end;
        }
    }

    /// Whether `claim` is good on `queue_pair`. If it is not, that is a violation by `culprit`.
    pub fn admits(&mut self, queue_pair: Id, claim: Claim, culprit: usize) -> bool {
        let Claim { key, address, length, access } = self.through_window(queue_pair, claim);
        let domain = self.queue_pairs[&queue_pair].domain;
        let fault = match key.region().and_then(|id| self.regions.get(&id)) {
            _ if length == 0 => return true,
            None => "names no region",
            Some(region) if region.domain != domain => "belongs to another protection domain",
            Some(region) if !region.access.contains(access) => "does not grant that",
            Some(Region { range, .. })
                if address < range.start || address.saturating_add(length.into()) > range.end =>
            {
                "does not cover them"
            }
            Some(region)
                if region.is_stale
                    || length >= CHECKED_FROM && !is_mapped(&(address..address + u64::from(length))) =>
            {
                let (device, detail) =
                    (region.device, format!("the pages of {length} bytes under {key:?} are gone"));
                self.violate(device, Rule::StaleRegion, detail);
                return false;
            }
            Some(_) => return true,
        };
        let detail = format!("{length} bytes were wanted with {access:?}, but the key {key:?} {fault}");
        self.violate(culprit, Rule::UnregisteredMemory, detail);
        false
    }

    /// Reads as `device` does: a read of device memory pushes all earlier writes ahead of it.
    ///
    /// # Safety
    ///
    /// The memory must be readable.
    pub unsafe fn load(&mut self, device: usize, address: u64, length: usize) -> Vec<u8> {
        if length == 0 {
            return Vec::new();
        }
        self.land_relaxed(device);
        let ranges = &mut self.devices[device].device_memory;
        if ranges.iter().any(|memory| memory.range.contains(&address)) {
            for (address, bytes) in ranges.iter_mut().flat_map(|memory| memory.hidden.drain(..)) {
                // SAFETY: whoever marked the range keeps it valid.
                unsafe { ptr::copy(bytes.as_ptr(), pointer(address), bytes.len()) };
            }
        }
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(pointer(address), length) }.to_vec()
    }

    /// Writes as `device` does.
    ///
    /// # Safety
    ///
    /// The memory must be writable, and no reference may point into it.
    pub unsafe fn store(&mut self, device: usize, address: u64, bytes: Vec<u8>) {
        let end = address + bytes.len() as u64;
        let mut ranges = self.devices[device].device_memory.iter_mut();
        match ranges.find(|memory| memory.range.start <= address && end <= memory.range.end) {
            _ if bytes.is_empty() => {}
            Some(memory) => memory.hidden.push((address, bytes)),
            // SAFETY: the caller's promise.
            None => unsafe { ptr::copy(bytes.as_ptr(), pointer(address), bytes.len()) },
        }
    }

    /// As [`Self::store`], unless the region of `key` has relaxed ordering, and the write is held back.
    ///
    /// # Safety
    ///
    /// As for [`Self::store`], until the region is deregistered or the device's next completion.
    pub unsafe fn store_through(&mut self, (device, key): (usize, Key), address: u64, bytes: Vec<u8>) {
        match key.region().and_then(|id| self.regions.get(&id)) {
            Some(region) if region.access.contains(Access::RELAXED_ORDERING) => {
                self.devices[device].relaxed.push((address, bytes))
            }
            // SAFETY: the caller's promise.
            _ => unsafe { self.store(device, address, bytes) },
        }
    }

    /// Lands the writes that were held back, in any order. Those of a dead process are lost.
    pub fn land_relaxed(&mut self, device: usize) {
        let mut writes = std::mem::take(&mut self.devices[device].relaxed);
        self.random.shuffle(&mut writes);
        for (address, bytes) in writes {
            if !self.devices[device].dead {
                // SAFETY: the promise that `store_through` was given.
                unsafe { self.store(device, address, bytes) };
            }
        }
    }

    /// Cuts a message for `target` into pieces at word boundaries, in the order in which they land.
    pub fn cut(&mut self, target: u64, length: u32) -> Vec<Range<u32>> {
        let (mut pieces, mut start) = (Vec::new(), 0);
        for _ in 0..if self.costs.is_steady { 0 } else { self.random.u32(..4) } {
            let boundary =
                (target.wrapping_add(self.random.u32(start..=length).into()) & !7).wrapping_sub(target);
            if u64::from(start) < boundary && boundary < length.into() {
                pieces.push(start..boundary as u32);
                start = boundary as u32;
            }
        }
        pieces.push(start..length);
        self.random.shuffle(&mut pieces);
        pieces
    }
}
