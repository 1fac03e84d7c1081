//! Every rail of every host. A job's own traffic proves only the rails that it happens to take.
//!
//! Each host's first rank opens a node on each of its rails alone. All of them at once write to the next host's first
//! rank, by whichever port of that host they reach, and read the data back.

use std::time::Duration;

use anyhow::{Context, bail};
use portcullis::channel::adapters;
use portcullis::portals::{
    Ack, DescriptorOptions, EntryOptions, InterfaceKind, Limits, MatchEntry, MemoryDescriptor, Portal,
    PortalOptions, Transfer,
};
use portcullis::{Buffer, FabricKind, Node, ProcessId, Rank, Settings};

use super::origin::{pattern, verify};
use super::steps::Rig;

/// Long enough to be read by RDMA, in packets of the path's full size.
const LENGTH: usize = 70_000;

const PORTAL: Portal = Portal(0);

pub fn try_each(rig: &Rig<'_>) -> anyhow::Result<()> {
    let (job, hosts) = (rig.job, &rig.plan.hosts);
    let seat = hosts.iter().position(|ranks| ranks[0] == job.rank()).filter(|_| rig.is_first_ring);
    let Some(seat) = seat.filter(|_| job.node().device().is_some()) else {
        return rig.barrier().and_then(|()| rig.barrier());
    };
    let target = job.node().interface(InterfaceKind::MatchingPhysical, Limits::default())?;
    target.open_portal(Some(PORTAL), None, PortalOptions::empty())?;
    target.append(PORTAL, MatchEntry::new(&Buffer::zeroed(LENGTH)?).with(EntryOptions::GET))?;
    rig.barrier()?;

    let next = hosts[(seat + 1) % hosts.len()][0];
    let mut settings = job.node().settings().clone();
    let mut rails = Vec::from_iter(
        adapters(&settings).into_iter().flatten().map(|it| format!("{}:{}", it.name, it.port)),
    );
    // Every other step has used a lone rail.
    rails.retain({
        let is_lone = rails.len() == 1;
        move |_| !is_lone
    });
    // A rail that leads nowhere takes up to three time-outs to say so, and the other ranks wait for one of the job's.
    settings.timeout = (rig.clock.timeout / 4).max(Duration::from_secs(1));
    // First contact must not depend on the rail that is tried.
    settings.listen_beside(job.node());
    (settings.fabric, settings.port, settings.stats) = (Some(FabricKind::Verbs), None, false);
    let (id, limit) = (job.processes()[next.0 as usize], rig.clock.timeout * 3 / 4);
    let failures = std::thread::scope(|scope| {
        let trials = Vec::from_iter(rails.iter().map(|rail| {
            let mut settings = settings.clone();
            settings.device = Some(rail.clone());
            scope.spawn(move || try_one(&settings, (next, id), limit).map_err(|cause| (rail, cause)))
        }));
        Vec::from_iter(
            trials.into_iter().filter_map(|trial| trial.join().expect("a trial does not panic").err()),
        )
    });
    rig.barrier()?;
    let Some((_, cause)) = failures.first() else { return Ok(()) };
    let names = Vec::from_iter(failures.iter().map(|(rail, _)| rail.as_str())).join(", ");
    bail!("rank {next} is not reached from {names}: {cause:#}")
}

fn try_one(settings: &Settings, (rank, id): (Rank, ProcessId), limit: Duration) -> anyhow::Result<()> {
    let interface = Node::open(settings)?.interface(InterfaceKind::MatchingPhysical, Limits::default())?;
    let (events, sink) = (interface.create_event_queue(8)?, Buffer::zeroed(LENGTH)?);
    let transfer = |buffer: &Buffer| {
        let memory =
            MemoryDescriptor::new(buffer).reporting_to(events).with(DescriptorOptions::NO_SEND_EVENTS);
        interface.bind(memory).map(|descriptor| Transfer::new(descriptor, LENGTH, id, PORTAL).ack(Ack::Full))
    };
    let finish = || {
        let answer = interface.poll_events(&[events], limit)?;
        // Closing would wait for the answer too.
        let (_, event) = answer.with_context(|| {
            interface.node().abort();
            format!("there was no answer within {limit:.1?}")
        })?;
        match (event.failure, interface.peer_failure(id)) {
            (None, _) => anyhow::Ok(()),
            (Some(_), Some(cause)) => Err(cause.into()),
            (Some(failure), None) => Err(failure.into()),
        }
    };
    interface.put(&transfer(&Buffer::from_slice(&pattern(rank, LENGTH))?)?)?;
    finish()?;
    interface.get(&transfer(&sink)?)?;
    finish()?;
    verify("a put that was read back", &sink.to_vec(), rank)
}
