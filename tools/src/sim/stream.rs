//! Rank 0 sends to rank 1: one message for the latency, and then a stream for the bandwidth.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Result, ensure};
use portcullis::message::{Memory, Messenger, Request, Tag};
use portcullis::sim::Process;
use portcullis::{Buffer, Job, Node, Rank};

use super::report::note_figure;
use super::{MemoryKind, Parameters};

const DEFAULT_SIZE: usize = 1 << 20;

/// A stream has so many bytes, in no fewer and no more messages than these.
const STREAM_BYTES: usize = 128 << 20;
const MESSAGES: (usize, usize) = (4, 2048);

/// The same, for what is in flight at once.
const WINDOW_BYTES: usize = 8 << 20;
const WINDOW: (usize, usize) = (2, 32);

const SENDER: Rank = Rank(0);
const RECEIVER: Rank = Rank(1);
const DATA: Tag = Tag(0);
const TIME: Tag = Tag(1);

trait Block: Memory + Sized {
    fn of(bytes: Vec<u8>) -> Result<Self>;

    fn bytes(self) -> Vec<u8>;
}

impl Block for Buffer {
    fn of(bytes: Vec<u8>) -> Result<Self> {
        Ok(Self::from_slice(&bytes)?)
    }

    fn bytes(self) -> Vec<u8> {
        self.to_vec()
    }
}

impl Block for Vec<u8> {
    fn of(bytes: Vec<u8>) -> Result<Self> {
        Ok(bytes)
    }

    fn bytes(self) -> Vec<u8> {
        self
    }
}

pub(super) fn run(job: &Job, process: &Process, parameters: &Parameters) -> Result<()> {
    ensure!(job.size() >= 2, "a stream needs two ranks");
    let (messenger, size) = (Messenger::new(job)?, parameters.size.unwrap_or(DEFAULT_SIZE));
    let end = End {
        messenger: &messenger,
        node: job.node(),
        process,
        size,
        is_fresh: parameters.memory == MemoryKind::Fresh,
    };
    match parameters.memory {
        _ if job.rank() > RECEIVER => {}
        MemoryKind::Buffer => end.measure::<Buffer>()?,
        MemoryKind::Reused | MemoryKind::Fresh => end.measure::<Vec<u8>>()?,
    }
    Ok(job.barrier()?)
}

struct End<'a> {
    messenger: &'a Messenger,
    node: &'a Node,
    process: &'a Process,
    size: usize,
    is_fresh: bool,
}

impl End<'_> {
    fn sends(&self) -> bool {
        self.messenger.rank() == SENDER
    }

    fn fitting(&self, bytes: usize, (least, most): (usize, usize)) -> usize {
        (bytes / self.size.max(1)).clamp(least, most)
    }

    fn measure<B: Block>(&self) -> Result<()> {
        let (window, messages) = (self.fitting(WINDOW_BYTES, WINDOW), self.fitting(STREAM_BYTES, MESSAGES));
        let pattern: Vec<u8> =
            (0..self.size).map(|index| (index ^ index >> 8 ^ index >> 16) as u8 | 1).collect();
        // The first use of each block, and of the connection, is not measured.
        let warming = if self.is_fresh { window } else { 4 * window };
        let count = if self.is_fresh { warming + 1 + messages } else { window };
        let make = |_| B::of(if self.sends() { pattern.clone() } else { vec![0; self.size] });
        let mut blocks = (0..count).map(make).collect::<Result<VecDeque<_>>>()?;
        self.time(&mut blocks, warming, window)?;
        let registered = self.node.registrations();
        let (one, all) = (self.time(&mut blocks, 1, 1)?, self.time(&mut blocks, messages, window)?);
        note_figure("registrations", self.node.registrations() - registered);
        if !self.sends() {
            note_figure("latency_microseconds", one.as_nanos() as f64 / 1e3);
            note_figure(
                "bandwidth_gb_s",
                ((messages * self.size) as f64 / all.as_nanos() as f64 * 1e3).round() / 1e3,
            );
        }
        ensure!(blocks.into_iter().all(|block| block.bytes() == pattern), "the data is wrong");
        Ok(())
    }

    /// Moves messages through the blocks in turn. At the receiver, it is the time from the first send to the last receive's end.
    fn time<B: Block>(&self, blocks: &mut VecDeque<B>, messages: usize, window: usize) -> Result<Duration> {
        let mut started = [0_u64];
        if self.sends() {
            self.messenger.receive::<u8>(&mut [], RECEIVER, TIME)?;
            started = [self.process.now().as_nanos() as u64];
        }
        let mut requests = VecDeque::<Request<'_, B>>::new();
        for index in 0..messages + window {
            if index == window && !self.sends() {
                self.messenger.send::<u8>(&[], SENDER, TIME)?;
            }
            if let Some(request) = requests.pop_front_if(|_| index >= window) {
                blocks.push_back(request.wait()?.1);
            }
            if let Some(block) = blocks.pop_front_if(|_| index < messages) {
                let messenger = self.messenger;
                requests.push_back(if self.sends() {
                    messenger.start_send(block, RECEIVER, DATA)?
                } else {
                    messenger.start_receive(block, SENDER, DATA)?
                });
            }
        }
        let ended = self.process.now();
        if self.sends() {
            // The time must not share the link with what it measures.
            self.messenger.receive::<u8>(&mut [], RECEIVER, TIME)?;
            self.messenger.send(&started, RECEIVER, TIME)?;
        } else {
            self.messenger.send::<u8>(&[], SENDER, TIME)?;
            self.messenger.receive(&mut started, SENDER, TIME)?;
        }
        Ok(ended - Duration::from_nanos(started[0]))
    }
}
