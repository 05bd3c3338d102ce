//! Sets of CPUs, and which of them a thread runs on.

use std::collections::BTreeSet;
use std::ffi::c_ulong;
use std::{fmt, io};

use crate::{OsContext, Result};

/// More CPUs than Linux can be built for.
const MAX_CPUS: u32 = 1 << 14;

/// The bit mask that the kernel's affinity calls take. libc's own ends at 1024 CPUs.
type Mask = [c_ulong; (MAX_CPUS / c_ulong::BITS) as usize];

/// CPUs, by the kernel's numbers. It is written as the kernel writes it: `0-3,8`.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CpuSet(BTreeSet<u32>);

impl CpuSet {
    /// Reads a list such as `0-3,8`.
    pub fn parse(list: &str) -> Option<Self> {
        let mut cpus = BTreeSet::new();
        for item in list.trim().split_terminator(',') {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            let (first, last): (u32, u32) = (first.parse().ok()?, last.parse().ok()?);
            if first > last || last >= MAX_CPUS {
                return None;
            }
            cpus.extend(first..=last);
        }
        Some(Self(cpus))
    }

    /// The CPUs on which the calling thread may run now.
    pub fn of_thread() -> Result<Self> {
        Self::of_task(0)
    }

    /// The CPUs on which the main thread may run now: those that the launcher gave the process.
    pub fn of_process() -> Result<Self> {
        Self::of_task(rustix::process::getpid().as_raw_pid())
    }

    fn of_task(id: libc::pid_t) -> Result<Self> {
        let mut mask: Mask = [0; _];
        #[allow(unsafe_code)]
        // SAFETY: the kernel writes no more than the size that it is given.
        if unsafe { libc::sched_getaffinity(id, size_of::<Mask>(), mask.as_mut_ptr().cast()) } < 0 {
            return Err(io::Error::last_os_error()).doing("reading the CPU affinity");
        }
        let is_set = |cpu: &u32| mask[(cpu / c_ulong::BITS) as usize] >> (cpu % c_ulong::BITS) & 1;
        Ok((0..MAX_CPUS).filter(|cpu| is_set(cpu) == 1).collect())
    }

    /// Lets the calling thread run on these CPUs alone.
    pub(super) fn set_affinity(&self) -> Result<()> {
        let mut mask: Mask = [0; _];
        for cpu in self.0.range(..MAX_CPUS) {
            mask[(cpu / c_ulong::BITS) as usize] |= 1 << (cpu % c_ulong::BITS);
        }
        #[allow(unsafe_code)]
        // SAFETY: the kernel reads no more than the size that it is given.
        if unsafe { libc::sched_setaffinity(0, size_of::<Mask>(), mask.as_ptr().cast()) } < 0 {
            return Err(io::Error::last_os_error())
                .doing(format_args!("binding a thread to the CPUs {self:?}"));
        }
        Ok(())
    }

    /// The CPUs, lowest first.
    pub fn iter(&self) -> impl Iterator<Item = u32> + Clone {
        self.0.iter().copied()
    }

    /// How many there are.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there is none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether `cpu` is one of them.
    pub fn contains(&self, cpu: u32) -> bool {
        self.0.contains(&cpu)
    }

    /// The CPUs that are in both sets.
    #[must_use]
    pub fn intersection(&self, other: &Self) -> Self {
        Self(&self.0 & &other.0)
    }
}

impl FromIterator<u32> for CpuSet {
    fn from_iter<I: IntoIterator<Item = u32>>(cpus: I) -> Self {
        Self(cpus.into_iter().collect())
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpus: Vec<_> = self.iter().collect();
        let runs = cpus.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        f.pad(&runs.collect::<Vec<_>>().join(","))
    }
}

impl fmt::Debug for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{{self}}}")
    }
}
