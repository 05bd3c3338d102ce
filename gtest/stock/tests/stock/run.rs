//! Running a program on an adapter of its own, and reading the log.

use std::path::PathBuf;
use std::process::{Command, Output};
use std::sync::atomic::{AtomicU32, Ordering};

pub(crate) fn in_tree(path: &str) -> String {
    format!("{}/../../{path}", env!("CARGO_MANIFEST_DIR"))
}

/// The path that a script prints.
pub(crate) fn path_from(script: &str, argument: &str) -> String {
    let output = Command::new(in_tree(script)).arg(argument).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}

pub(crate) struct Run {
    pub output: Output,
    pub log: String,
}

/// `settings` are `NAME=value` words. Those of the caller's environment are left out.
pub(crate) fn on_model(settings: &str, program: &[&str], arguments: &str) -> Run {
    static RUNS: AtomicU32 = AtomicU32::new(0);
    // The counter orders nothing else.
    let name = format!("log.{}.{}", std::process::id(), RUNS.fetch_add(1, Ordering::Relaxed));
    let path = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name);
    std::fs::write(&path, "").unwrap();
    let mut command = Command::new(in_tree("contrib/with-mlx5-model"));
    for (name, _) in std::env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("UCX_") || name == "MLX5_MODEL") {
            command.env_remove(name);
        }
    }
    command.env("MLX5_MODEL_LOG", &path).env("UCX_MODULES", "ib,mlx5");
    command.env("UCX_IB_PCI_RELAXED_ORDERING", "no").env("UCX_WARN_UNUSED_ENV_VARS", "n");
    command.env("UCX_CONFIG_FILES", "n");
    command.envs(settings.split_whitespace().map(|word| word.split_once('=').unwrap()));
    command.args(["timeout", "180"]).args(program).args(arguments.split_whitespace());
    let output = command.output().unwrap();
    let log = std::fs::read_to_string(&path).unwrap();
    std::fs::remove_file(path).unwrap();
    Run { output, log }
}

impl Run {
    /// The log, if the program succeeded and the adapter found nothing wrong.
    #[track_caller]
    pub(crate) fn clean(self) -> String {
        let is_fault = |line: &&str| line.contains(" refused=") || line.starts_with("ERROR");
        let faults: Vec<_> = self.log.lines().filter(is_fault).take(10).collect();
        let [stdout, stderr] =
            [&self.output.stdout, &self.output.stderr].map(|it| String::from_utf8_lossy(it));
        let status = self.output.status;
        assert!(status.success() && faults.is_empty(), "{status}\n{stdout}{stderr}{faults:#?}");
        self.log
    }
}
