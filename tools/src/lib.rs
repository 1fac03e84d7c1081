//! What the project's commands share: starting a job's ranks on this host, and writing manual pages.
//!
//! It may change in any release. Other programs start their ranks with `portcullis run`.

mod launch;
mod manual;

pub use launch::{Fabric, Launch};
pub use manual::parse;
