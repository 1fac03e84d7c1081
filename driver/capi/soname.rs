//! For the build scripts of the libraries that C programs load: this one, the NCCL plugin and the libfabric provider.

use std::path::PathBuf;

/// Gives the library that Cargo calls `file` the name that programs ask the loader for.
pub fn set(soname: &str, file: &str) {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{soname}");
    // Open MPI, NCCL and libfabric unload their plugins, and a helper thread or a fork handler may outlive that.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");

    // Cargo cannot give a library a second file name. OUT_DIR is PROFILE/build/PACKAGE/out.
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    if let Some(profile) = out.ancestors().nth(3)
        && let Err(cause) = std::os::unix::fs::symlink(file, profile.join(soname))
        && cause.kind() != std::io::ErrorKind::AlreadyExists
    {
        println!("cargo::warning=cannot link {soname} to {file}: {cause}");
    }
}
