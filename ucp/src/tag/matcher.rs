//! Matching messages to receives, in the order that MPI requires: a message goes to the earliest
//! receive that it matches, and a receive takes the earliest message.
//!
//! Exact tags are hashed, and take constant time. Receives with wildcards are on one list, and
//! the order of posting decides between the two kinds.
#![allow(unreachable_pub)]

use ucs::list::{Links, List};

const EXACT: u64 = u64::MAX;
const INITIAL_BUCKETS: usize = 64;

struct Node<T> {
    tag: u64,
    mask: u64,
    sequence: u64,
    in_bucket: Links,
    in_order: Links,
    value: Option<T>,
}

fn in_bucket<T>(node: &mut Node<T>) -> &mut Links {
    &mut node.in_bucket
}

fn in_order<T>(node: &mut Node<T>) -> &mut Links {
    &mut node.in_order
}

/// Nodes, each in the bucket of its tag, on one list in order of arrival, or both.
struct Index<T> {
    nodes: Vec<Node<T>>,
    free: Vec<u32>,
    buckets: Vec<List>,
    ordered: List,
    /// Odd and random, so that a peer cannot choose tags that collide.
    multiplier: u64,
    shift: u32,
}

impl<T> Default for Index<T> {
    fn default() -> Self {
        Self {
            nodes: Vec::new(),
            free: Vec::new(),
            buckets: vec![List::default(); INITIAL_BUCKETS],
            ordered: List::default(),
            multiplier: ucs::sys::random() as u64 | 1,
            shift: u64::BITS - INITIAL_BUCKETS.ilog2(),
        }
    }
}

impl<T> Index<T> {
    #[inline(always)]
    fn bucket_of(&self, tag: u64) -> usize {
        (tag.wrapping_mul(self.multiplier) >> self.shift) as usize
    }

    #[inline(always)]
    fn allocate(&mut self) -> u32 {
        self.free.pop().unwrap_or_else(|| self.grow())
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        if self.nodes.len() == self.buckets.len() {
            let doubled = vec![List::default(); 2 * self.buckets.len()];
            self.shift -= 1;
            for bucket in std::mem::replace(&mut self.buckets, doubled) {
                let mut next = bucket.first();
                while let Some(index) = next {
                    next = self.nodes[index as usize].in_bucket.next();
                    self.hash(index);
                }
            }
        }
        let (in_bucket, in_order) = Default::default();
        self.nodes.push(Node { tag: 0, mask: 0, sequence: 0, in_bucket, in_order, value: None });
        self.free.reserve(self.nodes.len());
        u32::try_from(self.nodes.len() - 1).expect("fewer than 2^32 entries wait to be matched")
    }

    #[inline(always)]
    fn hash(&mut self, index: u32) {
        let bucket = self.bucket_of(self.nodes[index as usize].tag);
        self.buckets[bucket].push(&mut self.nodes, index, in_bucket);
    }

    #[inline(always)]
    fn unhash(&mut self, index: u32) {
        let bucket = self.bucket_of(self.nodes[index as usize].tag);
        self.buckets[bucket].remove(&mut self.nodes, index, in_bucket);
    }

    #[inline(always)]
    fn release(&mut self, index: u32) -> Option<T> {
        self.free.push(index);
        self.nodes[index as usize].value.take()
    }

    /// The earliest hashed node with this tag.
    #[inline(always)]
    fn find_hashed(&self, tag: u64) -> Option<u32> {
        let mut index = self.buckets[self.bucket_of(tag)].first()?;
        while self.nodes[index as usize].tag != tag {
            index = self.nodes[index as usize].in_bucket.next()?;
        }
        Some(index)
    }

    /// The earliest node of the ordered list that is `wanted`.
    #[inline(always)]
    fn find_ordered(&self, wanted: impl Fn(&Node<T>) -> bool) -> Option<u32> {
        let mut index = self.ordered.first()?;
        while !wanted(&self.nodes[index as usize]) {
            index = self.nodes[index as usize].in_order.next()?;
        }
        Some(index)
    }
}

/// Names a receive for as long as it is posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PostedId(u32);

/// Posted receives `R` and unexpected messages `M`.
pub struct Matcher<R, M> {
    posted: Index<R>,
    unexpected: Index<M>,
    sequence: u64,
}

impl<R, M> Default for Matcher<R, M> {
    fn default() -> Self {
        Self { posted: Index::default(), unexpected: Index::default(), sequence: 0 }
    }
}

impl<R, M> Matcher<R, M> {
    /// Posts the receive that `make` returns, for messages whose tag equals `tag` under `mask`.
    #[inline(always)]
    pub fn post(&mut self, tag: u64, mask: u64, make: impl FnOnce(PostedId) -> R) {
        let posted = &mut self.posted;
        let index = posted.allocate();
        self.sequence += 1;
        let node = &mut posted.nodes[index as usize];
        (node.tag, node.mask, node.sequence) = (tag, mask, self.sequence);
        node.value = Some(make(PostedId(index)));
        if mask == EXACT {
            posted.hash(index);
        } else {
            posted.ordered.push(&mut posted.nodes, index, in_order);
        }
    }

    /// Removes the earliest receive that a message with `tag` matches.
    #[inline(always)]
    pub fn take_posted(&mut self, tag: u64) -> Option<R> {
        let exact = self.posted.find_hashed(tag);
        let wild = self.posted.find_ordered(|node| (node.tag ^ tag) & node.mask == 0);
        let index = match (exact, wild) {
            (Some(a), Some(b)) => {
                std::cmp::min_by_key(a, b, |&index| self.posted.nodes[index as usize].sequence)
            }
            (exact, wild) => exact.or(wild)?,
        };
        self.unpost(PostedId(index))
    }

    /// Removes a posted receive.
    #[inline(always)]
    pub fn unpost(&mut self, PostedId(index): PostedId) -> Option<R> {
        let posted = &mut self.posted;
        let node = posted.nodes.get(index as usize).filter(|node| node.value.is_some())?;
        if node.mask == EXACT {
            posted.unhash(index);
        } else {
            posted.ordered.remove(&mut posted.nodes, index, in_order);
        }
        posted.release(index)
    }

    /// Removes every posted receive.
    pub fn take_all_posted(&mut self) -> Vec<R> {
        (0..self.posted.nodes.len() as u32)
            .filter_map(|index| self.unpost(PostedId(index)))
            .collect()
    }

    /// Keeps a message that matched no receive.
    #[inline]
    pub fn store(&mut self, tag: u64, message: M) {
        let unexpected = &mut self.unexpected;
        let index = unexpected.allocate();
        let node = &mut unexpected.nodes[index as usize];
        (node.tag, node.value) = (tag, Some(message));
        unexpected.hash(index);
        unexpected.ordered.push(&mut unexpected.nodes, index, in_order);
    }

    #[inline(always)]
    fn find_unexpected(&self, tag: u64, mask: u64) -> Option<u32> {
        self.unexpected.ordered.first()?;
        if mask == EXACT {
            self.unexpected.find_hashed(tag)
        } else {
            self.unexpected.find_ordered(|node| (node.tag ^ tag) & mask == 0)
        }
    }

    /// The earliest kept message whose tag equals `tag` under `mask`.
    #[inline]
    pub fn peek_unexpected(&self, tag: u64, mask: u64) -> Option<&M> {
        self.unexpected.nodes[self.find_unexpected(tag, mask)? as usize].value.as_ref()
    }

    /// Removes what [`peek_unexpected`](Self::peek_unexpected) finds.
    #[inline(always)]
    pub fn take_unexpected(&mut self, tag: u64, mask: u64) -> Option<M> {
        let index = self.find_unexpected(tag, mask)?;
        let unexpected = &mut self.unexpected;
        unexpected.unhash(index);
        unexpected.ordered.remove(&mut unexpected.nodes, index, in_order);
        unexpected.release(index)
    }
}
