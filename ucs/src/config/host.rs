//! The lines of `ucx.conf` that keep the rest of a section to some hosts, such as `CPU vendor=AMD`.

use std::ffi::CString;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::sync::LazyLock;

const UNKNOWN: &str = "unknown";

/// The host, in UCX's words.
struct Host {
    vendor: &'static str,
    model: &'static str,
    product: String,
}

static HOST: LazyLock<Host> = LazyLock::new(|| {
    // The first processor's paragraph is enough, and the whole file is slow to make.
    let lines = File::open("/proc/cpuinfo").into_iter().flat_map(|f| BufReader::new(f).lines());
    let first: Vec<_> = lines.map_while(|line| line.ok().filter(|l| !l.is_empty())).collect();
    let (vendor, model) = identify(&first.join("\n"));
    let product = std::fs::read_to_string("/sys/devices/virtual/dmi/id/product_name");
    Host { vendor, model, product: product.as_deref().unwrap_or(UNKNOWN).trim().into() }
});

/// The vendor and the model of the processor that a paragraph of `/proc/cpuinfo` describes.
fn identify(cpuinfo: &str) -> (&'static str, &'static str) {
    let field = |name: &str| {
        let mut pairs = cpuinfo.lines().filter_map(|line| line.split_once(':'));
        pairs.find(|(key, _)| key.trim() == name).map_or("", |(_, value)| value.trim())
    };
    let number = |name| field(name).parse().unwrap_or(0);
    let x86 = |vendor| (vendor, x86_model(vendor, number("cpu family"), number("model")));
    match (field("vendor_id"), field("CPU implementer"), field("CPU part")) {
        ("GenuineIntel", ..) => x86("Intel"),
        ("AuthenticAMD", ..) => x86("AMD"),
        ("CentaurHauls" | "Shanghai", ..) => x86("Zhaoxin"),
        (_, "", _) => (UNKNOWN, UNKNOWN),
        (_, "0x46", "0x001") => ("Fujitsu ARM", "FUJITSU-A64FX"),
        (_, "0x46", "0x003") => ("Fujitsu ARM", "FUJITSU-MONAKA"),
        (_, "0x46", _) => ("Fujitsu ARM", "ARM 64-bit"),
        (_, "0x41" | "0x4e", "0xd4f") => ("Nvidia", "Grace"),
        (_, "0x41" | "0x4e", "0x010") => ("Nvidia", "Vera"),
        (_, "0x41" | "0x4e", _) => ("Nvidia", "ARM 64-bit"),
        _ => ("Generic ARM", "ARM 64-bit"),
    }
}

/// Only the models that UCX names, so that a section applies to the same hosts under both.
fn x86_model(vendor: &str, family: u32, model: u32) -> &'static str {
    match (vendor, family, model) {
        ("Intel", 6, 0x1a | 0x1e | 0x1f | 0x2e) => "Nehalem",
        ("Intel", 6, 0x25 | 0x2c | 0x2f) => "Westmere",
        ("Intel", 6, 0x2a | 0x2d) => "SandyBridge",
        ("Intel", 6, 0x3a | 0x3e) => "IvyBridge",
        ("Intel", 6, 0x3c | 0x3f | 0x45 | 0x46) => "Haswell",
        ("Intel", 6, 0x3d | 0x47 | 0x4f | 0x56) => "Broadwell",
        ("Intel", 6, 0x4e | 0x55 | 0x5e) => "Skylake",
        ("Intel", 6, 0x6a | 0x6c | 0x7e) => "Icelake",
        ("Intel", 6, 0xcf) => "Emerald Rapids",
        ("AMD", 0x17, 0x29) => "Naples",
        ("AMD", 0x17, 0x31) => "Rome",
        ("AMD", 0x19, 0x00 | 0x01) => "Milan",
        ("AMD", 0x19, 0x11 | 0x90) => "Genoa",
        ("AMD", 0x1a, _) => "Turin",
        ("Zhaoxin", 6, 0x0f) => "Zhangjiang",
        ("Zhaoxin", 7, 0x1b) => "Wudaokou",
        ("Zhaoxin", 7, 0x3b) => "Lujiazui",
        _ => UNKNOWN,
    }
}

/// Whether this host's property `name` matches the shell's `pattern`, if there is such a property.
pub(super) fn matches(name: &str, pattern: &str) -> Option<bool> {
    let spelled = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase();
    let value = match &*spelled(name) {
        "cpu vendor" => HOST.vendor,
        "cpu model" => HOST.model,
        "product name" => &HOST.product,
        _ => return None,
    };
    let [pattern, value] = [pattern, value].map(|t| CString::new(spelled(t)).unwrap_or_default());
    #[allow(unsafe_code)]
    // SAFETY: both strings are terminated, and outlive the call.
    Some(unsafe { libc::fnmatch(pattern.as_ptr(), value.as_ptr(), 0) } == 0)
}

#[test]
fn processors_have_the_names_that_ucx_gives_them() {
    let x86 = |vendor, family, model| {
        format!(
            "vendor_id\t: {vendor}\ncpu family\t: {family}\nmodel name\t: 7\nmodel\t\t: {model}"
        )
    };
    assert_eq!(identify(&x86("GenuineIntel", 6, 85)), ("Intel", "Skylake"));
    assert_eq!(identify(&x86("GenuineIntel", 6, 1)), ("Intel", UNKNOWN));
    assert_eq!(identify(&x86("AuthenticAMD", 25, 1)), ("AMD", "Milan"));
    assert_eq!(identify("CPU implementer\t: 0x41\nCPU part\t: 0xd4f"), ("Nvidia", "Grace"));
    assert_eq!(identify(""), (UNKNOWN, UNKNOWN));
}
