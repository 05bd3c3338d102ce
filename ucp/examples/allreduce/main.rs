//! A ring allreduce over four processes. `ring.rs` is the library, and this file uses it.
//!
//!     cargo run --example allreduce

#[path = "../common/mod.rs"]
mod common;
mod ring;

use std::process::ExitCode;

use common::{Channel, Peer, Result};
use ring::Ring;
use ucp::{Address, Worker};

const RANKS: usize = 4;
/// None, fewer than there are ranks, and numbers that do not divide among them.
const LENGTHS: [usize; 4] = [0, 3, 1001, 100_003];

fn reduce_and_check(worker: &Worker, rank: usize, addresses: &[Address]) -> Result<()> {
    let ring = Ring::new(worker, rank, addresses)?;
    for len in LENGTHS {
        let input = |rank: usize, index: usize| ((rank + 1) * (index + 7) % 1009) as u64;
        let inputs = |index| (0..RANKS).map(move |rank| input(rank, index));

        let mut sums: Vec<_> = (0..len).map(|index| input(rank, index)).collect();
        let mut maxima: Vec<_> = sums.iter().map(|&value| value as f32).collect();
        ring.allreduce(&mut sums, |a, b| a + b)?;
        ring.allreduce(&mut maxima, f32::max)?;
        for index in 0..len {
            assert_eq!(sums[index], inputs(index).sum());
            assert_eq!(Some(maxima[index] as u64), inputs(index).max());
        }
    }
    Ok(())
}

fn run_other(rank: usize, first: &mut Channel) -> Result<()> {
    let worker = common::context()?.worker()?;
    first.send(worker.address().as_bytes())?;
    let receive = |_| Ok(Address::from_bytes(&first.receive()?)?);
    reduce_and_check(&worker, rank, &(0..RANKS).map(receive).collect::<Result<Vec<_>>>()?)?;
    // Nobody leaves before everybody is done.
    first.send(b"done")?;
    first.receive().map(drop)
}

fn run_first() -> Result<()> {
    let worker = common::context()?.worker()?;
    let mut others = (1..RANKS).map(Peer::start).collect::<Result<Vec<_>>>()?;
    let mut addresses = vec![worker.address().clone()];
    for other in &mut others {
        addresses.push(Address::from_bytes(&other.channel.receive()?)?);
    }
    for other in &mut others {
        addresses.iter().try_for_each(|address| other.channel.send(address.as_bytes()))?;
    }
    reduce_and_check(&worker, 0, &addresses)?;
    others.iter_mut().try_for_each(|other| other.channel.receive().map(drop))?;
    others.iter_mut().try_for_each(|other| other.channel.send(b"leave"))?;
    others.into_iter().try_for_each(Peer::finish)?;
    println!("{RANKS} ranks agree on the sums and maxima of {LENGTHS:?} values");
    Ok(())
}

fn main() -> ExitCode {
    common::main(run_first, run_other)
}
