//! The ring and its wake-up: frames arrive whole and in order, and neither side sleeps through the other.

use std::cell::OnceCell;
use std::rc::Rc;

use loom::thread::{self, Thread};

use crate::barrier;
use crate::ring::{NARROW_RING, Reader, Ring, Writer};
use crate::sync::{AtomicU64, Flaw, check, read_plainly, write_plainly, yield_now};
use crate::wake::{WAKE_FOR_FRAMES, WAKE_FOR_ROOM, WakeFor};

/// Records are multiples of an eighth of the ring, so only the words around those places matter.
const EIGHTH: usize = NARROW_RING / 8;
const WORD: usize = 8;

/// In eighths. The third pads out the lap and has to wait for room, and the fourth ends at old payload.
const SIZES: [usize; 4] = [3, 3, 3, 1];

/// What the word of an empty frame would be in the second lap.
const LURE: u64 = 0x8000_0001_0001_0000;

/// The offsets in a frame of its first word, and of those where another lap's record may start.
fn places(length: usize) -> impl Iterator<Item = usize> {
    [0].into_iter().chain((EIGHTH - WORD..length).step_by(EIGHTH))
}

struct Side {
    wake_for: WakeFor,
    bell: OnceCell<Thread>,
}

impl Side {
    fn new() -> Self {
        // SAFETY: the flag is an atomic, whose first state is zero.
        Self { wake_for: unsafe { std::mem::zeroed() }, bell: OnceCell::new() }
    }

    fn wake(&self, reason: u32) {
        if self.wake_for.includes(reason, false) && self.wake_for.take() {
            self.bell.get().expect("it has asked to be woken").unpark();
        }
    }

    fn sleep_until(&self, wants_room: bool, mut works: impl FnMut() -> bool) {
        self.bell.get_or_init(thread::current);
        while !works() {
            self.wake_for.ask(wants_room);
            barrier::heavy_in_host();
            if works() {
                return;
            }
            thread::park();
        }
    }
}

struct Link {
    /// The ring's words, and what its reader has consumed.
    memory: Box<([AtomicU64; NARROW_RING / WORD], AtomicU64)>,
    /// The writer's and the reader's, if they sleep. Otherwise they spin, and no fence helps the ring.
    sides: Option<[Side; 2]>,
}

impl Link {
    fn ring(&self) -> Ring<'_> {
        // SAFETY: it is a narrow one.
        unsafe { Ring::new(&self.memory.0, &self.memory.1) }
    }

    fn wait(&self, is_writer: bool, mut works: impl FnMut() -> bool) {
        let Some([writer, reader]) = &self.sides else {
            while !works() {
                yield_now();
            }
            return;
        };
        let (ours, theirs, reason) =
            if is_writer { (writer, reader, WAKE_FOR_FRAMES) } else { (reader, writer, WAKE_FOR_ROOM) };
        ours.sleep_until(is_writer, works);
        theirs.wake(reason);
    }

    fn write_all(&self, sizes: &[usize]) {
        let mut writer = Writer::default();
        for (number, size) in (1..).zip(sizes) {
            let fill = |frame: &mut [u8]| {
                places(frame.len()).for_each(|at| write_plainly(&frame[at], LURE + number))
            };
            self.wait(true, || writer.write(self.ring(), 1, size * EIGHTH - WORD, fill));
        }
    }

    fn read_all(&self, sizes: &[usize]) {
        let mut reader = Reader::default();
        for (number, size) in (1..).zip(sizes) {
            self.wait(false, || {
                let Some((_, frame)) = reader.read(self.ring()).unwrap() else { return false };
                assert_eq!(frame.len(), size * EIGHTH - WORD);
                assert!(places(frame.len()).all(|at| read_plainly(&frame[at]) == LURE + number));
                reader.release(self.ring());
                true
            });
        }
        assert!(!reader.has_record(self.ring()), "old payload passed for a frame");
    }
}

fn pass_frames(flaw: Flaw, sleeps: bool) {
    let (sizes, preemptions) = if sleeps { (&SIZES[..3], 3) } else { (&SIZES[..], 4) };
    check(flaw, preemptions, move || {
        // SAFETY: all zeroes is an empty ring.
        let memory = unsafe { Box::new_zeroed().assume_init() };
        let link = Rc::new(Link { memory, sides: sleeps.then(|| [Side::new(), Side::new()]) });
        // Loom cannot unpark a thread that is joining another, and a bell may ring late.
        let threads = [Link::write_all, Link::read_all].map(|side| {
            let link = Rc::clone(&link);
            thread::spawn(move || side(&link, sizes))
        });
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn frames_arrive_whole_and_in_order_across_the_end_of_a_lap() {
    pass_frames(Flaw::None, false);
}

#[test]
#[should_panic = "Causality violation"]
fn the_ring_needs_its_releases() {
    pass_frames(Flaw::NoRelease, false);
}

#[test]
#[should_panic = "Causality violation"]
fn the_ring_needs_its_acquires() {
    pass_frames(Flaw::NoAcquire, false);
}

#[test]
fn a_sleeper_is_woken_for_frames_and_for_room() {
    pass_frames(Flaw::None, true);
}

#[test]
#[should_panic = "deadlock"]
fn the_wake_up_needs_its_barrier() {
    pass_frames(Flaw::NoLightBarrier, true);
}
