//! The adapter's structures, each field declared once.

#![allow(missing_docs, reason = "the names are the hardware's own")]

mod macros;
pub mod segments;

pub use macros::*;
