//! Payloads in which every byte depends on the message and on its place in it.

use ucs::{Result, error};

/// Odd, so that no two of 2<sup>64</sup> messages or words are alike.
const PER_MESSAGE: u64 = 0x9e37_79b9_7f4a_7c15;
const PER_WORD: u64 = 0xd1b5_4a32_d192_ed03;

#[derive(Clone, Copy)]
pub(crate) struct Pattern {
    first_word: u64,
    message: u64,
}

impl Pattern {
    pub(crate) fn new(seed: u64, message: u64) -> Self {
        Self { first_word: seed.wrapping_add(message).wrapping_mul(PER_MESSAGE), message }
    }

    fn word(self, index: usize) -> u64 {
        self.first_word.wrapping_add((index as u64).wrapping_mul(PER_WORD))
    }

    fn byte(self, offset: usize) -> u8 {
        self.word(offset / 8).to_le_bytes()[offset % 8]
    }

    /// Writes the part of the message that starts at `offset`.
    pub(crate) fn fill(self, offset: usize, part: &mut [u8]) {
        let (head, body) = part.split_at_mut((offset.wrapping_neg() % 8).min(part.len()));
        let start = offset + head.len();
        let (words, tail) = body.as_chunks_mut::<8>();
        for (index, word) in words.iter_mut().enumerate() {
            *word = self.word(start / 8 + index).to_le_bytes();
        }
        for (bytes, start) in [(head, offset), (tail, start + 8 * words.len())] {
            bytes.iter_mut().zip(start..).for_each(|(byte, offset)| *byte = self.byte(offset));
        }
    }

    /// Fails at the first byte that is not what [`fill`](Self::fill) writes.
    pub(crate) fn check(self, offset: usize, part: &[u8]) -> Result<()> {
        const BLOCK: usize = 1024;
        let mut expected = [0; BLOCK];
        for (block, start) in part.chunks(BLOCK).zip((offset..).step_by(BLOCK)) {
            let expected = &mut expected[..block.len()];
            self.fill(start, expected);
            if block != expected
                && let Some(at) = block.iter().zip(&*expected).position(|(a, b)| a != b)
            {
                let (message, found, wanted) = (self.message, block[at], expected[at]);
                let at = start + at;
                return Err(error!(
                    Io,
                    "wrong data: byte {at} of message {message} is {found:#04x}, not {wanted:#04x}"
                ));
            }
        }
        Ok(())
    }
}

/// Fails unless a length or a word is as expected.
pub(crate) fn check_equal(what: &str, found: u64, wanted: u64) -> Result<()> {
    if found == wanted {
        Ok(())
    } else {
        Err(error!(Io, "wrong data: {what} is {found}, not {wanted}"))
    }
}

/// `len` bytes of heap, holding message 0, so that every page is real.
pub(crate) fn heap_buffer(len: usize, seed: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes
        .try_reserve_exact(len)
        .map_err(|_| error!(NoMemory, "cannot allocate {len} bytes (see -s)"))?;
    bytes.resize(len, 0);
    Pattern::new(seed, 0).fill(0, &mut bytes);
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_at_any_offset_agree_with_the_whole() {
        let (pattern, mut whole) = (Pattern::new(3, 5), [0; 40]);
        pattern.fill(0, &mut whole);
        for start in 0..=whole.len() {
            for end in start..=whole.len() {
                pattern.check(start, &whole[start..end]).unwrap();
            }
        }
    }

    #[test]
    fn any_one_wrong_byte_is_named() {
        let mut bytes = heap_buffer(2100, 7).unwrap();
        for at in 0..bytes.len() {
            bytes[at] ^= 0x10;
            let error = Pattern::new(7, 0).check(0, &bytes).unwrap_err().to_string();
            assert!(error.contains(&format!("byte {at} of message 0")), "{error}");
            bytes[at] ^= 0x10;
        }
    }

    #[test]
    fn the_previous_message_does_not_pass_for_the_next() {
        assert!(Pattern::new(7, 1).check(0, &heap_buffer(1, 7).unwrap()).is_err());
    }
}
