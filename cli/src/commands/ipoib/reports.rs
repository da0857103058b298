//! How `ferrib counters` learns what running interfaces have counted.

use std::path::PathBuf;
use std::time::Duration;

use ferrib::DeviceName;
use ferrib::internal::DeviceNameExt;
use ferrib::ipoib::Interface;
use ferrib::verbs::runtime::Runtime;
use serde_json::{Value, json};

use super::Args;
use crate::common::{Result, socket};

/// Each running interface gives its report to whoever connects to a socket with this extension.
const SOCKET_EXTENSION: &str = "ipoib";
/// How long an interface has to give its report.
const REPORT_TIMEOUT: Duration = Duration::from_secs(5);

/// Interfaces in different namespaces may share a name, and one process may run several.
pub(super) fn socket_path() -> Result<PathBuf> {
    Ok(socket::run_directory()?
        .join(format!("{:016x}.{SOCKET_EXTENSION}", Runtime::system().random())))
}

pub(super) fn report(args: &Args, interface: &Interface) -> Value {
    let counters = interface.counters();
    json!({
        "device": args.device.device.adapter(),
        "name": args.ifname,
        "summary": counters.to_string(),
        "counters": counts(&counters),
    })
}

pub(super) fn counts(counters: &ferrib::ipoib::Counters) -> Value {
    let drops = counters.drops().map(|(reason, count)| (reason.name().to_owned(), count.into()));
    json!({
        "accepted": counters.accepted,
        "completed": counters.completed,
        "failed": counters.failed,
        "dropped": Value::Object(drops.collect()),
        "pending": counters.pending(),
        "received": counters.received,
        "receive_errors": counters.receive_errors,
    })
}

/// The reports of this user's interfaces on `device`, by name.
pub fn running_on(device: &DeviceName) -> Vec<Value> {
    let entries = socket::run_directory().ok().and_then(|directory| directory.read_dir().ok());
    let paths = entries.into_iter().flatten().flatten().map(|entry| entry.path());
    let ask = |path: PathBuf| {
        let stream = match socket::connect(&path, REPORT_TIMEOUT) {
            // An interface that was killed has left it behind.
            Err(error) if error.kind() == std::io::ErrorKind::ConnectionRefused => {
                return std::fs::remove_file(path).ok().and(None);
            }
            stream => stream.ok()?,
        };
        stream.set_read_timeout(Some(REPORT_TIMEOUT)).ok()?;
        serde_json::from_reader::<_, Value>(std::io::BufReader::new(stream)).ok()
    };
    let sockets = paths.filter(|path| path.extension().is_some_and(|it| it == SOCKET_EXTENSION));
    let mut reports: Vec<_> =
        sockets.filter_map(ask).filter(|it| it["device"] == device.adapter()).collect();
    reports.sort_by_key(|report| report["name"].to_string());
    reports
}
