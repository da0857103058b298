//! The answering side.

use std::time::{Duration, Instant};

use ferrib_cm::{Listener, Request};
use ferrib_verbs::{Port, SendRequest};

use super::endpoint::{Endpoint, PollCounter};
use super::{Result, SERVICE, Test};

/// How often a client is probed, since one that was killed does not disconnect.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
const STOP_INTERVAL: Duration = Duration::from_millis(100);

/// Serves one client at a time, polling while it has one.
pub struct Server {
    listener: Listener,
    port: Port,
}

impl Server {
    /// Listens on `port`.
    pub fn bind(port: &Port) -> Result<Self> {
        Ok(Self { listener: Listener::bind(port, SERVICE)?, port: port.clone() })
    }

    /// Serves until `stopped` says so.
    pub fn run(&self, stopped: &dyn Fn() -> bool) -> Result {
        while !stopped() {
            let Some(request) = self.listener.wait(STOP_INTERVAL)? else { continue };
            let client = request.peer().gid();
            if let Err(error) = self.serve(request, stopped) {
                tracing::info!("the test with {client} has ended: {error}");
            }
        }
        Ok(())
    }

    fn serve(&self, request: Request, stopped: &dyn Fn() -> bool) -> Result {
        let (test, peer) =
            Endpoint::parse_private_data(request.private_data()).ok_or("no such test")?;
        let mut endpoint = Endpoint::new(&self.port, test, peer.len().try_into()?)?;
        endpoint.peer = peer;
        let connection = request.reply_data(&endpoint.private_data()).accept(&endpoint.qp)?;
        let mut check = PollCounter::default();
        let mut probed = self.port.device().runtime().now();
        let mut mark = 0;
        loop {
            let is_due = check.tick();
            if is_due {
                self.probe(&mut endpoint, &mut probed);
                if stopped() || !connection.is_connected() {
                    return Ok(());
                }
            }
            if let Some(message) = endpoint.poll_message()? {
                if test == Test::SendLatency {
                    endpoint.post_ping(0)?;
                }
                endpoint.qp.post_receive(message, 0)?;
            }
            if test == Test::WriteLatency && endpoint.mark()? != mark {
                mark = endpoint.mark()?;
                endpoint.post_ping(mark)?;
            }
        }
    }

    fn probe(&self, endpoint: &mut Endpoint, probed: &mut Instant) {
        let now = self.port.device().runtime().now();
        if now - *probed > PROBE_INTERVAL {
            *probed = now;
            // If it fails, so does a later poll.
            _ = endpoint.qp.post_send(SendRequest::write_inline(&[], endpoint.peer));
        }
    }
}
