//! Numbered objects.

use std::collections::VecDeque;

use crate::verdict::{Refusal, Status, require};

/// A freed number is reused only after this many others, so that stray packets miss the new QP.
const QUARANTINE: usize = 64;
/// Keeps every number within 24 bits, wherever a table starts.
const MOST: u32 = 1 << 22;

struct Slot<T> {
    object: Option<Box<T>>,
    /// How many other objects name this one.
    users: u32,
}

/// The objects of one kind. Numbers start at `first`, since a card's do not start at zero.
pub(super) struct Table<T> {
    kind: &'static str,
    first: u32,
    slots: Vec<Slot<T>>,
    free: VecDeque<u32>,
}

impl<T> Table<T> {
    pub(super) fn new(kind: &'static str, first: u32) -> Self {
        Self { kind, first, slots: Vec::new(), free: VecDeque::new() }
    }

    #[inline(always)]
    pub(super) fn get(&self, number: u32) -> Option<&T> {
        self.slots.get(number.wrapping_sub(self.first) as usize)?.object.as_deref()
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, number: u32) -> Option<&mut T> {
        self.slot(number)?.object.as_deref_mut()
    }

    /// The object that a command names.
    #[track_caller]
    pub(super) fn find(&mut self, number: u32) -> Result<&mut T, Refusal> {
        let kind = self.kind;
        match self.get_mut(number) {
            Some(object) => Ok(object),
            None => Err(Refusal::new(Status::BadResource, format!("no {kind} {number:#x}"))),
        }
    }

    /// Stores the object that `make` builds from its number, if fewer than `limit` exist.
    pub(super) fn insert(
        &mut self,
        limit: u32,
        make: impl FnOnce(u32) -> T,
    ) -> Result<u32, Refusal> {
        let room = self.slots.len() < limit.min(MOST) as usize;
        let reused =
            if room && self.free.len() < QUARANTINE { None } else { self.free.pop_front() };
        if reused.is_none() && !room {
            let reason = format!("all {} {}s are in use", self.slots.len(), self.kind);
            return Err(Refusal::new(Status::ExceedsLimit, reason).blameless());
        }
        let number = reused.unwrap_or(self.first + self.slots.len() as u32);
        let filled = Slot { object: Some(Box::new(make(number))), users: 0 };
        match self.slot(number) {
            Some(slot) => *slot = filled,
            None => self.slots.push(filled),
        }
        Ok(number)
    }

    /// Takes out an object that no other names.
    pub(super) fn remove(&mut self, number: u32) -> Result<Box<T>, Refusal> {
        let kind = self.kind;
        let users = self.slot(number).map_or(0, |slot| slot.users);
        require!(users == 0, ResourceBusy, "{kind} {number:#x} still has {users} users");
        let object = self.slot(number).and_then(|slot| slot.object.take());
        let missing = || Refusal::new(Status::BadResource, format!("no {kind} {number:#x}"));
        let object = object.ok_or_else(missing)?;
        self.free.push_back(number);
        Ok(object)
    }

    /// Keeps an object from being destroyed until [`release`](Self::release).
    pub(super) fn hold(&mut self, number: u32) {
        if let Some(slot) = self.slot(number) {
            slot.users += 1;
        }
    }

    pub(super) fn release(&mut self, number: u32) {
        if let Some(slot) = self.slot(number) {
            slot.users = slot.users.saturating_sub(1);
        }
    }

    pub(super) fn count_user(&mut self, number: u32, is_new: bool) {
        if is_new { self.hold(number) } else { self.release(number) }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().filter_map(|slot| slot.object.as_deref())
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots.iter_mut().filter_map(|slot| slot.object.as_deref_mut())
    }

    pub(super) fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    /// Such as "3 CQs", unless the table is empty.
    pub(super) fn describe_count(&self) -> Option<String> {
        let count = self.len();
        (count > 0).then(|| format!("{count} {}{}", self.kind, if count == 1 { "" } else { "s" }))
    }

    #[inline(always)]
    fn slot(&mut self, number: u32) -> Option<&mut Slot<T>> {
        self.slots.get_mut(number.wrapping_sub(self.first) as usize)
    }
}
