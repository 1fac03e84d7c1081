//! The `portcullis` command.

#![forbid(unsafe_code)]

mod command;
mod sim;

use std::process::ExitCode;

fn main() -> ExitCode {
    portcullis_tools::parse::<command::Command>().execute().unwrap_or_else(|error| {
        eprintln!("portcullis: {error:#}");
        ExitCode::FAILURE
    })
}
