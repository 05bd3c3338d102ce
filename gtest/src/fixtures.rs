//! The samples in `gtest/fixtures`, which never change.

/// One packed object or frame.
pub struct Sample {
    /// The name of its format.
    pub kind: &'static str,
    /// What it means.
    pub values: &'static str,
    /// The thing itself.
    pub bytes: Vec<u8>,
}

const VERSION_1: [&str; 7] = [
    include_str!("../fixtures/v1/addresses.txt"),
    include_str!("../fixtures/v1/keys.txt"),
    include_str!("../fixtures/v1/listener.txt"),
    include_str!("../fixtures/v1/rc.txt"),
    include_str!("../fixtures/v1/shm.txt"),
    include_str!("../fixtures/v1/tcp.txt"),
    include_str!("../fixtures/v1/ucp.txt"),
];

/// Every sample of format version 1. Nothing may connect to what they name.
pub fn samples() -> impl Iterator<Item = Sample> {
    // The first paragraph of a file is a comment.
    VERSION_1.into_iter().flat_map(|file| file.split("\n\n").skip(1)).map(|paragraph| {
        let mut lines = paragraph.lines();
        let (kind, values) = (lines.next().unwrap(), lines.next().unwrap());
        let digits: String = lines.flat_map(str::split_whitespace).collect();
        let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
        Sample { kind, values, bytes: (0..digits.len()).step_by(2).map(byte).collect() }
    })
}

/// The first sample of this `kind`.
pub fn sample(kind: &str) -> Sample {
    samples().find(|sample| sample.kind == kind).expect("there is a sample of that kind")
}
