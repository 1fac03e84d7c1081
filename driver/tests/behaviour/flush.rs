//! The flush, on host memory that is marked as a device's. The simulator also hides what was
//! written there until it is read, and counts the reads.

use portcullis::channel::{MAX_RECEIVES, Placement, Span};
use portcullis::sim::{Process, Status, World};
use portcullis::{Buffer, ErrorKind, Result, Settings};

use crate::channels::{Hosts, ended, on_every_adapter, transfer};
use crate::harness::{Fabric, pattern};

/// Runs `body`, which on the simulator must make this many reads of one byte, and no other request.
fn with_reads(reads: usize, body: impl FnOnce() -> Result<()>) -> Result<()> {
    let counts = || Process::current().map(|process| process.adapter().counts());
    let before = counts();
    body()?;
    if let Some((before, after)) = before.zip(counts()) {
        assert_eq!(
            [after.work_requests - before.work_requests, after.bytes - before.bytes],
            [reads as u64; 2]
        );
    }
    Ok(())
}

on_every_adapter! {
    fn flushes_that_find_the_queue_full_wait_and_go_out_once_each_in_order(settings) {
        let hosts = Hosts::open(settings)?;
        let channels = (0..12).map(|_| hosts.channel()).collect::<Result<Vec<_>>>()?;
        let memory = channels[0].1.register(&Buffer::zeroed(8)?, Placement::DEVICE)?;
        with_reads(channels.len() * MAX_RECEIVES, || {
            let mut flushes = Vec::new();
            for (_, receiver) in channels.iter().cycle().take(channels.len() * MAX_RECEIVES) {
                flushes.push((receiver, receiver.flush(&[memory.span(0, 8)?])?.unwrap()));
            }
            let (receiver, last) = flushes.pop().unwrap();
            assert!(ended(receiver, last)?.is_empty());
            for (receiver, flush) in flushes {
                assert!(receiver.test(flush, &mut Default::default())?.is_some());
                assert_eq!(ended(receiver, flush).unwrap_err().kind(), ErrorKind::StaleHandle);
            }
            Ok(())
        })
    }

    fn a_flush_with_nothing_to_do_succeeds_even_at_the_limit(settings) {
        for flush in [true, false] {
            let mut settings = settings.clone();
            settings.flush = flush;
            let (_sender, receiver) = Hosts::open(&settings)?.channel()?;
            let [host, device] =
                [Placement::HOST, Placement::DEVICE].map(|it| receiver.register(&Buffer::zeroed(8).unwrap(), it).unwrap());
            (0..MAX_RECEIVES).try_for_each(|_| receiver.receive(&[(Span::default(), 0)]).map(drop))?;
            assert_eq!(receiver.flush(&[host.span(0, 8)?])?, None);
            assert_eq!(receiver.flush(&[device.span(0, 0)?, device.span(8, 0)?])?, None);
            let with_work = receiver.flush(&[device.span(0, 8)?]).map_err(|refusal| refusal.kind());
            assert_eq!(with_work, if flush { Err(ErrorKind::InUse) } else { Ok(None) });
        }
        Ok(())
    }

    fn one_read_of_one_byte_flushes_a_group_and_crosses_the_adapter_within_a_host(settings) {
        let mut settings = settings.clone();
        settings.fabric = None;
        let (_sender, receiver) = Hosts::open(&settings)?.channel()?;
        // Its key covers this byte alone.
        let byte = receiver.register(&Buffer::zeroed(1)?, Placement::DEVICE)?;
        let group = [byte.span(1, 0)?, byte.span(0, 1)?, byte.span(0, 1)?];
        with_reads(1, || ended(&receiver, receiver.flush(&group)?.unwrap()).map(drop))
    }

    fn closing_and_deregistering_wait_for_flushes_in_flight(settings) {
        let hosts = Hosts::open(settings)?;
        let (_sender, receiver) = hosts.channel()?;
        for is_closed in [false, true] {
            let (_sender, other) = hosts.channel()?;
            let memory = receiver.register(&Buffer::zeroed(4096)?, Placement::DEVICE)?;
            let pinned = hosts.receiving.node().pinned_bytes();
            (0..MAX_RECEIVES).try_for_each(|_| other.flush(&[memory.span(0, 1)?]).map(drop))?;
            if is_closed {
                drop(other);
            }
            drop(memory);
            assert_eq!(hosts.receiving.node().pinned_bytes(), pinned - 4096, "a flush still holds the memory");
        }
        Ok(())
    }
}

#[test]
fn received_data_is_stale_on_the_device_until_it_is_flushed() {
    let behaviour = |_: &_| {
        let (sender, receiver) = Hosts::open(&Settings::default())?.channel()?;
        let mut bytes = vec![0_u8; 2000];
        let (start, adapter) = (bytes.as_mut_ptr(), Process::current().unwrap().adapter());
        // SAFETY: `bytes` outlives both, and is not otherwise used.
        let (buffer, _marked) =
            unsafe { (Buffer::from_raw_parts(start, 2000), adapter.mark_device_memory(start, 2000)) };
        let memory = receiver.register(&buffer, Placement::DEVICE)?;
        let halves = [memory.span(0, 1000)?, memory.span(1000, 1000)?];
        halves
            .iter()
            .try_for_each(|&half| transfer((&sender, &receiver), &pattern(4, 1000), half).map(drop))?;
        assert_eq!(buffer.to_vec::<u8>(), [0; 2000]);
        ended(&receiver, receiver.flush(&halves)?.unwrap())?;
        assert_eq!(buffer.to_vec::<u8>(), pattern(4, 1000).repeat(2));
        Ok(())
    };
    Fabric::simulated().for_each(|fabric| drop(fabric.run(1, behaviour)));
}

#[test]
fn a_read_that_fails_fails_its_flush_and_the_later_ones_only() {
    let run = World::new(1, 0).run(|process| -> Result<Vec<bool>> {
        let (_sender, receiver) = Hosts::open(&Settings::default())?.channel()?;
        let memory = receiver.register(&Buffer::zeroed(1)?, Placement::DEVICE)?;
        let start = || receiver.flush(&[memory.span(0, 1).unwrap()]).unwrap().unwrap();
        process.adapter().fail_request(1, Status::REMOTE_ACCESS);
        let mut outcomes = [start(), start(), start()].map(|flush| ended(&receiver, flush).is_ok()).to_vec();
        outcomes.push(ended(&receiver, start()).is_ok());
        Ok(outcomes)
    });
    assert_eq!(run.unwrap().ranks.remove(0).value.unwrap().unwrap(), [true, false, false, false]);
}
