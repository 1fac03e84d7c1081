//! The seeds that a test runs on. The behaviour suite has this file too.

/// The first `count` seeds, or those in `SIM_SEEDS`, such as `100..200`.
pub fn seeds(count: u64) -> std::ops::Range<u64> {
    let Ok(text) = std::env::var("SIM_SEEDS") else { return 0..count };
    let range = text.split_once("..").and_then(|(from, to)| Some(from.parse().ok()?..to.parse().ok()?));
    range.filter(|seeds| !seeds.is_empty()).expect("SIM_SEEDS is a range, such as 100..200")
}
