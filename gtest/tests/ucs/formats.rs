//! The envelope around addresses and keys.

use proptest::collection::vec;
use proptest::prelude::*;
use ucs::Status;
use ucs::envelope::Format;

const FORMAT: Format = Format { name: "sample", magic: *b"UTs", version: 1 };

fn seal(format: Format, body: &[u8]) -> Vec<u8> {
    let mut packed = Vec::new();
    format.seal(&mut packed, |out| out.extend_from_slice(body));
    packed
}

#[test]
fn a_later_version_is_refused_by_name() {
    let error = FORMAT.open(&seal(Format { version: 2, ..FORMAT }, b"x")).unwrap_err();
    assert_eq!(error.status(), Status::Unsupported);
    assert!(error.to_string().contains("sample has format version 2"), "{error}");
}

#[test]
fn the_bytes_of_version_1_are_fixed() {
    // The checksums are CRC-32 (IEEE) of the body, and of the twelve bytes before it.
    let expected = b"UTs\x01\x03\0\0\0\xc2\x41\x24\x35\x11\x8c\xa7\x99abc";
    assert_eq!(seal(FORMAT, b"abc"), expected);
}

proptest! {
    #![proptest_config(gtest::cases(64))]

    #[test]
    fn a_body_comes_back_whatever_padding_follows(body in vec(any::<u8>(), 0..200), padding in vec(any::<u8>(), 0..20)) {
        let packed = [seal(FORMAT, &body), padding].concat();
        prop_assert_eq!(FORMAT.open(&packed).unwrap(), &body[..]);
    }

    #[test]
    fn every_truncation_and_bit_flip_is_refused(body in vec(any::<u8>(), 0..60)) {
        let mut packed = seal(FORMAT, &body);
        for len in 0..packed.len() {
            prop_assert!(FORMAT.open(&packed[..len]).unwrap_err().to_string().starts_with("malformed sample"));
        }
        for bit in 0..packed.len() * 8 {
            packed[bit / 8] ^= 1 << (bit % 8);
            prop_assert_eq!(FORMAT.open(&packed).unwrap_err().status(), Status::InvalidAddress);
            packed[bit / 8] ^= 1 << (bit % 8);
        }
    }
}
