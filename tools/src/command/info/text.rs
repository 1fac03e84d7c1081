//! The report, laid out for people.

use std::fmt::{self, Display, Formatter};

use super::report::{Device, Port, Report};

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "Portcullis {} on {}", self.version, self.host)?;
        writeln!(f, "  fabrics   {}", self.fabrics.join(", "))?;
        if let Some(host) = &self.topology {
            writeln!(
                f,
                "  topology  packages {}, NUMA nodes {}, cores {}, threads {}; allowed CPUs {}",
                host.packages, host.numa_nodes, host.cores, host.threads, host.allowed_cpus
            )?;
        }
        match (self.memlock.bytes, self.memlock.exempt) {
            (None, _) => writeln!(f, "  memlock   unlimited")?,
            (Some(bytes), false) => writeln!(f, "  memlock   {} KiB", bytes / 1024)?,
            (Some(bytes), true) => {
                writeln!(f, "  memlock   {} KiB, which does not bind this user", bytes / 1024)?
            }
        }
        let cache = &self.registration_cache;
        let how = if cache.applies { "once, and cached" } else { "for each transfer" };
        writeln!(f, "  memory    registered {how}: {}", cache.reason)?;
        self.devices.iter().try_for_each(|device| write!(f, "\n{device}"))?;
        for problem in &self.problems {
            writeln!(f, "\nProblem: {}", problem.problem)?;
            writeln!(f, "Cure:    {}", problem.cure.replace('\n', "\n         "))?;
        }
        if self.problems.is_empty() {
            writeln!(f, "\nNo problem found.")?;
        }
        Ok(())
    }
}

impl Display for Device {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "Device {}, GUID {}", self.name, self.guid)?;
        if let Some(cpus) = &self.nearest_cpus {
            writeln!(f, "  nearest   CPUs {cpus}")?;
        }
        let limits = &self.limits;
        writeln!(
            f,
            "  limits    {} queue pairs of depth {}, {} completions, {} shared receives, {} outstanding reads",
            limits.queue_pairs,
            limits.queue_depth,
            limits.completions,
            limits.shared_receives,
            limits.outstanding_reads
        )?;
        writeln!(f, "  atomics   {}", limits.atomics)?;
        self.ports.iter().try_for_each(|port| write_port(f, port, self.chosen_port == Some(port.number)))
    }
}

fn write_port(f: &mut Formatter<'_>, port: &Port, is_chosen: bool) -> fmt::Result {
    let mark = |is_chosen| if is_chosen { " (chosen)" } else { "" };
    let state = if port.active { "active" } else { "down" };
    let gigabits = f64::from(port.megabits_per_second) / 1000.0;
    write!(f, "  port {:<4} {state}, {}, {gigabits} Gbit/s, MTU {}", port.number, port.link_layer, port.mtu)?;
    if let Some(lid) = port.lid {
        write!(f, ", LID {lid}")?;
    }
    writeln!(f, "{}", mark(is_chosen))?;
    port.gids.iter().try_for_each(|gid| {
        let mark = mark(port.chosen_gid == Some(gid.index));
        writeln!(f, "    GID {:<3} {}, {}{mark}", gid.index, gid.address, gid.kind)
    })
}
