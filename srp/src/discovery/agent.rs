//! Answers those who look for SRP targets, as `ibsrpdm` and `srp_daemon` do.

use std::time::{Duration, Instant};

use ferrib_mad::Received;
use ferrib_mad::internal::{Agent, Context};
use ferrib_wire::mad::smp::Capabilities;
use ferrib_wire::mad::{Attribute, ClassPortInfo, Mad, Method, Status, Text, Timeout};
use ferrib_wire::{Guid, ServiceId};

use super::records::{ControllerProfile, IoUnitInfo, SERVICE_PREFIX, ServiceEntry};
use crate::address::IO_CLASS;
use crate::profile::{CREDITS, LONGEST_REQUEST, LONGEST_SEGMENT, READ_DEPTH};

const SLOT: u32 = 1;
const NO_CONTROLLER: Status = Status::new(0x0100);

/// An I/O unit with one controller and one service, whose three IDs are all this GUID.
pub(crate) struct Controller(pub Guid);

impl Controller {
    pub(super) fn answer(&self, request: &Mad) -> Result<Mad, Status> {
        let response = request.response(Status::OK).with_data(&[]);
        let modifier = request.modifier();
        Ok(match (request.method(), request.attribute_id()) {
            (Method::GET, ClassPortInfo::ID) => {
                let info = ClassPortInfo::new().with_base_version(1).with_class_version(1);
                let response_time = Timeout::at_least(Duration::from_secs(4));
                response.with_attribute(&info.with_response_time(response_time))
            }
            (Method::GET, IoUnitInfo::ID) => {
                let slots =
                    std::array::from_fn(
                        |index| if index == 0 { IoUnitInfo::PRESENT << 4 } else { 0 },
                    );
                let unit = IoUnitInfo::new().with_change_id(1).with_slot_count(1);
                response.with_attribute(&unit.with_slots(slots))
            }
            (Method::GET, ControllerProfile::ID) if modifier == SLOT => {
                response.with_attribute(&self.profile())
            }
            // Asking for more entries than there are is harmless, so only the first counts.
            (Method::GET, ServiceEntry::ID) if modifier & !0xff00 == SLOT << 16 => {
                let name = Text::new(format!("{SERVICE_PREFIX}{:016x}", self.0.0));
                response.with_attribute(
                    &ServiceEntry::new().with_name(name).with_service(ServiceId(self.0.0)),
                )
            }
            (Method::GET, ControllerProfile::ID | ServiceEntry::ID) => return Err(NO_CONTROLLER),
            _ => return Err(Status::UNSUPPORTED),
        })
    }

    fn profile(&self) -> ControllerProfile {
        const SENDS_READS_AND_WRITES: u8 = 0x2b;
        ControllerProfile::new()
            .with_guid(self.0)
            .with_io_class(IO_CLASS)
            .with_io_subclass(0x609e)
            .with_protocol(0x0108)
            .with_protocol_version(1)
            .with_send_queue_depth(CREDITS as u16)
            .with_rdma_read_depth(READ_DEPTH)
            .with_send_size(LONGEST_REQUEST as u32)
            .with_rdma_size(LONGEST_SEGMENT)
            .with_operations(SENDS_READS_AND_WRITES)
            .with_service_count(1)
            .with_name(Text::new("ferrib SRP target"))
    }
}

impl Agent for Controller {
    fn receive(&mut self, cx: &mut Context<'_>, request: Received) {
        let mad = request.mad();
        if [Method::GET, Method::SET].contains(&mad.method()) {
            cx.respond(&request, self.answer(mad).unwrap_or_else(|status| mad.response(status)));
        }
    }

    fn step(&mut self, cx: &mut Context<'_>) -> Option<Instant> {
        cx.advertise(Capabilities::DEVICE_MANAGEMENT);
        None
    }
}
