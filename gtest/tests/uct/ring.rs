//! The shared-memory ring against a queue, with payloads that look like headers.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};

use proptest::collection::vec;
use proptest::prelude::*;
use uct::internals::ring::{Consumer, Fetched, Offered, Plain, Producer, RingMemory, footprint};

const CAPACITY: usize = 8192;
const SMALLEST_WINDOW: usize = 512;

/// The records' words, then the tail.
#[derive(Clone)]
struct Words(Rc<[AtomicU64]>);

impl Words {
    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset + len <= CAPACITY, "the ring went outside its memory");
        self.0.as_ptr().cast::<u8>().cast_mut().wrapping_add(offset)
    }
}

impl RingMemory for Words {
    type Word = AtomicU64;

    fn capacity(&self) -> usize {
        CAPACITY
    }

    fn tail(&self) -> &AtomicU64 {
        &self.0[CAPACITY / 8]
    }

    unsafe fn header(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(64) && offset < CAPACITY);
        &self.0[offset / 8]
    }

    unsafe fn payload(&self, offset: usize, len: usize) -> &[u8] {
        // SAFETY: it is inside the words, and this one thread holds no other reference.
        unsafe { std::slice::from_raw_parts(self.at(offset, len), len) }
    }

    unsafe fn payload_mut(&mut self, offset: usize, len: usize) -> &mut [u8] {
        // SAFETY: as above, and atomics may be written through a shared pointer.
        unsafe { std::slice::from_raw_parts_mut(self.at(offset, len), len) }
    }
}

/// The records in `bytes`, which begin a ring, and the bytes of a ring to which they are pushed.
pub(crate) fn reread(bytes: &[u8]) -> (String, Vec<u8>) {
    let (mut read, mut written, mut values) = (Ring::new(), Ring::new(), Vec::new());
    written.producer.set_window(CAPACITY);
    // SAFETY: nothing else uses the ring meanwhile.
    unsafe { read.consumer.memory().clone().payload_mut(0, bytes.len()).copy_from_slice(bytes) };
    while let Fetched::Record { id, data, publish } = read.consumer.fetch() {
        values.push(format!("{id:x} \"{}\" {publish}", data.escape_ascii()));
        assert!(written.producer.make_room(data.len()));
        written.producer.push(id, data.len(), |room| {
            room.copy_from_slice(data);
            data.len()
        });
    }
    // SAFETY: as above.
    (values.join(", "), unsafe { written.consumer.memory().payload(0, bytes.len()) }.to_vec())
}

struct Ring {
    producer: Producer<Words>,
    consumer: Consumer<Words>,
    model: VecDeque<(u8, Vec<u8>)>,
}

impl Ring {
    fn new() -> Self {
        let words = Words((0..=CAPACITY / 8).map(|_| AtomicU64::new(0)).collect());
        Self {
            producer: Producer::new(words.clone(), SMALLEST_WINDOW),
            consumer: Consumer::new(words),
            model: VecDeque::new(),
        }
    }

    /// Pushes `len` of `room` bytes, each word of which is a valid header of a coming lap.
    fn push(&mut self, id: u8, len: usize, room: usize) -> bool {
        self.producer.set_window(self.producer.window().max(footprint(room)));
        if !self.producer.fits(room) && !self.producer.make_room(room) {
            return false;
        }
        let stamp =
            (self.producer.position() / CAPACITY as u64 + 1 + u64::from(id % 2)) % 0xffff + 1;
        let bytes: Vec<u8> =
            (stamp << 48 | u64::from(id)).to_le_bytes().into_iter().cycle().take(room).collect();
        self.producer.push(id, room, |place| {
            place.copy_from_slice(&bytes);
            len
        });
        self.model.push_back((id, bytes[..len].to_vec()));
        true
    }

    fn push_plain(&mut self, id: u8, len: usize) -> bool {
        let bytes = gtest::payload(id.into(), 8 + len);
        let pushed = self
            .producer
            .push_plain(id, u64::from_le_bytes(bytes[..8].try_into().unwrap()), &bytes[8..])
            .is_some();
        self.model.extend(pushed.then_some((id, bytes)));
        pushed
    }

    /// Takes one record, and says whether there was one.
    fn pop(&mut self, by_offer: bool) -> bool {
        let mut found = None;
        if by_offer {
            let id = self.consumer.next_id();
            let mut take = |plain: Plain<'_>| {
                found = Some((id, [&plain.word.to_le_bytes(), plain.bytes()].concat()));
            };
            match self.model.len() % 3 {
                0 => {
                    _ = self.consumer.offer_plain(id, 1, |plain| {
                        take(plain);
                        true
                    })
                }
                1 => {
                    _ = self.consumer.take_plain(id, |plain| {
                        take(plain);
                        Some(())
                    })
                }
                _ => {}
            }
        }
        let mut publish = by_offer
            && found.is_none()
            && Offered::Taken { publish: true }
                == self.consumer.offer(|id, data| found.replace((id, data.to_vec())).is_none());
        while found.is_none() {
            match self.consumer.fetch() {
                Fetched::Empty => break,
                Fetched::Wrapped => self.consumer.publish(),
                Fetched::Corrupt => panic!("a sound ring was found corrupt"),
                Fetched::Record { id, data, publish: asked } => {
                    (found, publish) = (Some((id, data.to_vec())), asked)
                }
            }
        }
        assert_eq!(found, self.model.pop_front());
        if publish {
            self.consumer.publish();
        }
        found.is_some()
    }
}

#[derive(Clone, Debug)]
enum Step {
    Push { id: u8, len: usize, spare: usize },
    PushPlain { id: u8, len: usize, count: usize },
    Pop { count: usize, by_offer: bool },
    Widen(usize),
    Rewind,
}

fn step() -> impl Strategy<Value = Step> {
    let len = prop_oneof![3 => 0..130usize, 1 => 0..2000usize];
    let spare = prop_oneof![3 => Just(0), 1 => 0..300usize];
    prop_oneof![
        8 => (any::<u8>(), len, spare).prop_map(|(id, len, spare)| Step::Push { id, len, spare }),
        4 => (any::<u8>(), 0..56usize, 1..80usize).prop_map(|(id, len, count)| Step::PushPlain { id, len, count }),
        6 => (1..40usize, any::<bool>()).prop_map(|(count, by_offer)| Step::Pop { count, by_offer }),
        1 => (1..64usize).prop_map(Step::Widen),
        1 => Just(Step::Rewind),
    ]
}

proptest! {
    #![proptest_config(gtest::cases(400))]

    #[test]
    fn a_ring_is_a_queue_and_an_emptied_one_has_room(steps in vec(step(), 0..300)) {
        let mut ring = Ring::new();
        for step in steps {
            match step {
                Step::Push { id, len, spare } if !ring.push(id, len, len + spare) && id % 4 == 0 => {
                    while ring.pop(false) {}
                    prop_assert!(ring.push(id, len, len + spare), "the sender would wait for ever");
                }
                Step::Push { .. } => {}
                Step::PushPlain { id, len, count } => _ = (0..count).all(|_| ring.push_plain(id, len)),
                Step::Pop { count, by_offer } => _ = (0..count).all(|_| ring.pop(by_offer)),
                Step::Widen(lines) => ring.producer.set_window(ring.producer.window() + 64 * lines),
                Step::Rewind => {
                    ring.producer.wrap();
                    ring.producer.set_window(SMALLEST_WINDOW);
                }
            }
        }
        while ring.pop(true) {}
    }
}

#[test]
fn a_header_left_alone_until_its_stamp_recurs_is_not_taken_for_new() {
    let mut ring = Ring::new();
    let lap = |ring: &mut Ring, records| {
        for _ in 0..records {
            assert!(ring.push(0, 8, 8) && ring.pop(false) && !ring.pop(false));
        }
        ring.producer.wrap();
        assert!(!ring.pop(false));
    };
    lap(&mut ring, 6);
    (1..0xffff).for_each(|_| lap(&mut ring, 1));
    lap(&mut ring, 6);
}

#[test]
fn a_length_past_the_end_of_the_ring_is_corrupt() {
    let mut ring = Ring::new();
    ring.consumer.memory().0[0].store(1 << 48 | CAPACITY as u64, Ordering::Relaxed);
    assert_eq!(ring.consumer.offer(|_, _| unreachable!()), Offered::Left);
    assert!(matches!(ring.consumer.fetch(), Fetched::Corrupt));
}
