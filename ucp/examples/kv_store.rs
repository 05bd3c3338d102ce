//! A key-value store whose server only lends its memory. Clients do the rest with put, get and
//! atomics.
//!
//!     cargo run --example kv_store
//!
//! The table is open addressed. A slot is a key, a version and a value. A client claims a slot by
//! compare-swap of its key, and makes the version odd while it writes the value.

mod common;

use std::process::ExitCode;
use std::time::Duration;

use common::{Channel, Peer, Result};
use ucp::{Address, Atomic, Endpoint, MapOptions, RemoteKey};

type Value = [u8; 48];

const SLOTS: u64 = 512;
const VERSION_OFFSET: u64 = 8;
const VALUE_OFFSET: u64 = 16;
const SLOT_BYTES: u64 = VALUE_OFFSET + size_of::<Value>() as u64;
/// The key of a slot that nobody has claimed.
const VACANT: u64 = 0;

struct Store {
    server: Endpoint,
    table: RemoteKey,
}

impl Store {
    /// The addresses of the slots that `key` may be in, in order.
    fn candidates(&self, key: u64) -> impl Iterator<Item = u64> {
        let (start, home) = (self.table.start(), key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32);
        (home..home + SLOTS).map(move |index| start + index % SLOTS * SLOT_BYTES)
    }

    fn fetch(&self, address: u64, atomic: Atomic<u64>) -> Result<u64> {
        Ok(self.server.atomic_fetch(&self.table, address, atomic).wait()?)
    }

    fn load(&self, address: u64) -> Result<u64> {
        self.fetch(address, Atomic::Add(0))
    }

    fn read_value(&self, slot: u64) -> Result<Value> {
        let (len, room) = (size_of::<Value>(), [0; _]);
        let (result, value) = self.server.get(&self.table, slot + VALUE_OFFSET, len, room).wait();
        Ok(result.map(|_| value)?)
    }

    /// The version of a slot, once no writer has it.
    fn settled_version(&self, slot: u64) -> Result<u64> {
        loop {
            match self.load(slot + VERSION_OFFSET)? {
                version if version % 2 == 0 => return Ok(version),
                _ => std::thread::yield_now(),
            }
        }
    }

    fn get(&self, key: u64) -> Result<Option<Value>> {
        for slot in self.candidates(key) {
            match self.load(slot)? {
                VACANT => break,
                found if found != key => continue,
                _ => loop {
                    let (version, value) = (self.settled_version(slot)?, self.read_value(slot)?);
                    self.server.fence();
                    if self.load(slot + VERSION_OFFSET)? == version {
                        return Ok((version > 0).then_some(value));
                    }
                },
            }
        }
        Ok(None)
    }

    fn claim(&self, key: u64) -> Result<u64> {
        for slot in self.candidates(key) {
            let found = self.fetch(slot, Atomic::CompareSwap { expected: VACANT, new: key })?;
            if found == VACANT || found == key {
                return Ok(slot);
            }
        }
        Err("the store is full".into())
    }

    /// Replaces the value of `key`, which starts as zeros, with no other writer in between.
    fn update(&self, key: u64, change: impl FnOnce(Value) -> Value) -> Result<()> {
        let slot = self.claim(key)?;
        loop {
            let expected = self.settled_version(slot)?;
            let lock = Atomic::CompareSwap { expected, new: expected + 1 };
            if self.fetch(slot + VERSION_OFFSET, lock)? == expected {
                break;
            }
        }
        let value = change(self.read_value(slot)?);
        self.server.put(&self.table, slot + VALUE_OFFSET, value).wait().0?;
        // The value must be in place before the version says so.
        self.server.fence();
        self.server.atomic(&self.table, slot + VERSION_OFFSET, Atomic::Add(1u64)).wait()?;
        Ok(self.server.flush().wait()?)
    }
}

const CLIENTS: u64 = 3;
const KEYS_EACH: u64 = 50;
/// Every client adds to each byte of this key's value, once for each key of its own.
const CONTESTED: u64 = u64::MAX;

fn value_of(key: u64) -> Value {
    std::array::from_fn(|index| (key as u8).wrapping_mul(index as u8 + 1))
}

fn run_client(index: usize, parent: &mut Channel) -> Result<()> {
    let worker = common::context()?.worker()?;
    let server = worker.connect(&Address::from_bytes(&parent.receive()?)?)?;
    let store = Store { table: server.unpack_key(&parent.receive()?)?, server };
    for key in (1..=KEYS_EACH).map(|key| index as u64 * KEYS_EACH + key) {
        assert_eq!(store.get(key)?, None);
        store.update(key, |_| value_of(key))?;
        store.update(CONTESTED, |value| value.map(|byte| byte + 1))?;
        let seen = store.get(CONTESTED)?.ok_or("a key has vanished")?;
        assert_eq!(seen, [seen[0]; _], "a value is torn");
    }
    Ok(())
}

fn run_server() -> Result<()> {
    let context = common::context()?;
    let worker = context.worker_builder().with_wakeup(true).build()?;
    let table = context.map((SLOTS * SLOT_BYTES) as usize, MapOptions::default())?;
    let mut clients = (0..CLIENTS as usize).map(Peer::start).collect::<Result<Vec<_>>>()?;
    for client in &mut clients {
        client.channel.send(worker.address().as_bytes())?;
        client.channel.send(&table.pack_key())?;
    }
    // Over TCP it is this worker that carries out the clients' operations.
    for client in &mut clients {
        while worker.progress() > 0 || !client.has_finished()? {
            worker.wait(Duration::from_millis(20))?;
        }
    }

    let server = worker.connect(worker.address())?;
    let store = Store { table: server.unpack_key(&table.pack_key())?, server };
    let keys = CLIENTS * KEYS_EACH;
    for key in 1..=keys {
        assert_eq!(store.get(key)?, Some(value_of(key)));
    }
    assert_eq!(store.get(CONTESTED)?, Some([keys as u8; _]), "an update was lost");
    println!("checked {keys} keys of {CLIENTS} clients, and {keys} contested updates");
    Ok(())
}

fn main() -> ExitCode {
    common::main(run_server, run_client)
}
