//! Values as people type them, for settings and for the commands' options.

use std::time::Duration;

/// A value without the space around it, or the quotes that `docker --env-file` and the like pass on.
pub(super) fn bare(text: &str) -> &str {
    let text = text.trim();
    let inside = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or_else(|| inside('\'')).map_or(text, str::trim)
}

/// The value that `text` names. Each has its names in one string, and `_` or a space may stand for `-`.
pub(super) fn one_of<T: Copy>(text: &str, choices: &[(&str, T)]) -> Option<T> {
    let word = text.to_ascii_lowercase().replace(['_', ' '], "-");
    choices.iter().find(|(names, _)| names.split(' ').any(|name| name == word)).map(|&(_, value)| value)
}

pub(super) fn switch(text: &str) -> Option<bool> {
    let (on, off) = ("1 on yes y true enable enabled", "0 off no n false disable disabled none never");
    one_of(text, &[(on, true), (off, false)])
}

/// Switches' manuals often give a traffic class or a partition key in hexadecimal.
pub(super) fn number(text: &str) -> Option<u16> {
    match text.to_ascii_lowercase().strip_prefix("0x") {
        Some(digits) => u16::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

pub(super) fn byte(text: &str) -> Option<u8> {
    number(text)?.try_into().ok()
}

/// A time such as `90`, `90s` or `1m 30s`. A bare number is seconds.
pub fn duration(text: &str) -> Option<Duration> {
    let text = bare(text);
    match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text.to_ascii_lowercase()).ok(),
    }
}
