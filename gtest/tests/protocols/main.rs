//! Everything of ucp beyond plain tagged messages: wireup, protocol selection, remote memory,
//! active messages, streams, multi-receive, cancellation, flow control, sleeping and closing.

/// Runs each test on every transport. `$more` is added to the settings.
macro_rules! on_every_transport {
    ($more:literal $tests:tt) => {
        gtest::for_each_variant! {
            [
                loopback: concat!("TLS=self ", $more),
                shm: concat!("TLS=sm ", $more),
                tcp: concat!("TLS=tcp ", $more),
                #[ignore = "needs an adapter; contrib/test-rdma runs it"]
                rdma: &gtest::rdma_settings($more),
            ]
            $tests
        }
    };
}

/// Likewise, for tests that need two workers.
macro_rules! between_workers {
    ($more:literal $tests:tt) => {
        mod apart {
            #[allow(clippy::wildcard_imports)]
            use super::*;

            gtest::for_each_variant! {
                [
                    shm: concat!("TLS=sm ", $more),
                    tcp: concat!("TLS=tcp ", $more),
                    #[ignore = "needs an adapter; contrib/test-rdma runs it"]
                    rdma: &gtest::rdma_settings($more),
                ]
                $tests
            }
        }
    };
}

mod am;
mod buffers;
mod cancel;
mod close;
mod counters;
mod flow;
mod futures;
mod keys;
mod listeners;
mod multi;
mod netns;
mod oracle;
mod simulation;
mod sleep;
mod streams;
mod table;
mod wireup;

/// Long enough to be a rendezvous on every transport.
const LONG: usize = 300_000;

/// Whether the processor is emulated, so that a test had better do less.
fn is_slow() -> bool {
    std::env::var("UCR_TEST_RDMA").is_ok_and(|port| port.starts_with("rxe"))
}

#[track_caller]
fn status<T>(result: ucp::Result<T>) -> Option<ucp::Status> {
    result.err().map(|error| error.status())
}
