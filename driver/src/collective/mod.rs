//! Groups of ranks, and what they do together.

mod group;

pub use group::Group;
