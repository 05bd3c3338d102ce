//! `uct::CudaDomain`.

use std::os::unix::process::ExitStatusExt;

use gtest::{assert_same, payload};
use proptest::prelude::*;
use ucs::Status;
use ucs::config::Settings;
use uct::{Config, CudaConfig, CudaDomain, MemoryKind};

use crate::driver::{
    Foreign, alone, assert_passed, counters, fail_after, in_context, in_new_process,
};

const GPU: MemoryKind = MemoryKind::Cuda(0);

fn domain(buffer_size: usize, max_buffers: u32) -> CudaDomain {
    let mut config = CudaConfig::default();
    (config.buffer_size.0, config.max_buffers) = (buffer_size, max_buffers);
    CudaDomain::open(&config).unwrap()
}

fn discover(transports: &str) -> ucs::Result<uct::Discovery> {
    let config = Config::from_vars([("UCX_TLS", transports), ("UCX_NET_DEVICES", "lo")])?;
    uct::discover(&config, &uct::components(&config))
}

#[test]
fn the_cpu_cannot_touch_device_memory() {
    if let Some(output) = in_new_process() {
        return assert_eq!(output.status.signal(), Some(libc::SIGSEGV), "{output:?}");
    }
    let (_alone, memory) = (alone(), Foreign::holding(&[1]));
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable).unwrap();
    // SAFETY: none: this process is meant to die here.
    unsafe { memory.0.base.read_volatile() };
}

#[test]
fn it_is_selected_by_name_and_carries_no_messages() {
    let _alone = alone();
    for transports in ["all", "self,cuda", "self,cuda_copy", "^tcp"] {
        assert!(discover(transports).unwrap().cuda.is_some(), "{transports}");
    }
    for transports in ["self", "^cuda", "^cuda_copy", "self,cuda_ipc"] {
        assert!(discover(transports).unwrap().cuda.is_none(), "{transports}");
    }
    assert_eq!(discover("cuda").unwrap_err().status(), Status::NoDevice);
}

#[test]
fn on_the_model_host_memory_does_not_start_the_driver() {
    if let Some(output) = in_new_process() {
        return assert_passed(&output);
    }
    let (_alone, cuda) = (alone(), discover("self,cuda").unwrap().cuda.unwrap());
    assert_eq!((cuda.kind_of(&0), cuda.current_device()), (Ok(MemoryKind::Host), None));
    assert_eq!(counters().initialized, 0);
    // The application starts it later, and that is noticed.
    assert_eq!(cuda.kind_of(Foreign::holding(&[1]).0.base), Ok(GPU));
}

#[test]
fn memory_from_before_start_up_is_known_with_and_without_a_context() {
    let (_alone, early) = (alone(), Foreign::holding(&payload(1, 100)));
    let cuda = domain(64, 2);
    let check = || {
        assert_eq!(cuda.kind_of(early.0.base.wrapping_add(99)), Ok(GPU));
        assert_eq!(cuda.kind_of(&0), Ok(MemoryKind::Host));
        let mut bytes = vec![0; 100];
        // SAFETY: both have 100 bytes.
        unsafe { cuda.copy(GPU, bytes.as_mut_ptr(), early.0) }.unwrap();
        assert_same(&bytes, &payload(1, 100));
        cuda.current_device()
    };
    assert_eq!((check(), in_context(check)), (None, Some(0)));
}

#[test]
fn allocations_are_zeroed_bounded_and_of_their_kind_and_device() {
    let (_alone, cuda) = (alone(), domain(64, 2));
    let last = cuda.device_count().unwrap() - 1;
    for kind in [GPU, MemoryKind::Cuda(last), MemoryKind::CudaManaged(last)] {
        let (memory, mut bytes) = (cuda.allocate(kind, 9).unwrap(), [7; 9]);
        assert_eq!((cuda.kind_of(memory.memory().base), memory.kind()), (Ok(kind), kind));
        memory.write(6, &[1, 2]).and_then(|()| memory.read(0, &mut bytes)).unwrap();
        assert_eq!(bytes, [0, 0, 0, 0, 0, 0, 1, 2, 0]);
        assert_eq!(memory.write(8, &[1, 2]).unwrap_err().status(), Status::OutOfRange);
        assert_eq!(memory.read(usize::MAX, &mut bytes).unwrap_err().status(), Status::OutOfRange);
        assert_eq!(cuda.allocate(kind, 0).unwrap().memory().len, 0);
    }
    let refusal = |kind, len| cuda.allocate(kind, len).unwrap_err();
    assert_eq!(refusal(MemoryKind::Host, 1).status(), Status::InvalidParam);
    assert_eq!(refusal(GPU, 1 << 46).status(), Status::NoMemory);
    assert!(refusal(MemoryKind::Cuda(999), 1).to_string().contains("CUDA_ERROR_INVALID_DEVICE"));
}

#[test]
fn on_the_model_copies_overlap_with_the_cpu_and_everything_is_given_back() {
    let (_alone, memory) = (alone(), Foreign::holding(&[0; 400]));
    let (before, cuda, bytes) = (counters(), domain(100, 2), payload(2, 400));
    // SAFETY: the memory outlives both.
    let (mut reader, mut writer) =
        unsafe { (cuda.reader(GPU, memory.0).unwrap(), cuda.writer(GPU, memory.0).unwrap()) };
    writer.write(0, &bytes[..150]).unwrap();
    assert_eq!((counters().queued, memory.bytes()), (1, vec![0; 400]), "the first is under way");
    writer.write(150, &bytes[150..]).and_then(|()| writer.finish()).unwrap();
    assert_same(&memory.bytes(), &bytes);

    let (written, mut piece) = (counters(), [0; 10]);
    for offset in (0..250).step_by(10) {
        reader.read(offset, &mut piece).unwrap();
        assert_eq!((counters().queued, &piece[..]), (1, &bytes[offset..][..10]), "one is ahead");
    }
    assert_eq!(counters().pinned_copies - written.pinned_copies, 4);
    assert_eq!(counters().pageable_copies, written.pageable_copies);
    drop((cuda, reader, writer));
    let held =
        |c: crate::driver::Counters| (c.allocations, c.streams, c.context_references, c.queued);
    assert_eq!(held(counters()), held(before));
}

#[test]
fn on_the_model_a_failed_copy_is_an_error_that_names_it() {
    let (_alone, memory, cuda) = (alone(), Foreign::holding(&[0; 400]), domain(100, 4));
    // SAFETY: the memory outlives both.
    let (mut reader, mut writer) =
        unsafe { (cuda.reader(GPU, memory.0).unwrap(), cuda.writer(GPU, memory.0).unwrap()) };
    let _failing = fail_after(2);
    for result in [reader.read(0, &mut [0; 400]), writer.write(0, &[1; 400])] {
        let why = result.unwrap_err().to_string();
        assert!(why.contains("cuMemcpyAsync failed with CUDA_ERROR_ILLEGAL_ADDRESS"), "{why}");
    }
}

#[test]
fn a_staging_buffer_serves_again_after_a_failure() {
    let (_alone, memory) = (alone(), Foreign::holding(&[7; 400]));
    let cuda = domain(100, 1);
    // SAFETY: the memory outlives each reader.
    let read = || unsafe { cuda.reader(GPU, memory.0) }.unwrap().read(0, &mut [0; 400]);
    for count in 0..3 {
        let _failing = fail_after(count);
        read().unwrap_err();
    }
    let before = counters();
    read().unwrap();
    let after = counters();
    assert_eq!((after.pinned_copies, after.streams), (before.pinned_copies + 4, before.streams));
}

proptest! {
    #![proptest_config(gtest::cases(100))]

    /// A piece with no offset follows the one before it.
    #[test]
    fn pieces_in_any_order_arrive_with_any_number_of_buffers(
        buffer_size in 1..200usize,
        max_buffers in 0..4u32,
        pieces in prop::collection::vec((prop::option::weighted(0.3, 0..500usize), 0..150usize), 0..20),
    ) {
        let (_alone, mut expected) = (alone(), payload(0, 500));
        let (memory, cuda) = (Foreign::holding(&expected), domain(buffer_size, max_buffers));
        let pieces = pieces.iter().scan(0, |end, &(offset, len)| {
            let start = offset.unwrap_or(*end);
            *end = (start + len).min(500);
            Some(start..*end)
        });
        // SAFETY: the memory outlives both.
        let (mut reader, mut writer) =
            unsafe { (cuda.reader(GPU, memory.0).unwrap(), cuda.writer(GPU, memory.0).unwrap()) };
        for (piece, seed) in pieces.clone().zip(1..) {
            expected[piece.clone()].copy_from_slice(&payload(seed, piece.len()));
            writer.write(piece.start, &expected[piece]).unwrap();
        }
        writer.finish().unwrap();
        prop_assert_eq!(&memory.bytes(), &expected);
        for piece in pieces {
            let mut bytes = vec![0; piece.len()];
            reader.read(piece.start, &mut bytes).unwrap();
            prop_assert_eq!(&bytes, &expected[piece]);
        }
        prop_assert_eq!(reader.read(500, &mut [0]).unwrap_err().status(), Status::OutOfRange);
    }
}
