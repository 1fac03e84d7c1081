//! Replies that no launcher would send.

use super::reply::{Version, decode_value, encode_value};

/// Reads `input` as a reply in each version of PMI.
///
/// # Panics
///
/// If a reply would have been judged otherwise had it come in pieces, or a value changes on its way.
pub fn pmi_reply(input: &[u8]) {
    for version in [Version::One, Version::Two] {
        let Ok(Some(reply)) = version.decode(input) else { continue };
        assert!((0..input.len()).all(|length| version.decode(&input[..length]) == Ok(None)));
        assert!(reply.field("cmd").is_some());
        assert!(reply.refusal().is_none_or(|reason| !reason.contains(['\n', '\x1b'])));
        if let Some((text, value)) = reply.field("value").and_then(|text| Some((text, decode_value(text)?))) {
            assert_eq!(encode_value(&value), text.to_lowercase());
        }
    }
    assert_eq!(decode_value(&encode_value(input)).as_deref(), Some(input));
}
