//! Gives the library the driver's name, and keeps it loaded for its exit handler and its thread.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1,-z,nodelete,-Bsymbolic");
    println!("cargo::rerun-if-changed=build.rs");
}
