//! Collectives that cannot finish say why.

use std::time::Duration;

use portcullis::portals::{Datatype, Operation};
use portcullis::{Buffer, ErrorKind, Group, Rank, Result};

use crate::harness::TIMEOUT;

type Call = fn(&Group) -> Result<()>;

/// What most ranks call, what the odd one does, and what the error must mention.
const DISAGREEMENTS: [(Call, Call, [&str; 2]); 15] = [
    (
        |it| it.allreduce(Operation::Sum, &mut [1_u32]),
        |it| it.allreduce(Operation::Sum, &mut [1_u32; 2]),
        ["1 U32", "2 U32"],
    ),
    (
        |it| it.allreduce(Operation::Sum, &mut [1_u32]),
        |it| it.allreduce(Operation::Sum, &mut [1_f32]),
        ["U32", "F32"],
    ),
    (
        |it| it.allreduce(Operation::Sum, &mut [1_u8; 5000]),
        |it| it.allreduce(Operation::Max, &mut [1_u8; 5000]),
        ["Sum", "Max"],
    ),
    (
        |it| it.broadcast(Rank(0), &mut [1_u8; 5000]),
        |it| it.broadcast(Rank(0), &mut [1_u8]),
        ["of 5000 bytes", "of 1 bytes"],
    ),
    (
        |it| it.broadcast(Rank(0), &mut [1_u8]),
        |it| it.broadcast(Rank(1), &mut [1_u8]),
        ["from rank 0", "from rank 1"],
    ),
    (Group::barrier, |it| it.allgather::<u8>(&[]).map(drop), ["a barrier", "an allgather"]),
    (|it| it.allgather::<u8>(&[]).map(drop), Group::barrier, ["a barrier", "an allgather"]),
    (
        |it| it.broadcast(Rank(0), &mut [1_u8]),
        |it| it.broadcast(Rank(99), &mut [1_u8]),
        ["root 99", "outside the group"],
    ),
    (Group::barrier, |it| it.allreduce(Operation::BitwiseOr, &mut [1.0]), ["BitwiseOr", "not defined"]),
    (
        |it| it.allreduce(Operation::Sum, &mut vec![1_u8; 400_000]),
        |it| it.broadcast(Rank(0), &mut vec![1_u8; 400_000]),
        ["an allreduce", "a broadcast"],
    ),
    (|it| to_each(it, 0), |it| to_each(it, 1), ["counts", "an all-to-all"]),
    (|it| to_each(it, 0), |it| to_each(it, 50_000), ["counts", "an all-to-all"]),
    (|it| from_one(it, 0), |it| from_one(it, 1), ["an allgather", "other counts"]),
    (Group::barrier, |it| it.alltoall(&[0_u8; 19], &mut [0; 19]), ["the input has 19 bytes", "for each of"]),
    (Group::barrier, |it| it.allreduce(Operation::Average, &mut [1_u8]), ["Average", "not defined"]),
];

/// An all-to-all in which nothing is expected, and `count` bytes go to the next member.
fn to_each(group: &Group, count: usize) -> Result<()> {
    let (size, mut sent) = (group.size() as usize, vec![0; group.size() as usize]);
    sent[(group.rank().0 as usize + 1) % size] = count;
    group.alltoall_uneven(&vec![0_u8; count], &sent, &mut [], &vec![0; size])
}

/// An allgather to which only one member is thought to contribute.
fn from_one(group: &Group, member: u32) -> Result<()> {
    let counts = Vec::from_iter((0..group.size()).map(|rank| usize::from(rank == member)));
    group.allgather_uneven(&vec![0_u8; counts[group.rank().0 as usize]], &mut [0], &counts)
}

on_every_fabric! {
    fn an_allgather_of_values_refuses_a_contribution_that_is_not_whole_ones(fabric) {
        fabric.run(2, |job| {
            let (world, own) = (job.world(), job.rank().0);
            assert_eq!(world.allgather(&vec![0.5; own as usize * 2])?, [vec![], vec![0.5; 2]]);
            if own == 0 {
                let error = world.allgather(&[1_u64]).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::InvalidArgument);
                assert_eq!(error.to_string(), "rank 1 gave an allgather 3 bytes, for values of 8 each");
            } else {
                assert_eq!(world.allgather(&[1_u8; 3])?[0].len(), 8);
            }
            Ok(())
        });
    }

    fn ranks_that_disagree_all_get_an_error_and_can_go_on(fabric) {
        for size in [2, 9] {
            fabric.run(size, |job| {
                let world = job.world();
                for (turn, (usual, odd, words)) in (0..).zip(DISAGREEMENTS) {
                    let error = if job.rank().0 == turn % size { odd(&world) } else { usual(&world) }.unwrap_err();
                    assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
                    assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
                    usual(&world)?;
                }
                Ok(())
            });
        }
    }

    fn bad_groups_and_bad_arithmetic_are_refused_by_name(fabric) {
        fabric.run(2, |job| {
            let (own, other, world) = (job.rank(), Rank(1 - job.rank().0), job.world());
            let reduce = |operation, length| world.start_allreduce(operation, Datatype::U32, Buffer::zeroed(length)?);
            let (whole, order) = (Buffer::zeroed(8)?, job.group(&[own, other])?);
            let swapped = Buffer::gather([whole.slice(4, 4)?, Buffer::zeroed(4)?])?;
            for (error, cause) in [
                (world.start_alltoall(swapped, whole.clone()).unwrap_err(), "the input and the output overlap"),
                (world.start_alltoall(whole.clone(), whole).unwrap_err(), "the input and the output overlap"),
                (world.allgather_uneven(&[0_u8], &mut [0; 2], &[2]).unwrap_err(), "1 counts, for a group of 2"),
                (world.allgather_uneven(&[0_u8], &mut [0; 3], &[1, 1]).unwrap_err(), "its counts add up to 2"),
                (world.allgather_uneven(&[0_u8], &mut [0; 4], &[2, 2]).unwrap_err(), "own block has 1 bytes"),
                (order.scan(Operation::Sum, &mut [1]).unwrap_err(), "the members in another order"),
                (job.group(&[own, Rank(2)]).unwrap_err(), "rank 2 is outside the job of 2"),
                (job.group(&[own, other, own]).unwrap_err(), "twice"),
                (job.group(&[other]).unwrap_err(), "is not in the group"),
                (job.group(&[]).unwrap_err(), "is not in the group"),
                (reduce(Operation::Swap, 4).unwrap_err(), "a swap reduces nothing"),
                (reduce(Operation::Sum, 6).unwrap_err(), "not a whole number"),
            ] {
                assert!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(cause), "{error}");
            }
            Ok(())
        });
    }

    fn a_time_out_names_the_late_rank_and_the_collective_goes_on(fabric) {
        fabric.run(2, |job| {
            let mut go = job.start_receive_broadcast(0);
            if job.rank() == Rank(1) {
                return go.wait_timeout(TIMEOUT).and_then(|_| job.barrier());
            }
            let mut barrier = job.world().start_barrier()?;
            assert_eq!(barrier.test()?, None);
            let error = barrier.wait_timeout(Duration::from_millis(1)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::TimedOut);
            assert_eq!(error.to_string(), "after 1ms, a barrier, collective 0 of the group [0-1], waits for rank 1");
            drop(job.start_tagged_broadcast(0, &[])?);
            barrier.wait_timeout(TIMEOUT)?;
            assert_eq!(barrier.test().unwrap_err().kind(), ErrorKind::StaleHandle);
            Ok(())
        });
    }

    fn a_rank_that_leaves_fails_only_the_collectives_that_it_never_joins(fabric) {
        for (leaver, joined) in [(0, 1), (3, 0), (8, 1)] {
            fabric.run_with(9, &fabric.settings(), |job| {
                for _ in 0..joined {
                    let mut values = [1_u32; 20_000];
                    job.world().allreduce(Operation::Sum, &mut values)?;
                    assert!(values == [9; 20_000]);
                }
                if job.rank() == Rank(leaver) {
                    return Ok(());
                }
                let error = job.barrier().unwrap_err();
                assert_eq!(error.kind(), ErrorKind::PeerFailed);
                assert!(error.to_string().starts_with(&format!("rank {leaver} ")), "{error}");
                job.group(&(0..9).filter(|&rank| rank != leaver).map(Rank).collect::<Vec<_>>())?.barrier()
            });
        }
    }
}
