//! The UCP tests and their flags, and what `uct_info` says of an endpoint.

use serde_json::Value;

use crate::{INFO, PERFTEST, adapter, assert_fails, server, start, succeed};

const TAGS: &[&str] = &["tag_lat", "tag_bw", "tag_sync_lat", "tag_sync_bw"];
const OTHERS: &[&str] =
    &["ucp_put_lat", "ucp_put_bw", "ucp_get", "stream_bw", "stream_lat", "ucp_am_lat", "ucp_am_bw"];
const ATOMICS: &[&str] = &["ucp_add", "ucp_fadd", "ucp_swap", "ucp_cswap"];
const MULTI: &[&str] = &["multi_recv_bw"];

/// Runs each of `tests` with each of `variants`, as one batch.
#[track_caller]
fn check(words: &str, tests: &[&[&str]], variants: &[&str]) {
    let names = tests.concat();
    let lines = |flags: &&str| {
        let suffix = flags.replace(' ', "");
        names.iter().map(|test| format!("{test}{suffix} -t {test} {flags}\n")).collect::<String>()
    };
    let file = crate::batch::File::new("tests", variants.iter().map(lines).collect::<String>());
    let printed = succeed(PERFTEST, &format!("-n 20 -w 2 --json -b {file} {words}"));
    let records: Vec<Value> = serde_json::from_str(&printed).unwrap();
    assert_eq!(records.len(), names.len() * variants.len(), "{words}");
    for (record, test) in records.iter().zip(names.iter().cycle()) {
        assert_eq!(record["test"], *test);
        assert_eq!(record["verified"], words.contains("--verify"));
        assert!(record["overall_message_rate"].as_f64().unwrap() > 0.0);
    }
}

fn check_layouts(peer: &str) {
    for words in [format!("{peer} --verify"), peer.into()] {
        let buffers = ["-s 1", "-s 300001 -O 4", "-s 70001 --heap", "-s 9,1k:3,40000 -D iov"];
        check(&words, &[OTHERS, MULTI], &buffers);
        check(&words, &[TAGS, OTHERS], &["-s 100001 -z", "-s 9 -z --heap"]);
        check(&words, &[OTHERS], &["-s 7,0,90000,0 -D iov,iov"]);
        check(&words, &[ATOMICS], &["-s 4", "-s 8 -O 5", "-s 8 --heap"]);
    }
}

#[test]
fn every_test_passes_over_shared_memory() {
    check_layouts("--pair UCX_TLS=sm");
}

#[test]
fn every_test_passes_over_tcp() {
    check_layouts("--pair UCX_TLS=tcp");
}

#[test]
fn every_test_passes_within_one_process() {
    check_layouts("-l");
}

#[test]
fn every_tag_test_passes_verified_on_every_transport() {
    let variants = [
        "-s 0",
        "-s 300001",
        "-s 70001 --heap -U",
        "-s 9,1k:3,40000 -D iov,iov -C",
        "-s 7,8 -D iov -O 3",
    ];
    for peer in ["--pair UCX_TLS=sm", "--pair UCX_TLS=tcp", "-l UCX_TLS=self", "-l UCX_TLS=tcp"] {
        check(&format!("{peer} --verify -n 40"), &[TAGS], &variants);
        check(&format!("{peer} -n 40"), &[TAGS], &variants);
    }
}

#[test]
#[ignore = "needs an adapter: run contrib/test-rdma"]
fn every_test_passes_verified_over_rdma() {
    let words = format!("{} UCX_TLS=rc --pair --verify", adapter().0);
    check(&words, &[TAGS, OTHERS, ATOMICS, MULTI], &["-s 8"]);
    check(&words, &[&["tag_bw"]], &["-s 1048576"]);
    check(&words, &[&["ucp_put_bw", "ucp_get", "stream_bw", "ucp_am_bw"]], &["-s 100001 --heap"]);
}

#[test]
fn threads_sleeping_and_error_handlers_go_with_every_test() {
    for peer in ["--pair UCX_TLS=sm", "--pair UCX_TLS=tcp", "-l"] {
        let flags = ["-T 3 -M multi -e", "-E sleep -M serialized"];
        check(&format!("{peer} --verify"), &[TAGS, OTHERS, ATOMICS, MULTI], &flags);
    }
}

#[test]
fn a_server_runs_every_test_of_its_client() {
    let (server, port) = server("--verify");
    let tests = [TAGS, OTHERS, ATOMICS, MULTI];
    check(&format!("127.0.0.1 -p {port} --verify"), &tests, &["-I -m host", "-T 2"]);
    let served = server.finish();
    assert_eq!((served.code, served.out.matches("protocol layer").count()), (Some(0), 32));
}

#[test]
fn headers_copies_and_reposted_buffers_are_verified() {
    for peer in ["--pair --verify UCX_TLS=sm", "--pair --verify UCX_TLS=tcp"] {
        check(peer, &[&["ucp_am_lat", "ucp_am_bw"]], &["-s 0 -H 33", "-s 5000 -H 8 -y"]);
        check(peer, &[MULTI], &["-s 64 -n 2000", "-s 40000 -C"]);
    }
}

#[test]
fn a_flag_that_cannot_apply_is_named() {
    for (words, cause) in [
        ("am_lat -x shm -T 2", "-T is for the UCP tests"),
        ("put_bw -x shm -E sleep", "-E is for the UCP tests"),
        ("fadd -x shm -e", "-e is for the UCP tests"),
        ("get -x shm -z", "-z is for the UCP tests"),
        ("mem_reg -M multi", "-M is for the UCP tests"),
        ("tag_bw -T 0", "-T takes 1 to"),
        ("tag_bw -M many", "many"),
        ("tag_bw -m rocm", "rocm"),
        ("tag_bw -m cuda UCX_TLS=sm", "cuda:0 memory cannot be used"),
        ("ucp_get -m host,cuda-managed UCX_TLS=tcp", "memory cannot be used"),
        ("tag_bw -m host,host,host", "-m takes"),
        ("tag_bw -z -D iov", "-D contig"),
        ("tag_bw -y", "-y is for"),
        ("ucp_fadd -s 16", "4 or 8"),
        ("ucp_add -D iov", "-D takes contig"),
        ("ucp_put_bw -D contig,iov", "contiguous"),
        ("ucp_get -s 0", "at least 1"),
        ("stream_bw -U", "tag tests"),
        ("multi_recv_bw -z", "no handle"),
        ("ucp_am_bw -H 100000000", "-H must be at most"),
        ("ucp_am_bw -H 100000000 -T 2", "-H must be at most"),
    ] {
        assert_fails(start(PERFTEST, &format!("--pair -t {words}")).finish(), cause);
    }
}

#[test]
fn info_shows_the_lanes_and_protocols_of_an_endpoint() {
    for (words, lane) in [("UCX_TLS=sm", "shm/memory"), ("-u tw UCX_TLS=tcp", "tcp/lo")] {
        let shown = succeed(INFO, &format!("-e {words}"));
        let (lanes, table) = shown.split_once("tag or active message from").unwrap();
        assert!(lanes.starts_with("lanes:\n") && lanes.contains(lane), "{shown}");
        assert!(table.contains(&format!("eager over {lane} (")), "{shown}");
    }
    assert!(succeed(INFO, "-e UCX_RNDV_THRESH=1k").contains("limited by UCX_RNDV_THRESH=1K"));
    assert_fails(start(INFO, "-e -u q").finish(), "letters");
}

#[test]
fn proto_info_prints_the_table_beside_the_results() {
    let words = "--pair -t tag_bw -s 1m -n 5 --json UCX_TLS=tcp UCX_PROTO_INFO=y";
    let outcome = start(PERFTEST, words).finish();
    assert_eq!(outcome.code, Some(0), "{}", outcome.err);
    assert_eq!(serde_json::from_str::<Value>(&outcome.out).unwrap()["iterations"], 5);
    for expected in ["lanes:", "eager over tcp/lo (", "rendezvous", "put with a key for tcp/lo"] {
        assert!(outcome.err.contains(expected), "{expected}: {}", outcome.err);
    }
}
