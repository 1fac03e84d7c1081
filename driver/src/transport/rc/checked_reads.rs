//! Reads on [soft-RoCE](super::soft_roce) between hosts, where one can succeed with no data.
//!
//! That happens whenever its target's kernel finds no room for the reply in its own queue, and when a repeated
//! acknowledgement passes for the reply. So each read lands in a send buffer that has been marked, and is copied to its
//! place if the mark is gone. The place itself cannot be marked: a program may watch it, and must find it old or new.
//! If the mark is still there, the link is made again, which repeats the read.
//!
//! A few bytes may well equal their mark. So a read that is shorter than a whole mark is made twice, under two marks.

use std::collections::VecDeque;

use portcullis_verbs::{LocalSlice, Operation, SendRequest};

use super::Link;
use super::pool::{Pool, Slot};
use super::sending::SEND_BUFFERS;
use super::soft_roce::mark_of;

const MARK: usize = size_of::<u64>();

/// Soft-RoCE has no more in flight at once.
const MOST_POSTED: usize = 16;

struct Posted {
    number: u64,
    slot: Slot,
    target: LocalSlice,
    /// Whether the next request is the same read.
    is_first_of_two: bool,
}

#[derive(Default)]
pub(super) struct CheckedReads {
    posted: VecDeque<Posted>,
    /// A buffer of the link's own. The pool's may all be held by requests that wait behind a read.
    spare: Option<Slot>,
    /// The number of the latest request that is the second of two, and of the latest whose first has brought the data.
    second: Option<u64>,
    needless: Option<u64>,
}

impl CheckedReads {
    /// It leaves the pool's last buffer for frames.
    pub(super) fn new(sends: &mut Pool) -> Self {
        let has_plenty = sends.available() > 1 || sends.grow().is_ok();
        Self { spare: has_plenty.then(|| sends.take()).flatten(), ..Self::default() }
    }

    /// Gives the reads among `requests` their buffers, and says how many requests may be posted now, of the first
    /// `count`. They are numbered from `first`. `None` means that no buffer is to be had, nor waited for.
    pub(super) fn divert(
        &mut self,
        (requests, count): (&mut [SendRequest], usize),
        first: u64,
        sends: &mut Pool,
    ) -> Option<usize> {
        for (place, number) in (0..count).zip(first..) {
            let SendRequest { operation, local: target, .. } = requests[place];
            if !matches!(operation, Operation::Read(_)) || target.length == 0 {
                continue;
            } else if self.posted.len() == MOST_POSTED {
                return Some(place);
            }
            let may_grow = sends.len() < SEND_BUFFERS || self.posted.is_empty();
            let free = self.spare.take().or_else(|| sends.take());
            let Some(slot) = free.or_else(|| may_grow.then(|| sends.grow_and_take())?) else {
                return Some(place).filter(|_| !self.posted.is_empty());
            };
            // SAFETY: the buffer was free, so no request names it.
            let buffer = unsafe { sends.bytes(slot) };
            buffer[..MARK].copy_from_slice(&mark_of(number).to_le_bytes());
            let is_first_of_two = (target.length as usize) < MARK
                && self.second != Some(number)
                && requests
                    .get(place + 1)
                    .is_some_and(|next| (next.operation, next.local) == (operation, target));
            if is_first_of_two {
                self.second = Some(number + 1);
            }
            requests[place].local = LocalSlice { length: target.length, ..sends.slice(slot) };
            self.posted.push_back(Posted { number, slot, target, is_first_of_two });
        }
        Some(count)
    }

    /// The request of this `number` has succeeded. If it is a read, its data goes to its place. `false` means that it has none.
    pub(super) fn deliver(&mut self, number: u64, sends: &mut Pool) -> bool {
        let Some(read) = self.posted.pop_front_if(|read| read.number == number) else { return true };
        // SAFETY: the read has completed.
        let data = &unsafe { sends.bytes(read.slot) }[..read.target.length as usize];
        let has_come = !mark_of(number).to_le_bytes().starts_with(&data[..data.len().min(MARK)]);
        if has_come {
            let place = std::ptr::with_exposed_provenance_mut::<u8>(read.target.address as usize);
            // SAFETY: the link holds a read's memory until the read is retired, and no reference points into it.
            unsafe { place.copy_from_nonoverlapping(data.as_ptr(), data.len()) };
        }
        if let Some(surplus) = self.spare.replace(read.slot) {
            sends.give_back(surplus);
        }
        if has_come && read.is_first_of_two {
            self.needless = Some(number + 1);
        }
        has_come || read.is_first_of_two || self.needless == Some(number)
    }

    /// Its buffers, some of which the adapter may still write.
    pub(super) fn slots(&self) -> impl Iterator<Item = Slot> {
        self.posted.iter().map(|read| read.slot).chain(self.spare)
    }
}

impl Link {
    /// The offset and the length of each request that moves `length` bytes, at most `longest` at a time.
    pub(super) fn cut(
        &self,
        operation: Operation,
        length: usize,
        longest: usize,
    ) -> impl Iterator<Item = (usize, usize)> + use<> {
        let is_checked = self.watchdog.is_some() && matches!(operation, Operation::Read(_));
        let again = is_checked
            .then(|| length % longest)
            .filter(|rest| (1..MARK).contains(rest))
            .map(|rest| length - rest);
        (0..length.max(1))
            .step_by(longest)
            .chain(again)
            .map(move |offset| (offset, longest.min(length - offset)))
    }
}
