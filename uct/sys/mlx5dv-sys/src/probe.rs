//! Has the C compiler check the declarations against the installed `<infiniband/mlx5dv.h>`.

use std::process::Command;

const PRELUDE: &str = "#include <stddef.h>
#include <infiniband/mlx5dv.h>
#define END(type, member) (offsetof(type, member) + sizeof(((type *)0)->member))
";

/// It grows at its end, and the library reads only the parts that it is asked for.
const EXTENSIBLE: &str = "sizeof(struct mlx5dv_obj)";

/// What the compiler objects to, if anything. `name` keeps concurrent tests apart.
fn objections(name: &str, facts: &[(String, u64)]) -> Option<String> {
    let mut source = PRELUDE.to_string();
    for (expression, value) in facts {
        let relation = if expression == EXTENSIBLE { ">=" } else { "==" };
        source += &format!("_Static_assert({expression} {relation} {value}, \"{expression}\");\n");
    }
    let file = std::env::temp_dir().join(format!("mlx5dv-{name}-{}.c", std::process::id()));
    std::fs::write(&file, source).unwrap();
    let output = Command::new("cc").arg("-fsyntax-only").arg(&file).output();
    std::fs::remove_file(file).unwrap();
    let output = output.expect("this test needs a C compiler");
    (!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).into_owned())
}

#[test]
fn every_size_offset_and_constant_is_that_of_the_header() {
    let facts = [crate::types::layouts(), crate::types::values()].concat();
    if let Some(objections) = objections("all", &facts) {
        panic!("the header, from libibverbs-dev, is missing or differs:\n{objections}");
    }
}

#[test]
fn the_probe_notices_a_difference() {
    let objections = objections("wrong", &[("sizeof(struct mlx5_cqe64)".into(), 63)]).unwrap();
    assert!(objections.contains("sizeof(struct mlx5_cqe64)"), "{objections}");
}

#[test]
fn the_installed_library_has_every_function() {
    assert_eq!(crate::Mlx5dv::get().err(), None);
}
