//! The handshake, as a state machine over records.
//!
//! ```text
//! caller                                             callee
//!   Hello(version, from, to, nonce) ──────────────────▶
//!   ◀──────────────────────────────────── Challenge(nonce)
//!   Proof* ───────────────────────────────────────────▶
//!   ◀───────────────────────── Port*s and Accept*, or Busy*
//!   Port*s and Ready*(its half of the link) ──────────▶
//!     ... the steps that prove a queue pair, Parcel*s, Mend*s and a Goodbye* ...
//! ```
//!
//! A `Proof` may name an earlier call's *session*, to go on with that connection. Then the answer is `Resumed`, `Busy` or
//! `Unknown`.
//!
//! A starred record carries an HMAC-SHA-256, under the secret, of both nonces and of itself, which
//! names both ends and the step. So none can be replayed, reflected or relayed to another node.
//! The caller proves first: a stranger who calls learns a nonce, and nothing to guess against.

use std::num::NonZeroU128;

use hmac::{Hmac, Mac};
use sha2::Sha256;
use zerocopy::IntoBytes;

use super::record::{Record, Refusal, Step};
use crate::ProcessId;

/// What to do about a record.
#[derive(Debug, PartialEq)]
pub(crate) enum Heard {
    Reply(Step),
    Reject(Refusal),
    /// The caller is who it says, and knows the secret.
    Proven(ProcessId),
    Step(Step),
}

/// The record that a handshake waits for.
#[derive(Clone, Copy, PartialEq)]
enum Awaiting {
    Hello,
    Challenge,
    Proof,
    Accept,
    Ready,
    /// Any step that finishes the link, or that it needs later.
    More,
    Goodbye,
}

/// Names a connection by the nonces of its first call.
pub(crate) type Session = NonZeroU128;

pub(crate) struct Handshake {
    awaiting: Awaiting,
    ours: u64,
    theirs: u64,
    /// The caller's, then the callee's.
    nonces: [[u8; 16]; 2],
    /// The session that the caller wants to go on with.
    pub resumes: Option<Session>,
}

impl Handshake {
    pub fn dial(ours: ProcessId, theirs: ProcessId, nonce: [u8; 16]) -> Self {
        Self {
            awaiting: Awaiting::Challenge,
            ours: ours.to_bits(),
            theirs: theirs.to_bits(),
            nonces: [nonce, [0; _]],
            resumes: None,
        }
    }

    pub fn answer(ours: ProcessId, nonce: [u8; 16]) -> Self {
        Self {
            awaiting: Awaiting::Hello,
            ours: ours.to_bits(),
            theirs: 0,
            nonces: [[0; _], nonce],
            resumes: None,
        }
    }

    pub fn session(&self) -> Session {
        Session::MIN | (u128::from_le_bytes(self.nonces[0]) ^ u128::from_le_bytes(self.nonces[1]))
    }

    fn mac(&self, key: &[u8], record: &Record) -> Hmac<Sha256> {
        let mac = Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes a key of any length");
        mac.chain_update(self.nonces.as_bytes()).chain_update(record.signed())
    }

    pub fn compose(&self, key: &[u8], step: Step) -> Record {
        let mut record = Record::new(self.ours, self.theirs, &step);
        if let (Step::Proof, Some(session)) = (&step, self.resumes) {
            record.nonce = session.get().to_le_bytes();
        }
        match step {
            Step::Hello => record.nonce = self.nonces[0],
            Step::Challenge => record.nonce = self.nonces[1],
            Step::Refuse(_) => {}
            _ => record.mac = self.mac(key, &record).finalize().into_bytes().into(),
        }
        record
    }

    pub fn hear(&mut self, key: &[u8], record: &Record) -> Heard {
        let step = match (record.step(), self.awaiting) {
            (Err(refusal), _) => return Heard::Reject(refusal),
            (Ok(step @ Step::Refuse(_)), Awaiting::Challenge | Awaiting::Accept) => return Heard::Step(step),
            (Ok(step), _) => step,
        };
        if self.awaiting == Awaiting::Hello {
            self.theirs = record.from;
        }
        if (record.from, record.to) != (self.theirs, self.ours) || self.theirs == self.ours {
            return Heard::Reject(Refusal::Nonsense);
        }
        let unproven = matches!(self.awaiting, Awaiting::Hello | Awaiting::Challenge);
        if !unproven && self.mac(key, record).verify_slice(&record.mac).is_err() {
            return Heard::Reject(Refusal::Secret);
        }
        let (awaiting, heard) = match (self.awaiting, step) {
            (Awaiting::Hello, Step::Hello) => {
                self.nonces[0] = record.nonce;
                (Awaiting::Proof, Heard::Reply(Step::Challenge))
            }
            (Awaiting::Challenge, Step::Challenge) => {
                self.nonces[1] = record.nonce;
                (Awaiting::Accept, Heard::Reply(Step::Proof))
            }
            (Awaiting::Proof, Step::Proof) => {
                self.resumes = Session::new(u128::from_le_bytes(record.nonce));
                let awaiting = if self.resumes.is_some() { Awaiting::More } else { Awaiting::Ready };
                (awaiting, Heard::Proven(ProcessId::from_bits(self.theirs)))
            }
            (Awaiting::Accept, step @ (Step::Resumed | Step::Unknown)) if self.resumes.is_some() => {
                (Awaiting::More, Heard::Step(step))
            }
            (_, Step::Port(_) | Step::Accept(_) | Step::Ready(_)) if self.resumes.is_some() => {
                return Heard::Reject(Refusal::Nonsense);
            }
            (Awaiting::Accept | Awaiting::Ready, step @ Step::Port(_)) => (self.awaiting, Heard::Step(step)),
            (Awaiting::Accept, step @ Step::Busy) => (Awaiting::Goodbye, Heard::Step(step)),
            (Awaiting::Accept, step @ Step::Accept(_))
            | (Awaiting::Ready | Awaiting::More, step @ Step::Ready(_))
            | (
                Awaiting::More,
                step @ (Step::Answer(_) | Step::Unable(_) | Step::Go | Step::Parcel(..) | Step::Mend(_)),
            ) => (Awaiting::More, Heard::Step(step)),
            (_, step @ (Step::Fail(_) | Step::Goodbye)) if !unproven => {
                (Awaiting::Goodbye, Heard::Step(step))
            }
            _ => return Heard::Reject(Refusal::Nonsense),
        };
        self.awaiting = awaiting;
        heard
    }
}

#[cfg(test)]
mod tests;
