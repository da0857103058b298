//! The multicast groups that the host has joined on an interface.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::{IpNumber, Ipv4HeaderSlice, Ipv6HeaderSlice};

/// Whether a packet may be the host's report of a join or a leave: IGMP, or MLD, which is nearly
/// all that has hop-by-hop options.
pub(super) fn may_have_changed(packet: &[u8]) -> bool {
    Ipv4HeaderSlice::from_slice(packet).is_ok_and(|ip| ip.protocol() == IpNumber::IGMP)
        || Ipv6HeaderSlice::from_slice(packet)
            .is_ok_and(|ip| ip.next_header() == IpNumber::IPV6_HEADER_HOP_BY_HOP)
}

/// Reads the kernel's lists. One is missing if the kernel lacks that kind of multicast.
pub(super) fn read(interface: &str) -> Vec<IpAddr> {
    let list = |name| std::fs::read_to_string(format!("/proc/thread-self/net/{name}"));
    let v4 = list("igmp").unwrap_or_default();
    let v6 = list("igmp6").unwrap_or_default();
    parse_v4(&v4, interface).chain(parse_v6(&v6, interface)).collect()
}

/// A line for each interface, and below it an indented line for each group.
fn parse_v4<'a>(list: &'a str, interface: &'a str) -> impl Iterator<Item = IpAddr> + 'a {
    let is_ours = move |line: &str| line.split(['\t', ' ', ':']).nth(1) == Some(interface);
    let lines = list.lines().skip_while(move |line| !is_ours(line)).skip(1);
    lines.take_while(|line| line.starts_with('\t')).filter_map(|line| {
        let word = u32::from_str_radix(line.split_whitespace().next()?, 16).ok()?;
        Some(Ipv4Addr::from(word.to_ne_bytes()).into())
    })
}

fn parse_v6<'a>(list: &'a str, interface: &'a str) -> impl Iterator<Item = IpAddr> + 'a {
    list.lines().filter_map(move |line| {
        let mut words = line.split_whitespace().skip(1);
        words.next().filter(|&name| name == interface)?;
        Some(Ipv6Addr::from(u128::from_str_radix(words.next()?, 16).ok()?).into())
    })
}

#[cfg(all(test, target_endian = "little"))]
mod tests {
    use ferrib_fuzz::{reached, run};

    use super::*;

    const V4: &str = "Idx\tDevice    : Count Querier\tGroup    Users Timer\tReporter\n\
                      1\tib0       :     2      V3\n\t\t\t\t030201EF     1 0:00000000\t\t0\n\
                      2\tib01      :     1      V3\n\t\t\t\t010000E0     1 0:00000000\t\t0\n";
    const V6: &str = "1    ib0             ff0200000000000000000000000000fb     1 00000004 0\n\
                      2    ib01            ff020000000000000000000000000001     1 0000000C 0\n";

    #[test]
    fn only_the_named_interfaces_groups_are_read() {
        let groups = parse_v4(V4, "ib0").chain(parse_v6(V6, "ib0")).map(|group| group.to_string());
        assert_eq!(groups.collect::<Vec<_>>(), ["239.1.2.3", "ff02::fb"]);
    }

    #[test]
    fn fuzz_lists() {
        let target = |input: &[u8]| {
            let list = String::from_utf8_lossy(input);
            for group in parse_v4(&list, "ib0").chain(parse_v6(&list, "ib0")) {
                reached(if group.is_ipv4() { "IPv4" } else { "IPv6" });
                assert!(list.contains("ib0"));
            }
        };
        run(target, &[V4, V6], 5000, &["IPv4", "IPv6"]);
    }
}
