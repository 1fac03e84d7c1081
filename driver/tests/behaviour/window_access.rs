//! Windows: making and freeing them, and the operations of an epoch.

use portcullis::portals::{Complex, Element, Operation};
use portcullis::window::{Assertions, Epoch, LockKind, Window};
use portcullis::{Buffer, ErrorKind, Job, Rank, Result};

use crate::harness::{SIZES, assert_refused, pattern};

const NONE: Assertions = Assertions::empty();

/// Runs `body` on a window from the allocator, and on one of the caller's memory.
pub fn on_both_kinds(job: &Job, length: usize, body: impl Fn(&Window) -> Result<()>) -> Result<()> {
    let window = Window::allocate(&job.world(), length)?;
    body(&window)?;
    window.free()?;
    let window = Window::over(&job.world(), &Buffer::zeroed(length)?)?;
    body(&window)?;
    window.free()
}

/// Applies each step to one element, and checks the value that it finds.
fn walk<T: Element + PartialEq + std::fmt::Debug>(
    epoch: &Epoch<'_>,
    offset: usize,
    start: T,
    steps: &[(Operation, T, T)],
) -> Result<()> {
    let mut value = start;
    epoch.accumulate(Rank(1), offset, Operation::Swap, &[start])?;
    for &(operation, operand, result) in steps {
        assert_eq!(epoch.fetch_and_op(Rank(1), offset, operation, operand)?, value, "before {operation:?}");
        value = result;
    }
    assert_ne!(value, start);
    assert_eq!(epoch.compare_and_swap(Rank(1), offset, start, start)?, value);
    assert_eq!(epoch.compare_and_swap(Rank(1), offset, value, start)?, value);
    assert_eq!(epoch.compare_and_swap(Rank(1), offset, value, value)?, start);
    Ok(())
}

on_every_fabric! {
    fn puts_and_gets_of_every_size_move_their_bytes_and_no_others(fabric) {
        fabric.run(2, |job| on_both_kinds(job, 600_016, |window| {
            let (us, peer) = (job.rank().0 as usize, Rank(1 - job.rank().0));
            let mut epoch = window.fence(NONE)?;
            for (index, size) in SIZES.into_iter().enumerate() {
                let (ours, theirs) = (pattern(index + us, size), pattern(index + 1 - us, size));
                if us == 0 {
                    epoch.put(peer, 3, &ours)?;
                } else {
                    epoch.put_from(peer, 3, &Buffer::from_slice(&ours)?)?;
                }
                epoch.fence(NONE)?;
                let memory = window.memory().to_vec::<u8>();
                assert!(memory[3..][..size] == theirs && memory[2] == 0 && memory[3 + size] == 0, "{size} bytes");

                let (mut copy, buffer) = (vec![0_u8; size], Buffer::zeroed(size)?);
                epoch.get_into(peer, 3, &buffer)?;
                epoch.get(peer, 3, &mut copy)?;
                epoch.fence(NONE)?;
                assert!(copy == ours && buffer.to_vec::<u8>() == ours, "{size} bytes");
            }
            epoch.close()
        }));
    }

    fn gathered_buffers_are_sources_and_destinations(fabric) {
        fabric.run(2, |job| on_both_kinds(job, 20_000, |window| {
            let data = pattern(job.rank().0 as usize, 20_000);
            let halves = |bytes: &[u8]| Buffer::gather([Buffer::from_slice(&bytes[..9])?, Buffer::from_slice(&bytes[9..])?]);
            let (source, back, peer) = (halves(&data)?, halves(&[0; 20_000])?, Rank(1 - job.rank().0));
            let lock = window.lock(peer, LockKind::Shared, NONE)?;
            lock.put_from(peer, 0, &source)?;
            lock.flush(peer)?;
            lock.get_into(peer, 0, &back)?;
            lock.flush_local(peer)?;
            assert!(back.to_vec::<u8>() == data);
            lock.unlock()
        }));
    }

    fn each_member_has_a_length_of_its_own(fabric) {
        fabric.run(3, |job| {
            let length = |rank: Rank| 16 * rank.0 as usize;
            let window = if job.rank() == Rank(1) {
                Window::over(&job.world(), &Buffer::zeroed(16)?)?
            } else {
                Window::allocate(&job.world(), length(job.rank()))?
            };
            assert_eq!([0, 1, 2, 3].map(|rank| window.len_of(Rank(rank))), [Some(0), Some(16), Some(32), None]);
            let epoch = window.fence(NONE)?;
            epoch.put::<u8>(Rank(0), 0, &[])?;
            for target in [Rank(1), Rank(2)] {
                epoch.accumulate(target, length(target) - 8, Operation::Sum, &[1_u64])?;
            }
            epoch.close()?;
            assert_eq!(window.memory().to_vec::<u64>().last(), (job.rank() != Rank(0)).then_some(&3));
            window.free()
        });
    }

    fn every_kind_of_operation_is_right_on_every_width(fabric) {
        use Operation::*;
        fabric.run(2, |job| on_both_kinds(job, 64, |window| {
            let epoch = window.fence(NONE)?;
            if job.rank() == Rank(0) {
                walk(&epoch, 1, 250_u8, &[(Sum, 10, 4), (BitwiseOr, 3, 7), (Product, 3, 21)])?;
                walk(&epoch, 2, -5_i16, &[(Max, -9, -5), (Min, -9, -9), (LogicalAnd, 4, 1)])?;
                walk(&epoch, 4, 1.5_f32, &[(Sum, 1.0, 2.5), (Product, -2.0, -5.0)])?;
                walk(&epoch, 8, 7_i64, &[(Sum, -9, -2), (BitwiseXor, 1, -1), (Sum, 5, 4), (Swap, 9, 9)])?;
                walk(&epoch, 16, 0.5_f64, &[(Max, 3.0, 3.0), (Sum, 0.25, 3.25)])?;
                let (one, i) = (Complex::new(1.0_f32, 0.0), Complex::new(0.0, 1.0));
                walk(&epoch, 24, one, &[(Product, i, i)])?;
                let i = Complex::new(0.0_f64, 1.0);
                walk(&epoch, 32, i, &[(Product, i, Complex::new(-1.0, 0.0))])?;
            }
            epoch.close()?;
            if job.rank() == Rank(1) {
                let memory = window.memory();
                assert_eq!((memory.get::<[u8; 2]>(0)?, memory.get::<i16>(2)?, memory.get::<f32>(4)?), ([0, 250], -5, 1.5));
            }
            Ok(())
        }));
    }

    fn operations_and_types_that_meet_on_one_word_lose_nothing(fabric) {
        const ROUNDS: u16 = 40;
        fabric.run(4, |job| on_both_kinds(job, 8, |window| {
            let epoch = window.fence(NONE)?;
            for _ in 0..ROUNDS {
                epoch.accumulate(Rank(0), 0, Operation::Sum, &[u64::from_ne_bytes([1, 0, 0, 0, 0, 0, 0, 0])])?;
                epoch.fetch_and_op(Rank(0), 2, Operation::Sum, 1_u16)?;
                epoch.accumulate(Rank(0), 4, Operation::Sum, &[0.5_f32])?;
            }
            epoch.close()?;
            if job.rank() == Rank(0) {
                let memory = window.memory();
                assert_eq!((memory.get::<u8>(0)?, memory.get::<u16>(2)?, memory.get::<f32>(4)?), (160, 160, 80.0));
            }
            Ok(())
        }));
    }

    fn long_accumulates_are_atomic_in_each_element(fabric) {
        const COUNT: usize = 150;
        fabric.run(3, |job| on_both_kinds(job, 16 * COUNT, |window| {
            let epoch = window.fence(NONE)?;
            let mut tickets = [1_u64; COUNT];
            epoch.fetch_and_accumulate(Rank(2), 0, Operation::Sum, &mut tickets)?;
            let steps: Vec<i32> = (0..2 * COUNT as i32 - 2).collect();
            epoch.accumulate(Rank(2), 8 * COUNT + 4, Operation::Sum, &steps)?;
            epoch.close()?;
            assert!(tickets.iter().all(|&ticket| ticket < 3));
            if job.rank() == Rank(2) {
                assert_eq!(window.memory().to_vec::<u64>()[..COUNT], [3; COUNT]);
                let sums: Vec<i32> = [0].into_iter().chain(steps.iter().map(|step| 3 * step)).chain([0]).collect();
                assert_eq!(window.memory().to_vec::<i32>()[2 * COUNT..], sums);
            }
            Ok(())
        }));
    }

    fn more_atomics_than_the_queue_holds_have_all_ended_when_the_window_is_freed(fabric) {
        fabric.run(2, |job| {
            let window = Window::allocate(&job.world(), 8)?;
            let (memory, epoch) = (window.memory().clone(), window.fence(NONE)?);
            (0..600).try_for_each(|_| epoch.accumulate(Rank(0), 0, Operation::Sum, &[1_u64]))?;
            drop(epoch);
            window.free()?;
            assert_eq!(memory.get::<u64>(0)?, if job.rank() == Rank(0) { 1200 } else { 0 });
            Ok(())
        });
    }

    fn bad_accesses_are_refused_at_the_origin_and_the_connection_survives(fabric) {
        use ErrorKind::InvalidArgument as Invalid;
        fabric.run(3, |job| {
            let window = Window::over(&job.world(), &Buffer::zeroed(32)?.slice(4, 24)?)?;
            let next = Rank((job.rank().0 + 1) % 3);
            let lock = window.lock(next, LockKind::Exclusive, NONE)?;
            assert_refused(lock.put(next, 17, &[0_u64]), Invalid, "8 bytes at offset 17 are out of bounds");
            assert_refused(lock.get(next, usize::MAX, &mut [0_u16]), Invalid, "out of bounds");
            assert_refused(lock.get_into(next, 0, &Buffer::zeroed(25)?), Invalid, "has 24 in the window");
            assert_refused(lock.put(Rank(3), 0, &[0_u8]), Invalid, "rank 3 is not in the window's group");
            assert_refused(lock.put(job.rank(), 0, &[0_u8]), Invalid, "no epoch is open on rank");
            assert_refused(lock.flush(job.rank()), Invalid, "no epoch is open on rank");
            assert_refused(lock.fetch_and_op(next, 8, Operation::Sum, 1_u64), Invalid, "misaligned");
            assert_refused(lock.fetch_and_op(next, 0, Operation::Sum, 1_u32), Invalid, "8 bytes around");
            assert_refused(lock.fetch_and_op(next, 20, Operation::Sum, 1_u32), Invalid, "8 bytes around");
            assert_refused(lock.accumulate(next, 4, Operation::BitwiseOr, &[1.0]), Invalid, "not defined");
            assert_refused(lock.accumulate(next, 4, Operation::CompareSwap, &[1_u8]), Invalid, "an operand");
            assert_eq!(lock.fetch_and_op(next, 12, Operation::Sum, 5_u32)?, 0);
            lock.unlock()?;
            job.barrier()?;
            assert_eq!(window.memory().to_vec::<u32>(), [0, 0, 0, 5, 0, 0]);
            window.free()
        });
    }

    fn a_window_that_one_member_cannot_make_fails_on_all(fabric) {
        fabric.run(3, |job| {
            let world = job.world();
            let length = if job.rank() == Rank(1) { 1 << 47 } else { 8 };
            assert_refused(Window::allocate(&world, length), ErrorKind::System, "cannot allocate");
            let parts = Buffer::gather([Buffer::zeroed(8)?])?;
            let outcome = if job.rank() == Rank(2) { Window::over(&world, &parts) } else { Window::allocate(&world, 8) };
            assert_refused(outcome, ErrorKind::InvalidArgument, "an I/O vector cannot be a window");
            Window::allocate(&world, 8)?.free()
        });
    }

    fn a_dropped_window_still_serves_the_others_and_is_then_unpinned(fabric) {
        fabric.run(2, |job| {
            let window = Window::allocate(&job.world(), 1 << 20)?;
            let pinned = job.node().pinned_bytes();
            if job.rank() == Rank(0) {
                window.memory().set(0, 7_u64)?;
                drop(window);
                job.barrier()?;
            } else {
                job.barrier()?;
                let lock = window.lock(Rank(0), LockKind::Exclusive, NONE)?;
                assert_eq!(lock.fetch_and_op(Rank(0), 0, Operation::Sum, 1_u64)?, 7);
                lock.unlock()?;
                assert_refused(window.start(&[Rank(0)], NONE), ErrorKind::PeerFailed, "rank 0 has freed or dropped");
                window.free()?;
            }
            // Its notes follow the last ones of the first window.
            Window::allocate(&job.world(), 0)?.free()?;
            assert!(pinned == 0 || job.node().pinned_bytes() < pinned);
            Ok(())
        });
    }
}
