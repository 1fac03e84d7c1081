//! Registered buffers for packets, pinned a few at a time as they are needed.

use std::mem::MaybeUninit;
use std::slice;
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};
use portcullis_topology::Locality;
use portcullis_verbs::{Access, AnyAdapter, LocalSlice, Region, Registration};

use super::packet::PACKET;
use crate::memory::Registrar;
use crate::{Error, Result};

const SLOTS_PER_CHUNK: usize = 16;

/// One buffer of a pool. Whoever has taken it is the only one to use it.
pub(super) type Slot = u32;

struct Chunk {
    _region: Region<AnyAdapter>,
    pages: MmapRaw,
}

pub(super) struct Pool {
    slots: Vec<LocalSlice>,
    free: Vec<Slot>,
    chunks: Vec<Chunk>,
    registrar: Arc<Registrar>,
    locality: Option<Locality>,
}

impl Pool {
    pub(super) fn new(registrar: &Arc<Registrar>, locality: Option<Locality>) -> Result<Self> {
        let registrar = Arc::clone(registrar);
        let mut pool = Self { slots: Vec::new(), free: Vec::new(), chunks: Vec::new(), registrar, locality };
        pool.grow().map(|()| pool)
    }

    #[cold]
    pub(super) fn grow(&mut self) -> Result<()> {
        let length = SLOTS_PER_CHUNK * PACKET;
        let pages =
            MmapOptions::new().len(length).map_anon().map_err(Error::system("allocate packet buffers"))?;
        let pages = MmapRaw::from(pages);
        // SAFETY: the pages are new and ours. The chunk drops its region before it unmaps them.
        let region = unsafe {
            if let Some(locality) = &self.locality {
                locality.place(slice::from_raw_parts(pages.as_ptr().cast::<MaybeUninit<u8>>(), length));
            }
            let memory = Registration::new(pages.as_ptr(), length, Access::LOCAL_WRITE);
            self.registrar.making_room(|| Region::new(&self.registrar.domain, &memory))?
        };
        for offset in (0..length).step_by(PACKET) {
            self.free.push(self.slots.len() as Slot);
            self.slots.push(region.slice(pages.as_ptr().wrapping_add(offset), PACKET as u32));
        }
        self.chunks.push(Chunk { _region: region, pages });
        Ok(())
    }

    /// How many buffers it has, free or not.
    pub(super) fn len(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn available(&self) -> usize {
        self.free.len()
    }

    pub(super) fn pinned(&self) -> usize {
        self.chunks.iter().map(|chunk| chunk.pages.len()).sum()
    }

    #[inline]
    pub(super) fn take(&mut self) -> Option<Slot> {
        self.free.pop()
    }

    /// A buffer from a new chunk, unless the system refuses one.
    #[cold]
    pub(super) fn grow_and_take(&mut self) -> Option<Slot> {
        self.grow().ok().and_then(|()| self.take())
    }

    #[inline]
    pub(super) fn give_back(&mut self, slot: Slot) {
        self.free.push(slot);
    }

    /// The whole of a buffer, as a work request names it.
    #[inline]
    pub(super) fn slice(&self, slot: Slot) -> LocalSlice {
        self.slots[slot as usize]
    }

    /// The bytes of a buffer.
    ///
    /// # Safety
    ///
    /// The adapter must have no request outstanding on it.
    #[inline]
    pub(super) unsafe fn bytes(&mut self, slot: Slot) -> &mut [u8; PACKET] {
        // SAFETY: the slot's address is that of a packet's worth of our pages, and the adapter is not using it.
        unsafe { &mut *std::ptr::with_exposed_provenance_mut(self.slice(slot).address as usize) }
    }
}
