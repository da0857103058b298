//! Where a command's logs go.

use std::fs::File;
use std::io::IsTerminal;
use std::sync::Arc;

use tracing::Dispatch;
use tracing_subscriber::EnvFilter;

/// The user's own filter, which overrides `-v`.
pub fn filter() -> Option<String> {
    std::env::var(EnvFilter::DEFAULT_ENV).ok()
}

pub fn to(stderr: File, verbose: u8, filter: Option<String>) -> Dispatch {
    let level = ["warn", "info", "debug"].get(usize::from(verbose)).unwrap_or(&"trace");
    let filter = filter.and_then(|filter| EnvFilter::try_new(filter).ok());
    tracing_subscriber::fmt()
        .with_env_filter(filter.unwrap_or_else(|| EnvFilter::new(level)))
        .with_ansi(stderr.is_terminal())
        .with_writer(Arc::new(stderr))
        .log_internal_errors(false)
        .into()
}
