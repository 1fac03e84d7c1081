//! The facts that `portcullis info` gathers. These field names are its JSON, and so stay for good.

use std::fs;
use std::net::IpAddr;

use portcullis_topology::{Cpus, Machine};
use portcullis_verbs::{self as verbs, Adapter, Atomics, Description, GidKind, Hardware, LinkLayer};
use serde::Serialize;

use super::problem::Problem;

#[derive(Serialize)]
pub struct Report {
    pub version: &'static str,
    pub host: String,
    /// The fabrics that can work here.
    pub fabrics: Vec<&'static str>,
    pub devices: Vec<Device>,
    pub memlock: Memlock,
    pub registration_cache: RegistrationCache,
    pub topology: Option<Topology>,
    pub problems: Vec<Problem>,
}

#[derive(Serialize)]
pub struct Device {
    pub name: String,
    pub guid: String,
    pub nearest_cpus: Option<String>,
    /// `None` if the device is unusable.
    pub chosen_port: Option<u8>,
    pub ports: Vec<Port>,
    pub limits: Limits,
}

#[derive(Serialize)]
pub struct Port {
    pub number: u8,
    pub active: bool,
    pub link_layer: &'static str,
    pub lid: Option<u16>,
    pub mtu: u16,
    pub megabits_per_second: u32,
    pub max_message_bytes: u32,
    pub gids: Vec<Gid>,
    /// The index of the GID that is used unless a peer's subnet calls for another.
    pub chosen_gid: Option<u8>,
}

#[derive(Serialize)]
pub struct Gid {
    pub index: u8,
    pub address: IpAddr,
    pub kind: &'static str,
}

#[derive(Serialize)]
pub struct Limits {
    pub queue_pairs: u32,
    pub queue_depth: u32,
    pub completions: u32,
    pub shared_receives: u32,
    pub outstanding_reads: u8,
    pub atomics: &'static str,
}

#[derive(Serialize)]
pub struct Memlock {
    /// `None` if there is no limit.
    pub bytes: Option<u64>,
    /// Whether this process has the capability to pin past the limit.
    pub exempt: bool,
}

#[derive(Serialize)]
pub struct RegistrationCache {
    /// Whether a program's own memory stays registered between transfers. A `Buffer`'s always does.
    pub applies: bool,
    pub reason: String,
}

#[derive(Serialize)]
pub struct Topology {
    pub packages: usize,
    pub numa_nodes: usize,
    pub cores: usize,
    pub threads: usize,
    pub allowed_cpus: String,
}

impl Report {
    pub fn gather() -> Self {
        let mut problems = Vec::new();
        let devices = devices(&mut problems);
        let memlock = Memlock { bytes: verbs::memlock_limit(), exempt: verbs::may_pin_freely() };
        problems.extend(memlock.bytes.filter(|_| !memlock.exempt).and_then(Problem::memlock));
        let topology = topology().inspect_err(|error| problems.push(Problem::topology(error))).ok();
        let watching = portcullis::check_watching();
        let registration_cache = RegistrationCache {
            applies: watching.is_ok(),
            reason: watching.err().unwrap_or_else(|| "userfaultfd reports when pages go".into()),
        };
        let usable = devices.iter().any(|device| device.chosen_port.is_some());
        Self {
            version: env!("CARGO_PKG_VERSION"),
            host: nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into(),
            fabrics: if usable { vec!["shm", "verbs"] } else { vec!["shm"] },
            devices,
            memlock,
            registration_cache,
            topology,
            problems,
        }
    }
}

fn devices(problems: &mut Vec<Problem>) -> Vec<Device> {
    let names = Hardware::names();
    let in_kernel = fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
    let in_kernel = in_kernel.map(|entry| entry.file_name().to_string_lossy().into_owned());
    problems.extend(in_kernel.filter(|name| !names.contains(name)).map(|name| Problem::hidden(&name)));
    if names.is_empty() && problems.is_empty() {
        problems.push(Problem::no_device());
    }
    let mut devices = Vec::new();
    for name in names {
        match Hardware::open(&name) {
            Ok(adapter) => {
                problems.extend(Problem::of_device(adapter.description()));
                devices.push(adapter.description().into());
            }
            Err(error) => problems.push(Problem::unopened(&name, &error)),
        }
    }
    devices
}

fn topology() -> anyhow::Result<Topology> {
    let census = Machine::load()?.census();
    Ok(Topology {
        packages: census.packages,
        numa_nodes: census.numa_nodes,
        cores: census.cores,
        threads: census.threads,
        allowed_cpus: Cpus::of_this_thread()?.to_string(),
    })
}

impl From<&Description> for Device {
    fn from(device: &Description) -> Self {
        let limits = device.capabilities;
        Self {
            name: device.name.clone(),
            guid: format!("{:016x}", device.guid),
            nearest_cpus: Cpus::near_adapter(&device.name).map(|cpus| cpus.to_string()),
            chosen_port: device.choose_port(None).ok().map(|port| port.number),
            ports: device.ports.iter().map(Port::from).collect(),
            limits: Limits {
                queue_pairs: limits.max_queue_pairs,
                queue_depth: limits.max_queue_depth,
                completions: limits.max_completions,
                shared_receives: limits.max_shared_receives,
                outstanding_reads: limits.max_reads_issued.min(limits.max_reads_served),
                atomics: match limits.atomics {
                    Atomics::None => "none",
                    Atomics::Device => "device",
                    Atomics::Global => "global",
                },
            },
        }
    }
}

impl From<&verbs::Port> for Port {
    fn from(port: &verbs::Port) -> Self {
        let infiniband = port.link_layer == LinkLayer::InfiniBand;
        Self {
            number: port.number,
            active: port.active,
            link_layer: if infiniband { "InfiniBand" } else { "Ethernet" },
            lid: infiniband.then_some(port.lid),
            mtu: port.mtu,
            megabits_per_second: port.speed,
            max_message_bytes: port.max_message,
            gids: port.gids.iter().map(Gid::from).collect(),
            chosen_gid: port.best_gid().map(|gid| gid.index),
        }
    }
}

impl From<&verbs::Gid> for Gid {
    fn from(gid: &verbs::Gid) -> Self {
        let kind = match gid.kind {
            GidKind::InfiniBand => "InfiniBand",
            GidKind::RoceV1 => "RoCE v1",
            GidKind::RoceV2 => "RoCE v2",
        };
        Self { index: gid.index, address: gid.address.to_canonical(), kind }
    }
}
