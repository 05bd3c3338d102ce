//! The UCT put, get and atomic tests.
//!
//! Each side exposes one allocation: the payload, and after it two words through which a verified
//! put says that a message is whole and hears that it has been checked.

use std::sync::atomic::Ordering;

use ucp::Config;
use ucs::{Result, error};
use uct::{
    Access, Allocation, Atomic, AtomicOp, Event, IoVec, LocalKey, RemoteKey, Segments, Started,
    Width,
};

use crate::lane::{Lane, Sink, segments};
use crate::meter::Figures;
use crate::params::{Family, Layout, Params, Test, name_of};
use crate::pattern::{Pattern, check_equal, heap_buffer};
use crate::peer::{Peer, Role};
use crate::run::{Exchange, Run};

#[derive(Clone, Copy)]
enum Flag {
    Written = 0,
    Checked = 8,
}

/// The source of puts, or the destination of gets.
#[derive(Default)]
struct Local {
    bytes: Vec<u8>,
    fetched: u64,
}

impl Sink for Local {
    #[inline]
    fn take(&mut self, event: Event<'_>) -> Result<()> {
        if let Event::Fetched { data, .. } = event {
            match data.try_into() {
                Ok(word) if self.bytes.is_empty() => self.fetched = u64::from_le_bytes(word),
                _ => self.bytes.copy_from_slice(data),
            }
        }
        Ok(())
    }
}

struct Rma<'a> {
    params: &'a Params,
    size: usize,
    lane: Lane<Local>,
    segments: Vec<IoVec>,
    keys: Vec<LocalKey>,
    key: RemoteKey,
    exposed: Allocation,
    /// A copy of the exposed payload, to check.
    scratch: Vec<u8>,
}

impl Rma<'_> {
    fn width(&self) -> Width {
        if self.size == 4 { Width::U32 } else { Width::U64 }
    }

    /// `value` as a word of the test's width holds it.
    fn wrapped(&self, value: u64) -> u64 {
        if self.size == 4 { value & u64::from(u32::MAX) } else { value }
    }

    fn flag_offset(&self, flag: Flag) -> usize {
        self.size.next_multiple_of(8) + flag as usize
    }

    fn raise(&mut self, peer: &mut Peer<'_>, flag: Flag, number: u64) -> Result<()> {
        let (key, address) = (&self.key, self.key.start() + self.flag_offset(flag) as u64);
        // One byte, since a longer put could be seen half done.
        let put = |interface: &mut uct::Interface, endpoint, _: &mut _| {
            interface.fence(endpoint)?;
            interface.put(endpoint, &[number as u8], key, address)
        };
        self.lane.start(peer, put).map(drop)
    }

    /// Waits until the exposed byte at `offset` is the low byte of `number`.
    #[inline(always)]
    fn await_byte(&mut self, peer: &mut Peer<'_>, offset: usize, number: u64) -> Result<()> {
        let word = self.exposed.atomic_u64(offset & !7)?;
        // Pairs with the fence that the peer makes before it raises a flag.
        self.lane
            .wait(peer, |_| word.load(Ordering::Acquire).to_ne_bytes()[offset % 8] == number as u8)
    }

    fn exposed_word(exposed: &Allocation, width: Width) -> Option<u64> {
        // Relaxed: the word is all that is read.
        match width {
            Width::U32 => {
                exposed.atomic_u32(0).ok().map(|word| word.load(Ordering::Relaxed).into())
            }
            Width::U64 => exposed.atomic_u64(0).ok().map(|word| word.load(Ordering::Relaxed)),
        }
    }

    #[inline(always)]
    fn put(&mut self, peer: &mut Peer<'_>, number: u64) -> Result<()> {
        let params = self.params;
        if params.verify || params.test.is_ping_pong() {
            self.lane.wait_below(peer, 1)?;
            let bytes = &mut self.lane.sink.bytes;
            if params.verify {
                Pattern::new(params.seed, number).fill(0, bytes);
            } else {
                bytes[self.size - 1] = number as u8;
            }
        }
        let (key, segments) = (&self.key, Segments::registered(&self.segments, &self.keys));
        let _ = self.lane.start(peer, |interface, endpoint, local| match params.send_layout {
            // SAFETY: the source outlives the interface, and changes only with none pending.
            #[allow(unsafe_code)]
            Layout::Zcopy => unsafe { interface.put_zcopy(endpoint, segments, key, key.start()) },
            _ => interface.put(endpoint, &local.bytes, key, key.start()),
        })?;
        if params.verify {
            self.raise(peer, Flag::Written, number)?;
            if peer.role == Role::Client && !params.test.is_ping_pong() {
                self.await_byte(peer, self.flag_offset(Flag::Checked), number)?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn get(&mut self, peer: &mut Peer<'_>) -> Result<()> {
        let (params, key, segments) =
            (self.params, &self.key, Segments::registered(&self.segments, &self.keys));
        if params.verify {
            // Anything but what is to come.
            Pattern::new(params.seed, 1).fill(0, &mut self.lane.sink.bytes);
        }
        let _ = self.lane.start(peer, |interface, endpoint, local| match params.send_layout {
            // SAFETY: the destination outlives the interface, and is used only with none pending.
            #[allow(unsafe_code)]
            Layout::Zcopy => unsafe { interface.get_zcopy(endpoint, segments, key, key.start()) },
            _ => interface.get(endpoint, &mut local.bytes, key, key.start()),
        })?;
        if params.verify {
            self.lane.wait_below(peer, 1)?;
            Pattern::new(params.seed, 0).check(0, &self.lane.sink.bytes)?;
        }
        Ok(())
    }

    /// Each kind takes the word from `number - 1` to `number`.
    #[inline(always)]
    fn atomic(&mut self, peer: &mut Peer<'_>, number: u64) -> Result<()> {
        let (test, key, expected) = (self.params.test, &self.key, self.wrapped(number - 1));
        let (op, operand) = atomic_of(test, number);
        let atomic = Atomic { op, width: self.width(), operand };
        let fetches = !matches!(test, Test::AddLat | Test::AddMr);
        let _: Started = self.lane.start(peer, |interface, endpoint, local| {
            if fetches {
                interface.atomic_fetch(endpoint, atomic, key, key.start(), &mut local.fetched)
            } else {
                interface.atomic_post(endpoint, atomic, key, key.start())
            }
        })?;
        if fetches && self.params.verify {
            self.lane.wait_below(peer, 1)?;
            check_equal("a fetched word", self.lane.sink.fetched, expected)?;
        }
        Ok(())
    }
}

#[inline(always)]
fn atomic_of(test: Test, number: u64) -> (AtomicOp, u64) {
    match test {
        Test::Swap => (AtomicOp::Swap, number),
        Test::Cswap => (AtomicOp::CompareSwap { expected: number - 1 }, number),
        _ => (AtomicOp::Add, 1),
    }
}

impl Exchange for Rma<'_> {
    #[inline(always)]
    fn send(&mut self, peer: &mut Peer<'_>, number: u64) -> Result<()> {
        self.lane.wait_below(peer, self.params.outstanding)?;
        match self.params.test.family() {
            Family::Put => self.put(peer, number),
            Family::Get => self.get(peer),
            _ => self.atomic(peer, number),
        }
    }

    #[inline(always)]
    fn receive(&mut self, peer: &mut Peer<'_>, number: u64, _last: u64) -> Result<()> {
        if self.params.test == Test::AddLat {
            let (exposed, width, wanted) =
                (&self.exposed, self.width(), Some(self.wrapped(number)));
            return self.lane.wait(peer, |_| Self::exposed_word(exposed, width) == wanted);
        }
        if !self.params.verify {
            return self.await_byte(peer, self.size - 1, number);
        }
        self.await_byte(peer, self.flag_offset(Flag::Written), number)?;
        self.exposed.read(0, &mut self.scratch)?;
        Pattern::new(self.params.seed, number).check(0, &self.scratch)?;
        if self.params.test.is_ping_pong() {
            Ok(())
        } else {
            self.raise(peer, Flag::Checked, number)
        }
    }

    fn finish(&mut self, peer: &mut Peer<'_>, _last: u64) -> Result<()> {
        self.lane.flush(peer)
    }

    fn progress(&mut self) -> Result<usize> {
        self.lane.progress()
    }

    fn has_active_receiver(&self) -> bool {
        self.params.verify && self.params.test == Test::PutBw
    }

    fn conclude(&mut self, role: Role, last: u64) -> Result<()> {
        if self.params.verify && self.params.test.family() == Family::Atomic && role != Role::Client
        {
            let word = Self::exposed_word(&self.exposed, self.width()).unwrap_or_default();
            check_equal("the word after the last atomic", word, self.wrapped(last))?;
        }
        Ok(())
    }
}

pub(crate) fn run(run: &mut Run<'_>, config: &Config) -> Result<Figures> {
    let (params, size, family) = (run.params, run.params.size(), run.params.test.family());
    let mut lane = Lane::connect(params, &mut run.peer, config, Local::default())?;
    let capabilities = lane.interface.capabilities();
    let atomics = if size == 4 { capabilities.atomics32 } else { capabilities.atomics64 };
    match family {
        Family::Put => lane.check_limits(params, capabilities.put, size)?,
        Family::Get => lane.check_limits(params, capabilities.get, size)?,
        _ if atomics.contains(atomic_of(params.test, 1).0.into()) => {}
        _ => {
            let (device, test) = (lane.interface.device(), name_of(params.test));
            return Err(error!(Unsupported, "{device} does not support {test} on {size} bytes"));
        }
    }

    let exposed = lane.domain.allocate(size.next_multiple_of(8) + 16, Access::all())?;
    if family != Family::Atomic {
        lane.sink.bytes = heap_buffer(size, params.seed)?;
    }
    if family == Family::Get {
        exposed.write(0, &lane.sink.bytes)?;
    }
    let key = lane.domain.unpack_key(&run.peer.swap(exposed.region().pack_key())?)?;
    let keys = lane.register(params, |local| &mut local.bytes)?;
    let segments = segments(params, (&mut lane.sink.bytes[..]).into(), 0);
    let scratch = heap_buffer(if params.verify { size } else { 0 }, 0)?;
    run.measure(&mut Rma { params, size, lane, segments, keys, key, exposed, scratch })
}
