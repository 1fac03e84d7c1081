//! Who makes progress: waiters, futures and the helper thread.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Instant;

use portcullis::portals::*;
use portcullis::{Buffer, ErrorKind, ProgressMode, Rank};

use crate::connections::{id, lone_node, put, with_secret};
use crate::harness::{Bench, SIZES, TIMEOUT, compute, pattern};

struct Unpark(Thread, AtomicBool);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.1.store(true, SeqCst);
        self.0.unpark();
    }
}

/// Polls a future only when it has been woken, calling `on_pending` after its first poll.
pub fn block_on<T>(future: impl Future<Output = T>, on_pending: impl FnOnce()) -> T {
    let (unpark, start) = (Arc::new(Unpark(thread::current(), false.into())), Instant::now());
    let (waker, mut future, mut on_pending) =
        (Waker::from(Arc::clone(&unpark)), pin!(future), Some(on_pending));
    loop {
        if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return value;
        }
        on_pending.take().into_iter().for_each(|call| call());
        while !unpark.1.swap(false, SeqCst) {
            thread::park_timeout(TIMEOUT.checked_sub(start.elapsed()).expect("the future was never woken"));
        }
    }
}

on_every_fabric! {
    #[not_simulated]
    fn a_trigger_fires_while_the_application_sleeps(fabric) {
        let over = Barrier::new(2);
        fabric.run(2, |job| {
            let (bench, longest) = (Bench::new(job)?, SIZES[SIZES.len() - 1]);
            let (inbox, arrived) = (Buffer::zeroed(longest)?, bench.interface.create_counter()?);
            bench.interface.append(bench.portal, MatchEntry::new(&inbox).counting(arrived))?;
            if job.rank() == Rank(1) {
                for (number, size) in (1..).zip(SIZES) {
                    bench.interface.trigger(arrived, number, Action::Put(Transfer::new(bench.bind(&inbox)?, size, Rank(0), bench.portal)))?;
                }
            }
            job.barrier()?;
            for size in SIZES.into_iter().filter(|_| job.rank() == Rank(0)) {
                bench.interface.put(&Transfer::new(bench.bind(&Buffer::from_slice(&pattern(size, size))?)?, size, Rank(1), bench.portal))?;
                assert_eq!(bench.incoming(EventKind::Put).length, size);
                assert!(inbox.slice(0, size)?.to_vec::<u8>() == pattern(size, size));
            }
            over.wait();
            Ok(())
        });
    }

    #[not_simulated]
    fn a_burst_gets_out_though_its_sender_makes_no_further_call(fabric) {
        let [sender, receiver] = [(); 2].map(|()| lone_node(&with_secret(fabric, "s")));
        let source = sender.interface.bind(MemoryDescriptor::new(&Buffer::zeroed(4000).unwrap())).unwrap();
        for (count, size) in [(1, 8), (50, 8), (300, 4000), (13, 8)] {
            (0..count).for_each(|_| sender.interface.put(&Transfer::new(source, size, id(&receiver), sender.portal)).unwrap());
            (0..count).for_each(|_| assert_eq!(receiver.incoming(EventKind::Put).length, size));
        }
    }

    #[not_simulated]
    fn every_send_that_waited_for_a_connection_is_reported(fabric) {
        // The receiver answers the call only once it waits, and sends nothing back.
        let mut unaided = with_secret(fabric, "s");
        unaided.progress = ProgressMode::Manual;
        let (sender, receiver) = (lone_node(&with_secret(fabric, "s")), lone_node(&unaided));
        let put = Transfer::new(sender.bind(&Buffer::empty()).unwrap(), 0, id(&receiver), sender.portal);
        (0..500).for_each(|_| sender.interface.put(&put).unwrap());
        (0..500).for_each(|_| assert_eq!(receiver.incoming(EventKind::Put).failure, None));
        (0..500).for_each(|_| assert_eq!(sender.outgoing(EventKind::Send).failure, None));
    }

    #[not_simulated]
    fn a_node_that_watches_its_memory_sees_its_puts_to_itself(fabric) {
        let bench = lone_node(&with_secret(fabric, "s"));
        let portal = bench.interface.open_portal(None, None, PortalOptions::empty()).unwrap();
        let [source, word] = [(); 2].map(|()| Buffer::zeroed(8).unwrap());
        bench.interface.append(portal, MatchEntry::new(&word)).unwrap();
        let put = Transfer::new(bench.bind(&source).unwrap(), 8, id(&bench), portal);
        // Long enough for the helper to have gone to sleep, though it need not have.
        compute(TIMEOUT / 2000);
        for value in 1..=3_u64 {
            source.set(0, value).unwrap();
            bench.interface.put(&put).unwrap();
            let start = Instant::now();
            while word.get::<u64>(0).unwrap() != value {
                assert!(start.elapsed() < TIMEOUT, "put {value} never landed");
                thread::yield_now();
            }
        }
    }

    #[not_simulated]
    fn every_progress_mode_carries_a_ping_pong(fabric) {
        for mode in [ProgressMode::Auto, ProgressMode::Dedicated, ProgressMode::Manual] {
            let mut settings = fabric.settings();
            settings.progress = mode;
            fabric.run_with(2, &settings, |job| {
                let (bench, buffer) = (Bench::new(job)?, Buffer::zeroed(70_001)?);
                bench.interface.append(bench.portal, MatchEntry::new(&buffer))?;
                let source = bench.bind(&Buffer::zeroed(70_001)?)?;
                job.barrier()?;
                for size in [8, 70_001, 9000, 8] {
                    let put = Transfer::new(source, size, Rank(1 - job.rank().0), bench.portal);
                    // Without the ack, the next put could finish before a large one.
                    bench.interface.put(&put.ack(Ack::Full))?;
                    bench.outgoing(EventKind::Ack);
                    assert_eq!(bench.incoming(EventKind::Put).length, size);
                }
                job.barrier()
            });
        }
    }

    #[not_simulated]
    fn a_future_is_woken_by_what_it_waits_for(fabric) {
        let [one, other] = [(); 2].map(|()| lone_node(&with_secret(fabric, "s")));
        for size in [8, 1 << 20, 8] {
            let event = block_on(one.interface.wait_event_async(one.incoming), || assert_eq!(put(&other, id(&one), size), None));
            assert_eq!(event.unwrap().length, size);
        }
        let counter = one.interface.create_counter().unwrap();
        let add = || one.interface.increment(counter, Count::successes(2)).unwrap();
        assert_eq!(block_on(one.interface.wait_counter_async(counter, 2), add).unwrap().success, 2);
    }

    #[not_simulated]
    fn an_abort_ends_the_waits_of_other_threads(fabric) {
        let bench = lone_node(&with_secret(fabric, "s"));
        let counter = bench.interface.create_counter().unwrap();
        thread::scope(|scope| {
            let waits = [
                scope.spawn(|| bench.interface.wait_counter(counter, 1, TIMEOUT).map(drop)),
                scope.spawn(|| bench.interface.wait_event(bench.incoming, TIMEOUT).map(drop)),
                scope.spawn(|| block_on(bench.interface.wait_event_async(bench.incoming), || ()).map(drop)),
            ];
            // Long enough for them to have gone to sleep, though they need not have.
            assert_eq!(bench.interface.poll_events(&[bench.outgoing], TIMEOUT / 2000).unwrap(), None);
            bench.interface.node().abort();
            waits.into_iter().for_each(|wait| assert_eq!(wait.join().unwrap().unwrap_err().kind(), ErrorKind::Aborted));
        });
    }

    #[not_simulated]
    fn threads_share_an_interface(fabric) {
        fabric.run(2, |job| {
            let benches = [(); 3].map(|()| Bench::new(job).unwrap());
            for bench in &benches {
                bench.interface.append(bench.portal, MatchEntry::new(&Buffer::empty()))?;
            }
            job.barrier()?;
            let exchange = |bench: &Bench| {
                let put = Transfer::new(bench.bind(&Buffer::empty()).unwrap(), 0, Rank(1 - job.rank().0), bench.portal);
                for number in 0..200 {
                    bench.interface.put(&put.header_data(number)).unwrap();
                    assert_eq!(bench.incoming(EventKind::Put).header_data, number);
                }
            };
            thread::scope(|scope| benches.iter().for_each(|bench| drop(scope.spawn(|| exchange(bench)))));
            Ok(())
        });
    }
}
