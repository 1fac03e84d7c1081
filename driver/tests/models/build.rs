//! The driver's files leave their own tests out when `loom` is set.

fn main() {
    println!("cargo::rustc-check-cfg=cfg(loom)\ncargo::rustc-cfg=loom");
}
