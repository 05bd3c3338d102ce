//! Has the C compiler check the declarations against the installed `<infiniband/verbs.h>`.

use std::io::Write;
use std::process::{Command, Stdio};

const PRELUDE: &str = "#include <stddef.h>
#include <infiniband/verbs.h>
#define MEMBER(outer, member) __typeof__(((struct outer *)0)->member)
#define END(type, member) (offsetof(type, member) + sizeof(((type *)0)->member))
";

/// Structs that are passed with their size, and so may be longer in a newer header.
const EXTENSIBLE: [&str; 2] = ["sizeof(struct ibv_port_attr)", "sizeof(struct ibv_device_attr_ex)"];

/// What the compiler objects to, if anything.
fn objections(facts: &[(String, u64)]) -> Option<String> {
    let mut source = PRELUDE.to_string();
    for (expression, value) in facts {
        let mut expression = expression.clone();
        let relation = if EXTENSIBLE.contains(&&*expression) { ">=" } else { "==" };
        if expression.contains("verbs_context") && !expression.starts_with("_Alignof") {
            // It grows at the front, so its places count from its end.
            let ours = size_of::<crate::verbs_context>();
            expression = format!("{expression} + {ours} - sizeof(struct verbs_context)");
        }
        source += &format!("_Static_assert({expression} {relation} {value}, \"{expression}\");\n");
    }
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-x", "c", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("this test needs a C compiler");
    let mut input = compiler.stdin.take().unwrap();
    // A compiler that gives up early says why in its output.
    let writer = std::thread::spawn(move || drop(input.write_all(source.as_bytes())));
    let output = compiler.wait_with_output().unwrap();
    writer.join().unwrap();
    (!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).into_owned())
}

#[test]
fn every_size_offset_and_constant_is_that_of_the_header() {
    let facts = [crate::types::layouts(), crate::constants::values()].concat();
    if let Some(objections) = objections(&facts) {
        panic!("the header, from libibverbs-dev, is missing or differs:\n{objections}");
    }
}

#[test]
fn the_probe_notices_a_difference() {
    let objections = objections(&[("sizeof(struct ibv_sge)".into(), 15)]).unwrap();
    assert!(objections.contains("sizeof(struct ibv_sge)"), "{objections}");
}

#[test]
fn the_installed_library_has_every_required_function() {
    assert_eq!(crate::Verbs::get().err(), None);
}
