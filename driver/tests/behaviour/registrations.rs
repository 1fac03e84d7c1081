//! The registration cache: memory is registered once, and never used after its pages have changed.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE, c_void};
use portcullis::message::{Messenger, Tag};
use portcullis::{Buffer, Job, Rank, Result};

use crate::harness::pattern;

const LENGTH: usize = 64 << 10;

/// Sends `bytes` to this rank and receives into them, with other values each way.
fn use_both_ways(messenger: &Messenger, bytes: &mut [u8], seed: usize, tag: Tag) -> Result<()> {
    bytes.copy_from_slice(&pattern(seed, bytes.len()));
    let receive = messenger.start_receive(Buffer::zeroed(bytes.len())?, Rank(0), tag)?;
    messenger.send(bytes, Rank(0), tag)?;
    assert!(receive.wait()?.1.to_vec::<u8>() == pattern(seed, bytes.len()), "old pages were sent");
    let send = messenger.start_send(Buffer::from_slice(&pattern(seed + 1, bytes.len()))?, Rank(0), tag)?;
    messenger.receive(bytes, Rank(0), tag)?;
    assert!(*bytes == pattern(seed + 1, bytes.len()), "old pages were received into");
    send.wait().map(drop)
}

fn map(at: *mut c_void, flags: i32, file: i32) -> *mut c_void {
    // SAFETY: a fixed address is one of the test's own mappings.
    let start = unsafe {
        libc::mmap(
            at,
            LENGTH,
            PROT_READ | PROT_WRITE,
            flags | if at.is_null() { 0 } else { MAP_FIXED },
            file,
            0,
        )
    };
    assert_ne!(start, libc::MAP_FAILED);
    start
}

fn anonymous(at: *mut c_void) -> *mut c_void {
    map(at, MAP_PRIVATE | MAP_ANONYMOUS, -1)
}

/// Each way gives some memory, and what puts other pages under it.
type Way = (&'static str, *mut c_void, Box<dyn Fn(*mut c_void)>);

#[allow(clippy::undocumented_unsafe_blocks, reason = "every call is on memory that its way has mapped")]
fn ways() -> Vec<Way> {
    let truncated = |name, flags| -> Way {
        let file = unsafe { File::from_raw_fd(libc::memfd_create(c"pages".as_ptr(), 0)) };
        file.set_len(LENGTH as u64).unwrap();
        (
            name,
            map(null_mut(), flags, file.as_raw_fd()),
            Box::new(move |_| [0, LENGTH as u64].into_iter().for_each(|it| file.set_len(it).unwrap())),
        )
    };
    let attach = |at: *mut c_void| unsafe {
        let segment = libc::shmget(libc::IPC_PRIVATE, LENGTH, 0o600);
        let start = libc::shmat(segment, at, if at.is_null() { 0 } else { libc::SHM_REMAP });
        assert!(start as isize != -1 && libc::shmctl(segment, libc::IPC_RMID, null_mut()) == 0);
        start
    };
    let private = |name, change: fn(*mut c_void)| -> Way { (name, anonymous(null_mut()), Box::new(change)) };
    vec![
        private("mmap over it", |at| _ = anonymous(at)),
        private("mmap over its last page", |at| unsafe {
            let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
            libc::mmap(at.byte_add(LENGTH - 4096), 4096, PROT_READ | PROT_WRITE, flags, -1, 0);
        }),
        private("madvise", |at| assert_eq!(unsafe { libc::madvise(at, LENGTH, libc::MADV_DONTNEED) }, 0)),
        private("mremap onto it", |at| unsafe {
            assert_eq!(
                libc::mremap(
                    anonymous(null_mut()),
                    LENGTH,
                    LENGTH,
                    libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED,
                    at
                ),
                at
            );
        }),
        private("mremap away", |at| unsafe {
            let moved = libc::mremap(
                at,
                LENGTH,
                LENGTH,
                libc::MREMAP_MAYMOVE | libc::MREMAP_DONTUNMAP,
                null_mut::<c_void>(),
            );
            assert_eq!(libc::munmap(moved, LENGTH), 0);
        }),
        private("fork", |_| unsafe {
            match libc::fork() {
                0 => libc::_exit(0),
                child => assert_eq!(libc::waitpid(child, null_mut(), 0), child),
            }
        }),
        ("shmat over it", anonymous(null_mut()), Box::new(move |at| _ = attach(at))),
        ("another segment", attach(null_mut()), Box::new(move |at| _ = attach(at))),
        truncated("a truncated file", MAP_SHARED),
        truncated("a truncated private mapping", MAP_PRIVATE),
    ]
}

/// Runs `body` while another thread maps, transfers and unmaps, so that addresses pass between the two.
fn beside_a_busy_thread(job: &Job, body: impl FnOnce(&Messenger) -> Result<()>) -> Result<()> {
    let (messenger, is_done) = (Messenger::new(job)?, AtomicBool::new(false));
    std::thread::scope(|scope| {
        let other = scope.spawn(|| {
            (0..)
                .take_while(|_| !is_done.load(Relaxed))
                .try_for_each(|seed| use_new_mapping(&messenger, seed, Tag(1)))
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| body(&messenger)));
        is_done.store(true, Relaxed);
        outcome.unwrap().and(other.join().unwrap())
    })
}

fn use_new_mapping(messenger: &Messenger, seed: usize, tag: Tag) -> Result<()> {
    use_both_ways(messenger, &mut memmap2::MmapMut::map_anon(LENGTH).unwrap(), seed, tag)
}

on_every_fabric! {
    #[alone] #[not_simulated]
    fn every_way_of_changing_pages_gives_the_right_bytes(fabric) {
        fabric.run(1, |job| beside_a_busy_thread(job, |messenger| {
            // SAFETY: the memory is mapped, and nothing else refers to it.
            let bytes = |start: *mut c_void| unsafe { std::slice::from_raw_parts_mut(start.cast(), LENGTH) };
            for (name, start, change) in ways() {
                println!("{name}");
                for seed in [10, 20, 30] {
                    use_both_ways(messenger, bytes(start), seed, Tag(0))?;
                    change(start);
                }
            }
            for seed in 0..4 {
                // SAFETY: only the main thread's allocations move the break, and that thread waits for this one.
                let start = unsafe { libc::sbrk(LENGTH as isize) };
                use_both_ways(messenger, bytes(start), 2 * seed, Tag(0))?;
                // SAFETY: as above.
                unsafe { libc::sbrk(-(LENGTH as isize)) };
            }
            (0..30).try_for_each(|seed| use_new_mapping(messenger, 1000 + 2 * seed, Tag(0)))
        }));
    }

    #[not_simulated]
    fn a_reused_slice_is_registered_once(fabric) {
        fabric.run(2, |job| {
            let (messenger, mut bytes, peer) = (Messenger::new(job)?, pattern(0, 128 << 10), Rank(1 - job.rank().0));
            let mut counts = Vec::new();
            for _ in 0..10 {
                for sender in [Rank(0), Rank(1)] {
                    if sender == peer { messenger.receive(&mut bytes, peer, Tag(0)).map(drop)? } else { messenger.send(&bytes, peer, Tag(0))? }
                }
                counts.push(job.node().registrations());
            }
            assert!(counts.iter().all(|&count| count == counts[0]) && (counts[0] > 0) == (fabric == Fabric::Verbs), "{counts:?}");
            Ok(())
        });
    }

    #[not_simulated]
    fn slices_that_shift_about_share_a_registration(fabric) {
        fabric.run(1, |job| {
            let (messenger, mut bytes) = (Messenger::new(job)?, vec![0; 4 * LENGTH]);
            let mut pinned = Vec::new();
            for shift in 0..20 {
                use_both_ways(&messenger, &mut bytes[1000 * shift..][..2 * LENGTH], shift, Tag(0))?;
                pinned.push(job.node().pinned_bytes());
            }
            assert!(pinned[19] < pinned[0] + 8 * LENGTH, "{pinned:?}");
            Ok(())
        });
    }

    fn a_slice_of_a_large_buffer_pins_only_what_is_near_it(fabric) {
        fabric.run(1, |job| {
            let (messenger, whole) = (Messenger::new(job)?, Buffer::zeroed(512 << 20)?);
            let send = messenger.start_send(whole.slice(5 << 20, LENGTH)?, Rank(0), Tag(0))?;
            messenger.start_receive(whole.slice(300 << 20, LENGTH)?, Rank(0), Tag(0))?.wait()?;
            drop(send.wait()?);
            assert!(job.node().pinned_bytes() < 6 << 20);
            Ok(())
        });
    }

    fn pages_of_two_vectors_that_are_cut_differently_are_read_in_place(fabric) {
        let with_gap = |page: &[u8]| [Buffer::from_slice(page).unwrap(), Buffer::empty()];
        let paged = |bytes: &[u8], page| Buffer::gather(bytes.chunks(page).flat_map(with_gap));
        let data = pattern(3, 400_000);
        fabric.run(2, |job| {
            let messenger = Messenger::new(job)?;
            let request = match job.rank() {
                Rank(0) => messenger.start_send(paged(&data, 40_000)?.slice(7, 390_000)?, Rank(1), Tag(0))?,
                _ => messenger.start_receive(paged(&vec![0; 400_000], 64 << 10)?.slice(9, 390_000)?, Rank(0), Tag(0))?,
            };
            assert!(request.wait()?.1.to_vec::<u8>() == data[7..][..390_000]);
            Ok(())
        });
    }
}
