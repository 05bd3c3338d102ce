//! The UCP atomic tests. Operation `n` takes the peer's word from `n - 1` to `n`, times a step
//! that depends on the run's seed and reaches into every byte of the word.

use std::collections::VecDeque;

use ucp::{Atomic, Request, Word};
use ucs::Result;

use super::rma::Window;
use super::session::Session;
use crate::meter::Figures;
use crate::params::Test;
use crate::pattern::check_equal;
use crate::peer::{Peer, Role};
use crate::run::{Exchange, Run};

/// The word, and bytes after it that no operation may change.
const MAPPED_BYTES: usize = 16;

pub(super) trait Wrapping: Word + Into<u64> {
    fn wrap(value: u64) -> Self;
}

impl Wrapping for u32 {
    fn wrap(value: u64) -> Self {
        value as Self
    }
}

impl Wrapping for u64 {
    fn wrap(value: u64) -> Self {
        value
    }
}

struct Atomics<'a, T: Wrapping> {
    step: u64,
    /// Atomics have no order among themselves, so verified fetches go one at a time.
    window: usize,
    posts: VecDeque<Request>,
    fetches: VecDeque<Request<T>>,
    word: Window,
    session: Session<'a>,
}

impl<T: Wrapping> Atomics<'_, T> {
    #[inline(always)]
    fn value(&self, number: u64) -> T {
        T::wrap(number.wrapping_mul(self.step))
    }
}

/// Adds `request` to the `pending`, and if `window` are, waits for the oldest and gives its value.
#[inline(always)]
fn admit<V>(
    session: &Session<'_>,
    peer: &mut Peer<'_>,
    (pending, window): (&mut VecDeque<Request<V>>, usize),
    mut request: Request<V>,
) -> Result<Option<V>> {
    if !request.is_complete() {
        if pending.len() + 1 < window {
            pending.push_back(request);
            return Ok(None);
        }
        if let Some(oldest) = pending.pop_front() {
            pending.push_back(std::mem::replace(&mut request, oldest));
        }
        session.wait(peer, || request.is_complete())?;
    }
    request.wait().map(Some)
}

fn drain<V>(
    session: &Session<'_>,
    peer: &mut Peer<'_>,
    pending: &mut VecDeque<Request<V>>,
) -> Result<()> {
    pending.drain(..).try_for_each(|request| {
        session.wait(peer, || request.is_complete())?;
        request.wait().map(drop)
    })
}

impl<T: Wrapping> Exchange for Atomics<'_, T> {
    #[inline(always)]
    fn send(&mut self, peer: &mut Peer<'_>, number: u64) -> Result<()> {
        let (session @ Session { params, endpoint, .. }, key) = (&self.session, &self.word.theirs);
        let (expected, new) = (self.value(number - 1), self.value(number));
        let atomic = match params.test {
            Test::UcpSwap => Atomic::Swap(new),
            Test::UcpCswap => Atomic::CompareSwap { expected, new },
            _ => Atomic::Add(T::wrap(self.step)),
        };
        if params.test == Test::UcpAdd {
            let post = endpoint.atomic(key, key.start(), atomic);
            return admit(session, peer, (&mut self.posts, params.outstanding), post).map(drop);
        }
        let fetch = endpoint.atomic_fetch(key, key.start(), atomic);
        match admit(session, peer, (&mut self.fetches, self.window), fetch)? {
            Some(found) if params.verify => {
                check_equal("a fetched word", found.into(), expected.into())
            }
            _ => Ok(()),
        }
    }

    fn finish(&mut self, peer: &mut Peer<'_>, _last: u64) -> Result<()> {
        drain(&self.session, peer, &mut self.posts)?;
        drain(&self.session, peer, &mut self.fetches)?;
        self.session.flush(peer)
    }

    fn progress(&mut self) -> Result<usize> {
        Ok(self.session.worker.progress())
    }

    fn has_active_receiver(&self) -> bool {
        false
    }

    fn conclude(&mut self, role: Role, last: u64) -> Result<()> {
        if !self.session.params.verify || role == Role::Client {
            return Ok(());
        }
        let mut bytes = [0; MAPPED_BYTES];
        self.word.ours.read(0, &mut bytes)?;
        let [a, b, c, d, e, f, g, h, ..] = bytes;
        let word = match size_of::<T>() {
            4 => u32::from_ne_bytes([a, b, c, d]).into(),
            _ => u64::from_ne_bytes([a, b, c, d, e, f, g, h]),
        };
        check_equal("the word after the last atomic", word, self.value(last).into())?;
        let touched = bytes[size_of::<T>()..].iter().filter(|&&byte| byte != 0).count();
        check_equal("the count of bytes changed beside the word", touched as u64, 0)
    }
}

pub(super) fn run<T: Wrapping>(run: &mut Run<'_>, session: Session<'_>) -> Result<Figures> {
    let params = run.params;
    let word = Window::open(&session, &mut run.peer, MAPPED_BYTES, params.ucp.recv_memory)?;
    run.measure(&mut Atomics::<T> {
        step: params.seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1,
        window: if params.verify { 1 } else { params.outstanding },
        posts: VecDeque::new(),
        fetches: VecDeque::new(),
        word,
        session,
    })
}
