//! A request server that keeps two multi-receive buffers posted, and the clients that it starts.
//!
//!     cargo run --example multi_recv [CLIENTS [REQUESTS]]
//!
//! A request's tag says which client sent it and which of that client's it is. The server checks
//! each where it landed, with no copy and no receive of its own. All traffic stays on this host.

use std::collections::VecDeque;
use std::error::Error;
use std::io::{Read, Write};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use ucp::{Address, Config, Context, MultiRecv, NameList, Placement, Settings, Worker};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const BUFFER_BYTES: usize = 256 << 10;
const LONGEST_REQUEST: usize = 100_000;
const MOST_CLIENTS: u32 = 64;
const MOST_REQUESTS: u32 = 1_000_000;
/// How long either side waits for the other to do anything.
const PATIENCE: Duration = Duration::from_secs(60);

fn worker() -> Result<Worker> {
    let mut config = Config::from_env()?;
    if std::env::var_os("UCX_NET_DEVICES").is_none() {
        config.uct.net_devices = NameList::Only(vec!["lo".into()]);
    }
    Ok(Context::new(config)?.worker_builder().wakeup(true).with_min_multi_recv(256).build()?)
}

/// The bytes of the request with `tag`. Most are short, and a few need a rendezvous.
fn request(tag: u64) -> impl Iterator<Item = u8> {
    let hash = tag.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
    let len = 1 + hash % if tag % 50 == 49 { LONGEST_REQUEST as u64 } else { 200 };
    (hash..hash + len).map(|value| (value % 251) as u8)
}

fn run_client(client: u32, requests: u32) -> Result<()> {
    let mut address = Vec::new();
    std::io::stdin().read_to_end(&mut address)?;
    let worker = worker()?;
    let server = worker.connect(&Address::from_bytes(&address)?)?;
    for number in 0..requests {
        let tag = u64::from(client) << 32 | u64::from(number);
        let bytes: Vec<_> = request(tag).collect();
        // The last is synchronous, so that we stay until the server has come to it.
        let is_last = number + 1 == requests;
        let send =
            if is_last { server.tag_send_sync(tag, bytes) } else { server.tag_send(tag, bytes) };
        if !send.wait_for(PATIENCE) {
            return Err("the server takes no more requests".into());
        }
        send.wait().0?;
    }
    Ok(())
}

/// A client process, and which of its requests have come.
struct Client {
    process: Child,
    seen: Vec<bool>,
}

impl Client {
    fn start(index: u32, requests: u32, server: &Address) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["--client", &index.to_string(), &requests.to_string()]);
        let process = command.stdin(Stdio::piped()).spawn()?;
        let mut client = Self { process, seen: vec![false; requests as usize] };
        client.process.stdin.take().ok_or("no pipe")?.write_all(server.as_bytes())?;
        Ok(client)
    }

    fn has_finished(&mut self) -> Result<bool> {
        match self.process.try_wait()? {
            Some(status) if !status.success() => Err(format!("a client failed: {status}").into()),
            status => Ok(status.is_some()),
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // Either fails only if it is gone.
        let _ = self.process.kill();
        let _ = self.process.wait();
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
    let start = |index| Client::start(index, requests, worker.address());
    let mut clients = (0..count).map(start).collect::<Result<Vec<_>>>()?;

    let (total, mut served, mut reposts) = (count * requests, 0, 0);
    let mut last_request = Instant::now();
    loop {
        let (is_idle, before) = (worker.progress() == 0, served);
        // Asked first: a buffer that is released has no message still to finish.
        let is_released = posted[0].is_released();
        for buffer in &posted {
            while let Some((placement, bytes)) = buffer.next_message() {
                serve(&mut clients, placement, bytes)?;
                served += 1;
            }
        }
        if served > before {
            last_request = Instant::now();
        }
        if let Some(full) = posted.pop_front_if(|_| is_released) {
            posted.push_back(post(full.wait().buffer));
            reposts += 1;
        } else if is_idle {
            let finished = clients.iter_mut().map(Client::has_finished);
            if !finished.collect::<Result<Vec<_>>>()?.contains(&false) && served == total {
                break;
            }
            if last_request.elapsed() > PATIENCE {
                return Err(format!("stalled after {served} of {total} requests").into());
            }
            worker.wait(Duration::from_millis(20))?;
        }
    }
    for buffer in posted {
        buffer.cancel()?;
    }
    let posts = reposts + 2;
    writeln!(std::io::stdout(), "checked {served} requests of {count} clients, in {posts} posts")?;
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
        ["--client", index, requests] => run_client(index.parse()?, requests.parse()?),
        [clients] => run_server(number(clients, MOST_CLIENTS)?, 2000),
        [clients, requests] => {
            run_server(number(clients, MOST_CLIENTS)?, number(requests, MOST_REQUESTS)?)
        }
        _ => Err(usage.into()),
    }
}

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    let _ = writeln!(std::io::stderr(), "multi_recv: {error}");
    ExitCode::FAILURE
}
