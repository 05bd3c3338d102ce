//! How a cache learns that memory has been replaced.

use std::ops::Range;

use ucs::Result;
use ucs::unmap::UnmapMonitor;

/// Each method is specified by the [`UnmapMonitor`] method of the same name.
#[allow(missing_docs, unreachable_pub)]
pub trait Monitor: Sync {
    fn watch(&self, range: Range<usize>) -> Result<()>;
    fn settle(&self) -> bool;
    fn changes(&self, position: u64, changed: &mut dyn FnMut(Range<usize>)) -> u64;
}

impl Monitor for UnmapMonitor {
    fn watch(&self, range: Range<usize>) -> Result<()> {
        self.watch(range)
    }

    fn settle(&self) -> bool {
        self.settle()
    }

    fn changes(&self, position: u64, changed: &mut dyn FnMut(Range<usize>)) -> u64 {
        self.changes(position, changed)
    }
}
