//! Fuzz targets. Those that need a module's private parts are in its own `fuzz`.

mod iu;
mod scsi;
mod text;

pub(crate) use iu::{ORIGIN, commands, unit};

/// What a peer sent must not reach a terminal as control characters.
#[track_caller]
fn assert_printable(value: impl ToString) {
    let text = value.to_string();
    assert!(!text.contains(char::is_control), "{text:?}");
}
