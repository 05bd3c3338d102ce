//! The tag tests, through the safe API of ucp.

use std::collections::VecDeque;
use std::rc::Rc;

use ucp::{
    Address, Config, Context, Endpoint, Iov, Memory, RecvBuffer, RecvRequest, SendBuffer,
    SendRequest, Worker,
};
use ucs::time::Spin;
use ucs::{Result, Status};

use crate::meter::Figures;
use crate::params::{Layout, Params, Test};
use crate::pattern::{Pattern, check_equal, heap_buffer};
use crate::peer::{Peer, Role};
use crate::run::{Exchange, Run};

const DATA_TAG: u64 = 0x1337_a880;
const FINISHED_TAG: u64 = DATA_TAG + 1;
/// `ucx_perftest` posts all its receives on one buffer, which safe code cannot. So that ours stay
/// in the cache as its one does, they total at most this, though there are always two.
const RECEIVE_BYTES: usize = 256 << 10;
/// Sends share one buffer too, unless they are verified. Those total at most this, or are one.
const VERIFIED_SEND_BYTES: usize = 64 << 20;

/// A buffer that several sends can own at once.
struct Shared<T>(Rc<T>);

impl<T: AsRef<[u8]>> AsRef<[u8]> for Shared<T> {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        (*self.0).as_ref()
    }
}

impl<T: AsMut<[u8]>> AsMut<[u8]> for Shared<T> {
    fn as_mut(&mut self) -> &mut [u8] {
        Rc::get_mut(&mut self.0).expect("only unshared buffers are rewritten").as_mut()
    }
}

type Heap = Box<[u8]>;

/// A message's buffers, in one layout.
trait Message: Sized {
    type Part: AsRef<[u8]> + AsMut<[u8]>;

    fn of(parts: Vec<Self::Part>) -> Self;

    fn parts(&mut self) -> &mut [Self::Part];

    /// Calls `visit` with each part and its offset in the message.
    fn visit(&mut self, mut visit: impl FnMut(usize, &mut [u8]) -> Result<()>) -> Result<()> {
        let mut offset = 0;
        for part in self.parts() {
            visit(offset, part.as_mut())?;
            offset += part.as_ref().len();
        }
        Ok(())
    }
}

macro_rules! single_part {
    ($($part:ty),*) => {$(
        impl Message for $part {
            type Part = Self;

            fn of(mut parts: Vec<Self>) -> Self {
                parts.swap_remove(0)
            }

            fn parts(&mut self) -> &mut [Self] {
                std::slice::from_mut(self)
            }
        }
    )*};
}
single_part!(Heap, Memory, Shared<Heap>, Shared<Memory>);

impl<T: AsRef<[u8]> + AsMut<[u8]>> Message for Iov<T> {
    type Part = T;

    fn of(parts: Vec<T>) -> Self {
        Self::new(parts)
    }

    fn parts(&mut self) -> &mut [T] {
        self.parts_mut()
    }
}

fn on_heap(_: &Context, len: usize, seed: u64) -> Result<Heap> {
    heap_buffer(len, seed).map(Vec::into_boxed_slice)
}

fn in_library(context: &Context, len: usize, seed: u64) -> Result<Memory> {
    let mut memory = context.allocate(len)?;
    Pattern::new(seed, 0).fill(0, &mut memory);
    Ok(memory)
}

struct Tag<'a, S: SendBuffer, R: RecvBuffer> {
    params: &'a Params,
    size: usize,
    sync: bool,
    mask: u64,
    reposts_at_once: bool,
    idle_sources: Vec<S>,
    sends: VecDeque<SendRequest<S>>,
    idle_sinks: Vec<R>,
    receives: VecDeque<RecvRequest<R>>,
    endpoint: Endpoint,
    worker: Worker,
}

impl<S: SendBuffer + Message, R: RecvBuffer + Message> Tag<'_, S, R> {
    #[inline(always)]
    fn spin(&self, peer: &mut Peer<'_>, mut done: impl FnMut() -> bool) -> Result<()> {
        let mut spin = Spin::default();
        while !done() {
            if self.worker.progress() > 0 {
                spin = Spin::default();
                if !done() {
                    self.endpoint.error().map_or(Ok(()), Err)?;
                }
            }
            peer.idle(&mut spin)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn finish_send(&mut self, send: SendRequest<S>) -> Result<()> {
        let (result, source) = send.wait();
        self.idle_sources.push(source);
        result
    }

    fn finish_oldest_send(&mut self, peer: &mut Peer<'_>) -> Result<()> {
        let Some(send) = self.sends.pop_front() else { return Ok(()) };
        self.spin(peer, || send.is_complete())?;
        self.finish_send(send)
    }
}

impl<S: SendBuffer + Message, R: RecvBuffer + Message> Exchange for Tag<'_, S, R> {
    #[inline(always)]
    fn send(&mut self, peer: &mut Peer<'_>, number: u64) -> Result<()> {
        if self.idle_sources.is_empty() {
            self.finish_oldest_send(peer)?;
        }
        let mut source = self.idle_sources.pop().ok_or(Status::NoResource)?;
        if self.params.verify {
            let pattern = Pattern::new(self.params.seed, number);
            source.visit(|offset, part| {
                pattern.fill(offset, part);
                Ok(())
            })?;
        }
        let send = if self.sync {
            self.endpoint.tag_send_sync(DATA_TAG, source)
        } else {
            self.endpoint.tag_send(DATA_TAG, source)
        };
        if send.is_complete() {
            return self.finish_send(send);
        }
        self.sends.push_back(send);
        Ok(())
    }

    #[inline(always)]
    fn receive(&mut self, peer: &mut Peer<'_>, number: u64, last: u64) -> Result<()> {
        if self.params.unexpected {
            self.spin(peer, || self.worker.tag_probe(DATA_TAG, self.mask).is_some())?;
        }
        while self.receives.len() as u64 <= last - number
            && let Some(sink) = self.idle_sinks.pop()
        {
            self.receives.push_back(self.worker.tag_recv(DATA_TAG, self.mask, sink));
        }
        let receive = self.receives.pop_front().ok_or(Status::NoResource)?;
        self.spin(peer, || receive.is_complete())?;
        let (info, mut sink) = receive.wait();
        let info = info?;
        if self.params.verify {
            check_equal("a message's tag", info.tag, DATA_TAG)?;
            check_equal("a message's length", info.len as u64, self.size as u64)?;
            let pattern = Pattern::new(self.params.seed, number);
            sink.visit(|offset, part| pattern.check(offset, part))?;
        }
        // In a ping-pong the reply comes first.
        if self.reposts_at_once && (self.receives.len() as u64) < last - number {
            self.receives.push_back(self.worker.tag_recv(DATA_TAG, self.mask, sink));
        } else {
            self.idle_sinks.push(sink);
        }
        Ok(())
    }

    fn finish(&mut self, peer: &mut Peer<'_>, _last: u64) -> Result<()> {
        while !self.sends.is_empty() {
            self.finish_oldest_send(peer)?;
        }
        match peer.role {
            _ if self.params.test.is_ping_pong() => Ok(()),
            Role::Both => Ok(()),
            Role::Server => {
                let send = self.endpoint.tag_send(FINISHED_TAG, [0]);
                self.spin(peer, || send.is_complete())?;
                send.wait().0
            }
            Role::Client => {
                let receive = self.worker.tag_recv(FINISHED_TAG, u64::MAX, [0]);
                self.spin(peer, || receive.is_complete())?;
                Ok(receive.wait().0.map(drop)?)
            }
        }
    }

    fn progress(&mut self) -> Result<usize> {
        Ok(self.worker.progress())
    }
}

fn run_with<T, S, R>(
    run: &mut Run<'_>,
    config: Config,
    allocate: fn(&Context, usize, u64) -> Result<T>,
) -> Result<Figures>
where
    S: SendBuffer + Message<Part = Shared<T>>,
    R: RecvBuffer + Message<Part = T>,
{
    let (params, role, context) = (run.params, run.peer.role, Context::new(config)?);
    let worker = context.worker()?;
    let address = run.peer.swap(worker.address().as_bytes().to_vec())?;
    let endpoint = worker.connect(&Address::from_bytes(&address)?)?;

    let (size, ping_pong) = (params.size(), params.test.is_ping_pong());
    let within = |bytes: usize, least| (bytes / size.max(1)).max(least).min(params.outstanding);
    let source_count = match role {
        Role::Server if !ping_pong => 0,
        _ if params.verify => within(VERIFIED_SEND_BYTES, 1),
        _ => params.outstanding,
    };
    let sink_count = match role {
        Role::Client if !ping_pong => 0,
        _ if ping_pong || params.unexpected => 1,
        _ => within(RECEIVE_BYTES, 2),
    };

    let parts = |layout| -> Result<Vec<T>> {
        let sizes = if layout == Layout::Iov { &params.sizes[..] } else { &[size] };
        sizes.iter().map(|&len| allocate(&context, len, params.seed)).collect()
    };
    let (mut idle_sources, mut shared) = (Vec::new(), Vec::new());
    for _ in 0..source_count {
        if shared.is_empty() || params.verify {
            shared = parts(params.send_layout)?.into_iter().map(Rc::new).collect();
        }
        idle_sources.push(S::of(shared.iter().cloned().map(Shared).collect()));
    }
    drop(shared);
    let sink = |_| parts(params.recv_layout).map(R::of);
    run.measure(&mut Tag {
        params,
        size,
        sync: matches!(params.test, Test::TagSyncLat | Test::TagSyncBw),
        mask: if params.wildcard { 0 } else { u64::MAX },
        reposts_at_once: !ping_pong && !params.unexpected,
        idle_sources,
        sends: VecDeque::with_capacity(source_count),
        idle_sinks: (0..sink_count).map(sink).collect::<Result<_>>()?,
        receives: VecDeque::with_capacity(sink_count),
        endpoint,
        worker,
    })
}

pub(crate) fn run(run: &mut Run<'_>, config: Config) -> Result<Figures> {
    match (run.params.send_layout, run.params.recv_layout) {
        // A library allocation takes a descriptor, and scattered messages gain nothing from it.
        (Layout::Iov, Layout::Iov) => run_with::<_, Iov<_>, Iov<_>>(run, config, on_heap),
        (Layout::Iov, _) => run_with::<_, Iov<_>, Heap>(run, config, on_heap),
        (_, Layout::Iov) => run_with::<_, Shared<Heap>, Iov<_>>(run, config, on_heap),
        _ if run.params.heap => run_with::<_, Shared<Heap>, Heap>(run, config, on_heap),
        _ => run_with::<_, Shared<Memory>, Memory>(run, config, in_library),
    }
}
