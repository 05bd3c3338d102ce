//! ucr's rc_mlx5 entries against stock's, segment by segment, for the same operations.
//!
//! docs/mlx5-model.md gives the reason for each difference.

use crate::fields::{ARENA, Fields, after, differences, field, number, pairs, twin_logs};

const DIFFERENCES: [&str; 11] = [
    "add64.0.control.flags: 0x0, 0x8",
    "am_bcopy.0.control.flags: 0x0, 0x2",
    "am_bcopy.0.control.imm: set, 0x0",
    "am_bcopy.0.control.opcode: 0xb, 0xa",
    "am_bcopy.1.data.length: 0x3e8, 0x3ea",
    "am_short.0.control.flags: 0x0, 0x2",
    "am_short.0.control.imm: set, 0x0",
    "am_short.0.control.opcode: 0xb, 0xa",
    "am_short.1.inline.bytes: 88776655443322116162636465666768, 000388776655443322116162636465666768",
    "am_short.1.inline.length: 0x10, 0x12",
    "put_bcopy.0.control.flags: 0x0, 0x8",
];

/// The adapter chooses key values, so a key is told by what it is over.
fn role(log: &str, key: &str) -> &'static str {
    let made = |line: &&str| pairs(line).any(|pair| pair == ("mkey", key));
    match log.lines().find(made).unwrap() {
        line if line.starts_with("CREATE_MKEY") => "the atomic key",
        line if number(field(line, "addr")) == ARENA => "the region",
        _ => "a bounce buffer",
    }
}

/// Each operation's entry, and how much of it reached the UAR.
fn entries(log: &str) -> Fields {
    let (mut fields, mut previous) = (Fields::new(), None);
    let marks = log.lines().filter_map(|line| line.strip_prefix("MARK "));
    for operation in marks.filter(|&mark| mark != "end") {
        let mut set =
            |name: String, value: &str| fields.insert(format!("{operation}.{name}"), value.into());
        // A transport's own traffic may follow the operation's entry.
        let mut posted = after(log, operation).filter(|line| line.starts_with("WQE"));
        let entry = posted.next().expect(operation);
        for (index, segment) in entry.split(" | ").enumerate() {
            let kind = if index == 0 { "control" } else { segment.split(' ').next().unwrap() };
            let key = pairs(segment).find(|it| it.0.ends_with("key")).map(|it| role(log, it.1));
            for (name, value) in pairs(segment) {
                let value = match (name, key) {
                    // The adapter has checked these.
                    ("index" | "qpn", _) | ("addr", Some("a bounce buffer")) => continue,
                    ("lkey" | "rkey", Some(role)) => role,
                    ("imm", _) if value != "0x0" => "set",
                    _ => value,
                };
                set(format!("{index}.{kind}.{name}"), value);
            }
        }
        let doorbell = after(log, operation).find(|line| line.starts_with("DOORBELL")).unwrap();
        let register = if field(doorbell, "even") == "0x0" { "odd" } else { "even" };
        set("doorbell.bytes".into(), field(doorbell, register));
        assert_ne!(previous, Some(register), "BlueFlame registers must alternate");
        let is_blueflame = field(doorbell, register) == field(doorbell, "entry");
        previous = (is_blueflame && posted.next().is_none()).then_some(register);
    }
    fields
}

#[test]
#[ignore = "needs stock UCX"]
fn entries_and_doorbells() {
    for settings in ["", "MLX5_MODEL=blueflame=n"] {
        let found = differences(
            twin_logs(&format!("UCX_TLS=rc_mlx5 {settings}"), "post").map(|log| entries(&log)),
        );
        assert_eq!(found, DIFFERENCES, "{settings}");
    }
}
