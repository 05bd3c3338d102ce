//! Matching messages to receives, in the order that MPI requires: a message goes to the earliest
//! receive that it matches, and a receive takes the earliest message.
//!
//! Most programs match in order, so each side starts as a plain queue. An entry that is passed
//! over moves, once, into an index. There exact tags are hashed and take constant time, while
//! receives with wildcards are on one list. All that is indexed is older than all that is queued.
#![allow(unreachable_pub)]

use std::collections::VecDeque;

use ucs::list::{Links, List};

const EXACT: u64 = u64::MAX;
const INITIAL_BUCKETS: usize = 64;

struct Entry<T> {
    tag: u64,
    mask: u64,
    value: T,
}

impl<T> Entry<T> {
    /// One of the two sides is a message, whose mask is [`EXACT`].
    #[inline(always)]
    fn matches(&self, tag: u64, mask: u64) -> bool {
        (self.tag ^ tag) & self.mask & mask == 0
    }
}

struct Node<T> {
    entry: Option<Entry<T>>,
    sequence: u64,
    in_bucket: Links,
    in_order: Links,
}

fn in_bucket<T>(node: &mut Node<T>) -> &mut Links {
    &mut node.in_bucket
}

fn in_order<T>(node: &mut Node<T>) -> &mut Links {
    &mut node.in_order
}

/// The receives, or the messages, that wait for a match.
struct Side<T> {
    queue: VecDeque<Entry<T>>,
    indexed: usize,
    nodes: Vec<Node<T>>,
    free: Vec<u32>,
    /// The entries with exact tags.
    buckets: Vec<List>,
    /// The entries that a wildcard is involved with: such receives, or all messages.
    ordered: List,
    orders_all: bool,
    sequence: u64,
    /// Odd and random, so that a peer cannot choose tags that collide.
    multiplier: u64,
}

impl<T> Side<T> {
    fn new(orders_all: bool) -> Self {
        Self {
            queue: VecDeque::new(),
            indexed: 0,
            nodes: Vec::new(),
            free: Vec::new(),
            buckets: vec![List::default(); INITIAL_BUCKETS],
            ordered: List::default(),
            orders_all,
            sequence: 0,
            multiplier: ucs::sys::random() as u64 | 1,
        }
    }

    #[inline]
    fn bucket_of(&self, tag: u64) -> usize {
        // After one product alone, consecutive tags crowd a few buckets for one multiplier in 200.
        let product = tag.wrapping_mul(self.multiplier);
        let hash = (product ^ product >> 32).wrapping_mul(self.multiplier);
        (hash >> (u64::BITS - self.buckets.len().ilog2())) as usize
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        if self.nodes.len() == self.buckets.len() {
            let doubled = vec![List::default(); 2 * self.buckets.len()];
            for bucket in std::mem::replace(&mut self.buckets, doubled) {
                let mut next = bucket.first();
                while let Some(index) = next {
                    let node = &self.nodes[index as usize];
                    let bucket = self.bucket_of(node.entry.as_ref().map_or(0, |entry| entry.tag));
                    next = node.in_bucket.next();
                    self.buckets[bucket].push(&mut self.nodes, index, in_bucket);
                }
            }
        }
        let (in_bucket, in_order) = Default::default();
        self.nodes.push(Node { entry: None, sequence: 0, in_bucket, in_order });
        self.free.reserve(self.nodes.len());
        u32::try_from(self.nodes.len() - 1).expect("fewer than 2^32 entries wait to be matched")
    }

    fn index(&mut self, entry: Entry<T>) {
        let index = self.free.pop().unwrap_or_else(|| self.grow());
        if entry.mask == EXACT {
            let bucket = self.bucket_of(entry.tag);
            self.buckets[bucket].push(&mut self.nodes, index, in_bucket);
        }
        if entry.mask != EXACT || self.orders_all {
            self.ordered.push(&mut self.nodes, index, in_order);
        }
        (self.indexed, self.sequence) = (self.indexed + 1, self.sequence + 1);
        let node = &mut self.nodes[index as usize];
        (node.entry, node.sequence) = (Some(entry), self.sequence);
    }

    fn remove(&mut self, index: u32) -> Option<T> {
        let entry = self.nodes[index as usize].entry.take()?;
        if entry.mask == EXACT {
            let bucket = self.bucket_of(entry.tag);
            self.buckets[bucket].remove(&mut self.nodes, index, in_bucket);
        }
        if entry.mask != EXACT || self.orders_all {
            self.ordered.remove(&mut self.nodes, index, in_order);
        }
        self.indexed -= 1;
        self.free.push(index);
        Some(entry.value)
    }

    /// The earliest `wanted` entry in the bucket of `tag`, or with `None` on the ordered list.
    #[inline]
    fn search(&self, tag: Option<u64>, wanted: impl Fn(&Entry<T>) -> bool) -> Option<u32> {
        let mut index =
            tag.map_or(self.ordered, |tag| self.buckets[self.bucket_of(tag)]).first()?;
        loop {
            let node = &self.nodes[index as usize];
            if node.entry.as_ref().is_some_and(&wanted) {
                return Some(index);
            }
            index = if tag.is_some() { node.in_bucket } else { node.in_order }.next()?;
        }
    }

    fn find_indexed(&self, tag: u64, mask: u64) -> Option<u32> {
        let search = |bucket| self.search(bucket, |entry| entry.matches(tag, mask));
        if self.orders_all {
            return search((mask == EXACT).then_some(tag));
        }
        let candidates = search(Some(tag)).into_iter().chain(search(None));
        candidates.min_by_key(|&index| self.nodes[index as usize].sequence)
    }

    /// Indexes the queue up to its first match, and says whether there is one.
    fn skip_to_match(&mut self, tag: u64, mask: u64) -> bool {
        while self.queue.front().is_some_and(|first| !first.matches(tag, mask))
            && let Some(passed) = self.queue.pop_front()
        {
            self.index(passed);
        }
        !self.queue.is_empty()
    }

    #[inline]
    fn peek(&mut self, tag: u64, mask: u64) -> Option<&T> {
        let entry = match (self.indexed > 0).then(|| self.find_indexed(tag, mask)).flatten() {
            Some(index) => self.nodes[index as usize].entry.as_ref(),
            None => self.skip_to_match(tag, mask).then(|| &self.queue[0]),
        };
        entry.map(|entry| &entry.value)
    }

    #[inline(always)]
    fn take(&mut self, tag: u64, mask: u64) -> Option<T> {
        if self.indexed == 0 && self.queue.front()?.matches(tag, mask) {
            return self.queue.pop_front().map(|entry| entry.value);
        }
        self.take_out_of_order(tag, mask)
    }

    #[inline(never)]
    fn take_out_of_order(&mut self, tag: u64, mask: u64) -> Option<T> {
        if let Some(index) = self.find_indexed(tag, mask) {
            return self.remove(index);
        }
        self.skip_to_match(tag, mask);
        self.queue.pop_front().map(|entry| entry.value)
    }

    /// Removes the earliest entry with this `tag` and `mask` that is `wanted`.
    fn withdraw(&mut self, tag: u64, mask: u64, wanted: impl Fn(&T) -> bool) -> Option<T> {
        if self.indexed == 0 && wanted(&self.queue.front()?.value) {
            return self.queue.pop_front().map(|entry| entry.value);
        }
        self.index_all();
        let index = self.search((mask == EXACT).then_some(tag), |entry| wanted(&entry.value))?;
        self.remove(index)
    }

    fn index_all(&mut self) {
        while let Some(entry) = self.queue.pop_front() {
            self.index(entry);
        }
    }
}

/// Posted receives `R` and unexpected messages `M`.
pub struct Matcher<R, M> {
    posted: Side<R>,
    unexpected: Side<M>,
}

impl<R, M> Default for Matcher<R, M> {
    fn default() -> Self {
        Self { posted: Side::new(false), unexpected: Side::new(true) }
    }
}

impl<R, M> Matcher<R, M> {
    /// Posts a receive for messages whose tag equals `tag` under `mask`.
    #[inline(always)]
    pub fn post(&mut self, tag: u64, mask: u64, receive: R) {
        self.posted.queue.push_back(Entry { tag, mask, value: receive });
    }

    /// Removes the earliest receive that a message with `tag` matches.
    #[inline(always)]
    pub fn take_posted(&mut self, tag: u64) -> Option<R> {
        self.posted.take(tag, EXACT)
    }

    /// Removes the receive that was posted with this `tag` and `mask` and is `wanted`.
    pub fn unpost(&mut self, tag: u64, mask: u64, wanted: impl Fn(&R) -> bool) -> Option<R> {
        self.posted.withdraw(tag, mask, wanted)
    }

    /// Whether any receive is posted.
    #[inline(always)]
    pub fn has_posted(&self) -> bool {
        self.posted.indexed | self.posted.queue.len() != 0
    }

    /// Whether any message is kept.
    #[inline(always)]
    pub fn has_unexpected(&self) -> bool {
        self.unexpected.indexed | self.unexpected.queue.len() != 0
    }

    /// The oldest receive of all, if a message with `tag` matches it.
    #[inline(always)]
    pub fn first_posted(&self, tag: u64) -> Option<&R> {
        let first = self.posted.queue.front().filter(|_| self.posted.indexed == 0)?;
        first.matches(tag, EXACT).then_some(&first.value)
    }

    /// What [`take_posted`](Self::take_posted) would remove.
    #[inline]
    pub fn peek_posted(&mut self, tag: u64) -> Option<&R> {
        self.posted.peek(tag, EXACT)
    }

    /// Removes the kept message with `tag` that is `wanted`.
    pub fn withdraw_unexpected(&mut self, tag: u64, wanted: impl Fn(&M) -> bool) -> Option<M> {
        self.unexpected.withdraw(tag, EXACT, wanted)
    }

    /// Removes every posted receive.
    pub fn take_all_posted(&mut self) -> Vec<R> {
        self.posted.index_all();
        (0..self.posted.nodes.len() as u32).filter_map(|index| self.posted.remove(index)).collect()
    }

    /// Keeps a message that matched no receive.
    #[inline]
    pub fn store(&mut self, tag: u64, message: M) {
        self.unexpected.queue.push_back(Entry { tag, mask: EXACT, value: message });
    }

    /// The earliest kept message whose tag equals `tag` under `mask`.
    pub fn peek_unexpected(&mut self, tag: u64, mask: u64) -> Option<&M> {
        self.unexpected.peek(tag, mask)
    }

    /// Removes what [`peek_unexpected`](Self::peek_unexpected) finds.
    #[inline(always)]
    pub fn take_unexpected(&mut self, tag: u64, mask: u64) -> Option<M> {
        self.unexpected.take(tag, mask)
    }
}
