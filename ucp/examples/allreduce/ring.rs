//! A small library of one collective, on the streams between neighbours in a ring.
//!
//! A stream belongs to its endpoint, so the application's own tags and handlers cannot collide
//! with it, and a neighbour's death fails the receive that waits for it.

use std::ops::Range;

use ucp::{Address, Endpoint, Error, Result, Status, Worker};

/// A value that can cross to another process.
pub(crate) trait Element: Copy {
    fn append_to(self, bytes: &mut Vec<u8>);
    fn from_bytes(bytes: &[u8]) -> Self;
}

macro_rules! elements {
    ($($type:ty),*) => {$(
        impl Element for $type {
            fn append_to(self, bytes: &mut Vec<u8>) {
                bytes.extend(self.to_le_bytes());
            }

            fn from_bytes(bytes: &[u8]) -> Self {
                Self::from_le_bytes(bytes.try_into().expect("the bytes of one element"))
            }
        }
    )*};
}
elements!(u64, f32);

/// One process's place in the ring.
pub(crate) struct Ring {
    rank: usize,
    size: usize,
    left: Endpoint,
    right: Endpoint,
}

impl Ring {
    /// Every member gives the same `addresses`, among which its own is at `rank`.
    pub(crate) fn new(worker: &Worker, rank: usize, addresses: &[Address]) -> Result<Self> {
        let size = addresses.len();
        if addresses.get(rank) != Some(worker.address()) {
            return Err(Error::new(Status::InvalidParam, format!("we are not rank {rank}")));
        }
        let right = worker.connect(&addresses[(rank + 1) % size])?;
        // With only one neighbour, one pair of endpoints carries both directions.
        let left = match size {
            1 | 2 => right.clone(),
            _ => worker.connect(&addresses[(rank + size - 1) % size])?,
        };
        Ok(Self { rank, size, left, right })
    }

    /// Replaces each of `values` with its reduction over all members, which must have as many.
    /// Each member sends less than twice their size, however many members there are.
    pub(crate) fn allreduce<T: Element>(
        &self,
        values: &mut [T],
        reduce: impl Fn(T, T) -> T,
    ) -> Result<()> {
        let (size, len) = (self.size, values.len());
        let part = |step: usize| {
            let index = (self.rank + 2 * size - step) % size;
            len * index / size..len * (index + 1) / size
        };
        // Each part goes once round to gather its result, and once more to spread it.
        for step in 0..size - 1 {
            self.shift(values, part(step), part(step + 1), &reduce)?;
        }
        for step in size - 1..2 * (size - 1) {
            self.shift(values, part(step), part(step + 1), |_, result| result)?;
        }
        Ok(())
    }

    /// Sends the part `outgoing` to the right, while `incoming` is merged with the left's.
    fn shift<T: Element>(
        &self,
        values: &mut [T],
        outgoing: Range<usize>,
        incoming: Range<usize>,
        merge: impl Fn(T, T) -> T,
    ) -> Result<()> {
        let room: Box<[u8]> = vec![0; incoming.len() * size_of::<T>()].into();
        let receive = self.left.stream_recv_exact(room);
        let mut bytes = Vec::with_capacity(outgoing.len() * size_of::<T>());
        values[outgoing].iter().for_each(|value| value.append_to(&mut bytes));
        self.right.stream_send(bytes).wait().0?;

        let (received, bytes) = receive.wait();
        received?;
        for (value, theirs) in values[incoming].iter_mut().zip(bytes.chunks(size_of::<T>())) {
            *value = merge(*value, T::from_bytes(theirs));
        }
        Ok(())
    }
}
