//! The settings of this tier.

use ucs::config::{Auto, Size, Value};
use ucs::log::Level;

ucs::choice! {
    /// How the payload of a rendezvous moves.
    pub enum RndvScheme {
        /// Whichever the cost model finds cheaper.
        Auto = "auto",
        /// The receiver reads it from the sender's memory, wherever that is possible.
        Get = "get_zcopy" | "get_ppln" | "rkey_ptr",
        /// The sender streams it as active messages.
        Stream = "am" | "put_zcopy" | "put_ppln",
    }
}

/// The size from which messages use rendezvous.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RndvThreshold {
    /// To a peer on this host.
    pub intra: Auto<Size>,
    /// To a peer on another host.
    pub inter: Auto<Size>,
}

impl From<Size> for RndvThreshold {
    fn from(size: Size) -> Self {
        Self { intra: Auto::Is(size), inter: Auto::Is(size) }
    }
}

impl Value for RndvThreshold {
    fn syntax() -> String {
        format!(
            "{}; or such values for intra: and inter:, with a comma between",
            Auto::<Size>::syntax()
        )
    }

    fn parse(text: &str) -> Option<Self> {
        let (mut intra, mut inter, mut both) = (None, None, None);
        for item in text.split(',') {
            let (place, value) = match item.split_once(':') {
                None => (&mut both, item),
                Some((key, value)) if key.trim().eq_ignore_ascii_case("intra") => {
                    (&mut intra, value)
                }
                Some((key, value)) if key.trim().eq_ignore_ascii_case("inter") => {
                    (&mut inter, value)
                }
                Some(_) => return None,
            };
            if place.replace(Auto::parse(value.trim())?).is_some() {
                return None;
            }
        }
        let or_both = |value: Option<_>| value.or(both).unwrap_or(Auto::Auto);
        Some(Self { intra: or_both(intra), inter: or_both(inter) })
    }

    fn to_text(&self) -> String {
        let (intra, inter) = (self.intra.to_text(), self.inter.to_text());
        if intra == inter { intra } else { format!("intra:{intra},inter:{inter}") }
    }
}

ucs::settings! {
    /// Every setting of a [`Context`](crate::Context). [`Settings`](crate::Settings) reads it
    /// from the environment and changes it by name.
    pub struct Config {
        /// How much is printed to standard error, unless the application has a logger of its own.
        "LOG_LEVEL" log_level: Level = "warn",
        /// The size from which a message waits at its sender until a receive matches it. Smaller
        /// ones are sent eagerly, and are copied once more if they arrive unexpected.
        "RNDV_THRESH" rndv_thresh: RndvThreshold = "auto",
        /// How the payload of a rendezvous moves: get_zcopy has the receiver read it, so that it
        /// arrives while the sender computes, and am has the sender stream it.
        "RNDV_SCHEME" rndv_scheme: RndvScheme = "auto",
        /// The size from which data is sent without being copied first, where the transport can.
        "ZCOPY_THRESH" zcopy_thresh: Auto<Size> = "auto",
    }
    sections {
        /// The choice of transports and devices, and their own settings.
        uct: uct::Config,
    }
}
