//! Peers that are killed, stopped, silent, cut off or restarted.

/// Runs each test on every transport, and on the default choice among them.
macro_rules! on_every_transport {
    ($tests:tt) => {
        gtest::for_each_variant! {
            [shm: "TLS=sm", cma: "TLS=sm RNDV_SCHEME=get_zcopy", tcp: "TLS=tcp", default: ""]
            $tests
        }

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

mod killed;
mod netns;
mod restarted;
mod side;
mod stopped;
