//! Intrusive doubly linked lists over the elements of a slice.
//!
//! The links are indices stored in the elements, so an element can be on several lists at once
//! and leave any of them in constant time, without allocation.

const NIL: u32 = u32::MAX;

/// An element's place in one list.
#[derive(Clone, Copy, Debug)]
pub struct Links {
    prev: u32,
    next: u32,
}

impl Default for Links {
    #[inline]
    fn default() -> Self {
        Self { prev: NIL, next: NIL }
    }
}

impl Links {
    /// The following element.
    #[inline]
    pub fn next(self) -> Option<u32> {
        (self.next != NIL).then_some(self.next)
    }
}

/// The ends of a list. Every call on it must be given the same `links` accessor.
#[derive(Clone, Copy, Debug)]
pub struct List {
    first: u32,
    last: u32,
}

impl Default for List {
    #[inline]
    fn default() -> Self {
        Self { first: NIL, last: NIL }
    }
}

impl List {
    /// The oldest element.
    #[inline]
    pub fn first(self) -> Option<u32> {
        (self.first != NIL).then_some(self.first)
    }

    /// Appends the element at `index`, which must not be on the list.
    #[inline]
    pub fn push<T>(&mut self, items: &mut [T], index: u32, links: impl Fn(&mut T) -> &mut Links) {
        *links(&mut items[index as usize]) = Links { prev: self.last, next: NIL };
        match items.get_mut(self.last as usize) {
            Some(last) => links(last).next = index,
            None => self.first = index,
        }
        self.last = index;
    }

    /// Unlinks the element at `index`, which must be on the list.
    #[inline]
    pub fn remove<T>(&mut self, items: &mut [T], index: u32, links: impl Fn(&mut T) -> &mut Links) {
        let Links { prev, next } = *links(&mut items[index as usize]);
        match items.get_mut(prev as usize) {
            Some(item) => links(item).next = next,
            None => self.first = next,
        }
        match items.get_mut(next as usize) {
            Some(item) => links(item).prev = prev,
            None => self.last = prev,
        }
    }
}
