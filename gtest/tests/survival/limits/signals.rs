//! The library leaves its process's signals and allocator alone, and nothing behind it.
#![allow(unsafe_code)]

use std::ffi::CStr;

use gtest::child::{Channel, Child};
use gtest::host::{descriptors_of, mappings_of, redirect_stderr, status_of};
use gtest::workers::worker;

use super::workout::{LONG, drive, finish, meet, work_out};

/// glibc keeps these two for its threads.
const RESERVED: u64 = 3 << 31;

fn signals(thread: &str, set: &str) -> u64 {
    u64::from_str_radix(&status_of(thread, set), 16).unwrap() & !RESERVED
}

/// Where each function is, and how it begins.
fn allocator() -> Vec<(usize, [u8; 16])> {
    let look = |name: &CStr| {
        // SAFETY: libc has each of these, and its code is readable.
        unsafe {
            let code = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
            (code.addr(), code.cast::<[u8; 16]>().read())
        }
    };
    [c"malloc", c"free", c"mmap", c"munmap", c"mremap", c"madvise", c"sbrk"].map(look).into()
}

fn work_and_stall(settings: &str, channel: &mut Channel) {
    let worker = worker(settings);
    let peer = meet(&worker, channel);
    work_out(&worker, &peer);
    let _held = (worker.context().allocate(LONG), worker.listen(([127, 0, 0, 1], 0).into()));
    channel.tell("done");
    channel.stall();
}

fn outlive_a_peer_and_the_reader_of_stderr(settings: &str, _: &mut Channel) {
    let state =
        || (["SigCgt", "SigIgn", "SigBlk", "SigPnd"].map(|s| signals("self", s)), allocator());
    // A shell's background job inherits some as ignored, as does one under nohup.
    for signal in (1..=64).filter(|signal| signals("self", "SigIgn") >> (signal - 1) & 1 != 0) {
        // SAFETY: the default action is no handler.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    let before = state();
    assert_eq!(before.0[..2], [0, 0], "every signal has its default");
    let mut child = Child::start(work_and_stall, settings);
    let (reader, writer) = std::io::pipe().unwrap();
    let stderr = rustix::io::fcntl_dupfd_cloexec(std::io::stderr(), 0).unwrap();
    drop(reader);
    redirect_stderr(&writer);

    let worker = worker(&format!("{settings} LOG_LEVEL=debug PROTO_INFO=y"));
    let peer = meet(&worker, &mut child);
    work_out(&worker, &peer);
    child.hear_during(|| _ = worker.progress());
    child.kill();
    // With no progress between, so that some are written to a connection that has been reset.
    let sends: Vec<_> = (0..100).map(|_| (peer.tag_send(0, [0; 2000]), peer.flush())).collect();
    drive(&worker, || peer.error().is_some() && sends.iter().all(|(send, _)| send.is_complete()));
    redirect_stderr(&stderr);

    assert_eq!(state(), before);
    assert!(mappings_of("self").iter().all(|(rights, _)| !rights.starts_with("rwx")));
    for thread in std::fs::read_dir("/proc/self/task").unwrap() {
        let thread = format!("self/task/{}", thread.unwrap().file_name().display());
        if status_of(&thread, "Name").starts_with("ucr-") {
            assert_ne!(signals(&thread, "SigBlk") & 1 << (libc::SIGTERM - 1), 0, "{thread}");
        }
    }
}

fn no_signal_is_handled_or_raised_and_no_allocator_hooked(settings: &str) {
    Child::run(outlive_a_peer_and_the_reader_of_stderr, settings);
}

between_processes!([no_signal_is_handled_or_raised_and_no_allocator_hooked]);

fn print_to_closed_streams(settings: &str, channel: &mut Channel) {
    let streams = [libc::STDIN_FILENO, libc::STDOUT_FILENO, libc::STDERR_FILENO];
    // SAFETY: the standard library takes a closed stream for one that discards.
    streams.into_iter().for_each(|stream| _ = unsafe { libc::close(stream) });
    let worker = worker(&format!("{settings} LOG_LEVEL=debug PROTO_INFO=y"));
    let peer = meet(&worker, channel);
    work_out(&worker, &peer);
    for stream in streams {
        // SAFETY: it only reads the bytes.
        assert_eq!(unsafe { libc::write(stream, c"noise".as_ptr().cast(), 5) }, -1);
    }
}

fn no_socket_takes_the_place_of_a_closed_stream(settings: &str) {
    super::workout::run_roles(print_to_closed_streams, super::workout::plain, settings);
}

fn a_killed_job_leaves_nothing_behind(settings: &str) {
    let (mut child, worker) = (Child::start(work_and_stall, settings), worker(settings));
    let (id, ours) = (child.id().to_string(), descriptors_of("self"));
    let peer = meet(&worker, &mut child);
    work_out(&worker, &peer);
    child.hear_during(|| _ = worker.progress());

    // All that it has made is nameless, and so ends with its last holder.
    let shared = mappings_of(&id).into_iter().filter(|(rights, _)| rights.ends_with('s'));
    let made = descriptors_of(&id).into_iter().filter(|target| !ours.contains(target));
    let made: Vec<_> = made.chain(shared.map(|(_, name)| name)).collect();
    let kinds = ["/memfd:", "socket:", "anon_inode:"];
    assert!(made.iter().all(|name| kinds.iter().any(|kind| name.starts_with(kind))), "{made:?}");
    let sockets = || {
        let table = std::fs::read_to_string("/proc/net/unix").unwrap();
        let rows = table.lines().map(|row| row.split_whitespace().skip(6).map(String::from));
        let rows = rows.map(Iterator::collect::<Vec<_>>);
        rows.filter(|row| made.contains(&format!("socket:[{}]", row[0]))).collect::<Vec<_>>()
    };
    assert!(sockets().iter().filter_map(|row| row.get(1)).all(|name| name.starts_with('@')));
    assert!(!sockets().is_empty());
    child.kill();
    assert!(finish!(&worker, peer.tag_send_sync(0, "")).0.is_err());
    assert_eq!(sockets(), Vec::<Vec<String>>::new());
}

mod process {
    use super::{a_killed_job_leaves_nothing_behind, no_socket_takes_the_place_of_a_closed_stream};

    gtest::for_each_variant! {
        [shm: "", tcp: "TLS=tcp"]
        [no_socket_takes_the_place_of_a_closed_stream, a_killed_job_leaves_nothing_behind]
    }
}
