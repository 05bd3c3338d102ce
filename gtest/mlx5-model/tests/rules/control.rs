//! The interface for tests, and the log.

use std::ffi::CStr;
use std::ptr::null;

use mlx5_model::library::control::*;
use mlx5_model::library::device::{ibv_close_device, ibv_get_device_list};
use mlx5_model::library::devx::mlx5dv_open_device;
use mlx5_model::library::memory::{ibv_alloc_pd, ibv_dereg_mr, ibv_reg_mr};

use crate::rig::*;

fn fail(call: Option<&CStr>, nth: u64, errno: i32) {
    // SAFETY: a C string, or null.
    unsafe { mlx5_model_fail(call.map_or(null(), CStr::as_ptr), nth, errno) }
}

fn live(kind: Option<&CStr>) -> u64 {
    // SAFETY: a C string, or null.
    unsafe { mlx5_model_live(kind.map_or(null(), CStr::as_ptr)) }
}

#[test]
fn bad_settings_are_refused() {
    for settings in ["ksn=n", "ksm=no", "ksm", "atomic_size=24", "fail=REG_MR"] {
        assert_eq!(begin(settings).0, libc::EINVAL, "{settings}");
    }
    assert_eq!(begin("devx=n").0, 0);
    assert!(mlx5dv_open_device(ibv_get_device_list(None).unwrap(), &1).is_null());
}

#[test]
fn the_nth_call_fails_once_on_whichever_thread() {
    let device = Device::open("fail=REG_MR:2");
    let address = pages(ENTRY);
    let register =
        || ibv_reg_mr(&device.pd, address, 8, 1).map_or_else(errno, |mr| ibv_dereg_mr(mr));
    assert_eq!([register(), register(), register()], [0, libc::ENOMEM, 0]);

    fail(None, 2, libc::EAGAIN);
    let context = std::ptr::from_ref(device.context) as usize;
    // SAFETY: the context stays open, and any thread may use it.
    let allocate =
        move || ibv_alloc_pd(unsafe { &*(context as *const _) }).map_or_else(errno, |_| 0);
    assert_eq!((register(), std::thread::spawn(allocate).join().unwrap()), (0, libc::EAGAIN));

    let region = device.register(address, ENTRY, ALL_RIGHTS);
    fail(Some(c"CREATE_MKEY"), 1, 0);
    assert_eq!(Ksm::over(&device, &region).refusal(&device), Some(Refused::Firmware(0xf)));
    // SAFETY: a C string.
    assert_eq!((mlx5_model_failures(), unsafe { mlx5_model_calls(c"REG_MR".as_ptr()) }), (3, 5));
}

#[test]
fn leaks_are_counted_and_logged() {
    let log = ADAPTER.join("leaks.log");
    let device = Device::open(&format!("log={}", log.display()));
    let region = device.register(pages(ENTRY), ENTRY, ALL_RIGHTS);
    let mut input = Ksm::over(&device, &region).bytes();
    input[200] = 1;
    let (_key, index) = device.create(&input).unwrap();
    assert_eq!([Some(c"mr"), Some(c"mkey"), Some(c"qp"), None].map(live), [1, 1, 0, 4]);
    // SAFETY: the context is not used again.
    assert_eq!(unsafe { ibv_close_device(std::ptr::from_ref(device.context).cast_mut()) }, 0);
    assert_eq!(live(None), 3);

    let log = std::fs::read_to_string(log).unwrap();
    let names: Vec<_> = log.lines().map(|line| line.split(' ').next().unwrap()).collect();
    assert_eq!(
        names,
        ["OPEN_DEVICE", "CREATE_CHANNEL", "ALLOC_PD", "REG_MR", "CREATE_MKEY", "CLOSE_DEVICE"]
    );
    let entry = format!(" entry0=0x4000:{:#x}:{:#x} ", region.lkey, region.addr);
    let mkey = format!(" mkey={:#x} ", index << 8 | TAG);
    for field in [" log_entity_size=0xe ", " word_640=0x1000000 ", &entry, &mkey, " leaked=0x3 "] {
        assert!(log.contains(field), "{field} is not in {log}");
    }
}

#[test]
fn queues_can_be_held_and_broken() {
    let device = Device::open("");
    let ((near, _far), local) = (Queue::connected(&device, &device), device.buffer(8));
    for (broken, expected) in [(false, 0), (true, FLUSHED)] {
        mlx5_model_hold(1);
        near.post(&request(WRITE, &local, local.addr, local.lkey));
        assert!(near.poll().is_none());
        if broken {
            mlx5_model_break()
        } else {
            mlx5_model_hold(0)
        }
        assert_eq!(near.poll().unwrap().status, expected);
    }
}
