//! A table whose keys miss once their entry is gone, so that they can be sent to peers.

use std::num::NonZeroU32;

/// Names one entry of a [`Slab`]. It names nothing after that entry's removal, until the same
/// slot has been reused 2<sup>32</sup> - 1 times.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    index: u32,
    generation: NonZeroU32,
}

impl Key {
    /// The entry's slot: small, and unique among the entries that exist.
    #[inline]
    pub fn index(self) -> usize {
        self.index as usize
    }

    /// The key as a number, which is at least 2<sup>32</sup>.
    #[inline]
    pub fn to_bits(self) -> u64 {
        u64::from(self.generation.get()) << 32 | u64::from(self.index)
    }

    /// The key that [`to_bits`](Self::to_bits) turned into `bits`.
    #[inline]
    pub fn from_bits(bits: u64) -> Option<Self> {
        Some(Self { index: bits as u32, generation: NonZeroU32::new((bits >> 32) as u32)? })
    }
}

#[derive(Debug)]
struct Slot<T> {
    generation: NonZeroU32,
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
            Some(&index) => Key { index, generation: self.slots[index as usize].generation },
            None => Key {
                index: u32::try_from(self.slots.len()).expect("a slab has a 32-bit index"),
                generation: NonZeroU32::MIN,
            },
        }
    }

    /// Adds an entry.
    #[inline]
    pub fn insert(&mut self, value: T) -> Key {
        let key = self.next_key();
        match self.free.pop() {
            Some(_) => self.slots[key.index()].value = Some(value),
            None => {
                self.slots.push(Slot { generation: key.generation, value: Some(value) });
                self.free.reserve(self.slots.len());
            }
        }
        key
    }

    /// The entry of `key`, if it still exists.
    #[inline]
    pub fn get(&self, key: Key) -> Option<&T> {
        self.slots.get(key.index()).filter(|slot| slot.generation == key.generation)?.value.as_ref()
    }

    /// The entry of `key`, if it still exists.
    #[inline]
    pub fn get_mut(&mut self, key: Key) -> Option<&mut T> {
        let slot = self.slots.get_mut(key.index())?;
        if slot.generation == key.generation { slot.value.as_mut() } else { None }
    }

    /// The key of the entry now in slot `index`.
    #[inline]
    pub fn key_at(&self, index: usize) -> Option<Key> {
        let slot = self.slots.get(index).filter(|slot| slot.value.is_some())?;
        Some(Key { index: index as u32, generation: slot.generation })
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
        let value = slot.value.take_if(|_| slot.generation == key.generation)?;
        slot.generation = slot.generation.checked_add(1).unwrap_or(NonZeroU32::MIN);
        self.free.push(key.index);
        Some(value)
    }

    /// Every entry, by slot.
    pub fn iter(&self) -> impl Iterator<Item = (Key, &T)> {
        self.slots.iter().zip(0..).filter_map(|(slot, index)| {
            Some((Key { index, generation: slot.generation }, slot.value.as_ref()?))
        })
    }
}
