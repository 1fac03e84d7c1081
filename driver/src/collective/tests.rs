//! What only a faulty peer or a very long run can cause. The rest is in the behaviour suite.

use super::call::{Call, Name, kind};
use super::{Collectives, WORLD, gather};
use crate::portals::Operation;
use crate::sim::World;
use crate::{Job, Rank, Settings};

#[test]
fn a_contribution_that_comes_twice_counts_once() {
    for seed in 0..8 {
        let run = World::new(5, seed).with_ranks_per_host(5).run(|_| {
            let job = Job::join_with(&Settings::default()).unwrap();
            let (world, own) = (job.world(), job.rank().0 as u8);
            let echo = |number| {
                job.node().runner().lock().serve(|collectives: &mut Collectives, portals| {
                    let name = Name { group: collectives.teams[WORLD].id, number };
                    let (root, record) =
                        (portals.resolve(Rank(0).into()), gather::record(job.rank(), &[own]));
                    portals.send_note(
                        root.unwrap(),
                        Call::plain(kind::ALLGATHER).to_words(name),
                        &record.unwrap(),
                    );
                });
            };
            for round in 0..3 {
                let gathering = world.start_allgather(&[own]).unwrap();
                (0..=round).filter(|_| own == 3).for_each(echo);
                assert_eq!(gathering.wait().unwrap(), [[0], [1], [2], [3], [4]]);
            }
            world.barrier().unwrap();
            assert!(job.node().runner().lock().serve(|it: &mut Collectives, _| it.open.is_empty()));
        });
        run.unwrap();
    }
}

#[test]
fn the_numbers_of_collectives_wrap() {
    let run = World::new(3, 0).run(|process| {
        let job = Job::join_with(&Settings::default()).unwrap();
        job.node().runner().lock().serve(|it: &mut Collectives, _| it.teams[WORLD].next = u32::MAX - 2);
        process.rendezvous();
        for round in 0..6_u32 {
            let mut sum = [round];
            job.world().allreduce(Operation::Sum, &mut sum).unwrap();
            assert_eq!(sum, [3 * round]);
        }
    });
    run.unwrap();
}
