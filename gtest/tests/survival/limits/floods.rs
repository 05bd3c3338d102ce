//! Floods at the default budget, with the resident memory of both sides measured.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Instant;

use gtest::child::Channel;
use gtest::host::{Transcript, peak_resident};
use gtest::workers::{EXACT, worker};
use ucp::{AmOptions, Atomic, AtomicMode, Endpoint, MapOptions, SendBuffer, SendRequest, Worker};

use super::MIB;
use super::workout::{drive, finish, meet, run_roles, swap};

const BUDGET: usize = 64 * MIB;
const SETTING: &str = "UCX_UNEXPECTED_HEADERS";
/// The sends that a sender leaves unfinished: more than the receiver keeps headers of.
const WINDOW: usize = 80_000;
/// Past the payloads that the budget holds, and within its headers.
const MARKED: u64 = 130_000;
const FLOOD: u64 = 1;
const MARK: u64 = 2;
const CONTROL: u64 = 3;

fn is_full_tier() -> bool {
    std::env::var_os("UCR_TEST_FULL").is_some()
}

/// Over TCP, only the full tier has time for all three million.
fn sends(settings: &str) -> u64 {
    if settings.is_empty() || is_full_tier() { 3_000_000 } else { 400_000 }
}

fn numbered(number: u64) -> [u8; 48] {
    let mut bytes = [number as u8; 48];
    bytes[..8].copy_from_slice(&number.to_le_bytes());
    bytes
}

/// Starts `count` sends, with `WINDOW` of them unfinished at most, and calls `idle` as it waits.
fn pour<B: SendBuffer>(
    worker: &Worker,
    count: u64,
    mut start: impl FnMut(u64) -> SendRequest<B>,
    mut idle: impl FnMut(u64),
) {
    let mut window = VecDeque::new();
    for number in 0..count {
        window.push_back(start(number));
        if window.len() == WINDOW {
            drive(worker, || {
                window[0].is_complete() || {
                    idle(number);
                    false
                }
            });
        }
        while let Some(send) = window.pop_front_if(|send| send.is_complete()) {
            send.wait().0.unwrap();
        }
    }
    window.into_iter().for_each(|send| finish!(worker, send).0.unwrap());
}

/// Runs `flood`, after which the process may have grown by `bound`.
fn within(bound: usize, side: &str, flood: impl FnOnce()) {
    let before = peak_resident();
    flood();
    let growth = peak_resident() - before;
    println!("the {side} grew by {:.1} MiB", growth as f64 / MIB as f64);
    assert!(growth <= bound, "the {side} grew by {growth} bytes");
}

fn send_tags(settings: &str, channel: &mut Channel) {
    let worker = worker(settings);
    let peer = meet(&worker, channel);
    let (address, key) = (swap(&worker, &peer, Vec::new()), swap(&worker, &peer, Vec::new()));
    let key = peer.unpack_key(&key).unwrap();
    let mut at_cap = Some(worker.tag_recv(CONTROL, EXACT, [0; 0]));
    let start = |number| {
        (number == MARKED).then(|| peer.tag_send(MARK, "later"));
        peer.tag_send(FLOOD, numbered(number))
    };
    let idle = |number| {
        if at_cap.take_if(|receive| receive.is_complete()).is_some() {
            assert!(number < 200_000 + WINDOW as u64, "the sender got as far as {number}");
            let other = worker.connect(&ucp::Address::from_bytes(&address).unwrap()).unwrap();
            (0..100).for_each(|_| finish!(&worker, other.tag_send(CONTROL, [0; 512])).0.unwrap());
            finish!(&worker, peer.atomic_fetch(&key, key.start(), Atomic::Add(1u64))).unwrap();
        }
    };
    // A request is the sender's own, and so is how many it starts.
    within(WINDOW * 640 + 8 * MIB, "sender", || pour(&worker, sends(settings), start, idle));
    swap(&worker, &peer, Vec::new());
}

fn receive_tags(settings: &str, channel: &mut Channel) {
    let (transcript, worker) = (Transcript::start(), worker(settings));
    let peer = meet(&worker, channel);
    let options = MapOptions::default().atomics(AtomicMode::Cpu);
    let word = worker.context().map_owned(vec![0; 8], options).unwrap();
    swap(&worker, &peer, worker.address().as_bytes().into());
    swap(&worker, &peer, word.pack_key());
    within(BUDGET, "receiver", || {
        assert_eq!(&finish!(&worker, worker.tag_recv(MARK, EXACT, [0; 5])).1, b"later");
        drive(&worker, || transcript.count(SETTING) > 0);
        // An acknowledgement and an atomic pass the sends that wait, and another peer has room.
        finish!(&worker, peer.tag_send_sync(CONTROL, [0; 0])).0.unwrap();
        let word = word.atomic_u64(0).unwrap();
        drive(&worker, || word.load(std::sync::atomic::Ordering::Relaxed) == 1);

        let (start, mut number, mut fetched) = (Instant::now(), 0, 0);
        while number < sends(settings) {
            drive(&worker, || worker.tag_probe(FLOOD, EXACT).is_some());
            let arrived = std::iter::from_fn(|| worker.tag_claim(FLOOD, EXACT)).take(2000);
            let receives: Vec<_> = arrived.map(|message| message.recv([0; 48])).collect();
            fetched += receives.iter().filter(|receive| !receive.is_complete()).count() as u64;
            for receive in receives {
                assert!(finish!(&worker, receive).1 == numbered(number), "{number} is wrong");
                number += 1;
            }
        }
        println!("{number} took {:?}, and {fetched} of them a round trip", start.elapsed());
        // Each pause of this process, on a busy machine, lets some more headers in.
        assert!(fetched < number / 10 || !is_full_tier(), "{fetched} took a round trip");
    });
    swap(&worker, &peer, Vec::new());
    assert_eq!(transcript.count(SETTING), 1);
}

fn unmatched_sends(settings: &str) {
    run_roles(send_tags, receive_tags, settings);
}

const CHUNK: usize = 8192;
const CHUNKS: u64 = (2 * BUDGET / CHUNK) as u64;

/// The chunk with this number is all one byte.
fn chunk(number: u64) -> &'static [u8] {
    static CHUNKS: [[u8; CHUNK]; 3] = [[1; CHUNK], [2; CHUNK], [3; CHUNK]];
    &CHUNKS[number as usize % 3]
}

fn send_stream(worker: &Worker, peer: &Endpoint) {
    let start = |number| {
        let send = peer.stream_send(chunk(number));
        (number == CHUNKS - 1).then(|| peer.tag_send(MARK, "later"));
        send
    };
    within(24 * MIB, "sender", || pour(worker, CHUNKS, start, drop));
}

fn receive_stream(worker: &Worker, peer: &Endpoint) {
    within(BUDGET, "receiver", || {
        assert_eq!(&finish!(worker, worker.tag_recv(MARK, EXACT, [0; 5])).1, b"later");
        for number in 0..CHUNKS {
            let (read, bytes) = finish!(worker, peer.stream_recv_exact(vec![0; CHUNK]));
            assert!(read == Ok(CHUNK) && bytes == chunk(number), "chunk {number} is wrong");
        }
    });
}

/// Connects, plays `part`, and waits for the peer to have done so.
fn play(settings: &str, channel: &mut Channel, part: impl FnOnce(&Worker, &Endpoint)) {
    let worker = worker(settings);
    let peer = meet(&worker, channel);
    swap(&worker, &peer, Vec::new());
    part(&worker, &peer);
    swap(&worker, &peer, Vec::new());
}

fn an_unread_stream(settings: &str) {
    run_roles(
        |settings, channel| play(settings, channel, send_stream),
        |settings, channel| play(settings, channel, receive_stream),
        settings,
    );
}

const MESSAGES: u64 = 400_000;

fn send_messages(worker: &Worker, peer: &Endpoint) {
    let start = |number| peer.am_send_with(1, b"", numbered(number), AmOptions::EAGER);
    within(WINDOW * 640 + 8 * MIB, "sender", || pour(worker, MESSAGES, start, drop));
}

fn keep_messages(worker: &Worker, _: &Endpoint) {
    let (transcript, kept) = (Transcript::start(), Rc::new(RefCell::new(Vec::new())));
    let inbox = kept.clone();
    within(BUDGET, "receiver", || {
        worker.set_am_handler(1, move |message| inbox.borrow_mut().push(message));
        drive(worker, || transcript.count(SETTING) > 0);
        assert!(kept.borrow().len() < MESSAGES as usize / 2);
        let mut number = 0;
        drive(worker, || {
            for message in kept.borrow_mut().drain(..) {
                assert!(message.payload() == Some(&numbered(number)), "message {number} is wrong");
                number += 1;
            }
            number == MESSAGES
        });
    });
    assert_eq!(transcript.count(SETTING), 1);
}

fn kept_active_messages(settings: &str) {
    run_roles(
        |settings, channel| play(settings, channel, send_messages),
        |settings, channel| play(settings, channel, keep_messages),
        settings,
    );
}

gtest::for_each_variant! {
    [
        shm: "",
        tcp: "TLS=tcp",
    ]
    [unmatched_sends, an_unread_stream, kept_active_messages]
}
