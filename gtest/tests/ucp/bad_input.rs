//! Malformed addresses, and messages that no worker would send, sent through a bare interface.

use gtest::interfaces::Side;
use gtest::workers::{EXACT, worker};
use gtest::{payload, until};
use proptest::collection::vec;
use proptest::prelude::*;
use ucp::internals::ADDRESS_FORMAT;
use ucp::internals::wire::*;
use ucp::{Address, RecvError, Slice, Status, Worker};
use ucs::codec::{Field, append_string, take_string};
use ucs::envelope::Format;
use uct::{Access, Endpoint};

/// The bytes before the interfaces in an address, and between the names and address of each.
const IDENTITY: usize = 40;
const TRAITS: usize = 9;

type Raw = (u8, Vec<u8>);

fn raw<H: Header>(header: H, tail: &[u8]) -> Raw {
    let mut bytes = Vec::new();
    header.append_to(&mut bytes);
    (H::ID, [&bytes, tail].concat())
}

/// A worker, and a bare TCP interface that is connected to it.
struct Rogue {
    victim: Worker,
    side: Side,
    endpoint: Endpoint,
}

impl Rogue {
    fn new() -> Self {
        Self::with("")
    }

    fn with(settings: &str) -> Self {
        let victim = worker(&format!("TLS=all {settings}"));
        let mut side = Side::open(&format!("TLS=tcp {settings}"), false);
        let mut entries = &ADDRESS_FORMAT.open(victim.address().as_bytes()).unwrap()[IDENTITY..];
        let next = || {
            let (transport, _device) = (take_string(&mut entries)?, take_string(&mut entries)?);
            entries.split_off(..TRAITS)?;
            Some((transport, take_string(&mut entries)?))
        };
        let (_, address) = std::iter::from_fn(next).find(|(name, _)| name == b"tcp").unwrap();
        let endpoint = side.interface.connect(address).unwrap();
        Self { victim, side, endpoint }
    }

    fn send(&mut self, (id, bytes): &Raw) {
        let _ = self.side.interface.am_bcopy(self.endpoint, *id, bytes.len(), |frame| {
            frame.copy_from_slice(bytes);
            frame.len()
        });
    }

    fn until(&mut self, what: &str, mut done: impl FnMut(&Self) -> bool) {
        until(what, || self.victim.progress() + self.side.progress() == 0 && done(self));
    }

    /// The worker's next message.
    fn answer(&mut self) -> Frame {
        self.until("an answer", |rogue| !rogue.side.seen.messages.is_empty());
        let (_, id, data) = self.side.seen.messages.remove(0);
        Frame::parse(id, &data).unwrap().0
    }

    fn assert_victim_works(&self) {
        let endpoint = self.victim.connect(self.victim.address()).unwrap();
        let receive = self.victim.tag_recv(u64::MAX - 7, EXACT, [0; 5]);
        assert!(endpoint.tag_send_sync(u64::MAX - 7, "still").wait_for(gtest::DEADLINE));
        assert_eq!(&receive.wait().1, b"still");
    }
}

#[test]
fn a_malformed_message_fails_its_link_with_the_cause() {
    type Messages = fn(u64) -> Vec<Raw>;
    let cases: [(Messages, &str); 11] = [
        (|_| vec![(200, vec![0])], "no known kind"),
        (|_| vec![(Eager::ID, vec![0; 7])], "shorter than its header"),
        (|_| vec![raw(EagerMore { offset: 0 }, &[0])], "out of sequence"),
        (|_| vec![raw(EagerFirst { tag: 5, len: 3 }, &[0; 4])], "past the length"),
        (|_| vec![raw(EagerFirst { tag: 5, len: 1 << 20 }, &[0]); 2], "out of sequence"),
        (|_| vec![raw(EagerFirst { tag: 5, len: u64::MAX }, &[0])], "beyond its credit"),
        (|_| vec![raw(Announce { tag: 5, sender: 1, len: 1 }, &[1, 2, 3])], "offer"),
        (|_| vec![raw(Ack { sender: 1 << 40 }, &[])], "does not exist"),
        (|receiver| vec![raw(Ack { sender: receiver }, &[])], "no send"),
        (
            |receiver| vec![raw(Pull { sender: receiver, receiver, len: 1, rails: 0 }, &[])],
            "not announced",
        ),
        (|receiver| vec![raw(Data { receiver }, &[0; 101])], "not asked for"),
    ];
    for (messages, words) in cases {
        let mut rogue = Rogue::new();
        // A receive in mid-transfer shows the link's error.
        let receive = rogue.victim.tag_recv(1, EXACT, Vec::with_capacity(100));
        rogue.send(&raw(Announce { tag: 1, sender: 77, len: 100 }, &[]));
        let Frame::Pull(Pull { sender: 77, receiver, len: 100, .. }) = rogue.answer() else {
            panic!("no pull")
        };
        messages(receiver).iter().for_each(|message| rogue.send(message));
        rogue.until("the link to close", |rogue| !rogue.side.seen.closed.is_empty());
        let (Err(RecvError::Failed(error)), _) = receive.wait() else {
            panic!("{words}: no failure")
        };
        assert!(
            error.to_string().contains("malformed message") && error.to_string().contains(words),
            "{error}"
        );
        rogue.assert_victim_works();
    }
}

#[test]
fn a_peer_that_reads_no_answers_cannot_have_them_pile_up() {
    let announce = raw(Announce { tag: 5, sender: 1, len: 1 }, &[]);
    let cases = [
        (vec![announce.clone(), raw(Cancel { tag: 5, sender: 1 }, &[])], "beyond its credit"),
        (vec![raw(Announce { tag: 6, sender: 1, len: 1 }, &[])], "beyond its credit"),
        (vec![raw(AmAnnounce { word: 0, pair: 0, sender: 1, len: 1 }, &[])], "beyond its credit"),
        (vec![raw(Open { pair: 1 << 63 }, &[])], "too many answers"),
    ];
    for (messages, words) in cases {
        let mut rogue = Rogue::with("TCP_SNDBUF=8k TCP_RCVBUF=8k TCP_LINGER=0");
        rogue.victim.set_am_handler(0, drop);
        let receive = rogue.victim.tag_recv(1, EXACT, Vec::with_capacity(100));
        let address = rogue.victim.address().clone();
        rogue.send(&raw(Hello { interface: 0, rail: 0, left: 0 }, address.as_bytes()));
        rogue.send(&raw(Announce { tag: 1, sender: 77, len: 100 }, &[]));
        rogue.answer();
        until("the link to fail", || {
            messages.iter().for_each(|message| rogue.send(message));
            let _ = rogue.side.interface.flush(rogue.endpoint);
            rogue.victim.progress();
            while rogue.victim.tag_claim(6, EXACT).is_some() {}
            receive.is_complete()
        });
        let error = receive.wait().0.unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
        rogue.assert_victim_works();
    }
}

#[test]
fn an_offer_from_the_network_cannot_select_a_local_transport() {
    let (mut rogue, local) = (Rogue::new(), Side::open("TLS=cma", false));
    let memory = local.domain.allocate(100, Access::READ).unwrap();
    let (key, address) = (memory.region().pack_key(), memory.region().memory().base as u64);
    let mut card = Vec::new();
    ADDRESS_FORMAT.seal(&mut card, |out| {
        out.extend([0; IDENTITY]);
        for (domain, name, side) in [(0, "tcp", &rogue.side), (1, "cma", &local)] {
            [name, "device"].iter().for_each(|name| append_string(out, name.as_bytes()));
            out.extend([domain, 0, 0, 0, 0, 1, 0, 0, 0]);
            append_string(out, &side.interface.address());
        }
    });
    rogue.send(&raw(Hello { interface: 0, rail: 0, left: 0 }, &card));
    let mut offer = Vec::new();
    Offer { domain: 1, lasting: false, address, key: &key }.append_to(&mut offer);
    let _receive = rogue.victim.tag_recv(1, EXACT, Vec::with_capacity(100));
    rogue.send(&raw(Announce { tag: 1, sender: 77, len: 100 }, &offer));
    assert!(matches!(rogue.answer(), Frame::Pull(_)));
}

#[test]
fn a_damaged_address_is_refused_with_the_cause() {
    let worker = worker("TLS=all");
    let good = worker.address().as_bytes();
    for at in 0..good.len() {
        let mut flipped = good.to_vec();
        flipped[at] ^= 1 << (at % 8);
        for bad in [&good[..at], &flipped] {
            let error = Address::from_bytes(bad).unwrap_err();
            assert!(error.to_string().starts_with("malformed worker address: "), "{error}");
        }
    }
    let mut later = Vec::new();
    Format { version: 2, ..ADDRESS_FORMAT }.seal(&mut later, |out| out.push(0));
    assert!(Address::from_bytes(&later).unwrap_err().to_string().contains("format version 2"));
}

#[test]
fn a_worker_that_is_gone_is_unreachable_on_every_transport() {
    let address = worker("TLS=all").address().clone();
    let error = worker("TLS=all").connect(&address).unwrap_err();
    assert_eq!(error.status(), Status::Unreachable);
    assert!(
        ["shm/memory", "has exited", "tcp/lo", "refused"]
            .iter()
            .all(|w| error.to_string().contains(w)),
        "{error}"
    );
}

/// Small numbers, the names that a fresh worker gives its first requests, and anything at all.
fn field() -> impl Strategy<Value = u64> {
    prop_oneof![3 => 0..4u64, 2 => 0..130u64, 3 => (0..3u64).prop_map(|index| 1 << 32 | index), 1 => any::<u64>(), 1 => Just(u64::MAX)]
}

proptest! {
    #![proptest_config(gtest::cases(300))]

    #[test]
    fn arbitrary_messages_stay_inside_their_buffers(messages in vec((0..31u8, vec(field(), 1..8), 0..130usize), 0..10)) {
        let mut rogue = Rogue::new();
        let post = |tag| rogue.victim.tag_recv(tag, EXACT, Slice::new(vec![0xee; 96], 16..80).unwrap());
        let receives = [0, 1, 2].map(post);
        for (id, fields, len) in messages {
            let header = fields.iter().flat_map(|field| field.to_le_bytes());
            rogue.send(&(id, header.chain(payload(0, len.saturating_sub(30))).collect()));
            rogue.side.progress();
        }
        rogue.side.interface.close(rogue.endpoint);
        gtest::for_a_while(std::time::Duration::from_micros(600), || _ = rogue.victim.progress());
        for receive in receives {
            receive.cancel();
            prop_assert!(receive.wait_for(gtest::DEADLINE));
            let bytes = receive.wait().1.into_inner();
            prop_assert!(bytes[..16].iter().chain(&bytes[80..]).all(|&byte| byte == 0xee));
        }
        rogue.assert_victim_works();
    }

    #[test]
    fn an_address_with_sound_checksums_and_any_contents_is_refused(body in vec(prop_oneof![0..4u8, any::<u8>()], 0..80)) {
        let mut packed = Vec::new();
        ADDRESS_FORMAT.seal(&mut packed, |out| out.extend(&body));
        prop_assert!(Address::from_bytes(&packed).and_then(|address| worker("TLS=all").connect(&address)).is_err());
    }

    #[test]
    fn headers_and_offers_survive_the_wire(fields: [u64; 3], lasting: bool, key in vec(any::<u8>(), 0..90)) {
        let [a, b, c] = fields;
        let offer = Offer { domain: b as u8, lasting, address: a, key: &key };
        let mut tail = Vec::new();
        offer.append_to(&mut tail);
        prop_assert_eq!(Offer::take(&mut &tail[..]), Some(offer));
        prop_assert!((1..tail.len()).all(|len| !Offer::is_list(&tail[..len])));
        macro_rules! check {
            ($($name:ident { $($field:ident: $value:expr),* })*) => {$(
                let (id, bytes) = raw($name { $($field: $value),* }, &tail);
                prop_assert_eq!(Frame::parse(id, &bytes), Some((Frame::$name($name { $($field: $value),* }), &tail[..])));
                prop_assert_eq!(Frame::parse(id, &bytes[..$name::SIZE - 1]), None);
            )*};
        }
        check! {
            Eager { tag: a } EagerSync { tag: a, sender: b } EagerFirst { tag: a, len: b } EagerMore { offset: a }
            Announce { tag: a, sender: b, len: c } Pull { sender: a, receiver: b, len: c, rails: a }
            Data { receiver: a } Ack { sender: a } Release { reserved: a }
        }
    }
}
