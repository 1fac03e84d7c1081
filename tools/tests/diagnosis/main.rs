//! The commands that examine a job, on real processes. This program also plays the ranks.

mod check;
mod inspect;
mod parts;

use std::process::{Command, Stdio};

fn portcullis() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_portcullis"));
    command.stdin(Stdio::null());
    command
}
