//! Active messages, connections and sleeping.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use gtest::interfaces::{Pair, Side};
use gtest::{assert_same, payload, until};
use proptest::collection::vec;
use proptest::prelude::*;
use ucs::Status;
use ucs::sys::wait_readable;
use uct::{Endpoint, Event, Interface, IoVec, Segments, Started};

pub(crate) fn send(
    interface: &mut Interface,
    endpoint: Endpoint,
    id: u8,
    bytes: &[u8],
) -> Result<Started, Status> {
    interface.am_bcopy(endpoint, id, bytes.len(), |frame| {
        frame.copy_from_slice(bytes);
        bytes.len()
    })
}

/// The pair, unless its transport has no active messages, which it must then say.
fn with_messages(mut pair: Pair) -> Option<Pair> {
    if pair.near.interface.capabilities().am.copy.max > 0 {
        return Some(pair);
    }
    assert_eq!(pair.near.interface.am_short(pair.endpoint, 0, 0, &[]), Err(Status::Unsupported));
    None
}

/// Sends numbered messages until the transport pushes back, and returns how many it took.
pub(crate) fn fill(interface: &mut Interface, endpoint: Endpoint, len: usize) -> u64 {
    let refused = (0..1_000_000).find(|&n| {
        send(interface, endpoint, 1, &payload(n, len)).map(drop) == Err(Status::NoResource)
    });
    refused.expect("the transport never pushed back")
}

fn assert_numbered(side: &Side, count: u64, len: usize) {
    assert_eq!(side.seen.messages.len() as u64, count);
    side.seen
        .messages
        .iter()
        .zip(0..)
        .for_each(|((_, _, data), n)| assert_same(data, &payload(n, len)));
}

pub(super) fn messages_of_every_form_arrive_once_and_in_order(settings: &str) {
    let Some(pair) = with_messages(Pair::new(settings)) else { return };
    let limits = pair.near.interface.capabilities().clone();
    let (max, max_zcopy) = (limits.am.copy.max, limits.am.zcopy.max);
    let len = prop_oneof![4 => 0..130usize, 2 => 0..5000usize, 1 => 0..=max, 1 => max - 9..=max];
    let steps = vec((0..3u8, any::<u8>(), len, 0..4u8), 1..120);
    proptest!(gtest::cases(pair.near.effort(16)), |(steps in steps)| {
        let mut pair = Pair::new(settings);
        let message = |(n, &(form, _, len, _)): (usize, &(u8, u8, usize, u8))| {
            payload(n as u64, if form == 2 && max_zcopy > 0 { (len * 16).min(max_zcopy) } else { len })
        };
        let mut sent: Vec<_> = steps.iter().enumerate().map(message).collect();
        let mut regions = Vec::new();
        for (bytes, &(form, id, _, pause)) in sent.iter_mut().zip(&steps) {
            // SAFETY: `sent` outlives `regions`.
            let (region, key) = unsafe { pair.near.pin((&mut bytes[..]).into()) };
            regions.push(region);
            let started = pair.start(|interface, endpoint| match (form, bytes.split_first_chunk()) {
                (0, Some((header, rest))) => interface.am_short(endpoint, id, u64::from_le_bytes(*header), rest),
                (2, _) if max_zcopy > 0 => {
                    let (header, rest) = bytes.split_at(bytes.len().min(id.into()));
                    let (first, second) = rest.split_at(rest.len() / 3);
                    let parts = [first.into(), first[..0].into(), second.into()];
                    // SAFETY: `sent` lives until after the flush below.
                    unsafe { interface.am_zcopy(endpoint, id, header, Segments::registered(&parts, &[key; 3])) }
                }
                _ => send(interface, endpoint, id, bytes),
            });
            prop_assert!(started.is_ok());
            if pause == 0 {
                pair.far().progress();
            }
        }
        pair.flush().unwrap();
        pair.until("the messages", |pair| pair.far().seen.messages.len() >= sent.len());
        prop_assert_eq!(pair.far().seen.messages.len(), sent.len());
        for (((_, id, data), bytes), step) in pair.far().seen.messages.iter().zip(&sent).zip(&steps) {
            prop_assert_eq!(*id, step.1);
            assert_same(data, bytes);
        }
    });
}

pub(super) fn a_reply_goes_back_on_the_accepted_endpoint(settings: &str) {
    let Some(mut pair) = with_messages(Pair::new(settings)) else { return };
    pair.run(|interface, endpoint| send(interface, endpoint, 1, b"ping")).map(drop).unwrap();
    pair.until("the ping", |pair| !pair.far().seen.messages.is_empty());
    let (accepted, ours) = (pair.accepted(), pair.endpoint);
    assert_eq!(pair.far().seen.messages.remove(0), (accepted, 1, b"ping".to_vec()));
    send(&mut pair.far().interface, accepted, 2, b"pong").map(drop).unwrap();
    pair.until("the pong", |pair| !pair.near.seen.messages.is_empty());
    assert_eq!(pair.near.seen.messages, [(ours, 2, b"pong".to_vec())]);
}

pub(super) fn sizes_past_the_limits_are_refused(settings: &str) {
    let Some(Pair { mut near, endpoint, .. }) = with_messages(Pair::new(settings)) else { return };
    let limits = near.interface.capabilities().clone();
    let too_long = near.interface.am_bcopy(endpoint, 0, limits.am.copy.max + 1, |_| unreachable!());
    assert_eq!(too_long, Err(Status::ExceedsLimit));

    let expected =
        if limits.am.zcopy.max == 0 { Status::Unsupported } else { Status::ExceedsLimit };
    let bytes = vec![0; limits.am.zcopy.max + limits.max_header + 1];
    let many = vec![IoVec::from(&bytes[..1]); limits.max_iov.min(4096) + 1];
    for (header, parts) in [(0, &[bytes[..].into()][..]), (limits.max_header + 1, &[]), (0, &many)]
    {
        // SAFETY: nothing is started.
        let refused = unsafe { near.interface.am_zcopy(endpoint, 0, &bytes[..header], parts) };
        assert_eq!(refused, Err(expected));
    }
}

pub(super) fn back_pressure_refuses_without_loss_and_then_says_writable(settings: &str) {
    for len in [24, 3000, 30_000] {
        let Some(mut pair) = with_messages(Pair::new(settings)) else { return };
        let len = len.min(pair.near.interface.capabilities().am.copy.max);
        let (endpoint, count) = (pair.endpoint, fill(&mut pair.near.interface, pair.endpoint, len));
        assert!(count > 0, "a peer that makes no progress must still be sent something");
        pair.until("Writable", |pair| pair.near.seen.writable.contains(&endpoint));
        pair.run(|interface, endpoint| send(interface, endpoint, 1, &payload(count, len)))
            .map(drop)
            .unwrap();
        pair.until("the messages", |pair| pair.far().seen.messages.len() as u64 > count);
        assert_numbered(pair.far(), count + 1, len);
    }
}

pub(super) fn a_packer_may_send_less_or_panic(settings: &str) {
    let Some(mut pair) = with_messages(Pair::new(settings)) else { return };
    // Whatever is left past the end would pass for a record of the first lap.
    let litter = |frame: &mut [u8]| {
        frame.chunks_exact_mut(8).for_each(|w| w.copy_from_slice(&(1u64 << 48).to_le_bytes()))
    };
    let (interface, endpoint) = (&mut pair.near.interface, pair.endpoint);
    let unwound = catch_unwind(AssertUnwindSafe(|| {
        interface.am_bcopy(endpoint, 1, 1000, |frame| {
            litter(frame);
            std::panic::resume_unwind(Box::new(()))
        })
    }));
    assert!(unwound.is_err());
    let short = |frame: &mut [u8]| {
        litter(frame);
        frame[..9].copy_from_slice(&payload(0, 9));
        9
    };
    pair.run(|interface, endpoint| interface.am_bcopy(endpoint, 1, 1000, short)).map(drop).unwrap();
    for n in 1..30 {
        pair.until("the message", |pair| pair.far().seen.messages.len() as u64 >= n);
        let bytes = payload(n, 9);
        let header = u64::from_le_bytes(bytes[..8].try_into().unwrap());
        pair.run(|interface, endpoint| interface.am_short(endpoint, 1, header, &bytes[8..]))
            .map(drop)
            .unwrap();
    }
    pair.until("the last message", |pair| pair.far().seen.messages.len() >= 30);
    assert_numbered(pair.far(), 30, 9);
}

pub(super) fn completed_sends_arrive_before_closed(settings: &str) {
    let Some(mut pair) = with_messages(Pair::new(settings)) else { return };
    let (is_adapter, interface, endpoint) =
        (pair.near.is_adapter(), &mut pair.near.interface, pair.endpoint);
    let started: Vec<_> =
        (0..20).map(|n| send(interface, endpoint, 1, &payload(n, 100)).unwrap()).collect();
    if is_adapter {
        assert_eq!(started, [Started::Done; 20]);
    } else {
        assert_eq!(interface.flush(endpoint), Ok(Started::Done));
    }
    interface.close(endpoint);
    assert_eq!(send(interface, endpoint, 1, &[]), Err(Status::NotConnected));
    pair.until("Closed", |pair| !pair.far().seen.closed.is_empty());
    assert_numbered(pair.far(), 20, 100);
    let (accepted, far) = (pair.accepted(), pair.far());
    assert_eq!(
        (far.seen.closed[0].0, far.seen.closed[0].1.status()),
        (accepted, Status::ConnectionReset)
    );
    assert_eq!(far.interface.check(accepted), Err(Status::NotConnected));
}

pub(super) fn a_dropped_interface_closes_its_peers(settings: &str) {
    let mut pair = Pair::new(settings);
    let address = pair.far().interface.address();
    let Some(far) = pair.take_far() else {
        return assert_eq!(
            Side::open(settings, false).interface.connect(&address).unwrap_err().status(),
            Status::Unreachable
        );
    };
    let _domain = far.is_adapter().then(|| far.domain.clone());
    drop(far);
    if pair.near.interface.capabilities().am.copy.max > 0 {
        pair.until("Closed", |pair| !pair.near.seen.closed.is_empty());
        assert_eq!(pair.near.seen.closed[0].1.status(), Status::ConnectionReset);
    }
    let again = pair.near.interface.connect(&address);
    if pair.near.is_adapter() {
        // It has to ask, and the domain answers.
        pair.endpoint = again.unwrap();
        assert_eq!(pair.run(|i, e| send(i, e, 1, &[])), Err(Status::ConnectionReset));
    } else {
        assert_eq!(again.unwrap_err().status(), Status::Unreachable);
    }
}

/// An interface with an endpoint to itself, which can be used at once.
fn connected_to_itself(settings: &str) -> (Side, Endpoint) {
    let mut side = Side::open(settings, false);
    let endpoint = side.interface.connect(&side.interface.address()).unwrap();
    if side.is_adapter() {
        until("the connection", || side.progress() > 0 && !side.seen.accepted.is_empty());
    }
    (side, endpoint)
}

pub(super) fn an_interface_reaches_itself(settings: &str) {
    let (mut side, endpoint) = connected_to_itself(settings);
    assert_eq!(side.interface.check(endpoint), Ok(()));
    if send(&mut side.interface, endpoint, 1, &payload(0, 50)) != Err(Status::Unsupported) {
        until("the message", || side.progress() > 0 && !side.seen.messages.is_empty());
        assert_numbered(&side, 1, 50);
    }
}

pub(super) fn both_sides_may_connect_at_once(settings: &str) {
    let Some(mut pair) = with_messages(Pair::new(settings)) else { return };
    if pair.take_far().is_none() {
        return an_interface_reaches_itself(settings);
    }
    // Each step is a side, and whether it sends or makes progress.
    let len = 8..pair.near.interface.capabilities().am.copy.max.min(20_000);
    proptest!(gtest::cases(pair.near.effort(48)), |(steps in vec((0..2usize, 0..3u8), 0..80), len in len)| {
        let mut sides = [Side::open(settings, false), Side::open(settings, false)];
        let addresses = [1, 0].map(|side| sides[side].interface.address());
        let (mut endpoints, mut sent) = ([None; 2], [0; 2]);
        for (side, action) in steps {
            let interface = &mut sides[side].interface;
            let endpoint = *endpoints[side].get_or_insert_with(|| interface.connect(&addresses[side]).unwrap());
            if action == 0 {
                std::thread::sleep(Duration::from_micros(250));
                sides[side].progress();
            } else {
                sent[side] += u64::from(send(interface, endpoint, 1, &payload(sent[side], len)).is_ok());
            }
        }
        until("the messages", || {
            sides.iter_mut().for_each(|side| _ = side.progress());
            (0..2).all(|side| sides[side].seen.messages.len() as u64 >= sent[1 - side])
        });
        for side in 0..2 {
            assert_numbered(&sides[side], sent[1 - side], len);
            prop_assert!(sides[side].seen.closed.is_empty());
        }
    });
}

pub(super) fn a_round_ends_under_a_flood(settings: &str) {
    let Some(_) = with_messages(Pair::new(settings)) else { return };
    let (mut side, endpoint) = connected_to_itself(settings);
    send(&mut side.interface, endpoint, 1, &[]).map(drop).unwrap();
    until("the first message", || side.progress() > 0 && !side.seen.messages.is_empty());
    // Every message causes two more.
    let (mut count, total) = (0, side.effort(30_000));
    until("the flood", || {
        // Back-pressure may have refused them all.
        let _ = send(&mut side.interface, endpoint, 1, &[]);
        side.interface.service(std::time::Instant::now());
        let before = count;
        while let Some(event) = side.interface.poll() {
            if matches!(event, Event::Message { .. }) {
                count += 1;
                assert!(count - before < total / 3, "the round does not end");
                (0..2).for_each(|_| _ = send(&mut side.interface, endpoint, 1, &[]));
            }
        }
        count > total
    });
}

pub(super) fn an_armed_interface_is_woken_by_a_message(settings: &str) {
    // TCP would otherwise wake once, seconds after a write, to see that it was delivered.
    let settings = format!("{settings} TCP_KEEPIDLE=inf");
    let Some(mut pair) = with_messages(Pair::open(&settings, true)) else { return };
    let (accepted, endpoint) = (pair.accepted(), pair.endpoint);
    let rounds = u64::from(pair.near.effort(1000));
    let Some(mut far) = pair.take_far() else {
        assert_eq!(pair.near.interface.arm(), Ok(()));
        send(&mut pair.near.interface, endpoint, 1, &[]).map(drop).unwrap();
        return assert_eq!(pair.near.interface.arm(), Err(Status::Busy));
    };
    until("quiet", || {
        far.progress() == 0 && far.interface.arm().is_ok() && {
            let idle = wait_readable(far.interface.event_fd().unwrap(), Duration::from_millis(20));
            // The timer of an adapter's handshake runs once more.
            assert!(
                idle == Ok(false) || far.is_adapter(),
                "an idle interface would keep its caller spinning"
            );
            idle == Ok(false)
        }
    });

    let play = |side: &mut Side, endpoint, behind: u64| {
        for n in 0..rounds {
            side.sleep_until(|side| side.seen.messages.len() as u64 >= n + behind);
            send(&mut side.interface, endpoint, 1, &payload(n, 8)).map(drop).unwrap();
        }
        side.sleep_until(|side| side.seen.messages.len() as u64 == rounds);
        assert_numbered(side, rounds, 8);
    };
    std::thread::scope(|scope| {
        scope.spawn(|| play(&mut far, accepted, 1));
        play(&mut pair.near, endpoint, 0);
    });
}

pub(super) fn an_armed_sender_is_woken_by_room(settings: &str) {
    let Some(mut pair) = with_messages(Pair::open(settings, true)) else { return };
    let endpoint = pair.endpoint;
    let len = pair.near.interface.capabilities().am.copy.max.min(9000);
    let mut sent = fill(&mut pair.near.interface, endpoint, len);
    let Some(mut far) = pair.take_far() else {
        return assert_eq!(pair.near.interface.arm(), Err(Status::Busy));
    };
    let total = sent + u64::from(pair.near.effort(3000));
    std::thread::scope(|scope| {
        scope.spawn(|| far.sleep_until(|far| far.seen.messages.len() as u64 == total));
        let mut last = Started::Done;
        pair.near.sleep_until(|near| {
            while sent < total
                && let Ok(started) = send(&mut near.interface, endpoint, 1, &payload(sent, len))
            {
                (sent, last) = (sent + 1, started);
            }
            sent == total
                && !matches!(last, Started::Pending(ticket) if !near.seen.has_completed(endpoint, ticket))
        });
    });
    assert_numbered(&far, total, len);
}

pub(super) fn a_damaged_address_is_refused(settings: &str) {
    let mut side = Side::open(settings, false);
    let good = side.interface.address();
    for at in 0..good.len() {
        let mut flipped = good.clone();
        flipped[at] ^= 1 << (at % 8);
        for bad in [&good[..at], &flipped] {
            let error = side.interface.connect(bad).unwrap_err();
            assert!(
                error.to_string().starts_with("malformed") && error.to_string().contains("address"),
                "{error}"
            );
        }
    }
}
