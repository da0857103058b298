//! Performance management: port counters.

crate::record! {
    /// Error and traffic counters, which stop at their largest value.
    pub struct PortCounters(44) = 0x0012 {
        reserved = 8;
        /// The port that they belong to.
        port: u8 = 8;
        /// In a Set, bit n clears the nth counter, from symbol errors to received packets.
        select: u16 = 16;
        /// Minor link errors.
        symbol_errors: u16 = 16;
        /// Times that the link retrained.
        link_recoveries: u8 = 8;
        /// Times that the link went down.
        link_downs: u8 = 8;
        /// Damaged or malformed packets received.
        receive_errors: u16 = 16;
        /// Packets received that an earlier hop had marked bad.
        remote_physical_errors: u16 = 16;
        /// Packets that a switch could not forward.
        switch_relay_errors: u16 = 16;
        /// Packets dropped because the port was down or congested.
        transmit_discards: u16 = 16;
        /// Packets not sent because of their partition.
        transmit_constraint_errors: u8 = 8;
        /// Packets not received because of their partition.
        receive_constraint_errors: u8 = 8;
        /// In a Set, bit 0 clears the transmit wait.
        select2: u8 = 8;
        /// Times that physical errors passed their limit.
        link_integrity_errors: u8 = 4;
        /// Times that overruns passed their limit.
        buffer_overruns: u8 = 4;
        /// MADs for QP1 dropped for want of a buffer.
        qp1_dropped: u16 = 16;
        /// SMPs dropped for want of a buffer.
        vl15_dropped: u16 = 16;
        /// Data sent, in units of 4 bytes.
        transmit_data: u32 = 32;
        /// Data received, in units of 4 bytes.
        receive_data: u32 = 32;
        /// Packets sent.
        transmit_packets: u32 = 32;
        /// Packets received.
        receive_packets: u32 = 32;
        /// Ticks in which the port had data but could not send.
        transmit_wait: u32 = 32;
    }

    /// Traffic counters of 64 bits.
    pub struct PortCountersExtended(72) = 0x001D {
        reserved = 8;
        /// The port that they belong to.
        port: u8 = 8;
        /// In a Set, bit n clears the nth counter.
        select: u16 = 16;
        reserved = 32;
        /// Data sent, in units of 4 bytes.
        transmit_data: u64 = 64;
        /// Data received, in units of 4 bytes.
        receive_data: u64 = 64;
        /// Packets sent.
        transmit_packets: u64 = 64;
        /// Packets received.
        receive_packets: u64 = 64;
        /// Unicast packets sent.
        unicast_transmit_packets: u64 = 64;
        /// Unicast packets received.
        unicast_receive_packets: u64 = 64;
        /// Multicast packets sent.
        multicast_transmit_packets: u64 = 64;
        /// Multicast packets received.
        multicast_receive_packets: u64 = 64;
    }
}
