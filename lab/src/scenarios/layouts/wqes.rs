//! Each of our send WQEs, field by field, against the one that Linux posts for the same request.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use ferrib_hca::mlx5::layout::segments::{INLINE, SEGMENTS, opcode};
use ferrib_hca::mlx5::layout::{Layout, Mkc, service_type};
use ferrib_lab::Lab;
use ferrib_sim::Profile;
use ferrib_sim::internal::ProfileExt;

use super::differences::WQE_FIELDS;
use super::posts::{self, EXPOSED_LEN};
use super::{assert_none, from_hex};

/// The requests of [`posts::wqes`], in its order.
const REQUESTS: [&str; 24] = [
    "bind",
    "send after a bind",
    "local invalidate",
    "bind",
    "revoke",
    "send",
    "send of two pieces",
    "empty send",
    "short inline send",
    "inline send of two blocks",
    "unsignalled send",
    "fenced send",
    "solicited send with immediate",
    "send with invalidate",
    "write",
    "inline write",
    "write with immediate",
    "read",
    "compare and swap",
    "fetch and add",
    "UC send",
    "UC write",
    "UD send",
    "global inline UD send with immediate",
];

/// Each value of the capability, which says what fence a binding needs.
const UMR_FENCES: [u64; 3] = [0, 1, 2];

/// The low bits of a page's address, which in a translation hold its rights.
const PAGE_OFFSET: u64 = 0xfff;

/// A field in which a request's WQE differs from Linux's.
pub struct FieldDifference {
    pub request: &'static str,
    pub field: &'static str,
    pub linux: &'static str,
    pub ours: &'static str,
    pub reason: &'static str,
}

#[derive(Clone)]
pub struct Wqe {
    service_type: u8,
    bytes: Vec<u8>,
}

impl Wqe {
    pub fn new(service_type: u8, bytes: Vec<u8>) -> Self {
        Self { service_type, bytes }
    }

    fn opcode(&self) -> u8 {
        self.bytes[3]
    }

    fn qpn(&self) -> u64 {
        number(&self.bytes[4..7])
    }

    /// Every field that is not zero, with what a driver may choose put in common terms.
    fn fields(&self) -> BTreeMap<String, String> {
        let mut reader = Reader { rest: &self.bytes, fields: BTreeMap::new() };
        reader.set("service type", self.service_type.into());
        let control = reader.segment("ctrl", "mlx5_wqe_ctrl_seg");
        // The model refuses a WQE whose index or QP number is wrong.
        reader.set("ctrl.opmod_idx_opcode", number(&control[..4]) & 0xff00_00ff);
        reader.set("ctrl.qpn_ds", control[7].into());
        match self.opcode() {
            opcode::UMR => reader.umr(number(&control[12..])),
            opcode::WRITE | opcode::WRITE_IMMEDIATE | opcode::READ => {
                reader.segment("raddr", "mlx5_wqe_raddr_seg");
            }
            opcode::COMPARE_SWAP | opcode::FETCH_ADD => {
                reader.segment("raddr", "mlx5_wqe_raddr_seg");
                reader.segment("atomic", "mlx5_wqe_atomic_seg");
            }
            _ if self.service_type == service_type::UD => _ = reader.segment("av", "mlx5_av"),
            _ => {}
        }
        reader.payload();
        reader.fields
    }
}

/// Takes a WQE apart from its start. Bytes that a short WQE lacks read as zero.
struct Reader<'a> {
    rest: &'a [u8],
    fields: BTreeMap<String, String>,
}

impl Reader<'_> {
    fn take(&mut self, len: usize) -> Vec<u8> {
        let (taken, rest) = self.rest.split_at(len.min(self.rest.len()));
        self.rest = rest;
        let mut bytes = taken.to_vec();
        bytes.resize(len, 0);
        bytes
    }

    fn set(&mut self, field: &str, value: u64) {
        self.set_bytes(field, &value.to_be_bytes());
    }

    fn set_bytes(&mut self, field: &str, bytes: &[u8]) {
        let digits: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        match digits.trim_start_matches('0') {
            "" => self.fields.remove(field),
            digits => self.fields.insert(field.into(), format!("0x{digits}")),
        };
    }

    /// For addresses and numbers that the firmware hands out. They must be set, or not, alike.
    fn hide_value(&mut self, field: &str) {
        self.fields.entry(field.into()).and_modify(|value| *value = "set".into());
    }

    /// Reads the structure that has this name in Linux, reserved bytes included.
    fn segment(&mut self, prefix: &str, structure: &str) -> Vec<u8> {
        let segment = SEGMENTS.iter().find(|it| it.name == structure).expect("a declared segment");
        let bytes = self.take(segment.len);
        let mut reserved = bytes.clone();
        for &(name, offset, size) in segment.fields {
            self.set_bytes(&format!("{prefix}.{name}"), &bytes[offset..offset + size]);
            reserved[offset..offset + size].fill(0);
        }
        self.set_bytes(&format!("{prefix}.reserved"), &reserved);
        bytes
    }

    fn umr(&mut self, key: u64) {
        self.segment("umr", "mlx5_wqe_umr_ctrl_seg");
        let bytes = self.take(Mkc::LEN);
        for leaf in Mkc::DESCRIPTION.leaves() {
            let value = leaf.show(&bytes);
            self.fields.extend(value.map(|value| (format!("mkc.{}", leaf.path), value)));
        }
        if let Some(bit) = Mkc::DESCRIPTION.first_undeclared_bit(&bytes) {
            self.fields.insert("mkc.reserved".into(), format!("bit {bit:#x}"));
        }
        let context = Mkc::parse(&bytes);
        self.hide_value("ctrl.imm");
        self.hide_value("mkc.pd");
        self.hide_value("mkc.start_addr");
        // An invalidation names no QP and no tag. Elsewhere any tag, even zero, must be the key's.
        if context.qpn() != 0 && context.mkey_7_0() == key as u8 {
            self.fields.insert("mkc.mkey_7_0".into(), "the key's tag".into());
        }

        let pages = context.len().div_ceil(1 << context.log_page_size());
        let translation = self.take(self.rest.len());
        // Linux leaves the entries after the last page as the ring had them.
        for (index, entry) in translation.chunks(8).take(pages as usize).map(number).enumerate() {
            self.set(&format!("mtt[{index}].rights"), entry & PAGE_OFFSET);
            self.set(&format!("mtt[{index}].address"), entry & !PAGE_OFFSET);
            self.hide_value(&format!("mtt[{index}].address"));
            if index == 0 {
                self.set(
                    "mkc.start_addr - mtt[0]",
                    context.start_addr().wrapping_sub(entry & !PAGE_OFFSET),
                );
            }
        }
    }

    fn payload(&mut self) {
        let header = self.rest.first_chunk().map_or(0, |word| u32::from_be_bytes(*word));
        if header & INLINE != 0 {
            self.take(size_of_val(&header));
            self.set("inline.byte_count", header.into());
            let data = self.take(((header & !INLINE) as usize).min(self.rest.len()));
            return self.set_bytes("inline.data", &data);
        }
        let mut index = 0;
        while !self.rest.is_empty() {
            self.segment(&format!("data[{index}]"), "mlx5_wqe_data_seg");
            self.hide_value(&format!("data[{index}].lkey"));
            self.hide_value(&format!("data[{index}].addr"));
            index += 1;
        }
    }
}

fn number(big_endian: &[u8]) -> u64 {
    big_endian.iter().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

/// What `allowed` does not explain, and what it lists in vain. Each side has all of [`REQUESTS`].
fn differences(linux: &[Wqe], ours: &[Wqe], allowed: &[FieldDifference]) -> Vec<String> {
    let counts = [linux.len(), ours.len()];
    if counts != [REQUESTS.len(); 2] {
        return vec![format!("Linux and we made {counts:?} WQEs of {} requests", REQUESTS.len())];
    }
    let mut found = Vec::new();
    let mut used = BTreeSet::new();
    for (request, (linux, ours)) in REQUESTS.into_iter().zip(linux.iter().zip(ours)) {
        let sides = [linux.fields(), ours.fields()];
        for field in BTreeSet::from_iter(sides.iter().flat_map(BTreeMap::keys)) {
            let [linux, ours] =
                sides.each_ref().map(|it| it.get(field).map_or("0", String::as_str));
            let explains = |it: &FieldDifference| {
                (it.request, it.field, it.linux, it.ours) == (request, field, linux, ours)
            };
            match allowed.iter().position(explains) {
                _ if linux == ours => {}
                Some(row) => _ = used.insert(row),
                None => found.push(format!("{request}: {field} is {ours}, and in Linux {linux}")),
            }
        }
    }
    for (row, FieldDifference { request, field, reason, .. }) in allowed.iter().enumerate() {
        if !used.contains(&row) {
            found.push(format!("{request}: {field} is listed in vain ({reason})"));
        }
    }
    found
}

/// Picks [`REQUESTS`] from all that Linux has posted, once the last of them is in the log.
///
/// `posts.c` had the QPs with these numbers.
fn select(log: &str, numbers: &[u64]) -> Option<Vec<Wqe>> {
    let parse = |line: &str| {
        let (service_type, bytes) = line.split_once('\t').expect("two columns");
        Wqe::new(from_hex(service_type)[0], from_hex(bytes))
    };
    let (whole_lines, _) = log.rsplit_once('\n')?;
    let all = Vec::from_iter(whole_lines.lines().map(parse));
    let is_libmlx5 = |wqe: &&Wqe| numbers.contains(&wqe.qpn());
    let (before, after) = all.split_at(all.iter().position(|wqe| is_libmlx5(&wqe))?);
    let revoke = after.iter().find(|wqe| wqe.service_type == service_type::REG_UMR)?;
    let ib_srp = Vec::from_iter(before.iter().filter(|wqe| wqe.service_type == service_type::RC));
    let [.., bind, send, invalidate] = ib_srp[..] else { panic!("ib_srp has sent no command") };
    let of_keys = [bind, send, invalidate, bind, revoke];
    Some(of_keys.into_iter().chain(after.iter().filter(is_libmlx5)).cloned().collect())
}

/// Every static rate is offered, because libmlx5 does not ask which are, and we and the kernel do.
/// Without indirect keys, ib_srp binds a list of pages as we do.
fn capabilities(umr_fence: u64) -> [(&'static str, u64); 3] {
    [("umr_fence", umr_fence), ("stat_rate_support", 0xffff), ("imaicl", 0)]
}

pub fn compare(lab: &Lab) {
    lab.compile_for_guests("posts", include_str!("posts.c"), "");
    let fabric = lab.fabric("");
    lab.host.run("truncate -s 1M disk");
    let device = fabric.device("target");
    let target =
        lab.host.serve(&format!("ferrib srp target --device {device} --lun disk --allow-any"));
    let mut guest = lab.guest("a").kernel("mlx5_core.prof_sel=1");
    for fence in UMR_FENCES {
        let device = fabric.device(&format!("linux{fence}"));
        let options =
            capabilities(fence).map(|(name, value)| format!("--capability {name}={value}"));
        guest = guest.adapter(&format!("{device} {} --wqe-log {fence}.wqes", options.join(" ")));
    }
    let guest = guest.boot();
    guest.load_mlx5();
    // Without sd, nothing but `sg_raw` sends a command once the LUN has been found.
    guest.run("modprobe -a ib_srp sg");

    for (index, fence) in UMR_FENCES.into_iter().enumerate() {
        guest.wait_active(&format!("mlx5_{index}"));
        guest.run(&format!(
            "echo {},queue_size=16 > /sys/class/infiniband_srp/srp-mlx5_{index}-1/add_target
             sg_raw /dev/sg{index} 0 0 0 0 0 0 || echo that was the unit attention
             sg_raw --request {EXPOSED_LEN} --outfile /dev/null /dev/sg{index} 28 0 0 0 0 0 0 0 {:x} 0",
            target.ready(),
            EXPOSED_LEN / 512
        ));
        let numbers = guest.run(&format!("/share/posts mlx5_{index}"));
        let numbers = Vec::from_iter(numbers.lines().map(|it| it.parse().expect("a QP number")));
        let linux = || select(&fs::read_to_string(format!("{fence}.wqes")).ok()?, &numbers);
        lab.wait_until("the revocation that ends the log", || linux().is_some());
        let set = |profile: Profile, (name, value)| profile.capability(name, value);
        let ours = posts::wqes(capabilities(fence).into_iter().fold(Profile::default(), set));
        println!("comparing with umr_fence={fence}");
        assert_none(&differences(&linux().expect("it was complete"), &ours, WQE_FIELDS));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BIND: usize = 0;
    const FLAGS: usize = 11;

    /// Our own WQEs stand in for Linux's.
    fn wqes() -> Vec<Wqe> {
        posts::wqes(Profile::default())
    }

    #[test]
    fn a_changed_field_is_named() {
        let linux = wqes();
        assert_none(&differences(&linux, &linux, &[]));
        for (request, byte, field) in [
            ("bind", FLAGS, "ctrl.fm_ce_se"),
            ("bind", 15, "mkc.mkey_7_0"),
            ("bind", 16, "umr.flags"),
            ("bind", 31, "umr.mkey_mask"),
            ("bind", 66, "mkc.access_mode_1_0"),
            ("bind", 87, "mkc.start_addr - mtt[0]"),
            ("bind", 143, "mtt[1].rights"),
            ("local invalidate", 64, "mkc.reserved"),
            ("revoke", 68, "mkc.qpn"),
            ("send", 9, "ctrl.reserved"),
            ("send of two pieces", 35, "data[1].byte_count"),
            ("inline send of two blocks", 83, "inline.data"),
            ("send with invalidate", 12, "ctrl.imm"),
            ("write", 24, "raddr.rkey"),
            ("compare and swap", 47, "atomic.compare"),
            ("UD send", 30, "av.rlid"),
        ] {
            let mut ours = linux.clone();
            let index = REQUESTS.iter().position(|it| *it == request).expect("such a request");
            ours[index].bytes[byte] ^= 1;
            let found = differences(&linux, &ours, &[]).join("\n");
            assert!(found.starts_with(&format!("{request}: {field} is")), "{field}: {found}");
        }
    }

    #[test]
    fn a_missing_wqe_and_two_in_the_wrong_order_are_found() {
        let linux = wqes();
        assert!(differences(&linux, &linux[1..], &[])[0].contains("[24, 23] WQEs"));
        let mut ours = linux.clone();
        ours.swap(BIND, BIND + 1);
        assert!(differences(&linux, &ours, &[])[0].starts_with("bind:"));
    }

    #[test]
    fn a_listed_difference_passes_only_with_its_values() {
        let allowed = [FieldDifference {
            request: "send",
            field: "ctrl.fm_ce_se",
            linux: "0x8",
            ours: "0xa",
            reason: "a test",
        }];
        let linux = wqes();
        let with_flags = |flags| {
            let mut ours = linux.clone();
            ours[5].bytes[FLAGS] = flags;
            differences(&linux, &ours, &allowed).join("\n")
        };
        assert_eq!(with_flags(0xa), "");
        assert!(with_flags(0x8).contains("listed in vain"));
        assert!(with_flags(0x2).contains("is 0x2, and in Linux 0x8"));
    }
}
