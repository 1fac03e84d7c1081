//! What travels from one rank to all: a head, and a payload that is compressed once if that pays.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::error::error;
use crate::{Buffer, Result};

pub(super) const LONGEST_PAYLOAD: usize = 1 << 30;

const COMPRESS_FROM: usize = 4 << 10;

/// No byte of an LZ4 block stands for more than this many.
const BEST_RATIO: usize = 255;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Subject {
    /// A user's payload.
    User = 0,
    /// Every rank's process id.
    Map = 1,
    /// The tag is a rank that has died, and the payload says how.
    Obituary = 2,
    /// The tag is the job's exit status, and the payload says why.
    Abort = 3,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Head {
    /// That of the payload before it was compressed.
    length: u64,
    tag: u32,
    subject: u16,
    is_compressed: u16,
}

/// A bulletin as it is relayed. Its head is sound.
#[derive(Clone)]
pub(super) struct Bulletin {
    pub subject: Subject,
    pub tag: u32,
    /// That of its payload, before it was compressed.
    pub length: usize,
    pub bytes: Buffer,
}

impl Bulletin {
    pub fn encode(subject: Subject, tag: u32, payload: &[u8]) -> Result<Self> {
        let length = payload.len();
        if length > LONGEST_PAYLOAD {
            return Err(error!(
                LimitReached,
                "a broadcast holds at most {LONGEST_PAYLOAD} bytes, not {length}"
            ));
        }
        let compressed = (length >= COMPRESS_FROM).then(|| lz4_flex::block::compress(payload));
        let compressed = compressed.filter(|compressed| compressed.len() < length);
        let is_compressed = compressed.is_some().into();
        let head = Head { length: length as u64, tag, subject: subject as u16, is_compressed };
        let body = compressed.as_deref().unwrap_or(payload);
        let bytes = Buffer::scratch(size_of::<Head>() + body.len());
        bytes.copy_in(0, head.as_bytes());
        bytes.copy_in(size_of::<Head>(), body);
        Ok(Self { subject, tag, length, bytes })
    }

    /// Checks the head. Nothing is allocated for a length that the bytes cannot hold.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let (head, body) = Head::read_from_prefix(bytes).map_err(|_| error!(PeerFailed, "it has no head"))?;
        let subjects = [Subject::User, Subject::Map, Subject::Obituary, Subject::Abort];
        let subject = *subjects
            .get(usize::from(head.subject))
            .ok_or_else(|| error!(PeerFailed, "its subject, {}, is unknown", head.subject))?;
        let (claimed, held) = (head.length as usize, body.len());
        let fits = if head.is_compressed == 0 { claimed == held } else { claimed <= held * BEST_RATIO };
        if !fits || claimed > LONGEST_PAYLOAD {
            return Err(error!(PeerFailed, "it claims that {held} bytes hold {claimed}"));
        }
        Ok(Self { subject, tag: head.tag, length: claimed, bytes: Buffer::empty().snapshot(bytes) })
    }

    pub fn payload(&self) -> Result<Vec<u8>> {
        let head: Head = self.bytes.get(0)?;
        let mut body = vec![0; self.bytes.len() - size_of::<Head>()];
        self.bytes.copy_out(size_of::<Head>(), &mut body);
        if head.is_compressed == 0 { Ok(body) } else { decompress(&body, head.length as usize) }
    }
}

fn decompress(body: &[u8], length: usize) -> Result<Vec<u8>> {
    let mut payload = vec![0; length];
    match lz4_flex::block::decompress_into(body, &mut payload) {
        Ok(written) if written == length => Ok(payload),
        Ok(written) => Err(error!(PeerFailed, "it decompresses to {written} bytes, and claims {length}")),
        Err(cause) => Err(error!(PeerFailed, "it does not decompress: {cause}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encoded(payload: &[u8]) -> Vec<u8> {
        Bulletin::encode(Subject::User, 7, payload).unwrap().bytes.to_vec()
    }

    #[test]
    fn a_payload_is_compressed_only_if_that_pays() {
        let mut random = fastrand::Rng::with_seed(1);
        let noise: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(50_000).collect();
        for (payload, longest) in [(&[][..], 16), (&noise, 50_016), (&vec![0; 4 << 20], 20_000)] {
            let bytes = encoded(payload);
            assert!(bytes.len() <= longest, "{} bytes", bytes.len());
            assert_eq!(Bulletin::parse(&bytes).unwrap().payload().unwrap(), payload);
        }
    }

    #[test]
    fn an_absurd_length_is_refused_from_the_head_alone() {
        for claimed in [1_u64 << 29, u64::MAX] {
            let mut bytes = encoded(&[0; 10_000]);
            bytes[..8].copy_from_slice(claimed.as_bytes());
            let refusal = Bulletin::parse(&bytes).err().unwrap().to_string();
            assert!(refusal.ends_with(&format!("bytes hold {claimed}")), "{refusal}");
        }
    }

    #[test]
    fn damaged_bytes_give_an_error_or_a_payload_of_the_claimed_length() {
        let mut random = fastrand::Rng::with_seed(2);
        let whole = encoded(&(0..5000_u32).map(|index| (index % 97) as u8).collect::<Vec<_>>());
        for _ in 0..5000 {
            let mut bytes = whole.clone();
            bytes[random.usize(..whole.len())] = random.u8(..);
            bytes.truncate(random.usize(..2 * whole.len()));
            if let Ok(payload) = Bulletin::parse(&bytes).and_then(|bulletin| bulletin.payload()) {
                assert_eq!(payload.len() as u64, u64::read_from_prefix(&bytes).unwrap().0);
            }
        }
    }
}
