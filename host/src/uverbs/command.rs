//! The framing of a command: its headers, its common part and the adapter's own, and its response.

use ferrib_wire::internal::padded;
use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::abi::{self, ExtendedHeader, Extension, Header};
use crate::Result;
use crate::call::Call;

/// The parts of a command and of its response that only the adapter's driver understands.
pub struct DriverData<'a> {
    pub request: &'a [u8],
    pub response: Vec<u8>,
}

/// What a program has written.
pub struct Command<'a> {
    call: &'a Call<'a>,
    header: Header,
    body: &'a [u8],
}

impl<'a> Command<'a> {
    pub fn parse(call: &'a Call<'a>, bytes: &'a [u8]) -> Result<Self> {
        let (header, body) = Header::read_from_prefix(bytes).or(Err(Errno::INVAL))?;
        if header.command & !(abi::command::EXTENDED | 0xff) != 0 {
            return Err(Errno::INVAL);
        }
        Ok(Self { call, header, body })
    }

    pub fn code(&self) -> u32 {
        self.header.command
    }

    /// Runs a command whose common parts have the sizes of their types. With `()` it has no response.
    pub fn run<Request, Response>(
        &self,
        work: impl FnOnce(Request, &mut DriverData<'_>) -> Result<Response>,
    ) -> Result<()>
    where
        Request: FromBytes,
        Response: IntoBytes + Immutable,
    {
        if usize::from(self.header.in_words) * 4 != size_of::<Header>() + self.body.len() {
            return Err(Errno::INVAL);
        }
        let (address, rest) = match size_of::<Response>() {
            0 => (0, self.body),
            _ => u64::read_from_prefix(self.body).or(Err(Errno::NOSPC))?,
        };
        let (request, rest) = Request::read_from_prefix(rest).or(Err(Errno::NOSPC))?;
        let room = usize::from(self.header.out_words) * 4;
        if room < size_of::<Response>() {
            return Err(Errno::NOSPC);
        }
        let mut driver = DriverData { request: rest, response: Vec::new() };
        let mut response = [work(request, &mut driver)?.as_bytes(), &driver.response].concat();
        response.truncate(room);
        self.call.store(address, &response)
    }

    /// Runs a command whose header gives the sizes. It must be no shorter than `least` bytes.
    ///
    /// Its response is the first value that `work` returns, an [`Extension`], and the second.
    pub fn run_extended<Request, Base, Extra>(
        &self,
        least: usize,
        work: impl FnOnce(Request, &mut DriverData<'_>) -> Result<(Base, Extra)>,
    ) -> Result<()>
    where
        Request: FromBytes + IntoBytes,
        Base: IntoBytes + Immutable,
        Extra: IntoBytes + Immutable,
    {
        let (header, body) = ExtendedHeader::read_from_prefix(self.body).or(Err(Errno::INVAL))?;
        let [len, driver_len, room, driver_room] = [
            self.header.in_words,
            header.provider_in_words,
            self.header.out_words,
            header.provider_out_words,
        ]
        .map(|words| usize::from(words) * 8);
        let has_room = room + driver_room > 0;
        if len + driver_len != body.len()
            || header.reserved != 0
            || has_room != (header.response != 0)
        {
            return Err(Errno::INVAL);
        }
        let known = size_of::<Base>() + size_of::<Extension>();
        if len < least || (has_room && room < known) {
            return Err(Errno::NOSPC);
        }
        let (request, rest) = body.split_at(len);
        if request.iter().skip(size_of::<Request>()).any(|&byte| byte != 0) {
            return Err(Errno::OPNOTSUPP);
        }

        let mut driver = DriverData { request: rest, response: Vec::new() };
        let (base, extra) = work(padded(request), &mut driver)?;
        let response_length = room.min(known + size_of::<Extra>()) as u32;
        let extension = Extension { comp_mask: 0, response_length };
        let mut response = [base.as_bytes(), extension.as_bytes(), extra.as_bytes()].concat();
        response.resize(room, 0);
        response.extend(driver.response.iter().take(driver_room));
        self.call.store(header.response, &response)
    }
}
