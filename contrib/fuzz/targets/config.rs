//! `ucx.conf` and the value of every setting. A file that begins with `#!` is then put to use.
#![no_main]

use ucp::{Config, Context, Settings};
use ucr_fuzz::{begin, settle};
use ucs::config::from_text;

fn seeds() -> Vec<Vec<u8>> {
    let mut texts = vec![
        "[AMD] ; hosts\r\nCPU vendor=AMD\r\nCPU model : [MG]*\r\nProduct Name=?\r\n[all]".into(),
        "UCX_TLS=^\\sm,rc:aux\nUCX_NET_DEVICES=eth[0-3] # four\nUCX_RNDV_THRESH=intra:1k,inter:inf"
            .into(),
    ];
    for setting in Config::default().describe() {
        let values = [&*setting.value, "0", "inf"];
        texts.extend(values.map(|value| format!("#!\n{}={value}", setting.name)));
    }
    let utf16 = format!("\u{feff}{}", texts[0]).encode_utf16().flat_map(u16::to_le_bytes).collect();
    texts.into_iter().map(String::into_bytes).chain([utf16]).collect()
}

/// Settings that were accepted give an error, or a worker that can send.
fn put_to_use(mut config: Config) {
    for (name, value) in [("LOG_LEVEL", "fatal"), ("PROTO_INFO", "n"), ("TCP_LINGER", "0")] {
        config.set(name, value).unwrap();
    }
    // The adapter model would take nearly all of the time.
    config.set("NET_DEVICES", "lo").unwrap();
    let Ok(context) = Context::new(config) else { return };
    let worker = || context.worker_builder().with_wakeup(true).build();
    let (Ok(sender), Ok(receiver)) = (worker(), worker()) else { return };
    let Ok(endpoint) = sender.connect(receiver.address()) else { return };
    let _sends = [8, 20_000].map(|len| endpoint.tag_send(1, vec![0; len]));
    let _receives = [8, 20_000].map(|len| receiver.tag_recv(1, 1, vec![0; len]));
    let _close = endpoint.close();
    [&sender, &receiver].repeat(3).into_iter().for_each(settle);
}

libfuzzer_sys::fuzz_target!(init: begin(seeds), |input: &[u8]| {
    ucs::log::set_level(ucs::log::Level::Fatal);
    let config: Config = match from_text("fuzzed", &ucs::text::decode(input)) {
        Ok(config) => config,
        Err(error) => return assert!(error.to_string().starts_with("fuzzed:"), "{error}"),
    };
    let printed = config.describe().into_iter().map(|setting| (setting.name, setting.value));
    assert_eq!(Config::from_vars(printed).as_ref(), Ok(&config), "it does not read what it prints");
    if input.starts_with(b"#!") {
        put_to_use(config);
    }
});
