//! Memory that other processes can map.

use std::fs::File;
use std::io;

use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, getrlimit};

/// Creates a file to share. Its pages are taken now, so that a lack of memory is an error, not a signal.
pub(crate) fn create_file(length: usize) -> io::Result<File> {
    // The limit on the size of files holds for this one too, and passing it is a signal.
    let (longest, _) = getrlimit(Resource::RLIMIT_FSIZE)?;
    if length as u64 > longest {
        let cause = format!("files are limited to {longest} bytes; raise the limit with `ulimit -f`");
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, cause));
    }
    let file = memfd_create(c"portcullis", MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?;
    // A signal undoes the call that it interrupts, so under a fast timer only a short one ever ends.
    let (mut done, mut step) = (0, length);
    while done < length {
        step = step.min(length - done);
        match fallocate(&file, FallocateFlags::empty(), done as i64, step as i64) {
            Ok(()) => done += step,
            Err(nix::Error::EINTR) => step = step.div_ceil(2),
            Err(cause) => return Err(cause.into()),
        }
    }
    fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK))?;
    Ok(file.into())
}
