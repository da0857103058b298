//! A status for scripts.

use std::time::Duration;

use ferrib::srp::internal::status::{LunStatus, Operations, Session, Status};
use serde_json::{Value, json};

use super::{kinds, state_name};

pub fn json(status: &Status) -> Value {
    json!({
        "sessions": Vec::from_iter(status.sessions.iter().map(session)),
        "luns": Vec::from_iter(status.luns.iter().map(lun)),
    })
}

fn session(session: &Session) -> Value {
    let paths = session.paths.iter().map(|it| {
        json!({ "port": it.port, "peer": it.peer, "state": state_name(it.state), "channels": it.channels })
    });
    json!({
        "initiator": session.initiator.to_string(),
        "luns": session.luns,
        "paths": Vec::from_iter(paths),
    })
}

fn lun(lun: &LunStatus) -> Value {
    let mut value = json!({
        "lun": lun.number,
        "identifier": lun.identifier.as_ref().map(ToString::to_string),
        "size": lun.size,
        "block_size": lun.block_size,
        "read_only": lun.read_only,
    });
    for (name, counted) in kinds(&lun.counters) {
        value[name] = operations(counted);
    }
    value
}

fn operations(Operations { bytes, errors, latency }: &Operations) -> Value {
    let nanos = |duration: Duration| u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX);
    json!({
        "operations": latency.count(),
        "bytes": bytes,
        "errors": errors,
        "total_ns": nanos(latency.sum()),
        "p50_ns": latency.percentile(50).map(nanos),
        "p99_ns": latency.percentile(99).map(nanos),
    })
}
