//! Remote keys and exported handles, of ucp and of every domain, as far as using them.
#![no_main]

use std::cell::RefCell;
use std::cmp::Ordering;

use ucp::{Access, Atomic, Endpoint, MapOptions, Mapping, Worker};
use ucr_fuzz::{begin, context, forge, forms_of, interface, resources, settle, worker};
use uct::{Allocation, Interface, Resource};

const LEN: usize = 64;

/// Mappings that peers may only read, and a peer of their owner on one transport.
struct Pair {
    mappings: [Mapping; 2],
    workers: [Worker; 2],
    endpoint: RefCell<Endpoint>,
}

/// The same for a domain, with an interface that is connected to itself.
struct Domain {
    resource: Resource,
    allocation: Allocation,
    interface: RefCell<Interface>,
}

struct World {
    pairs: [Pair; 3],
    domains: Vec<Domain>,
    /// Each with the index of the pair, or after those of the domain, that it is for.
    samples: Vec<(usize, Vec<u8>)>,
}

impl Pair {
    fn new(settings: &str) -> Self {
        let workers = [(); 2].map(|()| worker(&context(settings)));
        let (owner, options) = (workers[0].context(), MapOptions::new(Access::READ).exportable());
        let mappings = [owner.map(LEN, options), owner.map_owned(vec![0; LEN], options)];
        let endpoint = workers[1].connect(workers[0].address()).unwrap().into();
        Self { mappings: mappings.map(Result::unwrap), workers, endpoint }
    }

    fn try_key(&self, packed: &[u8]) {
        if let Ok(imported) = self.workers[1].context().import(packed) {
            assert!(imported.read(0, &mut [0]).is_err() && !imported.pack_key().is_empty());
        }
        let mut endpoint = self.endpoint.borrow_mut();
        let Ok(key) = endpoint.unpack_key(packed) else { return };
        assert_eq!(key.compare(&key), Ordering::Equal);
        for offset in [0, key.size().wrapping_sub(8)] {
            let address = key.start().wrapping_add(offset);
            key.pointer(address);
            let (put, get) =
                (endpoint.put(&key, address, [1; 8]), endpoint.get(&key, address, 8, [1; 8]));
            let atomic = endpoint.atomic_fetch(&key, address, Atomic::Or(1u32));
            let flush = endpoint.flush();
            while !(put.is_complete()
                && get.is_complete()
                && atomic.is_complete()
                && flush.is_complete())
            {
                self.workers.iter().for_each(settle);
            }
        }
        // An adapter ends the connection on which it has refused an access.
        if endpoint.error().is_some() {
            *endpoint = self.workers[1].connect(self.workers[0].address()).unwrap();
        }
        for mapping in &self.mappings {
            let mut bytes = [1; LEN];
            mapping.read(0, &mut bytes).unwrap();
            assert_eq!(bytes, [0; LEN], "a key gave a right that its mapping does not");
        }
    }
}

impl Domain {
    fn new(resource: Resource) -> Self {
        let allocation = resource.domain.allocate(LEN, Access::READ).unwrap();
        Self { interface: interface(&resource).into(), allocation, resource }
    }

    fn try_key(&self, packed: &[u8]) {
        drop(self.resource.domain.import(packed));
        let Ok(key) = self.resource.domain.unpack_key(packed) else { return };
        let mut interface = self.interface.borrow_mut();
        let address = interface.address();
        let endpoint = interface.connect(&address).unwrap();
        for offset in [0, key.size().wrapping_sub(8)] {
            let address = key.start().wrapping_add(offset);
            _ = interface.get(endpoint, &mut [0; 8], &key, address);
            _ = interface.put(endpoint, &[1; 8], &key, address);
        }
        interface.close(endpoint);
        while interface.arm().is_err() | (interface.progress(|_| {}) > 0) {}
        let mut bytes = [1; LEN];
        self.allocation.read(0, &mut bytes).unwrap();
        assert_eq!(bytes, [0; LEN], "a key gave a right that its region does not");
    }
}

impl World {
    fn new() -> Self {
        let pairs = ["TLS=self,sm", "TLS=tcp", "TLS=rc"].map(Pair::new);
        let domains: Vec<_> = resources("TLS=self,sm,tcp").into_iter().map(Domain::new).collect();
        let mut samples = Vec::new();
        for (index, pair) in pairs.iter().enumerate() {
            samples.extend(pair.mappings.iter().map(|mapping| (index, mapping.pack_key())));
            samples.extend(pair.mappings[0].export().map(|handle| (index, handle)));
        }
        let keys = domains.iter().map(|domain| domain.allocation.region().pack_key());
        samples.extend((pairs.len()..).zip(keys));
        Self { pairs, domains, samples }
    }
}

thread_local!(static WORLD: &'static World = Box::leak(Box::new(World::new())));

fn seeds() -> Vec<Vec<u8>> {
    let samples = WORLD.with(|world| world.samples.iter().map(|(_, sample)| &sample[..]));
    let seeds = |(index, sample)| forms_of(sample).map(|form| [vec![index as u8], form].concat());
    samples.enumerate().flat_map(seeds).collect()
}

libfuzzer_sys::fuzz_target!(init: begin(seeds), |input: &[u8]| WORLD.with(|world| {
    let Some((&choice, input)) = input.split_first() else { return };
    let (index, sample) = &world.samples[usize::from(choice) % world.samples.len()];
    let packed = forge(input, sample);
    match world.pairs.get(*index) {
        Some(pair) => pair.try_key(&packed),
        None => world.domains[index - world.pairs.len()].try_key(&packed),
    }
}));
