//! Storage that forgets what was not flushed, and that stalls or fails on demand.

use std::io::{self, ErrorKind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};

use ferrib::srp::Backend;

use crate::rig::{PATIENCE, noise};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Read,
    Write,
    Flush,
    SaveReservations,
}

#[derive(Default)]
pub struct State {
    pub cached: Vec<u8>,
    pub stable: Vec<u8>,
    pub discarded: Vec<(u64, u64)>,
    pub failure: Option<(Call, ErrorKind)>,
    /// The next call of this kind waits until it is released.
    pub stall_next: Option<Call>,
    pub panic_next: bool,
    /// The next read panics on the thread that serves initiators.
    pub panic_in_server: bool,
    /// Whether reads succeed on that thread.
    pub is_quick: bool,
    pub is_stalled: bool,
    pub writes: usize,
    pub verifier: Option<u128>,
    pub reservations: Vec<u8>,
}

pub struct Memory {
    state: Mutex<State>,
    changed: Condvar,
    identity: u64,
}

impl Memory {
    pub fn new(size: usize, identity: u64) -> Arc<Self> {
        let cached = noise(size, identity);
        let state = Mutex::new(State { stable: cached.clone(), cached, ..State::default() });
        Arc::new(Self { state, changed: Condvar::new(), identity })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Drops its cache.
    pub fn crash(&self) {
        let mut state = self.state();
        state.cached = state.stable.clone();
        state.verifier = state.verifier.map(|old| old + 1);
    }

    pub fn release(&self) {
        self.state().is_stalled = false;
        self.changed.notify_all();
    }

    fn enter(&self, call: Call) -> io::Result<MutexGuard<'_, State>> {
        let mut state = self.state();
        if state.stall_next.take_if(|next| *next == call).is_some() {
            state.is_stalled = true;
            state = self.changed.wait_timeout_while(state, PATIENCE, |it| it.is_stalled).unwrap().0;
        }
        if std::mem::take(&mut state.panic_next) {
            drop(state);
            panic!("a bug in the backend");
        }
        match state.failure {
            Some((failing, kind)) if failing == call => Err(kind.into()),
            _ => Ok(state),
        }
    }
}

impl Backend for Memory {
    fn size(&self) -> u64 {
        self.state().cached.len() as u64
    }

    fn identity(&self) -> u64 {
        self.identity
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        buffer.copy_from_slice(&self.enter(Call::Read)?.cached[offset as usize..][..buffer.len()]);
        Ok(())
    }

    fn write_at(&self, data: &[u8], offset: u64) -> io::Result<()> {
        let mut state = self.enter(Call::Write)?;
        state.cached[offset as usize..][..data.len()].copy_from_slice(data);
        state.writes += 1;
        Ok(())
    }

    fn flush(&self) -> io::Result<()> {
        let mut state = self.enter(Call::Flush)?;
        state.stable = state.cached.clone();
        Ok(())
    }

    fn try_read_at(&self, buffer: &mut [u8], offset: u64) -> bool {
        let panics = std::mem::take(&mut self.state().panic_in_server);
        assert!(!panics, "a bug in the backend");
        let is_quick = self.state().is_quick;
        is_quick && self.read_at(buffer, offset).is_ok()
    }

    fn write_verifier(&self) -> Option<u128> {
        self.state().verifier
    }

    fn saved_reservations(&self) -> io::Result<Option<Vec<u8>>> {
        Ok(Some(self.state().reservations.clone()))
    }

    fn save_reservations(&self, record: &[u8]) -> io::Result<()> {
        self.enter(Call::SaveReservations)?.reservations = record.into();
        Ok(())
    }

    fn discard(&self, offset: u64, len: u64) -> io::Result<()> {
        self.state().discarded.push((offset, len));
        Ok(())
    }
}
