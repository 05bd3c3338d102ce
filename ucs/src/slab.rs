//! A table whose keys miss once their entry is gone, so that they can be sent to peers.

use std::num::NonZeroU64;

/// Names one entry of a [`Slab`]. It names nothing after that entry's removal, until the same
/// slot has been reused 2<sup>32</sup> - 1 times.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Key(NonZeroU64);

/// A key has its slot's index in its low half, and a generation that is not zero in its high half.
const GENERATION: u64 = 1 << 32;

impl Key {
    #[inline]
    fn first(index: u32) -> Self {
        Self(NonZeroU64::new(GENERATION | u64::from(index)).expect("it has a generation"))
    }

    #[inline]
    fn next(self) -> Self {
        self.0.checked_add(GENERATION).map_or(Self::first(self.index() as u32), Self)
    }

    /// The entry's slot: small, and unique among the entries that exist.
    #[inline]
    pub fn index(self) -> usize {
        self.0.get() as u32 as usize
    }

    /// The key as a number, which is at least 2<sup>32</sup>.
    #[inline]
    pub fn to_bits(self) -> u64 {
        self.0.get()
    }

    /// The key that [`to_bits`](Self::to_bits) turned into `bits`.
    #[inline]
    pub fn from_bits(bits: u64) -> Option<Self> {
        NonZeroU64::new(bits).filter(|_| bits >= GENERATION).map(Self)
    }
}

#[derive(Debug)]
struct Slot<T> {
    /// That of its entry, or of its next.
    key: Key,
    value: Option<T>,
}

/// Values by [`Key`], in constant time. It allocates only to grow past its greatest size so far.
#[derive(Debug)]
pub struct Slab<T> {
    slots: Vec<Slot<T>>,
    free: Vec<u32>,
}

impl<T> Default for Slab<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), free: Vec::new() }
    }
}

impl<T> Slab<T> {
    /// The number of entries.
    #[inline]
    pub fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    /// Whether there is no entry.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The key that the next [`insert`](Self::insert) returns, if nothing is removed first.
    #[inline]
    pub fn next_key(&self) -> Key {
        match self.free.last() {
            Some(&index) => self.slots[index as usize].key,
            None => Key::first(u32::try_from(self.slots.len()).expect("a slab has a 32-bit index")),
        }
    }

    /// Adds an entry.
    #[inline]
    pub fn insert(&mut self, value: T) -> Key {
        let key = self.next_key();
        match self.free.pop() {
            Some(_) => self.slots[key.index()].value = Some(value),
            None => {
                self.slots.push(Slot { key, value: Some(value) });
                self.free.reserve(self.slots.len());
            }
        }
        key
    }

    /// The entry of `key`, if it still exists.
    #[inline]
    pub fn get(&self, key: Key) -> Option<&T> {
        self.slots.get(key.index()).filter(|slot| slot.key == key)?.value.as_ref()
    }

    /// The entry of `key`, if it still exists.
    #[inline]
    pub fn get_mut(&mut self, key: Key) -> Option<&mut T> {
        let slot = self.slots.get_mut(key.index())?;
        if slot.key == key { slot.value.as_mut() } else { None }
    }

    /// The key of the entry now in slot `index`.
    #[inline]
    pub fn key_at(&self, index: usize) -> Option<Key> {
        self.slots.get(index).filter(|slot| slot.value.is_some()).map(|slot| slot.key)
    }

    /// One more than the highest slot ever used.
    #[inline]
    pub fn slots(&self) -> usize {
        self.slots.len()
    }

    /// Removes the entry of `key`, if it still exists.
    #[inline]
    pub fn remove(&mut self, key: Key) -> Option<T> {
        let slot = self.slots.get_mut(key.index())?;
        let value = slot.value.take_if(|_| slot.key == key)?;
        slot.key = key.next();
        self.free.push(key.index() as u32);
        Some(value)
    }

    /// Every entry, by slot.
    pub fn iter(&self) -> impl Iterator<Item = (Key, &T)> {
        self.slots.iter().filter_map(|slot| Some((slot.key, slot.value.as_ref()?)))
    }
}
