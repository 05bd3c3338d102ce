//! ucp transfers from and to device memory.

use std::cell::RefCell;
use std::rc::Rc;

use gtest::workers::{EXACT, Pair};
use gtest::{assert_same, config, payload};
use ucp::{
    Access, AmOptions, Atomic, Context, MapOptions, MappedRange, Mapping, MemoryKind, RemoteKey,
    Status,
};

use crate::driver::{Foreign, alone, assert_passed, counters, fail_after, in_new_process};

const HOST: MemoryKind = MemoryKind::Host;
const GPU: MemoryKind = MemoryKind::Cuda(0);
/// From and to each.
const KINDS: [(MemoryKind, MemoryKind); 4] = [
    (GPU, GPU),
    (GPU, HOST),
    (HOST, GPU),
    (MemoryKind::CudaManaged(0), MemoryKind::CudaManaged(0)),
];
/// Inline, in one frame, in several, and longer than both staging buffers.
const SIZES: [usize; 5] = [0, 5, 3000, 70_001, 300_001];

/// Two workers, and the context of each.
struct Rig {
    pair: Pair,
    far: Context,
}

impl Rig {
    fn new(settings: &str) -> Self {
        let settings = settings.replacen("TLS=", "CUDA_COPY_BUFFER_SIZE=50000 TLS=cuda,", 1);
        let near = Context::new(config(&settings)).unwrap();
        if settings.contains(",self") {
            return Self { far: near.clone(), pair: Pair::between(near, None) };
        }
        let far = Context::new(config(&settings)).unwrap();
        Self { pair: Pair::between(near, Some(far.worker().unwrap())), far }
    }

    /// An emulated adapter is slow.
    fn cases(settings: &str) -> impl Iterator<Item = ((MemoryKind, MemoryKind), Vec<u8>)> {
        let kinds = KINDS.into_iter().take(if settings.contains("rc_") { 1 } else { KINDS.len() });
        kinds.flat_map(|kinds| SIZES.map(|len| (kinds, payload(len as u64, len))))
    }

    fn source(&self, kind: MemoryKind, bytes: &[u8]) -> MappedRange {
        whole(&holding(&self.pair.context, kind, bytes))
    }

    fn key(&self, mapping: &Mapping) -> RemoteKey {
        self.pair.endpoint.unpack_key(&mapping.pack_key()).unwrap()
    }

    fn flush(&self) -> ucp::Result<()> {
        let flush = self.pair.endpoint.flush();
        self.pair.until("a flush", || flush.is_complete());
        flush.wait()
    }

    fn put(&self, key: &RemoteKey, offset: usize, buffer: impl ucp::SendBuffer) -> ucp::Result<()> {
        let put = self.pair.endpoint.put(key, key.start() + offset as u64, buffer);
        self.pair.sent(put).0.and_then(|()| self.flush())
    }

    fn read<B: ucp::RecvBuffer>(&self, request: ucp::ReadRequest<B>) -> ucp::Result<usize> {
        self.pair.until("bytes", || request.is_complete());
        request.wait().0
    }
}

fn holding(context: &Context, kind: MemoryKind, bytes: &[u8]) -> Mapping {
    let mapping = context.map(bytes.len(), MapOptions::default().kind(kind)).unwrap();
    mapping.write(0, bytes).unwrap();
    assert_eq!(mapping.kind(), kind);
    mapping
}

fn whole(mapping: &Mapping) -> MappedRange {
    mapping.range(0..mapping.size()).unwrap()
}

fn contents(mapping: &Mapping) -> Vec<u8> {
    let mut bytes = vec![0; mapping.size()];
    mapping.read(0, &mut bytes).unwrap();
    bytes
}

/// Room for `len` bytes between two that must stay as they are.
struct Fenced(Mapping);

impl Fenced {
    fn new(context: &Context, kind: MemoryKind, len: usize) -> Self {
        Self(holding(context, kind, &vec![0xee; len + 2]))
    }

    fn room(&self) -> MappedRange {
        self.0.range(1..self.0.size() - 1).unwrap()
    }

    #[track_caller]
    fn assert_holds(&self, bytes: &[u8]) {
        assert_same(&contents(&self.0), &[&[0xee], bytes, &[0xee]].concat());
    }
}

/// Maps memory without saying what it is.
fn borrow(context: &Context, memory: uct::IoVec) -> Mapping {
    // SAFETY: each test drops the mapping first, and keeps no reference.
    unsafe { context.map_borrowed(memory.base, memory.len, MapOptions::default()) }.unwrap()
}

fn tagged_messages_arrive_expected_or_not(settings: &str) {
    let (_alone, rig) = (alone(), Rig::new(settings));
    for ((from, to), bytes) in Rig::cases(settings) {
        for is_expected in [true, false] {
            let sink = Fenced::new(&rig.far, to, bytes.len());
            let send = rig.pair.endpoint.tag_send(1, rig.source(from, &bytes));
            if !is_expected {
                rig.pair.arrived(1);
            }
            let received = rig.pair.received(rig.pair.receiver().tag_recv(1, EXACT, sink.room()));
            assert_eq!(received.0.unwrap().len, bytes.len());
            sink.assert_holds(&bytes);
            rig.pair.sent(send).0.unwrap();
        }
    }
}

fn a_truncated_message_fills_its_buffer_and_no_more(settings: &str) {
    let (_alone, rig) = (alone(), Rig::new(settings));
    for len in [100, 300_001] {
        let (bytes, sink) = (payload(1, len), Fenced::new(&rig.far, GPU, len / 3));
        let send = rig.pair.endpoint.tag_send_sync(1, rig.source(GPU, &bytes));
        let received = rig.pair.received(rig.pair.receiver().tag_recv(1, EXACT, sink.room()));
        assert_eq!(ucp::Error::from(received.0.unwrap_err()).status(), Status::Truncated);
        sink.assert_holds(&bytes[..len / 3]);
        rig.pair.sent(send).0.unwrap();
    }
}

fn active_messages_and_streams_arrive(settings: &str) {
    let (_alone, rig, inbox) = (alone(), Rig::new(settings), Rc::new(RefCell::new(None)));
    let handlers = inbox.clone();
    rig.pair.receiver().set_am_handler(7, move |message| *handlers.borrow_mut() = Some(message));
    let (sender, receiver) = (&rig.pair.sender, rig.pair.receiver());
    let back =
        (!std::ptr::eq(sender, receiver)).then(|| receiver.connect(sender.address()).unwrap());
    let back = back.as_ref().unwrap_or(&rig.pair.endpoint);
    for ((from, to), bytes) in Rig::cases(settings) {
        for options in [AmOptions::EAGER, AmOptions::RENDEZVOUS] {
            let sink = Fenced::new(&rig.far, to, bytes.len());
            let send =
                rig.pair.endpoint.am_send_with(7, b"head", rig.source(from, &bytes), options);
            rig.pair.until("the handler", || inbox.borrow().is_some());
            let message = inbox.take().unwrap();
            assert_eq!(rig.read(message.recv(sink.room())), Ok(bytes.len()));
            sink.assert_holds(&bytes);
            rig.pair.sent(send).0.unwrap();
        }
        let sink = Fenced::new(&rig.far, to, 2 * bytes.len());
        let sends = [(); 2].map(|()| rig.pair.endpoint.stream_send(rig.source(from, &bytes)));
        rig.read(back.stream_recv_exact(sink.room())).unwrap();
        sink.assert_holds(&bytes.repeat(2));
        sends.into_iter().for_each(|send| rig.pair.sent(send).0.unwrap());
    }
    rig.pair.receiver().remove_am_handler(7);
}

fn puts_and_gets_arrive(settings: &str) {
    let (_alone, rig) = (alone(), Rig::new(settings));
    for ((near, far), bytes) in Rig::cases(settings) {
        let target = Fenced::new(&rig.far, far, bytes.len());
        let (key, sink) = (rig.key(&target.0), Fenced::new(&rig.pair.context, near, bytes.len()));
        assert!(far == HOST || key.pointer(key.start()).is_none());
        rig.put(&key, 1, rig.source(near, &bytes)).unwrap();
        target.assert_holds(&bytes);
        rig.read(rig.pair.endpoint.get(&key, key.start() + 1, bytes.len(), sink.room())).unwrap();
        sink.assert_holds(&bytes);
    }
}

fn atomics_and_rights_hold_on_device_memory(settings: &str) {
    let (_alone, rig) = (alone(), Rig::new(settings));
    let target = holding(&rig.far, GPU, &[0xff; 16]);
    let key = rig.key(&target);
    let _posted = rig.pair.endpoint.atomic(&key, key.start() + 4, Atomic::Add(2u32));
    rig.flush().unwrap();
    let fetch = rig.pair.endpoint.atomic_fetch(&key, key.start() + 8, Atomic::Swap(0u64));
    rig.pair.until("the value", || fetch.is_complete());
    assert_eq!(fetch.wait(), Ok(u64::MAX));
    assert_eq!(contents(&target), [[0xff; 4], 1u32.to_ne_bytes(), [0; 4], [0; 4]].concat());
    assert_eq!(target.atomic_u64(0).unwrap_err().status(), Status::Unsupported);
    assert_eq!(target.read(9, &mut [0; 8]).unwrap_err().status(), Status::OutOfRange);
    drop(target);
    assert_eq!(rig.put(&key, 0, [1]).unwrap_err().status(), Status::InvalidAddress);
}

/// The type is the handle's, so no limit of the cache makes one count as host memory.
fn each_of_2048_live_regions_is_device_memory_under_any_cache_limit(settings: &str) {
    const LEN: usize = 96;
    let _alone = alone();
    // They are allocated before start-up, and the library is not told what they are.
    let regions: Vec<_> = (0..2048).map(|seed| Foreign::holding(&payload(seed, LEN))).collect();
    for limit in [1024, 4, 0] {
        let rig = Rig::new(&format!("{settings} RCACHE_MAX_REGIONS={limit}"));
        let mappings: Vec<_> = regions.iter().map(|r| borrow(&rig.pair.context, r.0)).collect();
        let target = holding(&rig.far, HOST, &vec![0; regions.len() * LEN]);
        let key = rig.key(&target);
        for (mapping, offset) in mappings.iter().zip((0..).step_by(LEN)) {
            assert_eq!(mapping.kind(), GPU);
            rig.pair
                .sent(rig.pair.endpoint.put(&key, key.start() + offset, whole(mapping)))
                .0
                .unwrap();
        }
        rig.flush().unwrap();
        let expected: Vec<_> = (0..2048).flat_map(|seed| payload(seed, LEN)).collect();
        assert_same(&contents(&target), &expected);
    }
}

gtest::for_each_variant! {
    [
        loopback: "TLS=self",
        shm: "TLS=shm",
        tcp: "TLS=tcp",
        #[ignore = "needs an adapter: run contrib/test-rdma"]
        rdma: &gtest::rdma_settings(""),
    ]
    [
        tagged_messages_arrive_expected_or_not,
        a_truncated_message_fills_its_buffer_and_no_more,
        active_messages_and_streams_arrive,
        puts_and_gets_arrive,
        atomics_and_rights_hold_on_device_memory,
        each_of_2048_live_regions_is_device_memory_under_any_cache_limit,
    ]
}

#[test]
fn transfers_that_find_no_staging_buffer_still_arrive() {
    for buffers in [0, 1] {
        let settings = format!("TLS=shm CUDA_COPY_MAX_BUFFERS={buffers}");
        tagged_messages_arrive_expected_or_not(&settings);
        puts_and_gets_arrive(&settings);
    }
}

#[test]
fn on_the_model_an_address_that_was_on_the_device_is_reused_as_host_memory() {
    // No other thread may take the address meanwhile.
    if let Some(output) = in_new_process() {
        return assert_passed(&output);
    }
    let (_alone, rig, len) = (alone(), Rig::new("TLS=shm"), 100_000);
    let (target, old) =
        (holding(&rig.far, HOST, &vec![0; len]), Foreign::holding(&payload(1, len)));
    let (key, memory) = (rig.key(&target), old.0);
    rig.put(&key, 0, whole(&borrow(&rig.pair.context, memory))).unwrap();
    assert_same(&contents(&target), &payload(1, len));
    drop(old);

    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
    let rights = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: it replaces nothing, and stays until this process ends.
    let base = unsafe { libc::mmap(memory.base.cast(), len, rights, flags, -1, 0) };
    assert_eq!(base, memory.base.cast());
    let (before, reused) = (counters(), borrow(&rig.pair.context, memory));
    reused.write(0, &payload(2, len)).unwrap();
    rig.put(&key, 0, whole(&reused)).unwrap();
    assert_same(&contents(&target), &payload(2, len));
    assert_eq!((reused.kind(), counters().pinned_copies), (HOST, before.pinned_copies));
}

#[test]
fn on_the_model_host_transfers_neither_start_nor_ask_the_driver() {
    if let Some(output) = in_new_process() {
        return assert_passed(&output);
    }
    let (_alone, rig) = (alone(), Rig::new("TLS=shm"));
    let exchange = || {
        for len in SIZES {
            let send = rig.pair.endpoint.tag_send(1, payload(1, len));
            let sink = Vec::with_capacity(len);
            rig.pair.received(rig.pair.receiver().tag_recv(1, EXACT, sink)).0.unwrap();
            rig.pair.sent(send).0.unwrap();
        }
    };
    exchange();
    assert_eq!(borrow(&rig.far, (&mut [0; 8][..]).into()).kind(), HOST);
    assert_eq!(counters().initialized, 0);
    let (_started, before) = (Foreign::holding(&[1]), counters());
    exchange();
    assert_eq!(counters(), before);
}

#[test]
fn on_the_model_long_transfers_go_through_pinned_buffers() {
    let (_alone, rig, bytes) = (alone(), Rig::new("TLS=shm"), payload(1, 500_000));
    let (source, target) = (rig.source(GPU, &bytes), holding(&rig.far, GPU, &vec![0; bytes.len()]));
    let (key, before) = (rig.key(&target), counters());
    let send = rig.pair.endpoint.tag_send(1, source.clone());
    rig.pair.received(rig.pair.receiver().tag_recv(1, EXACT, whole(&target))).0.unwrap();
    rig.pair.sent(send).0.unwrap();
    rig.put(&key, 0, source.clone()).unwrap();
    rig.read(rig.pair.endpoint.get(&key, key.start(), bytes.len(), source)).unwrap();
    let after = counters();
    // Three transfers of ten buffers, out of one device buffer and into another.
    assert_eq!(after.pinned_copies - before.pinned_copies, 3 * 10 * 2);
    assert_eq!((after.pageable_copies, after.queued), (before.pageable_copies, 0));
}

#[test]
fn on_the_model_closing_a_mapping_ends_the_copies_of_a_put_and_a_get() {
    for is_put in [true, false] {
        let (_alone, rig, len) = (alone(), Rig::new("TLS=shm"), 8 << 20);
        let memory = Foreign::holding(&vec![0; len]);
        let (target, endpoint) = (borrow(&rig.far, memory.0), &rig.pair.endpoint);
        let key = rig.key(&target);
        let put = is_put.then(|| endpoint.put(&key, key.start(), vec![1; len]));
        let get = (!is_put).then(|| endpoint.get(&key, key.start(), len, Vec::with_capacity(len)));
        rig.pair.until("a copy to be under way", || counters().queued > 0);
        drop(target);
        let (queued, at_close) = (counters().queued, memory.bytes());
        let failure = match put {
            Some(put) => rig.pair.sent(put).0.and_then(|()| rig.flush()),
            None => rig.read(get.unwrap()).map(drop),
        };
        assert_eq!((queued, failure.unwrap_err().status()), (0, Status::InvalidAddress));
        assert_same(&memory.bytes(), &at_close);
    }
}

#[test]
fn on_the_model_a_failed_copy_fails_its_transfer_alone() {
    let (_alone, rig) = (alone(), Rig::new("TLS=shm"));
    let (pair, bytes) = (&rig.pair, payload(1, 300_001));
    let (source, target) = (rig.source(GPU, &bytes), holding(&rig.far, GPU, &bytes));
    let (key, failing) = (rig.key(&target), fail_after(0));
    let assert_names_it = |error: ucp::Error| {
        assert!(error.to_string().contains("CUDA_ERROR_ILLEGAL_ADDRESS"), "{error}");
    };
    // A short one fails only as it ends, when its gathered bytes are copied.
    for len in [10, bytes.len()] {
        let send = pair.endpoint.tag_send(1, bytes[..len].to_vec());
        let received = pair.received(pair.receiver().tag_recv(1, EXACT, whole(&target))).0;
        assert_names_it(received.unwrap_err().into());
        pair.sent(send).0.unwrap();
        assert_eq!(rig.put(&key, 0, bytes[..len].to_vec()).unwrap_err().status(), Status::Io);
        let get = pair.endpoint.get(&key, key.start(), len, Vec::with_capacity(len));
        assert_eq!(rig.read(get).unwrap_err().status(), Status::Io);
    }
    let receive = pair.receiver().tag_recv(1, EXACT, Vec::with_capacity(bytes.len()));
    assert_names_it(pair.sent(pair.endpoint.tag_send(1, source.clone())).0.unwrap_err());
    assert!(pair.received(receive).0.is_err());
    let host = holding(&rig.far, HOST, &bytes);
    assert_names_it(rig.put(&rig.key(&host), 0, source.clone()).unwrap_err());
    drop(failing);
    rig.put(&key, 0, source).unwrap();
}

#[test]
fn memory_that_cannot_be_copied_is_an_error() {
    let (_alone, options) = (alone(), MapOptions::new(Access::all()).kind(GPU));
    let refused = Context::new(config("TLS=self")).unwrap().map(8, options).unwrap_err();
    assert_eq!(refused.status(), Status::Unsupported);
    assert!(refused.to_string().contains("UCX_TLS"), "{refused}");

    let rig = Rig::new("TLS=self");
    assert_eq!(rig.far.map_owned(vec![0], options).unwrap_err().status(), Status::InvalidParam);
    // A handle carries its own means of being copied, even to a context that has none.
    let (plain, source) = (Pair::new("TLS=self"), rig.source(GPU, b"device"));
    let send = plain.endpoint.tag_send(1, source);
    assert_eq!(plain.received(plain.receiver().tag_recv(1, EXACT, [0; 6])).1, *b"device");
    plain.sent(send).0.unwrap();
}
