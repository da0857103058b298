//! The ferrib command-line program.

fn main() {}
