//! uct alone: registers a large buffer in chunks, derives each kind of key, and has a peer use them.
//!
//!     cargo run --example keys
//!     UCX_TLS=rc UCX_NET_DEVICES=mlx5_0:1 contrib/with-mlx5-model target/debug/examples/keys
//!
//! It runs on each device that the settings select. Chunks, and most kinds of key, need an mlx5
//! adapter or the model of one, so it says what each memory domain gave.

use std::time::{Duration, Instant};

use uct::{
    Access, Atomic, AtomicOp, Config, Endpoint, Error, Event, Interface, InterfaceParams,
    RegisterParams, RemoteKey, Resource, Result, Settings, Started, Status, Ticket, Width,
};

const CHUNK: usize = 4 << 20;
const LEN: usize = 8 * CHUNK;
const PATIENCE: Duration = Duration::from_secs(60);

/// The owner of the memory, and a peer with an endpoint to it.
struct Pair {
    owner: Interface,
    peer: Interface,
    endpoint: Endpoint,
}

impl Pair {
    fn connect(owner: &Resource, peer: &Resource) -> Result<Self> {
        let params = InterfaceParams::default();
        let (owner, mut peer) = (owner.open(&params)?, peer.open(&params)?);
        Ok(Self { endpoint: peer.connect(&owner.address())?, owner, peer })
    }

    /// Starts an operation of the peer's as soon as there is room, and polls both sides until it
    /// has completed. Returns what an event brought for it.
    fn run(
        &mut self,
        mut start: impl FnMut(&mut Interface, Endpoint) -> Result<Started, Status>,
    ) -> Result<Option<Vec<u8>>> {
        let (began, mut ticket) = (Instant::now(), None);
        let (mut completed, mut fetched, mut failure) = (Ticket::default(), None, None);
        while ticket.is_none_or(|ticket| ticket > completed) {
            if ticket.is_none() {
                match start(&mut self.peer, self.endpoint) {
                    Ok(Started::Done) => break,
                    Ok(Started::Pending(pending)) => ticket = Some(pending),
                    Err(Status::NoResource) => {}
                    Err(status) => return Err(status.into()),
                }
            }
            self.owner.progress(|_| {});
            self.peer.progress(|event| match event {
                Event::Fetched { data, .. } => fetched = Some(data.to_vec()),
                Event::Completed { through, .. } => completed = through,
                Event::Closed { error, .. } => failure = Some(error),
                _ => {}
            });
            if let Some(error) = failure {
                return Err(error);
            } else if began.elapsed() > PATIENCE {
                return Err(Status::TimedOut.into());
            }
        }
        Ok(fetched)
    }

    fn put(&mut self, key: &RemoteKey, offset: usize, bytes: &[u8]) -> Result<()> {
        self.run(|peer, to| peer.put(to, bytes, key, key.start() + offset as u64))?;
        self.run(Interface::flush).map(drop)
    }

    fn get(&mut self, key: &RemoteKey, offset: usize, len: usize) -> Result<Vec<u8>> {
        let (address, mut at_once) = (key.start() + offset as u64, vec![0; len]);
        Ok(self.run(|peer, to| peer.get(to, &mut at_once, key, address))?.unwrap_or(at_once))
    }

    /// Writes and reads back 16 bytes at each end of the key, and across each seam of its chunks.
    fn check(&mut self, name: &str, key: &RemoteKey) -> Result<()> {
        let first_seam = (key.start() + 8).next_multiple_of(CHUNK as u64) - key.start();
        let seams = (first_seam as usize..LEN - 8).step_by(CHUNK).map(|seam| seam - 8);
        for offset in seams.chain([0, LEN - 16]) {
            let bytes = format!("{name:.4}{offset:12}").into_bytes();
            self.put(key, offset, &bytes)?;
            assert_eq!(self.get(key, offset, bytes.len())?, bytes);
        }
        println!("  the {name} key reaches both ends and every seam");
        Ok(())
    }
}

fn show(owner: &Resource, peer: &Resource) -> Result<()> {
    let (attributes, mut pair) = (owner.domain.query(), Pair::connect(owner, peer)?);
    let mut params = RegisterParams::from(Access::all());
    params.exportable = true;
    let buffer = owner.domain.allocate_with(LEN, params)?;
    let region = buffer.region();
    println!("{}: {} MiB in {} chunk(s)", owner.device, LEN >> 20, region.chunks());
    let key = peer.domain.unpack_key(&region.pack_key())?;
    pair.check("ordinary", &key)?;

    // On an mlx5 adapter atomics go through a key of their own, which is packed with the other.
    if pair.peer.capabilities().atomics64.contains(AtomicOp::Add.into()) {
        let add = Atomic { op: AtomicOp::Add, width: Width::U64, operand: 5 };
        buffer.write(LEN - 8, &37u64.to_ne_bytes())?;
        pair.run(|peer, to| peer.atomic_post(to, add, &key, key.start() + LEN as u64 - 8))?;
        pair.run(Interface::flush)?;
        assert_eq!(pair.get(&key, LEN - 8, 8)?, 42u64.to_ne_bytes());
        println!("  an atomic reaches the last word");
    }
    if attributes.exports {
        // Another process on the adapter would import it, and offer it to peers of its own.
        let imported = peer.domain.import(&region.export()?)?;
        let key = owner.domain.unpack_key(&imported.pack_key())?;
        Pair::connect(peer, owner)?.check("exported", &key)?;
    }
    if attributes.symmetric_keys {
        // Processes that do the same in the same order get equal keys.
        params.symmetric = true;
        let symmetric = owner.domain.allocate_with(LEN, params)?;
        pair.check("symmetric", &peer.domain.unpack_key(&symmetric.region().pack_key())?)?;
    }
    if attributes.revocable_keys {
        let key = peer.domain.unpack_key(&region.pack_revocable_key()?)?;
        pair.check("revocable", &key)?;
        drop(buffer);
        let refusal = pair.get(&key, 0, 8).expect_err("a revoked key reaches nothing");
        assert_eq!(refusal.status(), Status::InvalidAddress);
        println!("  and is refused once its region is dropped");
    }
    Ok(())
}

fn main() -> Result<()> {
    let mut config = Config::from_env()?;
    if std::env::var_os("UCX_NET_DEVICES").is_none() {
        config.set("NET_DEVICES", "lo")?;
    }
    // By default only ranges of 4 GiB or more are cut up.
    config.set("IB_REG_MT_THRESH", &CHUNK.to_string())?;
    config.set("IB_REG_MT_CHUNK", &CHUNK.to_string())?;
    config.set("IB_REG_MT_THREADS", "2")?;

    // Each side opens domains of its own, as two processes would.
    let open = || uct::discover(&config, &uct::components(&config)).map(|found| found.resources);
    let (owners, peers) = (open()?, open()?);
    let mut devices = owners.iter().zip(&peers).filter(|(owner, _)| is_shared(owner)).peekable();
    devices.peek().ok_or_else(|| Error::new(Status::NoDevice, "no device joins two sides"))?;
    devices.try_for_each(|(owner, peer)| show(owner, peer))
}

/// The self transport reaches only its own interface.
fn is_shared(resource: &Resource) -> bool {
    resource.device.scope != uct::Scope::Process
}
