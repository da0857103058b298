//! Parses a command, and finds the ID and the function that it is for.

use ferrib_verbs::lock;
use ferrib_wire::internal::padded;
use ferrib_wire::mad::sa::JoinState;
use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::abi::command::*;
use super::abi::{self, Header, Order, Query, space};
use super::address::Address;
use super::ids::Ids;
use super::multicast::{Join, broadcast_group};
use super::{File, inode};
use crate::Result;
use crate::call::Call;
use crate::protocol::MAX_DATA;

/// What older libraries lack at the end of an event, and of the answer to a query.
const NEWER_IN_EVENT: usize = 12;
const NEWER_IN_ANSWER: usize = 8;

/// What a program has written.
pub struct Command<'a> {
    call: &'a Call<'a>,
    code: u32,
    body: &'a [u8],
    room: usize,
}

impl<'a> Command<'a> {
    pub fn parse(call: &'a Call<'a>, bytes: &'a [u8]) -> Result<Self> {
        let (header, rest) = Header::read_from_prefix(bytes).or(Err(Errno::INVAL))?;
        let body = rest.get(..header.in_len.into()).ok_or(Errno::INVAL)?;
        Ok(Self { call, code: header.command, body, room: header.out_len.into() })
    }

    fn whole<Request: FromBytes>(&self) -> Result<Request> {
        Ok(Request::read_from_prefix(self.body).or(Err(Errno::INVAL))?.0)
    }

    /// Stores what `work` returns, of which the last `optional` bytes need not fit.
    fn respond<Response: IntoBytes + Immutable>(
        &self,
        address: u64,
        optional: usize,
        work: impl FnOnce() -> Result<Response>,
    ) -> Result<()> {
        if self.room + optional < size_of::<Response>() {
            return Err(Errno::NOSPC);
        }
        self.call.store(address, &work()?.as_bytes()[..self.room.min(size_of::<Response>())])
    }
}

impl File {
    /// Works on one of this file's IDs. Nothing in `work` may wait for the program.
    fn with<T>(&self, handle: u32, work: impl FnOnce(&mut Ids, u32) -> Result<T>) -> Result<T> {
        let mut ids = lock(&self.manager.ids);
        let handle = ids.find(self.channel, handle)?;
        work(&mut ids, handle)
    }

    pub(super) fn execute(&self, command: &Command<'_>) -> Result<()> {
        let ids = || lock(&self.manager.ids);
        let Query { response, id, argument } = padded(command.body);
        let order: Order = padded(command.body);
        match command.code {
            CREATE_ID => {
                let request: abi::CreateId = command.whole()?;
                command.respond(request.response, 0, || ids().create(self.channel, request))
            }
            DESTROY_ID => {
                command.respond(response, 0, || self.with(id, |it, id| Ok(it.destroy(id))))
            }
            MIGRATE_ID => command.respond(response, 0, || self.migrate(command.call, id, argument)),
            GET_EVENT => {
                command.respond(response, NEWER_IN_EVENT, || ids().next_event(self.channel))
            }
            SET_OPTION => self.set_option(command.call, command.whole()?),
            BIND_IP => {
                let abi::BindIp { address, id, .. } = command.whole()?;
                self.with(id, |it, id| it.bind(id, Address::parse(&address)?))
            }
            BIND => {
                let abi::Bind { id, size, reserved: 0, address } = command.whole()? else {
                    return Err(Errno::INVAL);
                };
                self.with(id, |it, id| it.bind(id, Address::parse_sized(&address, size)?))
            }
            LISTEN => self.with(order.id, |it, id| it.listen(id, order.argument)),
            RESOLVE_IP => {
                let abi::ResolveIp { source, destination, id, .. } = command.whole()?;
                let source = Address::parse(&source)?;
                self.with(id, |it, id| {
                    it.resolve_address(id, source, Address::parse(&destination)?)
                })
            }
            RESOLVE_ADDR => self.resolve_address(command.whole()?),
            RESOLVE_ROUTE => self.with(order.id, |it, id| it.resolve_route(id, order.argument)),
            QUERY_ROUTE => command
                .respond(response, NEWER_IN_ANSWER, || self.with(id, |it, id| it.query_route(id))),
            QUERY => self.query(command, Query { response, id, argument }),
            INIT_QP_ATTR => command.respond(response, 0, || {
                self.learn_qkey(id)?;
                self.with(id, |it, id| it.qp_attributes(id, argument))
            }),
            CONNECT => {
                let request: abi::Connect = command.whole()?;
                self.with(request.id, |it, id| it.connect(id, &request.param))
            }
            ACCEPT => {
                let request: abi::Accept = command.whole()?;
                self.learn_qkey(request.id)?;
                self.with(request.id, |it, id| it.accept(id, &request))
            }
            REJECT => self.with(order.id, |it, id| it.reject(id, &command.whole()?)),
            DISCONNECT => self.with(order.id, Ids::disconnect),
            NOTIFY => self.with(order.id, |it, id| it.notify(id, order.argument)),
            JOIN_IP_MCAST => {
                let abi::JoinIp { response, uid, address, id } = command.whole()?;
                command.respond(response, 0, || self.join(id, uid, Address::parse(&address)?, 0))
            }
            JOIN_MCAST => {
                let abi::Join { response, uid, id, size, flags, address } = command.whole()?;
                let group = Address::parse_sized(&address, size)?;
                command.respond(response, 0, || self.join(id, uid, group, flags))
            }
            LEAVE_MCAST => command.respond(response, 0, || ids().leave(self.channel, id)),
            GET_OPTION => Err(Errno::NOSYS),
            _ => Err(Errno::INVAL),
        }
    }

    fn resolve_address(&self, request: abi::ResolveAddress) -> Result<()> {
        let source = match request.source_size {
            0 => Address::None,
            size => Address::parse_sized(&request.source, size)?,
        };
        let destination = Address::parse_sized(&request.destination, request.destination_size)?;
        if request.reserved != 0 {
            return Err(Errno::INVAL);
        }
        self.with(request.id, |it, id| it.resolve_address(id, source, destination))
    }

    fn query(&self, command: &Command<'_>, Query { response, id, argument }: Query) -> Result<()> {
        const ADDRESS: u32 = 0;
        const PATHS: u32 = 1;
        const GIDS: u32 = 2;
        match argument {
            ADDRESS => command.respond(response, NEWER_IN_ANSWER, || {
                self.with(id, |it, id| Ok(it.query_address(id)))
            }),
            GIDS => command
                .respond(response, NEWER_IN_ANSWER, || self.with(id, |it, id| it.query_gids(id))),
            PATHS => {
                let paths = self.with(id, |it, id| it.query_paths(id, command.room))?;
                let paths = Some(paths).filter(|paths| paths.len() <= command.room);
                command.call.store(response, &paths.ok_or(Errno::NOSPC)?)
            }
            _ => Err(Errno::NOSYS),
        }
    }

    fn set_option(&self, call: &Call<'_>, request: abi::SetOption) -> Result<()> {
        const OF_ID: u32 = 0;
        const OF_INFINIBAND: u32 = 1;
        const PATH: u32 = 1;
        let mut buffer = [0; MAX_DATA];
        let value = buffer.get_mut(..request.len as usize).ok_or(Errno::INVAL)?;
        call.load(request.value, value)?;
        self.with(request.id, |it, id| match (request.level, request.name) {
            (OF_ID, name) => it[id].set_option(name, value),
            (OF_INFINIBAND, PATH) => it.set_path(id, value),
            _ => Err(Errno::NOSYS),
        })
    }

    /// Takes over an ID from the file that the program calls `descriptor`.
    fn migrate(&self, call: &Call<'_>, handle: u32, descriptor: u32) -> Result<u32> {
        let programs_end = call.borrow_file(descriptor as i32).or(Err(Errno::NOENT))?;
        let inode = inode(&programs_end)?;
        let mut ids = lock(&self.manager.ids);
        let (old, _) = ids.channels.iter().find(|(_, it)| it.inode == inode).ok_or(Errno::INVAL)?;
        let handle = ids.find(old, handle)?;
        let events_read = ids.migrate(handle, self.channel);
        ids.channels[old].take_token(&programs_end);
        Ok(events_read)
    }

    fn join(&self, handle: u32, uid: u64, group: Address, flags: u16) -> Result<u32> {
        let state = match (flags, group) {
            (2.., _) | (_, Address::None) => return Err(Errno::INVAL),
            (0, _) => JoinState::FULL,
            (1, _) => JoinState::SEND_ONLY_FULL,
        };
        self.learn_qkey(handle)?;
        let pkey = self.with(handle, |it, id| Ok(it[id].pkey()))?;
        let join = Join { uid, group, state, broadcast: broadcast_group(&self.manager.port, pkey) };
        self.with(handle, |it, id| it.join(id, &join, &self.manager.jobs))
    }

    /// An ID in IPoIB's port space has the Q_Key of the broadcast group.
    fn learn_qkey(&self, handle: u32) -> Result<()> {
        let (pkey, is_needed) = self.with(handle, |it, id| {
            Ok((it[id].pkey(), it[id].space == space::IPOIB && it[id].qkey.is_none()))
        })?;
        if !is_needed {
            return Ok(());
        }
        let qkey = Some(broadcast_group(&self.manager.port, pkey).qkey());
        self.with(handle, |it, id| {
            it[id].qkey = qkey.filter(|qkey| qkey.get() != 0);
            Ok(())
        })
    }
}
