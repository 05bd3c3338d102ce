//! Today's code reads each sample of format version 1 to its stated values, and writes it again
//! byte for byte. If this fails, the format has changed: see `docs/wire-formats.md`.

use std::fmt::Debug;

use gtest::fixtures::{Sample, sample, samples};
use gtest::workers::Pair;
use ucp::internals::wire::{self, AmBrief, AmWord, Frame, Offer};
use ucp::{Access, Address, Config, Settings};
use ucs::codec::Field;
use uct::internals::tcp::{self, AtomicBody, FrameHeader, GetBody, Hello, Kind, Place};

/// The values that have been read, and what has been written for them.
#[derive(Default)]
struct Copy {
    values: Vec<String>,
    bytes: Vec<u8>,
}

impl Copy {
    fn note(&mut self, value: impl Debug) {
        self.values.push(format!("{value:x?}"));
    }

    fn record<T: Field + Debug>(&mut self, bytes: &mut &[u8]) -> T {
        let record = T::take(bytes).unwrap();
        record.append_to(&mut self.bytes);
        self.note(&record);
        record
    }

    fn payload(&mut self, payload: &[u8]) {
        self.bytes.extend(payload);
        self.note(str::from_utf8(payload).unwrap());
    }

    fn ucp_message(&mut self, bytes: &[u8]) {
        let (frame, payload) = Frame::parse(bytes[0], &bytes[1..]).unwrap();
        let (id, len) = frame.shape();
        self.bytes = vec![id; 1 + len];
        frame.put(&mut &mut self.bytes[1..]);
        self.note(frame);
        match frame {
            Frame::Am(header) => self.note(AmWord::from_bits(header.word)),
            Frame::AmBrief(header) => {
                let (word, pair) = (AmWord::from_bits(header.split().0), header.split().1);
                assert_eq!(AmBrief::new(word.to_bits(), pair), Some(header));
                self.note(word);
                self.note(pair);
            }
            Frame::Amo(amo) => {
                let (key, atomic) = ((amo.low, amo.high), amo.atomic().unwrap());
                assert_eq!(wire::Amo::new(key, amo.address, atomic, amo.receiver), amo);
                self.note(atomic);
            }
            Frame::Refused(header) => self.note(wire::status_from_wire(header.status)),
            _ => {}
        }
        self.payload(payload);
    }

    fn tcp_frame(&mut self, mut bytes: &[u8]) {
        let kind = FrameHeader::take(&mut { bytes }).unwrap().check().unwrap();
        self.note(kind);
        let header: FrameHeader = self.record(&mut bytes);
        let written = FrameHeader::new(kind, header.id, bytes.len());
        assert_eq!(FrameHeader { header_len: header.header_len, ..written }, header);
        match kind {
            Kind::Put => _ = self.record::<Place>(&mut bytes),
            Kind::Get => _ = self.record::<GetBody>(&mut bytes),
            Kind::Atomic => {
                let body: AtomicBody = self.record(&mut bytes);
                assert_eq!(AtomicBody::new(body.place, body.atomic().unwrap(), true), body);
                self.note(body.atomic().unwrap());
            }
            Kind::Fault => self.note(tcp::Fault::reported(header.id).status()),
            _ => {}
        }
        self.payload(bytes);
    }
}

fn reread(kind: &str, mut bytes: &[u8]) -> Option<(String, Vec<u8>)> {
    let mut copy = Copy::default();
    match kind {
        "ucp message" => copy.ucp_message(bytes),
        "offer" => {
            let offer = Offer::take(&mut bytes)?;
            offer.append_to(&mut copy.bytes);
            copy.note(offer);
        }
        "tcp hello" => {
            let hello: Hello = copy.record(&mut bytes);
            assert_eq!((hello.magic, hello.version), (tcp::MAGIC, tcp::VERSION));
        }
        "tcp frame" => copy.tcp_frame(bytes),
        "shm record" => return Some(crate::ring::reread(bytes)),
        _ => return uct::internals::reread(kind, bytes).or(ucp::internals::reread(kind, bytes)),
    }
    Some((copy.values.join(" "), copy.bytes))
}

#[test]
fn every_sample_is_read_to_its_values_and_written_byte_for_byte() {
    for Sample { kind, values, bytes } in samples() {
        let (read, written) = reread(kind, &bytes).unwrap_or_else(|| panic!("{kind}: {values}"));
        assert_eq!(read, values, "{kind}");
        assert_eq!(written, bytes, "{kind}: {values}");
    }
}

#[test]
fn every_kind_of_frame_has_a_sample() {
    let sampled = |kind, at: usize| -> Vec<u8> {
        samples().filter(|sample| sample.kind == kind).map(|sample| sample.bytes[at]).collect()
    };
    let ids = (0..=u8::MAX).filter(|&id| Frame::parse(id, &[0; 256]).is_some());
    assert_eq!(sampled("ucp message", 0), ids.collect::<Vec<_>>());
    let is_kind = |&kind: &u8| FrameHeader { len: 0, kind, id: 0, header_len: 0 }.check().is_ok();
    assert_eq!(sampled("tcp frame", 4), (0..=u8::MAX).filter(is_kind).collect::<Vec<_>>());
}

#[test]
fn the_public_interface_takes_the_address_and_the_key() {
    let packed = sample("worker address").bytes;
    assert_eq!(Address::from_bytes(&packed).unwrap().as_bytes(), packed);
    let key = Pair::new("TLS=self").endpoint.unpack_key(&sample("remote key").bytes).unwrap();
    let rights = Access::READ | Access::ATOMIC;
    assert_eq!((key.start(), key.size(), key.access()), (0x7000_0000_1000, 0x2000, rights));
}

#[test]
fn the_sample_of_ucx_conf_keeps_its_meaning() {
    let text = include_str!("../../fixtures/v1/ucx.conf");
    let expected = Config::from_vars([
        ("UCX_TLS", "sm,tcp"),
        ("UCX_NET_DEVICES", "mlx5_0:1,mlx5_1:1,lo"),
        ("UCX_RNDV_THRESH", "inter:inf,intra:8192"),
        ("UCX_TCP_LINGER", "2500ms"),
        ("UCX_CMA_ALLOW_PTRACE", "y"),
    ]);
    assert_eq!(ucs::config::from_text::<Config>("ucx.conf", text).unwrap(), expected.unwrap());
}
