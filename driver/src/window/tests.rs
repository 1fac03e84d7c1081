//! What the public calls refuse to send, sent all the same.

use portcullis_verbs::{Operation, RemoteAddress};

use super::Window;
use super::members::Part;
use crate::sim::World;
use crate::transport::rc::{Local, Work};
use crate::{Buffer, Job, Rank, Settings};

#[test]
fn a_windows_key_opens_neither_its_neighbour_in_memory_nor_its_control_words() {
    for stray in [None, Some(Part::Data), Some(Part::Control)] {
        let outcome = World::new(2, 1).run(|process| {
            let (world, memory) =
                (Job::join_with(&Settings::default()).unwrap().world(), Buffer::zeroed(16).unwrap());
            let [first, second] = [0, 8].map(|offset| Window::over(&world, &memory.part(offset, 8)).unwrap());
            process.rendezvous();
            let is_written = process.rank() == 0 && {
                let proper = first.members.remote(Rank(1), Part::Data, 0);
                let aim = match stray {
                    None => proper,
                    Some(Part::Data) => second.members.remote(Rank(1), Part::Data, 0),
                    Some(Part::Control) => first.members.remote(Rank(1), Part::Control, 0),
                };
                let operation = Operation::Write(RemoteAddress { address: aim.address, ..proper });
                first
                    .send_work(Rank(1), Work { operation, local: Local::Copied(&[1]), fenced: false })
                    .unwrap();
                first.drain(Rank(1)).is_ok()
            };
            process.rendezvous();
            is_written
        });
        match outcome {
            Ok(outcome) => assert_eq!(outcome.ranks[0].value, Some(stray.is_none())),
            Err(failure) => assert!(stray.is_some() && failure.to_string().contains("key"), "{failure}"),
        }
    }
}
