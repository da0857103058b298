//! What sg3_utils does to our disk and to LIO's, and what comes of it.
//!
//! A result is an exit status and the words that were printed. sg3_utils exits with 2 for NOT READY,
//! 5 for ILLEGAL REQUEST, 9 for an unknown command, 14 for MISCOMPARE, 19 for a wrong parameter, 22 for
//! a block out of range and 24 for RESERVATION CONFLICT. A difference that LIO no longer has fails too.

use Host::{A, B};

#[derive(Clone, Copy, PartialEq)]
pub enum Host {
    A,
    B,
}

#[derive(Clone, Copy)]
pub struct Step {
    pub host: Host,
    /// `$sg` and `$disk` are the generic and the block device, and `$a` and `$b` the initiator IDs.
    pub command: &'static str,
    pub expected: &'static str,
    /// What LIO gives instead, and why.
    pub lio: Option<(&'static str, &'static str)>,
}

const fn step(host: Host, command: &'static str, expected: &'static str) -> Step {
    Step { host, command, expected, lio: None }
}

impl Step {
    const fn lio(self, result: &'static str, reason: &'static str) -> Self {
        Self { lio: Some((result, reason)), ..self }
    }
}

/// Blocks of one letter each.
pub const FILES: &str = "for it in x y; do head -c 512 /dev/zero | tr '\\0' $it > $it; done
    cat x y > xy; cat x x y y > xxyy; head -c 512 /dev/zero > zero";

/// `block` prints the first byte of a block, `put` writes one, `news` prints a unit attention, and
/// `reselect` sends back what MODE SENSE gave.
pub const FUNCTIONS: &str = r#"
out() { sg_persist -n -o "$@" $sg > /dev/null; }
keys() { sg_persist -n -k $sg | grep -o '^ *0x.*'; }
held() { sg_persist -n -r $sg | grep -o 'Key=.*\|type: .*\|NO res'; }
block() { sg_raw -b -r 512 $sg 28 0 0 0 $1 $2 0 0 1 0 | head -c 1 | tr '\0' 0; return ${PIPESTATUS[0]}; }
put() { sg_raw -s 512 -i x $sg 2a 0 0 0 0 0 0 0 1 0; }
reselect() {
    len=$(printf %x $1)
    sg_raw -r $1 -o /tmp/page $sg 1a $2 $3 0 $len 0 && sg_raw -s $1 -i /tmp/page $sg 15 10 0 0 $len 0
}
news() { sg_raw $sg 0 0 0 0 0 0 2>&1 | sed -n 's/.*Additional sense: //p'; }
"#;

pub const ALL: &[&[Step]] = &[DESCRIPTIONS, BLOCKS, RESERVE, PERSISTENT];

const NOT_IN_LIO: &str = "LIO 6.12 lacks the command";

#[rustfmt::skip]
const DESCRIPTIONS: &[Step] = &[
    step(A, r"sg_inq -d $sg | grep -o 'SAM-5\|SPC-4 (\|SBC-3\|SRP (\|TPGS=.\|3PC=.' | sort", "0 3PC=1 SAM-5 SBC-3 SPC-4 ( SRP ( TPGS=3"),
    step(A, r"sg_vpd -p lbpv $sg | grep -o 'LBP[UW].*'", "0 LBPU=1 LBPWS=1 LBPWS10=1"),
    step(A, "sg_readcap -l $sg | grep -o 'lbpme.*'", "0 lbpme=1, lbprz=1")
        .lio("0 lbpme=1, lbprz=0", "it promises zeros only if it is told to"),
    step(A, r"sg_vpd -p bl $sg | sed -n 's/.*Maximum \(compare and write\|write same\) length: //p'", "0 0x20 0x10000")
        .lio("0 0x1 0x1000", "its limits are its own"),
    step(A, r"sg_vpd -p di $sg | grep -o 'Relative target port: .*\|Target port group:'", "0 Relative target port: 0x1 Target port group:"),
    step(A, "sg_vpd -p ei $sg | grep -o 'SIMPSUP=.'", "0 SIMPSUP=1"),
    step(A, "sg_vpd -p tpc $sg | sed -n 's/.*Maximum segment .*: //p'", "0 0x8 0x2000000")
        .lio("0", "it lacks the third-party copy page"),
    step(A, r"sg_copy_results -p $sg | sed -n 's/.*Maximum segment .*: //p'", "0 8 33554432 bytes")
        .lio("0 1 268435456 bytes", "its limits are its own"),
    step(A, r"sg_rtpg -d $sg | grep -o '(active/optimized)\|port count : .*'", "0 (active/optimized) port count : 01"),
    step(A, "sg_stpg --optimized $sg > /dev/null", "0"),
    step(A, "sg_opcodes -n -o 0x9e,0x10 $sg | grep -o 'Command [a-z ]*supported'", "0 Command is supported"),
    step(A, "sg_opcodes -n -R $sg | grep -ci 'persistent reserve'", "0 12"),
    step(A, r"sg_modes -a $sg | grep -c '^>> .*page_control'", "0 4"),
    step(A, "reselect 32 0 08", "0")
        .lio("5", "it takes the block descriptor for a page"),
    step(A, "reselect 24 8 08", "0"),
    step(A, "reselect 24 8 48", "19"),
    step(A, "sg_raw $sg 1 0 0 0 0 0 && sg_raw $sg 0b 0 0 0 0 0 && sg_seek $sg", "0"),
];

#[rustfmt::skip]
const BLOCKS: &[Step] = &[
    step(A, "sg_write_same --10 -i x -l 0 -n 256 $sg && block 0 ff", "0 x"),
    step(A, "sg_write_same --16 -U -i zero -l 2048 -n 2048 $sg && block 8 0", "0 0"),
    step(A, "sg_write_same --16 -U -i y -l 8 -n 8 $sg && block 0 8", "0 y")
        .lio("0 0", "it unmaps whatever the data are"),
    step(A, "sg_write_same --16 -i x -l 32767 -n 2 $sg", "22"),
    step(A, "sg_write_same --16 -i x -l 0 -n 0 $sg", "5"),
    step(A, "sg_get_lba_status -b -m 56 $sg | grep ^0x | awk '{ print $2, $3 }'", "0 0x800 0 0x800 1 0x7000 0")
        .lio("0", NOT_IN_LIO),
    step(A, "blkdiscard -f -z -o 4M -l 1M $disk && block 20 0", "0 0"),
    step(A, "sg_verify -l 0 -c 128 $sg && sg_verify --16 -l 32767 $sg", "0"),
    step(A, "sg_verify -l 32767 -c 2 $sg", "22"),
    step(A, "sg_verify -n 512 -i x -l 0 $sg", "0"),
    step(A, "sg_verify -n 512 -i y -l 0 $sg", "14")
        .lio("0", "it compares nothing"),
    step(A, "sg_write_verify -i y -l 1 $sg && sg_write_verify --16 -b 1 -i y -l 2 $sg && block 0 2", "0 y"),
    step(A, "sg_seek --pre-fetch -l 0 -n 64 $sg > /dev/null", "0").lio("9", NOT_IN_LIO),
    step(A, "sg_sync -l 32767 -c 2 $sg", "22"),
    step(A, "sg_compare_and_write -i xy -l 3 $sg && block 0 3", "0 y"),
    step(B, "sg_compare_and_write -i xy -l 3 $sg", "14"),
    step(B, "sg_compare_and_write -i xxyy -n 2 -l 4 $sg && block 0 5", "0 y")
        .lio("5", "it compares one block at most"),
    step(B, "sg_xcopy if=$sg of=$sg bs=512 skip=0 seek=4096 count=256 id_usage=disable && block 10 1 && block 10 ff", "0 yx"),
];

#[rustfmt::skip]
const RESERVE: &[Step] = &[
    step(A, "sg_raw $sg 16 0 0 0 0 0 && put", "0"),
    step(A, "sg_persist -n -k $sg", "24"),
    step(B, "block 0 0", "24"),
    step(B, "sg_raw $sg 56 0 0 0 0 0 0 0 0 0", "24"),
    step(B, "sg_raw $sg 17 0 0 0 0 0 && sg_inq $sg > /dev/null && sg_raw $sg 0 0 0 0 0 0", "24"),
    step(B, "sg_luns $sg > /dev/null", "0")
        .lio("24", "it lets only INQUIRY and RELEASE through, where SPC-2 has more"),
    step(B, "sg_reset --device --no-esc $sg; news > /dev/null; block 0 0", "0 x"),
    step(A, "news > /dev/null; sg_raw $sg 56 0 0 0 0 0 0 0 0 0 && sg_raw $sg 57 0 0 0 0 0 0 0 0 0", "0"),
];

#[rustfmt::skip]
const PERSISTENT: &[Step] = &[
    step(A, r"sg_persist -n -c $sg | grep -o '(\(CRH\|SIP_C\|ATP_C\|PTPL_C\|TMV\)): .'", "0 (CRH): 1 (SIP_C): 1 (ATP_C): 1 (PTPL_C): 1 (TMV): 1"),
    step(A, "out --reserve -K a -T 1", "24")
        .lio("2", "it calls an unregistered sender a failure of its own"),
    step(A, "out --register -S a && out --reserve -K a -T 1 && put && held", "0 Key=0xa type: Write Exclusive"),
    step(A, "out --release -K a -T 3", "5")
        .lio("24", "SPC-4 has INVALID RELEASE OF PERSISTENT RESERVATION"),
    step(B, "block 0 0 && put", "24 x"),
    step(B, "sg_sync $sg", "24").lio("0", "it refuses only commands that carry data"),
    step(B, "sg_raw $sg 16 0 0 0 0 0", "24"),
    step(B, "out --register -K 1 -S b", "24"),
    step(B, "out --register -S b && keys && out --reserve -K b -T 1", "24 0xa 0xb"),
    step(B, "out --preempt-abort -K b -S a -T 6 && put && keys && held", "0 0xb Key=0xb type: Exclusive Access, registrants only"),
    step(A, "news; block 0 0", "24 Registrations preempted"),
    step(A, "out --register-ignore -S a && put && sg_persist -n -s $sg | grep -c 'Reservation holder'", "0 1"),
    step(B, "out --release -K b -T 6 && out --reserve -K b -T 3", "0"),
    step(A, "news; block 0 0", "24 Reservations released"),
    step(B, "out --register-move -K b -S c -Q 1 -X 4,0,0,0,0,0,0,0$(sed 's/../,&/g' <<< $a) && held && put", "24 Key=0xc type: Exclusive Access"),
    step(A, "put && out --preempt -K c -S c -T 7 && held", "0 Key=0x0 type: Write Exclusive, all registrants"),
    step(B, "news; put && out --clear -K b && keys; held", "0 Reservations released NO res"),
    step(A, "news", "0 Reservations preempted"),
    step(A, "out --register -S d -X 4,0,0,0,0,0,0,0$(sed 's/../,&/g' <<< $b) && keys && out --clear -K d", "0 0xd 0xd"),
    step(B, "news", "0 Reservations preempted"),
];
