//! The two programs, run as a user runs them. Nothing here judges speed.

mod batch;
mod doctor;
mod protocol;
mod settings;
mod sweep;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

const PERFTEST: &str = env!("CARGO_BIN_EXE_uct_perftest");
const INFO: &str = env!("CARGO_BIN_EXE_uct_info");
const DEADLINE: Duration = Duration::from_secs(120);

struct Running(Child);

struct Outcome {
    code: Option<i32>,
    out: String,
    err: String,
}

/// Starts `program`, apart from the settings of this host and user.
fn start(program: &str, words: &str) -> Running {
    let mut command = Command::new(program);
    command.env_clear().env("UCX_NET_DEVICES", "lo").env("UCX_CMA_ALLOW_PTRACE", "y");
    command.env("UCX_CONFIG_FILES", "n");
    Running::of(command, words)
}

impl Running {
    /// Words of the form `UCX_NAME=value` go to the environment, and the others are arguments.
    fn of(mut command: Command, words: &str) -> Self {
        let (settings, flags): (Vec<_>, Vec<_>) =
            words.split_whitespace().partition(|word| word.starts_with("UCX_"));
        command.args(flags).envs(settings.iter().filter_map(|setting| setting.split_once('=')));
        Self(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
    }

    fn finish(mut self) -> Outcome {
        let begun = Instant::now();
        while self.0.try_wait().unwrap().is_none() {
            assert!(begun.elapsed() < DEADLINE, "the program hangs");
            std::thread::sleep(Duration::from_millis(2));
        }
        let out = std::io::read_to_string(self.0.stdout.take().unwrap()).unwrap();
        let err = std::io::read_to_string(self.0.stderr.take().unwrap()).unwrap();
        Outcome { code: self.0.wait().unwrap().code(), out, err }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

#[track_caller]
fn succeed(program: &str, words: &str) -> String {
    let outcome = start(program, words).finish();
    assert_eq!((outcome.code, &*outcome.err), (Some(0), ""), "{words}");
    outcome.out
}

#[track_caller]
fn assert_fails(outcome: Outcome, cause: &str) {
    assert!(
        matches!(outcome.code, Some(1 | 2)) && outcome.err.contains(cause),
        "{:?}: {}",
        outcome.code,
        outcome.err
    );
}

/// A server that is listening, and its port.
fn server(words: &str) -> (Running, u16) {
    // Another test may take the port between our finding it free and the server's binding it.
    let attempt = |_| {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut server = start(PERFTEST, &format!("-p {port} {words}"));
        let listening = server
            .0
            .stdout
            .as_mut()
            .unwrap()
            .read_exact(&mut [0; "Waiting for connection...\n".len()]);
        listening.ok().map(|()| (server, port))
    };
    (0..5).find_map(attempt).expect("the server did not start")
}

fn check_verified_run(words: &str) {
    let record: Value =
        serde_json::from_str(&succeed(PERFTEST, &format!("{words} --verify --json -n 300")))
            .unwrap();
    assert_eq!(
        (&record["iterations"], &record["verified"]),
        (&300.into(), &true.into()),
        "{words}"
    );
    assert!(record["overall_message_rate"].as_f64().unwrap() > 0.0);
    succeed(PERFTEST, &format!("{words} -f -n 300"));
}

#[test]
fn every_uct_test_passes_verified_on_every_transport_that_has_it() {
    for peer in [
        "--pair -x posix -d memory",
        "--pair -x tcp -d lo",
        "--pair -x self",
        "-l -x shm",
        "--pair -x cma",
    ] {
        for test in ["put_lat", "put_bw", "get", "get_bw"] {
            for flags in ["-s 1", "-s 5001 -D bcopy", "-s 100,200000 -D zcopy"] {
                check_verified_run(&format!("{peer} -t {test} {flags}"));
            }
        }
        if !peer.contains("cma") {
            for test in ["add_lat", "add_mr", "fadd", "swap", "cswap"] {
                ["-s 4", "-s 8"]
                    .iter()
                    .for_each(|size| check_verified_run(&format!("{peer} -t {test} {size}")));
            }
            let zcopy = peer.contains("tcp").then_some("-s 100,300000 -D zcopy -H 20");
            for flags in
                ["-s 8", "-s 30000 -D bcopy -W 2", "-s 3,50 -D shortiov"].into_iter().chain(zcopy)
            {
                ["am_lat", "am_bw"]
                    .iter()
                    .for_each(|test| check_verified_run(&format!("{peer} -t {test} {flags}")));
            }
        }
    }
}

/// The words that select the adapter of `contrib/test-rdma`, and its `ADAPTER:PORT`.
fn adapter() -> (String, String) {
    let port = std::env::var("UCR_TEST_RDMA").expect("this test needs an adapter");
    let fabric = std::env::vars().filter(|(name, _)| name.starts_with("UCX_IB_"));
    let fabric: String = fabric.map(|(name, value)| format!(" {name}={value}")).collect();
    (format!("UCX_NET_DEVICES={port}{fabric}"), port)
}

#[test]
#[ignore = "needs an adapter: run contrib/test-rdma"]
fn every_uct_test_passes_verified_over_rdma() {
    let (settings, port) = adapter();
    let peer = format!("{settings} --pair -x rc_verbs -d {port}");
    for test in [
        "am_lat -s 8",
        "am_bw -s 100,8000 -D zcopy -H 20",
        "put_lat -s 5001 -D bcopy",
        "put_bw -s 100,200000 -D zcopy",
        "get -s 5001 -D bcopy",
        "get_bw -s 100,200000 -D zcopy",
        "add_lat",
        "add_mr",
        "fadd",
        "cswap",
    ] {
        let printed = succeed(PERFTEST, &format!("{peer} -t {test} --verify --json -n 20 -w 2"));
        assert_eq!(serde_json::from_str::<Value>(&printed).unwrap()["verified"], true, "{test}");
    }
    assert_fails(start(PERFTEST, &format!("{peer} -t swap")).finish(), "does not support swap");
    let listed = succeed(INFO, &format!("{settings} -d"));
    assert!(listed.contains(&format!("rc_verbs, device: {port}\n")), "{listed}");
    assert!(listed.contains("atomics 64    add, compare_swap\n"), "{listed}");
}

#[test]
fn info_says_why_there_is_no_adapter_to_use() {
    let listed = succeed(INFO, "-d");
    let why = listed.lines().find_map(|line| line.strip_prefix("Not available: rc_verbs: "));
    let causes = ["cannot load libibverbs", "this host has no", "UCX_NET_DEVICES=lo names no"];
    assert!(causes.iter().any(|cause| why.unwrap().starts_with(cause)), "{listed}");
}

#[test]
fn a_client_gets_the_table_and_csv_of_ucx_perftest() {
    let (first, port) = server("");
    let table = succeed(PERFTEST, &format!("127.0.0.1 -p {port} -t tag_lat -n 1000 -f"));
    let lines: Vec<_> = table.lines().collect();
    assert_eq!(
        lines[1],
        "|              |              |        latency (usec)        |   bandwidth (MB/s)  |  message rate (msg/s) |"
    );
    assert_eq!(
        lines[3],
        "|     Test     | # iterations | 50.0%ile | average | overall |  average |  overall |  average  |  overall  |"
    );
    assert!(
        lines[5].starts_with("                        1000 ")
            && lines[5].split_whitespace().count() == 8
    );
    let served = first.finish();
    assert!(
        served.code == Some(0) && served.out.contains("| Test:         tag match latency "),
        "{}",
        served.out
    );

    let (_second, port) = server("-6");
    let csv = succeed(PERFTEST, &format!("::1 -p {port} -t tag_bw -s 1024 -n 1000 -f -v"));
    let (header, row) = csv.trim_end().split_once('\n').unwrap();
    assert_eq!(
        header,
        "iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr"
    );
    let cells: Vec<f64> = row.split(',').map(|cell| cell.parse().unwrap()).collect();
    assert_eq!((cells.len(), cells[0]), (8, 1000.0));
    assert!((cells[5] - cells[7] / 1024.0).abs() < 0.02, "bandwidth and rate disagree: {row}");
}

#[test]
fn pair_alone_surveys_every_transport() {
    let rows: Vec<Value> =
        serde_json::from_str(&succeed(PERFTEST, "--pair --json -s 8,1m")).unwrap();
    let transports: Vec<_> =
        rows.iter().step_by(2).map(|row| row["transport"].as_str().unwrap()).collect();
    assert_eq!(transports, ["self/memory", "shm/memory", "cma/memory", "tcp/lo"]);
    let table = succeed(PERFTEST, "--pair UCX_TLS=tcp UCX_NET_DEVICES=all");
    assert!(
        table.starts_with("tcp/lo")
            && table.matches("tcp/").count() == 1
            && table.contains("16M")
            && table.contains("Verified")
    );
}

/// A relay changes the seed that the server is told, so each side finds the other's bytes wrong.
#[test]
fn verification_fails_on_a_wrong_byte() {
    let uct = ["am_bw -x shm", "put_bw -x tcp", "get -x cma"];
    let messages = ["tag_bw -T 2", "tag_lat -s 1m", "stream_bw -z", "ucp_am_bw", "multi_recv_bw"];
    let memory = ["ucp_put_lat", "ucp_put_bw", "ucp_get", "ucp_add", "ucp_cswap -s 4"];
    for test in [&uct[..], &messages, &memory].concat() {
        let is_atomic = test.contains("add") || test.contains("swap");
        let cause = if is_atomic { "wrong data: the word" } else { "wrong data: byte" };
        let ((server, port), relay) = (server(""), TcpListener::bind("127.0.0.1:0").unwrap());
        let client = start(
            PERFTEST,
            &format!(
                "127.0.0.1 -p {} --verify -n 50 -t {test}",
                relay.local_addr().unwrap().port()
            ),
        );
        std::thread::spawn(move || {
            let (mut to_client, mut to_server) =
                (relay.accept()?.0, TcpStream::connect(("127.0.0.1", port))?);
            let (from_client, mut from_server) = (to_client.try_clone()?, to_server.try_clone()?);
            std::thread::spawn(move || std::io::copy(&mut from_server, &mut to_client));
            BufReader::new(from_client).lines().try_for_each(|line| {
                writeln!(to_server, "{}", line?.replace("\"seed\":", "\"seed\":1"))
            })
        });
        assert_fails(client.finish(), cause);
        assert_fails(server.finish(), cause);
    }
}

#[test]
fn a_server_told_to_verify_does_not_run_unverified() {
    let (_server, port) = server("--verify");
    assert_fails(start(PERFTEST, &format!("127.0.0.1 -p {port} -t tag_lat")).finish(), "--verify");
}

#[test]
fn mistakes_are_named() {
    for (words, cause) in [
        ("--bogus", "--bogus"),
        ("-l -t nope", "nope"),
        ("-l", "-t"),
        ("-l --pair", "cannot be used with"),
        ("-l -t tag_bw -s 12q", "12q"),
        ("-l -t tag_bw -s inf", "-s"),
        ("-l -t tag_bw -s 900G", "966367641600 bytes"),
        ("-l -t tag_bw -n 0", "-n"),
        ("-l -t tag_bw -D zcopy", "contig, iov"),
        ("-l -t am_lat", "-x"),
        ("-l -t am_lat -x shm -s 4", "at least 8"),
        ("--pair -t am_lat -x shm -s 1m -D bcopy", "-s is over"),
        ("--pair -t am_lat -x shm -D zcopy", "does not support"),
        ("--pair -t fadd -x cma", "does not support"),
        ("--pair -t am_lat -x tpc", "\"tpc\""),
        ("--pair -t am_lat -x tcp -d eth0", "--pair"),
        ("--pair -t tag_lat -c 1023", "-c"),
        ("--pair -t tag_lat -c 0,99999", "-c 99999"),
        ("--pair -t tag_lat UCX_RNDV_THRESH=soon", "UCX_RNDV_THRESH cannot be \"soon\""),
    ] {
        assert_fails(start(PERFTEST, words).finish(), cause);
    }
    assert_fails(start(INFO, "-z").finish(), "-z");
    assert_fails(start(INFO, "-d UCX_TLS=bogus").finish(), "UCX_TLS");
}

#[test]
fn a_port_in_use_an_absent_server_and_a_stranger_are_named() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    assert_fails(
        start(PERFTEST, &format!("-p {port}")).finish(),
        &format!("port {port} (see -p): Address already in use"),
    );
    // The local port of a connection has no listener, and stays ours.
    let connection = TcpStream::connect(("127.0.0.1", port)).unwrap();
    let unheard = connection.local_addr().unwrap().port();
    assert_fails(
        start(PERFTEST, &format!("127.0.0.1 -p {unheard} -t tag_lat")).finish(),
        "Connection refused",
    );

    let (server, port) = server("");
    TcpStream::connect(("127.0.0.1", port)).unwrap().write_all(b"GET / HTTP/1.1\r\n").unwrap();
    assert_fails(server.finish(), "not a matching uct_perftest");
}

#[test]
fn a_server_that_dies_in_mid_test_ends_the_client() {
    let ucp = ["ucp_put_bw", "ucp_am_lat -E sleep -e", "stream_lat -T 2", "ucp_fadd UCX_TLS=tcp"];
    for test in [["tag_lat", "tag_bw UCX_TLS=tcp", "put_lat -x shm", "get -x cma"], ucp].concat() {
        let (server, port) = server("");
        let mut client =
            start(PERFTEST, &format!("127.0.0.1 -p {port} -n 100000000000 -w 0 -v -t {test}"));
        // The first row comes after a second of measuring.
        client.0.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        drop(server);
        let outcome = client.finish();
        assert!(outcome.code == Some(1) && outcome.err.contains("peer"), "{test}: {}", outcome.err);
    }
}

#[test]
fn uct_info_lists_transports_and_settings() {
    let devices = succeed(INFO, "-d");
    for expected in [
        "Memory domain: shm",
        "Transport: cma",
        "Transport: tcp, device: lo",
        "am bcopy",
        "compare_swap",
    ] {
        assert!(devices.contains(expected), "{expected}");
    }
    let settings = succeed(INFO, "-c UCX_RNDV_THRESH=128k");
    assert!(
        settings.contains("# Default: auto\nUCX_RNDV_THRESH=128K\n")
            && settings.contains("# Gathers a burst")
    );
}
