//! Prints C that compiles against UCX's headers only if our declarations agree with them.

fn main() {
    print!("{}", ucp::layout_probe());
}
