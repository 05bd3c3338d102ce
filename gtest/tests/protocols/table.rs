//! Protocol tables for invented hardware, against brute force.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use ucp::internals::protocol::*;
use ucs::cost::Cost;
use uct::{Capabilities, DomainAttributes, Mode, Operation};

fn mode(sizes: Vec<usize>) -> impl Strategy<Value = Mode> {
    (select(sizes), 1.0..5000.0, 0.1..50.0)
        .prop_map(|(max, fixed, speed)| Mode::new(max, Cost::with_bandwidth(fixed, speed)))
}

fn operation(copies: Vec<usize>) -> impl Strategy<Value = Operation> {
    (mode(copies), mode(vec![0, 1 << 20, usize::MAX]))
        .prop_map(|(copy, zcopy)| Operation::new(copy, zcopy))
}

fn lane() -> impl Strategy<Value = LaneModel> {
    let transfer = || operation(vec![0, 8192, usize::MAX]);
    let modes = (operation(vec![512, 8448, 65_600]), transfer(), transfer());
    (modes, 10.0..20_000.0, 0.0..30_000.0, any::<[bool; 7]>()).prop_map(
        |((am, put, get), latency, pin_ns, flags)| {
            let (mut capabilities, mut domain) =
                (Capabilities::default(), DomainAttributes::default());
            (capabilities.am, capabilities.put, capabilities.get) = (am, put, get);
            (capabilities.latency_ns, capabilities.max_header, capabilities.one_sided) =
                (latency, 256, flags[0]);
            [
                domain.registers,
                domain.mappable,
                domain.local_keys,
                domain.exports,
                domain.late_writes,
            ] = flags[1..6].try_into().unwrap();
            let reads = flags[0] && get.zcopy.max > 0;
            LaneModel {
                name: "lane".into(),
                capabilities,
                domain,
                pin_ns,
                is_network: flags[6],
                reads,
            }
        },
    )
}

/// Checks that `chosen` is possible at each size, and that nothing possible is cheaper.
fn check(
    row: &Row,
    sizes: &[usize],
    chosen: impl Fn(usize) -> Protocol,
) -> Result<(), TestCaseError> {
    let edges = row.ranges.iter().flat_map(|(sizes, _)| [*sizes.start(), *sizes.end()]);
    for size in edges.chain(sizes.iter().copied()).filter(|&size| size < 1 << 50) {
        let possible = || row.candidates.iter().filter(|candidate| candidate.sizes.contains(&size));
        let Some(best) = possible().map(|candidate| candidate.cost.at(size)).reduce(f64::min)
        else {
            prop_assert_eq!(chosen(size), Protocol::Software);
            continue;
        };
        let cost =
            possible().find(|candidate| candidate.choice == chosen(size)).map(|c| c.cost.at(size));
        prop_assert!(
            cost.is_some_and(|cost| cost <= best * (1.0 + 1e-9)),
            "{cost:?} against {best} at {size}"
        );
    }
    Ok(())
}

proptest! {
    #![proptest_config(gtest::cases(200))]

    #[test]
    fn each_choice_is_the_cheapest_that_is_possible(
        lanes in vec(lane(), 1..4),
        threshold in select(vec!["auto", "auto", "0", "1000", "inf"]),
        scheme in select(vec!["auto", "am", "get_zcopy"]),
        zcopy in select(vec!["auto", "0", "5000", "inf"]),
        sizes in vec(prop_oneof![0..2000usize, 0..3_000_000usize], 20),
    ) {
        let config = gtest::config(&format!("RNDV_THRESH={threshold} RNDV_SCHEME={scheme} ZCOPY_THRESH={zcopy}"));
        let table = Table::new(lanes.clone(), &config, true);
        for source in SOURCES {
            for delivery in DELIVERIES {
                let chosen = |size| table.message(delivery, source, size);
                check(&table.messages[delivery as usize][source as usize], &sizes, chosen)?;
                for &size in &sizes {
                    let is_contiguous = !matches!(source, Source::Scattered | Source::Packed);
                    let is_sound = match chosen(size) {
                        Protocol::Eager => delivery != Delivery::Announced && source != Source::Imported && threshold != "0",
                        Protocol::Read(lane) => lanes[lane].reads && is_contiguous && scheme != "am",
                        protocol => protocol == Protocol::Stream,
                    };
                    prop_assert!(is_sound, "{:?} for {source:?} and {delivery:?}", chosen(size));
                    let is_inline = delivery == Delivery::Plain && source != Source::Imported && size < table.inline_limit;
                    prop_assert!(!is_inline || chosen(size) == Protocol::Eager);
                }
            }
            for (index, lane) in lanes.iter().enumerate() {
                for is_get in [false, true] {
                    let chosen = |size| table.transfer(index, is_get, source, size);
                    check(&table.transfers[index][usize::from(is_get)][source as usize], &sizes, chosen)?;
                    let may_be_native = lane.capabilities.one_sided && (is_get || !lane.domain.late_writes);
                    prop_assert!(may_be_native || sizes.iter().all(|&size| chosen(size) == Protocol::Software));
                }
            }
        }
        prop_assert!(table.to_string().contains("tag or active message from ordinary memory"));
    }
}

#[test]
fn an_endpoint_gives_its_lanes_and_the_reason_for_each_choice() {
    let text = gtest::workers::Pair::new("TLS=sm ZCOPY_THRESH=64").endpoint.describe();
    for words in [
        "lanes:\n  shm/memory to memory",
        "cma/memory to memory",
        "limited by UCX_ZCOPY_THRESH=64",
        " ns at ",
        "the only one possible",
        "get with a key for cma/memory",
    ] {
        assert!(text.contains(words), "{words:?} is not in\n{text}");
    }
}
