//! Tagged messages: matching, multi-receive buffers and cancellation.

mod arrive;
mod cancel;
pub(crate) mod matcher;
mod multi;
mod post;

use matcher::Matcher;
use multi::Multi;
pub(crate) use multi::Placed;
use ucs::slab::{Key, Slab};

use crate::engine::{Active, Queue, Step};

/// What a receive or a probe found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct TagInfo {
    /// The tag that the message was sent with.
    pub tag: u64,
    /// The message's whole length in bytes.
    pub len: usize,
}

/// What waits for a message.
enum Posted {
    One(Active),
    /// A multi-receive buffer, which keeps its place until it retires.
    Many(Key),
    /// A future that waits to probe. The first message that it matches wakes it, and goes on.
    Probe(u64),
}

#[derive(Default)]
pub(crate) struct Tags {
    /// The newest receives. They enter the matcher only when a message is not a whole one for the
    /// first of them, so that short messages in order cost a few instructions.
    fresh: Queue,
    /// Its messages are the keys of arrivals.
    matcher: Matcher<Posted, Key>,
    buffers: Slab<Multi>,
}

impl Tags {
    #[inline(always)]
    pub(crate) fn has_several_fresh(&self) -> bool {
        self.fresh.has_several()
    }

    #[inline(always)]
    pub(crate) fn has_posted(&self) -> bool {
        !self.fresh.is_empty() || self.matcher.has_posted()
    }

    /// The matcher, with every receive in it.
    #[inline]
    fn all_posted(&mut self) -> &mut Matcher<Posted, Key> {
        for receive in &mut self.fresh {
            let Step::Posted { mask } = receive.step else { unreachable!("it has been posted") };
            self.matcher.post(receive.tag, mask, Posted::One(receive));
        }
        &mut self.matcher
    }
}
