//! QUERY_HCA_CAP, and what its pages say.

use std::ops::Range;

use ucs::Result;

use super::{Bits, Command, MAX_ENTRIES, Mailbox};

/// A page of capabilities.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Page {
    General = 0,
    OnDemandPaging = 2,
    Atomic = 3,
    General2 = 0x20,
}

/// Asks for the current values of a page.
#[derive(Clone, Copy, Debug)]
pub struct QueryCapabilities(pub Page);

impl Command for QueryCapabilities {
    const OUTPUT_LEN: usize = 16 + 4096;

    fn name(&self) -> &'static str {
        "QUERY_HCA_CAP"
    }

    fn encode(&self) -> Mailbox {
        Mailbox::input(0x100, (self.0 as u16) << 1 | 1, 16)
    }
}

fn read(output: &Mailbox, offset: usize, width: usize) -> u64 {
    output.get(Bits(offset, width).at(0x80))
}

/// What the firmware offers, of all that this library uses.
#[derive(Clone, Debug, Default)]
pub struct AdapterCapabilities {
    /// This function's number, by which others name it.
    pub vhca_id: u16,
    /// The base-2 logarithm of the longest message.
    pub log_max_message: u8,
    /// The most entries in a KSM key, or 0 if there are no such keys.
    pub max_entries: usize,
    /// Atomics work through KSM keys.
    pub indirect_atomics: bool,
    /// The size of the largest atomic, and at least 8.
    pub atomic_alignment: u64,
    /// Masked atomics work on 32-bit and 64-bit words.
    pub masked_atomics: bool,
    /// The key indexes that are given out only by name.
    pub reserved_indexes: Range<u32>,
    /// Other functions can be given access to keys.
    pub aliases: bool,
    /// Page faults are resolved for queues that DevX made.
    pub devx_page_faults: bool,
    /// There are shared receive queues, and completions carry a queue pair's user index.
    pub direct_queues: bool,
}

impl AdapterCapabilities {
    /// Reads the pages that `query` fetches.
    pub fn gather(mut query: impl FnMut(Page) -> Result<Mailbox>) -> Result<Self> {
        let general = query(Page::General)?;
        let has = |offset| read(&general, offset, 1) == 1;
        let max_entries = match read(&general, 0x11a, 6) {
            _ if !has(0x108) => 0,
            0 => MAX_ENTRIES,
            log => MAX_ENTRIES.min(1 << log.min(16)),
        };
        let mut found = Self {
            vhca_id: read(&general, 0x30, 16) as u16,
            log_max_message: read(&general, 0x1c3, 5) as u8,
            max_entries,
            indirect_atomics: max_entries > 0 && !has(0x208),
            atomic_alignment: 8,
            direct_queues: read(&general, 0x383, 5) > 0 && read(&general, 0x1fc, 4) == 1,
            ..Self::default()
        };
        if has(0x21e) {
            found.add_atomics(&query(Page::Atomic)?);
        }
        if has(0x227) && has(0x118) {
            found.devx_page_faults = read(&query(Page::OnDemandPaging)?, 0x600, 1) == 1;
        }
        // Older firmware refuses this page.
        if let Ok(page) = query(Page::General2) {
            found.add_general2(&page);
        }
        Ok(found)
    }

    fn add_atomics(&mut self, page: &Mailbox) {
        // Bit n stands for words of 2^n bytes.
        let sizes = read(page, 0xb0, 16) as u8;
        self.atomic_alignment = 1 << (sizes | 1 << 3).ilog2();
        self.masked_atomics = read(page, 0x90, 16) & 0xf == 0xf && sizes & 0b1100 == 0b1100;
    }

    fn add_general2(&mut self, page: &Mailbox) {
        self.aliases = read(page, 0xe0, 32) & 0x100 != 0 && read(page, 0x100, 64) & 0x4 != 0;
        if read(page, 0x3c0, 1) == 1 {
            let base = read(page, 0x3c8, 24) as u32;
            let end = base + (1 << read(page, 0x3c2, 6).min(24));
            self.reserved_indexes = base..end.min(1 << 24);
        }
    }
}
