//! Mailboxes, word by word, and the settings.

use ucs::config::Settings;
use ucs::{Status, error};
use uct::Access;
use uct::internals::mlx5::*;

/// Checks the length, and every 32-bit word that is not zero by its byte offset.
#[track_caller]
fn assert_encodes(command: impl Command, len: usize, expected: &[(usize, u32)]) {
    let bytes = command.encode().0;
    let words = bytes.as_chunks().0.iter().map(|&word| u32::from_be_bytes(word));
    let found: Vec<_> = (0..).step_by(4).zip(words).filter(|&(_, word)| word != 0).collect();
    assert_eq!((bytes.len(), format!("{found:x?}")), (len, format!("{expected:x?}")));
}

fn output(len: usize, words: &[(usize, u32)]) -> Mailbox {
    let mut bytes = vec![0; len];
    for &(offset, word) in words {
        bytes[offset..offset + 4].copy_from_slice(&word.to_be_bytes());
    }
    Mailbox(bytes)
}

#[test]
fn an_atomic_key_over_two_chunks() {
    let shape = Shape::chunked(0x7f00_1234_1008..0x7f00_1234_8000, 0x4000, MAX_ENTRIES);
    let layout = &shape.layout(0x1b0, 32, MAX_ENTRIES).unwrap();
    let rights = Rights { remote: Access::all(), local_write: true };
    let pieces = &[0xaa01, 0xbb02];
    let key = CreateKey { domain: 0x17, index: 0x80_0001, tag: 0x5a, rights, layout, pieces };
    #[rustfmt::skip]
    assert_encodes(key, 272 + 48, &[
        (0x00, 0x0200_0000), (0x08, 0x0080_0001), (0x10, 0x0000_7f00), (0x14, 0xffff_ff5a),
        (0x1c, 0x17), (0x20, 0x7f00), (0x24, 0x1234_01b0), (0x2c, 0x8000), (0x44, 3), (0x48, 14),
        (0x60, 3),
        (0x110, 0x4000), (0x114, 0xaa01), (0x118, 0x7f00), (0x11c, 0x1234_0000),
        (0x120, 0x4000), (0x124, 0xbb02), (0x128, 0x7f00), (0x12c, 0x1234_4000),
        (0x130, 0x4000), (0x134, 0xbb02), (0x138, 0x7f00), (0x13c, 0x1234_8000),
    ]);
}

#[test]
fn a_key_has_only_the_rights_that_were_asked() {
    let layout = &Layout::at_zero(0x1000);
    for (remote, local_write, bits) in [
        (Access::empty(), false, 0x07),
        (Access::empty(), true, 0x0f),
        (Access::READ, false, 0x17),
        (Access::WRITE, true, 0x2f),
        (Access::ATOMIC, true, 0x4f),
    ] {
        let rights = Rights { remote, local_write };
        let key = CreateKey { domain: 1, index: 0, tag: 0, rights, layout, pieces: &[1] };
        assert_eq!(key.encode().0[0x10..0x14], [0, 0, bits, 0], "{rights:?}");
    }
}

#[test]
fn the_longest_key_fits_the_kernel() {
    assert_eq!(MAX_ENTRIES, 4078);
}

#[test]
fn sharing_a_key_and_making_its_alias() {
    let mut secret = [0; 32];
    (secret[0], secret[31]) = (0x11, 0x22);
    let words =
        [(0, 0x0b16_0000), (0x10, 0xff01), (0x14, 0x1234), (0x20, 0x11 << 24), (0x3c, 0x22)];
    assert_encodes(AllowAccess { index: 0x1234, secret }, 64, &words);
    #[rustfmt::skip]
    assert_encodes(CreateAlias { domain: 9, vhca_id: 7, index: 0x1234, secret }, 80, &[
        (0, 0x0a00_0000), (4, 0xff01), (0xc, 1 << 31), (0x10, 7 << 16), (0x14, 0x1234),
        (0x20, 0x11 << 24), (0x3c, 0x22), (0x40, 9),
    ]);
    assert_eq!(CreateAlias::number(&output(80, &[(8, 0x4321), (0x10, 7 << 16)])), Ok(0x4321));
    assert_eq!(CreateAlias::number(&output(80, &[(8, 0x4321), (0x10, 2)])), Err(2));
}

#[test]
fn a_refusal_has_its_status_and_syndrome() {
    assert_eq!(output(16, &[(0, 3 << 24), (4, 0xabcdef)]).refusal(), Some((3, 0xabcdef)));
    assert_eq!(output(16, &[(8, 5)]).refusal(), None);
    assert_eq!(CreateKey::number(&output(16, &[(8, 0xff12_3456)])), Ok(0x12_3456));
}

#[test]
fn capabilities_are_read_and_bad_ones_do_no_harm() {
    let pages = [Page::General, Page::OnDemandPaging, Page::Atomic, Page::General2];
    for (page, modifier) in pages.into_iter().zip([1, 5, 7, 0x41]) {
        assert_encodes(QueryCapabilities(page), 16, &[(0, 0x0100_0000), (4, modifier)]);
    }
    let found = AdapterCapabilities::gather(|page| match page {
        Page::General => Ok(output(4112, &[(0x14, 7), (0x30, 0x0080_0008), (0x50, 2)])),
        // It reports no size at all.
        Page::Atomic => Ok(output(4112, &[(0x20, 3)])),
        _ => Err(error!(Io, "old firmware")),
    })
    .unwrap();
    assert_eq!((found.vhca_id, found.max_entries, found.atomic_alignment), (7, 256, 8));
    assert!(found.indirect_atomics && !found.masked_atomics && !found.aliases);
    assert!(found.reserved_indexes.is_empty());

    let found = AdapterCapabilities::gather(|_| Ok(Mailbox(vec![0xff; 4112]))).unwrap();
    assert_eq!((found.max_entries, found.atomic_alignment), (MAX_ENTRIES, 128));
    assert_eq!(found.reserved_indexes, 0xff_ffff..1 << 24);
}

#[test]
fn a_chunk_size_that_is_no_power_of_two_is_refused() {
    for size in ["0", "3k", "1000000", "inf"] {
        let error = uct::Config::from_vars([("UCX_IB_REG_MT_CHUNK", size)]).unwrap_err();
        assert_eq!(error.status(), Status::InvalidParam);
        let text = error.to_string();
        assert!(text.contains("UCX_IB_REG_MT_CHUNK") && text.contains("power of two"), "{text}");
    }
}
