//! The interface for tests: scopes of settings, failures and counters.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{CStr, c_char, c_int};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::{Link, Outcome, lock, status};
use crate::protocol::{Kind, Request};
use crate::settings::{Failure, Settings};

pub(super) struct Scope {
    pub settings: Settings,
    counters: Mutex<Counters>,
    links: Mutex<Vec<Weak<Link>>>,
}

#[derive(Default)]
struct Counters {
    failure: Option<Failure>,
    failures: u64,
    calls: HashMap<String, u64>,
    calls_without_name: u64,
    live: HashMap<Kind, i64>,
}

static PROCESS: OnceLock<Outcome<Arc<Scope>>> = OnceLock::new();

thread_local! {
    static THREAD: RefCell<Option<Arc<Scope>>> = const { RefCell::new(None) };
}

impl Scope {
    fn new(overrides: &str) -> Outcome<Arc<Self>> {
        let settings = Settings::new(overrides).map_err(|message| {
            eprintln!("mlx5 model: {message}");
            libc::EINVAL
        })?;
        let counters = Counters { failure: settings.fail.clone(), ..Counters::default() };
        Ok(Arc::new(Self { settings, counters: Mutex::new(counters), links: Mutex::default() }))
    }

    pub(super) fn current() -> Outcome<Arc<Self>> {
        let own = THREAD.try_with(|scope| scope.borrow().clone()).ok().flatten();
        own.map_or_else(|| PROCESS.get_or_init(|| Self::new("")).clone(), Ok)
    }

    pub(super) fn adopt(&self, link: &Arc<Link>) {
        let mut links = lock(&self.links);
        links.retain(|link| link.strong_count() > 0);
        links.push(Arc::downgrade(link));
    }

    pub(super) fn count(&self, kind: Kind, change: i64) {
        *lock(&self.counters).live.entry(kind).or_default() += change;
    }

    /// Counts a call. If it is to fail, gives the errno that was asked for, which may be 0.
    pub(super) fn injected(&self, name: &str, only_by_name: bool) -> Option<c_int> {
        let counters = &mut *lock(&self.counters);
        *counters.calls.entry(name.into()).or_default() += 1;
        counters.calls_without_name += u64::from(!only_by_name);
        let failure = counters.failure.take_if(|failure| {
            let matches = failure.call.as_ref().map_or(!only_by_name, |call| call == name);
            matches && {
                failure.countdown = failure.countdown.wrapping_sub(1);
                failure.countdown == 0
            }
        })?;
        counters.failures += 1;
        Some(failure.errno)
    }

    pub(super) fn attempt(&self, name: &str) -> Outcome<()> {
        self.injected(name, false).map_or(Ok(()), fail_with)
    }

    pub(super) fn attempt_by_name(&self, name: &str) -> Outcome<()> {
        self.injected(name, true).map_or(Ok(()), fail_with)
    }
}

fn fail_with(errno: c_int) -> Outcome<()> {
    Err(if errno == 0 { libc::ENOMEM } else { errno })
}

unsafe fn text(string: *const c_char) -> Option<String> {
    // SAFETY: the caller passes a C string, or null.
    (!string.is_null()).then(|| unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned())
}

fn scope() -> Arc<Scope> {
    Scope::current().expect("valid settings")
}

fn tell_devices(request: &Request) {
    let links: Vec<_> = lock(&scope().links).iter().filter_map(Weak::upgrade).collect();
    for link in links {
        // A link outlives its device if an object has leaked.
        link.ask(request).ok();
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5_model_begin(settings: *const c_char) -> c_int {
    // SAFETY: the caller's promise.
    let settings = unsafe { text(settings) }.unwrap_or_default();
    status(|| Ok(THREAD.replace(Some(Scope::new(&settings)?))))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5_model_fail(call: *const c_char, countdown: u64, errno: c_int) {
    // SAFETY: the caller's promise.
    let call = unsafe { text(call) };
    lock(&scope().counters).failure = (countdown > 0).then_some(Failure { call, countdown, errno });
}

#[unsafe(no_mangle)]
pub extern "C" fn mlx5_model_failures() -> u64 {
    lock(&scope().counters).failures
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5_model_calls(call: *const c_char) -> u64 {
    // SAFETY: the caller's promise.
    let (call, scope) = (unsafe { text(call) }, scope());
    let counters = lock(&scope.counters);
    call.map_or(counters.calls_without_name, |call| counters.calls.get(&call).copied().unwrap_or(0))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5_model_live(kind: *const c_char) -> u64 {
    // SAFETY: the caller's promise.
    let (wanted, scope) = (unsafe { text(kind) }, scope());
    let counters = lock(&scope.counters);
    let matches = |kind: Kind| wanted.as_ref().is_none_or(|wanted| wanted == kind.names().0);
    counters.live.iter().filter(|(kind, _)| matches(**kind)).map(|(_, &count)| count as u64).sum()
}

#[unsafe(no_mangle)]
pub extern "C" fn mlx5_model_hold(held: c_int) {
    tell_devices(&Request::Hold { held: held != 0 });
}

#[unsafe(no_mangle)]
pub extern "C" fn mlx5_model_break() {
    tell_devices(&Request::Break);
}
