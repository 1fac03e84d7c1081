//! The handshake, under a man in the middle.

use zerocopy::IntoBytes;

use super::{Details, Handshake, Heard, Identity, Step};
use crate::ProcessId;

const KEY: &[u8] = b"the job's secret";

/// Two ends go through a handshake. Each four bytes of `input` say what happens to one record on its
/// way: a byte of it is changed, or an earlier record takes its place, or it goes back to its sender.
///
/// # Panics
///
/// If an end acts on a record that the other did not make for it.
pub fn handshake(input: &[u8]) {
    let [caller, callee] = [1, 2].map(|port| ProcessId { host: [127, 0, 0, 1].into(), port });
    let mut ends = [Handshake::dial(caller, callee, [1; 16]), Handshake::answer(callee, [2; 16])];
    let identity = Identity { host: String::from_utf8_lossy(input).into(), process: 3, user: 4 };
    let details = Details { identity, has_barrier: true, listens_on_rails: true, ..Details::default() };
    let (accept, ready) = (Step::Accept(details.clone()), Step::Ready(details));
    let steps = [
        Step::Hello,
        Step::Challenge,
        Step::Proof,
        accept,
        ready,
        Step::Go,
        Step::Parcel(5, None),
        Step::Goodbye,
    ];
    let (count, mut made) = (steps.len(), Vec::new());
    for (number, step) in steps.into_iter().enumerate() {
        let sender = number % 2;
        made.push(ends[sender].compose(KEY, step));
        let (mut record, mut hearer) = (made[number].clone(), 1 - sender);
        let changes =
            input.as_chunks::<4>().0.iter().filter(|[which, ..]| usize::from(*which) % (2 * count) == number);
        for &[_, how, place, value] in changes {
            match how % 8 {
                0 => record = made[usize::from(place) % made.len()].clone(),
                1 => hearer = sender,
                _ => {
                    let bytes = record.as_mut_bytes();
                    bytes[(usize::from(how) * 256 + usize::from(place)) % bytes.len()] = value;
                }
            }
        }
        let is_genuine = made.iter().skip(1 - hearer).step_by(2).any(|it| it.as_bytes() == record.as_bytes());
        let is_untouched = hearer != sender && made[number].as_bytes() == record.as_bytes();
        match ends[hearer].hear(KEY, &record) {
            // A change to the hello or the challenge may not show before the proof.
            Heard::Reject(refusal) => return assert!(!is_untouched || number < 3, "{refusal}"),
            Heard::Step(Step::Refuse(_)) => return,
            Heard::Reply(_) => {}
            heard => assert!(is_genuine, "a forged record was taken for {heard:?}"),
        }
        if hearer == sender || number >= 2 && !is_untouched {
            return;
        }
    }
}
