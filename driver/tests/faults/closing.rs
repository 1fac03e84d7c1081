//! Connecting and closing leave nothing behind. `TEST_CYCLES` sets how often they are repeated.

use std::io::Read;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Wake, Waker};

use portcullis::message::{Messenger, Tag};
use portcullis::portals::{MemoryDescriptor, Transfer};
use portcullis::{Buffer, FabricKind, Rank};

use crate::crew::{TIMEOUT, in_processes, settings, until};
use crate::deaths::pinned_by_kernel;
use crate::station::Station;

/// Descriptors, threads, mappings and pinned bytes.
fn holdings() -> [usize; 4] {
    let count = |folder| std::fs::read_dir(folder).unwrap().count();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let shared = maps.lines().filter(|line| line.contains("memfd:") || line.contains("uverbs")).count();
    [count("/proc/self/fd"), count("/proc/self/task"), shared, pinned_by_kernel()]
}

/// Bytes that have been allocated and not freed, and bytes of address space.
fn memory() -> [usize; 2] {
    let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
    // SAFETY: it only reads the allocator's counts.
    let heap = unsafe { libc::mallinfo2() };
    [heap.uordblks + heap.hblkhd, pages.split(' ').next().unwrap().parse::<usize>().unwrap() << 12]
}

/// A task that does its last work, and drops its node, in whichever thread wakes it.
struct LastHolder(Mutex<Option<(Station, Transfer, mpsc::Sender<String>)>>);

impl Wake for LastHolder {
    fn wake(self: Arc<Self>) {
        let Some((station, put, done)) = self.0.lock().unwrap().take() else { return };
        station.interface.put(&put).unwrap();
        drop(station);
        done.send(std::thread::current().name().unwrap().to_owned()).unwrap();
    }
}

on_real_fabrics! {
    fn cycles_of_connecting_and_closing_leave_everything_flat(fabric) {
        // SAFETY: it keeps threads that come and go from reserving address space of their own.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
        let usual = if fabric == FabricKind::SharedMemory { 2000 } else { 100 };
        let cycles = std::env::var("TEST_CYCLES").map_or(usual, |cycles| cycles.parse().unwrap());
        let settings = settings(fabric);
        let server = Station::lone(&settings, 70_000).unwrap();
        let run = |cycles: usize| {
            for cycle in 0..cycles {
                let client = Station::lone(&settings, 70_000).unwrap();
                let (caller, callee) = if cycle % 2 == 0 { (&client, &server) } else { (&server, &client) };
                caller.visit(callee.id(), if cycle % 16 < 2 { 70_000 } else { 8 }).unwrap();
                let id = client.id();
                drop(client);
                until(|| server.interface.peer_failure(id).is_some());
            }
        };
        // The server remembers its latest 128 callers. Their hash table may double once more, by 3 KiB.
        let (warm_up, allowance) = if cycles > 1000 { (200, 8 << 10) } else { (20, 128 << 10) };
        run(warm_up);
        let before = (holdings(), memory());
        run(cycles);
        eprintln!("{before:?} became {:?} in {cycles} cycles", (holdings(), memory()));
        // A thread is still listed for a moment after it has been joined.
        until(|| holdings().iter().zip(before.0).all(|(&after, before)| after <= before));
        let [heap, space] = memory();
        assert!(heap < before.1[0] + allowance && space < before.1[1] + (2 << 20));
    }

    fn the_helper_thread_can_close_its_own_node(fabric) {
        let [closer, waker, receiver] = [(); 3].map(|()| Station::lone(&settings(fabric), 8).unwrap());
        let descriptor = closer.interface.bind(MemoryDescriptor::new(&Buffer::empty())).unwrap();
        // Closing must wait for this put, whose connection has yet to be made.
        let put = Transfer::new(descriptor, 0, receiver.id(), receiver.portal);
        let (id, interface, counter, (done, thread)) = (closer.id(), closer.interface.clone(), closer.arrived, mpsc::channel());
        let task = Arc::new(LastHolder(Mutex::new(None)));
        {
            let mut held = task.0.lock().unwrap();
            let mut future = ManuallyDrop::new(Box::pin(interface.wait_counter_async(counter, 1)));
            assert!(future.as_mut().poll(&mut Context::from_waker(&Waker::from(Arc::clone(&task)))).is_pending());
            *held = Some((closer, put, done));
        }
        drop(interface);
        waker.start(id, &waker.memory, true).unwrap();
        assert_eq!(thread.recv_timeout(TIMEOUT / 4).unwrap(), "portcullis");
        receiver.interface.wait_counter(receiver.arrived, 1, TIMEOUT).unwrap();
    }
}

#[test]
fn memory_stays_flat_as_contexts_close_with_messages_unreceived() {
    crate::alone::alone(|| {
        let job = portcullis::Job::join_with(&settings(FabricKind::SharedMemory)).unwrap();
        let first = Messenger::new(&job).unwrap();
        let run = |cycles| {
            for _ in 0..cycles {
                let context = first.for_group(&job.world()).unwrap();
                drop(context.start_send(vec![0_u8; 20_000], Rank(0), Tag(0)).unwrap());
                context.send(&[0_u8; 1000], Rank(0), Tag(1)).unwrap();
                context.probe(Rank(0), Tag(1), None).unwrap();
            }
            memory()[0]
        };
        let (before, after) = (run(500), run(5000));
        assert!(after < before + (64 << 10), "{before} became {after}");
    });
}

#[test]
fn dropping_a_job_that_lost_a_message_says_so_at_both_ends_with_no_log() {
    crate::alone::alone(|| {
        let (mut errors, writer) = std::io::pipe().unwrap();
        in_processes(2, |crew| {
            nix::unistd::dup2_stderr(&writer).unwrap();
            let job = crew.join(&settings(FabricKind::SharedMemory))?;
            let messenger = Messenger::new(&job)?;
            if crew.rank == 0 {
                drop(messenger.start_send_synchronous(vec![7_u8], Rank(1), Tag(42))?);
            }
            job.barrier()
        });
        drop(writer);
        let mut text = String::new();
        errors.read_to_string(&mut text).unwrap();
        assert!(
            text.matches("a message was not delivered").count() == 2 && text.contains("tag 42"),
            "{text}"
        );
    });
}
