//! The report, laid out for people. It stays short however large the job is.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use super::findings::{Host, Speed};
use super::report::{Pair, Report, Step, Verdict, spread};

const LISTED_PAIRS: usize = 32;
const LISTED_NAMES: usize = 8;

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "Portcullis {} check: ranks {}, hosts {}", self.version, self.ranks, self.hosts.len())?;
        let settings: Vec<_> = self.settings.iter().map(|(name, value)| format!("{name} {value}")).collect();
        writeln!(f, "Settings: {}\n\nHosts", settings.join(", "))?;
        let mut alike = BTreeMap::<_, Vec<_>>::new();
        self.hosts.iter().for_each(|host| alike.entry(host.to_string()).or_default().push(&host.name));
        alike.iter().try_for_each(|(description, names)| writeln!(f, "  {}: {description}", some(names)))?;

        writeln!(f, "\nOperations")?;
        self.operations.iter().try_for_each(|step| step.fmt(f))?;
        self.write_pairs(f)?;

        writeln!(f)?;
        if !self.silent.is_empty() {
            writeln!(
                f,
                "No word from these ranks, or from those that relay for them: {}",
                some(&self.silent)
            )?;
        }
        if !self.suspects.is_empty() {
            writeln!(f, "Look first at: {}", some(&self.suspects))?;
        }
        match self.verdict {
            Verdict::Passed => writeln!(f, "Passed in {:.1} s.", self.seconds),
            Verdict::Slow => writeln!(f, "Passed in {:.1} s, with slow pairs.", self.seconds),
            _ => writeln!(f, "FAILED after {:.1} s.", self.seconds),
        }
    }
}

impl Report {
    fn write_pairs(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if self.pairs.is_empty() {
            return writeln!(f, "\nA job of one rank has no link to measure. Start it with a launcher.");
        }
        writeln!(
            f,
            "\n{:<44} {:>6} {:>11} {:>11} {:>11}",
            "Pairs", "fabric", "latency µs", "put MB/s", "get MB/s"
        )?;
        let is_short = self.pairs.len() <= LISTED_PAIRS;
        let mut listed: Vec<_> =
            self.pairs.iter().filter(|it| is_short || it.verdict != Verdict::Passed).collect();
        listed.sort_by_key(|pair| std::cmp::Reverse(pair.verdict));
        listed.iter().take(LISTED_PAIRS).try_for_each(|pair| pair.fmt(f))?;
        if is_short {
            return Ok(());
        }
        let bad = listed.len();
        writeln!(f, "  of {} pairs, {bad} are slow or failing; --json lists all", self.pairs.len())?;
        for (kind, between_hosts) in [("within hosts", false), ("between hosts", true)] {
            let figures: [fn(Speed) -> f64; 3] =
                [|it| it.latency_microseconds, |it| it.put_bytes_per_second, |it| it.get_bytes_per_second];
            let [Some(latency), Some(put), Some(get)] =
                figures.map(|it| spread(&self.pairs, between_hosts, it))
            else {
                continue;
            };
            for (index, which) in ["least", "median", "most"].into_iter().enumerate() {
                writeln!(
                    f,
                    "  {:<49} {}",
                    format!("{kind}, {which}"),
                    columns(latency[index], put[index], get[index])
                )?;
            }
        }
        Ok(())
    }
}

fn columns(latency: f64, put: f64, get: f64) -> String {
    format!("{latency:>11.2} {:>11.1} {:>11.1}", put / 1e6, get / 1e6)
}

/// The first few of a list.
fn some(items: &[impl Display]) -> String {
    let first: Vec<_> = items.iter().take(LISTED_NAMES).map(ToString::to_string).collect();
    match items.len() - first.len() {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}

impl Display for Verdict {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Passed => "passed",
            Self::Slow => "SLOW",
            Self::Unfinished => "unfinished",
            Self::Failed => "FAILED",
        })
    }
}

/// All but its name, so that hosts which are alike share a line.
impl Display for Host {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Some(version) = &self.version else { return write!(f, "no word from it") };
        write!(
            f,
            "ranks {}, Portcullis {version}, Linux {}",
            self.ranks,
            self.kernel.as_deref().unwrap_or("?")
        )?;
        match &self.adapter {
            Some(it) => {
                let gigabits = f64::from(it.megabits_per_second) / 1000.0;
                write!(f, ", {} ({}, {gigabits} Gbit/s, MTU {}", it.device, it.link_layer, it.mtu)?;
                it.firmware.iter().try_for_each(|firmware| write!(f, ", firmware {firmware}"))?;
                write!(f, ")")?;
            }
            None => write!(f, ", no adapter in use")?,
        }
        self.problems.iter().try_for_each(|problem| write!(f, "\n    {problem}"))
    }
}

impl Display for Step {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "  {:<10} {}", self.name, self.verdict)?;
        if self.failed > 0 {
            write!(f, " on {} ranks", self.failed)?;
        }
        writeln!(f)?;
        self.failures
            .iter()
            .try_for_each(|it| writeln!(f, "    rank {} on {}: {}", it.rank, it.host, it.text))
    }
}

impl Display for Pair {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let ([low, high], [first, second]) = (self.ranks, &self.hosts);
        let ends = format!("{first} (rank {low}) and {second} (rank {high})");
        write!(f, "  {ends:<42} {:>6}", self.fabric.as_deref().unwrap_or(""))?;
        if let Some(it) = self.speed {
            write!(
                f,
                " {}",
                columns(it.latency_microseconds, it.put_bytes_per_second, it.get_bytes_per_second)
            )?;
        }
        self.text.iter().try_for_each(|text| write!(f, "  {}: {text}", self.verdict))?;
        writeln!(f)
    }
}
