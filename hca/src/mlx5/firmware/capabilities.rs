//! Learning what a function can do, and choosing among it.

use ferrib_wire::packet::LinkLayer;

use super::Firmware;
use crate::Result;
use crate::mlx5::layout::{
    ADAPTER_PAGE_SHIFT, AtomicCaps, CmdHcaCap, Layout, QueryHcaCapIn, RoceCap, SetHcaCapIn,
    atomic_mode, atomic_operation, capability_type, command, port_type, timestamp_format,
};

/// Each doubling of the number of queue pairs doubles the firmware's pages. Linux stops here too.
const LOG_MAX_QPS: u8 = 18;

#[derive(Clone, Copy)]
enum Values {
    Maximum = 0,
    Current = 1,
}

/// What a running function can do. A kind that it lacks is all zeros.
#[derive(Clone)]
pub(in crate::mlx5) struct Capabilities {
    pub general: CmdHcaCap,
    pub atomic: AtomicCaps,
    pub roce: RoceCap,
}

crate::codec!(struct Capabilities { general, atomic, roce });
crate::codec! {
    CmdHcaCap as Vec<u8>: |it| it.bytes().to_vec(), |bytes| Some(CmdHcaCap::parse(&bytes));
    AtomicCaps as Vec<u8>: |it| it.bytes().to_vec(), |bytes| Some(AtomicCaps::parse(&bytes));
    RoceCap as Vec<u8>: |it| it.bytes().to_vec(), |bytes| Some(RoceCap::parse(&bytes));
}

impl Capabilities {
    pub fn link_layer(&self) -> LinkLayer {
        match self.general.port_type() {
            port_type::INFINIBAND => LinkLayer::InfiniBand,
            _ => LinkLayer::Ethernet,
        }
    }

    pub fn pkey_table_len(&self) -> u16 {
        128 << self.general.pkey_table_size().min(5)
    }

    pub fn gid_table_len(&self) -> u16 {
        match self.link_layer() {
            LinkLayer::InfiniBand => 8 << self.general.gid_table_size().min(4),
            LinkLayer::Ethernet => self.roce.roce_address_table_size(),
        }
    }

    /// The mode for queue pairs that serve atomics, if 8-byte ones give results in host order.
    pub fn atomic_mode(&self) -> Option<u8> {
        const BASIC: u16 = atomic_operation::COMPARE_SWAP | atomic_operation::FETCH_ADD;
        const EXTENDED: u16 =
            atomic_operation::EXTENDED_COMPARE_SWAP | atomic_operation::EXTENDED_FETCH_ADD;

        // Bit n stands for operands of 2 to the n bytes, up to 256.
        let operations = self.atomic.atomic_operations();
        let sizes = self.atomic.atomic_size_qp() & 0x1ff;
        let usable = operations & BASIC == BASIC && sizes & 1 << atomic_mode::UP_TO_8_BYTES != 0;
        (usable && self.atomic.req_endianness_mode() != 0).then(|| match operations & EXTENDED {
            0 => atomic_mode::IB_COMPLIANT,
            _ => sizes.ilog2() as u8,
        })
    }

    pub fn qp_timestamp_format(&self) -> u8 {
        match self.general.roce() {
            true => timestamp_format::for_capability(self.roce.qp_ts_format()),
            false => timestamp_format::for_capability(self.general.sq_ts_format()),
        }
    }

    /// Where the UAR with this number starts in the BAR.
    pub fn uar_offset(&self, number: u32) -> usize {
        let log_pages =
            if self.general.uar_4k() { 0 } else { self.general.log_uar_page_sz().min(16) };
        (number as usize) << (u16::from(ADAPTER_PAGE_SHIFT) + log_pages)
    }
}

impl Firmware {
    /// Says which capabilities the driver will use, and returns the general ones.
    pub(super) fn choose_capabilities(&self) -> Result<CmdHcaCap> {
        let mut chosen: CmdHcaCap = self.query(capability_type::GENERAL, Values::Current)?;
        let most: CmdHcaCap = self.query(capability_type::GENERAL, Values::Maximum)?;
        let log_uar_pages = crate::page_size().ilog2() - u32::from(ADAPTER_PAGE_SHIFT);
        chosen.set_pkey_table_size(0).set_log_max_qp(most.log_max_qp().min(LOG_MAX_QPS));
        chosen.set_cmdif_checksum(0).set_cache_line_128byte(false);
        chosen.set_log_uar_page_sz(log_uar_pages as u16);
        if most.uar_4k() && log_uar_pages > 0 {
            chosen.set_uar_4k(true);
        }
        if chosen.roce_rw_supported() && most.roce() {
            chosen.set_roce(true);
        }
        self.set(capability_type::GENERAL, &chosen)?;
        if chosen.atomic() {
            self.choose_atomic_endianness()?;
        }
        if chosen.roce() {
            self.choose_udp_source_ports()?;
        }
        Ok(chosen)
    }

    fn choose_atomic_endianness(&self) -> Result<()> {
        let current: AtomicCaps = self.query(capability_type::ATOMIC, Values::Current)?;
        if !current.supports_host_endianness() {
            return Ok(());
        }
        self.set(capability_type::ATOMIC, AtomicCaps::new().set_req_endianness_mode(1))
    }

    fn choose_udp_source_ports(&self) -> Result<()> {
        let mut chosen: RoceCap = self.query(capability_type::ROCE, Values::Current)?;
        let most: RoceCap = self.query(capability_type::ROCE, Values::Maximum)?;
        if chosen.sw_r_roce_src_udp_port() || !most.sw_r_roce_src_udp_port() {
            return Ok(());
        }
        self.set(capability_type::ROCE, chosen.set_sw_r_roce_src_udp_port(true))
    }

    pub(super) fn capabilities(&self) -> Result<Capabilities> {
        let general: CmdHcaCap = self.query(capability_type::GENERAL, Values::Current)?;
        let atomic = self.current_if(general.atomic(), capability_type::ATOMIC)?;
        let roce = self.current_if(general.roce(), capability_type::ROCE)?;
        Ok(Capabilities { general, atomic, roce })
    }

    /// The current values of a kind of capabilities, or zeros unless the function has that kind.
    pub fn current_if<T: Layout>(&self, present: bool, kind: u16) -> Result<T> {
        if present { self.query(kind, Values::Current) } else { Ok(T::new_zeroed()) }
    }

    fn query<T: Layout>(&self, kind: u16, values: Values) -> Result<T> {
        let request = *QueryHcaCapIn::new().set_op_mod(kind << 1 | values as u16);
        Ok(T::parse(self.run(command::QUERY_HCA_CAP, &request)?.capability()))
    }

    fn set<T: Layout>(&self, kind: u16, values: &T) -> Result<()> {
        let mut request = SetHcaCapIn::new();
        request.set_op_mod(kind << 1).capability_mut()[..T::LEN].copy_from_slice(values.as_bytes());
        self.run(command::SET_HCA_CAP, &request).map(drop)
    }
}
