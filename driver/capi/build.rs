//! Names the library `libportals.so.4`, which is what programs ask the loader for.

use std::path::PathBuf;

const SONAME: &str = "libportals.so.4";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{SONAME}");
    // Open MPI unloads its components, and a helper thread or a fork handler may outlive them.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");

    // Cargo cannot give a library a second file name. OUT_DIR is PROFILE/build/PACKAGE/out.
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    if let Some(profile) = out.ancestors().nth(3)
        && let Err(cause) = std::os::unix::fs::symlink("libportals.so", profile.join(SONAME))
        && cause.kind() != std::io::ErrorKind::AlreadyExists
    {
        println!("cargo::warning=cannot link {SONAME} to libportals.so: {cause}");
    }
}
