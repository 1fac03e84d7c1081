//! Tagged messages. The `tag_` tests do the same work as their namesakes for MPI.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use memmap2::{Advice, MmapMut};
use portcullis::message::{ANY_SOURCE, Messenger, Request, Tag, wait_all};
use portcullis::{Buffer, Rank};

use crate::run::{Run, Samples, pattern, verify};
use crate::threads::{THREAD_BYTES, THREAD_WINDOWS};

const PING: Tag = Tag(0);
const STREAM: Tag = Tag(1);
const WINDOW_DONE: Tag = Tag(2);
const FIRST_IDLE_TAG: u32 = 100;
const HUGE_PAGE: usize = 2 << 20;
const CACHE_PAGE: usize = 64 << 10;

/// The messages of a flood unless `-n` says otherwise, and the receiver's work on each.
const FLOOD: u64 = 1_000_000;
const WORK: Duration = Duration::from_nanos(500);
const FLOOD_BATCH: u64 = 1000;

fn ping_pong(run: &Run<'_>, messenger: &Messenger) -> Result<Samples> {
    let (peer, leads) = (run.peer(), run.leads());
    // Huge pages make cross-memory attach faster, and the peers have them.
    let mut pages = MmapMut::map_anon((run.size + 1).next_multiple_of(HUGE_PAGE))?;
    let _ = pages.advise(Advice::HugePage);
    let bytes = &mut pages[..run.size];
    bytes.copy_from_slice(&pattern(run.job.rank(), run.size));
    let samples = run.time(2, || {
        if leads {
            messenger.send(bytes, peer, PING)?;
        }
        messenger.receive(bytes, peer, PING)?;
        if !leads {
            messenger.send(bytes, peer, PING)?;
        }
        Ok(())
    })?;
    verify(bytes, Rank(0)).map(|()| samples)
}

pub fn tag_lat(run: &Run<'_>) -> Result<Samples> {
    ping_pong(run, &Messenger::new(run.job)?)
}

pub fn tag_depth(run: &Run<'_>) -> Result<Samples> {
    let messenger = Messenger::new(run.job)?;
    let start = |tag| messenger.start_receive(Buffer::empty(), run.peer(), Tag(tag));
    let _idle = (FIRST_IDLE_TAG..).take(run.depth).map(start).collect::<Result<Vec<_>, _>>()?;
    ping_pong(run, &messenger)
}

/// One rank's end of a stream.
struct Stream<'a> {
    messenger: &'a Messenger,
    whole: Buffer,
    slots: Vec<Buffer>,
    requests: Vec<Request<'a, Buffer>>,
}

impl<'a> Stream<'a> {
    fn new(run: &Run<'_>, messenger: &'a Messenger) -> Result<Self> {
        Self::over(Buffer::from_slice(&pattern(run.job.rank(), run.window() * run.size))?, run, messenger)
    }

    fn over(whole: Buffer, run: &Run<'_>, messenger: &'a Messenger) -> Result<Self> {
        let slot = |index| whole.slice(index * run.size, run.size);
        let slots = (0..run.window()).map(slot).collect::<Result<_, _>>()?;
        Ok(Self { messenger, whole, slots, requests: Vec::with_capacity(run.window()) })
    }

    /// Each rank starts a window of sends or receives and waits for them all. Then the receiver answers.
    fn step(&mut self) -> Result<()> {
        let Self { messenger, slots, requests, .. } = self;
        let leads = messenger.rank() == Rank(0);
        let peer = Rank(leads.into());
        for slot in slots.drain(..) {
            requests.push(match leads {
                true => messenger.start_send(slot, peer, STREAM)?,
                false => messenger.start_receive(slot, peer, STREAM)?,
            });
        }
        wait_all(requests, None)?;
        if leads {
            slots.extend(requests.drain(..).filter_map(|request| request.into_memory().ok()));
            messenger.receive::<u8>(&mut [], peer, WINDOW_DONE)?;
        } else {
            messenger.send::<u8>(&[], peer, WINDOW_DONE)?;
            slots.extend(requests.drain(..).filter_map(|request| request.into_memory().ok()));
        }
        Ok(())
    }

    fn verify(&self) -> Result<()> {
        verify(&self.whole.to_vec(), Rank(0))
    }

    fn time(mut self, run: &Run<'_>) -> Result<Samples> {
        let samples = run.time(run.window(), || self.step())?;
        self.verify().map(|()| samples)
    }
}

pub fn tag_stream(run: &Run<'_>) -> Result<Samples> {
    Stream::new(run, &Messenger::new(run.job)?)?.time(run)
}

pub fn paged_stream(run: &Run<'_>) -> Result<Samples> {
    let bytes = pattern(run.job.rank(), run.window() * run.size);
    let pages = bytes.chunks(CACHE_PAGE).map(Buffer::from_slice).collect::<Result<Vec<_>, _>>()?;
    Stream::over(Buffer::gather(pages)?, run, &Messenger::new(run.job)?)?.time(run)
}

/// Each of two threads has a stream, in a context of its own.
pub fn thread_rate(run: &Run<'_>) -> Result<Samples> {
    let messengers = [Messenger::new(run.job)?, Messenger::new(run.job)?];
    let (mut first, mut second) = (Stream::new(run, &messengers[0])?, Stream::new(run, &messengers[1])?);
    let windows = (THREAD_BYTES / (run.window() * run.size.max(1))).clamp(1, THREAD_WINDOWS);
    let flow = |stream: &mut Stream<'_>| (0..windows).try_for_each(|_| stream.step());
    let samples = run.time(2 * windows * run.window(), || {
        std::thread::scope(|scope| {
            let other = scope.spawn(|| flow(&mut second));
            flow(&mut first).and(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    })?;
    first.verify().and(second.verify()).map(|()| samples)
}

pub fn alltoall_lat(run: &Run<'_>) -> Result<Samples> {
    let (messenger, rank, size) = (Messenger::new(run.job)?, run.job.rank(), run.job.size());
    let others = || (1..size).map(|step| Rank((rank.0 + step) % size));
    // The inboxes, and then as many outboxes.
    let mut slots = vec![pattern(rank, run.size); 2 * others().len()];
    let mut requests = Vec::with_capacity(slots.len());
    let samples = run.time(1, || {
        let mut unused = slots.drain(..);
        for (peer, slot) in others().zip(&mut unused) {
            requests.push(messenger.start_receive(slot, peer, STREAM)?);
        }
        for (peer, slot) in others().zip(unused) {
            requests.push(messenger.start_send(slot, peer, STREAM)?);
        }
        wait_all(&mut requests, None)?;
        slots.extend(requests.drain(..).filter_map(|request| request.into_memory().ok()));
        Ok(())
    })?;
    others().zip(&slots).try_for_each(|(peer, inbox)| verify(inbox, peer)).map(|()| samples)
}

/// Every other rank sends to rank 0 as fast as it can. That one starts late, and works on each message.
pub fn flood(run: &Run<'_>) -> Result<Samples> {
    let messenger = Messenger::new(run.job)?;
    let senders = u64::from(messenger.size() - 1);
    let each = run.iterations.unwrap_or(FLOOD).div_ceil(senders);
    let mut bytes = pattern(Rank(1), run.size);
    let numbered = run.size.min(8);
    let mut micros = Vec::with_capacity((each * senders / FLOOD_BATCH + 1) as usize);
    if run.leads() {
        std::thread::sleep(Duration::from_millis(500));
        let (mut next, mut left) = (vec![0_u64; messenger.size() as usize], each * senders);
        while left > 0 {
            let (count, start) = (left.min(FLOOD_BATCH), Instant::now());
            for _ in 0..count {
                let source = messenger.receive(&mut bytes, ANY_SOURCE, STREAM)?.source;
                let number = &mut next[source.0 as usize];
                let is_next = bytes[..numbered] == number.to_le_bytes()[..numbered];
                ensure!(is_next, "message {number} of rank {source} is lost or out of order");
                *number += 1;
                let began = Instant::now();
                while began.elapsed() < WORK {}
            }
            micros.push(start.elapsed().as_secs_f64() * 1e6 / count as f64);
            left -= count;
        }
        ensure!(bytes[numbered..] == pattern(Rank(1), run.size)[numbered..], "the data is wrong");
    } else {
        for number in 0..each {
            bytes[..numbered].copy_from_slice(&number.to_le_bytes()[..numbered]);
            messenger.send(&bytes, Rank(0), STREAM)?;
        }
    }
    run.job.barrier()?;
    run.note("recoveries", messenger.statistics().recoveries);
    run.note("peak_memory_bytes", peak_memory()?);
    Ok(Samples { micros, iterations: each * senders })
}

/// The most memory that this process has had resident.
fn peak_memory() -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap_or_default();
    Ok(line.trim_end_matches("kB").trim().parse::<u64>()? << 10)
}
