//! From figures to rows: medians, spread, and the ratio to the best peer.

use std::collections::HashMap;
use std::fmt;

use anyhow::Result;
use serde::Serialize;

/// Who was measured, and at what.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Figure {
    pub who: String,
    pub test: String,
    pub size: usize,
}

impl Figure {
    pub fn new(who: &str, test: &str, size: usize) -> Self {
        Self { who: who.into(), test: test.into(), size }
    }

    fn is_rate(&self) -> bool {
        ["MB/s", "Mmsg/s", "%"].contains(&self.unit())
    }

    pub fn unit(&self) -> &'static str {
        match &self.test {
            test if test.contains("_bw") => "MB/s",
            test if test.contains("_rate") => "Mmsg/s",
            test if test.contains("overlap") => "%",
            test if test == "start" => "ms",
            _ => "us",
        }
    }
}

/// One of ours beside its peers.
pub struct Row {
    pub name: String,
    pub ours: Figure,
    pub peers: Vec<Figure>,
    /// The ratio to the best peer that it should not pass, or for a rate should reach.
    pub target: Option<f64>,
}

impl Row {
    pub fn figures(&self) -> impl Iterator<Item = &Figure> {
        [&self.ours].into_iter().chain(&self.peers)
    }
}

#[derive(Clone, Default, Serialize)]
pub struct Series {
    values: Vec<f64>,
    pub median: Option<f64>,
    failure: Option<String>,
}

#[derive(Serialize)]
pub struct Entry {
    #[serde(flatten)]
    pub figure: Figure,
    #[serde(flatten)]
    pub series: Series,
}

#[derive(Serialize)]
pub struct Outcome {
    pub name: String,
    unit: &'static str,
    /// Ours comes first.
    pub entries: Vec<Entry>,
    ratio: Option<f64>,
    target: Option<f64>,
    met: Option<bool>,
}

#[derive(Default)]
pub struct Results(HashMap<Figure, Series>);

impl Results {
    /// Takes one more value, unless the program has never given one and has already failed.
    pub fn record(&mut self, figure: &Figure, run: impl FnOnce() -> Result<f64>) {
        let series = self.0.entry(figure.clone()).or_default();
        if series.values.is_empty() && series.failure.is_some() {
            return;
        }
        match run() {
            Ok(value) => series.values.push(value),
            Err(cause) => series.failure = Some(format!("{cause:#}")),
        }
        let mut sorted = series.values.clone();
        sorted.sort_by(f64::total_cmp);
        series.median =
            sorted.get(sorted.len() / 2).map(|upper| upper.midpoint(sorted[(sorted.len() - 1) / 2]));
    }

    pub fn judge(&self, rows: &[Row]) -> Vec<Outcome> {
        let judge = |row: &Row| {
            let entry = |figure: &Figure| Entry {
                figure: figure.clone(),
                series: self.0.get(figure).cloned().unwrap_or_default(),
            };
            let (entries, is_rate): (Vec<_>, _) = (row.figures().map(entry).collect(), row.ours.is_rate());
            let best = entries[1..].iter().filter_map(|peer| peer.series.median).reduce(if is_rate {
                f64::max
            } else {
                f64::min
            });
            let ratio = entries[0]
                .series
                .median
                .zip(best)
                .filter(|&(_, best)| best > 0.0)
                .map(|(ours, best)| ours / best);
            let met = ratio
                .zip(row.target)
                .map(|(ratio, target)| if is_rate { ratio >= target } else { ratio <= target });
            Outcome { name: row.name.clone(), unit: row.ours.unit(), entries, ratio, target: row.target, met }
        };
        rows.iter().map(judge).collect()
    }
}

/// Of the ratios that there are.
pub fn geometric_mean(outcomes: &[&Outcome]) -> Option<f64> {
    let logarithms: Vec<f64> = outcomes.iter().filter_map(|outcome| outcome.ratio.map(f64::ln)).collect();
    (!logarithms.is_empty()).then(|| (logarithms.iter().sum::<f64>() / logarithms.len() as f64).exp())
}

impl fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}, in {}", self.name, self.unit)?;
        if let Some(ratio) = self.ratio {
            write!(formatter, ": {ratio:.2} x")?;
        }
        if let Some((target, met)) = self.target.zip(self.met) {
            write!(formatter, ", target {target} x: {}", if met { "met" } else { "MISSED" })?;
        }
        writeln!(formatter)?;
        for Entry { figure, series } in &self.entries {
            write!(formatter, "    {:<44}", format!("{} {}", figure.who, figure.test))?;
            if let Some(median) = series.median {
                let bound = |pick: fn(f64, f64) -> f64| series.values.iter().copied().fold(median, pick);
                write!(formatter, "{median:>11.3}  ({:.3} to {:.3})", bound(f64::min), bound(f64::max))?;
            }
            writeln!(
                formatter,
                "{}",
                series.failure.as_ref().map_or(String::new(), |cause| format!("  failed: {cause}"))
            )?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ratio_is_to_the_best_peer_that_ran() {
        for (test, ratio, met) in [("tag_lat", 2.0, false), ("tag_bw", 0.5, false), ("tag_rate", 0.5, false)]
        {
            let (mut results, figure) = (Results::default(), |who| Figure::new(who, test, 8));
            for (who, value) in [("us", 1.0), ("us", 9.0), ("us", 2.0), ("low", 1.0), ("high", 4.0)] {
                results.record(&figure(who), || Ok(value));
            }
            results.record(&figure("broken"), || anyhow::bail!("no such program"));
            let peers = ["low", "high", "broken"].map(figure).into();
            let outcome = results
                .judge(&[Row { name: test.into(), ours: figure("us"), peers, target: Some(1.0) }])
                .remove(0);
            assert_eq!((outcome.ratio, outcome.met), (Some(ratio), Some(met)));
            assert!(outcome.to_string().contains("failed: no such program"));
        }
    }
}
