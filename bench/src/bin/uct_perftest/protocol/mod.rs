//! The UCP tests, through the safe API of ucp.

mod am;
mod atomic;
mod buffers;
mod messages;
mod multi;
mod rma;
mod sends;
mod session;
mod stream;
mod tag;

use buffers::{Heap, Shared, Sink, Source};
use session::Session;
use ucp::{Config, Context, Iov, MappedRange, Memory};
use ucs::Result;

use crate::meter::Figures;
use crate::params::{Family, Layout};
use crate::run::Run;
use crate::threads;

pub(crate) fn run(run: &mut Run<'_>, config: Config) -> Result<Figures> {
    let context = Context::new(config)?;
    match run.params.ucp.threads {
        1 => run_thread(run, &context),
        _ => threads::run(run, &|run| run_thread(run, &context)),
    }
}

/// Chooses the types of the buffers, so that the timed loop has no choice to make.
fn run_thread(run: &mut Run<'_>, context: &Context) -> Result<Figures> {
    let (params, session) = (run.params, Session::connect(run, context)?);
    let is_scattered = |layout| layout == Layout::Iov;
    let sends_iov = is_scattered(params.send_layout);
    let receives_iov = is_scattered(params.recv_layout)
        // As in `ucx_perftest`, the first layout is that of the side that acts.
        || (sends_iov && params.test.family() == Family::UcpGet);
    match (params.test.family(), sends_iov, receives_iov) {
        (Family::UcpAtomic, ..) if params.size() == 4 => atomic::run::<u32>(run, session),
        (Family::UcpAtomic, ..) => atomic::run::<u64>(run, session),
        (Family::MultiRecv, true, _) => multi::run::<Iov<Shared<Heap>>, Heap>(run, session),
        (Family::MultiRecv, ..) if params.heap => multi::run::<Shared<Heap>, Heap>(run, session),
        (Family::MultiRecv, ..) => multi::run::<Shared<Memory>, Memory>(run, session),
        // A library allocation takes a descriptor, and scattered messages gain nothing from it.
        (_, true, true) => run_with::<Iov<Shared<Heap>>, Iov<Heap>>(run, session),
        (_, true, false) => run_with::<Iov<Shared<Heap>>, Heap>(run, session),
        (_, false, true) => run_with::<Shared<Heap>, Iov<Heap>>(run, session),
        _ if params.ucp.needs_mappings() => run_with::<MappedRange, MappedRange>(run, session),
        _ if params.heap => run_with::<Shared<Heap>, Heap>(run, session),
        _ => run_with::<Shared<Memory>, Memory>(run, session),
    }
}

fn run_with<S: Source, R: Sink>(run: &mut Run<'_>, session: Session<'_>) -> Result<Figures> {
    match run.params.test.family() {
        Family::Stream => stream::run::<S, R>(run, session),
        Family::UcpAm => am::run::<S, R>(run, session),
        Family::UcpPut => rma::run_put::<S>(run, session),
        Family::UcpGet => rma::run_get::<R>(run, session),
        _ => tag::run::<S, R>(run, session),
    }
}
