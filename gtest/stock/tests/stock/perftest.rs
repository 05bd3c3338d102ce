//! Stock UCX on the model.

use crate::run::{in_tree, on_model, path_from};

const CHUNKED: &str = "UCX_IB_REG_MT_THRESH=64k UCX_IB_REG_MT_CHUNK=16k";

/// Runs `ucx_perftest` between two processes, and gives the log.
fn perftest(settings: &str, arguments: &str) -> String {
    let program = format!("{}/bin/ucx_perftest", path_from("contrib/peers", "ucx"));
    let pair =
        ["unshare", "--map-root-user", "--net", &in_tree("gtest/stock/tests/pair"), &program];
    let log = on_model(settings, &pair, &format!("{arguments} -n 100 -w 5")).clean();
    let closed = log.lines().filter(|line| line.starts_with("CLOSE_DEVICE leaked=0x0 ")).count();
    assert_eq!(closed, log.matches("OPEN_DEVICE").count(), "the model counts leaks wrongly");
    log
}

#[test]
#[ignore = "needs stock UCX"]
fn rc_verbs_moves_data_with_and_without_chunks() {
    for test in ["put_bw -D zcopy -s 100000", "get -D zcopy -s 100000", "fadd"] {
        for settings in ["", CHUNKED] {
            let log = perftest(settings, &format!("-x rc_verbs -d mlx5_0:1 -t {test}"));
            assert!(log.contains("CREATE_MKEY"), "stock did not open its DevX domain");
            assert_eq!(log.contains(" log_entity_size=0xe "), settings == CHUNKED, "{test}");
        }
    }
}

#[test]
#[ignore = "needs stock UCX"]
fn rc_mlx5_moves_data() {
    for (test, opcode) in [
        ("am_lat", 0xa),
        ("put_bw", 0x8),
        ("get -D zcopy -s 1000", 0x10),
        ("fadd", 0x12),
        ("fadd -s 4", 0x15),
    ] {
        let log = perftest("", &format!("-x rc_mlx5 -d mlx5_0:1 -t {test}"));
        assert!(log.matches(&format!(" opcode={opcode:#x} ")).count() >= 100, "{test}");
    }
}

/// `put_lat` waits to see the bytes that its peer wrote, so they must land in the right place.
#[test]
#[ignore = "needs stock UCX"]
fn both_transports_write_through_chunks_over_roce() {
    for transport in ["rc_verbs", "rc_mlx5"] {
        let arguments = format!("-x {transport} -d mlx5_0:1 -t put_lat -D zcopy -s 100000");
        perftest(&format!("MLX5_MODEL=link=roce {CHUNKED}"), &arguments);
    }
}

/// ucp connects over UD, and in this mode sleeps until the adapter raises an event.
#[test]
#[ignore = "needs stock UCX"]
fn ucp_connects_and_sleeps() {
    for (transport, link) in [("rc_verbs", "roce"), ("rc_mlx5", "ib")] {
        let settings = format!("UCX_TLS=\\{transport},ud_verbs:aux MLX5_MODEL=link={link}");
        assert!(perftest(&settings, "-t tag_lat -s 100000 -E sleep").contains("type=\"UD\""));
    }
}

/// Stock counts the padding before an unaligned start twice. When the memory ends on a chunk's
/// boundary, the window of its revocable key is then longer than its entries.
#[test]
#[ignore = "needs stock UCX"]
fn the_overlong_window_is_refused() {
    let (twin, settings) =
        (path_from("contrib/stock-twin", "--path"), CHUNKED.replace("64k", "16k"));
    on_model(&settings, &[&twin], "register 4096 45056 revocable").clean();
    let run = on_model(&settings, &[&twin], "register 4104 45048 revocable");
    let refused: Vec<_> = run.log.lines().filter(|line| line.contains(" refused=")).collect();
    let [line] = refused[..] else { panic!("{refused:?}") };
    assert!(line.contains(" len=0xc008 ") && line.contains("window size exceed"), "{line}");
    assert!(!run.output.status.success());
}
