//! A program that yields one figure, and how it is run.

use std::collections::HashMap;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::report::Figure;

/// A run that takes longer has failed.
const TIME_LIMIT: &str = "60";

/// A command line.
pub type Words = Vec<String>;

/// Splits fixed text into words. Paths and addresses are pushed whole instead.
pub fn words(text: &str) -> Words {
    text.split_whitespace().map(str::to_owned).collect()
}

/// Where the figure is in a program's output.
#[derive(Clone, Copy)]
pub enum Reading {
    /// In a field of the JSON object on its last line.
    Field(&'static str),
    /// In a column of the last line that has a number there, to be multiplied by a factor.
    Column(usize, f64),
    /// Nowhere: it is how long the program took, in milliseconds.
    Elapsed,
}

pub enum Source {
    Command(Words, Reading),
    /// A server, and the client that reports.
    Pair(Words, Words, Reading),
    Function(fn() -> f64),
}

pub struct Program {
    pub figure: Figure,
    pub source: Source,
}

/// What each client has printed in this round, since one run may yield several figures.
pub type Printed = HashMap<Words, String>;

impl Program {
    pub fn run(&self, printed: &mut Printed) -> Result<f64> {
        let start = Instant::now();
        let (text, reading) = match &self.source {
            Source::Function(measure) => return Ok(measure()),
            Source::Command(line, reading) => (&output_of(line)?, reading),
            Source::Pair(server, client, reading) => {
                if !printed.contains_key(client) {
                    let server = Server(limited(server).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?);
                    printed.insert(client.clone(), server.serve(|| output_of(client))?);
                }
                (&printed[client], reading)
            }
        };
        let figure = match *reading {
            Reading::Elapsed => Some(start.elapsed().as_secs_f64() * 1e3),
            Reading::Field(name) => serde_json::from_str::<serde_json::Value>(text.trim())?[name].as_f64(),
            Reading::Column(index, factor) => {
                let number = |line: &str| line.split_whitespace().nth(index)?.parse::<f64>().ok();
                text.lines().rev().find_map(number).map(|value| value * factor)
            }
        };
        figure.context("it printed no figure")
    }
}

fn limited(line: &[String]) -> Command {
    let mut command = Command::new("timeout");
    command.args(["-k", "2", TIME_LIMIT]).args(line).stdin(Stdio::null());
    command
}

fn output_of(line: &[String]) -> Result<String> {
    let output = limited(line).output()?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    let cause = complaint.lines().find(|line| line.contains(char::is_alphabetic)).unwrap_or_default();
    ensure!(output.status.success(), "{}: {}", output.status, cause.trim());
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

struct Server(Child);

impl Server {
    /// None of the servers says in the same way that it listens, so the client tries until it does.
    fn serve(mut self, client: impl Fn() -> Result<String>) -> Result<String> {
        let mut pause = Duration::from_millis(400);
        loop {
            std::thread::sleep(pause);
            match client() {
                Ok(text) => return Ok(text),
                Err(cause) if self.0.try_wait()?.is_some() || pause > Duration::from_secs(5) => bail!(cause),
                Err(_) => pause *= 2,
            }
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // `timeout` passes this signal on, which it could not do with SIGKILL.
        if let Ok(None) = self.0.try_wait() {
            let _ = nix::sys::signal::kill(
                nix::unistd::Pid::from_raw(self.0.id() as i32),
                nix::sys::signal::SIGTERM,
            );
        }
        let _ = self.0.wait();
    }
}
