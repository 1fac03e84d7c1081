//! Compiles the few lines of C that do arithmetic on `long double`.

fn main() {
    let source = "src/portals/arithmetic/long_double.c";
    println!("cargo::rerun-if-changed={source}");
    cc::Build::new().file(source).std("c11").compile("portcullis_long_double");
}
