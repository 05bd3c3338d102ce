//! Runs a function of the test binary in a process of its own.
//!
//! The binary is started again, and calls the function before `main`. So the child has one thread
//! and the signal dispositions of a C program, and the test harness knows nothing of it.
#![allow(unsafe_code)]

use std::io::{ErrorKind, Read, Write};
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, ExitStatus};

use rustix::process::{
    Pid, Signal, WaitOptions, kill_process, set_parent_process_death_signal, waitpid,
};
use ucp::{Address, Worker};

use crate::{DEADLINE, until};

const ROLE: &str = "UCR_TEST_ROLE";

/// What a child does, given its argument and the channel to its parent. A closure that captures
/// nothing will do. The child succeeds if this returns, and fails if it panics.
pub type Role = fn(&str, &mut Channel);

/// Messages between a test and its child, outside the product.
pub struct Channel(UnixStream);

impl Channel {
    /// Sends one message.
    pub fn tell(&mut self, message: impl AsRef<[u8]>) {
        let message = message.as_ref();
        self.0.write_all(&[&message.len().to_le_bytes(), message].concat()).unwrap();
    }

    /// Sleeps until the next message.
    #[track_caller]
    pub fn hear(&mut self) -> Vec<u8> {
        self.0.set_read_timeout(Some(DEADLINE)).unwrap();
        let mut len = [0; size_of::<usize>()];
        self.0.read_exact(&mut len).expect("the other process has more to say");
        let mut message = vec![0; usize::from_le_bytes(len)];
        self.0.read_exact(&mut message).unwrap();
        message
    }

    /// Whether there is a message to hear, or the other process has gone.
    pub fn has_news(&self) -> bool {
        let flags = rustix::net::RecvFlags::PEEK | rustix::net::RecvFlags::DONTWAIT;
        rustix::net::recv(&self.0, &mut [0; 1], flags) != Err(rustix::io::Errno::AGAIN)
    }

    /// Calls `progress` until the next message.
    #[track_caller]
    pub fn hear_during(&mut self, mut progress: impl FnMut()) -> Vec<u8> {
        until("word from the other process", || {
            progress();
            self.has_news()
        });
        self.hear()
    }

    /// Gives the other end our address, and returns its own.
    #[track_caller]
    pub fn swap_addresses(&mut self, worker: &Worker) -> Address {
        self.tell(worker.address().as_bytes());
        Address::from_bytes(&self.hear()).unwrap()
    }

    /// Does nothing, with no deadline, until the other end speaks or goes away.
    pub fn stall(&mut self) {
        self.0.set_read_timeout(None).unwrap();
        let flags = rustix::net::RecvFlags::PEEK;
        while rustix::net::recv(&self.0, &mut [0; 1], flags)
            .is_err_and(|error| error.kind() == ErrorKind::Interrupted)
        {}
    }
}

/// The process, which dereferences to the channel to it. It is killed when this is dropped, or
/// when the thread that started it ends.
pub struct Child {
    process: std::process::Child,
    channel: Channel,
}

impl Child {
    /// Starts `role` with `argument`.
    pub fn start(role: Role, argument: &str) -> Self {
        Self::start_under(&[], role, argument)
    }

    /// Starts it through `launcher`, such as `["unshare", "--net"]` or `["env", "NAME=value"]`.
    pub fn start_under(launcher: &[&str], role: Role, argument: &str) -> Self {
        let program = std::env::current_exe().unwrap();
        let mut words = launcher.iter().map(AsRef::as_ref).chain([program.as_os_str()]);
        let mut command = Command::new(words.next().unwrap());
        // Code moves as a whole from one run to the next, so distances within it hold.
        let distance = (role as usize).wrapping_sub(ENTRY as usize);
        command.args(words).env(ROLE, format!("{distance} {argument}"));
        // Under a launcher that clears the environment, the suite would start itself without end.
        command.arg("--role-was-lost");
        Self::of(command)
    }

    /// Starts any program, with the channel as its standard input.
    pub fn of(mut command: Command) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        command.env("UCX_CONFIG_FILES", "n");
        let process = command.stdin(OwnedFd::from(theirs)).spawn();
        let process = process.unwrap_or_else(|error| panic!("{command:?}: {error}"));
        Self { process, channel: Channel(ours) }
    }

    /// Runs `role` to its successful end.
    #[track_caller]
    pub fn run(role: Role, argument: &str) {
        Self::start(role, argument).await_success(nap);
    }

    /// Its process id, or that of a launcher that forks.
    pub fn id(&self) -> u32 {
        self.process.id()
    }

    /// Sends it `signal`.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    /// Calls `progress` until a signal has stopped it.
    #[track_caller]
    pub fn await_stop(&mut self, mut progress: impl FnMut()) {
        let options = WaitOptions::UNTRACED | WaitOptions::NOHANG;
        until("the child to stop", || {
            progress();
            let change = waitpid(Some(Pid::from_child(&self.process)), options).unwrap();
            change.inspect(|(_, status)| assert!(status.stopped(), "{status:?}")).is_some()
        });
    }

    /// Sends it SIGKILL, and waits until it is gone.
    pub fn kill(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }

    /// Calls `progress` until it has ended.
    #[track_caller]
    pub fn await_end(&mut self, mut progress: impl FnMut()) -> ExitStatus {
        until("the child to end", || {
            progress();
            self.process.try_wait().unwrap().is_some()
        });
        self.process.wait().unwrap()
    }

    /// Likewise, and it must succeed.
    #[track_caller]
    pub fn await_success(&mut self, progress: impl FnMut()) {
        let status = self.await_end(progress);
        assert!(status.success(), "the child ended with {status}");
    }
}

impl Deref for Child {
    type Target = Channel;

    fn deref(&self) -> &Channel {
        &self.channel
    }
}

impl DerefMut for Child {
    fn deref_mut(&mut self) -> &mut Channel {
        &mut self.channel
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
    }
}

/// The progress of a test that only waits: it leaves the processor to others.
pub fn nap() {
    std::thread::sleep(std::time::Duration::from_millis(1));
}

#[used]
#[unsafe(link_section = ".init_array")]
static ENTRY: extern "C" fn() = play_role_if_asked;

extern "C" fn play_role_if_asked() {
    let Ok(request) = std::env::var(ROLE) else { return };
    // SAFETY: there is no other thread before `main`.
    unsafe { std::env::remove_var(ROLE) };
    let outcome = std::panic::catch_unwind(|| {
        set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
        let (distance, argument) = request.split_once(' ').unwrap();
        let address = (ENTRY as usize).wrapping_add(distance.parse().unwrap());
        // SAFETY: `start_under` measured the distance to a `Role` in this same binary.
        let role = unsafe { std::mem::transmute::<usize, Role>(address) };
        let parent = std::io::stdin().as_fd().try_clone_to_owned().unwrap();
        role(argument, &mut Channel(parent.into()));
    });
    std::process::exit(if outcome.is_ok() { 0 } else { 101 });
}
