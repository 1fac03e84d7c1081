//! Bulletins that no rank would send.

use zerocopy::FromBytes;

use super::bulletin::{Bulletin, Subject};

/// Takes `input` for a bulletin, for a payload, and for changes to the bulletin of that payload.
///
/// # Panics
///
/// If a payload does not come back as it went in, or has another length than its head claims.
pub fn broadcast(input: &[u8]) {
    let decode = |bytes: &[u8]| {
        let payload = Bulletin::parse(bytes).and_then(|bulletin| bulletin.payload()).ok()?;
        assert_eq!(Some(payload.len() as u64), u64::read_from_prefix(bytes).ok().map(|(length, _)| length));
        Some(payload)
    };
    decode(input);
    // It is compressed if it is repeated often enough.
    let payload = input.repeat(input.first().map_or(1, |&times| usize::from(times) * 4 + 1));
    let mut bytes = Bulletin::encode(Subject::User, 7, &payload).expect("it is short").bytes.to_vec::<u8>();
    assert_eq!(decode(&bytes), Some(payload));
    for &[place, value] in input.as_chunks::<2>().0.iter().take(8) {
        let place = usize::from(place) % bytes.len();
        bytes[place] = value;
        decode(&bytes);
    }
}
