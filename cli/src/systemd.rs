//! What a serving command tells systemd.

use sd_notify::NotifyState;

/// Says that the command is ready, if it runs in a unit of `Type=notify`.
pub fn notify_ready() {
    if let Err(error) = sd_notify::notify(&[NotifyState::Ready]) {
        tracing::warn!(
            "cannot tell systemd that the command is ready: {error}; check NOTIFY_SOCKET"
        );
    }
}
