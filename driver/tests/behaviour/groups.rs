//! Groups that their members list in different orders, and groups that come and go.

use portcullis::portals::Operation;
use portcullis::window::Window;
use portcullis::{ErrorKind, Job, Rank};

use crate::harness::assert_refused;

/// The whole job, numbered from this rank.
fn rotated(job: &Job) -> Vec<Rank> {
    (0..job.size()).map(|step| Rank((job.rank().0 + step) % job.size())).collect()
}

on_every_fabric! {
    fn a_window_whose_members_list_them_in_different_orders_fails_on_all(fabric) {
        fabric.run(4, |job| {
            let usual = [3, 1, 0, 2].map(Rank);
            let last_two_swapped = if job.rank() == Rank(1) { [3, 1, 2, 0].map(Rank) } else { usual };
            for members in [&rotated(job)[..], &last_two_swapped] {
                let outcome = Window::allocate(&job.group(members)?, 8);
                assert_refused(outcome, ErrorKind::InvalidArgument, "list the window's group in different orders");
            }
            Window::allocate(&job.group(&usual)?, 8)?.free()
        });
    }

    fn roots_and_gathered_values_are_in_each_members_own_order(fabric) {
        fabric.run(3, |job| {
            let (group, own) = (job.group(&rotated(job))?, job.rank().0);
            assert!(group.allgather(&[own])?.concat().into_iter().eq(rotated(job).iter().map(|rank| rank.0)));
            for count in [1, 5000] {
                let mut values = vec![own; count];
                // Each takes itself for the root.
                assert_refused(group.broadcast(Rank(0), &mut values), ErrorKind::InvalidArgument, "disagree");
                values.fill(own);
                group.broadcast(Rank((2 + 3 - own) % 3), &mut values)?;
                assert!(values == vec![2; count]);
            }
            Ok(())
        });
    }

    fn a_group_is_the_same_whether_a_member_keeps_it_or_makes_it_again_much_later(fabric) {
        fabric.run(8, |job| {
            let mut kept = Vec::new();
            for round in 0..3 {
                // More groups than a rank remembers, all with the same lowest member.
                for set in (1..256_u32).step_by(2).filter(|set| set >> job.rank().0 & 1 == 1) {
                    let members: Vec<_> = (0..8).filter(|rank| set >> rank & 1 == 1).map(Rank).collect();
                    let (group, mut sum) = (job.group(&members)?, [1 << job.rank().0, round]);
                    group.allreduce(Operation::Sum, &mut sum)?;
                    assert_eq!(sum, [set, round * group.size()]);
                    if set % 23 == job.rank().0 {
                        kept.push(group);
                    }
                }
            }
            Ok(())
        });
    }
}
