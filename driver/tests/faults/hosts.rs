//! Faults of the link and the device, between two guests with two ranks each. `make test-hosts` runs it.
//!
//! The ranks' own lines use the guests' second link, which no fault touches. `TEST_FAULT` chooses by name.

use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, socket};
use portcullis::message::Messenger;
use portcullis::{Error, ErrorKind, FabricKind, Job, Node, Rank, Result};

use crate::crew::{Crew, Lines, assert_says, conduct, now, settings, until};
use crate::protocols::{self, until_failure};
use crate::scarcity::exercise;
use crate::station::Station;

pub type Story = fn(&Crew) -> Result<()>;

const MEETING_PLACE: &str = "198.51.100.1:5000";
const TIMEOUT: Duration = Duration::from_secs(5);

/// Runs a command on each guest whose number is in `guests`, and returns when all ranks know it done.
fn on(crew: &Crew, guests: &[u32], command: &str) {
    crew.meet();
    if crew.rank.is_multiple_of(2) && guests.contains(&(crew.rank / 2 + 1)) {
        let mut words = command.split(' ');
        let status = Command::new(words.next().unwrap()).args(words).stdin(Stdio::null()).status().unwrap();
        assert!(status.success(), "{command}");
    }
    crew.meet();
}

/// It changes the queue in place. While one is being swapped, sends fail, and soft-RoCE ends their queue pairs.
fn impair(crew: &Crew, how: &str) {
    on(crew, &[1, 2], &format!("/usr/sbin/tc qdisc change dev eth0 root netem {how}"));
}

fn mend(crew: &Crew) {
    impair(crew, "loss 0% delay 0ms");
}

fn join(crew: &Crew) -> Result<Job> {
    let mut settings = settings(None);
    (settings.timeout, settings.explain_after) = (TIMEOUT, Some(4 * TIMEOUT));
    settings.outage = Duration::ZERO;
    crew.join(&settings)
}

/// The rank in the same place on the other guest.
pub fn opposite(crew: &Crew) -> Rank {
    Rank(crew.rank ^ 2)
}

/// Checks the error of an operation with the opposite rank, and that neighbours still work together.
fn survive(crew: &Crew, job: &Job, error: &Error, since: Duration) -> Result<()> {
    let (far, delay) = (opposite(crew), now() - since);
    eprintln!("rank {} heard after {delay:.1?}: {error}", crew.rank);
    assert_says(
        error,
        ErrorKind::PeerFailed,
        &[&format!("rank {far} (pid "), &format!("on guest{}", far.0 / 2 + 1)],
    );
    assert!(delay < 2 * TIMEOUT, "after {delay:?}");
    assert_eq!(job.barrier().unwrap_err().kind(), ErrorKind::PeerFailed);
    let neighbours = job.group(&[Rank(crew.rank & 2), Rank(crew.rank | 1)])?;
    (0..8).try_for_each(|round| protocols::collective(&neighbours, round))?;
    crew.meet();
    Ok(())
}

fn loss_and_reordering_lose_nothing(crew: &Crew) -> Result<()> {
    impair(crew, "loss 2% delay 1ms reorder 10%");
    let job = join(crew)?;
    exercise(&job, 200_000)?;
    assert_eq!(
        job.node().fabric_towards(job.processes()[opposite(crew).0 as usize]),
        Some(FabricKind::Verbs)
    );
    mend(crew);
    Ok(())
}

/// A raw socket gets a copy of each datagram that comes to this guest.
fn packets_carry_the_traffic_class(crew: &Crew) -> Result<()> {
    const ROCE_PORT: [u8; 2] = 4791_u16.to_be_bytes();
    let tap = socket(AddressFamily::Inet, SockType::Raw, SockFlag::SOCK_NONBLOCK, SockProtocol::Udp).unwrap();
    let mut settings = settings(None);
    (settings.traffic_class, settings.service_level) = (104, 3);
    let (station, ids) = Station::each(crew, &settings, 8)?;
    station.visit(ids[opposite(crew).0 as usize], 8)?;
    let (mut headers, mut classes) = ([0; 28], Vec::new());
    while recv(tap.as_raw_fd(), &mut headers, MsgFlags::empty()).is_ok() {
        classes.extend((headers[22..24] == ROCE_PORT).then_some(headers[1]));
    }
    assert!(!classes.is_empty() && classes.iter().all(|&class| class == 104), "{classes:?}");
    crew.meet();
    Ok(())
}

/// It strikes a connection in use, and one that is being made.
fn a_brief_outage_loses_nothing(crew: &Crew) -> Result<()> {
    let job = join(crew)?;
    let (station, messenger) = (Station::on(job.interface()?, 300_000)?, Messenger::new(&job)?);
    let (lone, ids) = Station::each(crew, &settings(None), 8)?;
    station.visit(opposite(crew), 8)?;
    impair(crew, "loss 100%");
    let (put, call) = (
        station.start(opposite(crew), &station.memory, true)?,
        lone.start(ids[opposite(crew).0 as usize], &lone.memory, true)?,
    );
    assert!(lone.interface.poll_events(&[lone.events], Duration::from_millis(700))?.is_none());
    mend(crew);
    station.finish(put).and(lone.finish(call))?;
    protocols::messages(&messenger, (3, 30_000), 0)?;
    crew.meet();
    Ok(())
}

/// Ranks 0 and 2 are in the middle of transfers. Ranks 1 and 3 send nothing, and only wait.
fn a_link_that_stays_down_fails_what_crosses_it(crew: &Crew) -> Result<()> {
    let job = join(crew)?;
    let (station, messenger) = (Station::on(job.interface()?, 300_000)?, Messenger::new(&job)?);
    station.tour(opposite(crew))?;
    on(crew, &[2], "ip link set eth0 down");
    let since = now();
    let error = until_failure(|_| match crew.rank % 2 {
        0 => station.tour(opposite(crew)),
        _ => messenger.receive(&mut [0_u8], opposite(crew), None).map(drop),
    });
    let cause = if crew.rank < 2 { "check the link" } else { "the link of our adapter rxe0:1 is down" };
    survive(crew, &job, &error, since)?;
    assert_says(&error, ErrorKind::PeerFailed, &[cause]);
    on(crew, &[2], "ip link set eth0 up");
    Ok(())
}

/// As when a firewall lets TCP through, and not RoCE.
fn a_silent_adapter_is_noticed_though_the_side_channel_lives(crew: &Crew) -> Result<()> {
    let mut settings = settings(None);
    (settings.timeout, settings.address) = (TIMEOUT, Some([198, 51, 100, 1 + crew.rank as u8 / 2].into()));
    settings.outage = Duration::ZERO;
    let job = crew.join(&settings)?;
    let station = Station::on(job.interface()?, 8)?;
    crew.meet();
    station.visit(opposite(crew), 8)?;
    impair(crew, "loss 100%");
    let since = now();
    let error = station.visit(opposite(crew), 8).unwrap_err();
    survive(crew, &job, &error, since)?;
    assert_says(&error, ErrorKind::PeerFailed, &["its adapter stopped answering"]);
    mend(crew);
    Ok(())
}

/// Soft-RoCE serves those who have it open until they close, and its removal waits for that.
fn a_removed_device_is_refused_to_newcomers_and_let_go(crew: &Crew) -> Result<()> {
    let job = join(crew)?;
    let station = Station::on(job.interface()?, 300_000)?;
    crew.meet();
    station.tour(opposite(crew))?;
    let remove = || Command::new("rdma").args(["link", "delete", "rxe0"]).spawn().unwrap();
    let removal = (crew.rank == 2).then(remove);
    if crew.rank >= 2 {
        until(|| {
            Node::open(&settings(FabricKind::Verbs)).is_err_and(|error| error.kind() == ErrorKind::Device)
        });
    }
    crew.meet();
    station.tour(opposite(crew))?;
    crew.meet();
    if crew.rank < 2 {
        until(|| station.interface.peer_failure(opposite(crew)).is_some());
        let error = station.tour(opposite(crew)).unwrap_err();
        assert_says(&error, ErrorKind::PeerFailed, &[&format!("rank {} (pid", opposite(crew)), "guest2"]);
    }
    drop((station, job));
    assert!(removal.is_none_or(|mut removal| removal.wait().unwrap().success()));
    Ok(())
}

/// The lines between this guest's ranks and the other's.
fn lines_across(listener: Option<&TcpListener>) -> Lines {
    let line = |(near, far)| {
        let mut called = listener.map(|listener| listener.accept().unwrap().0);
        until(|| {
            called = called.take().or_else(|| TcpStream::connect(MEETING_PLACE).ok());
            called.is_some()
        });
        let line = called.unwrap();
        line.set_nodelay(true).unwrap();
        (if listener.is_some() { (near, far) } else { (far, near) }, line.into())
    };
    [(0, 2), (0, 3), (1, 2), (1, 3)].into_iter().map(line).collect()
}

#[test]
#[ignore = "a part for two guests to play"]
fn a_guest_suffers_each_fault() {
    let first = if std::env::var("GUEST").expect("this runs under tools/vm --each") == "1" { 0 } else { 2 };
    let listener = (first == 0).then(|| TcpListener::bind(MEETING_PLACE).unwrap());
    let stories: [(&str, Story); _] = [
        ("the traffic class", packets_carry_the_traffic_class),
        ("loss and reordering", loss_and_reordering_lose_nothing),
        ("a brief outage", a_brief_outage_loses_nothing),
        ("a silent adapter", a_silent_adapter_is_noticed_though_the_side_channel_lives),
        ("a link that stays down", a_link_that_stays_down_fails_what_crosses_it),
        ("a removed device", a_removed_device_is_refused_to_newcomers_and_let_go),
    ];
    let queue = Command::new("/usr/sbin/tc").args(["qdisc", "add", "dev", "eth0", "root", "netem"]).status();
    assert!(queue.unwrap().success());
    let chosen = std::env::var("TEST_FAULT").unwrap_or_default();
    let others = crate::paths::STORIES.into_iter().chain(crate::outages::STORIES);
    for (name, story) in stories.into_iter().chain(others).filter(|(name, _)| name.contains(&chosen)) {
        let (lines, start) = (lines_across(listener.as_ref()), now());
        assert_eq!(conduct(first..first + 2, 4, lines, story), []);
        eprintln!("{name}: ok, {:.1?}", now() - start);
    }
}

#[test]
#[ignore = "boots two guests"]
fn two_guests_suffer_faults_of_their_link_and_device() {
    let mut guests = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../tools/vm"));
    guests.args(["--each", "--timeout", "300"]).arg(std::env::current_exe().unwrap());
    let status =
        guests.args(["--exact", "--ignored", "--nocapture", "hosts::a_guest_suffers_each_fault"]).status();
    assert!(status.unwrap().success());
}
