//! Measuring and restricting this process. All of it is for a [child](crate::child) of a test.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The value of a line of `/proc/PROCESS/status`.
pub fn status_of(process: &str, name: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    value.unwrap().trim().into()
}

fn kibibytes(name: &str) -> usize {
    status_of("self", name).trim_end_matches(" kB").parse().unwrap()
}

/// The resident bytes that are not of the program's files, once `malloc` has given back its own.
pub fn resident() -> usize {
    // SAFETY: it has no conditions.
    unsafe { libc::malloc_trim(0) };
    (kibibytes("RssAnon") + kibibytes("RssShmem")) << 10
}

/// The most bytes that have been resident.
pub fn peak_resident() -> usize {
    kibibytes("VmHWM") << 10
}

/// What the open descriptors of a process lead to.
pub fn descriptors_of(process: &str) -> Vec<String> {
    let entries = fs::read_dir(format!("/proc/{process}/fd")).unwrap();
    let targets = entries.filter_map(|entry| fs::read_link(entry.unwrap().path()).ok());
    targets.map(|target| target.display().to_string()).collect()
}

/// The rights and the name of each mapping of a process.
pub fn mappings_of(process: &str) -> Vec<(String, String)> {
    let describe = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        (fields[1].into(), fields[5..].join(" "))
    };
    fs::read_to_string(format!("/proc/{process}/maps")).unwrap().lines().map(describe).collect()
}

/// Sets a soft limit, and returns the old one.
pub fn limit(resource: Resource, current: Option<u64>) -> Option<u64> {
    let old = getrlimit(resource);
    setrlimit(resource, Rlimit { current, ..old }).unwrap();
    old.current
}

/// Holds every descriptor that the process may open, but for `free` of them.
pub fn hoard_descriptors(free: usize) -> Vec<File> {
    limit(Resource::Nofile, Some(256));
    let mut hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    hoard.drain(..free);
    hoard
}

/// Has a system call of this thread fail with `errno` from now on, as a container's profile does.
pub fn deny(call: libc::c_long, errno: libc::c_int) {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, 1, call as u32),
        step(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ERRNO | errno as u32),
        step(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the kernel only reads the program.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) }, 0);
}

/// Starts `test` in a child of `fork`, and returns that child's id.
pub fn fork(test: impl FnOnce()) -> libc::pid_t {
    // SAFETY: the child runs `test`, which shares no lock with other tests, and exits.
    let child = unsafe { libc::fork() };
    assert!(child >= 0);
    if child == 0 {
        // SAFETY: neither call has conditions. The alarm ends a child that hangs.
        unsafe {
            libc::alarm(4 * crate::DEADLINE.as_secs() as u32);
            libc::_exit(catch_unwind(AssertUnwindSafe(test)).is_err().into());
        }
    }
    child
}

/// Runs `test` to its successful end in a child of `fork`.
pub fn in_forked_child(test: impl FnOnce()) {
    let (child, mut status) = (fork(test), -1);
    // SAFETY: it writes to `status` alone.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert_eq!(status, 0, "the child failed");
}

/// Makes `file` standard error.
pub fn redirect_stderr(file: &impl AsRawFd) {
    // SAFETY: the standard library expects nothing of that descriptor but that it is open.
    assert_eq!(unsafe { libc::dup2(file.as_raw_fd(), libc::STDERR_FILENO) }, libc::STDERR_FILENO);
}

/// What has been written to standard error since this was made. A panic still prints to the
/// standard error of before.
pub struct Transcript(File);

impl Transcript {
    /// Starts one.
    pub fn start() -> Self {
        let before: OwnedFd = rustix::io::fcntl_dupfd_cloexec(std::io::stderr(), 0).unwrap();
        let print = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            redirect_stderr(&before);
            print(panic);
        }));
        let file = File::from(memfd_create("transcript", MemfdFlags::CLOEXEC).unwrap());
        redirect_stderr(&file);
        Self(file)
    }

    /// How often `words` occur in it.
    pub fn count(&self, words: &str) -> usize {
        let mut text = vec![0; self.0.metadata().unwrap().len() as usize];
        self.0.read_exact_at(&mut text, 0).unwrap();
        String::from_utf8_lossy(&text).matches(words).count()
    }
}
