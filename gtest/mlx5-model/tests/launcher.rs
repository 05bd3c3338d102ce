//! `contrib/with-mlx5-model`, as a user runs it.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

fn launcher() -> Command {
    let mut command =
        Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../contrib/with-mlx5-model"));
    command.current_dir("/");
    command
}

/// A command that runs until its input closes, and its adapter's directory.
fn start() -> (Child, PathBuf) {
    let mut command = launcher();
    command.args(["sh", "-c", "echo $MLX5_MODEL_ADAPTER; read -r _; exit 7"]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    (child, line.into())
}

#[test]
fn each_command_has_an_adapter_of_its_own_and_nothing_is_left() {
    let mut runs = [start(), start(), start()];
    assert!(runs[0].1 != runs[1].1 && runs.iter().all(|run| run.1.join("socket").exists()));
    let [(ending, _), (terminated, _), (killed, _)] = &mut runs;
    assert_eq!(ending.wait().unwrap().code(), Some(7));

    // Waiting would close its input.
    let _input = terminated.stdin.take();
    let kill = Command::new("sh").args(["-c", &format!("kill {}", terminated.id())]).status();
    assert!(kill.unwrap().success());
    assert_eq!(terminated.wait().unwrap().code(), Some(128 + 15));

    killed.kill().unwrap();
    killed.wait().unwrap();
    let start = Instant::now();
    while runs.iter().any(|run| run.1.exists()) {
        assert!(start.elapsed() < Duration::from_secs(60), "a directory was left behind");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn a_missing_command_is_named() {
    let output = launcher().arg("no-such-program").output().unwrap();
    assert_eq!(output.status.code(), Some(127));
    assert!(String::from_utf8_lossy(&output.stderr).contains("cannot run no-such-program"));
}
