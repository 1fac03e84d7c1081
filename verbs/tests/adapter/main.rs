//! The crate's operations on a real and a simulated adapter, and the simulator's own strictness.

/// Makes two tests of each function that takes a [`Rig`](rig::Rig): simulated, and on a device.
macro_rules! on_every_adapter {
    ($($name:ident),* $(,)?) => {
        mod simulated {$(
            #[test]
            fn $name() {
                crate::rig::Rig::with_each_seed(|rig| {
                    super::$name(rig);
                    assert_eq!(rig.network().take_violation(), None);
                });
            }
        )*}

        mod verbs {$(
            #[test]
            #[ignore = "needs a verbs device"]
            fn $name() {
                super::$name(&crate::rig::Rig::hardware());
            }
        )*}
    };
}

mod errors;
mod faults;
mod liberties;
mod operations;
mod rig;
mod rules;
