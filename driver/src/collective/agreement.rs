//! Making something together, so that it fails on every member if it fails on one.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Group;
use crate::error::error;
use crate::{Error, ErrorKind, Rank, Result};

/// The kinds that a member's failure keeps on its way to the others.
const KINDS: [ErrorKind; 5] = [
    ErrorKind::PeerFailed,
    ErrorKind::InvalidArgument,
    ErrorKind::LimitReached,
    ErrorKind::Device,
    ErrorKind::System,
];

/// Starts a member's words in place of a kind, if it has not failed.
const WELL: u8 = u8::MAX;

impl Group {
    /// Gives every member what each says of `what` it has made, or else the failure of the first that
    /// has failed. That one waits for the others too, so they hear its cause before it can leave.
    pub(crate) fn agree<T: FromBytes + IntoBytes + Immutable>(
        &self,
        what: &str,
        ours: Result<T>,
    ) -> Result<Vec<T>> {
        let words = match &ours {
            Ok(value) => [&[WELL], value.as_bytes()].concat(),
            Err(cause) => {
                let kind = KINDS.iter().position(|&kind| kind == cause.kind()).unwrap_or(0) as u8;
                [&[kind], cause.to_string().as_bytes()].concat()
            }
        };
        let all = self.allgather(&words);
        ours?;
        let read = |(words, in_job): (Vec<u8>, &Rank)| {
            let astray = || error!(InvalidArgument, "rank {in_job} is in some other collective call");
            let (&status, rest) = words.split_first().ok_or_else(astray)?;
            if status == WELL {
                return T::read_from_bytes(rest).map_err(|_| astray());
            }
            let (kind, cause) =
                (KINDS.get(usize::from(status)).ok_or_else(astray)?, String::from_utf8_lossy(rest));
            Err(Error::new(*kind, format_args!("rank {in_job} could not make {what}: {cause}")))
        };
        all?.into_iter().zip(self.members()).map(read).collect()
    }
}
