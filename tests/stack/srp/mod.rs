//! srp.
