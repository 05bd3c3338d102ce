//! The structures and constants of the C interface, under their C names.
//!
//! Each is declared once, and that declaration also writes its part of [`layout_probe`].
#![allow(non_camel_case_types)]

mod constants;
mod structures;

use std::fmt::Write;
use std::ptr::NonNull;

pub(super) use constants::*;
pub(super) use structures::*;

/// A caller's structure whose first word says which other fields it has. An older caller's is
/// shorter than ours, so no reference to the whole is made. A null one has no fields.
#[repr(transparent)]
pub(super) struct Masked<T>(*mut T);

impl<T> Clone for Masked<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Masked<T> {}

impl<T> Masked<T> {
    #[inline(always)]
    pub(super) fn is_null(self) -> bool {
        self.0.is_null()
    }

    /// Shows `call` a structure of our own as if C had passed it.
    #[inline(always)]
    pub(super) fn with<R>(mut structure: T, call: impl FnOnce(Self) -> R) -> R {
        call(Self(&raw mut structure))
    }
}

/// A field of a [`Masked`] structure, if its mask names it.
pub(super) struct Field<T>(Option<NonNull<T>>);

impl<T: Copy> Field<T> {
    #[inline(always)]
    pub(super) fn is_named(&self) -> bool {
        self.0.is_some()
    }

    /// For a field that the caller fills in.
    #[inline(always)]
    pub(super) fn get(self) -> Option<T> {
        // SAFETY: the caller's structure has each field that its mask names.
        self.0.map(|field| unsafe { field.read() })
    }

    /// For a field that the caller asks for.
    pub(super) fn set(self, value: T) {
        if let Some(field) = self.0 {
            // SAFETY: as in `get`.
            unsafe { field.write(value) };
        }
    }
}

fn expect(probe: &mut String, expression: &str, value: impl std::fmt::Display) {
    let _ = writeln!(probe, "_Static_assert(({expression}) == {value}, \"{expression}\");");
}

/// C source that compiles against UCX's headers only if they agree with every size, offset and
/// constant of ours.
pub fn layout_probe() -> String {
    let mut probe = String::from("#include <stddef.h>\n#include <ucp/api/ucp.h>\n");
    constants::probe_values(&mut probe);
    structures::probe_layouts(&mut probe);
    probe
}
