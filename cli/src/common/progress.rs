//! Copying a range in steps, in view of the user.

use std::ops::Range;
use std::time::Instant;

use console::Term;
use indicatif::{DecimalBytes, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use serde_json::json;

use crate::common::{Context, Ending, Result, resources};

/// All the memory that a copy needs, whatever its size. It is a multiple of every block size.
pub const STEP: u64 = 4 << 20;
const FRAMES_PER_SECOND: u8 = 20;

/// Calls `copy` with each step's offset on the disk and a buffer of its length.
///
/// If the command is cancelled, its message says how far it came, and ends with `consequence`.
pub fn in_steps(
    range: Range<u64>,
    consequence: &str,
    context: &Context,
    mut copy: impl FnMut(u64, &mut [u8]) -> Result,
) -> Result<Summary> {
    let bytes = range.end - range.start;
    let mut progress = Progress::start(Some(bytes), context)?;
    let mut buffer = resources::zeroed(STEP.min(bytes) as usize)?;
    let reached = |at: u64| {
        let message =
            format!("interrupted after {} of {bytes} bytes{consequence}", at - range.start);
        context.if_cancelled(Ending::Failure(message));
        context.check_cancelled();
    };
    let mut at = range.start;
    reached(at);
    tracing::info!("copying {bytes} bytes at offset {at}");
    while at < range.end {
        // Steps end on block boundaries, so only the range's own ends can split a block.
        let len = (STEP - at % STEP).min(range.end - at);
        copy(at, &mut buffer[..len as usize])?;
        progress.advance(len);
        at += len;
        reached(at);
    }
    Ok(progress.finish())
}

/// A bar on the terminal, if there is one.
pub struct Progress {
    bar: ProgressBar,
    summary: Summary,
}

impl Progress {
    pub fn start(total: Option<u64>, context: &Context) -> Result<Self> {
        // Through the context, so that a terminal that is stopped cannot hold up a cancelled command.
        let terminal = Term::read_write_pair(context.stdin.try_clone()?, context.stderr.clone());
        let screen = ProgressDrawTarget::term(terminal, FRAMES_PER_SECOND);
        let style = ProgressStyle::with_template(match total {
            Some(_) => "{wide_bar} {bytes}/{total_bytes} {decimal_bytes_per_sec}, {eta} left",
            None => "{bytes} {decimal_bytes_per_sec}",
        })?;
        let bar = ProgressBar::with_draw_target(total, screen)
            .with_style(style)
            .with_finish(ProgressFinish::AndClear);
        Ok(Self { bar, summary: Summary { bytes: 0, start: Instant::now() } })
    }

    pub fn advance(&mut self, bytes: u64) {
        self.summary.bytes += bytes;
        self.bar.inc(bytes);
    }

    pub fn finish(self) -> Summary {
        self.summary
    }
}

pub struct Summary {
    bytes: u64,
    start: Instant,
}

impl Summary {
    pub fn report(&self, verb: &str, context: &Context) -> Result {
        let bytes = self.bytes;
        let elapsed = self.start.elapsed();
        let rate = bytes as f64 / elapsed.as_secs_f64().max(1e-9);
        context.report(
            format_args!("{verb} {bytes} bytes in {elapsed:.2?}, {}/s", DecimalBytes(rate as u64)),
            &json!({ "bytes": bytes, "seconds": elapsed.as_secs_f64(), "bytes_per_s": rate }),
        )
    }
}
