//! Every rank floods the first, which is slow and has little room, so that the job must recover.

use std::time::Duration;

use anyhow::ensure;
use portcullis::message::{ANY_SOURCE, Messenger, Options, Tag, wait_all};
use portcullis::sim::Process;
use portcullis::{Job, Rank};

use super::report::note_figure;

const FLOOD: Tag = Tag(0);
const LONG: Tag = Tag(1);
const RING: Tag = Tag(2);

/// One rank in so many first sends a long message, which is received last.
const LONG_EVERY: usize = 16;
const LONG_WORDS: usize = 2000;

/// The words of a rank's message of this number.
fn words(rank: u32, number: u32) -> Vec<u32> {
    let count = [1, 2, 9, 40, 300][(rank + number) as usize % 5];
    (0..count).map(|index| (rank << 16 | number) + index).collect()
}

pub fn run(job: &Job, process: &Process) -> anyhow::Result<()> {
    let (rank, size) = (job.rank().0, job.size());
    let count = (640 / size).max(6);
    let mut options = Options::new(job.node().settings());
    (options.overflow_size, options.shares) = (256 * size.max(24) as usize, false);
    (options.eager_size, options.fragment_size, options.send_slots) = (512, 1024, 8);
    let messenger = Messenger::with_options(job, options)?;

    // The ring is traffic between bystanders, which every recovery halts.
    let previous = (rank + size - 1) % size;
    let from_ring = messenger.start_receive(vec![0_u32], Rank(previous), RING)?;
    let mut sends = Vec::new();
    if (rank as usize).is_multiple_of(LONG_EVERY) {
        sends.push(messenger.start_send(vec![rank; LONG_WORDS], Rank(0), LONG)?);
    }
    for number in 0..count {
        process.spend(Duration::from_micros(process.random(10)));
        sends.push(messenger.start_send(words(rank, number), Rank(0), FLOOD)?);
    }
    sends.push(messenger.start_send(vec![rank], Rank((rank + 1) % size), RING)?);
    if rank == 0 {
        absorb(&messenger, process, count)?;
    }
    wait_all(&mut sends, None)?;
    ensure!(from_ring.wait()?.1 == [previous], "the message from rank {previous} is wrong");

    job.barrier()?;
    ensure!(messenger.try_probe(ANY_SOURCE, None)?.is_none(), "a message came twice");
    note_figure("recoveries", messenger.statistics().recoveries);
    Ok(())
}

fn absorb(messenger: &Messenger, process: &Process, count: u32) -> anyhow::Result<()> {
    while messenger.statistics().recoveries == 0 {
        process.spend(Duration::from_micros(100));
    }
    let (mut next, mut inbox) = (vec![0; messenger.size() as usize], vec![0_u32; LONG_WORDS]);
    for _ in 0..count * messenger.size() {
        process.spend(Duration::from_micros(process.random(8)));
        let status = messenger.receive(&mut inbox, ANY_SOURCE, FLOOD)?;
        let (Rank(source), received) = (status.source, &inbox[..status.count::<u32>()]);
        let number = &mut next[source as usize];
        ensure!(
            received == words(source, *number),
            "message {number} of rank {source} is wrong or out of order"
        );
        *number += 1;
    }
    for source in (0..messenger.size()).step_by(LONG_EVERY) {
        messenger.receive(&mut inbox, Rank(source), LONG)?;
        ensure!(inbox == [source; LONG_WORDS], "the long message of rank {source} is wrong");
    }
    Ok(())
}
