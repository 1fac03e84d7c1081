//! The simulator's model of a 400 Gb/s adapter, against the size of a message.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

const MEMORIES: [(&str, &str); 2] =
    [("buffer", "a Buffer, or a reused slice"), ("fresh", "memory never seen before")];

pub fn plot(target: &Path) -> Result<()> {
    // The protocol changes after 8 KiB.
    let sizes = (3..=13).map(|power| 1 << power).chain([8193]).chain((14..=24).map(|power| 1 << power));
    let mut reports = Vec::new();
    for (size, (memory, label)) in sizes.flat_map(|size: u32| MEMORIES.map(|memory| (size, memory))) {
        let output = Command::new(target.join("release/portcullis"))
            .args(["sim", "stream", "--json", "--memory", memory, "--size", &size.to_string()])
            .output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        reports.push((label, size, serde_json::from_slice::<Value>(&output.stdout)?));
    }
    for (name, field, unit) in
        [("latency", "latency_microseconds", "us"), ("bandwidth", "bandwidth_gb_s", "GB/s")]
    {
        let mut lines = BTreeMap::<_, Vec<_>>::new();
        for (label, size, report) in &reports {
            lines.entry(*label).or_default().push((f64::from(*size), report[field].as_f64().context(field)?));
        }
        let path = target.join(format!("compare/model-{name}.svg"));
        crate::plot::draw(&path, &format!("A model's {name} at 400 Gb/s"), unit, lines)?;
    }
    Ok(())
}
