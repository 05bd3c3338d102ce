//! The product's own ring and wake-up code, run by loom under every interleaving and every weak
//! memory order that it models.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use loom::thread;
use uct::internals::ring::{Consumer, Fetched, LINE, Producer, RingMemory};
use uct::internals::signal::{Doorbell, Word, set_polled};

const LINES: usize = 4;

#[derive(Default)]
struct Modelled(AtomicU64);

impl Word for Modelled {
    fn load(&self, order: Ordering) -> u64 {
        self.0.load(order)
    }

    fn store(&self, value: u64, order: Ordering) {
        self.0.store(value, order);
    }

    fn swap(&self, value: u64, order: Ordering) -> u64 {
        self.0.swap(value, order)
    }

    fn fetch_or(&self, value: u64, order: Ordering) -> u64 {
        self.0.fetch_or(value, order)
    }

    fn fence(order: Ordering) {
        loom::sync::atomic::fence(order);
    }
}

#[derive(Default)]
struct Shared {
    headers: [Modelled; LINES],
    /// Stands for each line's payload, so that loom reports a race on it.
    lines: [UnsafeCell<()>; LINES],
    bytes: std::cell::UnsafeCell<[[u64; 8]; LINES]>,
    tail: Modelled,
    polled: Modelled,
    waiting: Modelled,
}

// SAFETY: loom runs one thread at a time, and reports what would have been a race.
unsafe impl Sync for Shared {}

#[derive(Clone, Default)]
struct Memory(Arc<Shared>);

impl Memory {
    fn lines_of(offset: usize, len: usize) -> std::ops::Range<usize> {
        offset / LINE..(offset + len).div_ceil(LINE)
    }
}

impl RingMemory for Memory {
    type Word = Modelled;

    fn capacity(&self) -> usize {
        LINES * LINE
    }

    fn tail(&self) -> &Modelled {
        &self.0.tail
    }

    unsafe fn header(&self, offset: usize) -> &Modelled {
        &self.0.headers[offset / LINE]
    }

    unsafe fn payload(&self, offset: usize, len: usize) -> &[u8] {
        Self::lines_of(offset, len).for_each(|line| self.0.lines[line].with(|_| ()));
        // SAFETY: the lines were just indexed, so the range is inside.
        unsafe { std::slice::from_raw_parts(self.0.bytes.get().cast::<u8>().add(offset), len) }
    }

    unsafe fn payload_mut(&mut self, offset: usize, len: usize) -> &mut [u8] {
        Self::lines_of(offset, len).for_each(|line| self.0.lines[line].with_mut(|_| ()));
        // Payload covers the first word of later lines. Make it look like a header of lap two.
        Self::lines_of(offset, len)
            .skip(1)
            .for_each(|line| self.0.headers[line].store(2 << 48, Ordering::Relaxed));
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.0.bytes.get().cast::<u8>().add(offset), len) }
    }
}

#[derive(Default)]
struct Bell {
    armed: Modelled,
    rung: Modelled,
    bits: [Modelled; 1],
}

impl Bell {
    fn get(&self, may_sleep: bool) -> Doorbell<'_, Modelled> {
        Doorbell { may_sleep, armed: &self.armed, rung: &self.rung, bits: &self.bits }
    }
}

fn model(test: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    builder.check(test);
}

fn ring() -> (Producer<Memory>, Consumer<Memory>) {
    let memory = Memory::default();
    (Producer::new(memory.clone(), LINES * LINE), Consumer::new(memory))
}

fn try_push(producer: &mut Producer<Memory>, id: u8, len: usize) -> bool {
    let fits = producer.fits(len) || producer.make_room(len);
    if fits {
        producer.push(id, len, |place| {
            place.fill(id);
            len
        });
    }
    fits
}

fn try_pop(consumer: &mut Consumer<Memory>) -> Option<(u8, Vec<u8>)> {
    let (record, publish) = match consumer.fetch() {
        Fetched::Empty => (None, false),
        Fetched::Wrapped => (None, true),
        Fetched::Record { id, data, publish } => (Some((id, data.to_vec())), publish),
        Fetched::Corrupt => panic!("a sound ring was found corrupt"),
    };
    if publish {
        consumer.publish();
    }
    record
}

#[test]
fn records_cross_a_wrap_whole_and_in_order() {
    const LENGTHS: [usize; 3] = [180, 8, 8];
    model(|| {
        let (mut producer, mut consumer) = ring();
        let sender = thread::spawn(move || {
            for (len, id) in LENGTHS.into_iter().zip(1..) {
                while !try_push(&mut producer, id, len) {
                    thread::yield_now();
                }
            }
        });
        for (len, id) in LENGTHS.into_iter().zip(1..) {
            let record =
                std::iter::repeat_with(|| try_pop(&mut consumer).ok_or_else(thread::yield_now))
                    .flatten()
                    .next();
            assert_eq!(record, Some((id, vec![id; len])));
        }
        sender.join().unwrap();
    });
}

/// The receiver may sleep only if the sender then wakes it.
#[test]
fn no_message_is_slept_through() {
    for (starts_polled, stops_polling) in [(false, false), (true, false), (true, true)] {
        model(move || {
            let ((mut producer, consumer), bell) = (ring(), Arc::new(Bell::default()));
            let (memory, theirs) = (consumer.memory().clone(), bell.clone());
            set_polled(&memory.0.polled, starts_polled);
            let sender = thread::spawn(move || {
                assert!(try_push(&mut producer, 1, 8));
                theirs.get(true).announce(&producer.memory().0.polled, 5)
            });
            let mut noticed = false;
            if stops_polling {
                set_polled(&memory.0.polled, false);
                noticed |= !consumer.is_empty();
            }
            bell.get(true).arm();
            noticed |= bell.get(true).is_rung()
                || (starts_polled && !stops_polling && !consumer.is_empty());
            let woken = sender.join().unwrap();
            assert!(noticed || woken, "a wake-up was lost");
            let is_findable =
                noticed || (starts_polled && !stops_polling) || bell.get(true).is_rung();
            assert!(is_findable, "the receiver would wake and not look at this ring");
        });
    }
}

#[test]
fn a_blocked_sender_does_not_sleep_through_room() {
    model(|| {
        let ((mut producer, mut consumer), bell) = (ring(), Arc::new(Bell::default()));
        assert!(try_push(&mut producer, 1, 180) && !try_push(&mut producer, 2, 180));
        let theirs = bell.clone();
        let receiver = thread::spawn(move || {
            let mut woke = false;
            while !consumer.is_empty() {
                try_pop(&mut consumer);
                woke |= theirs.get(true).announce_room(&consumer.memory().0.waiting);
            }
            woke
        });
        producer.memory().0.waiting.store(1, Ordering::Relaxed);
        bell.get(true).arm();
        let has_room = producer.make_room(180);
        let woken = receiver.join().unwrap();
        assert!(has_room || woken, "a wake-up was lost");
    });
}

#[test]
fn each_ring_of_the_doorbell_is_answered_with_its_record_visible() {
    model(|| {
        let bell = Arc::new(Bell::default());
        let (senders, consumers): (Vec<_>, Vec<_>) = (0..2)
            .map(|channel| {
                let ((mut producer, consumer), bell) = (ring(), bell.clone());
                let sender = thread::spawn(move || {
                    assert!(try_push(&mut producer, 1, 8));
                    bell.get(false).announce(&producer.memory().0.polled, channel);
                });
                (sender, consumer)
            })
            .unzip();
        let mut answered = [false; 2];
        let mut poll = || {
            if bell.get(false).is_rung() {
                bell.get(false)
                    .answer(2, |channel| answered[channel] = !consumers[channel].is_empty());
            }
        };
        poll();
        senders.into_iter().for_each(|sender| sender.join().unwrap());
        poll();
        assert_eq!(answered, [true; 2]);
    });
}
