//! The ConnectX (mlx5) family.

pub mod layout;
