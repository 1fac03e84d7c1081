//! The lease: one thread at a time has the value, and sees all that the others did to it.

use std::rc::Rc;

use loom::cell::UnsafeCell;
use loom::thread;

use crate::lease::{Guard, Lease};
use crate::sync::{Flaw, check};

type Tally = UnsafeCell<u32>;

fn add_one(guard: Guard<'_, Tally>) {
    // SAFETY: loom fails the model unless this is the only access.
    guard.with_mut(|tally| unsafe { *tally += 1 });
}

/// The holder enters twice, while the helper thread visits and another thread enters.
fn contend(flaw: Flaw) {
    check(flaw, 3, || {
        let lease = Rc::new(Lease::new(Tally::new(0)));
        while !lease.enter().is_leased() {}
        let others = [Lease::visit, Lease::enter].map(|enter| {
            let lease = Rc::clone(&lease);
            thread::spawn(move || add_one(enter(&lease)))
        });
        (0..2).for_each(|_| add_one(lease.enter()));
        others.into_iter().for_each(|other| other.join().unwrap());
        // SAFETY: as in `add_one`.
        assert_eq!(lease.enter().with(|tally| unsafe { *tally }), 4);
    });
}

#[test]
fn one_thread_at_a_time_has_the_value() {
    contend(Flaw::None);
}

/// The holder may be delayed anywhere in an entry, while another thread earns the lease.
#[test]
fn a_former_holder_does_not_disturb_its_successor() {
    check(Flaw::None, 2, || {
        let lease = Rc::new(Lease::new(Tally::new(0)));
        while !lease.enter().is_leased() {}
        let successor = thread::spawn({
            let lease = Rc::clone(&lease);
            move || {
                drop(lease.enter());
                // Trying every order of the turns that earn the lease would show nothing new.
                loom::stop_exploring();
                while !lease.enter().is_leased() {}
                loom::explore();
                add_one(lease.enter());
            }
        });
        add_one(lease.enter());
        add_one(lease.visit());
        successor.join().unwrap();
        // SAFETY: as in `add_one`.
        assert_eq!(lease.enter().with(|tally| unsafe { *tally }), 3);
    });
}

#[test]
#[should_panic = "Causality violation"]
fn the_holder_needs_its_barrier() {
    contend(Flaw::NoLightBarrier);
}

#[test]
#[should_panic = "Causality violation"]
fn leaving_needs_its_release() {
    contend(Flaw::NoRelease);
}
