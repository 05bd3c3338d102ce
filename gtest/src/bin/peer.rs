//! The other process of the multi-process tests: `peer SETTINGS ROLE [NUMBER...]`.

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use gtest::process::swap_addresses;
use gtest::workers::worker;
use gtest::{payload, payload_word, until};
use ucp::{Endpoint, SendRequest, Worker};

fn receive_any(worker: &Worker) -> (u64, Vec<u8>) {
    let mut message = None;
    until("a message", || {
        worker.progress();
        message = worker.tag_claim(0, 0);
        message.is_some()
    });
    let info = message.as_ref().unwrap().info();
    let receive = message.unwrap().recv(Vec::with_capacity(info.len));
    assert!(receive.wait_for(4 * gtest::DEADLINE));
    let (result, bytes) = receive.wait();
    (result.unwrap().tag, bytes)
}

fn finish(send: SendRequest<Vec<u8>>) {
    assert!(send.wait_for(gtest::DEADLINE));
    send.wait().0.unwrap();
}

fn start_sends(parent: &Endpoint, count: usize, len: usize) -> Vec<SendRequest<Vec<u8>>> {
    (0..count as u64).map(|tag| parent.tag_send(tag, payload(tag, len))).collect()
}

/// Makes no more progress, until the parent kills us or goes away.
fn stall(channel: &mut UnixStream) {
    channel.write_all(&[0]).unwrap();
    let _ = channel.read(&mut [0]);
}

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let numbers: Vec<usize> = arguments[2..].iter().map(|n| n.parse().unwrap()).collect();
    let worker = worker(&arguments[0]);
    let mut channel = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
    let parent = worker.connect(&swap_addresses(&mut channel, &worker)).unwrap();
    match (arguments[1].as_str(), &numbers[..]) {
        ("echo", &[count]) => {
            for _ in 0..count {
                let (tag, bytes) = receive_any(&worker);
                finish(parent.tag_send(tag, bytes));
            }
        }
        // Exits with no destructor run, as a rank that aborts does.
        ("send-and-exit", &[count, len]) => {
            start_sends(&parent, count, len).into_iter().for_each(finish);
            std::process::exit(0);
        }
        ("start-sends-and-stall", &[count, len]) => {
            let _sends = start_sends(&parent, count, len);
            worker.progress();
            stall(&mut channel);
        }
        ("receive-and-stall", &[count]) => {
            (0..count).for_each(|_| drop(receive_any(&worker)));
            stall(&mut channel);
        }
        ("check", &[len]) => {
            let (tag, bytes) = receive_any(&worker);
            assert_eq!(bytes.len(), len);
            for (index, word) in bytes.chunks(8).enumerate() {
                assert!(word == &payload_word(tag, index)[..word.len()], "word {index} is wrong");
            }
        }
        _ => panic!("unknown role {arguments:?}"),
    }
}
