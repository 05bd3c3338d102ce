//! What a job launcher would do for the examples: start copies of the program, and carry their
//! addresses. None of this is needed to use ucp.
#![allow(dead_code, reason = "no example uses all of it")]

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, ExitCode};
use std::time::Duration;

use ucp::{Config, Context, Settings};

pub(crate) type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Holds a peer's index, in its environment.
const PEER_VARIABLE: &str = "UCR_EXAMPLE_PEER";
/// Every process ends after this long, whatever has become of the others.
const TIME_LIMIT: Duration = Duration::from_secs(300);

/// Runs `first`, or `peer` with its index in a process that [`Peer::start`] has made.
pub(crate) fn main(
    first: fn() -> Result<()>,
    peer: fn(usize, &mut Channel) -> Result<()>,
) -> ExitCode {
    std::thread::spawn(|| {
        std::thread::sleep(TIME_LIMIT);
        eprintln!("error: not finished after {TIME_LIMIT:?}");
        std::process::exit(1);
    });
    let run_peer = |index: String| {
        let parent = std::io::stdin().as_fd().try_clone_to_owned()?;
        peer(index.parse()?, &mut Channel(parent.into()))
    };
    let Err(error) = std::env::var(PEER_VARIABLE).map_or_else(|_| first(), run_peer) else {
        return ExitCode::SUCCESS;
    };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

/// A context that keeps to this host, unless `UCX_NET_DEVICES` says otherwise.
pub(crate) fn context() -> Result<Context> {
    let mut config = Config::from_env()?;
    if std::env::var_os("UCX_NET_DEVICES").is_none() {
        config.set("NET_DEVICES", "lo")?;
    }
    Ok(Context::new(config)?)
}

/// Short messages between a peer and the process that started it.
pub(crate) struct Channel(UnixStream);

impl Channel {
    pub(crate) fn send(&mut self, message: &[u8]) -> Result<()> {
        self.0.write_all(&u16::try_from(message.len())?.to_le_bytes())?;
        Ok(self.0.write_all(message)?)
    }

    pub(crate) fn receive(&mut self) -> Result<Vec<u8>> {
        let mut len = [0; 2];
        self.0.read_exact(&mut len).map_err(|_| "the other process has gone")?;
        let mut message = vec![0; u16::from_le_bytes(len).into()];
        self.0.read_exact(&mut message)?;
        Ok(message)
    }
}

/// Another process of this program. It is killed when this is dropped.
pub(crate) struct Peer {
    process: Child,
    pub(crate) channel: Channel,
}

impl Peer {
    pub(crate) fn start(index: usize) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(std::env::current_exe()?);
        command.env(PEER_VARIABLE, index.to_string()).stdin(OwnedFd::from(theirs));
        Ok(Self { process: command.spawn()?, channel: Channel(ours) })
    }

    /// Whether it has ended well. It is an error if it has ended badly.
    pub(crate) fn has_finished(&mut self) -> Result<bool> {
        match self.process.try_wait()? {
            Some(status) if !status.success() => Err(format!("a peer failed: {status}").into()),
            status => Ok(status.is_some()),
        }
    }

    /// Sleeps until it has ended.
    pub(crate) fn finish(mut self) -> Result<()> {
        self.process.wait()?;
        self.has_finished().map(drop)
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // Either fails only if it is gone.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
