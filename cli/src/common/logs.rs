//! Where a command's logs go.

use std::io::IsTerminal;
use std::sync::Arc;

use tracing::Dispatch;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;

use super::Stream;

/// The user's own filter, in `RUST_LOG`, overrides `verbose`.
pub fn to(stderr: Stream, verbose: u8) -> Dispatch {
    let levels = [LevelFilter::WARN, LevelFilter::INFO, LevelFilter::DEBUG];
    let level = levels.get(usize::from(verbose)).copied().unwrap_or(LevelFilter::TRACE);
    let filter = std::env::var("RUST_LOG").ok().filter(|filter| !filter.is_empty());
    let filter = filter.and_then(|filter| filter.parse().ok());
    let lines = tracing_subscriber::fmt::layer()
        .with_ansi(stderr.file().is_terminal())
        .with_writer(Arc::new(stderr))
        .log_internal_errors(false);
    let filter = filter.unwrap_or_else(|| Targets::new().with_default(level));
    tracing_subscriber::registry().with(lines).with(filter).into()
}
