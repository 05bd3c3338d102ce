//! Little-endian fields read from untrusted bytes, and written to match. Reading never panics.

/// A value with one fixed-size encoding.
pub trait Field: Sized {
    /// The length of the encoding.
    const SIZE: usize;
    /// Takes a value off the front of `bytes`, unless they are too few.
    fn take(bytes: &mut &[u8]) -> Option<Self>;
    /// Writes the value to the front of `bytes` and steps past it.
    ///
    /// # Panics
    /// If `bytes` is shorter than [`SIZE`](Self::SIZE).
    fn put(&self, bytes: &mut &mut [u8]);

    /// Appends the value to `bytes`.
    fn append_to(&self, bytes: &mut Vec<u8>) {
        let start = bytes.len();
        bytes.resize(start + Self::SIZE, 0);
        self.put(&mut &mut bytes[start..]);
    }

    /// Reads a value that takes up all of `bytes`.
    #[inline]
    fn from_exact(mut bytes: &[u8]) -> Option<Self> {
        Self::take(&mut bytes).filter(|_| bytes.is_empty())
    }
}

impl<const N: usize> Field for [u8; N] {
    const SIZE: usize = N;

    #[inline]
    fn take(bytes: &mut &[u8]) -> Option<Self> {
        let (value, rest) = bytes.split_first_chunk()?;
        *bytes = rest;
        Some(*value)
    }

    #[inline]
    fn put(&self, bytes: &mut &mut [u8]) {
        let (place, rest) = std::mem::take(bytes).split_at_mut(N);
        place.copy_from_slice(self);
        *bytes = rest;
    }
}

macro_rules! integer_fields {
    ($($int:ty)*) => {$(
        impl Field for $int {
            const SIZE: usize = size_of::<$int>();

            #[inline]
            fn take(bytes: &mut &[u8]) -> Option<Self> {
                Field::take(bytes).map(Self::from_le_bytes)
            }

            #[inline]
            fn put(&self, bytes: &mut &mut [u8]) {
                self.to_le_bytes().put(bytes);
            }
        }
    )*};
}
integer_fields!(u8 u16 u32 u64 u128);

/// Takes a byte string that [`append_string`] wrote.
#[inline]
pub fn take_string<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = u16::take(bytes)?;
    bytes.split_off(..usize::from(len))
}

/// Appends a byte string after its 16-bit length.
///
/// # Panics
/// If `string` is longer than 65,535 bytes.
pub fn append_string(bytes: &mut Vec<u8>, string: &[u8]) {
    u16::try_from(string.len()).expect("a packed string has a 16-bit length").append_to(bytes);
    bytes.extend_from_slice(string);
}

/// Declares a struct whose encoding is its fields in order, so reader and writer cannot differ.
#[doc(hidden)]
#[macro_export]
macro_rules! record {
    ($(
        $(#[$attr:meta])*
        $vis:vis struct $name:ident {
            $($(#[$field_attr:meta])* $field:ident: $type:ty,)*
        }
    )*) => {$(
        $(#[$attr])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        $vis struct $name {
            $($(#[$field_attr])* $vis $field: $type,)*
        }

        impl $crate::codec::Field for $name {
            const SIZE: usize = 0 $(+ <$type as $crate::codec::Field>::SIZE)*;

            #[inline]
            fn take(bytes: &mut &[u8]) -> Option<Self> {
                Some(Self { $($field: $crate::codec::Field::take(bytes)?,)* })
            }

            #[inline]
            fn put(&self, bytes: &mut &mut [u8]) {
                $($crate::codec::Field::put(&self.$field, bytes);)*
            }
        }
    )*};
}
