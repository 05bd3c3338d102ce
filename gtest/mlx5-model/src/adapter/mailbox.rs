//! Bit fields of mailboxes and queue entries. Bit 0 is the top bit of byte 0.

/// Bits beyond the end read as zero.
pub(super) fn get(bytes: &[u8], offset: usize, width: usize) -> u64 {
    (offset..offset + width).fold(0, |value, bit| {
        value << 1 | u64::from(bytes.get(bit / 8).map_or(0, |byte| byte >> (7 - bit % 8) & 1))
    })
}

/// Bits beyond the end are dropped.
pub(super) fn put(bytes: &mut [u8], offset: usize, width: usize, value: impl Into<u64>) {
    let value = value.into();
    for (weight, bit) in (offset..offset + width).rev().enumerate() {
        if let Some(byte) = bytes.get_mut(bit / 8) {
            let mask = 0x80 >> (bit % 8);
            *byte = if value >> weight & 1 == 1 { *byte | mask } else { *byte & !mask };
        }
    }
}

/// Declares a structure from `name: offset / width` lines. Decoding logs every field, and as
/// `word_OFFSET` whatever else is set, so that two logs differ whenever two mailboxes do.
macro_rules! layout {
    ($(#[$doc:meta])* $name:ident { $($field:ident: $offset:literal / $width:literal,)* }) => {
        $(#[$doc])*
        #[allow(dead_code, reason = "some fields are only logged")]
        struct $name { $($field: u64,)* }

        impl $name {
            fn decode(bytes: &[u8], line: &mut $crate::adapter::log::Line) -> Self {
                use $crate::adapter::mailbox::{get, put};
                let this = Self { $($field: get(bytes, $offset, $width),)* };
                let mut rest = bytes.to_vec();
                $(
                    line.add(stringify!($field), this.$field);
                    put(&mut rest, $offset, $width, 0u8);
                )*
                for (index, word) in rest.chunks(4).enumerate().filter(|it| it.1 != [0; 4]) {
                    line.add(&format!("word_{:x}", index * 32), get(word, 0, 32));
                }
                this
            }
        }
    };
}
pub(super) use layout;
