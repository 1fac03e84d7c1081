//! Joining the job, and nothing else.

use anyhow::ensure;
use portcullis::Job;
use portcullis::sim::Process;

pub fn run(job: &Job, process: &Process) -> anyhow::Result<()> {
    let (rank, size) = (job.rank().0, job.size());
    ensure!((rank, size) == (process.rank(), process.size()), "it takes itself for rank {rank} of {size}");
    for (other, &id) in (0..).zip(job.processes()) {
        ensure!(process.other(other).id() == Some(id), "it has the wrong id, {id}, for rank {other}");
    }
    Ok(())
}
