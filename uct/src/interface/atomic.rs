//! Atomic operations on a peer's memory.

/// What to do to a word. It is exhaustive, so that a transport cannot overlook one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AtomicOp {
    /// Adds the operand, wrapping.
    Add,
    /// Bitwise and.
    And,
    /// Bitwise or.
    Or,
    /// Bitwise exclusive or.
    Xor,
    /// Stores the operand.
    Swap,
    /// Stores the operand if the word equals `expected`.
    CompareSwap {
        /// The value to look for.
        expected: u64,
    },
}

/// The size of a word, which must be aligned to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Width {
    /// 32 bits. The upper half of each operand is ignored.
    U32 = 4,
    /// 64 bits.
    U64 = 8,
}

/// One atomic operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Atomic {
    /// What to do.
    pub op: AtomicOp,
    /// The size of the word.
    pub width: Width,
    /// The value to add, combine or store.
    pub operand: u64,
}

bitflags::bitflags! {
    /// A set of [`AtomicOp`]s.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct AtomicOps: u32 {
        /// [`AtomicOp::Add`].
        const ADD = 1;
        /// [`AtomicOp::And`].
        const AND = 1 << 1;
        /// [`AtomicOp::Or`].
        const OR = 1 << 2;
        /// [`AtomicOp::Xor`].
        const XOR = 1 << 3;
        /// [`AtomicOp::Swap`].
        const SWAP = 1 << 4;
        /// [`AtomicOp::CompareSwap`].
        const COMPARE_SWAP = 1 << 5;
    }
}

impl From<AtomicOp> for AtomicOps {
    #[inline]
    fn from(op: AtomicOp) -> Self {
        match op {
            AtomicOp::Add => Self::ADD,
            AtomicOp::And => Self::AND,
            AtomicOp::Or => Self::OR,
            AtomicOp::Xor => Self::XOR,
            AtomicOp::Swap => Self::SWAP,
            AtomicOp::CompareSwap { .. } => Self::COMPARE_SWAP,
        }
    }
}
