//! A request server that keeps two multi-receive buffers posted, and the clients that it starts.
//!
//!     cargo run --example multi_recv [CLIENTS [REQUESTS]]
//!
//! A request's tag says which client sent it and which of that client's it is. The server checks
//! each where it landed, with no copy and no receive of its own. All traffic stays on this host.

mod common;

use std::collections::VecDeque;
use std::process::ExitCode;
use std::time::Duration;

use common::{Channel, Peer, Result};
use ucp::{Address, MultiRecv, Placement, Worker};

const BUFFER_BYTES: usize = 256 << 10;
const LONGEST_REQUEST: usize = 100_000;
const MOST_CLIENTS: u32 = 64;
const MOST_REQUESTS: u32 = 100_000;

fn worker() -> Result<Worker> {
    Ok(common::context()?.worker_builder().with_wakeup(true).with_min_multi_recv(256).build()?)
}

/// The bytes of the request with `tag`. Most are short, and a few need a rendezvous.
fn request(tag: u64) -> impl Iterator<Item = u8> {
    let hash = tag.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
    let len = 1 + hash % if tag % 50 == 49 { LONGEST_REQUEST as u64 } else { 200 };
    (hash..hash + len).map(|value| (value % 251) as u8)
}

fn run_client(client: usize, parent: &mut Channel) -> Result<()> {
    let worker = worker()?;
    let server = worker.connect(&Address::from_bytes(&parent.receive()?)?)?;
    let requests = u32::from_le_bytes(parent.receive()?[..].try_into()?);
    for number in 0..requests {
        let tag = (client as u64) << 32 | u64::from(number);
        let bytes: Vec<_> = request(tag).collect();
        // The last is synchronous, so that we stay until the server has come to it.
        let is_last = number + 1 == requests;
        let send =
            if is_last { server.tag_send_sync(tag, bytes) } else { server.tag_send(tag, bytes) };
        send.wait().0?;
    }
    Ok(())
}

/// A client process, and which of its requests have come.
struct Client {
    process: Peer,
    seen: Vec<bool>,
}

impl Client {
    fn start(index: usize, requests: u32, server: &Address) -> Result<Self> {
        let mut process = Peer::start(index)?;
        process.channel.send(server.as_bytes())?;
        process.channel.send(&requests.to_le_bytes())?;
        Ok(Self { process, seen: vec![false; requests as usize] })
    }
}

fn serve(clients: &mut [Client], placement: Placement, bytes: &[u8]) -> Result<()> {
    let tag = placement.result?.tag;
    let client = clients.get_mut((tag >> 32) as usize);
    let seen = client.and_then(|client| client.seen.get_mut(tag as u32 as usize));
    if seen.is_none_or(|seen| std::mem::replace(seen, true)) {
        return Err(format!("request {tag:#x} is unknown, or has come before").into());
    }
    if !request(tag).eq(bytes.iter().copied()) {
        return Err(format!("request {tag:#x} has the wrong bytes").into());
    }
    Ok(())
}

fn run_server(count: u32, requests: u32) -> Result<()> {
    let worker = worker()?;
    // A mask of 0 matches every tag. The second buffer takes over when the first retires.
    let post = |buffer| worker.tag_recv_multi(0, 0, buffer);
    let mut posted: VecDeque<MultiRecv<Vec<u8>>> =
        (0..2).map(|_| post(vec![0; BUFFER_BYTES])).collect();
    let start = |index| Client::start(index as usize, requests, worker.address());
    let mut clients = (0..count).map(start).collect::<Result<Vec<_>>>()?;

    let (total, mut served, mut reposts) = (count * requests, 0, 0);
    loop {
        let is_idle = worker.progress() == 0;
        // Asked first: a buffer that is released has no message still to finish.
        let is_released = posted[0].is_released();
        for buffer in &posted {
            while let Some((placement, bytes)) = buffer.next_message() {
                serve(&mut clients, placement, bytes)?;
                served += 1;
            }
        }
        if let Some(full) = posted.pop_front_if(|_| is_released) {
            posted.push_back(post(full.wait().buffer));
            reposts += 1;
        } else if is_idle {
            let finished = clients.iter_mut().map(|client| client.process.has_finished());
            if !finished.collect::<Result<Vec<_>>>()?.contains(&false) && served == total {
                break;
            }
            worker.wait(Duration::from_millis(20))?;
        }
    }
    for buffer in posted {
        buffer.cancel()?;
    }
    let posts = reposts + 2;
    println!("checked {served} requests of {count} clients, in {posts} posts");
    Ok(())
}

fn run() -> Result<()> {
    let usage =
        format!("usage: multi_recv [CLIENTS [REQUESTS]], 1 to {MOST_CLIENTS} and {MOST_REQUESTS}");
    let number =
        |text: &str, most| text.parse().ok().filter(|n| (1..=most).contains(n)).ok_or(&*usage);
    let words: Vec<_> = std::env::args_os().skip(1).collect();
    match words.iter().map(|word| word.to_str().unwrap_or_default()).collect::<Vec<_>>()[..] {
        [] => run_server(3, 2000),
        [clients] => run_server(number(clients, MOST_CLIENTS)?, 2000),
        [clients, requests] => {
            run_server(number(clients, MOST_CLIENTS)?, number(requests, MOST_REQUESTS)?)
        }
        _ => Err(usage.into()),
    }
}

fn main() -> ExitCode {
    common::main(run, run_client)
}
