//! Starts a job's ranks on this host: the engine of `portcullis run`, for programs that start their own.
//!
//! ```no_run
//! # fn main() -> std::io::Result<()> {
//! let mut launch = portcullis_tools::Launch::new(2, std::env::current_exe()?);
//! launch.arguments.push("--as-rank".into());
//! std::process::exit(launch.run()?.into())
//! # }
//! ```

mod launch;
mod manual;

pub use launch::{Fabric, Launch};
#[doc(hidden)]
pub use manual::parse;
