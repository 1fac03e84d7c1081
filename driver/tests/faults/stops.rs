//! A rank that is stopped, as in a debugger, is waited for however long that takes.

use std::time::Duration;

use nix::sys::signal::{Signal, raise};
use nix::sys::timer::Expiration;
use portcullis::message::{Messenger, Tag};
use portcullis::portals::{MemoryDescriptor, Transfer};
use portcullis::{Buffer, ErrorKind, ProgressMode, Rank};

use crate::crew::{assert_says, in_processes, now, settings, signal_at, with_casualties};
use crate::protocols;
use crate::station::{Station, pattern};

const TIMEOUT: Duration = Duration::from_secs(2);

/// Longer than the time-out, and than the least that the side channel allows.
const STOP: Duration = Duration::from_secs(5);

on_real_fabrics! {
    fn a_stop_longer_than_the_time_out_fails_nothing(fabric) {
        in_processes(3, |crew| {
            let mut settings = settings(fabric);
            settings.timeout = TIMEOUT;
            let job = crew.join(&settings)?;
            let messenger = Messenger::new(&job)?;
            let (callee, ids) = Station::each(crew, &settings, 100_000)?;
            settings.progress = ProgressMode::Manual;
            let caller = Station::lone(&settings, 8)?;
            let contents = (0..200).map(|number| pattern(number, if number == 100 { 300_000 } else { 2000 }));
            protocols::messages(&messenger, (1, 8), 0)?;
            crew.meet();

            if crew.rank == 1 {
                // It is stopped in the middle of a call of its own, and is called meanwhile.
                let call = caller.start(ids[0], &caller.memory, true)?;
                raise(Signal::SIGSTOP).unwrap();
                caller.finish(call)?;
                for content in contents {
                    assert!(messenger.receive_vec::<u8>(Rank(0), Tag(0))?.1 == content);
                }
            } else if crew.rank == 2 {
                crew.await_stop(1);
                callee.tour(ids[1])?;
            } else {
                crew.await_stop(1);
                let sends: Vec<_> = contents.map(|content| messenger.start_send(content, Rank(1), Tag(0))).collect();
                let mut barrier = job.world().start_barrier()?;
                assert_says(&barrier.wait_timeout(STOP).unwrap_err(), ErrorKind::TimedOut, &["waits for rank"]);
                crew.signal(1, Signal::SIGCONT);
                sends.into_iter().try_for_each(|send| send?.wait().map(drop))?;
                barrier.wait()?;
            }
            if crew.rank != 0 {
                job.barrier()?;
            }
            protocols::messages(&messenger, (2, 50_000), 1)?;
            crew.meet();
            Ok(())
        });
    }

    fn closing_and_exiting_wait_for_a_stopped_receiver(fabric) {
        in_processes(3, |crew| {
            let mut settings = settings(fabric);
            settings.timeout = TIMEOUT;
            let job = crew.join(&settings)?;
            let (messenger, station) = (Messenger::new(&job)?, Station::on(job.interface()?, 1 << 20)?);
            protocols::messages(&messenger, (1, 8), 0)?;
            job.barrier()?;
            if crew.rank == 1 {
                signal_at(Signal::SIGCONT, Expiration::OneShot((now() + STOP).into()));
                raise(Signal::SIGSTOP).unwrap();
                station.interface.wait_counter(station.arrived, 1, None)?;
                for number in 0..800 {
                    assert!(messenger.receive_vec::<u8>(Rank(2), Tag(0))?.1 == pattern(number, 4096));
                }
                return job.close();
            }
            crew.await_stop(1);
            if crew.rank == 0 {
                let descriptor = station.interface.bind(MemoryDescriptor::new(&station.memory))?;
                station.interface.put(&Transfer::new(descriptor, 1 << 20, Rank(1), station.portal))?;
                return job.close();
            }
            for number in 0..800 {
                messenger.start_send(pattern(number, 4096), Rank(1), Tag(0))?.wait()?;
            }
            std::process::exit(0)
        });
    }

    fn closing_reports_a_put_and_a_completed_send_whose_receiver_died(fabric) {
        // The kernel would take all of this, as a ring takes a short message, and nothing would be left to report.
        if fabric == portcullis::FabricKind::Tcp {
            return;
        }
        let killed = with_casualties(3, |crew| {
            let job = crew.join(&settings(fabric))?;
            let (messenger, station) = (Messenger::new(&job)?, Station::on(job.interface()?, 1 << 20)?);
            job.barrier()?;
            crew.meet();
            if crew.rank == 1 {
                raise(Signal::SIGSTOP).unwrap();
            }
            crew.await_stop(1);
            if crew.rank == 0 {
                let descriptor = station.interface.bind(MemoryDescriptor::new(&station.memory))?;
                station.interface.put(&Transfer::new(descriptor, 1 << 20, Rank(1), station.portal))?;
            } else {
                // More than the widest ring holds.
                (0..400).try_for_each(|_| messenger.start_send(vec![0_u8; 8000], Rank(1), Tag(0))?.wait().map(drop))?;
            }
            crew.trade_among(&[0, 2], &[]);
            if crew.rank == 0 {
                crew.signal(1, Signal::SIGKILL);
            }
            assert_says(&job.close().unwrap_err(), ErrorKind::PeerFailed, &["not delivered", "rank 1"]);
            Ok(())
        });
        assert_eq!(killed, [1]);
    }

    fn an_initiator_asks_for_no_more_replies_than_its_target_can_keep(fabric) {
        let killed = with_casualties(2, |crew| {
            const LENGTH: usize = 16 << 10;
            let (station, ids) = Station::each(crew, &settings(fabric), LENGTH)?;
            if crew.rank == 0 {
                station.visit(ids[1], 8)?;
                crew.stop(1);
                let descriptor = station.interface.bind(MemoryDescriptor::new(&Buffer::zeroed(LENGTH)?))?;
                let get = Transfer::new(descriptor, LENGTH, ids[1], station.portal);
                // The call that would wait for room fails instead.
                station.interface.node().abort();
                let asked = (0..).take_while(|_| station.interface.get(&get).is_ok()).count();
                assert_eq!(asked * LENGTH, 64 << 20);
                crew.signal(1, Signal::SIGKILL);
            }
            crew.meet();
            Ok(())
        });
        assert_eq!(killed, [1]);
    }
}
