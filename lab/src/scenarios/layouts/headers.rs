//! Every declared field, by offset and width, against Linux's headers. The C compiler is the judge.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs;

use ferrib_hca::mlx5::layout::segments::SEGMENTS;
use ferrib_hca::mlx5::layout::*;
use ferrib_lab::{Lab, assert_contains};

/// The structures that no command holds as a field.
const OTHERS: &[&Description] = &[
    InitialSeg::DESCRIPTION,
    CmdQueueEntry::DESCRIPTION,
    CmdIfBox::DESCRIPTION,
    CmdHcaCap::DESCRIPTION,
    AtomicCaps::DESCRIPTION,
    RoceCap::DESCRIPTION,
    EthernetCaps::DESCRIPTION,
    Eqe::DESCRIPTION,
    CompEvent::DESCRIPTION,
    QpEvents::DESCRIPTION,
    CqError::DESCRIPTION,
    PortStateChangeEvent::DESCRIPTION,
    PagesReqEvent::DESCRIPTION,
    CmdInterCompEvent::DESCRIPTION,
    Pkey::DESCRIPTION,
    VlanLayout::DESCRIPTION,
    IbPortCounters::DESCRIPTION,
    DestFormatStruct::DESCRIPTION,
    CmdHcaCap2::DESCRIPTION,
    FlowTableCaps::DESCRIPTION,
    EthernetCounters::DESCRIPTION,
];

/// Linux declares these inside its driver, and not in a header. `layouts/commands` covers them.
const PRIVATE: [&str; 2] = ["mlx5_reg_host_endianness", "mlx5_reg_node_desc"];

/// Only libmlx5 sets these, and Linux's header has them as reserved. `pyverbs/libmlx5-vfio` covers them.
const OF_LIBMLX5: [(&str, &str); 4] = [
    ("cqc", "dbr_umem_id"),
    ("create_cq_in", "cq_umem_id"),
    ("create_cq_in", "cq_umem_offset"),
    ("qpc", "dbr_umem_id"),
];

const PRELUDE: &str = "#include <linux/types.h>
#include <stddef.h>
typedef __u8 u8; typedef __u16 u16; typedef __u32 u32; typedef __u64 u64;
#define BIT(n) (1UL << (n))
#define BIT_ULL(n) (1ULL << (n))
#define __packed __attribute__((packed))
#define DECLARE_FLEX_ARRAY(type, name) type name[0]
#define struct_group(name, ...) struct { __VA_ARGS__ }
#define SAME(ours, theirs) _Static_assert((ours) == (theirs), #theirs \" is not \" #ours);
#define FIELD(type, name, offset, size) \\
    SAME(offset, offsetof(struct type, name)) SAME(size, sizeof(((struct type *)0)->name))
#include \"mlx5_ifc.h\"
";

/// Assertions in C, and the structures that they cover.
#[derive(Default)]
struct Claims {
    text: String,
    covered: BTreeSet<&'static str>,
    fields: usize,
}

impl Claims {
    fn structure(&mut self, name: &str, size: usize) {
        _ = writeln!(self.text, "SAME({size}, sizeof(struct {name}))");
    }

    fn field(&mut self, structure: &str, name: &str, offset: usize, size: usize) {
        _ = writeln!(self.text, "FIELD({structure}, {name}, {offset}, {size})");
        self.fields += 1;
    }

    /// In `mlx5_ifc.h` a byte of C stands for a bit.
    fn layout(&mut self, name: &str, layout: &'static Description) {
        self.covered.insert(layout.name);
        if PRIVATE.contains(&name) {
            return;
        }
        let structure = format!("mlx5_ifc_{name}_bits");
        self.structure(&structure, layout.len * 8);
        for field in layout.fields {
            match field.name {
                _ if OF_LIBMLX5.contains(&(name, field.name)) => {}
                // `mlx5_get_nic_state` reads one bit more than the header declares.
                "nic_interface" => {
                    self.field(&structure, field.name, field.offset + 1, field.width - 1)
                }
                _ => self.field(&structure, field.name, field.offset, field.width),
            }
            if let Some(nested) = field.nested.filter(|nested| !self.covered.contains(nested.name))
            {
                self.layout(nested.name, nested);
            }
        }
    }

    fn command(&mut self, command: &CommandInfo) {
        self.layout(&format!("{}_in", command.stem), command.request);
        self.layout(&format!("{}_out", command.stem), command.reply);
        // A name in Rust cannot start with a digit.
        let name = command
            .name
            .strip_prefix("QP_")
            .map_or(command.name.into(), |rest| format!("{rest}_QP"));
        _ = writeln!(self.text, "SAME({}, MLX5_CMD_OP_{name})", command.opcode.0);
    }
}

/// The definition of a structure, cut from a header that only the kernel can include.
fn definition<'a>(headers: &'a str, name: &str) -> &'a str {
    let start = headers.find(&format!("\nstruct {name} {{")).unwrap_or_else(|| panic!("no {name}"));
    let close = start + headers[start..].find("\n}").expect("the structure's end");
    &headers[start..=close + headers[close..].find(';').expect("its semicolon")]
}

/// The names in `struct Ours("theirs", size)`, wherever the driver declares a layout.
fn declared_names(lab: &Lab) -> BTreeSet<String> {
    let pattern = r#"^    pub struct \w+\("\K\w+(?=", 0x)"#;
    let folder = lab.workspace().join("hca/src");
    let names = lab.host.run(&format!("grep -rhoP '{pattern}' '{}'", folder.display()));
    names.lines().map(str::to_owned).collect()
}

pub fn compare(lab: &Lab) {
    let folder = lab.root().join("usr/src/linux-headers/include/linux/mlx5");
    let read = |name| fs::read_to_string(folder.join(name)).expect("Linux's header");
    let headers = read("device.h") + &read("qp.h");

    let mut claims = Claims::default();
    COMMANDS.iter().for_each(|command| claims.command(command));
    let registers = REGISTERS.iter().map(|(_, layout)| layout);
    registers.chain(OTHERS).for_each(|layout| claims.layout(layout.name, layout));
    for segment in SEGMENTS {
        _ = writeln!(claims.text, "{}", definition(&headers, segment.name));
        claims.structure(segment.name, segment.len);
        segment
            .fields
            .iter()
            .for_each(|&(name, offset, size)| claims.field(segment.name, name, offset, size));
    }
    let covered: BTreeSet<_> = claims.covered.iter().map(|name| name.to_string()).collect();
    let missed: Vec<_> = declared_names(lab).symmetric_difference(&covered).cloned().collect();
    assert!(missed.is_empty(), "these layouts are not compared: {missed:?}");

    let compile = format!(
        "gcc -fsyntax-only -ftrack-macro-expansion=0 -iquote '{}' claims.c",
        folder.display()
    );
    fs::write("claims.c", format!("{PRELUDE}{}", claims.text)).expect("writing the claims");
    lab.host.run(&compile);
    println!("{} fields of {} structures agree", claims.fields, covered.len() + SEGMENTS.len());

    claims.field("mlx5_ifc_qpc_bits", "st", 9, 8);
    fs::write("claims.c", format!("{PRELUDE}{}", claims.text)).expect("writing the claims");
    assert_contains(&lab.host.fails(&compile), "is not 9");
}
