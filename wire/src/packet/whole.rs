//! A whole packet, from its first header to the end of its padding.

use zerocopy::{FromBytes, IntoBytes};

use super::route::emit_optional;
use super::{Aeth, AtomicAckEth, AtomicEth, Bth, Deth, Ieth, ImmDt, Reth, XrcEth};
use super::{LinkLayer, Opcode, Operation, PacketError, Route, Transport, take};

/// The headers between the BTH and the payload, in the order in which they come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Extensions {
    /// In datagrams.
    pub deth: Option<Deth>,
    /// In XRC requests.
    pub xrc: Option<XrcEth>,
    /// In RDMA requests.
    pub reth: Option<Reth>,
    /// In atomic requests.
    pub atomic: Option<AtomicEth>,
    /// In responses.
    pub aeth: Option<Aeth>,
    /// In atomic responses.
    pub atomic_ack: Option<AtomicAckEth>,
    /// In operations with immediate data.
    pub immediate: Option<ImmDt>,
    /// In sends with invalidate.
    pub ieth: Option<Ieth>,
}

impl Extensions {
    fn parse(opcode: Opcode, bytes: &mut &[u8]) -> Result<Self, PacketError> {
        fn take_if<T: FromBytes>(
            present: bool,
            bytes: &mut &[u8],
            name: &'static str,
        ) -> Result<Option<T>, PacketError> {
            present.then(|| take(bytes, name)).transpose()
        }

        let Some(operation) = opcode.operation() else { return Ok(Self::default()) };
        Ok(Self {
            deth: take_if(opcode.transport() == Some(Transport::Ud), bytes, "DETH")?,
            xrc: take_if(
                opcode.transport() == Some(Transport::Xrc) && !operation.is_response(),
                bytes,
                "XRCETH",
            )?,
            reth: take_if(operation.has_reth(), bytes, "RETH")?,
            atomic: take_if(operation.has_atomic_eth(), bytes, "AtomicETH")?,
            aeth: take_if(operation.has_aeth(), bytes, "AETH")?,
            atomic_ack: take_if(operation == Operation::AtomicAcknowledge, bytes, "AtomicAckETH")?,
            immediate: take_if(operation.has_immediate(), bytes, "immediate data")?,
            ieth: take_if(operation.has_ieth(), bytes, "IETH")?,
        })
    }

    fn emit(&self, out: &mut Vec<u8>) {
        emit_optional(&self.deth, out);
        emit_optional(&self.xrc, out);
        emit_optional(&self.reth, out);
        emit_optional(&self.atomic, out);
        emit_optional(&self.aeth, out);
        emit_optional(&self.atomic_ack, out);
        emit_optional(&self.immediate, out);
        emit_optional(&self.ieth, out);
    }
}

/// A packet without its CRCs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet<'a> {
    /// The headers before the BTH.
    pub route: Route,
    /// The base transport header.
    pub bth: Bth,
    /// The headers after it. With an opcode that ferrib does not know, they count as payload.
    pub extensions: Extensions,
    /// The payload, without padding.
    pub payload: &'a [u8],
    /// Senders need not zero their padding, and the ICRC covers it.
    padding: [u8; 3],
}

impl<'a> Packet<'a> {
    /// A packet with no extension headers yet.
    pub fn new(route: Route, bth: Bth, payload: &'a [u8]) -> Self {
        Self { route, bth, extensions: Extensions::default(), payload, padding: [0; 3] }
    }

    /// A UD SEND, such as carries a MAD. Sets the opcode.
    pub fn datagram(route: Route, bth: Bth, deth: Deth, payload: &'a [u8]) -> Self {
        let mut packet = Self::new(route, bth.with_opcode(Opcode::UD_SEND), payload);
        packet.extensions.deth = Some(deth);
        packet
    }

    /// Parses a packet. The CRCs, and anything else past the padding, may be there or not, and
    /// are not looked at. Never panics.
    pub fn parse(layer: LinkLayer, bytes: &'a [u8]) -> Result<Self, PacketError> {
        let (route, rest) = Route::parse(layer, bytes)?;
        let mut rest =
            rest.get(..route.transport_len()?).ok_or(PacketError::Truncated("payload"))?;
        let bth: Bth = take(&mut rest, "BTH")?;
        let extensions = Extensions::parse(bth.opcode(), &mut rest)?;
        let len = rest.len().checked_sub(bth.pad().into());
        let (payload, pad) = rest.split_at(len.ok_or(PacketError::Truncated("padding"))?);
        let mut padding = [0; 3];
        padding[..pad.len()].copy_from_slice(pad);
        Ok(Self { route, bth, extensions, payload, padding })
    }

    /// The packet's bytes, ready for [`seal`](super::seal). The pad count, and the fields that
    /// [`Route::completed`] names, are filled in.
    pub fn to_vec(&self) -> Vec<u8> {
        let pad = Bth::pad_for(self.payload.len());
        let mut transport = self.bth.with_pad(pad).as_bytes().to_vec();
        self.extensions.emit(&mut transport);
        let len = transport.len() + self.payload.len() + usize::from(pad);

        let mut out = Vec::with_capacity(size_of::<Route>() + len);
        self.route.completed(len).emit(&mut out);
        out.extend_from_slice(&transport);
        out.extend_from_slice(self.payload);
        out.extend_from_slice(&self.padding[..pad.into()]);
        out
    }
}
