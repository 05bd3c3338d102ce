//! Floods, containers, exhausted resources, and the process that hosts the library.

/// Runs each test over shared memory and TCP, and on the adapter model.
macro_rules! between_processes {
    ($tests:tt) => {
        gtest::for_each_variant! { [shm: "", tcp: "TLS=tcp"] $tests }
        mod model {
            #[allow(clippy::wildcard_imports)]
            use super::*;

            gtest::for_each_variant! {
                [
                    #[ignore = "needs the adapter model; contrib/test-mlx5 runs it"]
                    rdma: &gtest::rdma_settings(""),
                ]
                $tests
            }
        }
    };
}

mod containers;
mod exhaustion;
mod floods;
mod fork;
mod sandbox;
mod signals;
mod soak;
mod workout;

const MIB: usize = 1 << 20;
