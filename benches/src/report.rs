//! Printing results, as a table or as JSON.

use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::Result;
use hdrhistogram::Histogram;
use indicatif::ProgressBar;
use serde::Serialize;

use crate::catalogue::{Metric, Test};
use crate::options::Options;
use crate::run::{Run, Samples};

const PICOS_PER_MICRO: f64 = 1e6;

#[derive(Serialize)]
struct Row {
    test: &'static str,
    fabric: String,
    size: usize,
    /// The median.
    value: f64,
    unit: &'static str,
    /// The figure of the fastest batch.
    best: f64,
    /// The figure that 99 batches in 100 reach.
    p99: f64,
    /// The median of the means of the run's five fifths, which leaves no slow step out.
    mean: f64,
    /// A collective's bus bandwidth at the median, as nccl-tests defines it.
    #[serde(skip_serializing_if = "Option::is_none")]
    bus_gb_s: Option<f64>,
    iterations: u64,
    ranks: u32,
    #[serde(flatten)]
    figures: BTreeMap<&'static str, u64>,
}

pub struct Report {
    test: &'static Test,
    json: bool,
    has_heading: bool,
    bar: ProgressBar,
}

impl Report {
    pub fn new(options: &Options, rows: usize) -> Self {
        let bar = if rows > 1 { ProgressBar::new(rows as u64) } else { ProgressBar::hidden() };
        bar.tick();
        Self { test: options.test, json: options.json, has_heading: false, bar }
    }

    pub fn add(&mut self, run: &Run<'_>, samples: &Samples) -> Result<()> {
        let row = self.row(run, samples)?;
        let mut text = String::new();
        if self.json {
            text = serde_json::to_string(&row)?;
        } else {
            if !std::mem::replace(&mut self.has_heading, true) {
                let [best, p99] =
                    if self.test.metric == Metric::Latency { ["min", "p99"] } else { ["max", "p1"] };
                text += &format!("{} over {}, {} ranks, in {}\n", row.test, row.fabric, row.ranks, row.unit);
                text += &format!(
                    "{:>10} {:>11} {best:>11} {:>11} {p99:>11} {:>11}",
                    "bytes", "iterations", "median", "mean"
                );
                text += if row.bus_gb_s.is_some() { "    bus GB/s\n" } else { "\n" };
            }
            let Row { size, iterations, best, value, p99, mean, .. } = row;
            text +=
                &format!("{size:>10} {iterations:>11} {best:>11.3} {value:>11.3} {p99:>11.3} {mean:>11.3}");
            text.extend(row.bus_gb_s.map(|bandwidth| format!(" {bandwidth:>11.3}")));
            text.extend(row.figures.iter().map(|(name, figure)| format!("  {name} {figure}")));
        }
        self.bar.suspend(|| writeln!(io::stdout(), "{text}"))?;
        self.bar.inc(1);
        Ok(())
    }

    fn row(&self, run: &Run<'_>, Samples { micros, iterations }: &Samples) -> Result<Row> {
        let mut picos = Histogram::<u64>::new(4)?;
        micros.iter().try_for_each(|micros| picos.record((micros * PICOS_PER_MICRO) as u64))?;
        let figure = |micros| self.test.metric.figure(micros, run.size);
        let quantile = |quantile| figure(picos.value_at_quantile(quantile) as f64 / PICOS_PER_MICRO);
        let fifths = micros.chunks(micros.len().div_ceil(5));
        let mut means: Vec<f64> =
            fifths.map(|fifth| fifth.iter().sum::<f64>() / fifth.len() as f64).collect();
        means.sort_by(f64::total_cmp);

        let (node, others) = (run.job.node(), &run.job.processes()[1..]);
        let mut fabrics: Vec<String> =
            others.iter().filter_map(|&id| Some(node.fabric_towards(id)?.to_string())).collect();
        fabrics.sort();
        fabrics.dedup();
        Ok(Row {
            test: self.test.name,
            fabric: fabrics.join("+"),
            size: run.size,
            value: quantile(0.5),
            unit: self.test.metric.unit(),
            best: quantile(0.0),
            p99: quantile(0.99),
            mean: figure(means[means.len() / 2]),
            bus_gb_s: run.bus_bytes.get().map(|bytes| bytes / quantile(0.5) / 1e3),
            iterations: *iterations,
            ranks: run.job.size(),
            figures: run.figures.take(),
        })
    }
}

impl Drop for Report {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
