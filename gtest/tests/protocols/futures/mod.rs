//! Futures, drivers and asynchronous streams. Tasks are polled only when they are woken, so a lost
//! wakeup runs into the deadline.

mod dropping;
mod executors;
mod operations;
mod streams;

use std::cell::Cell;
use std::future::poll_fn;
use std::rc::Rc;
use std::time::Duration;

use gtest::DEADLINE;
use gtest::workers::sleeper;
use tokio::task::{JoinHandle, LocalSet, spawn_local};
use ucp::{Endpoint, Worker};

const MOMENT: Duration = Duration::from_millis(2);

/// Runs `test` in a tokio runtime of its own.
#[track_caller]
fn in_tokio(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let is_in_time = LocalSet::new().block_on(&runtime, async {
        tokio::select! {
            biased;
            () = tokio::time::sleep(DEADLINE) => false,
            () = test => true,
        }
    });
    assert!(is_in_time, "a wakeup was lost, or a driver never slept");
}

/// Two connected workers, each with a driver.
struct Driven {
    near: Rc<Worker>,
    far: Rc<Worker>,
    endpoint: Endpoint,
    /// How often the drivers have been polled.
    polls: Rc<Cell<u64>>,
}

impl Driven {
    async fn new(settings: &str) -> Self {
        let polls = Rc::new(Cell::new(0));
        let start = || {
            let (worker, polls) = (sleeper(settings), polls.clone());
            let mut driver = Box::pin(worker.tokio_driver().unwrap());
            spawn_local(poll_fn(move |context| {
                polls.update(|polls| polls + 1);
                driver.as_mut().poll(context)
            }));
            Rc::new(worker)
        };
        let near = start();
        let far = if settings.contains("TLS=self") { near.clone() } else { start() };
        let endpoint = near.connect(far.address()).unwrap();
        endpoint.flush().await.unwrap();
        Self { near, far, endpoint, polls }
    }

    /// Waits until both drivers sleep. One that spins is polled on every turn of the runtime.
    async fn asleep(&self) {
        loop {
            let before = self.polls.get();
            tokio::time::sleep(MOMENT).await;
            tokio::task::yield_now().await;
            if self.polls.get() == before {
                return;
            }
        }
    }

    /// Gives `future` a task of its own, which is left pending with both drivers asleep.
    async fn pending<T: 'static>(
        &self,
        future: impl Future<Output = T> + 'static,
    ) -> JoinHandle<T> {
        let task = spawn_local(future);
        self.asleep().await;
        assert!(!task.is_finished(), "it had nothing to wait for");
        task
    }

    /// The other half of the endpoint's pair.
    fn back(&self) -> Endpoint {
        self.far.connect(self.near.address()).unwrap()
    }
}
