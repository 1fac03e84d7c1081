//! An allgather's data: records that are joined on the way up, and come down all together.
//!
//! A record is a rank, a length and that many bytes, so their order on the wire does not matter.

use zerocopy::{FromBytes, IntoBytes};

use super::exchange::data_from;
use super::failure::peer_of;
use super::operation::Operation;
use super::plan::Stage;
use crate::error::error;
use crate::portals::service::Service;
use crate::portals::state::Portals;
use crate::{Buffer, Rank, Result};

/// The most bytes of all records together.
const LONGEST: usize = 1 << 30;

const HEAD: usize = 2 * size_of::<u32>();

fn check_length(length: usize) -> Result<()> {
    if length > LONGEST {
        return Err(error!(
            LimitReached,
            "an allgather holds at most {LONGEST} bytes, and this has {length} or more"
        ));
    }
    Ok(())
}

pub(super) fn record(rank: Rank, contribution: &[u8]) -> Result<Vec<u8>> {
    check_length(HEAD + contribution.len())?;
    Ok([&rank.0.to_le_bytes()[..], &(contribution.len() as u32).to_le_bytes(), contribution].concat())
}

fn take_record<'a>(records: &mut &'a [u8]) -> Option<(Rank, &'a [u8])> {
    let (rank, rest) = records.split_first_chunk()?;
    let (length, rest) = rest.split_first_chunk()?;
    let contribution;
    (contribution, *records) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    Some((Rank(u32::from_le_bytes(*rank)), contribution))
}

fn values<T: FromBytes + IntoBytes>(member: Rank, bytes: &[u8]) -> Result<Vec<T>> {
    let (length, size) = (bytes.len(), size_of::<T>());
    if !length.is_multiple_of(size) {
        return Err(error!(
            InvalidArgument,
            "rank {member} gave an allgather {length} bytes, for values of {size} each"
        ));
    }
    let mut values: Vec<T> = std::iter::repeat_with(T::new_zeroed).take(length / size.max(1)).collect();
    values.as_mut_bytes().copy_from_slice(bytes);
    Ok(values)
}

/// The contribution of each of `members`, in their order.
pub(super) fn contributions<T: FromBytes + IntoBytes>(
    mut records: &[u8],
    members: &[Rank],
) -> Result<Vec<Vec<T>>> {
    let mut found: Vec<_> = std::iter::from_fn(|| take_record(&mut records)).collect();
    found.sort_unstable_by_key(|&(rank, _)| rank);
    let contribution_of = |member: &Rank| match found.binary_search_by_key(member, |&(rank, _)| rank) {
        Ok(index) => values(*member, found[index].1),
        Err(_) => Err(error!(PeerFailed, "an allgather came back with nothing from rank {member}")),
    };
    members.iter().map(contribution_of).collect()
}

impl Operation {
    pub(super) fn join(&mut self, stage: &Stage) -> Result<()> {
        if stage.own_place.is_none() {
            self.spare.clear();
        }
        for &source in &stage.sources {
            let records = data_from(&self.arrivals, &self.bytes, source);
            check_length(self.spare.len() + records.len())?;
            self.spare.extend_from_slice(records);
        }
        Ok(())
    }

    pub(super) fn send_joined(&self, portals: &mut Portals<'_>, targets: impl Iterator<Item = Rank>) {
        let mut shared = None;
        for target in targets {
            if let Some(peer) = peer_of(portals, target) {
                let records = shared.get_or_insert_with(|| Buffer::empty().snapshot(&self.spare));
                portals.core.send_shared_control(
                    (peer, super::Collectives::ID),
                    self.call.to_words(self.name),
                    records,
                );
            }
        }
    }
}
