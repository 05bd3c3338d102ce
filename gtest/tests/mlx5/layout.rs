//! Pieces, windows and entries, against a few lines that translate as an adapter does.

use proptest::prelude::*;
use uct::internals::mlx5::{Layout, MAX_ENTRIES, Shape};

const START: u64 = 0x7f00_1234_1008;

/// The piece and the address that `address` leads to, if every level lets it through.
fn translate(shape: &Shape, layout: &Layout, address: u64) -> Option<u64> {
    let relative = address.checked_sub(layout.start).filter(|&relative| relative < layout.len)?;
    let entry = layout.entries.get((relative / layout.stride) as usize)?;
    let inner = entry.address + relative % layout.stride;
    shape.piece(entry.piece).contains(&inner).then_some(inner)
}

fn summary(shape: Shape, offset: u64) -> (u64, u64, u64, Vec<(usize, u64)>) {
    let layout = shape.layout(offset, 32, MAX_ENTRIES).unwrap();
    let entries = layout.entries.iter().map(|entry| (entry.piece, entry.address)).collect();
    (layout.start, layout.len, layout.stride, entries)
}

#[test]
fn one_piece_gets_the_windows_that_ucx_sends() {
    let (shape, base) = (Shape::whole(START..START + 0x3000), 0x7f00_0000_0000);
    assert_eq!(summary(shape, 0), (base, 0x1234_4020, 1 << 31, vec![(0, base)]));
    assert_eq!(summary(shape, 0x1b0), (base + 0x1b0, 0x1234_4020, 1 << 31, vec![(0, base)]));
}

#[test]
fn chunks_get_the_windows_that_ucx_means_to_send() {
    let (shape, base) = (Shape::chunked(START..START + 0xa000, 0x4000, 256), 0x7f00_1234_0000);
    let pieces = [0, 1, 2].map(|index| shape.piece(index));
    assert_eq!(
        pieces,
        [START..base + 0x4000, base + 0x4000..base + 0x8000, base + 0x8000..base + 0xb008]
    );
    let mut entries = vec![(0, base), (1, base + 0x4000), (2, base + 0x8000)];
    assert_eq!(summary(shape, 0), (base, 0xb008, 0x4000, entries.clone()));
    entries.push((2, base + 0xc000));
    assert_eq!(summary(shape, 0x1b0), (base + 0x1b0, 0xb008, 0x4000, entries));
}

#[test]
fn too_many_chunks_become_larger_ones_or_one_piece() {
    let chunked = |len: u64, chunk, limit| Shape::chunked(1 << 40..(1 << 40) + len, chunk, limit);
    let sizes = |shape: Shape| (shape.chunk(), shape.count());
    assert_eq!(sizes(chunked(4077 << 12, 4096, MAX_ENTRIES)), (Some(4096), 4077));
    assert_eq!(sizes(chunked(4078 << 12, 4096, MAX_ENTRIES)), (Some(8192), 2039));
    assert_eq!(sizes(chunked(1 << 14, 1, MAX_ENTRIES)), (Some(4096), 4));
    assert_eq!(sizes(chunked(1 << 33, 1 << 40, MAX_ENTRIES)), (Some(1 << 31), 4));
    assert_eq!(sizes(chunked(1 << 20, 4096, 2)), (None, 1));
    assert_eq!(sizes(chunked(1 << 44, 4096, MAX_ENTRIES)), (None, 1));
    assert_eq!(chunked(1 << 44, 4096, MAX_ENTRIES).layout(0, 8, MAX_ENTRIES), None);
}

/// An address close to a multiple of `unit`, or anywhere between two.
fn near_multiple(unit: u64, multiples: std::ops::Range<u64>) -> impl Strategy<Value = u64> {
    let distance = prop_oneof![Just(0), -40..40i64, -4200..4200i64, 0..unit as i64];
    (multiples, distance)
        .prop_map(move |(multiple, distance)| (multiple * unit).saturating_add_signed(distance))
}

fn shapes() -> impl Strategy<Value = (Shape, usize)> {
    let limit = prop_oneof![Just(MAX_ENTRIES), 2..40usize];
    (prop_oneof![12..=31u32, Just(31)], limit, any::<bool>()).prop_flat_map(
        |(log, limit, is_chunked)| {
            let ends = (near_multiple(1 << log, 5..7), near_multiple(1 << log, 5..30));
            ends.prop_map(move |(a, b)| {
                let range = a.min(b)..a.max(b) + u64::from(a == b);
                match is_chunked {
                    true => (Shape::chunked(range, 1 << log, limit), limit),
                    false => (Shape::whole(range), MAX_ENTRIES),
                }
            })
        },
    )
}

proptest! {
    #![proptest_config(gtest::cases(4000))]

    #[test]
    fn pieces_tile_the_range((shape, _) in shapes()) {
        let mut next = shape.range().start;
        for piece in (0..shape.count()).map(|index| shape.piece(index)) {
            prop_assert!(piece.start == next && !piece.is_empty());
            next = piece.end;
        }
        prop_assert_eq!(next, shape.range().end);
    }

    #[test]
    fn a_key_reaches_all_of_its_range_and_nothing_else(
        (shape, limit) in shapes(),
        offset in prop_oneof![Just(0), Just(2040), (0..256u64).prop_map(|id| 8 * id)],
        alignment in (3..8u32).prop_map(|log| 1u64 << log),
    ) {
        let Some(layout) = shape.layout(offset, alignment, limit) else {
            prop_assert!(shape.chunk().is_none() && limit < 40, "chunks always fit");
            return Ok(());
        };
        let count = layout.entries.len();
        prop_assert!(count <= limit);
        prop_assert!(layout.start % layout.stride + layout.len <= count as u64 * layout.stride);
        prop_assert!(layout.entries.iter().all(|entry| entry.piece < shape.count()));
        let range = shape.range();
        let seams = layout.entries.iter().map(|entry| entry.address);
        for edge in seams.chain([range.start, range.end]) {
            for address in edge.saturating_sub(9)..edge + 9 {
                let expected = range.contains(&address).then_some(address);
                prop_assert_eq!(translate(&shape, &layout, address + offset), expected);
            }
        }
    }
}
