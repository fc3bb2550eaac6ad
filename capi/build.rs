//! Names the library `libucp.so.0`, and compiles the variadic functions, which Rust cannot define.

fn main() {
    // Open MPI unloads its components, perhaps with a worker alive and its async thread running.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libucp.so.0,-z,nodelete");
    // Calls between our own entry points need not go through the loader's tables.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic-functions");
    println!("cargo::rerun-if-changed=src/libucs/variadic.c");
    cc::Build::new().file("src/libucs/variadic.c").compile("variadic");
}
