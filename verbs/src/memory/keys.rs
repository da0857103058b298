//! Keys that live for one I/O.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crossbeam_queue::ArrayQueue;
use ferrib_hca::provider::{KEY_VALUES, Key, next_key_value};

use super::{KeyClock, KeyEpoch};
use crate::completion::Extra;
use crate::qp::QpCore;
use crate::{Buffer, Completion, Error, ProtectionDomain, RemoteBuffer, Result, lock};

/// A key begins an epoch, its mark, after each run of this many uses.
const USES_PER_MARK: u32 = KEY_VALUES / 4;

/// Keys with which QPs of one domain [expose](crate::QueuePair::expose) buffers.
///
/// A key comes back when it has been invalidated. It has only 256 values, so the pool hands out
/// the one that has rested longest: more keys mean longer until a stale value works again. Clones
/// share the keys.
#[derive(Clone)]
pub struct KeyPool(Arc<FreeKeys>);

struct FreeKeys {
    free: ArrayQueue<Box<PooledKey>>,
    /// Keys that were destroyed, and are made again when needed.
    missing: AtomicUsize,
    pd: ProtectionDomain,
}

/// One key, free or in use.
///
/// A key returns to its pool only if its last binding has run. So the device has then forgotten
/// every earlier value, and a peer can invalidate none of them.
struct PooledKey {
    hardware: Option<Box<dyn Key>>,
    history: KeyHistory,
    exposure: Option<Exposure>,
    pd: ProtectionDomain,
}

/// The uses of one index of the device. Peers, and completions, may still name any of them.
#[derive(Clone, Copy, Default)]
pub(crate) struct KeyHistory {
    /// The latest value.
    value: u32,
    /// It wraps.
    uses: u32,
    /// The last three marks. Since the oldest, only the latest use has had `value`.
    marks: [KeyEpoch; 3],
}

impl KeyHistory {
    #[inline]
    fn advance(&mut self, clock: &KeyClock) {
        self.value = next_key_value(self.value);
        self.uses = self.uses.wrapping_add(1);
        if self.uses.is_multiple_of(USES_PER_MARK) {
            self.marks = [self.marks[1], self.marks[2], clock.tick()];
        }
    }
}

struct Exposure {
    remote: RemoteBuffer,
    buffer: Buffer,
    qp: Arc<QpCore>,
    /// The request that binds the key, in the QP's send queue.
    position: u32,
    /// How often the QP had been reset by then.
    resets: u32,
    pool: Arc<FreeKeys>,
}

impl KeyPool {
    pub(crate) fn new(pd: &ProtectionDomain, count: usize) -> Result<Self> {
        let most = pd.device().attributes().max_keys as usize;
        if !(1..=most).contains(&count) {
            let problem = format_args!("it holds 1 to {most} keys, not {count}");
            return Err(Error::invalid(problem).during("creating a key pool"));
        }
        let pool = FreeKeys { free: ArrayQueue::new(count), missing: 0.into(), pd: pd.clone() };
        for _ in 0..count {
            pool.put(pool.make()?);
        }
        Ok(Self(Arc::new(pool)))
    }

    /// How many more buffers can be exposed now.
    pub fn available(&self) -> usize {
        self.0.free.len() + self.0.missing.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn pd(&self) -> &ProtectionDomain {
        &self.0.pd
    }

    /// Gives `buffer` a key, which request `position` of `qp` must go on to bind.
    #[inline]
    pub(crate) fn assign(
        &self,
        buffer: Buffer,
        qp: &Arc<QpCore>,
        position: u32,
    ) -> Result<Exposed, Buffer> {
        let Some(mut key) = self.0.free.pop().or_else(|| self.0.replace()) else {
            return Err(buffer);
        };
        key.history.advance(self.0.pd.device().key_clock());
        let qp = Arc::clone(qp);
        let pool = Arc::clone(&self.0);
        let contents = buffer.contents_sge();
        let remote = RemoteBuffer::new(contents.address, key.history.value, contents.len.into());
        let resets = qp.resets();
        key.exposure = Some(Exposure { remote, buffer, qp, position, resets, pool });
        Ok(Exposed(key))
    }
}

impl FreeKeys {
    fn make(&self) -> Result<Box<PooledKey>> {
        let key = self.pd.device().provider().create_unbound_key(self.pd.hardware())?;
        let fresh = KeyHistory { value: key.value(), ..KeyHistory::default() };
        let history = lock(self.pd.dead_keys()).remove(&key.index()).unwrap_or(fresh);
        Ok(Box::new(PooledKey {
            hardware: Some(key),
            history,
            exposure: None,
            pd: self.pd.clone(),
        }))
    }

    #[inline]
    fn put(&self, key: Box<PooledKey>) {
        // The queue has a place for every key of the pool.
        _ = self.free.push(key);
    }

    #[cold]
    fn replace(&self) -> Option<Box<PooledKey>> {
        self.missing
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |n| n.checked_sub(1))
            .ok()?;
        let made = self.make().inspect_err(|error| {
            tracing::warn!("a revoked key cannot be replaced: {error}");
            self.missing.fetch_add(1, Ordering::Relaxed);
        });
        made.ok()
    }
}

impl fmt::Debug for KeyPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KeyPool({} of {} keys)", self.available(), self.0.free.capacity())
    }
}

/// A buffer that peers can reach, and the program cannot, until its key is dead.
///
/// A peer's word that it is done proves nothing. The buffer comes back in three ways:
///
/// - in the completion of [`post_invalidate`](crate::QueuePair::post_invalidate), which is fast;
/// - from [`reclaim`](Self::reclaim), after the peer's send has invalidated the key;
/// - from [`revoke`](Self::revoke), which takes a firmware command but needs no working QP.
///
/// Dropping it revokes the key, then drops the buffer.
///
/// ```compile_fail,E0382
/// # use ferrib_verbs::*;
/// fn peek(qp: &mut QueuePair, keys: &KeyPool, buffer: Buffer) -> u8 {
///     let exposed = qp.expose(keys, buffer, Access::REMOTE_WRITE);
///     buffer[0]
/// }
/// ```
///
/// ```compile_fail,E0608
/// fn peek(exposed: ferrib_verbs::Exposed) -> u8 {
///     exposed[0]
/// }
/// ```
pub struct Exposed(Box<PooledKey>);

impl Exposed {
    /// What the peer needs to reach the buffer's contents.
    #[inline]
    pub fn remote(&self) -> RemoteBuffer {
        self.0.exposure.as_ref().map(|exposure| exposure.remote).unwrap_or_default()
    }

    /// Takes the buffer back, if `completion` is of a send that invalidated this key.
    ///
    /// A key's value returns after 256 uses, and an old completion says nothing of a new use. So
    /// where the completion may be that old, the key is [revoked](Self::revoke). That happens only
    /// if the key went through 128 uses while twice the receive queue's depth of messages came.
    ///
    /// # Errors
    ///
    /// Otherwise nothing changes.
    #[inline]
    pub fn reclaim(self, completion: &mut Completion) -> Result<Buffer, Self> {
        let Extra::Invalidated { key, pd, after } = completion.extra else { return Err(self) };
        if (key, pd) != (self.0.history.value, self.0.pd.id()) {
            return Err(self);
        }
        completion.extra = Extra::None;
        if after < self.0.history.marks[0] {
            return Ok(self.revoke());
        }
        // SAFETY: the device has reported this very use of the key invalidated.
        Ok(unsafe { self.release() })
    }

    /// Destroys the key, and takes the buffer back. The pool makes a new key when it needs one.
    ///
    /// If the device has yet to get to the key's binding, that fails, and the QP with it.
    pub fn revoke(mut self) -> Buffer {
        self.0.revoke().expect("an `Exposed` holds its buffer until it is consumed")
    }

    /// Returns the key to its pool.
    ///
    /// # Safety
    ///
    /// The device must have reported the key invalidated.
    #[inline]
    pub(crate) unsafe fn release(mut self) -> Buffer {
        // After a reset an invalidation succeeds even though the binding was flushed.
        let was_bound = |exposure: &mut Exposure| exposure.resets == exposure.qp.resets();
        let Some(exposure) = self.0.exposure.take_if(was_bound) else { return self.revoke() };
        exposure.pool.put(self.0);
        exposure.buffer
    }

    #[inline]
    pub(crate) fn is_exposed_by(&self, qp: &Arc<QpCore>) -> bool {
        self.0.exposure.as_ref().is_some_and(|exposure| Arc::ptr_eq(&exposure.qp, qp))
    }
}

impl PooledKey {
    /// Gives up the key, and leaves its history to the next key with the same index.
    fn retire(&mut self) -> Option<Box<dyn Key>> {
        let key = self.hardware.take()?;
        lock(self.pd.dead_keys()).insert(key.index(), self.history);
        Some(key)
    }

    #[cold]
    fn revoke(&mut self) -> Option<Buffer> {
        let exposure = self.exposure.take()?;
        let key = self.retire()?;
        let device = self.pd.device();
        if let Err(error) = exposure.end(key) {
            device.fail(error.during("revoking a peer's access to a buffer"));
        }
        exposure.pool.missing.fetch_add(1, Ordering::Relaxed);
        Some(exposure.buffer)
    }
}

impl Exposure {
    /// Ends all access to the buffer, now and later.
    fn end(&self, mut key: Box<dyn Key>) -> Result<()> {
        if !self.qp.may_yet_run(self.position) {
            return key.destroy();
        }
        // Destroying the key would free its index, and the binding could give the buffer to the
        // next key that gets it.
        match self.pool.pd.device().provider().disable_key(&mut *key) {
            Ok(()) => {
                self.qp.keep_disabled_key(self.position, key);
                Ok(())
            }
            Err(error) => {
                tracing::debug!("QP {} is stopped instead: {error}", self.qp.number());
                self.qp.to_error().and_then(|()| key.destroy())
            }
        }
    }
}

impl Drop for PooledKey {
    fn drop(&mut self) {
        self.revoke();
        self.retire();
    }
}

impl fmt::Debug for Exposed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Exposed").field(&self.remote()).finish()
    }
}
