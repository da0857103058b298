//! The program's own memory, registered in place.

use std::cell::UnsafeCell;
use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;

use ferrib_hca::dma::Rights;

use super::{Registration, Usage};
use crate::{Access, Buffer, Error, ProtectionDomain, Result, SharedBuffer, SharedRegion};

/// Holds a `Vec`, a boxed slice, a memory map or any other owner of bytes while they are
/// registered, and gives it back once their keys are dead. Nothing is copied.
///
/// ```
/// # use ferrib_verbs::*;
/// fn serve(pd: &ProtectionDomain, weights: Vec<u8>) -> Result<Vec<u8>> {
///     let mut memory = UserMemory::new(weights);
///     let bytes = pd.shared_buffer_in(&mut memory, Access::REMOTE_READ)?;
///     println!("peers read {:?}, and so can we: {}", bytes.remote(), bytes[0]);
///     drop(bytes);
///     Ok(memory.into_inner().expect("nothing else has it"))
/// }
/// ```
///
/// It may be dropped first: the owner is then dropped with its last registration, on any thread and
/// in any call that ends one, even a poll. The bytes cannot be borrowed, since a registration that
/// was forgotten would outlive the borrow:
///
/// ```compile_fail,E0521
/// # use ferrib_verbs::*;
/// fn register(pd: &ProtectionDomain, bytes: &mut [u8]) {
///     std::mem::forget(pd.buffer_in(&mut UserMemory::new(bytes)));
/// }
/// ```
///
/// What is read-only can be registered only for reading:
///
/// ```compile_fail,E0277
/// # use ferrib_verbs::*;
/// fn register(pd: &ProtectionDomain, bytes: &'static [u8]) {
///     let _ = pd.shared_region_in(&mut UserMemory::new(bytes), Access::REMOTE_WRITE);
/// }
/// ```
pub struct UserMemory<T> {
    /// Each mapping of the bytes has a clone, until the device can no longer reach them.
    owner: Arc<Owner<T>>,
    /// Whether the latest registration was for writing. If any is left, it is then that one.
    was_written: bool,
}

/// It does not move while it is shared, so the bytes may lie inside it.
struct Owner<T>(UnsafeCell<T>);

// SAFETY: only the `UserMemory` reaches the `T`, and only by `&mut self` or by value. The other
// holders may drop it, for which it is `Send`.
unsafe impl<T: Send> Sync for Owner<T> {}

impl<T: Send + 'static> UserMemory<T> {
    /// Takes `owner` over. Nothing is registered yet.
    pub fn new(owner: T) -> Self {
        Self { owner: Arc::new(Owner(UnsafeCell::new(owner))), was_written: false }
    }

    /// The owner, unless it is registered.
    pub fn get_mut(&mut self) -> Option<&mut T> {
        Arc::get_mut(&mut self.owner).map(|owner| owner.0.get_mut())
    }

    /// Gives the owner back.
    ///
    /// # Errors
    ///
    /// While it is registered: drop its buffers, regions and spans, and end their requests.
    pub fn into_inner(self) -> Result<T, Self> {
        let Self { owner, was_written } = self;
        Arc::try_unwrap(owner)
            .map(|it| it.0.into_inner())
            .map_err(|owner| Self { owner, was_written })
    }

    fn for_writing(&mut self, pd: &ProtectionDomain, usage: Usage) -> Result<Registration>
    where
        T: AsMut<[u8]>,
    {
        if self.get_mut().is_none() {
            return Err(refusal(
                "it is registered already, and memory that is written has one registration",
            ));
        }
        self.was_written = true;
        // SAFETY: no other borrow is left, as just seen. This one lasts while the owner is shared,
        // since all that reaches it first checks that it is not, or that it is only read.
        unsafe {
            let bytes = NonNull::from((*self.owner.0.get()).as_mut());
            self.register(pd, bytes, Rights::ReadWrite, usage)
        }
    }

    fn for_reading(&mut self, pd: &ProtectionDomain, usage: Usage) -> Result<Registration>
    where
        T: AsRef<[u8]>,
    {
        if self.was_written && self.get_mut().is_none() {
            return Err(refusal("it is registered for writing"));
        }
        self.was_written = false;
        // SAFETY: all other borrows are shared ones, as just seen. This one lasts as in `for_writing`.
        unsafe {
            let bytes = NonNull::from((*self.owner.0.get()).as_ref());
            self.register(pd, bytes, Rights::Read, usage)
        }
    }

    /// # Safety
    ///
    /// `bytes` must allow what `rights` do for as long as the owner is shared.
    unsafe fn register(
        &self,
        pd: &ProtectionDomain,
        bytes: NonNull<[u8]>,
        rights: Rights,
        usage: Usage,
    ) -> Result<Registration> {
        if bytes.is_empty() {
            return Err(refusal("it has no bytes; a `Vec` counts by its length, not its capacity"));
        }
        let dma = pd.device().provider().dma();
        // SAFETY: the mapping shares the owner.
        let mapped =
            unsafe { dma.map_owned(bytes.cast(), bytes.len(), rights, self.owner.clone()) };
        Registration::over(pd, mapped?, usage)
    }
}

fn refusal(problem: &str) -> Error {
    Error::invalid(problem).during("registering the program's memory")
}

impl<T> fmt::Debug for UserMemory<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "UserMemory({} registrations)", Arc::strong_count(&self.owner) - 1)
    }
}

/// The program's own memory. After an error it is as it was.
impl ProtectionDomain {
    /// Registers `memory` as a buffer, which no peer can reach.
    ///
    /// More than [`Buffer::MAX_CAPACITY`] bytes come as a [chain](Buffer::unchain) of 1 GiB each.
    pub fn buffer_in<T>(&self, memory: &mut UserMemory<T>) -> Result<Buffer>
    where
        T: AsMut<[u8]> + Send + 'static,
    {
        Ok(Buffer::whole(memory.for_writing(self, Usage::BUFFER)?))
    }

    /// Registers `memory` to be read: by the program, by its requests, and with
    /// [`Access::REMOTE_READ`] by peers. It may be so registered with several domains at once.
    pub fn shared_buffer_in<T>(
        &self,
        memory: &mut UserMemory<T>,
        access: Access,
    ) -> Result<SharedBuffer>
    where
        T: AsRef<[u8]> + Send + 'static,
    {
        if !Access::REMOTE_READ.contains(access) {
            return Err(refusal(
                "a shared buffer is read-only; to let peers write, make it a shared region",
            ));
        }
        let registration = memory.for_reading(self, Usage::shared_buffer(access))?;
        // SAFETY: the bytes are under a shared borrow, and the key admits no write.
        Ok(unsafe { SharedBuffer::whole(registration, !access.is_empty()) })
    }

    /// Registers `memory` as a region that peers may use with `access` for as long as it lives.
    pub fn shared_region_in<T>(
        &self,
        memory: &mut UserMemory<T>,
        access: Access,
    ) -> Result<SharedRegion>
    where
        T: AsMut<[u8]> + Send + 'static,
    {
        Ok(SharedRegion::whole(memory.for_writing(self, Usage::shared_region(access))?))
    }
}
