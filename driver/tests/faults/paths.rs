//! Finding the path between two guests whose devices and addresses mislead. [`hosts`](crate::hosts) runs these.

use std::process::{Command, Stdio};
use std::time::Duration;

use portcullis::{ErrorKind, FabricKind, Job, Node, ProcessId, Result, Settings};

use crate::crew::{Crew, assert_says, settings, until};
use crate::hosts::{Story, opposite};
use crate::scarcity::exercise;
use crate::station::Station;

pub const STORIES: [(&str, Story); 5] = [
    ("paths: a subnet for each rail", ranks_spread_over_rails_that_have_a_subnet_each),
    ("paths: dead ends", ports_that_lead_nowhere_are_passed_over),
    ("paths: none", with_no_path_the_error_lists_the_ports_of_both_ends),
    ("paths: a GID that moves", a_gid_is_found_again_when_it_moves),
    ("paths: IPv6", hosts_with_only_ipv6_run_a_job_and_find_a_bare_nid),
];

/// `rxe INTERFACE...` replaces a guest's devices. `dummy NAME [ADDRESS]` adds an interface that leads nowhere.
const PRELUDE: &str = r#"set -e
rxe() {
    for old in $(ls /sys/class/infiniband); do rdma link delete "$old"; done
    n=0; for interface; do rdma link add "rxe$n" type rxe netdev "$interface"; n=$((n + 1)); done
}
dummy() { ip link add "$1" type dummy; [ -z "$2" ] || ip address add "$2" dev "$1"; ip link set "$1" up; }
"#;

/// Runs a script on both guests, in which `$GUEST` is 1 or 2.
pub fn arrange(crew: &Crew, script: &str) {
    crew.meet();
    if crew.rank.is_multiple_of(2) {
        let status =
            Command::new("sh").args(["-c", &format!("{PRELUDE}{script}")]).stdin(Stdio::null()).status();
        assert!(status.unwrap().success(), "{script}");
    }
    crew.meet();
}

fn hasty() -> Settings {
    let mut settings = settings(None);
    settings.timeout = Duration::from_secs(3);
    settings
}

/// Whether the kernel has entered this guest's address in the first device's table, which it does in its own time.
pub fn has_gid(prefix: &str) -> bool {
    let read = |index| std::fs::read_to_string(format!("/sys/class/infiniband/rxe0/ports/1/gids/{index}"));
    (0..8).any(|index| read(index).is_ok_and(|gid| gid.contains(prefix)))
}

fn run(crew: &Crew, settings: &Settings) -> Result<Job> {
    let job = crew.join(settings)?;
    exercise(&job, 100_000)?;
    let far = job.processes()[opposite(crew).0 as usize];
    assert_eq!(job.node().fabric_towards(far), Some(FabricKind::Verbs));
    // A rank that leaves takes its link along.
    crew.meet();
    Ok(job)
}

fn ranks_spread_over_rails_that_have_a_subnet_each(crew: &Crew) -> Result<()> {
    arrange(crew, "rxe eth0 eth1");
    let job = run(crew, &settings(None))?;
    let devices = job.world().allgather(job.node().device().unwrap().as_bytes())?;
    assert!(devices[0] != devices[1] && devices[2] != devices[3], "{devices:?}");
    assert!(job.processes().chunks(2).all(|host| host[0].host == host[1].host));
    Ok(())
}

/// The third device has an address in a subnet that both guests seem to share, so only a trial shows it dead.
fn ports_that_lead_nowhere_are_passed_over(crew: &Crew) -> Result<()> {
    let script = "dummy docker0 172.17.0.1/16; dummy spare0; dummy cut0 203.0.113.$GUEST/24; rxe docker0 spare0 cut0 eth0";
    arrange(crew, script);
    run(crew, &hasty()).map(drop)
}

fn with_no_path_the_error_lists_the_ports_of_both_ends(crew: &Crew) -> Result<()> {
    arrange(
        crew,
        "ip link show cut0 >/dev/null || dummy cut0 203.0.113.$GUEST/24; dummy idle0; rxe idle0 cut0",
    );
    let mut settings = hasty();
    settings.address = Some([198, 51, 100, 1 + crew.rank as u8 / 2].into());
    let (station, ids) = Station::each(crew, &settings, 8)?;
    if crew.rank == 0 {
        let words = [
            "no path joins our RDMA ports to its",
            "our rxe1:1, RoCE v2 203.0.113.1/24",
            "its rxe1:1, RoCE v2 203.0.113.2/24",
            "our rxe0:1, passed over: it has no address",
            "its rxe0:1, passed over: it has no address",
            "our rxe1:1 to its rxe1:1: ",
        ];
        assert_says(&station.visit(ids[2], 8).unwrap_err(), ErrorKind::PeerFailed, &words);
    }
    crew.meet();
    Ok(())
}

fn a_gid_is_found_again_when_it_moves(crew: &Crew) -> Result<()> {
    arrange(crew, "rxe eth0");
    let (station, ids) = Station::each(crew, &settings(None), 8)?;
    for (change, prefix, is_there) in [
        ("del 192.0.2.$GUEST/24 dev eth0", "ffff:c000", false),
        ("add 2001:db8:9::$GUEST/64 dev eth0 nodad", "2001:0db8:0009", true),
        ("add 192.0.2.$GUEST/24 dev eth0", "ffff:c000", true),
    ] {
        arrange(crew, &format!("ip address {change}"));
        until(|| has_gid(prefix) == is_there);
    }
    crew.meet();
    station.visit(ids[opposite(crew).0 as usize], 8)?;
    arrange(crew, "ip address del 2001:db8:9::$GUEST/64 dev eth0");
    Ok(())
}

/// The ranks' own lines need an IPv4 address, which a bridge's name hides from the library.
fn hosts_with_only_ipv6_run_a_job_and_find_a_bare_nid(crew: &Crew) -> Result<()> {
    let script = "ip link delete cut0 || true; ip -4 address flush dev eth0; ip link set eth1 name br-lines
        ip address add 2001:db8::$GUEST/64 dev eth0 nodad; rxe eth0";
    arrange(crew, script);
    let station = Station::lone(&settings(None), 8)?;
    let ProcessId { host, port } = station.id();
    let bare = crew.trade(format!("{host}:{port}").as_bytes()).swap_remove(opposite(crew).0 as usize);
    station.visit(str::from_utf8(&bare).unwrap().parse::<ProcessId>().unwrap(), 8)?;
    let job = run(crew, &settings(None))?;
    let shown = job.processes()[opposite(crew).0 as usize].to_string();
    assert!(shown.starts_with(&format!("[2001:db8::{}]:", opposite(crew).0 / 2 + 1)), "{shown}");
    arrange(crew, "ip link set br-lines name eth1; ip address add 192.0.2.$GUEST/24 dev eth0");
    Ok(())
}

#[test]
#[ignore = "needs a verbs device"]
fn verbs_as_root_a_port_whose_address_is_in_another_namespace_is_refused() {
    let open = || {
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET).unwrap();
        Node::open(&settings(FabricKind::Verbs)).unwrap_err()
    };
    let error = std::thread::spawn(open).join().unwrap();
    assert_says(&error, ErrorKind::Device, &["its addresses belong to another network namespace"]);
}
