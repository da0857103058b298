//! How a receive interface (TIR) chooses one queue of its table (RQT) for a frame.

use std::net::IpAddr;

use etherparse::IpNumber;
use ferrib_hca::mlx5::layout::segments::{Cqe, hash_type};
use ferrib_hca::mlx5::layout::{Tirc, hash_field, hash_function};

use super::offload::Packet;

/// Hashes the fields that `context` selects, and tells the completion. Zero if the frame lacks them.
pub(super) fn hash(context: &Tirc, packet: &Packet, frame: &[u8], cqe: &mut Cqe) -> u32 {
    let select = context.rx_hash_field_selector_outer();
    let function = context.rx_hash_fn();
    if function == hash_function::NONE || select.l3_prot_type() != packet.source.is_ipv6() {
        return 0;
    }
    let octets = |address| match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    };
    let mut input = Vec::new();
    let mut add = |[source, destination]: [Vec<u8>; 2], fields: [u32; 2]| {
        let mix = |with: fn(u8, u8) -> u8| {
            source.iter().zip(&destination).map(|(&a, &b)| with(a, b)).collect()
        };
        let pair: [Vec<u8>; 2] = match context.rx_hash_symmetric() {
            true => [mix(|a, b| a | b), mix(|a, b| a ^ b)],
            false => [source, destination],
        };
        let chosen = pair.iter().zip(fields).filter(|it| select.selected_fields() & it.1 != 0);
        let before = input.len();
        input.extend(chosen.flat_map(|(bytes, _)| bytes));
        input.len() > before
    };
    let addresses = [packet.source, packet.destination].map(octets);
    if add(addresses, [hash_field::SOURCE_IP, hash_field::DESTINATION_IP]) {
        cqe.hash_type |= if select.l3_prot_type() { hash_type::IPV6 } else { hash_type::IPV4 };
    }
    let is_udp = packet.protocol == IpNumber::UDP;
    if let Some(ports) = packet.ports(frame).filter(|_| select.l4_prot_type() == is_udp)
        && add(
            ports.map(|port| port.to_be_bytes().to_vec()),
            [hash_field::SOURCE_PORT, hash_field::DESTINATION_PORT],
        )
    {
        cqe.hash_type |= if is_udp { hash_type::UDP } else { hash_type::TCP };
    }
    let value = match function {
        hash_function::TOEPLITZ => toeplitz(context.rx_hash_toeplitz_key(), &input),
        _ => input.iter().fold(0, |all, byte| all ^ byte).reverse_bits().into(),
    };
    cqe.hash = value.into();
    value
}

fn toeplitz(key: &[u8; 40], input: &[u8]) -> u32 {
    let mut hash = 0;
    for (byte, key) in input.iter().zip(key.windows(5)) {
        let key = key.iter().fold(0, |all, &byte| all << 8 | u64::from(byte));
        for bit in (0..8).filter(|bit| byte & 0x80 >> bit != 0) {
            hash ^= (key >> (8 - bit)) as u32;
        }
    }
    hash
}

#[cfg(test)]
mod tests {
    /// The first row of Microsoft's "Verifying the RSS hash calculation".
    #[test]
    fn toeplitz_gives_the_published_values() {
        let mut key = [0; 40];
        key[..16].copy_from_slice(&0x6d5a_56da_255b_0ec2_4167_253d_43a3_8fb0_u128.to_be_bytes());
        let input = [66, 9, 149, 187, 161, 142, 100, 80, 0x0a, 0xea, 0x06, 0xe6];
        assert_eq!(super::toeplitz(&key, &input[..8]), 0x323e_8fc2);
        assert_eq!(super::toeplitz(&key, &input), 0x51cc_c178);
    }
}
