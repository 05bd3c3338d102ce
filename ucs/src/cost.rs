//! Costs that grow linearly with message size, and the cheapest of several at each size.

use std::ops::{Add, Mul, RangeInclusive};

/// The time that something takes for a message of a given size.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    /// Nanoseconds spent whatever the size.
    pub fixed: f64,
    /// Nanoseconds more for each byte.
    pub per_byte: f64,
}

impl Cost {
    /// A cost of `nanoseconds` at every size.
    pub const fn fixed(nanoseconds: f64) -> Self {
        Self { fixed: nanoseconds, per_byte: 0.0 }
    }

    /// A cost of `nanoseconds`, plus the bytes at a bandwidth in GB/s.
    pub const fn with_bandwidth(nanoseconds: f64, gigabytes_per_second: f64) -> Self {
        Self { fixed: nanoseconds, per_byte: 1.0 / gigabytes_per_second }
    }

    /// Nanoseconds for `size` bytes.
    pub fn at(self, size: usize) -> f64 {
        self.fixed + self.per_byte * size as f64
    }

    /// The first size at which `self` costs less than a line that grows faster.
    fn overtakes(self, steeper: Self) -> Option<usize> {
        let crossing = (self.fixed - steeper.fixed) / (steeper.per_byte - self.per_byte);
        if self.per_byte < steeper.per_byte { (crossing as usize).checked_add(1) } else { None }
    }
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { fixed: self.fixed + other.fixed, per_byte: self.per_byte + other.per_byte }
    }
}

impl Mul<f64> for Cost {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self { fixed: self.fixed * factor, per_byte: self.per_byte * factor }
    }
}

/// A way of doing something, for the sizes that it can handle.
#[derive(Clone, Debug)]
#[doc(hidden)]
pub struct Candidate<T> {
    /// What to do.
    pub choice: T,
    /// The sizes for which it is possible.
    pub sizes: RangeInclusive<usize>,
    /// What it costs.
    pub cost: Cost,
}

/// The cheapest choice at each size, as ranges in rising order. Sizes that no candidate handles
/// are left out, and of candidates with the same line the earlier wins.
#[doc(hidden)]
pub fn lower_envelope<T: Copy + PartialEq>(
    candidates: &[Candidate<T>],
) -> Vec<(RangeInclusive<usize>, T)> {
    // The winner can change only where a range begins or ends, or where two lines cross.
    let mut starts = vec![0];
    for a in candidates {
        starts.push(*a.sizes.start());
        starts.extend(a.sizes.end().checked_add(1));
        starts.extend(candidates.iter().filter_map(|b| a.cost.overtakes(b.cost)));
    }
    starts.sort_unstable();
    starts.dedup();

    let mut envelope: Vec<(RangeInclusive<usize>, T)> = Vec::new();
    for (i, &start) in starts.iter().enumerate() {
        let end = starts.get(i + 1).map_or(usize::MAX, |next| next - 1);
        // Judged inside the range, since at its edge two lines may tie.
        let inside = start + ((end - start) / 2).min(start.max(1));
        let cheapest = candidates
            .iter()
            .filter(|candidate| candidate.sizes.contains(&start))
            .min_by(|a, b| a.cost.at(inside).total_cmp(&b.cost.at(inside)));
        let Some(&Candidate { choice, .. }) = cheapest else { continue };
        match envelope.last_mut() {
            Some((sizes, last)) if *last == choice && sizes.end() + 1 == start => {
                *sizes = *sizes.start()..=end;
            }
            _ => envelope.push((start..=end, choice)),
        }
    }
    envelope
}
