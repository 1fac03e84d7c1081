//! Names the library as Sandia's is named.

mod soname;

fn main() {
    soname::set("libportals.so.4", "libportals.so");
}
