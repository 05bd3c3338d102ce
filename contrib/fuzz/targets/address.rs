//! Worker addresses and those of every transport, as far as connecting to them.
#![no_main]

use ucp::{Address, Context, Worker};
use ucr_fuzz::{begin, context, envelopes, forge, forms_of, interface, resources, settle, worker};
use uct::{Interface, Resource};

/// Whom the samples name, and who connects to them.
struct World {
    named: Worker,
    contexts: [Context; 2],
    resources: Vec<Resource>,
    interfaces: Vec<Interface>,
}

thread_local!(static WORLD: &'static World = Box::leak(Box::new({
    let resources = resources("");
    World {
        named: worker(&context("")),
        contexts: ["TLS=self,sm,tcp", "TLS=tcp"].map(context),
        interfaces: resources.iter().map(interface).collect(),
        resources,
    }
})));

impl World {
    /// The worker's address, and then that of each of its interfaces.
    fn samples(&self) -> Vec<&[u8]> {
        let packed = self.named.address().as_bytes();
        envelopes(packed).into_iter().map(|range| &packed[range]).collect()
    }

    fn connect_worker(&self, context: &Context, packed: &[u8]) {
        let address = match Address::from_bytes(packed) {
            Ok(address) => address,
            Err(error) => return assert!(error.to_string().contains("worker address")),
        };
        assert!(packed.starts_with(address.as_bytes()) && !format!("{address:?}").is_empty());
        let worker = worker(context);
        if let Ok(endpoint) = worker.connect(&address) {
            let sends = [8, 5000].map(|len| endpoint.tag_send(1, vec![0; len]));
            [&worker, &self.named, &worker].into_iter().for_each(settle);
            endpoint.describe();
            drop(worker);
            assert!(sends.iter().all(|send| send.is_complete()));
        }
        self.forget_visitors();
    }

    fn connect_interfaces(&self, packed: &[u8]) {
        for (resource, judge) in self.resources.iter().zip(&self.interfaces) {
            if judge.reach(packed).is_ok() {
                let mut interface = interface(resource);
                if let Ok(endpoint) = interface.connect(packed) {
                    _ = interface.am_short(endpoint, 0, 0, &[]);
                    interface.progress(|_| {});
                }
                drop(interface);
                self.forget_visitors();
            }
        }
    }

    fn forget_visitors(&self) {
        settle(&self.named);
        while self.named.tag_claim(0, 0).is_some() {}
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let samples = WORLD.with(|world| world.samples()).into_iter().enumerate();
    let seeds = |(index, sample)| forms_of(sample).map(|form| [vec![index as u8], form].concat());
    samples.flat_map(seeds).collect()
}

libfuzzer_sys::fuzz_target!(init: begin(seeds), |input: &[u8]| WORLD.with(|world| {
    let (Some((&choice, input)), samples) = (input.split_first(), world.samples()) else { return };
    let index = usize::from(choice & 15) % samples.len();
    let packed = forge(input, samples[index]);
    match index {
        0 => world.connect_worker(&world.contexts[usize::from(choice >> 7)], &packed),
        _ => world.connect_interfaces(&packed),
    }
}));
