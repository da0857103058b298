//! Task management: aborts and resets, each answered once the commands that it ends can do nothing more.

use ferrib_verbs::Buffer;

use super::{Channel, unit};
use crate::Error;
use crate::iu::{ResponseIu, TaskFunction, TaskIu, TaskResult};
use crate::profile::CREDITS;
use crate::scsi::Sense;
use crate::target::exchange::{Abort, Exchange};
use crate::target::storage::Storage;

/// A request that has yet to be answered.
pub(super) struct Management {
    request: TaskIu,
    result: TaskResult,
    buffer: Buffer,
    slot: usize,
    /// For a reset, the storage's mark from when it began.
    mark: Option<u64>,
}

impl Channel {
    #[cold]
    pub(super) fn manage(&mut self, request: TaskIu, slot: usize, buffer: Buffer) {
        let clears_all =
            [TaskFunction::LUN_RESET, TaskFunction::CLEAR_TASK_SET].contains(&request.function);
        let result = self.result_of(request);
        if result == TaskResult::DONE {
            self.abort(request, Abort::Silently);
            self.cleared.extend(clears_all.then_some(request));
        }
        self.managements.push(Management { request, result, buffer, slot, mark: None });
    }

    /// Stops the commands that `request` names. What is already running goes on to its end.
    pub fn abort(&mut self, request: TaskIu, how: Abort) {
        self.abort_if(how, |_, exchange| covers(request, exchange));
        if request.function == TaskFunction::LUN_RESET {
            self.luns.raise(unit(request.lun), Sense::WAS_RESET);
        }
    }

    /// Stops every command for a LUN.
    pub fn abort_lun(&mut self, number: usize) {
        self.abort_if(Abort::WithStatus, |_, exchange| unit(exchange.lun) == number);
    }

    /// The same for a PREEMPT AND ABORT, which is spared if it is in the slot `own`.
    pub fn abort_preempted(&mut self, number: usize, own: Option<usize>) {
        let is_victim = |index, it: &Exchange| unit(it.lun) == number && Some(index) != own;
        self.abort_if(Abort::WithStatus, is_victim);
    }

    fn abort_if(&mut self, how: Abort, is_victim: impl Fn(usize, &Exchange) -> bool) {
        for index in 0..CREDITS {
            if let Some(slot) =
                self.slots[index].as_mut().filter(|slot| is_victim(index, &slot.exchange))
            {
                slot.exchange.abort =
                    slot.exchange.abort.filter(|_| how == Abort::WithStatus).or(Some(how));
                self.client.0.set_aborted(index, true);
                // It may be waiting behind others for a buffer that it no longer needs.
                self.held.retain(|&other| other != index);
                self.waiting.retain(|&other| other != index);
                self.waiting.push_front(index);
                slot.is_waiting = true;
            }
        }
    }

    /// Called only once the other channels have been told, so the mark covers their jobs too.
    #[cold]
    pub(super) fn answer_management(&mut self, storage: &Storage) -> Result<(), Error> {
        for mut management in std::mem::take(&mut self.managements) {
            let request = management.request;
            let mark = *management.mark.get_or_insert(storage.mark());
            let mut exchanges = self.slots.iter().flatten().map(|slot| &slot.exchange);
            let drained =
                !exchanges.any(|exchange| exchange.abort.is_some() && covers(request, exchange));
            let own = [TaskFunction::ABORT_TASK, TaskFunction::ABORT_TASK_SET]
                .contains(&request.function);
            if !drained || !self.has_room() || !(own || storage.is_settled(unit(request.lun), mark))
            {
                self.managements.push(management);
                continue;
            }
            self.qp
                .post_receive(management.buffer, management.slot as u64)
                .map_err(Error::posting)?;
            let result = Some(management.result);
            self.send(ResponseIu { result, ..ResponseIu::good(request.tag) })?;
        }
        Ok(())
    }

    fn result_of(&self, request: TaskIu) -> TaskResult {
        use TaskFunction as F;
        match request.function {
            _ if !self.luns.is_visible(unit(request.lun)) => TaskResult::FAILED,
            F::ABORT_TASK | F::ABORT_TASK_SET | F::CLEAR_TASK_SET | F::LUN_RESET => {
                TaskResult::DONE
            }
            _ => TaskResult::UNSUPPORTED,
        }
    }
}

fn covers(request: TaskIu, exchange: &Exchange) -> bool {
    let all = request.function != TaskFunction::ABORT_TASK;
    exchange.lun == request.lun && (all || exchange.tag == request.task_tag)
}
