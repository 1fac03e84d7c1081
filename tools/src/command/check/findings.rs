//! What one rank finds, and sends to rank 0.

use std::fs;

use anyhow::anyhow;
use portcullis::Job;
use serde::{Deserialize, Serialize};

use super::steps::STEPS;
use crate::command::info;

/// The most characters of one failure that are sent.
const LONGEST_FAILURE: usize = 600;

pub enum Finding {
    Host(Host),
    Link(Link),
    /// The next step has passed.
    Passed,
    /// The next step has failed, and no other will be run.
    Failed(String),
}

#[derive(Default, Serialize, Deserialize)]
pub struct Findings {
    pub host: Option<Host>,
    pub links: Vec<Link>,
    /// How many steps have passed.
    pub passed: usize,
    pub failure: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Link {
    pub partner: u32,
    pub fabric: Option<String>,
    pub outcome: Result<Speed, String>,
}

/// These field names are in the JSON.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Speed {
    pub latency_microseconds: f64,
    pub put_bytes_per_second: f64,
    pub get_bytes_per_second: f64,
}

/// These field names are in the JSON.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Host {
    pub name: String,
    pub address: String,
    pub ranks: usize,
    pub version: Option<String>,
    pub kernel: Option<String>,
    pub adapter: Option<Adapter>,
    pub problems: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Adapter {
    pub device: String,
    pub firmware: Option<String>,
    pub link_layer: String,
    pub megabits_per_second: u32,
    pub mtu: u16,
}

impl Findings {
    pub fn add(&mut self, finding: Finding) {
        match finding {
            Finding::Host(host) => self.host = Some(host),
            Finding::Link(link) => self.links.push(link),
            Finding::Passed => self.passed += 1,
            Finding::Failed(failure) => self.failure = Some(failure.chars().take(LONGEST_FAILURE).collect()),
        }
    }

    /// Fails the step that is under way, if one is.
    pub fn cut_short(&mut self, why: String) {
        if self.failure.is_none() && self.passed < STEPS.len() {
            self.add(Finding::Failed(why));
        }
    }

    pub fn failures(&self) -> impl Iterator<Item = &String> {
        self.links.iter().filter_map(|link| link.outcome.as_ref().err()).chain(&self.failure)
    }
}

fn read_line(path: &str) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned()).filter(|line| !line.is_empty())
}

impl Host {
    /// This host, which has so many of the job's ranks.
    pub fn new(job: &Job, ranks: usize) -> Self {
        let info = info::Report::gather();
        let adapter = job.node().device().and_then(|device| {
            let (name, number) = device.rsplit_once(':')?;
            let ports = &info.devices.iter().find(|it| it.name == name)?.ports;
            let port = ports.iter().find(|port| port.number.to_string() == number)?;
            Some(Adapter {
                firmware: read_line(&format!("/sys/class/infiniband/{name}/fw_ver")),
                link_layer: port.link_layer.to_owned(),
                megabits_per_second: port.megabits_per_second,
                mtu: port.mtu,
                device,
            })
        });
        Self {
            name: info.host,
            address: job.node().id().address().to_string(),
            ranks,
            version: Some(info.version.to_owned()),
            kernel: read_line("/proc/sys/kernel/osrelease"),
            adapter,
            problems: info.problems.into_iter().map(|problem| problem.problem).collect(),
        }
    }
}

/// A rank that cannot join has no rank 0 to tell, so its error says where it is and what is wrong there.
pub fn with_problems_of_host(cause: anyhow::Error) -> anyhow::Error {
    let info = info::Report::gather();
    let problems: String = info.problems.iter().map(|problem| format!("\n  {}", problem.problem)).collect();
    anyhow!("{} on {}: {cause:#}{problems}", info.version, info.host)
}
