//! Remote calls as active messages, between a tokio server and the clients that it starts.
//!
//!     cargo run --features tokio --example tokio_rpc
//!
//! A call's header is its number, and the server answers with its payload reversed. Each client
//! has many calls under way at once. A process with nothing to do sleeps in tokio.

mod common;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::process::ExitCode;
use std::rc::Rc;
use std::time::Duration;

use common::{Channel, Peer, Result};
use tokio::sync::oneshot;
use tokio::task::{JoinSet, LocalSet, spawn_local};
use ucp::{AmMessage, Endpoint, Worker};

const CALL: u16 = 1;
const ANSWER: u16 = 2;
const LONGEST_PAYLOAD: usize = 1 << 20;
const CALL_TIMEOUT: Duration = Duration::from_secs(60);

const CLIENTS: usize = 2;
const CALLS: usize = 200;

/// Runs `task` with a worker that the runtime drives. A worker belongs to one thread, so its tasks
/// are local ones.
fn with_worker(task: impl AsyncFnOnce(Rc<Worker>) -> Result<()>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    LocalSet::new().block_on(&runtime, async {
        let worker = common::context()?.worker_builder().with_wakeup(true).build()?;
        spawn_local(worker.tokio_driver()?);
        task(Rc::new(worker)).await
    })
}

/// A long payload is still at its sender, and goes from there straight into the vector.
async fn payload_of(message: AmMessage) -> ucp::Result<Vec<u8>> {
    let room = Vec::with_capacity(message.payload_len().min(LONGEST_PAYLOAD));
    let (result, payload) = message.recv(room).await;
    result.map(|_| payload)
}

async fn answer(call: AmMessage) -> ucp::Result<()> {
    let (caller, number) = (call.reply_endpoint(), call.header().to_vec());
    let mut payload = payload_of(call).await?;
    payload.reverse();
    caller.am_send(ANSWER, &number, payload).await.0
}

async fn serve(worker: Rc<Worker>) -> Result<()> {
    let listener = worker.listen((Ipv4Addr::LOCALHOST, 0).into())?;
    let mut peers = (0..CLIENTS).map(Peer::start).collect::<Result<Vec<_>>>()?;
    for peer in &mut peers {
        peer.channel.send(listener.local_addr().to_string().as_bytes())?;
    }

    let (mut clients, mut gone, mut calls) = (JoinSet::new(), 0, 0);
    while gone < CLIENTS {
        // None of these futures loses anything when another is ready first.
        tokio::select! {
            client = listener.accept() => {
                let client = client?;
                clients.spawn_local(async move { client.closed().await });
            }
            call = worker.am_claim_async(CALL) => {
                // A call that fails is its client's to report.
                spawn_local(answer(call?));
                calls += 1;
            }
            Some(_) = clients.join_next() => gone += 1,
        }
    }
    peers.into_iter().try_for_each(Peer::finish)?;
    assert_eq!(calls, CLIENTS * CALLS);
    println!("answered {calls} calls of {CLIENTS} clients");
    Ok(())
}

struct Client {
    server: Endpoint,
    last_number: Cell<u64>,
    callers: RefCell<HashMap<u64, oneshot::Sender<AmMessage>>>,
}

impl Client {
    fn new(worker: &Worker, server: Endpoint) -> Rc<Self> {
        let client = Rc::new(Self { server, last_number: 0.into(), callers: RefCell::default() });
        let this = client.clone();
        worker.set_am_handler(ANSWER, move |answer| {
            let number = answer.header().try_into().map(u64::from_le_bytes).ok();
            // An answer that nobody waits for any more is dropped, and so discarded.
            if let Some(caller) = number.and_then(|n| this.callers.borrow_mut().remove(&n)) {
                let _ = caller.send(answer);
            }
        });
        client
    }

    async fn call(&self, payload: Vec<u8>) -> Result<Vec<u8>> {
        let (number, (caller, answer)) = (self.last_number.get() + 1, oneshot::channel());
        self.last_number.set(number);
        self.callers.borrow_mut().insert(number, caller);
        let exchange = async {
            self.server.am_send(CALL, &number.to_le_bytes(), payload).await.0?;
            Ok(payload_of(answer.await?).await?)
        };
        let result = tokio::select! {
            result = exchange => result,
            error = self.server.closed() => Err(error.into()),
            () = tokio::time::sleep(CALL_TIMEOUT) => Err("the server does not answer".into()),
        };
        self.callers.borrow_mut().remove(&number);
        result
    }
}

fn run_client(index: usize, parent: &mut Channel) -> Result<()> {
    let address = String::from_utf8(parent.receive()?)?.parse()?;
    with_worker(async |worker| {
        let client = Client::new(&worker, worker.connect_to_listener(address, b"")?);
        let mut calls = JoinSet::new();
        for call in 0..CALLS {
            let len = if call % 50 == 49 { LONGEST_PAYLOAD } else { call };
            let payload: Vec<_> = (index..index + len).map(|value| (value % 251) as u8).collect();
            let client = client.clone();
            calls.spawn_local(async move {
                let answer = client.call(payload.clone()).await?;
                assert!(answer.iter().rev().eq(&payload), "call {call} has the wrong answer");
                Result::Ok(())
            });
        }
        calls.join_all().await.into_iter().collect::<Result<()>>()?;
        Ok(client.server.clone().close().await?)
    })
}

fn main() -> ExitCode {
    common::main(|| with_worker(serve), run_client)
}
