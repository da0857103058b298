//! A DHCP client (RFC 2131) for InfiniBand (RFC 4390), with no I/O and no clock.

mod client;
#[cfg(test)]
mod fuzz;
mod lease;
mod message;
#[cfg(test)]
mod tests;

pub(crate) use self::client::{Action, Client};
pub use self::lease::Lease;
pub(crate) use self::message::{ClientId, Reply};
