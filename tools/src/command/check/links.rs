//! Latency and bandwidth between pairs of ranks, one pair at a time for each.
//!
//! ```text
//! lower rank                     higher rank
//!   ◀──────────────────────────── knock: I am free
//!   puts and gets ──────────────▶ it only makes progress
//!   knock: I have finished ─────▶
//! ```
//!
//! Neither waits for a knock beyond the end of the round. So a rank that a bad link has held up
//! makes nobody else late, and a pair fails only when one of its own operations does.

use portcullis::Buffer;
use portcullis::portals::{Counter, EntryOptions, MatchEntry, Portal, PortalOptions, Transfer};

use super::Examiner;
use super::findings::{Finding, Link, Speed};
use super::origin::{Clock, Origin, pattern, verify};

const PORTAL: Portal = Portal(0);

/// The match bits of the memory that is measured. A round's knocks have its number.
const DATA: u64 = u64::MAX;

const LONG: usize = 1 << 20;
const IN_FLIGHT: usize = 4;

/// A measurement ends after so many operations, unless its time is up sooner.
const MOST_PINGS: usize = 2000;
const MOST_LONG: usize = 1000;

/// The rounds share this much of the check's time. One that would start later is left out.
const SHARE: f64 = 0.45;

pub fn measure(&Examiner { job, interface, plan, clock, tell }: &Examiner<'_>) -> anyhow::Result<()> {
    // Every rank takes the portal, so that all number the next ones alike.
    interface.open_portal(Some(PORTAL), None, PortalOptions::empty())?;
    let partners = plan.partners(job.rank());
    if partners.iter().all(Option::is_none) {
        return Ok(());
    }
    interface
        .append(PORTAL, MatchEntry::new(&Buffer::zeroed(LONG)?).matching(DATA, 0).with(EntryOptions::GET))?;
    let listen = |round| {
        let knocks = interface.create_counter()?;
        let entry = MatchEntry::new(&Buffer::empty()).matching(round, 0).counting(knocks);
        interface.append(PORTAL, entry.with(EntryOptions::COUNT_OPERATIONS)).map(|_| knocks)
    };
    let knocks: Vec<Counter> = (0..partners.len() as u64).map(listen).collect::<Result<_, _>>()?;
    let memory = [Buffer::zeroed(LONG)?, Buffer::zeroed(LONG)?];

    for (round, partner) in partners.iter().enumerate().filter_map(|(round, it)| Some((round, (*it)?))) {
        let budget = clock.limit.mul_f64(SHARE);
        if clock.now() > budget {
            break;
        }
        let end = budget * (round as u32 + 1) / plan.rounds() as u32;
        let await_knock = || interface.poll_counters(&[(knocks[round], 1)], end.saturating_sub(clock.now()));
        let origin = Origin::new(interface, partner, PORTAL, clock)?;
        let outcome = if job.rank() < partner {
            origin.knock(DATA).and_then(|()| {
                await_knock()?;
                let speed = exercise(&origin, &memory, clock);
                speed.and_then(|speed| origin.knock(round as u64).map(|()| Some(speed)))
            })
        } else {
            origin.knock(round as u64).and_then(|()| Ok(await_knock().map(|_| None)?))
        };
        if let Some(outcome) = outcome.map_err(|cause| format!("{cause:#}")).transpose() {
            let fabric = job.node().fabric_towards(job.processes()[partner.0 as usize]);
            tell(Finding::Link(Link {
                partner: partner.0,
                fabric: fabric.map(|it| it.to_string()),
                outcome,
            }));
        }
    }
    Ok(())
}

/// Everyone writes the target's own pattern to it, so a second visitor spoils nothing.
fn exercise(origin: &Origin<'_>, [source, sink]: &[Buffer; 2], clock: &Clock) -> anyhow::Result<Speed> {
    let interface = origin.interface;
    source.write(0, &pattern(origin.target, LONG))?;
    sink.write(0, &vec![0_u8; LONG])?;
    let ping = origin.transfer(&source.slice(0, 8)?, DATA)?;
    let (put, get) = (origin.transfer(source, DATA)?, origin.transfer(sink, DATA)?);

    let (mut trips, start) = (Vec::new(), clock.now());
    while trips.len() < 3 || (trips.len() < MOST_PINGS && clock.now() - start < clock.measurement) {
        let sent = clock.now();
        interface.put(&ping)?;
        origin.finish()?;
        trips.push(clock.now() - sent);
    }
    trips.sort_unstable();

    let speed = Speed {
        latency_microseconds: trips[trips.len() / 2].as_secs_f64() * 1e6 / 2.0,
        put_bytes_per_second: stream(origin, clock, &put, |it| interface.put(it))?,
        get_bytes_per_second: stream(origin, clock, &get, |it| interface.get(it))?,
    };
    verify("a put that was read back", &sink.to_vec(), origin.target).map(|()| speed)
}

/// The bytes a second of a run of long operations. The first, which pins the memory, is not timed.
fn stream(
    origin: &Origin<'_>,
    clock: &Clock,
    transfer: &Transfer,
    issue: impl Fn(&Transfer) -> portcullis::Result<()>,
) -> anyhow::Result<f64> {
    let first = clock.now();
    issue(transfer)?;
    origin.finish()?;
    let start = clock.now();
    if start - first > clock.measurement {
        return Ok(LONG as f64 / (start - first).as_secs_f64());
    }
    let (mut issued, mut finished) = (0, 0);
    loop {
        while issued < MOST_LONG.min(finished + IN_FLIGHT)
            && (issued == 0 || clock.now() - start < clock.measurement)
        {
            issue(transfer)?;
            issued += 1;
        }
        if finished == issued {
            return Ok((finished * LONG) as f64 / (clock.now() - start).as_secs_f64());
        }
        origin.finish()?;
        finished += 1;
    }
}
