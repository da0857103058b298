//! Any command, from its IU to its response, against a writable and a read-only unit.

use ferrib_fuzz::{reached, run};

use super::exchange::{Exchange, Flow, Step};
use crate::disk::{Execution, Operation, Reservations, Unit, plan};
use crate::fuzz::{ORIGIN, commands, unit};
use crate::iu::{CommandIu, Data, InitiatorIu, ResponseIu, TargetIu};
use crate::profile::{LONGEST_RESPONSE, LONGEST_SEGMENT};
use crate::scsi::{Lun, Sense, Status};

/// Whatever it touches lies within the disk.
fn check(execution: Execution, unit: &Unit) {
    let fits = |end| assert!(end <= unit.capacity.bytes());
    match execution {
        Execution::Operation(operation) => {
            assert!(!unit.read_only || !operation.writes());
            match operation {
                Operation::Discard(extents) => {
                    reached("unmap");
                    extents.iter().for_each(|it| fits(it.end));
                }
                Operation::WriteSame { range, .. } | Operation::Verify { range, .. } => {
                    fits(range.end);
                }
                Operation::CompareAndWrite { offset, data } => fits(offset + data.len() as u64 / 2),
                Operation::ReadAhead { offset, len } => fits(offset + len),
                Operation::LbaStatus { first, .. } => assert!(first < unit.capacity.blocks),
                Operation::Copy { .. } => panic!("one unit has made a copy by itself"),
            }
        }
        Execution::Copy(segments) => {
            for (from, to) in segments.iter().flat_map(|it| unit.locate_copy(it, unit)) {
                reached("copy");
                assert!(!unit.read_only);
                fits(from.end.max(to + (from.end - from.start)));
            }
        }
        Execution::Nothing | Execution::Reserve | Execution::Release | Execution::ReserveOut(_) => {
        }
    }
}

/// Every segment lies within the disk and within one of the initiator's descriptors.
fn serve(iu: &CommandIu, unit: &Unit) {
    let reservations = Reservations::default();
    let addressed = Some((unit, &reservations)).filter(|_| iu.lun == Lun(0));
    let plan = plan(addressed, iu.cdb, ORIGIN, &mut None, || vec![Lun(0)], || 0);
    let (mut exchange, size) = (Exchange::new(iu, plan), unit.capacity.bytes());
    let mut moved = 0;
    loop {
        match exchange.next(&iu.data) {
            Step::Respond => break,
            Step::Wait => panic!("it waits, though nothing is pending"),
            Step::Flush => assert!(!unit.read_only),
            Step::Execute => {
                let execution = unit.execution(iu.cdb, exchange.list());
                exchange.end_execution(execution.map(|it| check(it, unit)).map_err(Into::into));
                continue;
            }
            Step::Move(segment) => {
                assert!(segment.at == moved && (1..=LONGEST_SEGMENT).contains(&segment.len));
                moved += segment.len;
                assert!(moved <= iu.data.size());
                if let Data::In(list) | Data::Out(list) = iu.data {
                    let (address, key) = segment.remote.unwrap();
                    assert!(list.iter().any(|it| {
                        let end =
                            address.wrapping_sub(it.address.get()).checked_add(segment.len.into());
                        it.key == key && end.is_some_and(|end| end <= it.len.get().into())
                    }));
                }
                let (is_in, span) =
                    (matches!(iu.data, Data::In(_)), segment.at as usize..moved as usize);
                let fits = |offset: u64| offset + u64::from(moved) <= size;
                match (&mut exchange.flow, iu.data) {
                    (Flow::FromMemory(bytes), _) => assert!(is_in && span.end <= bytes.len()),
                    (Flow::FromDisk { offset }, _) => assert!(is_in && fits(*offset)),
                    (Flow::ToDisk { offset }, _) => {
                        reached("write");
                        assert!(!is_in && !unit.read_only && fits(*offset));
                    }
                    (Flow::ToComparison { offset, write_first }, _) => {
                        assert!(!(is_in || *write_first && unit.read_only) && fits(*offset));
                    }
                    (Flow::ToList(list), Data::Immediate { bytes, .. }) => {
                        list[span.clone()].copy_from_slice(&bytes[span]);
                    }
                    (Flow::ToList(list), _) => assert!(!is_in && span.end <= list.len()),
                }
                exchange.begin(segment);
            }
        }
        exchange.finish(Ok(()));
    }
    let (response, sense) = exchange.response();
    reached(if response.status == Status::GOOD { "good" } else { "refused" });
    let sense = sense.map(Sense::emit);
    let response = ResponseIu { sense: sense.as_slice().as_flattened(), ..response };
    TargetIu::Response(response).emit(&mut [0; LONGEST_RESPONSE]);
}

#[test]
fn commands_stay_within_the_disk_and_the_buffer() {
    fn target(input: &[u8]) {
        if let Ok(InitiatorIu::Command(iu)) = InitiatorIu::parse(input, Some(68)) {
            serve(&iu, &unit(512, false));
            serve(&iu, &unit(4096, true));
        }
    }
    run(target, &commands(), 10_000, &["good", "refused", "write", "unmap", "copy"]);
}
