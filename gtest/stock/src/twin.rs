//! Does on ucr what twin.c does on stock UCX. That file describes the arguments.
#![allow(unsafe_code)]

use std::hint::black_box;
use std::io::Write;
use std::sync::Arc;

use ucs::Status;
use ucs::config::Settings;
use uct::{Access, Atomic, AtomicOp, Endpoint, Event, Interface, InterfaceParams, IoVec};
use uct::{MemoryDomain, Region, RegisterParams, RemoteKey, Segments, Started, Width};

const ARENA: u64 = 0x20_1234_0000;
const ARENA_LENGTH: usize = 1 << 20;
const AM_ID: u8 = 3;

fn in_arena(offset: usize, len: usize) -> IoVec {
    assert!(offset + len <= ARENA_LENGTH);
    IoVec { base: (ARENA as usize + offset) as *mut u8, len }
}

fn mark(name: &str) {
    let log = std::fs::File::options().append(true).open(std::env::var("MLX5_MODEL_LOG").unwrap());
    log.unwrap().write_all(format!("MARK {name}\n").as_bytes()).unwrap();
}

fn register(domain: &Arc<dyn MemoryDomain>, words: &[&str]) {
    let memory = in_arena(words[0].parse().unwrap(), words[1].parse().unwrap());
    let mut params = RegisterParams::from(Access::READ | Access::WRITE);
    params.access.set(Access::ATOMIC, words.contains(&"atomic"));
    params.symmetric = words.contains(&"symmetric");
    params.exportable = words.contains(&"export");
    mark("register");
    // SAFETY: the arena stays mapped, and nothing else uses it.
    let region = unsafe { domain.register(memory, params) }.unwrap();
    if words.contains(&"revocable") {
        region.pack_revocable_key().unwrap();
    } else if params.exportable {
        region.export().unwrap();
    } else {
        drop(region.pack_key());
    }
    mark("end");
}

struct Pair {
    near: Interface,
    far: Interface,
    endpoint: Endpoint,
    key: RemoteKey,
    region: Region,
}

/// The adapter reads its doorbells before it answers any call.
fn let_adapter_run() {
    // SAFETY: the model exports this function with this signature.
    unsafe {
        let hold = libc::dlsym(libc::RTLD_DEFAULT, c"mlx5_model_hold".as_ptr());
        std::mem::transmute::<*mut libc::c_void, Option<extern "C" fn(i32)>>(hold).unwrap()(0);
    }
}

impl Pair {
    fn connect(domain: &Arc<dyn MemoryDomain>) -> Self {
        let device = domain.devices().into_iter().find(|it| it.transport == "rc_mlx5").unwrap();
        let open = |()| domain.open_interface(&device, &InterfaceParams::default()).unwrap();
        let [mut near, far] = [(); 2].map(open);
        let endpoint = near.connect(&far.address()).unwrap();
        let params = Access::all().into();
        // SAFETY: the arena stays mapped, and nothing else uses it.
        let region = unsafe { domain.register(in_arena(0, ARENA_LENGTH), params) }.unwrap();
        let key = domain.unpack_key(&region.pack_key()).unwrap();
        let mut pair = Self { near, far, endpoint, key, region };
        let mut arrived = false;
        while pair.near.am_short(endpoint, AM_ID, 0, &[]) == Err(Status::NoResource) {
            pair.settle();
        }
        while !arrived {
            pair.near.progress(|_| {});
            pair.far.progress(|event| arrived |= matches!(event, Event::Message { .. }));
        }
        pair.settle();
        pair
    }

    fn settle(&mut self) {
        let check = |event: Event| assert!(!matches!(event, Event::Closed { .. }), "{event:?}");
        let mut busy = true;
        while busy {
            let_adapter_run();
            busy = self.near.progress(check) + self.far.progress(check) > 0;
        }
        let_adapter_run();
    }

    fn step(
        &mut self,
        name: &str,
        start: impl FnOnce(&mut Interface, &RemoteKey) -> Result<Started, Status>,
    ) {
        mark(name);
        let _ticket = start(&mut self.near, &self.key).expect(name);
        self.settle();
    }

    fn post(mut self) {
        let (to, remote) = (self.endpoint, ARENA + 0x100);
        let (ranges, keys) = ([in_arena(0x8000, 10_000)], [self.region.local_key()]);
        let local = Segments::registered(&ranges, &keys);
        let pack = |room: &mut [u8]| {
            room[..1000].fill(0);
            1000
        };
        self.step("am_short", |it, _| it.am_short(to, AM_ID, 0x1122_3344_5566_7788, b"abcdefgh"));
        self.step("am_bcopy", |it, _| it.am_bcopy(to, AM_ID, 1000, pack));
        self.step("put_short", |it, key| it.put(to, b"abcdefgh", key, remote));
        self.step("put_bcopy", |it, key| it.put(to, &[0; 1000], key, remote));
        // SAFETY: the arena stays mapped, and the step waits for the operation.
        self.step("put_zcopy", |it, key| unsafe { it.put_zcopy(to, local, key, remote) });
        self.step("get_bcopy", |it, key| it.get(to, &mut [0; 8], key, remote));
        // SAFETY: as above.
        self.step("get_zcopy", |it, key| unsafe { it.get_zcopy(to, local, key, remote) });
        let add = Atomic { op: AtomicOp::Add, width: Width::U64, operand: 5 };
        self.step("add64", |it, key| it.atomic_post(to, add, key, remote));
        for (name, op) in [
            ("fadd", AtomicOp::Add),
            ("and", AtomicOp::And),
            ("or", AtomicOp::Or),
            ("xor", AtomicOp::Xor),
            ("swap", AtomicOp::Swap),
            ("cswap", AtomicOp::CompareSwap { expected: 6 }),
        ] {
            for width in [Width::U64, Width::U32] {
                let (name, atomic) =
                    (format!("{name}{}", 8 * width as u8), Atomic { op, width, ..add });
                self.step(&name, |it, key| it.atomic_fetch(to, atomic, key, remote, &mut 0));
            }
        }
        mark("end");
    }

    fn count(mut self, rounds: u32) {
        let mut arrivals = 0;
        for round in 1..=rounds {
            // As in the C twin, the callee knows neither the length nor the address.
            let (data, address) = black_box((&b"abcdefgh"[..], ARENA));
            assert!(measured_put(&mut self.near, self.endpoint, data, &self.key, address));
            assert!(measured_am(&mut self.near, self.endpoint, data));
            let_adapter_run();
            measured_service(&mut self.far);
            measured_poll(&mut self.far, &mut arrivals);
            assert_eq!(arrivals, round);
            self.settle();
        }
    }
}

#[inline(never)]
#[unsafe(no_mangle)]
fn measured_put(
    near: &mut Interface,
    to: Endpoint,
    data: &[u8],
    key: &RemoteKey,
    address: u64,
) -> bool {
    near.put(to, data, key, address).is_ok()
}

#[inline(never)]
#[unsafe(no_mangle)]
fn measured_am(near: &mut Interface, to: Endpoint, data: &[u8]) -> bool {
    near.am_short(to, AM_ID, 1, data).is_ok()
}

#[inline(never)]
#[unsafe(no_mangle)]
fn measured_poll(far: &mut Interface, arrivals: &mut u32) {
    let mut take = |id, data: &[u8]| {
        if id == AM_ID {
            black_box(data);
            *arrivals += 1;
        }
        true
    };
    if far.skim(|_, id, data| take(id, data)) {
        while let Some(event) = far.poll() {
            if let Event::Message { id, data, .. } = event {
                take(id, data);
            }
        }
    }
}

/// What a progress call adds when some microseconds have passed since it last did this.
#[inline(never)]
#[unsafe(no_mangle)]
fn measured_service(far: &mut Interface) {
    far.service(std::time::Instant::now());
}

fn main() {
    let (rights, flags) = (
        libc::PROT_READ | libc::PROT_WRITE,
        libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE,
    );
    // SAFETY: the mapping replaces nothing.
    let arena = unsafe { libc::mmap(ARENA as *mut _, ARENA_LENGTH, rights, flags, -1, 0) };
    assert_eq!(arena as u64, ARENA);
    let config = uct::Config::from_env().unwrap();
    let components = uct::components(&config);
    let domains = components
        .iter()
        .filter(|it| it.transports().contains(&"rc_verbs"))
        .flat_map(|it| it.open().unwrap());
    let [domain] = &domains.collect::<Vec<_>>()[..] else { panic!("the model has one adapter") };
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["register", ref words @ ..] if words.len() >= 2 => register(domain, words),
        ["post"] => Pair::connect(domain).post(),
        ["count", rounds] => Pair::connect(domain).count(rounds.parse().unwrap()),
        _ => panic!("bad arguments"),
    }
}
