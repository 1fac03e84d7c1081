//! For tests that measure, limit or fork their whole process.

use std::process::Command;

use nix::sys::resource::{Resource, setrlimit};

/// Runs `test` in a process where no other test runs.
pub fn alone(test: impl FnOnce()) {
    if std::env::var_os("TEST_IS_ALONE").is_some() {
        return test();
    }
    let name = std::thread::current().name().unwrap().to_owned();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "--include-ignored", "--nocapture", &name]).env("TEST_IS_ALONE", "1");
    // With more, the harness would wait with a time-out, and so count as a thread that may yet act.
    command.arg("--test-threads=1");
    // The allocator counts what its threads' caches hold as in use, and they fill for minutes.
    command.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0");
    let output = command.output().unwrap();
    let [text, errors] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    eprint!("{errors}");
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
}

/// Becomes an ordinary user, whom the kernel holds to a memlock limit of `bytes`.
pub fn limit_memlock(bytes: u64) {
    setrlimit(Resource::RLIMIT_MEMLOCK, bytes, bytes).unwrap();
    if nix::unistd::geteuid().is_root() {
        nix::unistd::setuid(65_534.into()).unwrap();
    }
}
