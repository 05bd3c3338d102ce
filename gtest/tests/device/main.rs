//! Device memory, against the stand-in driver. A process has one driver, so these tests have a
//! program of their own. With `UCR_TEST_GPU=y` they use the real one; add `--skip on_the_model`.
#![allow(unsafe_code)]

mod domain;
mod driver;
mod transfers;
