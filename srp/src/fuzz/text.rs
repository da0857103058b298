//! What people type: target strings and initiator IDs.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use ferrib_fuzz::{reached, run};

use super::assert_printable;
use crate::{InitiatorId, TargetAddress};

fn round_trip<T: FromStr<Err: Display> + Display + Debug + PartialEq>(input: &[u8]) {
    match String::from_utf8_lossy(input).parse::<T>() {
        Ok(value) => {
            reached("parsed");
            assert_eq!(value.to_string().parse().ok(), Some(value));
        }
        Err(error) => assert_printable(error),
    }
}

#[test]
fn target_strings() {
    let samples = [
        "id_ext=a1,ioc_guid=0002c90300001678,dgid=fe800000000000000002c90300001679,pkey=ffff,service_id=66",
        "'ID_EXT = 0x1, ioc_guid=0002:c903:0000:1678 dgid=fe80::1,pkey=8001,service_id=1,io_class=ff00'\n",
        "id_ext=1,ioc_guid=2,dest=[2001:db8::1]:5555,src=[2001:db8::2],initiator_ext=3,max_sect=128",
        "id_ext=1,ioc_guid=2,dest=192.0.2.1:5555,src=192.0.2.2:0,ch_count=2,tl_retry_count=7",
    ];
    run(round_trip::<TargetAddress>, &samples, 3000, &["parsed"]);
}

#[test]
fn initiator_ids() {
    let samples =
        ["0x00000000000000000002c90300001234", "ib.0002C90300001234", "0002:c903:0000:1234"];
    run(round_trip::<InitiatorId>, &samples, 5000, &["parsed"]);
}
