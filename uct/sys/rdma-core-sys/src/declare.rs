//! Declares C types and constants together with the facts that the probe checks, so that nothing
//! can be declared and left unchecked.

/// A field is checked as the C member of its name, or as what follows `as`: one member, or
/// `first..last` for a run of members that are not used.
#[doc(hidden)]
#[macro_export]
macro_rules! c_types {
    ($(
        $(#[$attr:meta])*
        $kind:ident $name:ident $(as $c_type:literal)? {
            $($field:ident $(as $member:literal)?: $type:ty,)*
        }
    )*) => {
        $(
            $(#[$attr])*
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub $kind $name { $(pub $field: $type,)* }

            impl Default for $name {
                #[inline]
                fn default() -> Self {
                    // SAFETY: every field is made of integers, raw pointers and optional functions.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        /// C expressions, each with the value that it has here.
        #[cfg(test)]
        pub(crate) fn layouts() -> Vec<(String, u64)> {
            let mut facts = Vec::new();
            $(
                let c_type = [$($c_type,)? concat!("struct ", stringify!($name))][0];
                facts.push((format!("sizeof({c_type})"), size_of::<$name>() as u64));
                facts.push((format!("_Alignof({c_type})"), align_of::<$name>() as u64));
                $(
                    let member = [$($member,)? stringify!($field)][0];
                    let (offset, size) = (std::mem::offset_of!($name, $field), size_of::<$type>());
                    if let Some((first, last)) = member.split_once("..") {
                        facts.push((format!("offsetof({c_type}, {first})"), offset as u64));
                        facts.push((format!("END({c_type}, {last})"), (offset + size) as u64));
                    } else {
                        facts.push((format!("offsetof({c_type}, {member})"), offset as u64));
                        facts.push((format!("END({c_type}, {member})"), (offset + size) as u64));
                    }
                )*
            )*
            facts
        }
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! c_constants {
    ($($type:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub const $name: $type = $value;)*)*

        /// C expressions, each with the value that it has here.
        #[cfg(test)]
        pub(crate) fn values() -> Vec<(String, u64)> {
            vec![$($((stringify!($name).into(), $name as u64),)*)*]
        }
    };
}
