//! What tagged and active messages share: the choice of protocol, the eager one, keeping what has
//! arrived, and the credit that bounds that.

mod arrival;
mod credit;
mod eager;
mod express;
mod flow;
mod send;
mod spares;

pub(crate) use arrival::{Arrival, Pending};
pub(crate) use credit::{Allowance, Credit};
pub(crate) use eager::{Assembly, Target, send_more};
pub(crate) use express::Express;
pub(crate) use flow::{Account, Budget};
pub(crate) use spares::Spares;
