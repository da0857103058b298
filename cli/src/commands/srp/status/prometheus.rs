//! A status in Prometheus's text format, version 0.0.4.

use std::fmt::Display;

use ferrib::srp::internal::status::{Operations, PathState, Status};

use super::kinds;

/// `server` tells its series from those of the host's other servers.
pub fn prometheus(status: &Status, server: &str) -> String {
    let mut text = Exposition { lines: Vec::new(), server: label("server", server), family: "" };
    text.family("sessions", "gauge", "Initiator IDs that have a session.");
    text.sample("", &[], status.sessions.len());

    let paths = status.sessions.iter().flat_map(|session| {
        let initiator = label("initiator", session.initiator);
        let labels =
            move |port, peer| [initiator.clone(), label("port", port), label("peer", peer)];
        session.paths.iter().map(move |path| (labels(&path.port, &path.peer), path))
    });
    text.family("path_active", "gauge", "Whether the path takes commands.");
    for (labels, path) in paths.clone() {
        text.sample("", &labels, u8::from(path.state == PathState::Active));
    }
    text.family("path_channels", "gauge", "Connections on the path.");
    paths.for_each(|(labels, path)| text.sample("", &labels, path.channels));

    text.family("lun_size_bytes", "gauge", "The size of the LUN.");
    status.luns.iter().for_each(|lun| text.sample("", &[label("lun", lun.number)], lun.size));

    let traffic = Vec::from_iter(status.luns.iter().flat_map(|lun| {
        kinds(&lun.counters).map(|(kind, it)| ([label("lun", lun.number), label("kind", kind)], it))
    }));
    let mut counter = |name, help, value: fn(&Operations) -> u64| {
        text.family(name, "counter", help);
        traffic.iter().for_each(|(labels, it)| text.sample("", labels, value(it)));
    };
    counter("operations_total", "Operations that have ended.", |it| it.latency.count());
    counter("moved_bytes_total", "Bytes of the operations that succeeded.", |it| it.bytes);
    counter("errors_total", "Operations that failed.", |it| it.errors);

    text.family("latency_seconds", "histogram", "How long operations took in this server.");
    for (labels, Operations { latency, .. }) in &traffic {
        // Every other bound, since 256 LUNs have many series.
        let buckets = latency.cumulative().step_by(2);
        let buckets = buckets.map(|(bound, count)| (label("le", bound.as_secs_f64()), count));
        for (bound, count) in buckets.chain([(label("le", "+Inf"), latency.count())]) {
            text.sample("_bucket", &[&labels[..], &[bound]].concat(), count);
        }
        text.sample("_sum", labels, latency.sum().as_secs_f64());
        text.sample("_count", labels, latency.count());
    }
    text.lines.join("\n")
}

fn label(name: &str, value: impl Display) -> String {
    let value = value.to_string().replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
    format!("{name}=\"{value}\"")
}

struct Exposition {
    lines: Vec<String>,
    server: String,
    family: &'static str,
}

impl Exposition {
    fn family(&mut self, name: &'static str, kind: &str, help: &str) {
        self.family = name;
        self.lines.push(format!("# HELP ferrib_srp_{name} {help}"));
        self.lines.push(format!("# TYPE ferrib_srp_{name} {kind}"));
    }

    fn sample(&mut self, suffix: &str, labels: &[String], value: impl Display) {
        let labels = [std::slice::from_ref(&self.server), labels].concat().join(",");
        self.lines.push(format!("ferrib_srp_{}{suffix}{{{labels}}} {value}", self.family));
    }
}
