//! Settings: UCX's spellings, and errors that name the variable.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use proptest::prelude::*;
use ucp::{Auto, Config, Context, NameList, Settings, Size, Status};
use ucs::config::Value;

fn read(name: &str, value: &str) -> Config {
    Config::from_vars([(name, value)]).unwrap()
}

fn transports(settings: &str) -> Vec<&'static str> {
    let config = gtest::config(settings).uct;
    let found = uct::discover(&config, &uct::components(&config)).unwrap();
    found.resources.iter().map(|resource| resource.device.transport).collect()
}

#[test]
fn sizes_are_spelled_as_in_ucx() {
    for (text, bytes) in [
        ("4G", 4 << 30),
        ("128k", 128 << 10),
        ("128KB", 128 << 10),
        ("2MiB", 2 << 20),
        ("17", 17),
        ("9b", 9),
        ("INF", usize::MAX),
    ] {
        assert_eq!(Size::parse(text), Some(Size(bytes)), "{text}");
    }
    for text in ["", "k", "-1", "1.5M", "4x", "1ib", "99999999999999999999", "17000000T", "0x10"] {
        assert_eq!(Size::parse(text), None, "{text}");
    }
}

#[test]
fn switches_and_times_take_any_letter_case() {
    for (text, value) in
        [("y", true), ("YES", true), ("On", true), ("1", true), ("N", false), (" off ", false)]
    {
        assert_eq!(read("UCX_TCP_GATHER", text).uct.tcp.gather, value, "{text}");
    }
    for (text, millis) in
        [("2", 2000), ("1.5S", 1500), ("10000000.00us", 10_000), ("1m", 60_000), ("7ms", 7)]
    {
        assert_eq!(
            read("UCX_TCP_KEEPIDLE", text).uct.tcp.keep_idle,
            Duration::from_millis(millis),
            "{text}"
        );
    }
    assert_eq!(read("UCX_LOG_LEVEL", "DeBuG").log_level, ucs::log::Level::Debug);
}

#[test]
fn the_rendezvous_threshold_takes_ucx_keys() {
    let threshold = |text| {
        let threshold = read("UCX_RNDV_THRESH", text).rndv_thresh;
        (threshold.intra, threshold.inter)
    };
    assert_eq!(threshold("AUTO"), (Auto::Auto, Auto::Auto));
    assert_eq!(threshold("8k"), (Auto::Is(Size(8192)), Auto::Is(Size(8192))));
    assert_eq!(threshold("inter:inf"), (Auto::Auto, Auto::Is(Size::INFINITE)));
    assert_eq!(threshold("Intra:1k, 5"), (Auto::Is(Size(1024)), Auto::Is(Size(5))));
}

#[test]
fn device_lists_expand_ranges() {
    let names = ["mlx5_0:1", "mlx5_1:1", "lo"].map(String::from).to_vec();
    assert_eq!(
        read("UCX_NET_DEVICES", "^mlx5_[0-1]:1, lo").uct.net_devices,
        NameList::Except(names)
    );
}

#[test]
fn transport_names_select_as_in_ucx() {
    assert_eq!(transports("TLS=all"), ["self", "shm", "cma", "tcp"]);
    assert_eq!(transports("TLS=SM"), ["shm", "cma"]);
    assert_eq!(transports("TLS=shm,self"), ["self", "shm", "cma"]);
    assert_eq!(transports(r"TLS=\shm"), ["shm"]);
    assert_eq!(transports("TLS=posix"), ["shm"]);
    assert_eq!(transports("TLS=^sm"), ["self", "tcp"]);
    assert_eq!(transports("TLS=rc,cuda_copy,ud:aux,tcp"), ["tcp"]);
}

#[test]
fn a_selection_that_cannot_work_says_which_variable_is_at_fault() {
    for (settings, words) in [
        ("TLS=tpc", &["UCX_TLS", "\"tpc\"", "tcp"][..]),
        ("TLS=^bogus", &["UCX_TLS", "\"bogus\""]),
        ("TLS=rc", &["UCX_TLS=rc", "no transport"]),
        ("TLS=cma", &["UCX_TLS=cma", "carries messages"]),
        ("TLS=tcp NET_DEVICES=nosuch0", &["UCX_NET_DEVICES=nosuch0", "lo"]),
    ] {
        let error =
            Context::new(gtest::config(settings)).and_then(|c| c.worker()).unwrap_err().to_string();
        assert!(words.iter().all(|word| error.contains(word)), "{settings}: {error}");
    }
}

#[test]
fn every_setting_refuses_nonsense_by_name_and_says_what_it_takes() {
    for setting in Config::default().describe() {
        for nonsense in [&b""[..], b"^^,", b"\xff\xfe", b"a\nb"] {
            let error =
                Config::from_vars([(&setting.name, OsStr::from_bytes(nonsense))]).unwrap_err();
            let text = error.to_string();
            assert_eq!(error.status(), Status::InvalidParam);
            assert!(text.contains(&setting.name) && text.contains(&setting.syntax), "{text}");
            assert!(!text.contains('\n'), "the value was not escaped: {text}");
        }
    }
}

#[test]
fn every_setting_has_help_and_reads_back_what_it_prints() {
    let mut config = Config::default();
    for setting in config.describe() {
        assert!(setting.help.len() > 20, "{}", setting.name);
        config.set(&setting.name, &setting.value).unwrap();
    }
    assert_eq!(config, Config::default());
    assert_eq!(config.set("NO_SUCH", "1").unwrap_err().status(), Status::NoElement);
}

proptest! {
    #![proptest_config(gtest::cases(512))]

    #[test]
    fn any_text_is_refused_or_survives_printing(
        text in "[-0-9.,:^\\[\\] ]{0,8}(k|G|ms|inf|auto|intra:|all|y|\\PC){0,2}",
    ) {
        for setting in Config::default().describe() {
            let mut config = Config::default();
            if config.set(&setting.name, &text).is_err() {
                prop_assert_eq!(&config, &Config::default());
                continue;
            }
            let printed = config.describe().into_iter().map(|setting| (setting.name, setting.value));
            prop_assert_eq!(Config::from_vars(printed).unwrap(), config);
        }
    }
}
