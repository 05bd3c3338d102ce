//! Tag matching against a plain oracle: the matcher alone, and then whole workers.

use gtest::workers::{EXACT, Pair};
use gtest::{assert_same, payload};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use ucp::RecvError;
use ucp::internals::Matcher;

/// Two lists, searched from the front.
#[derive(Default)]
struct Oracle {
    posted: Vec<(u64, u64, usize)>,
    unexpected: Vec<(u64, usize)>,
}

impl Oracle {
    fn arrive(&mut self, tag: u64, message: usize) -> Option<usize> {
        let place = self.posted.iter().position(|&(wanted, mask, _)| wanted & mask == tag & mask);
        self.unexpected.extend(place.is_none().then_some((tag, message)));
        place.map(|place| self.posted.remove(place).2)
    }

    fn probe(&self, tag: u64, mask: u64) -> Option<usize> {
        self.unexpected.iter().find(|(found, _)| found & mask == tag & mask).map(|found| found.1)
    }

    fn claim(&mut self, tag: u64, mask: u64) -> Option<usize> {
        self.probe(tag, mask).inspect(|&message| self.unexpected.retain(|found| found.1 != message))
    }

    fn post(&mut self, tag: u64, mask: u64, receive: usize) -> Option<usize> {
        let message = self.claim(tag, mask);
        self.posted.extend(message.is_none().then_some((tag, mask, receive)));
        message
    }

    fn cancel(&mut self, which: Index) -> Option<(u64, u64, usize)> {
        (!self.posted.is_empty()).then(|| self.posted.remove(which.index(self.posted.len())))
    }
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Send { tag: u64, len: usize, sync: bool },
    Post { tag: u64, mask: u64 },
    Probe { tag: u64, mask: u64 },
    Claim { tag: u64, mask: u64 },
    Cancel(Index),
}

fn step(tags: u64) -> impl Strategy<Value = Step> {
    let tag = || (0..tags).prop_map(|tag| tag.rotate_right(1));
    let pattern = || {
        (tag(), prop_oneof![6 => Just(EXACT), 1 => Just(0), 1 => Just(1 << 63), 1 => any::<u64>()])
    };
    let len = prop_oneof![0..60usize, 0..MAX_LEN];
    prop_oneof![
        8 => (tag(), len, any::<bool>()).prop_map(|(tag, len, sync)| Step::Send { tag, len, sync }),
        6 => pattern().prop_map(|(tag, mask)| Step::Post { tag, mask }),
        1 => pattern().prop_map(|(tag, mask)| Step::Probe { tag, mask }),
        1 => pattern().prop_map(|(tag, mask)| Step::Claim { tag, mask }),
        1 => any::<Index>().prop_map(Step::Cancel),
    ]
}

const MAX_LEN: usize = 300_000;

proptest! {
    #![proptest_config(gtest::cases(200))]

    #[test]
    fn the_matcher_agrees_with_the_oracle(steps in prop_oneof![vec(step(4), 0..100), vec(step(300), 0..1500)]) {
        let (mut matcher, mut oracle) = (Matcher::default(), Oracle::default());
        for (id, step) in steps.into_iter().enumerate() {
            match step {
                Step::Send { tag, .. } => {
                    let receive = matcher.take_posted(tag);
                    prop_assert_eq!(receive, oracle.arrive(tag, id));
                    if receive.is_none() {
                        matcher.store(tag, id);
                    }
                }
                Step::Post { tag, mask } => {
                    let message = matcher.take_unexpected(tag, mask);
                    prop_assert_eq!(message, oracle.post(tag, mask, id));
                    if message.is_none() {
                        matcher.post(tag, mask, id);
                    }
                }
                Step::Probe { tag, mask } => prop_assert_eq!(matcher.peek_unexpected(tag, mask).copied(), oracle.probe(tag, mask)),
                Step::Claim { tag, mask } => prop_assert_eq!(matcher.take_unexpected(tag, mask), oracle.claim(tag, mask)),
                Step::Cancel(which) => {
                    if let Some((tag, mask, id)) = oracle.cancel(which) {
                        prop_assert_eq!(matcher.unpost(tag, mask, |&found| found == id), Some(id));
                    }
                }
            }
        }
        let mut left = matcher.take_all_posted();
        left.sort_unstable();
        prop_assert_eq!(left, oracle.posted.iter().map(|posted| posted.2).collect::<Vec<_>>());
    }
}

/// Sends go out in bursts, so that the protocols overtake each other if they can.
fn workers_agree_with_the_oracle(settings: &str) {
    // No step sends this tag.
    const MARKER: u64 = 0x5555_0000;
    proptest!(gtest::cases(12), |(steps in vec(step(4), 0..80))| {
        let (pair, mut oracle) = (Pair::new(settings), Oracle::default());
        let worker = pair.receiver();
        let (mut sends, mut receives, mut matches) = (Vec::new(), Vec::new(), Vec::new());
        let info_of = |id: usize| match steps[id] {
            Step::Send { tag, len, .. } => (tag, len),
            _ => unreachable!(),
        };
        let mut burst = 0;
        for (id, &step) in steps.iter().enumerate().chain([(steps.len(), &Step::Probe { tag: 0, mask: 0 })]) {
            if !matches!(step, Step::Send { .. }) && std::mem::take(&mut burst) > 0 {
                // A marker shows when the burst has arrived. It is matched like any message.
                sends.push(pair.endpoint.tag_send(MARKER, Vec::new()));
                match oracle.arrive(MARKER, usize::MAX) {
                    Some(receive) => {
                        let place = receives.iter().position(|(id, _)| *id == receive).unwrap();
                        prop_assert_eq!(pair.received(receives.remove(place).1).0.unwrap().tag, MARKER);
                    }
                    None => {
                        oracle.claim(MARKER, EXACT);
                        pair.arrived(MARKER);
                        drop(worker.tag_claim(MARKER, EXACT));
                    }
                }
            }
            match step {
                Step::Send { tag, len, sync } => {
                    let bytes = payload(id as u64, len);
                    sends.push(if sync { pair.endpoint.tag_send_sync(tag, bytes) } else { pair.endpoint.tag_send(tag, bytes) });
                    matches.extend(oracle.arrive(tag, id).map(|receive| (receive, id)));
                    burst += 1;
                }
                Step::Post { tag, mask } => {
                    receives.push((id, worker.tag_recv(tag, mask, Vec::with_capacity(MAX_LEN))));
                    matches.extend(oracle.post(tag, mask, id).map(|message| (id, message)));
                }
                Step::Probe { tag, mask } => {
                    let found = worker.tag_probe(tag, mask).map(|info| (info.tag, info.len));
                    prop_assert_eq!(found, oracle.probe(tag, mask).map(info_of));
                }
                Step::Claim { tag, mask } => {
                    let (message, expected) = (worker.tag_claim(tag, mask), oracle.claim(tag, mask));
                    prop_assert_eq!(message.is_some(), expected.is_some());
                    receives.extend(message.map(|message| (id, message.recv(Vec::with_capacity(MAX_LEN)))));
                    matches.extend(expected.map(|message| (id, message)));
                }
                Step::Cancel(which) => {
                    if let Some((.., canceled)) = oracle.cancel(which) {
                        prop_assert!(receives.iter().find(|(id, _)| *id == canceled).unwrap().1.cancel());
                    }
                }
            }
        }
        for (id, receive) in receives {
            let message = matches.iter().find(|matched| matched.0 == id).map(|matched| matched.1);
            prop_assert!(!receive.cancel() || message.is_none(), "a matched receive was canceled");
            match (pair.received(receive), message) {
                ((Ok(info), bytes), Some(message)) => {
                    prop_assert_eq!((info.tag, info.len), info_of(message));
                    assert_same(&bytes, &payload(message as u64, info.len));
                }
                ((result, _), message) => prop_assert_eq!((result, message), (Err(RecvError::Canceled), None)),
            }
        }
        prop_assert_eq!(std::iter::from_fn(|| worker.tag_claim(0, 0)).count(), oracle.unexpected.len());
        for send in sends {
            prop_assert_eq!(pair.sent(send).0, Ok(()));
        }
    });
}

gtest::for_each_variant! {
    [loopback: "TLS=self", shm: "TLS=sm", cma: "TLS=sm RNDV_SCHEME=get_zcopy RNDV_THRESH=30", tcp: "TLS=tcp"]
    [workers_agree_with_the_oracle]
}
