//! ucr's key commands against stock's, for the same registrations.
//!
//! Every bit of a mailbox is compared. docs/mlx5-model.md gives the reason for each difference.

use crate::fields::{ARENA, Fields, after, differences, field, number, pairs, twin_logs};

const CHUNKED: &str = "UCX_IB_REG_MT_THRESH=16k UCX_IB_REG_MT_CHUNK=16k";
const RELAXED: &str = "UCX_IB_PCI_RELAXED_ORDERING=try";

/// The adapter chooses key values, so an inner key is told by its region: where it lies in the
/// arena, and whether it is relaxed.
fn region(log: &str, key: &str) -> String {
    let line = log.lines().find(|it| it.starts_with("REG_MR") && field(it, "mkey") == key).unwrap();
    let [address, length, access] = ["addr", "len", "access"].map(|it| number(field(line, it)));
    let start = address.wrapping_sub(ARENA);
    format!(
        "{start:#x}..{:#x}{}",
        start + length,
        if access >> 20 & 1 == 1 { " relaxed" } else { "" }
    )
}

/// Differs everywhere or is chosen by the adapter. The model checks `pd` and `object_id` itself.
fn is_left_out(role: &str, name: &str) -> bool {
    ["pd", "mkey", "object_id", "access_key"].contains(&name)
        || name == "mkey_7_0" && !role.starts_with("symmetric")
}

/// The fields of the commands in `lines`, which have these `roles`. The role `-` is skipped.
fn commands<'a>(log: &str, lines: impl Iterator<Item = &'a str>, roles: &str) -> Fields {
    let is_wanted =
        |line: &&str| line.starts_with("CREATE_MKEY") || line.starts_with("ALLOW_OTHER");
    let lines: Vec<_> = lines.filter(is_wanted).collect();
    assert_eq!(lines.len(), roles.split(' ').count(), "{roles}: {lines:#?}");
    let mut fields = Fields::new();
    for (role, line) in roles.split(' ').zip(lines).filter(|(role, _)| *role != "-") {
        let mut set =
            |name: &str, value: &str| fields.insert(format!("{role}.{name}"), value.into());
        for (name, value) in pairs(line).filter(|(name, _)| !is_left_out(role, name)) {
            match value.split(':').collect::<Vec<_>>()[..] {
                [byte_count, key, address] => {
                    set(&format!("{name}.byte_count"), byte_count);
                    set(&format!("{name}.address"), address);
                    set(&format!("{name}.region"), &region(log, key))
                }
                _ => set(name, value),
            };
        }
    }
    fields
}

/// `roles` names the commands in order: ours, and after a `/` stock's if they are others.
#[track_caller]
fn compare(settings: &str, registration: &str, roles: &str, expected: &[&str]) {
    let settings = format!("UCX_IB_XGVMI_UMR_ENABLE=n {settings}");
    let [ours, theirs] = twin_logs(&settings, &format!("register {registration}"));
    let roles = roles.split_once(" / ").unwrap_or((roles, roles));
    let sides = [(&ours, roles.0), (&theirs, roles.1)];
    let found = differences(sides.map(|(log, roles)| commands(log, after(log, "register"), roles)));
    assert_eq!(found, expected, "{settings}: {registration}");
}

/// Page-aligned, and ending on a chunk's boundary.
const ALIGNED: &str = "4096 45056";
/// Starting and ending 8 bytes into a page.
const UNALIGNED: &str = "4104 40960";

#[test]
#[ignore = "needs stock UCX"]
fn keys_over_one_region() {
    for memory in [ALIGNED, UNALIGNED] {
        compare("", &format!("{memory} atomic revocable"), "atomic indirect", &[]);
        compare("", &format!("{memory} export"), "exported allow", &[]);
    }
}

#[test]
#[ignore = "needs stock UCX"]
fn keys_over_aligned_chunks() {
    compare(CHUNKED, &format!("{ALIGNED} atomic revocable"), "joining atomic indirect", &[]);
    compare(CHUNKED, &format!("{ALIGNED} export"), "joining exported allow", &[]);
}

#[test]
#[ignore = "needs stock UCX"]
fn keys_over_unaligned_chunks() {
    compare(
        CHUNKED,
        &format!("{UNALIGNED} atomic revocable"),
        "joining atomic indirect",
        &[
            "atomic.entry0.region: 0x1008..0x4000, 0x1000..0x4000",
            "atomic.len: 0xb008, 0xb010",
            "indirect.entry0.region: 0x1008..0x4000, 0x1000..0x4000",
            "indirect.len: 0xb008, 0xb010",
            "joining.entry0.region: 0x1008..0x4000, 0x1000..0x4000",
        ],
    );
}

#[test]
#[ignore = "needs stock UCX"]
fn symmetric_keys() {
    compare(
        CHUNKED,
        &format!("{UNALIGNED} atomic symmetric"),
        "symmetric symmetric_atomic",
        &["symmetric_atomic.start_addr: 0x2000000000, 0x2000000010"],
    );
}

#[test]
#[ignore = "needs stock UCX"]
fn keys_with_relaxed_ordering() {
    compare(RELAXED, &format!("{ALIGNED} atomic revocable"), "atomic indirect", &[]);
    compare(
        RELAXED,
        &format!("{ALIGNED} export"),
        "- exported allow / exported allow",
        &["exported.entry0.region: 0x1000..0xc000, 0x1000..0xc000 relaxed"],
    );
    let roles = "joining atomic indirect / joining - atomic indirect";
    compare(&format!("{RELAXED} {CHUNKED}"), &format!("{ALIGNED} atomic revocable"), roles, &[]);
}

#[test]
#[ignore = "needs stock UCX"]
fn the_flush_key() {
    let fields = twin_logs("", "register 0 8").map(|log| {
        let opening = log.lines().take_while(|line| !line.starts_with("MARK"));
        let mut fields = commands(&log, opening, "flush allow");
        // Each has a page of its own for it.
        let region = log.lines().find(|line| line.starts_with("REG_MR")).unwrap();
        assert_eq!(fields.remove("flush.entry0.address").unwrap(), field(region, "addr"));
        fields.insert("flush.entry0.region".into(), field(region, "len").into());
        fields
    });
    assert_eq!(differences(fields), ["flush.lw: 0x0, 0x1", "flush.rw: 0x0, 0x1"]);
}
