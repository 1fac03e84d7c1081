//! Links between two guests that fail under traffic. [`hosts`](crate::hosts) runs these.
//!
//! `TEST_OUTAGE` sets the seconds for which the only link is down.

use std::process::{Command, Stdio};
use std::time::Duration;

use portcullis::channel::{Endpoint, Handle, Placement};
use portcullis::message::Messenger;
use portcullis::{Buffer, Result, Settings};

use crate::channels::obtain;
use crate::crew::{Crew, TIMEOUT, settings, until};
use crate::hosts::{Story, opposite};
use crate::paths::{arrange, has_gid};
use crate::protocols;
use crate::station::Station;

pub const STORIES: [(&str, Story); 6] = [
    ("outages: the only link", the_only_link_goes_down),
    ("outages: flaps", the_only_link_flaps),
    ("outages: an address", an_address_is_removed_and_added),
    ("outages: a full queue", a_local_queue_drops_packets),
    ("outages: a channel", a_channel_outlasts_its_link),
    ("outages: a rail", a_rail_goes_down_for_good),
];

fn hasty() -> Settings {
    let mut settings = settings(None);
    settings.timeout = Duration::from_secs(2);
    settings
}

fn prepare(crew: &Crew, interfaces: &str) {
    arrange(crew, &format!("rxe {interfaces}"));
    until(|| has_gid("ffff:c000"));
    crew.meet();
}

/// Repeats `round` on every rank: once, then while the second guest runs `script`, and once more.
fn during(crew: &Crew, script: &str, mut round: impl FnMut(u32) -> Result<()>) -> Result<()> {
    round(0)?;
    crew.meet();
    let spawn = || Command::new("sh").args(["-ec", script]).stdin(Stdio::null()).spawn().unwrap();
    let (mut saboteur, mut is_over) = ((crew.rank == 2).then(spawn), false);
    for number in 1.. {
        nix::unistd::alarm::set((TIMEOUT.as_secs() + 2 * seconds_down()) as u32);
        round(number)?;
        if is_over {
            break;
        }
        let status = saboteur.as_mut().and_then(|child| child.try_wait().unwrap());
        assert!(status.is_none_or(|status| status.success()), "{script}");
        is_over = crew.trade(&[status.is_some().into()]).contains(&vec![1]);
    }
    Ok(())
}

/// Puts, gets, messages and collectives, each of which checks its data.
fn traffic_survives(crew: &Crew, length: usize, script: &str) -> Result<()> {
    let job = crew.join(&hasty())?;
    let (station, messenger) = (Station::on(job.interface()?, length)?, Messenger::new(&job)?);
    job.barrier()?;
    during(crew, script, |round| {
        station.tour(opposite(crew))?;
        protocols::messages(&messenger, (3, 10_000), round)?;
        protocols::collective(&job.world(), round)
    })?;
    job.barrier()
}

fn seconds_down() -> u64 {
    std::env::var("TEST_OUTAGE").map_or(6, |seconds| seconds.parse().unwrap())
}

fn outage() -> String {
    format!("ip link set eth0 down; sleep {}; ip link set eth0 up", seconds_down())
}

fn the_only_link_goes_down(crew: &Crew) -> Result<()> {
    prepare(crew, "eth0");
    traffic_survives(crew, 70_000, &outage())
}

fn the_only_link_flaps(crew: &Crew) -> Result<()> {
    prepare(crew, "eth0");
    traffic_survives(
        crew,
        70_000,
        "for flap in 1 2 3; do ip link set eth0 down; sleep 0.5; ip link set eth0 up; sleep 2; done",
    )
}

fn an_address_is_removed_and_added(crew: &Crew) -> Result<()> {
    prepare(crew, "eth0");
    traffic_survives(
        crew,
        70_000,
        "ip address del 192.0.2.2/24 dev eth0; sleep 3; ip address add 192.0.2.2/24 dev eth0",
    )
}

fn a_local_queue_drops_packets(crew: &Crew) -> Result<()> {
    prepare(crew, "eth0");
    let change = "/usr/sbin/tc qdisc replace dev eth0 root netem";
    traffic_survives(
        crew,
        70_000,
        &format!("{change} limit 2 delay 5ms; sleep 2; {change} limit 1000 delay 0ms"),
    )
}

fn a_channel_outlasts_its_link(crew: &Crew) -> Result<()> {
    const WORDS: usize = 40_000;
    prepare(crew, "eth0");
    let (endpoint, buffer) = (Endpoint::open(&hasty())?, Buffer::zeroed(4 * WORDS)?);
    let listener = endpoint.listen();
    let handle = crew.trade(&listener.handle().to_bytes()).swap_remove(opposite(crew).0 as usize);
    // The first guest's ranks send to the second's in one pair, and receive in the other.
    if [0, 3].contains(&crew.rank) {
        let handle = Handle::from_bytes(handle.try_into().unwrap()).unwrap();
        let sender = obtain(|| endpoint.connect(handle))?;
        let memory = sender.register(&buffer, Placement::HOST)?;
        return during(crew, &outage(), |round| {
            buffer.write(0, &vec![round; WORDS])?;
            let request = obtain(|| sender.send(memory.span(0, 4 * WORDS)?, 0))?;
            obtain(|| sender.test(request)).map(drop)
        });
    }
    let receiver = obtain(|| listener.accept())?;
    let memory = receiver.register(&buffer, Placement::HOST)?;
    during(crew, &outage(), |round| {
        let request = obtain(|| receiver.receive(&[(memory.span(0, 4 * WORDS)?, 0)]))?;
        obtain(|| Ok(receiver.test(request, &mut Default::default())?.map(drop)))?;
        assert!(buffer.to_vec::<u32>() == [round; WORDS]);
        Ok(())
    })
}

/// It is the rail of first contact too.
fn a_rail_goes_down_for_good(crew: &Crew) -> Result<()> {
    prepare(crew, "eth0 eth1");
    traffic_survives(crew, 300_000, "ip link set eth0 down; sleep 5")?;
    arrange(crew, "ip link set eth0 up");
    Ok(())
}
