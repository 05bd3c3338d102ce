//! Finding and changing the envelopes in packed addresses and keys.

use std::ops::Range;

use ucs::envelope::{Format, OVERHEAD};

/// Where the envelopes in `bytes` are, each before those inside it.
pub fn envelopes(bytes: &[u8]) -> Vec<Range<usize>> {
    let envelope_at = |start: usize| match bytes[start..] {
        [b'U', b'A'..=b'Z', b'a'..=b'z', _, a, b, c, d, ..] => {
            let end = start + OVERHEAD + u32::from_le_bytes([a, b, c, d]) as usize;
            (end <= bytes.len()).then_some(start..end)
        }
        _ => None,
    };
    (0..bytes.len()).filter_map(envelope_at).collect()
}

/// The first envelope in `bytes` that begins with `magic`.
#[track_caller]
pub fn find(bytes: &[u8], magic: &[u8]) -> Range<usize> {
    envelopes(bytes).into_iter().find(|found| bytes[found.start..].starts_with(magic)).unwrap()
}

/// Gives every envelope in `bytes` the right checksums.
pub fn reseal(bytes: &mut [u8]) {
    for range in envelopes(bytes).into_iter().rev() {
        let (envelope, mut sealed) = (&mut bytes[range], Vec::new());
        let magic = [envelope[0], envelope[1], envelope[2]];
        Format { name: "", magic, version: envelope[3] }
            .seal(&mut sealed, |out| out.extend(&envelope[OVERHEAD..]));
        envelope.copy_from_slice(&sealed);
    }
}
