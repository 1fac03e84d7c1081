//! Names the library `libnccl-net-portcullis.so`, which is what NCCL asks the loader for.

use std::path::PathBuf;

const SONAME: &str = "libnccl-net-portcullis.so";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{SONAME}");
    // NCCL unloads its plugins, and a helper thread or a fork handler may outlive that.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");

    // Cargo allows no hyphen in a library's name. OUT_DIR is PROFILE/build/PACKAGE/out.
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    if let Some(profile) = out.ancestors().nth(3)
        && let Err(cause) = std::os::unix::fs::symlink(SONAME.replace('-', "_"), profile.join(SONAME))
        && cause.kind() != std::io::ErrorKind::AlreadyExists
    {
        println!("cargo::warning=cannot make the link {SONAME}: {cause}");
    }
}
