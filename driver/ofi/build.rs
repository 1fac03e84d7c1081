//! Names the library as libfabric expects. Cargo allows no hyphen in a library's name.

#[path = "../capi/soname.rs"]
mod soname;

fn main() {
    soname::set("libportcullis-fi.so", "libportcullis_fi.so");
}
