//! What only a faulty peer can cause. The rest is in the behaviour suite.

use std::time::Duration;

use super::bulletin::{Bulletin, Subject};
use super::relay::{Relay, kind};
use crate::sim::World;
use crate::{ErrorKind, Job, Rank, Settings};

#[test]
fn a_damaged_broadcast_is_an_error_and_is_never_delivered() {
    let damages: [(usize, &[u8], &str); 2] =
        [(0, &[0xff; 8], "it claims that"), (16, &[0xff; 8], "decompress")];
    let subtree = portcullis_topology::Tree::new(20, 8).subtree(1);
    for (offset, damage, cause) in damages {
        let run = World::new(20, 1).run(|process| {
            let job = Job::join_with(&Settings::default()).unwrap();
            if job.rank() == Rank(0) {
                let bulletin = Bulletin::encode(Subject::User, 5, &[1; 10_000]).unwrap();
                bulletin.bytes.copy_in(offset, damage);
                job.node().runner().lock().with(|relay: &mut Relay, core| {
                    relay.tell(core, Rank(1), [kind::DOWN, 0, 9], &bulletin.bytes.to_vec());
                });
            }
            let error = job.start_receive_broadcast(5).wait_timeout(Duration::from_secs(1)).unwrap_err();
            // Only its receivers decompress it, so damage within reaches the whole subtree.
            if job.rank() == Rank(1) || (offset > 0 && subtree.contains(&job.rank().0)) {
                assert!(error.to_string().contains(cause), "{error}");
            } else {
                assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
            }
            process.rendezvous();
        });
        run.unwrap();
    }
}
