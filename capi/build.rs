//! Names the library `libucp.so.0`, and compiles the one function that Rust cannot express.

fn main() {
    // Open MPI unloads its components, perhaps with a worker alive and its async thread running.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libucp.so.0,-z,nodelete");
    // Calls between our own entry points need not go through the loader's tables.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic-functions");
    println!("cargo::rerun-if-changed=src/log_dispatch.c");
    cc::Build::new().file("src/log_dispatch.c").compile("log_dispatch");
}
