//! A status for people.

use std::time::Duration;

use ferrib::srp::internal::status::{Histogram, LunStatus, Session, Status};
use indicatif::HumanBytes;

use super::{kinds, state_name};

pub fn table(status: &Status) -> String {
    let paths = status.sessions.iter().flat_map(path_rows);
    let traffic = status.luns.iter().flat_map(traffic_rows);
    [
        align(["INITIATOR", "LUNS", "PORT", "PEER", "STATE", "CHANNELS"], paths, "no sessions"),
        align(
            ["LUN", "IDENTIFIER", "SIZE", "BLOCK", "ACCESS"],
            status.luns.iter().map(lun_row),
            "no LUNs",
        ),
        align(
            ["LUN", "KIND", "OPERATIONS", "BYTES", "ERRORS", "MEAN", "P99"],
            traffic,
            "no operations",
        ),
    ]
    .join("\n\n")
}

fn path_rows(session: &Session) -> impl Iterator<Item = [String; 6]> {
    session.paths.iter().map(|path| {
        [
            session.initiator.to_string(),
            ranges(&session.luns),
            path.port.clone(),
            path.peer.clone(),
            state_name(path.state).into(),
            path.channels.to_string(),
        ]
    })
}

/// As in `0-3,7`.
fn ranges(numbers: &[u64]) -> String {
    let runs = numbers.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    Vec::from_iter(runs).join(",")
}

fn lun_row(lun: &LunStatus) -> [String; 5] {
    [
        lun.number.to_string(),
        lun.identifier.as_ref().map_or("-".into(), ToString::to_string),
        HumanBytes(lun.size).to_string(),
        lun.block_size.to_string(),
        if lun.read_only { "read-only" } else { "read-write" }.into(),
    ]
}

fn traffic_rows(lun: &LunStatus) -> impl Iterator<Item = [String; 7]> {
    let used = kinds(&lun.counters).into_iter().filter(|(_, it)| it.latency.count() > 0);
    used.map(|(kind, it)| {
        [
            lun.number.to_string(),
            kind.into(),
            it.latency.count().to_string(),
            HumanBytes(it.bytes).to_string(),
            it.errors.to_string(),
            time(it.latency.sum().div_f64(it.latency.count() as f64)),
            p99(&it.latency),
        ]
    })
}

fn p99(latency: &Histogram) -> String {
    let longest = latency.cumulative().last().unwrap_or_default().0;
    latency.percentile(99).map_or(format!(">{}", time(longest)), |it| format!("<={}", time(it)))
}

fn time(duration: Duration) -> String {
    format!("{duration:.1?}").replace('µ', "u")
}

fn align<const N: usize>(
    heads: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
    empty: &str,
) -> String {
    let rows = Vec::from_iter(std::iter::once(heads.map(String::from)).chain(rows));
    if rows.len() == 1 {
        return empty.into();
    }
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let lines = rows.iter().map(|row| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}"));
        Vec::from_iter(cells).join("  ").trim_end().to_owned()
    });
    Vec::from_iter(lines).join("\n")
}
