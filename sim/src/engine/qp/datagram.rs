//! Unreliable datagrams: UD, QP0 and QP1.

use ferrib_hca::mlx5::layout::segments::{
    AddressVector, GRH_ROOM, control, cqe_kind, opcode, syndrome,
};
use ferrib_wire::packet::{Deth, ImmDt, Ip, Ipv4, Operation, Route};
use ferrib_wire::{Gid, PKey, Psn, QKey, Qpn};

use super::requester::Sent;
use super::send_queue::SendWqe;
use super::{Kind, Qp};
use crate::engine::Context;
use crate::engine::ingress::Incoming;
use crate::engine::path::{Address, Path};
use crate::engine::sg_list::Failure;
use crate::engine::span::Sink;
use crate::fabric::Link;

/// A WQE's Q_Key with this bit set stands for the QP's own.
const OWN_QKEY: u32 = 1 << 31;
/// What precedes an IPv4 header in a receive buffer, where hardware leaves garbage.
const GARBAGE: u8 = 0xee;

impl Qp {
    #[inline(never)]
    pub(super) fn send_datagram(
        &mut self,
        cx: &mut Context,
        link: &mut Link,
        work: &SendWqe,
    ) -> Sent {
        let vector: AddressVector = self.segment(cx, work, 1)?;
        if work.len > self.mtu().min(cx.port.mtu.bytes() as u32) {
            return Err(syndrome::LOCAL_LENGTH);
        }
        let path = self.datagram_path(cx, &vector).map_err(|mistake| {
            self.verdicts(cx)
                .refused(format!("QP {:#x}: bad address vector: {mistake}", self.number));
            syndrome::LOCAL_OPERATION
        })?;
        if !self.put_datagram(cx, link, work, &vector, &path)? {
            return Ok(false);
        }
        // The switch never returns a multicast to its sender.
        if vector.qpn() == Qpn::MULTICAST && cx.shared.groups.contains_key(&Gid(vector.gid)) {
            self.put_datagram(cx, link, work, &vector, &path.looped_back())?;
        }
        Ok(true)
    }

    fn datagram_path(&self, cx: &Context, vector: &AddressVector) -> Result<Path, &'static str> {
        if !vector.is_extended() {
            return Err("bit 31 of its QPN, which marks the 48-byte form, is clear");
        }
        if self.kind == Kind::Gsi && cx.shared.qp1_only_receives {
            cx.verdicts.unproven("QP1 sends, although set_deth_sqpn is offered");
        }
        cx.check_grh(vector.has_grh() || vector.forces_loopback(), self.context.dbr_addr());
        let path = Path::new(&Address::of_datagram(vector, cx.port.ethernet), cx.port)?;
        Ok(if self.kind == Kind::Smi { path.for_smps() } else { path })
    }

    fn put_datagram(
        &mut self,
        cx: &mut Context,
        link: &mut Link,
        work: &SendWqe,
        vector: &AddressVector,
        path: &Path,
    ) -> Sent {
        let has_immediate = work.opcode == opcode::SEND_IMMEDIATE;
        let operation =
            if has_immediate { Operation::SendOnlyImmediate } else { Operation::SendOnly };
        let mut bth = self.bth(cx.port, operation, Psn::new(self.requester.next));
        bth.set_dest_qp(vector.qpn());
        bth.set_solicited(work.flags & control::SOLICITED != 0);
        if self.kind == Kind::Smi {
            bth.set_pkey(PKey::DEFAULT);
        }
        let qkey = Some(vector.qkey.get()).filter(|qkey| qkey & OWN_QKEY == 0);
        let qkey = qkey.map_or(self.qkey(), QKey::new);
        let len = Deth::LEN + usize::from(has_immediate) * ImmDt::LEN + work.len as usize;
        let Some(mut packet) = path.begin(link, cx.port, bth, len) else { return Ok(false) };
        packet.put(Deth::default().with_qkey(qkey).with_source_qp(self.number_on_wire()));
        if has_immediate {
            packet.put(ImmDt::default().with_value(work.immediate));
        }
        work.list.gather(self.send_scope(cx)?, 0, packet.payload())?;
        packet.send_copied(&mut cx.shared.keys.outbound);
        Ok(true)
    }

    fn qkey(&self) -> QKey {
        if self.kind == Kind::Gsi { QKey::GSI } else { QKey::new(self.context.q_key()) }
    }

    fn number_on_wire(&self) -> Qpn {
        match (self.kind, self.context.deth_sqpn()) {
            (Kind::Smi, _) => Qpn::SMI,
            (Kind::Gsi, _) => Qpn::GSI,
            (_, 0) => Qpn::new(self.number),
            (_, alias) => Qpn::new(alias),
        }
    }

    /// Receives a datagram, or drops it. Returns `None` if no receive was posted, or if its
    /// headers are cut short.
    #[inline(never)]
    pub(in crate::engine) fn take_datagram(
        &mut self,
        cx: &mut Context,
        mut packet: Incoming,
    ) -> Option<()> {
        let deth: Deth = packet.body.take()?;
        let immediate = packet.operation.has_immediate();
        let word = if immediate {
            packet.body.take::<ImmDt>()?.value()
        } else if self.kind == Kind::Gsi {
            packet.bth.pkey().get().into()
        } else {
            // Linux reads a P_Key only from the CQEs of QP1.
            0
        };
        if self.kind != Kind::Smi && deth.qkey() != self.qkey() {
            cx.port.counters.qkey_violations += 1;
            return Some(());
        }
        let own = deth.source_qp() == self.number_on_wire() && packet.is_from(cx.port);
        let blocked = own && self.context.block_lb_mc() && packet.bth.dest_qp() == Qpn::MULTICAST;
        if blocked || packet.body.len() > self.mtu() as usize {
            return Some(());
        }
        let receive = self.take_receive(cx)?;
        let mut fill = || -> Result<(), Failure> {
            self.fill_receive(cx, receive, GRH_ROOM as u32, packet.body)?;
            let Some(header) = network_header(packet.origin.route()) else { return Ok(()) };
            self.fill_receive(cx, receive, 0, header[..].into())
        };
        if let Err(failure) = fill() {
            self.fail_receive(cx, receive, failure);
            self.fail(cx);
            return Some(());
        }
        let mut cqe = self.cqe(receive.counter, 0);
        cqe.len = ((GRH_ROOM + packet.body.len()) as u32).into();
        cqe.immediate = word.into();
        packet.write_source(&mut cqe, cx.port, deth.source_qp());
        let kind = if immediate { cqe_kind::RECEIVE_IMMEDIATE } else { cqe_kind::RECEIVE };
        self.complete_receive(cx, cqe, None, kind, packet.bth.solicited());
        Some(())
    }
}

/// What goes in the first 40 bytes of a receive buffer, if anything.
fn network_header(route: Route) -> Option<[u8; GRH_ROOM]> {
    let mut room = [GARBAGE; GRH_ROOM];
    match route {
        Route::InfiniBand { grh, .. } => Sink::from(&mut room[..]).put(grh?),
        Route::RoceV1 { grh, .. } | Route::RoceV2 { ip: Ip::V6(grh), .. } => {
            Sink::from(&mut room[..]).put(grh);
        }
        Route::RoceV2 { ip: Ip::V4(ip), .. } => {
            Sink::from(&mut room[GRH_ROOM - Ipv4::LEN..]).put(ip)
        }
    }
    Some(room)
}
