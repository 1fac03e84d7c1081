//! What can be wrong with a host, each with its cure.

use portcullis_verbs::{Description, Error, LinkLayer, Port};
use serde::Serialize;

/// Below this, a job that moves large messages soon meets the limit.
const AMPLE_MEMLOCK: u64 = 1 << 30;

#[derive(Debug, Serialize)]
pub struct Problem {
    pub problem: String,
    /// Commands stand on indented lines of their own.
    pub cure: String,
}

impl Problem {
    fn new(problem: impl Into<String>, cure: &str, commands: &[&str]) -> Self {
        let cure = commands.iter().fold(cure.to_owned(), |cure, command| cure + "\n  " + command);
        Self { problem: problem.into(), cure }
    }

    pub fn no_device() -> Self {
        Self::new(
            "There is no RDMA device, so jobs run on this host only, over shared memory, unless PORTCULLIS_FABRIC=tcp.",
            "Load your adapter's driver, or set up soft-RoCE on an Ethernet interface (`ip link` lists them).\n\
             Where the kernel has no such module, `tools/vm` in the source tree runs a guest that does.",
            &[
                "sudo apt-get install ibverbs-providers iproute2",
                "sudo modprobe rdma_rxe",
                "sudo rdma link add rxe0 type rxe netdev INTERFACE",
            ],
        )
    }

    pub fn hidden(device: &str) -> Self {
        Self::new(
            format!("The kernel has the device {device}, but libibverbs does not find it."),
            "In a container, pass /dev/infiniband in. Elsewhere, install the user-space half of its driver:",
            &["sudo apt-get install ibverbs-providers", "sudo modprobe ib_uverbs"],
        )
    }

    pub fn unopened(device: &str, error: &Error) -> Self {
        Self::new(
            format!("{device} does not open: {error}."),
            "You need to read and write /dev/infiniband/uverbs*, which rdma-core's udev rules allow:",
            &["sudo apt-get install rdma-core", "sudo udevadm trigger"],
        )
    }

    pub fn memlock(limit: u64) -> Option<Self> {
        (limit < AMPLE_MEMLOCK).then(|| {
            Self::new(
                format!(
                    "The memlock limit is {} KiB, and an adapter works only on pinned memory.",
                    limit / 1024
                ),
                "Lift it and log in again. A systemd service, such as slurmd, needs LimitMEMLOCK=infinity,\n\
                 and a container --ulimit memlock=-1. Then `ulimit -l` says unlimited.",
                &["echo '* - memlock unlimited' | sudo tee /etc/security/limits.d/rdma.conf"],
            )
        })
    }

    pub fn topology(error: &anyhow::Error) -> Self {
        Self::new(
            format!("Ranks cannot be bound to cores: {error}."),
            "Mount /sys, unset any HWLOC_ variable, and see what hwloc itself says:",
            &["lstopo-no-graphics"],
        )
    }

    /// A spare port that is down is no problem, so this looks only at the port that would be used.
    pub fn of_device(device: &Description) -> Vec<Self> {
        if !device.capabilities.reliable_connections {
            let problem = format!("{} offers no InfiniBand or RoCE reliable connections.", device.name);
            return vec![Self::new(
                problem,
                "Switch it from iWARP to RoCE if it can, or use another adapter.",
                &[],
            )];
        }
        let ports = device.choose_port(None).map_or(&device.ports[..], std::slice::from_ref);
        ports.iter().filter_map(|port| Self::of_port(&device.name, port)).collect()
    }

    fn of_port(device: &str, port: &Port) -> Option<Self> {
        let name = format!("Port {} of {device}", port.number);
        Some(match (port.link_layer, port.active) {
            (LinkLayer::InfiniBand, false) => Self::new(
                format!("{name} is not active."),
                "Check the cable. If the link is up, the fabric lacks a subnet manager; run one on any host:",
                &["sudo apt-get install opensm"],
            ),
            (LinkLayer::Ethernet, false) => Self::new(
                format!("{name} is down."),
                "Check the cable, and bring up its network interface (`rdma link` names it):",
                &["sudo ip link set INTERFACE up"],
            ),
            (LinkLayer::Ethernet, true) => Self::new(
                format!("{name} may not reach other hosts: {}.", port.doubt()?.split(';').next()?),
                "Use another port, or give an address to its network interface (`rdma link` names it):",
                &["sudo ip address add ADDRESS/PREFIX dev INTERFACE"],
            ),
            _ => return None,
        })
    }
}
