//! The answering side.

use std::time::{Duration, Instant};

use ferrib_cm::{Connection, Listener, Request};
use ferrib_verbs::{Port, SendRequest};

use super::{Occasionally, Result, SERVICE, Side, Test};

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
        let (test, peer) = Side::parse_offer(request.private_data()).ok_or("no such test")?;
        let mut side = Side { peer, ..Side::new(&self.port, test, peer.len().try_into()?)? };
        let connection = request.reply_data(&side.offer()).accept(&side.qp)?;
        let (mut check, mut probed) = (Occasionally::default(), self.port.device().runtime().now());
        let mut mark = 0;
        while !check.is_due() || !stopped() && self.is_alive(&mut side, &connection, &mut probed) {
            if let Some(message) = side.poll_message()? {
                if test == Test::SendLatency {
                    side.post_ping(0)?;
                }
                side.qp.post_receive(message, 0)?;
            }
            if test == Test::WriteLatency && side.mark()? != mark {
                mark = side.mark()?;
                side.post_ping(mark)?;
            }
        }
        Ok(())
    }

    fn is_alive(&self, side: &mut Side, connection: &Connection, probed: &mut Instant) -> bool {
        let now = self.port.device().runtime().now();
        if now - *probed > PROBE_INTERVAL {
            *probed = now;
            // If it fails, so does a later poll.
            _ = side.qp.post_send(SendRequest::write_inline(&[], side.peer));
        }
        connection.is_connected()
    }
}
