//! A map from disjoint address ranges to values.

use std::collections::BTreeMap;
use std::ops::Range;

/// Disjoint, non-empty ranges, each with a value. Look-ups take logarithmic time.
#[derive(Clone, Debug)]
pub struct IntervalMap<T> {
    by_start: BTreeMap<usize, (usize, T)>,
}

impl<T> Default for IntervalMap<T> {
    fn default() -> Self {
        Self { by_start: BTreeMap::new() }
    }
}

impl<T> IntervalMap<T> {
    /// Adds a range, or gives `value` back if the range is empty or overlaps one in the map.
    pub fn insert(&mut self, range: Range<usize>, value: T) -> Result<(), T> {
        if range.is_empty() || self.overlapping(range.clone()).next().is_some() {
            return Err(value);
        }
        self.by_start.insert(range.start, (range.end, value));
        Ok(())
    }

    /// Removes the range that begins at `start`.
    pub fn remove(&mut self, start: usize) -> Option<T> {
        self.by_start.remove(&start).map(|(_, value)| value)
    }

    /// The entry that holds all of the non-empty `range`.
    pub fn containing(&self, range: Range<usize>) -> Option<(Range<usize>, &T)> {
        let (found, value) = self.overlapping(range.clone()).next()?;
        (found.start <= range.start && range.end <= found.end).then_some((found, value))
    }

    /// The entries that share an address with `range`, highest first.
    pub fn overlapping(&self, range: Range<usize>) -> impl Iterator<Item = (Range<usize>, &T)> {
        self.by_start
            .range(..range.end)
            .rev()
            .map(|(&start, (end, value))| (start..*end, value))
            .take_while(move |(found, _)| found.end > range.start && !range.is_empty())
    }
}
