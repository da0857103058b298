//! A command in the hands of its handler, and the checks that all commands share.

use std::fmt;

use ferrib_hca::mlx5::layout::{
    AccessRegisterIn, CommandHeader, Description, Layout, MadIfcIn, ModifyNicVportContextIn,
    NodeDescReg, Opcode, PaosReg, PmtuReg, QueryHcaVportContextIn, Register, StatusOut,
    access_register,
};

use crate::monitor::CommandRecord;
use crate::verdict::{Refusal, Status, require};

pub(super) type Outcome = Result<(), Refusal>;

/// The commands of bring-up that give `op_mod` a meaning.
const WITH_MODIFIER: &[Opcode] =
    &[Opcode::QUERY_HCA_CAP, Opcode::SET_HCA_CAP, Opcode::QUERY_PAGES, Opcode::MANAGE_PAGES];

pub(super) struct Call<'a> {
    pub(super) opcode: Opcode,
    pub(super) input: &'a [u8],
    /// Zeros, as many as the driver asked for.
    pub(super) output: &'a mut [u8],
}

impl Call<'_> {
    pub(super) fn request<T: Layout>(&self) -> T {
        T::parse(self.input)
    }

    /// What follows the request `T`.
    pub(super) fn trailer<T: Layout>(&self) -> &[u8] {
        self.input.get(T::LEN..).unwrap_or_default()
    }

    pub(super) fn reply(&mut self, reply: &impl Layout) -> Outcome {
        self.reply_with(reply, &[])
    }

    pub(super) fn reply_with<T: Layout>(&mut self, reply: &T, trailer: &[u8]) -> Outcome {
        let room = self.output.len();
        let len = T::LEN + trailer.len();
        require!(len <= room, BadOutputLength, "the reply has {len} bytes, the output {room}");
        self.output[..T::LEN].copy_from_slice(reply.as_bytes());
        self.output[T::LEN..len].copy_from_slice(trailer);
        Ok(())
    }

    /// The port that it names, if it is a command of a port.
    pub(super) fn port(&self) -> Option<u8> {
        match self.opcode {
            Opcode::MAD_IFC => Some(self.request::<MadIfcIn>().port()),
            // Every register of a port names it in the same place.
            Opcode::ACCESS_REG
                if self.request::<AccessRegisterIn>().register_id() != NodeDescReg::ID =>
            {
                Some(PaosReg::parse(self.trailer::<AccessRegisterIn>()).local_port())
            }
            Opcode::QUERY_HCA_VPORT_CONTEXT
            | Opcode::MODIFY_HCA_VPORT_CONTEXT
            | Opcode::QUERY_HCA_VPORT_GID
            | Opcode::QUERY_HCA_VPORT_PKEY
            | Opcode::QUERY_VPORT_COUNTER => {
                Some(self.request::<QueryHcaVportContextIn>().port_num())
            }
            _ => None,
        }
    }

    /// Whether Linux goes on when this command fails.
    pub(super) fn is_optional(&self) -> bool {
        match self.opcode {
            Opcode::SET_DRIVER_VERSION
            | Opcode::MODIFY_VPORT_STATE
            | Opcode::SET_L2_TABLE_ENTRY => true,
            Opcode::MODIFY_NIC_VPORT_CONTEXT => {
                !self.request::<ModifyNicVportContextIn>().field_select().roce_en()
            }
            Opcode::ACCESS_REG => {
                let request: AccessRegisterIn = self.request();
                let writes = request.op_mod() == access_register::WRITE;
                request.register_id() == PaosReg::ID
                    || (request.register_id() == PmtuReg::ID && writes)
            }
            _ => false,
        }
    }

    /// Checks the lengths and the reserved bits against the command's layouts.
    pub(super) fn check_format(&self) -> Outcome {
        let unknown = || Refusal::new(Status::BadOperation, "unknown opcode");
        let info = self.opcode.info().ok_or_else(unknown)?;
        let len = self.input.len();
        let least = match self.opcode {
            // libmlx5's VFIO driver sends the form that has no owner's ID.
            Opcode::INIT_HCA => CommandHeader::LEN,
            _ => info.request.len,
        };
        require!(len >= least, BadInputLength, "the input has {len} of {least} bytes");
        let len = self.output.len();
        let least = match self.opcode {
            // rdma-core's tests ask cards for only the capabilities that they know.
            Opcode::QUERY_HCA_CAP => StatusOut::LEN,
            _ => info.reply.len,
        };
        require!(len >= least, BadOutputLength, "the output has {len} of {least} bytes");
        let header: CommandHeader = self.request();
        require!(header.uid() == 0, BadParameter, "there is no user context {}", header.uid());
        let plain = header.op_mod() == 0 || WITH_MODIFIER.contains(&self.opcode);
        let is_object_command = self.opcode > Opcode::SET_DRIVER_VERSION;
        require!(plain || is_object_command, BadOperation, "op_mod is {}", header.op_mod());
        check_reserved(info.request, self.input)
    }
}

pub(super) fn check_reserved(layout: &Description, bytes: &[u8]) -> Outcome {
    layout.first_undeclared_bit(bytes).map_or(Ok(()), |bit| {
        let reason = format!("reserved bit {bit:#x} of {} is set", layout.name);
        Err(Refusal::new(Status::BadParameter, reason))
    })
}

/// One line: the command, the fields of its request that are not zero, and how it ended.
impl fmt::Display for CommandRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let opcode = Opcode(self.opcode);
        write!(f, "{opcode} in {} out {}", self.input.len(), self.output.len())?;
        let fields = |f: &mut fmt::Formatter<'_>, layout: &Description, bytes| {
            let leaves = layout.leaves().into_iter().filter(|leaf| leaf.path != "opcode");
            let mut shown = leaves.filter_map(|leaf| Some((leaf.show(bytes)?, leaf.path)));
            shown.try_for_each(|(value, path)| write!(f, " {path}={value}"))
        };
        if let Some(info) = opcode.info() {
            fields(f, info.request, &self.input)?;
        }
        match (&self.refusal, opcode.info()) {
            (Some(refusal), _) => write!(f, " -> FAILED: {refusal}"),
            (None, Some(info)) => {
                f.write_str(" -> ok")?;
                fields(f, info.reply, &self.output)
            }
            (None, None) => Ok(()),
        }
    }
}
