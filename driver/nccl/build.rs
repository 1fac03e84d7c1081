//! Names the library as NCCL expects. Cargo allows no hyphen in a library's name.

#[path = "../capi/soname.rs"]
mod soname;

fn main() {
    soname::set("libnccl-net-portcullis.so", "libnccl_net_portcullis.so");
}
