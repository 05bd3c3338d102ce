//! `ucx.conf`, and variables that name no setting. A file of the host's own is read before any of
//! these, so the tests look only at what they set.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::{INFO, Outcome, PERFTEST, Running, assert_fails, start};

/// A directory with an installed `uct_info`, and a place for each `ucx.conf`.
struct Site(PathBuf);

impl Site {
    fn new(name: &str) -> Self {
        let name = format!("{name}.{}", std::process::id());
        let root = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name);
        for place in ["bin", "etc/ucx", "home", "chosen", "work"] {
            fs::create_dir_all(root.join(place)).unwrap();
        }
        // Another test's child could hold a copy open for writing, and it would then not run.
        fs::hard_link(INFO, root.join("bin/uct_info")).unwrap();
        Self(root)
    }

    fn write(&self, place: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.0.join(place).join("ucx.conf"), bytes).unwrap();
    }

    fn run(&self, words: &str) -> Outcome {
        let mut command = Command::new(self.0.join("bin/uct_info"));
        command.env_clear().current_dir(self.0.join("work"));
        command.env("HOME", self.0.join("home")).env("UCX_CONFIG_DIR", self.0.join("chosen"));
        Running::of(command, words).finish()
    }

    /// The values of the settings with these `names`.
    #[track_caller]
    fn values<const N: usize>(&self, variables: &str, names: [&str; N]) -> [String; N] {
        let Outcome { code, out, err } = self.run(&format!("{variables} -c"));
        assert_eq!(code, Some(0), "{err}");
        names.map(|name| {
            out.lines().find_map(|line| line.strip_prefix(&format!("UCX_{name}="))).unwrap().into()
        })
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.0).unwrap();
    }
}

#[test]
fn each_file_overrides_those_before_it_and_the_environment_overrides_all() {
    let site = Site::new("order");
    site.write("etc/ucx", "UCX_TCP_LINGER=7s\nUCX_IB_SL=9\nUCX_IB_SL=1");
    let read = |variables| site.values(variables, ["IB_SL", "TCP_LINGER"]);
    assert_eq!(read(""), ["1", "7s"]);
    for (place, level) in [("home", "2"), ("chosen", "3"), ("work", "4")] {
        site.write(place, format!("UCX_IB_SL={level}"));
        assert_eq!(read(""), [level, "7s"], "{place}");
    }
    assert_eq!(read("UCX_IB_SL=5"), ["5", "7s"]);
    assert_eq!(read("UCX_CONFIG_FILES=n"), ["0", "5s"]);
    assert_fails(site.run("UCX_CONFIG_FILES=some -c"), "UCX_CONFIG_FILES cannot be \"some\"");
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let site = Site::new("saved");
    let plain = "UCX_TLS=shm,tcp\nUCX_NET_DEVICES=mlx5_0:1\n";
    let untidy = "\n # a\n;b\n[ any ] ; c\n\tUCX_TLS\t= shm, tcp \t; d\n \n\u{a0} UCX_NET_DEVICES : mlx5_0:1 #";
    let windows = format!("\u{feff}{}", plain.replace('\n', "\r\n"));
    for bytes in [
        plain.into(),
        untidy.into(),
        plain.replace('\n', "\r").into(),
        [b"# caf\xe9\n", plain.as_bytes()].concat(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.into_bytes(),
    ] {
        site.write("work", &bytes);
        assert_eq!(site.values("", ["TLS", "NET_DEVICES"]), ["shm,tcp", "mlx5_0:1"], "{bytes:?}");
    }
}

#[test]
fn a_section_can_be_kept_to_other_hosts() {
    let site = Site::new("sections");
    site.write(
        "work",
        "[a]\nUCX_IB_SL=1\nCPU vendor=Nobody\nUCX_IB_SL=2\nUCX_TLS=?? ??\n\
         [b]\nCPU vendor=*\nCPU model=?*\nProduct name=*\nUCX_TCP_LINGER=7s\n\
         [c]\nCPU model=*\nProduct name=No such*\nCPU vendor=*\nUCX_TCP_LINGER=8s\n",
    );
    assert_eq!(site.values("", ["IB_SL", "TCP_LINGER"]), ["1", "7s"]);
}

#[test]
fn a_mistake_is_reported_with_its_file_and_line() {
    let site = Site::new("mistakes");
    for (line, cause) in [
        ("UCX_TLS tcp", "ucx.conf:4: \"UCX_TLS tcp\" is not NAME=value"),
        ("=tcp", "ucx.conf:4: \"=tcp\" is not NAME=value"),
        ("[open", "ucx.conf:4: the name of a section ends with ]"),
        ("[a] UCX_TLS=tcp", "ucx.conf:4: \"UCX_TLS=tcp\" must have a line of its own"),
        ("UCX_TLS=\x1b[2J", "ucx.conf:4: \"UCX_TLS=\\u{1b}[2J\" is not plain"),
        ("UCX_TCP_LINGER=soon", "ucx.conf:4: UCX_TCP_LINGER cannot be \"soon\": it takes a time"),
        ("UCX_TCP_LINGER=", "ucx.conf:4: UCX_TCP_LINGER cannot be \"\""),
        // These prove wrong only when they are used.
        ("UCX_TLS=tpc", "ucx.conf:4 sets UCX_TLS"),
        ("UCX_MAX_RNDV_RAILS=99", "ucx.conf:4 sets UCX_MAX_RNDV_RAILS"),
    ] {
        site.write("home", format!("UCX_IB_SL=1\r\n\r\n# comment\r\n{line}\r\n"));
        assert_fails(site.run("UCX_NET_DEVICES=lo -e"), &format!("/home/{cause}"));
    }
    site.write("home", vec![b' '; 2 << 20]);
    assert_fails(site.run("-c"), "/home/ucx.conf is over 1 MiB");
}

#[test]
fn what_need_not_stop_a_program_draws_a_warning() {
    let site = Site::new("warnings");
    site.write("home", "UCX_TCP_LINGER=soon\nUCX_TSL=tcp\nTLS=tcp\nMPI_UCX_TLS=tcp\nUCX_MM_BW=1");
    fs::create_dir(site.0.join("work/ucx.conf")).unwrap();
    let Outcome { code, err, .. } = site.run("UCX_TCP_LINGER=1s -c");
    assert_eq!(code, Some(0), "{err}");
    for warning in [
        "./ucx.conf is ignored: it is not a file",
        "ucx.conf:1: UCX_TCP_LINGER cannot be \"soon\"",
        "ucx.conf:2: UCX_TSL is unknown, and is ignored: the nearest setting is UCX_TLS\n",
        "ucx.conf:3: TLS is unknown, and is ignored: the nearest setting is UCX_TLS\n",
    ] {
        assert_eq!(err.matches(warning).count(), 1, "{warning}: {err}");
    }
    assert_eq!(err.matches("/home/ucx.conf").count(), 3, "{err}");
}

#[test]
fn an_unknown_variable_draws_one_warning_with_the_nearest_name() {
    let warnings = |program, words: &str| {
        let Outcome { code, err, .. } = start(program, words).finish();
        assert_eq!(code, Some(0), "{err}");
        err.lines().map(|line| line.split_once("] ").unwrap().1.into()).collect::<Vec<String>>()
    };
    let warning = |name, nearest| {
        format!("warn: UCX_{name} is unknown, and is ignored: the nearest setting is UCX_{nearest}")
    };
    for (name, nearest) in [
        ("RNDV_TRESH", "RNDV_THRESH"),
        ("tls", "TLS"),
        ("NET_DEVICE", "NET_DEVICES"),
        ("RC_MLX5_TIMEOUT", "RC_TIMEOUT"),
        ("CONFIG_DRI", "CONFIG_DIR"),
    ] {
        assert_eq!(warnings(INFO, &format!("UCX_{name}=1 -c")), [warning(name, nearest)]);
    }
    // Each opens transports twice: in one process, and in two.
    for (program, words) in [(INFO, "-e"), (PERFTEST, "--pair -t tag_lat -n 5")] {
        assert_eq!(warnings(program, &format!("UCX_TSL=1 {words}")), [warning("TSL", "TLS")]);
    }
    for quiet in ["UCX_TSL=1 UCX_WARN_UNUSED_ENV_VARS=n", "UCX_TSL=1 UCX_LOG_LEVEL=error"] {
        assert_eq!(warnings(INFO, &format!("{quiet} -c")), [""; 0]);
    }
    assert_eq!(warnings(INFO, "UCX_MEMTYPE_CACHE=n UCX_HOME=/opt -c"), [""; 0]);
    assert_eq!(
        warnings(INFO, "UCX_MEMTYPE_CACHE=n UCX_LOG_LEVEL=diag -c"),
        ["diag: UCX_MEMTYPE_CACHE has no effect on this library"]
    );
}
