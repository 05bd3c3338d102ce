//! Buffers of every layout behind one type, and what generic datatypes promise.

use gtest::workers::{EXACT, Pair};
use gtest::{assert_same, payload};
use ucp::{Generic, Pack, RecvError, Status, Unpack};

use crate::{LONG, status};

/// Packs whole elements of 12 bytes where it can, and fails at `fails_at`.
pub(crate) struct Elements {
    pub(crate) bytes: Vec<u8>,
    next: usize,
    fails_at: usize,
}

pub(crate) fn elements(bytes: Vec<u8>) -> Generic<Elements> {
    Generic(Elements { bytes, next: 0, fails_at: usize::MAX })
}

impl Pack for Elements {
    fn packed_len(&self) -> usize {
        self.bytes.len()
    }

    fn pack(&mut self, offset: usize, out: &mut [u8]) -> ucp::Result<usize> {
        let left = self.bytes.len() - offset;
        let len = if left <= out.len() { left } else { out.len() / 12 * 12 }.min(12_000);
        if offset + len > self.fails_at {
            return Err(Status::NoElement.into());
        }
        out[..len].copy_from_slice(&self.bytes[offset..offset + len]);
        Ok(len)
    }
}

impl Unpack for Elements {
    fn capacity(&self) -> usize {
        self.bytes.len()
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> ucp::Result<()> {
        if offset != self.next || offset + bytes.len() > self.fails_at {
            std::panic::resume_unwind(Box::new(()));
        }
        self.next += bytes.len();
        self.bytes[offset..self.next].copy_from_slice(bytes);
        Ok(())
    }
}

fn still_works(pair: &Pair) {
    let send = pair.endpoint.tag_send(9, "still");
    assert_eq!(&pair.received(pair.receiver().tag_recv(9, EXACT, [0; 5])).1, b"still");
    pair.sent(send).0.unwrap();
}

fn a_failure_to_pack_fails_that_message_alone(settings: &str) {
    let pair = Pair::new(settings);
    for (len, fails_at) in [(100, 0), (LONG, 0), (LONG, LONG / 2)] {
        let mut source = elements(payload(1, len));
        source.0.fails_at = fails_at;
        let receive = pair.receiver().tag_recv(1, EXACT, vec![0; len]);
        assert_eq!(status(pair.sent(pair.endpoint.tag_send(1, source)).0), Some(Status::NoElement));
        still_works(&pair);
        // A message of which nothing went was never matched.
        if !receive.cancel() {
            let (result, _) = pair.received(receive);
            assert!(matches!(result, Err(RecvError::Failed(e)) if e.status() == Status::NoElement));
        }
    }
}

fn a_panic_in_unpacking_fails_that_receive_alone(settings: &str) {
    let pair = Pair::new(settings);
    for len in [100, LONG] {
        let mut sink = elements(vec![0; len]);
        sink.0.fails_at = len / 2;
        let send = pair.endpoint.tag_send(1, payload(1, len));
        let (result, _) = pair.received(pair.receiver().tag_recv(1, EXACT, sink));
        assert!(matches!(result, Err(RecvError::Failed(_))), "{result:?}");
        assert_same(&pair.sent(send).1, &payload(1, len));
        still_works(&pair);
    }
}

fn a_receive_may_truncate_in_the_middle_of_an_element(settings: &str) {
    let pair = Pair::new(settings);
    let send = pair.endpoint.tag_send(1, elements(payload(1, LONG)));
    let (result, bytes) = pair.received(pair.receiver().tag_recv(1, EXACT, [0; 1000]));
    assert!(matches!(result, Err(RecvError::Truncated(info)) if info.len == LONG), "{result:?}");
    assert_eq!((&bytes[..], pair.sent(send).0), (&payload(1, 1000)[..], Ok(())));
}

#[test]
fn a_datatype_that_uses_the_worker_fails_its_request() {
    struct Meddler(ucp::Endpoint, fn(&ucp::Endpoint) -> ucp::Result<()>);

    impl Pack for Meddler {
        fn packed_len(&self) -> usize {
            1
        }

        fn pack(&mut self, _: usize, _: &mut [u8]) -> ucp::Result<usize> {
            self.1(&self.0).map(|()| 1)
        }
    }

    let pair = Pair::new("TLS=sm");
    let meddlers = [
        Meddler(pair.endpoint.clone(), |endpoint| endpoint.stream_send("x").wait().0),
        Meddler(pair.endpoint.clone(), |endpoint| endpoint.tag_send_blocking(2, b"x")),
    ];
    for meddler in meddlers {
        let send = pair.endpoint.tag_send(1, Generic(meddler));
        assert_eq!(status(pair.sent(send).0), Some(Status::Io));
        still_works(&pair);
    }
}

on_every_transport!("" [a_receive_may_truncate_in_the_middle_of_an_element, a_failure_to_pack_fails_that_message_alone, a_panic_in_unpacking_fails_that_receive_alone]);

#[test]
fn a_failure_to_pack_abandons_an_eager_message_in_parts() {
    a_failure_to_pack_fails_that_message_alone("TLS=sm RNDV_THRESH=inf");
}
