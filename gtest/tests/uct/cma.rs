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
