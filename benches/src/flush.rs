//! The flush of device memory, on host memory that is marked as a device's.

use anyhow::{Context, Result};
use portcullis::Buffer;
use portcullis::channel::{Endpoint, Placement};

use crate::run::{Run, Samples};

/// Rank 0 flushes, on a channel to itself. It needs an adapter.
pub fn flush_lat(run: &Run<'_>) -> Result<Samples> {
    let samples = if run.leads() { time_flushes(run) } else { run.time(1, || Ok(())) }?;
    run.job.barrier()?;
    Ok(samples)
}

fn time_flushes(run: &Run<'_>) -> Result<Samples> {
    let mut settings = run.job.node().settings().clone();
    (settings.flush, settings.port) = (true, None);
    let endpoint = Endpoint::open(&settings).context("a flush needs an adapter")?;
    let listener = endpoint.listen();
    let _sender = until(|| endpoint.connect(listener.handle()))?;
    let receiver = until(|| listener.accept())?;
    let memory = receiver.register(&Buffer::zeroed(run.size)?, Placement::DEVICE)?;
    let (spans, mut lengths) = ([memory.span(0, run.size)?], Default::default());
    run.time(1, || match receiver.flush(&spans)? {
        Some(flush) => until(|| Ok(receiver.test(flush, &mut lengths)?.map(drop))),
        None => Ok(()),
    })
}

fn until<T>(mut attempt: impl FnMut() -> portcullis::Result<Option<T>>) -> Result<T> {
    loop {
        if let Some(value) = attempt()? {
            return Ok(value);
        }
    }
}
