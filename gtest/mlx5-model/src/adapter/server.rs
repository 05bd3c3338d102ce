//! The adapter's socket and its one loop.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{PidfdFlags, pidfd_open};

use super::{Adapter, failed};
use crate::protocol::{self, Id, MAX_PACKET, Reply, Request};

/// A store to a doorbell record wakes nobody, so while DevX queues exist the adapter naps: for an
/// eighth of the time that it has been idle, within these bounds. Otherwise it sleeps.
const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(5);

struct Client {
    socket: OwnedFd,
    /// A forked child may keep the socket open after the owner of the memory has died.
    process: OwnedFd,
    pid: i32,
    context: Option<Id>,
}

/// An adapter that waits for clients.
pub struct Server {
    listener: OwnedFd,
    clients: Vec<Client>,
    adapter: Adapter,
    packet: Vec<u8>,
}

impl Server {
    /// Puts the adapter's socket and its sysfs tree into `directory`.
    pub fn new(directory: &Path) -> io::Result<Self> {
        write_sysfs(&directory.join(crate::SYSFS_DEVICE))?;
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let listener = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
        net::bind(&listener, &SocketAddrUnix::new(directory.join(crate::SOCKET))?)?;
        net::listen(&listener, 1024)?;
        let (adapter, packet) = (Adapter::default(), vec![0; MAX_PACKET]);
        Ok(Self { listener, clients: Vec::new(), adapter, packet })
    }

    /// Serves for as long as the process lives.
    pub fn run(mut self) -> ! {
        // The default slack is longer than the shortest nap.
        rustix::thread::set_current_timer_slack(std::num::NonZero::new(1000)).ok();
        let mut active = Instant::now();
        loop {
            let nap = (active.elapsed() / 8).clamp(SHORTEST_NAP, LONGEST_NAP);
            let served = self.serve((!self.adapter.watched.is_empty()).then_some(nap));
            let rung = self.adapter.watch_all();
            self.adapter.run();
            if served || rung {
                active = Instant::now();
            }
        }
    }

    /// Waits for requests and deaths, and says whether there were any.
    fn serve(&mut self, timeout: Option<Duration>) -> bool {
        let descriptors = self.clients.iter().flat_map(|client| [&client.socket, &client.process]);
        let mut descriptors: Vec<_> =
            descriptors.chain([&self.listener]).map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        let timeout = timeout.map(|nap| Timespec::try_from(nap).expect("a short time"));
        match poll(&mut descriptors, timeout.as_ref()) {
            Ok(0) | Err(Errno::INTR) => return false,
            other => other.expect("polling the clients"),
        };
        let events: Vec<_> = descriptors.iter().map(PollFd::revents).collect();

        // The dead go first, so that whoever has seen a process end finds its objects gone.
        let mut asking = Vec::new();
        for (client, events) in std::mem::take(&mut self.clients).into_iter().zip(events.chunks(2))
        {
            if events[0].contains(PollFlags::HUP) || !events[1].is_empty() {
                if let Some(context) = client.context {
                    self.adapter.disconnect(context, "PROCESS_GONE");
                }
                continue;
            }
            if !events[0].is_empty() {
                asking.push(self.clients.len());
            }
            self.clients.push(client);
        }
        for index in asking {
            self.answer(index);
        }
        if events.last().is_some_and(|listener| !listener.is_empty()) {
            // A client that cannot be taken on sees its socket close.
            self.accept().ok();
        }
        true
    }

    fn accept(&mut self) -> io::Result<()> {
        let socket =
            net::accept_with(&self.listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?;
        let pid = net::sockopt::socket_peercred(&socket)?.pid;
        let process = pidfd_open(pid, PidfdFlags::empty())?;
        self.clients.push(Client {
            socket,
            process,
            pid: pid.as_raw_nonzero().get(),
            context: None,
        });
        Ok(())
    }

    fn answer(&mut self, index: usize) {
        let client = &mut self.clients[index];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let parts = &mut [IoSliceMut::new(&mut self.packet)];
        // A broken socket shows as a hang-up in the next round.
        let Ok(received) =
            net::recvmsg(&client.socket, parts, &mut control, RecvFlags::CMSG_CLOEXEC)
        else {
            return;
        };
        let descriptor = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        let reply =
            match (protocol::decode::<Request>(&self.packet[..received.bytes]), client.context) {
                (Ok(Request::Open { settings, devx }), None) => {
                    client.context = self.adapter.connect(client.pid, settings, devx).ok();
                    if client.context.is_some() { Reply::default() } else { failed(libc::EINVAL) }
                }
                (Ok(Request::Close), Some(context)) => {
                    client.context = None;
                    self.adapter.watch_context(context);
                    self.adapter.run();
                    self.adapter.disconnect(context, "CLOSE_DEVICE");
                    Reply::default()
                }
                (Ok(request), Some(context)) => self.adapter.serve(context, request, descriptor),
                _ => failed(libc::EPROTO),
            };
        net::send(&client.socket, &protocol::encode(&reply), SendFlags::NOSIGNAL).ok();
    }
}

/// What clients read about the device: a ConnectX-6 in a PCIe 4.0 x16 slot, near every CPU.
fn write_sysfs(device: &Path) -> io::Result<()> {
    std::fs::create_dir_all(device)?;
    std::os::unix::fs::symlink("../..", device.join("device"))?;
    let cpus = std::fs::read_to_string("/sys/devices/system/cpu/online")?;
    let files = [
        ("vendor", "0x15b3"),
        ("device", "0x101b"),
        ("current_link_width", "16"),
        ("current_link_speed", "16.0 GT/s PCIe"),
        ("numa_node", "-1"),
        ("local_cpulist", cpus.trim()),
    ];
    let slot = device.join("device");
    files.iter().try_for_each(|(name, text)| std::fs::write(slot.join(name), format!("{text}\n")))
}
