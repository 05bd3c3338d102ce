//! What only cma must guard against: the kernel would let it write anywhere.

use gtest::interfaces::Side;
use ucs::Status;
use ucs::envelope::{Format, OVERHEAD};

#[test]
fn an_address_whose_table_is_ordinary_memory_is_refused() {
    let mut side = Side::open("TLS=cma", false);
    let genuine = side.interface.address();
    // The address ends with where the table is (8 bytes), and the id that begins it (16).
    let (front, id) = genuine[OVERHEAD..].split_at(genuine.len() - OVERHEAD - 16);
    let imitation = [id, &[0; 4096]].concat();
    let body = [&front[..front.len() - 8], &(imitation.as_ptr() as u64).to_le_bytes(), id].concat();
    let mut forged = Vec::new();
    Format { name: "address", magic: *b"UAc", version: 1 }
        .seal(&mut forged, |out| out.extend(body));
    assert!(side.interface.reach(&forged).is_ok());
    assert_eq!(side.interface.connect(&forged).unwrap_err().status(), Status::Unreachable);
}

#[test]
fn threads_that_register_at_once_never_share_an_entry() {
    let domain = Side::open("TLS=cma", false).domain;
    let register = || {
        let allocate = |_| domain.allocate(1, uct::Access::READ).unwrap();
        let mut kept: Vec<_> = (0..200).map(allocate).step_by(2).collect();
        kept.extend((0..50).map(allocate));
        kept
    };
    let allocations: Vec<_> = std::thread::scope(|scope| {
        let threads = [(); 4].map(|()| scope.spawn(register));
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    // A key's body starts with its secret, whose low 20 bits are its entry's number.
    let entry = |key: Vec<u8>| (key[OVERHEAD], key[OVERHEAD + 1], key[OVERHEAD + 2] & 15);
    let entries: std::collections::HashSet<_> =
        allocations.iter().map(|allocation| entry(allocation.region().pack_key())).collect();
    assert_eq!(entries.len(), 4 * 150);
}
