//! The TCP wire format, fed to a real interface through a plain socket.

use std::io::Write;
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};

use gtest::interfaces::Side;
use gtest::{assert_same, payload, until};
use proptest::collection::vec;
use proptest::prelude::*;
use ucs::Status;
use ucs::codec::Field;
use uct::internals::tcp::{
    AtomicBody, FrameHeader, GetBody, Hello, Kind, MAGIC, MAX_BODY, Place, VERSION,
};
use uct::{Access, Atomic, AtomicOp, Event, IoVec, RemoteKey, Width};

use crate::tcp::{TCP, address_of, connect_to_socket};

fn frame(kind: Kind, id: u8, header_len: usize, body: &[u8]) -> Vec<u8> {
    let header =
        FrameHeader { header_len: header_len as u16, ..FrameHeader::new(kind, id, body.len()) };
    [&header.to_bytes()[..], body].concat()
}

fn bytes_of(record: impl Field) -> Vec<u8> {
    let mut bytes = Vec::new();
    record.append_to(&mut bytes);
    bytes
}

/// An interface, and a clock that runs fast enough for it to look at its sockets in every round.
struct Receiver {
    side: Side,
    clock: Instant,
    lands: bool,
    /// The id, header and payload of the message that is landing.
    landing: Option<(u8, Vec<u8>)>,
}

impl Receiver {
    fn new(lands: bool) -> Self {
        Self { side: Side::open(TCP, false), clock: Instant::now(), lands, landing: None }
    }

    fn dial(&self) -> (TcpStream, Vec<u8>) {
        let address = address_of(&self.side);
        let socket = TcpStream::connect(address.socket()).unwrap();
        socket.set_nodelay(true).unwrap();
        (
            socket,
            bytes_of(Hello {
                magic: MAGIC,
                version: VERSION,
                shared: 0,
                from: 1,
                to: address.token,
            }),
        )
    }

    fn round(&mut self) {
        self.clock += Duration::from_millis(1);
        self.side.interface.service(self.clock);
        while let Some(event) = self.side.interface.poll() {
            match event {
                Event::Header { id, header, len, .. } if self.lands => {
                    let start = header.len();
                    let (_, bytes) = self.landing.insert((id, [header, &vec![0; len]].concat()));
                    let mut whole = IoVec::from(&mut bytes[start..]);
                    let parts = [len / 2, 0, 1, usize::MAX].map(|len| whole.split_to(len));
                    // SAFETY: the bytes stay in `landing`, which is dropped after the interface.
                    unsafe { self.side.interface.land(&parts) }.unwrap();
                }
                Event::Landed { endpoint } => {
                    let (id, data) = self.landing.take().unwrap();
                    self.side.seen.record(Event::Message { endpoint, id, data: &data });
                }
                event => self.side.seen.record(event),
            }
        }
    }

    /// Writes a hello and `frames`, polling at each of `cuts`, and then ends the stream.
    fn feed(&mut self, frames: &[u8], cuts: impl Fn(usize) -> Vec<usize>) {
        let (mut socket, hello) = self.dial();
        let stream = [&hello, frames].concat();
        let (mut start, closed) = (0, self.side.seen.closed.len());
        // No piece is so long that writing it would wait for us to read.
        let mut ends =
            [cuts(stream.len()), (0..stream.len()).step_by(30_000).collect(), vec![stream.len()]]
                .concat();
        ends.sort_unstable();
        for end in ends {
            // The interface hangs up on bad frames.
            let _ = socket.write_all(&stream[std::mem::replace(&mut start, end)..end]);
            self.round();
        }
        let _ = socket.shutdown(Shutdown::Write);
        until("Closed", || {
            self.round();
            self.side.seen.closed.len() > closed
        });
    }

    fn expect(&mut self, messages: &[(bool, Vec<u8>)]) {
        let found = std::mem::take(&mut self.side.seen.messages);
        assert_eq!(found.len(), messages.len());
        for (((_, id, data), (_, bytes)), n) in found.iter().zip(messages).zip(0..) {
            assert_eq!(*id, n);
            assert_same(data, bytes);
        }
    }
}

fn frames_of(messages: &[(bool, Vec<u8>)]) -> Vec<u8> {
    let encode = |((bulk, bytes), id): (&(bool, Vec<u8>), u8)| match bulk {
        true => frame(Kind::Bulk, id, bytes.len().min(usize::from(id) * 5), bytes),
        false => frame(Kind::Message, id, 0, bytes),
    };
    messages.iter().zip(0..).flat_map(encode).collect()
}

#[test]
fn a_stream_may_be_split_at_every_byte() {
    let messages = [(true, 0), (false, 13), (true, 40), (false, 0), (true, 20), (true, 31)];
    let messages: Vec<_> =
        messages.into_iter().zip(0..).map(|((bulk, len), n)| (bulk, payload(n, len))).collect();
    let frames = frames_of(&messages);
    for lands in [false, true] {
        let mut receiver = Receiver::new(lands);
        for cut in 0..Hello::SIZE + frames.len() {
            receiver.feed(&frames, |_| vec![cut]);
            receiver.expect(&messages);
        }
        receiver.feed(&frames, |len| (0..len).collect());
        receiver.expect(&messages);
    }
}

#[test]
fn each_malformed_frame_closes_the_connection_with_its_cause() {
    let header = |kind: u8, len: usize, header_len| {
        bytes_of(FrameHeader { len: len as u32, kind, id: 0, header_len })
    };
    let place = Place { secret: 9, offset: 0 };
    for (bad, words) in [
        (header(0, 0, 0), "unknown kind"),
        (header(200, 0, 0), "unknown kind"),
        (header(Kind::Message as u8, MAX_BODY + 1, 0), "longer than the limit"),
        (header(Kind::Message as u8, u32::MAX as usize, 0), "longer than the limit"),
        (header(Kind::Bulk as u8, 4, 5), "malformed"),
        (frame(Kind::Put, 0, 0, &[1, 2]), "malformed"),
        (frame(Kind::Get, 0, 0, &bytes_of(GetBody { place, len: u32::MAX })), "malformed"),
        (frame(Kind::Get, 0, 0, &bytes_of(GetBody { place, len: 1 })), "unknown key"),
        (frame(Kind::Reply, 0, 0, &[1]), "matches no request"),
        (header(Kind::Message as u8, 10, 0), "middle of a frame"),
        (vec![1, 0, 0], "middle of a frame"),
    ] {
        let mut receiver = Receiver::new(false);
        receiver.feed(&[frame(Kind::Message, 0, 0, b"good"), bad].concat(), |_| Vec::new());
        receiver.expect(&[(false, b"good".to_vec())]);
        let error = receiver.side.seen.closed[0].1.to_string();
        assert!(error.contains(words) && error.contains("127.0.0.1"), "{error}");
    }
}

#[test]
fn a_reply_of_the_wrong_length_writes_nothing() {
    let (mut side, mut bytes) = (Side::open(TCP, false), [0u8; 16]);
    let (endpoint, mut socket) = connect_to_socket(&mut side);
    let key = RemoteKey::new(0, 100, Access::READ, 1);
    // SAFETY: `bytes` is left alone until the endpoint has closed.
    unsafe { side.interface.get_zcopy(endpoint, &[(&mut bytes[..8]).into()], &key, 0) }
        .map(drop)
        .unwrap();
    socket.write_all(&frame(Kind::Reply, 0, 0, &[1; 16])).unwrap();
    until("Closed", || side.progress() > 0 && !side.seen.closed.is_empty());
    assert_eq!((bytes, side.seen.closed[0].1.status()), ([0; 16], Status::Io));
}

proptest! {
    #![proptest_config(gtest::cases(64))]

    #[test]
    fn a_long_stream_may_be_split_anywhere(
        shapes in vec((any::<bool>(), prop_oneof![0..100usize, 0..300_000usize]), 0..12),
        cuts in vec(any::<prop::sample::Index>(), 0..40),
        lands: bool,
    ) {
        let messages: Vec<_> = shapes.into_iter().zip(0..).map(|((bulk, len), n)| (bulk, payload(n, len))).collect();
        let mut receiver = Receiver::new(lands);
        receiver.feed(&frames_of(&messages), |len| cuts.iter().map(|cut| cut.index(len)).collect());
        receiver.expect(&messages);
    }

    #[test]
    fn arbitrary_frames_never_touch_memory_outside_their_key(
        frames in vec((0..11u8, any::<u8>(), 0..40u16, prop_oneof![0..80u64, any::<u64>()], vec(0..9u8, 0..30)), 0..12),
    ) {
        let (mut receiver, mut bytes) = (Receiver::new(true), [0u8; 192]);
        // SAFETY: `bytes` is left alone until the region has been dropped.
        let region = unsafe { receiver.side.domain.register((&mut bytes[64..128]).into(), Access::all().into()) }.unwrap();
        let secret = receiver.side.domain.unpack_key(&region.pack_key()).unwrap().token();
        let encode = |(kind, id, header_len, offset, rest): (u8, u8, u16, u64, Vec<u8>)| {
            let body = [bytes_of(Place { secret, offset }), rest].concat();
            [bytes_of(FrameHeader { len: body.len() as u32, kind, id, header_len }), body].concat()
        };
        receiver.feed(&frames.into_iter().flat_map(encode).collect::<Vec<_>>(), |_| Vec::new());
        drop(region);
        prop_assert!(bytes[..64].iter().chain(&bytes[128..]).all(|&byte| byte == 0));
    }

    #[test]
    fn an_atomic_survives_the_wire(op in 0..6usize, wide: bool, operand: u64, expected: u64, secret: u128, offset: u64) {
        use AtomicOp::*;
        let op = [Add, And, Or, Xor, Swap, CompareSwap { expected }][op];
        let atomic = Atomic { op, width: if wide { Width::U64 } else { Width::U32 }, operand };
        let body = AtomicBody::from_exact(&bytes_of(AtomicBody::new(Place { secret, offset }, atomic, true))).unwrap();
        prop_assert_eq!((body.atomic(), body.place, body.fetch), (Some(atomic), Place { secret, offset }, 1));
    }
}
