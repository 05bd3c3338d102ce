//! Runs a command on an adapter of its own. `contrib/with-mlx5-model` builds and starts this.
//!
//! The adapter is the command's ancestor, which is what Yama asks of a process that reads and
//! writes another's memory.
#![allow(unsafe_code)]

use std::ffi::{CString, OsString};
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode, Stdio};

use mlx5_model::ADAPTER_VARIABLE;
use mlx5_model::adapter::Server;
use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitOptions};

const LIBRARIES: [&str; 2] = ["libibverbs.so.1", "libmlx5.so.1"];

/// A shell removes it when its input closes, so it goes even if this program is killed.
struct TemporaryDirectory {
    path: PathBuf,
    remover: Child,
}

impl TemporaryDirectory {
    fn new() -> io::Result<Self> {
        // A socket's path is short, and LD_PRELOAD has no quoting.
        let fits = |path: &PathBuf| {
            path.is_absolute()
                && path.to_str().is_some_and(|it| it.len() < 64 && !it.contains([' ', ':']))
        };
        let parent = Some(std::env::temp_dir()).filter(fits).unwrap_or("/tmp".into());
        let template = CString::new(parent.join("mlx5-model.XXXXXX").into_os_string().into_vec())?;
        let mut template = template.into_bytes_with_nul();
        // SAFETY: a C string, which is changed in place.
        if unsafe { libc::mkdtemp(template.as_mut_ptr().cast()) }.is_null() {
            return Err(io::Error::last_os_error());
        }
        template.pop();
        let path = PathBuf::from(OsString::from_vec(template));
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", r#"read -r _; command -p rm -rf "$0""#]).arg(&path).process_group(0);
        let remover =
            shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        Ok(Self { path, remover })
    }
}

impl Drop for TemporaryDirectory {
    fn drop(&mut self) {
        self.remover.wait().ok();
    }
}

/// Puts the stand-ins, which lie beside this program, ahead of whatever is preloaded already.
fn preload(directory: &Path) -> io::Result<OsString> {
    let mut list = OsString::new();
    for library in LIBRARIES {
        let link = directory.join(library);
        std::os::unix::fs::symlink(std::env::current_exe()?.with_file_name(library), &link)?;
        list.push(link);
        list.push(":");
    }
    list.push(std::env::var_os("LD_PRELOAD").unwrap_or_default());
    Ok(list)
}

/// Blocks the signals that this program waits for. Returns them, and the mask before.
fn block_signals() -> (libc::sigset_t, libc::sigset_t) {
    use libc::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
    // SAFETY: zeros are an empty set, and each call gets valid sets.
    unsafe {
        let (mut set, mut before) = std::mem::zeroed();
        for signal in [SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2] {
            libc::sigaddset(&mut set, signal);
        }
        libc::signal(SIGCHLD, libc::SIG_DFL);
        libc::pthread_sigmask(libc::SIG_BLOCK, &set, &mut before);
        (set, before)
    }
}

/// Passes signals on and reaps orphans until `child` ends. Returns its status as a shell would.
fn supervise(child: Pid, signals: &libc::sigset_t) -> io::Result<u8> {
    loop {
        // SAFETY: zeros are a valid `siginfo_t`, and `child` has not been reaped.
        unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            let signal = libc::sigwaitinfo(signals, &mut info);
            // A terminal's signal has reached the whole process group already.
            if signal > 0 && signal != libc::SIGCHLD && info.si_code != libc::SI_KERNEL {
                libc::kill(child.as_raw_nonzero().get(), signal);
            }
        }
        while let Some((pid, status)) = process::wait(WaitOptions::NOHANG)? {
            if pid == child {
                let signalled = status.terminating_signal().map(|signal| 128 + signal);
                return Ok(status.exit_status().or(signalled).unwrap_or(1) as u8);
            }
        }
    }
}

fn run(program: &OsString, arguments: &[OsString]) -> io::Result<u8> {
    let (signals, before) = block_signals();
    let directory = TemporaryDirectory::new()?;
    let server = Server::new(&directory.path)?;
    process::set_child_subreaper(Some(process::getpid()))?;

    let mut command = Command::new(program);
    command
        .args(arguments)
        .env(ADAPTER_VARIABLE, &directory.path)
        .env("LD_PRELOAD", preload(&directory.path)?);
    // SAFETY: the closure only makes system calls.
    unsafe {
        command.pre_exec(move || {
            libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
            Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)
        })
    };
    let child = Pid::from_child(&command.spawn()?);

    // The adapter holds a few descriptors for each device that is open.
    let maximum = process::getrlimit(Resource::Nofile).maximum;
    process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    std::thread::spawn(move || {
        // Without its adapter the command could only wait for completions that never come.
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| server.run())).ok();
        process::kill_process(child, Signal::KILL)
    });
    supervise(child, &signals)
}

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let Some((program, arguments)) = arguments.split_first() else {
        eprintln!("usage: with-mlx5-model COMMAND [ARGUMENT...]");
        return ExitCode::from(2);
    };
    ExitCode::from(run(program, arguments).unwrap_or_else(|error| {
        eprintln!("with-mlx5-model: cannot run {}: {error}", program.display());
        127
    }))
}
