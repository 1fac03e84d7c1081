//! Passes a message around a ring of ranks. Each hop is a put that a counter triggers, so no rank
//! but the first lifts a finger: `portcullis run -n 4 ring`.

use portcullis::portals::{Action, MatchEntry, MemoryDescriptor, PortalOptions, Transfer};
use portcullis::{Buffer, Job, Rank};

const LAPS: u64 = 100;

fn main() -> portcullis::Result<()> {
    let job = Job::join()?;
    let (rank, next) = (job.rank(), Rank((job.rank().0 + 1) % job.size()));
    let interface = job.interface()?;

    // The message lands in this buffer, is counted, and is sent on from it.
    let message = Buffer::from_slice(if rank == Rank(0) { b"open sesame" } else { b"..........." })?;
    let arrivals = interface.create_counter()?;
    let portal = interface.open_portal(None, None, PortalOptions::empty())?;
    interface.append(portal, MatchEntry::new(&message).counting(arrivals))?;
    let onward = Transfer::new(interface.bind(MemoryDescriptor::new(&message))?, message.len(), next, portal);

    // Rank 0 starts each lap when the one before has come back. The others pass on what arrives.
    let is_first = u64::from(rank == Rank(0));
    for arrival in 1..=LAPS - is_first {
        interface.trigger(arrivals, arrival, Action::Put(onward))?;
    }
    job.barrier()?;
    if rank == Rank(0) {
        interface.put(&onward)?;
    }
    interface.wait_counter(arrivals, LAPS, None)?;

    let text = String::from_utf8_lossy(&message.to_vec()).into_owned();
    if let Some(fabric) = job.node().fabric_towards(job.processes()[next.0 as usize]) {
        println!("rank {rank} passed {text:?} to rank {next} {LAPS} times, over {fabric}");
    }
    job.barrier()
}
