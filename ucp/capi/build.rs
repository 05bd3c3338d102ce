//! Gives the library UCX's name, so that once it is loaded it answers to that.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libucp.so.0");
    // Our calls to our own functions stay ours, whatever else the process has loaded.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-Bsymbolic-functions");
    // Threads and fork handlers of ours outlive a `dlclose` of the client.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
