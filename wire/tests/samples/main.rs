//! Checks the formats against captures of real adapters and of Linux.

mod cm;
mod mad;
mod packet;

use std::fs::File;
use std::path::PathBuf;

use ferrib_wire::packet::LinkLayer;
use pcap_file::DataLink;
use pcap_file::pcap::PcapReader;

/// Every frame of `$FERRIB_SAMPLES/captures/NAME.pcap`, with its CRCs.
fn capture(name: &str) -> (LinkLayer, Vec<Vec<u8>>) {
    let samples = std::env::var_os("FERRIB_SAMPLES").expect("FERRIB_SAMPLES names the samples");
    let path = PathBuf::from(samples).join(format!("captures/{name}.pcap"));
    let mut reader = PcapReader::new(File::open(path).unwrap()).unwrap();
    let (layer, erf_header) = match reader.header().datalink {
        DataLink::ERF => (LinkLayer::InfiniBand, 16),
        _ => (LinkLayer::Ethernet, 0),
    };
    let mut frames = Vec::new();
    while let Some(record) = reader.next_raw_packet() {
        frames.push(record.unwrap().data[erf_header..].to_vec());
    }
    (layer, frames)
}
