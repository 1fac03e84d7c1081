//! What a link has sent that may have to be sent again, if its queue pair fails.
//!
//! A link numbers its packets. One in a send buffer is kept until its completion. An inline one usually has none,
//! but a sender never has more packets on their way than credits, so a ring of the latest is enough.

use std::collections::VecDeque;

use portcullis_verbs::SendRequest;

use super::credits::WIDEST_WINDOW;

/// The longest packet that is posted inline.
pub(super) const LONGEST_INLINE: usize = 255;

const KEPT: u64 = WIDEST_WINDOW as u64;

#[derive(Clone, Copy)]
#[repr(C)]
struct Inline {
    bytes: [u8; LONGEST_INLINE],
    /// 0 if the packet is in a send buffer.
    length: u8,
}

/// A request of one-sided work.
pub(super) struct Entry {
    pub number: u64,
    /// How many packets went ahead of it.
    pub packets: u64,
    pub request: SendRequest,
}

pub(super) struct Journal {
    /// The number of the next packet.
    pub packets: u64,
    latest: Box<[Inline; KEPT as usize]>,
    /// Oldest first, with the data of those that are inline.
    work: VecDeque<Entry>,
    data: VecDeque<u8>,
    /// How many requests must be retired before no atomic is in flight that has no entry.
    pub lone_atomics: u64,
}

impl Journal {
    pub(super) fn new() -> Self {
        let latest = Box::new([Inline { bytes: [0; _], length: 0 }; _]);
        Self { packets: 0, latest, work: VecDeque::new(), data: VecDeque::new(), lone_atomics: 0 }
    }

    /// Numbers a packet, and returns the place of its `inline` bytes.
    #[inline(always)]
    pub(super) fn add_packet(&mut self, inline: u8) -> &mut [u8] {
        let place = &mut self.latest[(self.packets % KEPT) as usize];
        (self.packets, place.length) = (self.packets + 1, inline);
        &mut place.bytes[..inline.into()]
    }

    /// The numbers of the packets that may not have arrived, of those from `first` on.
    pub(super) fn doubtful(&self, first: u64) -> std::ops::Range<u64> {
        self.packets.saturating_sub(KEPT).max(first)..self.packets
    }

    /// One of those, if it was inline.
    pub(super) fn inline(&self, packet: u64) -> Option<&[u8]> {
        let Inline { bytes, length } = &self.latest[(packet % KEPT) as usize];
        Some(&bytes[..usize::from(*length)]).filter(|bytes| !bytes.is_empty())
    }

    /// Notes the request of this `number`, and forgets those that are `retired`.
    ///
    /// # Safety
    ///
    /// If it is inline, its bytes must be readable.
    pub(super) unsafe fn add_work(&mut self, request: SendRequest, number: u64, retired: u64) {
        self.forget(retired);
        if request.inline && request.local.length > 0 {
            let start = std::ptr::with_exposed_provenance::<u8>(request.local.address as usize);
            // SAFETY: the caller's promise.
            self.data.extend(unsafe { std::slice::from_raw_parts(start, request.local.length as usize) });
        }
        self.work.push_back(Entry { number, packets: self.packets, request });
    }

    fn forget(&mut self, retired: u64) {
        while let Some(Entry { request, .. }) = self.work.pop_front_if(|entry| entry.number < retired) {
            self.data.drain(..inline_length(&request));
        }
    }

    pub(super) fn has_work(&self, retired: u64) -> bool {
        self.work.back().is_some_and(|entry| entry.number >= retired)
    }

    /// Takes the oldest request that is not `retired`, with its inline data.
    pub(super) fn take_work(&mut self, retired: u64) -> Option<(Entry, Box<[u8]>)> {
        self.forget(retired);
        let entry = self.work.pop_front()?;
        let data = self.data.drain(..inline_length(&entry.request)).collect();
        Some((entry, data))
    }
}

fn inline_length(request: &SendRequest) -> usize {
    if request.inline { request.local.length as usize } else { 0 }
}
