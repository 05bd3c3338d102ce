//! Two workers on two threads: one says hello, and the other checks what it hears.
//!
//!     cargo run --example hello

use ucp::{Config, Context, Settings};

const TAG: u64 = 42;

fn main() -> ucp::Result<()> {
    let mut config = Config::from_env()?;
    config.set("NET_DEVICES", "lo")?; // Stay on this host.
    let context = Context::new(config)?;
    let worker = context.worker()?;

    // Between processes, `as_bytes` and `Address::from_bytes` carry an address.
    let address = worker.address().clone();
    let peer = std::thread::spawn(move || {
        let worker = context.worker()?;
        let endpoint = worker.connect(&address)?;
        // A synchronous send is complete once its message has been received.
        endpoint.tag_send_sync(TAG, "hello, world").wait().0
    });

    // An operation takes its buffer, and gives it back with the result.
    let receive = worker.tag_recv(TAG, u64::MAX, Vec::with_capacity(64));
    if !receive.wait_for(std::time::Duration::from_secs(60)) {
        receive.cancel();
    }
    let (received, message) = receive.wait();
    assert_eq!((received?.tag, &message[..]), (TAG, &b"hello, world"[..]));
    println!("{}", String::from_utf8_lossy(&message));
    peer.join().expect("the peer panicked")
}
