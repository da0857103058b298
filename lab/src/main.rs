//! `cargo lab`: runs the scenarios.

mod scenarios;

fn main() -> std::process::ExitCode {
    ferrib_lab::main(&scenarios::all())
}
