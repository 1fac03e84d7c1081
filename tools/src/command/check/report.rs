//! All ranks' findings, judged. These field names are the command's JSON, and so stay for good.

use std::collections::BTreeMap;
use std::time::Duration;

use portcullis::Job;
use serde::Serialize;

use super::findings::{Findings, Host, Speed};
use super::plan::Plan;
use super::steps::STEPS;

/// How many failures of one step are kept.
const LISTED_FAILURES: usize = 8;

/// A pair is slow at this multiple of its kind's median latency, at this part of their median
/// bandwidth, or at this part of what its adapters claim.
const SLOW_LATENCY: f64 = 3.0;
const SLOW_BANDWIDTH: f64 = 0.5;
const SLOW_FOR_ADAPTER: f64 = 0.25;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Passed,
    Slow,
    /// No rank failed at it, but not every rank got through it.
    Unfinished,
    Failed,
}

#[derive(Serialize)]
pub struct Report {
    pub version: &'static str,
    pub verdict: Verdict,
    pub seconds: f64,
    pub ranks: u32,
    /// Rank 0's, without the secret.
    pub settings: BTreeMap<&'static str, String>,
    pub hosts: Vec<Host>,
    pub operations: Vec<Step>,
    pub pairs: Vec<Pair>,
    /// Hosts for which most pairs are slow or failing.
    pub suspects: Vec<String>,
    /// Ranks whose findings never came.
    pub silent: Vec<u32>,
}

#[derive(Serialize)]
pub struct Step {
    pub name: &'static str,
    pub verdict: Verdict,
    /// How many ranks passed it, and how many failed at it.
    pub passed: usize,
    pub failed: usize,
    pub failures: Vec<Failure>,
}

#[derive(Serialize)]
pub struct Failure {
    pub rank: u32,
    pub host: String,
    pub text: String,
}

#[derive(Serialize)]
pub struct Pair {
    pub ranks: [u32; 2],
    pub hosts: [String; 2],
    pub fabric: Option<String>,
    pub verdict: Verdict,
    #[serde(flatten)]
    pub speed: Option<Speed>,
    /// Why it has not passed.
    pub text: Option<String>,
    /// Its hosts' places in the report.
    #[serde(skip)]
    pub places: [usize; 2],
}

impl Pair {
    pub fn is_between_hosts(&self) -> bool {
        self.places[0] != self.places[1]
    }
}

impl Speed {
    /// In the slower direction.
    pub fn bandwidth(self) -> f64 {
        self.put_bytes_per_second.min(self.get_bytes_per_second)
    }
}

impl Report {
    pub fn new(job: &Job, plan: &Plan, all: Vec<Option<Findings>>, elapsed: Duration) -> Self {
        let (mut hosts, mut places) = (Vec::new(), vec![0; all.len()]);
        for ranks in &plan.hosts {
            ranks.iter().for_each(|rank| places[rank.0 as usize] = hosts.len());
            let address = job.processes()[ranks[0].0 as usize].address().to_string();
            let unheard = || Host { name: address.clone(), address, ranks: ranks.len(), ..Host::default() };
            hosts.push(
                all[ranks[0].0 as usize].as_ref().and_then(|it| it.host.clone()).unwrap_or_else(unheard),
            );
        }
        let mut pairs = pairs(plan, &all, &hosts, &places);
        mark_slow(&mut pairs, &hosts);
        let name_of = |rank: u32| hosts[places[rank as usize]].name.clone();
        let operations: Vec<_> = (0..STEPS.len()).map(|index| step(index, &all, name_of)).collect();
        let worst = operations.iter().map(|it| it.verdict).chain(pairs.iter().map(|it| it.verdict)).max();
        Self {
            version: env!("CARGO_PKG_VERSION"),
            verdict: worst.filter(|&worst| worst <= Verdict::Slow).unwrap_or(Verdict::Failed),
            seconds: elapsed.as_secs_f64(),
            ranks: job.size(),
            settings: settings(job),
            suspects: suspects(&pairs, &hosts),
            silent: (0..)
                .zip(&all)
                .filter(|(_, findings)| findings.is_none())
                .map(|(rank, _)| rank)
                .collect(),
            hosts,
            operations,
            pairs,
        }
    }

    pub fn has_failed(&self) -> bool {
        self.verdict == Verdict::Failed
    }
}

fn settings(job: &Job) -> BTreeMap<&'static str, String> {
    let settings = job.node().settings();
    BTreeMap::from([
        ("fabric", settings.fabric.map_or("auto".into(), |fabric| fabric.to_string())),
        ("device", settings.device.clone().unwrap_or("auto".into())),
        ("progress", format!("{:?}", settings.progress).to_lowercase()),
        ("timeout", format!("{:?}", settings.timeout)),
    ])
}

fn step(index: usize, all: &[Option<Findings>], name_of: impl Fn(u32) -> String) -> Step {
    let heard = || (0..).zip(all).filter_map(|(rank, findings)| Some((rank, findings.as_ref()?)));
    let passed = heard().filter(|(_, findings)| findings.passed > index).count();
    let stopped = heard().filter(|(_, findings)| findings.passed == index);
    let mut failures: Vec<_> = stopped.filter_map(|(rank, it)| Some((rank, it.failure.as_ref()?))).collect();
    // One rank's failure leaves the rest waiting for it, which says less.
    failures.sort_by_key(|(_, text)| text.contains("waits for"));
    let verdict = match (failures.len(), all.len() - passed) {
        (1.., _) => Verdict::Failed,
        (0, 1..) => Verdict::Unfinished,
        (0, 0) => Verdict::Passed,
    };
    let listed = failures.iter().take(LISTED_FAILURES);
    let listed =
        listed.map(|&(rank, text)| Failure { rank, host: name_of(rank), text: text.clone() }).collect();
    Step { name: STEPS[index].0, verdict, passed, failed: failures.len(), failures: listed }
}

/// Every pair of the plan, with the worse of what its two ranks say.
fn pairs(plan: &Plan, all: &[Option<Findings>], hosts: &[Host], places: &[usize]) -> Vec<Pair> {
    let leaders = plan.hosts.iter().map(|ranks| ranks[0]);
    let planned =
        leaders.flat_map(|low| plan.partners(low).into_iter().flatten().map(move |high| [low.0, high.0]));
    let pair = |ranks: [u32; 2]| {
        let word_of =
            |from: u32, on: u32| all[from as usize].as_ref()?.links.iter().find(|it| it.partner == on);
        let words = [word_of(ranks[0], ranks[1]), word_of(ranks[1], ranks[0])];
        let link = words.into_iter().flatten().min_by_key(|link| link.outcome.is_ok());
        let (verdict, speed, text) = match link.map(|link| &link.outcome) {
            Some(Ok(speed)) => (Verdict::Passed, Some(*speed), None),
            Some(Err(text)) => (Verdict::Failed, None, Some(text.clone())),
            None => {
                (Verdict::Unfinished, None, Some(format!("rank {} is silent, or ran out of time", ranks[0])))
            }
        };
        let (places, fabric) =
            (ranks.map(|it| places[it as usize]), link.and_then(|link| link.fabric.clone()));
        Pair {
            ranks,
            hosts: places.map(|place| hosts[place].name.clone()),
            fabric,
            verdict,
            speed,
            text,
            places,
        }
    };
    let mut pairs: Vec<_> = planned.filter(|[low, high]| low < high).map(pair).collect();
    pairs.sort_by_key(|pair| pair.ranks);
    pairs
}

/// The least, the median and the most of a figure, among the pairs within hosts or those between.
pub fn spread(pairs: &[Pair], between_hosts: bool, figure: fn(Speed) -> f64) -> Option<[f64; 3]> {
    let of_kind = pairs.iter().filter(|pair| pair.is_between_hosts() == between_hosts);
    let mut figures: Vec<f64> = of_kind.filter_map(|pair| pair.speed.map(figure)).collect();
    figures.sort_unstable_by(f64::total_cmp);
    Some([*figures.first()?, figures[figures.len() / 2], *figures.last()?])
}

fn mark_slow(pairs: &mut [Pair], hosts: &[Host]) {
    for between_hosts in [false, true] {
        let median = |figure| spread(pairs, between_hosts, figure).map_or(0.0, |[_, median, _]| median);
        let (latency, bandwidth) = (median(|speed| speed.latency_microseconds), median(Speed::bandwidth));
        for pair in pairs.iter_mut().filter(|pair| pair.is_between_hosts() == between_hosts) {
            let Some(speed) = pair.speed else { continue };
            let claims = pair.places.iter().filter_map(|&place| hosts[place].adapter.as_ref());
            let megabits = claims.map(|it| f64::from(it.megabits_per_second)).reduce(f64::min).unwrap_or(0.0);
            pair.text = if speed.latency_microseconds > SLOW_LATENCY * latency {
                Some(format!("its latency is {:.1} times the median", speed.latency_microseconds / latency))
            } else if speed.bandwidth() < SLOW_BANDWIDTH * bandwidth {
                Some(format!("its bandwidth is {:.0}% of the median", 100.0 * speed.bandwidth() / bandwidth))
            } else if between_hosts && speed.bandwidth() * 8e-6 < SLOW_FOR_ADAPTER * megabits {
                let percent = 100.0 * speed.bandwidth() * 8e-6 / megabits;
                Some(format!("its bandwidth is {percent:.0}% of its port's {} Gbit/s", megabits / 1000.0))
            } else {
                continue;
            };
            pair.verdict = Verdict::Slow;
        }
    }
}

/// If every pair is bad, no host stands out.
fn suspects(pairs: &[Pair], hosts: &[Host]) -> Vec<String> {
    let mut tallies = vec![(0, 0); hosts.len()];
    for pair in pairs.iter().filter(|pair| pair.is_between_hosts()) {
        for place in pair.places {
            tallies[place].0 += 1;
            tallies[place].1 += usize::from(pair.verdict != Verdict::Passed);
        }
    }
    let suspects = hosts.iter().zip(tallies).filter(|&(_, (all, bad))| bad >= 2 && 2 * bad > all);
    let suspects: Vec<_> = suspects.map(|(host, _)| host.name.clone()).collect();
    if suspects.len() < hosts.len() { suspects } else { Vec::new() }
}
