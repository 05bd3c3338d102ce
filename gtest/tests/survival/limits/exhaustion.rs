//! Descriptors, locked memory and file size run out: a fall-back, or an error that names them.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use gtest::child::{Channel, Child, nap};
use gtest::config;
use gtest::host::{Transcript, descriptors_of, hoard_descriptors, limit};
use gtest::workers::{EXACT, worker};
use rustix::process::Resource;
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};
use ucp::{Address, Context, Endpoint, Error, Status, Worker};

use super::MIB;
use super::workout::{drive, finish, meet, plain, run_roles, swap, transport_of, work_out};

#[track_caller]
fn assert_names(error: &Error, limit: &str) {
    assert!(
        error.status() == Status::ExceedsLimit && error.to_string().contains(limit),
        "{error:?}"
    );
}

fn sleepy(context: &Context) -> ucp::Result<Worker> {
    context.worker_builder().with_wakeup(true).build()
}

/// Takes every message and client, until its parent speaks.
fn serve(worker: &Worker, listener: &ucp::Listener, channel: &mut Channel) {
    let mut clients = Vec::new();
    while !channel.has_news() {
        worker.progress();
        drop(worker.tag_claim(0, 0));
        clients.extend(listener.next_request().and_then(|request| worker.accept(request).ok()));
        nap();
    }
    channel.hear();
}

/// A server, which keeps as many descriptors free as each message from its parent says.
fn server(settings: &str, channel: &mut Channel) {
    let _transcript = Transcript::start();
    loop {
        let free = channel.hear()[0];
        let worker = worker(settings);
        let listener = worker.listen(([127, 0, 0, 1], 0).into()).unwrap();
        let _hoard = hoard_descriptors(free.into());
        channel.tell(worker.address().as_bytes());
        channel.tell(listener.local_addr().to_string());
        serve(&worker, &listener, channel);
    }
}

struct Server {
    address: Address,
    socket: std::net::SocketAddr,
}

impl Server {
    fn restart(child: &mut Child, free: u8) -> Self {
        child.tell([free]);
        let address = Address::from_bytes(&child.hear()).unwrap();
        Self { address, socket: String::from_utf8(child.hear()).unwrap().parse().unwrap() }
    }

    fn reach(&self, worker: &Worker, by_listener: bool) -> ucp::Result<Endpoint> {
        let endpoint = match by_listener {
            true => worker.connect_to_listener(self.socket, b"")?,
            false => worker.connect(&self.address)?,
        };
        finish!(worker, endpoint.tag_send_sync(0, "hello")).0.map(|()| endpoint)
    }
}

fn open_descriptors() -> usize {
    descriptors_of("self").len()
}

/// With each number of free descriptors in turn, until all of it works.
fn set_up_with_too_few(settings: &str, _: &mut Channel) {
    let mut child = Child::start(server, settings);
    let (server, _transcript) = (Server::restart(&mut child, 200), Transcript::start());
    let at_start = open_descriptors();
    let attempt = |free| {
        let _hoard = hoard_descriptors(free);
        let worker = sleepy(&Context::new(config(settings))?)?;
        let _listener = worker.listen(([127, 0, 0, 1], 0).into())?;
        let _endpoints = (server.reach(&worker, false)?, server.reach(&worker, true)?);
        Ok(())
    };
    let works = |&free: &usize| {
        let outcome = attempt(free).inspect_err(|error| assert_names(error, "ulimit -n"));
        assert_eq!(open_descriptors(), at_start, "with {free} free");
        outcome.is_ok()
    };
    assert!((0..64).find(works).is_some_and(|needed| needed > 8));
    // No shortage has been remembered.
    let worker = worker(settings);
    let transport = transport_of(&server.reach(&worker, false).unwrap());
    assert_eq!(transport, if settings.is_empty() { "shm" } else { "tcp" });
}

fn descriptors_run_out_at_each_step_of_setting_up(settings: &str) {
    Child::run(set_up_with_too_few, settings);
}

fn a_server_that_is_out_of_descriptors_says_so(settings: &str) {
    let (mut child, worker) = (Child::start(server, settings), worker(settings));
    for by_listener in [false, true] {
        let works = |&free: &u8| {
            let outcome = Server::restart(&mut child, free).reach(&worker, by_listener);
            child.tell("next");
            outcome.inspect_err(|error| assert_names(error, "ulimit -n")).is_ok()
        };
        assert!((0..16).find(works).is_some_and(|needed| needed > 0));
    }
}

/// With a limit below the descriptors that it has, it cannot even turn a peer away.
fn sleep_unable_to_accept(settings: &str, channel: &mut Channel) {
    let transcript = Transcript::start();
    let worker = sleepy(&Context::new(config(settings)).unwrap()).unwrap();
    let old = limit(Resource::Nofile, Some(3));
    channel.swap_addresses(&worker);
    channel.hear();
    let (start, mut turns) = (Instant::now(), 0);
    while start.elapsed() < Duration::from_millis(300) {
        worker.progress();
        worker.wait(Duration::from_millis(100)).unwrap();
        turns += 1;
    }
    assert!(turns < 100, "it woke {turns} times");
    assert_eq!(transcript.count("ulimit -n"), 1);
    limit(Resource::Nofile, old);
    let receive = worker.tag_recv(0, EXACT, [0; 5]);
    while !receive.is_complete() {
        if worker.progress() == 0 {
            worker.wait(Duration::MAX).unwrap();
        }
    }
}

fn a_sleeper_that_cannot_accept_does_not_spin(settings: &str) {
    let (mut child, worker) = (Child::start(sleep_unable_to_accept, settings), worker(settings));
    let peer = meet(&worker, &mut child);
    finish!(&worker, peer.tag_send(0, "hello")).0.unwrap();
    child.tell("sent");
    child.await_success(nap);
}

fn work_with_none_free(settings: &str, channel: &mut Channel) {
    let worker = worker(settings);
    let peer = meet(&worker, channel);
    // Both sides' connections are complete once each has been answered on its own.
    let receive = worker.tag_recv(0, EXACT, [0; 0]);
    finish!(&worker, peer.tag_send_sync(0, [0; 0])).0.unwrap();
    drive(&worker, || receive.is_complete());
    swap(&worker, &peer, Vec::new());
    let _hoard = channel.hear().is_empty().then(|| hoard_descriptors(0));
    work_out(&worker, &peer);
}

fn descriptors_run_out_while_connected(settings: &str) {
    for other in ["", "has plenty"] {
        let mut pair = [(); 2].map(|()| Child::start(work_with_none_free, settings));
        let [one, two] = &mut pair;
        super::workout::introduce(one, two);
        one.tell("");
        two.tell(other);
        pair.iter_mut().for_each(|child| child.await_success(nap));
    }
}

gtest::for_each_variant! {
    [shm: "", tcp: "TLS=tcp"]
    [
        descriptors_run_out_at_each_step_of_setting_up,
        a_server_that_is_out_of_descriptors_says_so,
        a_sleeper_that_cannot_accept_does_not_spin,
        descriptors_run_out_while_connected,
    ]
}

/// As a real-time program does, which makes every later mapping count as locked.
fn lock_future_memory(settings: &str, channel: &mut Channel) {
    // SAFETY: the calls only tune the allocator, so that the heap needs no new mapping.
    unsafe {
        libc::mallopt(libc::M_MMAP_MAX, 0);
        libc::mallopt(libc::M_TRIM_THRESHOLD, i32::MAX);
    }
    drop(std::hint::black_box(Vec::<u8>::with_capacity(32 * MIB)));
    let sets = capabilities(None).unwrap();
    set_capabilities(None, CapabilitySets { effective: CapabilitySet::empty(), ..sets }).unwrap();
    let allowed = limit(Resource::Memlock, Some(0)).unwrap_or(u64::MAX).min(4 * MIB as u64);
    limit(Resource::Memlock, Some(allowed));
    rustix::mm::mlockall(rustix::mm::MlockAllFlags::FUTURE).unwrap();

    let worker = worker(settings);
    work_out(&worker, &meet(&worker, channel));
    assert_names(&worker.context().allocate(8 * MIB).unwrap_err(), "ulimit -l");
}

#[test]
fn locked_memory_runs_out() {
    for settings in ["", "TLS=tcp"] {
        run_roles(lock_future_memory, plain, settings);
    }
}

#[test]
fn a_limit_on_file_size_raises_no_signal() {
    let limited: gtest::child::Role = |settings, channel| {
        limit(Resource::Fsize, Some(100_000));
        plain(settings, channel);
    };
    run_roles(limited, limited, "");
}
