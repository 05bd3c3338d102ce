//! A model of an mlx5 adapter. docs/mlx5-model.md is its manual.
//!
//! The [`adapter`] plays kernel, firmware and hardware. It runs in a process of its own, holds all
//! shared state on one thread, and reaches its clients' memory as a device would, without their
//! help. So there is no lock that a dying client could leave held.
//!
//! The [`library`] stands in for libibverbs and libmlx5 in each client. It keeps the C objects, pins
//! pages, and passes each call on over a socket.
//!
//! Nothing here is shared with the product, so that a wrong layout cannot agree with itself.

pub mod adapter;
pub mod library;
mod port;
mod protocol;
mod settings;

/// The variable that names the directory with the adapter's socket and its sysfs tree.
pub const ADAPTER_VARIABLE: &str = "MLX5_MODEL_ADAPTER";

const SOCKET: &str = "socket";
const SYSFS_DEVICE: &str = "devices/pci0000:5e/0000:5e:00.0/infiniband/mlx5_0";
