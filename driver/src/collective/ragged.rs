//! The allgather in which no member knows the others' lengths.
//!
//! The members first gather records of one size, each a length and the start of a contribution. If all fit, that
//! is all. Otherwise the collective goes on with a second schedule, whose counts are now known.

use std::ops::Range;

use zerocopy::{FromBytes, IntoBytes};

use super::algorithms::{self, Shape};
use super::areas::Memory;
use super::call::{Call, kind};
use super::plan::Plan;
use super::run::Run;
use super::schedule::Area;
use crate::error::error;
use crate::node::Core;
use crate::{Buffer, Rank, Result};

/// The most bytes of all contributions together. The library allocates the result, on its peers' word.
const LONGEST: usize = 1 << 30;

const HEAD: usize = size_of::<u64>();

/// The tags of the second schedule start here.
const SECOND_TAGS: u32 = 1 << 31;

/// Where each contribution is in the output, by ascending rank.
pub(super) type Places = Vec<Range<usize>>;

fn check_length(length: usize) -> Result<()> {
    if length > LONGEST {
        return Err(error!(
            LimitReached,
            "an allgather of vectors holds at most {LONGEST} bytes, and this has {length} or more; \
             `allgather_uneven` has no limit"
        ));
    }
    Ok(())
}

/// The call of the first schedule, and its memory.
pub(super) fn begin(members: usize, contribution: &[u8]) -> Result<(Call, Memory)> {
    check_length(contribution.len())?;
    let record = (4096 / members / HEAD * HEAD).clamp(2 * HEAD, 256);
    let input = Buffer::zeroed(record.max(HEAD + contribution.len()))?;
    input.set(0, contribution.len() as u64).and(input.write(HEAD, contribution))?;
    Ok((Call::new(kind::RAGGED, record), Memory::shared(input, Buffer::zeroed(record * members)?)))
}

/// The first schedule has ended. Gives the second too, if that is needed.
pub(super) fn go_on(core: &mut Core, plan: &Plan, first: &Run) -> Result<(Places, Option<Box<Run>>)> {
    let (record, records) = (first.envelope.call.length as usize, first.areas.of(Area::Output));
    let starts = (0..records.len()).step_by(record);
    let lengths = starts.clone().map(|start| records.get::<usize>(start)).collect::<Result<Vec<_>>>()?;
    if lengths.iter().all(|&length| length <= record - HEAD) {
        return Ok((starts.zip(lengths).map(|(at, length)| at + HEAD..at + HEAD + length).collect(), None));
    }
    let total = lengths.iter().fold(0_usize, |sum, &length| sum.saturating_add(length));
    check_length(total)?;
    let own = lengths[plan.members.partition_point(|&member| member < plan.rank())];
    let (input, call) = (first.areas.of(Area::Input).slice(HEAD, own)?, first.envelope.call);
    let shape = Shape { call, members: &plan.members, order: 0, counts: [&[own], &lengths] };
    let mut second = Run::new(core, algorithms::schedule(plan, &shape, SECOND_TAGS), None)?;
    second.areas.bind(Memory::shared(input, Buffer::zeroed(total)?));
    let places = lengths.iter().scan(0, |end, length| Some(std::mem::replace(end, *end + length)..*end));
    Ok((places.collect(), Some(second)))
}

/// The contribution of each of `members`, in their order.
pub(super) fn contributions<T: FromBytes + IntoBytes>(
    output: &Buffer,
    places: &[Range<usize>],
    members: &[Rank],
) -> Result<Vec<Vec<T>>> {
    let mut ascending = members.to_vec();
    ascending.sort_unstable();
    let contribution = |member: &Rank| {
        let place = &places[ascending.partition_point(|rank| rank < member)];
        let (length, size) = (place.len(), size_of::<T>());
        if !length.is_multiple_of(size) {
            return Err(error!(
                InvalidArgument,
                "rank {member} gave an allgather {length} bytes, for values of {size} each"
            ));
        }
        Ok(output.part(place.start, length).to_vec())
    };
    members.iter().map(contribution).collect()
}
