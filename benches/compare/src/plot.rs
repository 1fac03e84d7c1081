//! A test against the size of its messages, as SVG.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use crate::report::Outcome;

pub fn against_size(path: &Path, test: &str, fabric: &str, swept: &[&Outcome]) -> Result<()> {
    let (mut lines, mut unit) = (BTreeMap::<&str, Vec<(f64, f64)>>::new(), "");
    for entry in swept.iter().flat_map(|outcome| &outcome.entries) {
        unit = entry.figure.unit();
        lines
            .entry(&entry.figure.who)
            .or_default()
            .extend(entry.series.median.map(|median| (entry.figure.size as f64, median)));
    }
    draw(path, &format!("{test} over {fabric}"), unit, lines)
}

/// Each line's points are a size in bytes, and a value in `unit`.
pub fn draw(
    path: &Path,
    caption: &str,
    unit: &str,
    mut lines: BTreeMap<&str, Vec<(f64, f64)>>,
) -> Result<()> {
    lines.retain(|_, points| !points.is_empty());
    let range = |pick: fn(&(f64, f64)) -> f64| {
        let values = || lines.values().flatten().map(pick);
        Some(values().reduce(f64::min)? / 1.2..values().reduce(f64::max)? * 1.2)
    };
    let Some((sizes, values)) = range(|point| point.0).zip(range(|point| point.1)) else { return Ok(()) };

    let area = SVGBackend::new(path, (720, 440)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(caption, ("sans-serif", 20))
        .margin(12)
        .x_label_area_size(40)
        .y_label_area_size(64)
        .build_cartesian_2d(sizes.log_scale(), values.log_scale())?;
    let plain = |value: &f64| format!("{}", *value as f32);
    chart
        .configure_mesh()
        .max_light_lines(0)
        .x_desc("bytes")
        .y_desc(unit)
        .x_label_formatter(&plain)
        .y_label_formatter(&plain)
        .draw()?;
    for (index, (who, points)) in lines.into_iter().enumerate() {
        let style = if who == "Portcullis" {
            BLACK.stroke_width(3)
        } else {
            Palette99::pick(index * 3).stroke_width(2)
        };
        let key = move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style);
        chart.draw_series(LineSeries::new(points, style))?.label(who).legend(key);
    }
    let corner = if unit == "us" { SeriesLabelPosition::UpperLeft } else { SeriesLabelPosition::LowerRight };
    chart.configure_series_labels().position(corner).background_style(WHITE).border_style(BLACK).draw()?;
    Ok(area.present()?)
}
