//! One command on its way through the target, with no I/O: what comes next, and how it ends.

use crate::disk::{Plan, Refusal};
use crate::iu::{CommandIu, Data, Descriptor, Residual, ResponseIu};
use crate::profile::LONGEST_SEGMENT;
use crate::scsi::{Lun, Sense, Status};

/// Where a command's data come from or go, on the target's side.
#[derive(Debug)]
pub(super) enum Flow {
    FromMemory(Vec<u8>),
    FromDisk {
        offset: u64,
    },
    ToDisk {
        offset: u64,
    },
    /// To be compared with the disk, to which they may be written first.
    ToComparison {
        offset: u64,
        write_first: bool,
    },
    /// A parameter list, or other data that are needed whole.
    ToList(Vec<u8>),
}

/// A part of a command's data that lies within one of the initiator's descriptors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Segment {
    /// Its offset in the command's data.
    pub at: u32,
    pub len: u32,
    /// The address and key, unless the data came with the command.
    pub remote: Option<(u64, u32)>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// Move a segment. Once there is a buffer for it, call [`Exchange::begin`].
    Move(Segment),
    Flush,
    /// Carry the command out with its [list](Exchange::list). This is the step until the last
    /// [job has begun](Exchange::begin_job), or the [execution has ended](Exchange::end_execution).
    Execute,
    /// Nothing, until something that was started has finished.
    Wait,
    Respond,
}

/// Whether the sender of an aborted command is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Abort {
    /// It asked for the abort itself.
    Silently,
    WithStatus,
}

#[derive(Debug)]
pub(super) struct Exchange {
    pub tag: u64,
    pub lun: Lun,
    pub flow: Flow,
    pub abort: Option<Abort>,
    /// Reads of the initiator's memory and jobs for the storage that have not finished.
    pub pending: u32,
    /// How much is to be moved: the lesser of `buffer_len` and `transfer_len`.
    pub len: u32,
    moved: u32,
    /// The next segment's descriptor, and the offset in the data at which that descriptor starts.
    cursor: (usize, u32),
    /// The length of the initiator's buffer.
    buffer_len: u32,
    is_data_out: bool,
    /// The length that the CDB asks for.
    transfer_len: u32,
    executes: bool,
    jobs_begun: u8,
    flush_first: bool,
    flush_last: bool,
    failure: Option<Refusal>,
}

impl Exchange {
    #[inline]
    pub fn new(command: &CommandIu, plan: Result<Plan, Refusal>) -> Self {
        let is_data_out = matches!(command.data, Data::Out(_) | Data::Immediate { .. });
        let mut exchange = Self {
            tag: command.tag,
            lun: command.lun,
            flow: Flow::FromMemory(Vec::new()),
            abort: None,
            pending: 0,
            len: 0,
            moved: 0,
            cursor: (0, 0),
            buffer_len: command.data.size(),
            is_data_out,
            transfer_len: 0,
            executes: false,
            jobs_begun: 0,
            flush_first: false,
            flush_last: false,
            failure: None,
        };
        exchange.failure = plan.and_then(|plan| Ok(exchange.follow(plan)?)).err();
        exchange
    }

    #[inline]
    fn follow(&mut self, plan: Plan) -> Result<(), Sense> {
        (self.transfer_len, self.flow) = match plan {
            Plan::Answer(bytes) => (bytes.len() as u32, Flow::FromMemory(bytes)),
            Plan::Read { offset, len, flush_first } => {
                self.flush_first = flush_first;
                (len, Flow::FromDisk { offset })
            }
            Plan::Write { offset, len, then_flush } => {
                self.flush_last = then_flush;
                (len, Flow::ToDisk { offset })
            }
            Plan::Compare { offset, len, write_first, then_flush } => {
                self.flush_last = then_flush;
                (len, Flow::ToComparison { offset, write_first })
            }
            // With more data than that, the sender means other bytes than we would take.
            Plan::ExecuteWithBlocks { len, .. } if len != self.buffer_len => {
                return Err(Sense::BAD_CDB_FIELD);
            }
            Plan::ExecuteWithBlocks { len, then_flush } => {
                self.flush_last = then_flush;
                self.executes = true;
                (len, Flow::ToList(vec![0; len as usize]))
            }
            Plan::Flush => {
                self.flush_last = true;
                return Ok(());
            }
            Plan::Execute { list_len } => {
                self.executes = true;
                (list_len, Flow::ToList(vec![0; list_len as usize]))
            }
        };
        self.len = self.transfer_len.min(self.buffer_len);
        let needs_data_out = !matches!(self.flow, Flow::FromMemory(_) | Flow::FromDisk { .. });
        // A read that does not fit is cut short, with a residual. Half a write would do harm.
        let fits = !needs_data_out || self.len == self.transfer_len;
        (fits && (self.len == 0 || self.is_data_out == needs_data_out))
            .then_some(())
            .ok_or(Sense::BAD_IU)
    }

    /// Whether it reads, changes or flushes the disk.
    pub fn uses_storage(&self) -> bool {
        self.failure.is_none() && (self.flush_last || !matches!(self.flow, Flow::FromMemory(_)))
    }

    /// What to do now. A flush counts as pending from here on.
    #[inline]
    pub fn next(&mut self, data: &Data) -> Step {
        let is_running = self.failure.is_none() && self.abort.is_none();
        let has_nothing_to_move = self.flush_first || self.moved == self.len;
        if is_running && !has_nothing_to_move {
            return Step::Move(self.segment(data));
        }
        match is_running {
            _ if self.pending > 0 => Step::Wait,
            true if self.executes => Step::Execute,
            true if self.flush_first || self.flush_last => {
                self.flush_last = false;
                self.pending += 1;
                Step::Flush
            }
            _ => Step::Respond,
        }
    }

    #[inline]
    fn segment(&mut self, data: &Data) -> Segment {
        let at = self.moved;
        let len = (self.len - self.moved).min(LONGEST_SEGMENT);
        let (Data::In(list) | Data::Out(list)) = data else {
            return Segment { at, len, remote: None };
        };
        // The descriptors add up to at least `self.len`, so one of them holds the next byte.
        loop {
            let (index, start) = self.cursor;
            let Descriptor { address, key, len: size } = list[index];
            let within = at - start;
            if within < size.get() {
                let remote = Some((address.get().wrapping_add(within.into()), key.get()));
                return Segment { at, len: len.min(size.get() - within), remote };
            }
            self.cursor = (index + 1, start + size.get());
        }
    }

    #[inline]
    pub fn begin(&mut self, segment: Segment) {
        self.moved += segment.len;
        self.pending += 1;
    }

    /// Something that was pending has finished.
    #[inline]
    pub fn finish(&mut self, result: Result<(), Sense>) {
        self.pending -= 1;
        self.flush_first = false;
        self.failure = result.err().map_or(self.failure, |sense| self.first_failure(sense));
    }

    /// Segments end in any order, and a miscompare is to name the first byte that differs.
    #[cold]
    fn first_failure(&self, sense: Sense) -> Option<Refusal> {
        match self.failure {
            Some(Refusal::Check(known))
                if known.is(sense) && sense.information() < known.information() =>
            {
                Some(sense.into())
            }
            known => known.or(Some(sense.into())),
        }
    }

    /// The data of a command that is to be executed.
    pub fn list(&self) -> &[u8] {
        if let Flow::ToList(list) = &self.flow { list } else { &[] }
    }

    /// One job of the execution is pending from here on.
    pub fn begin_job(&mut self, is_last: bool) {
        self.pending += 1;
        self.jobs_begun += 1;
        self.executes = !is_last;
    }

    pub fn jobs_begun(&self) -> usize {
        self.jobs_begun.into()
    }

    /// The execution needs no further job.
    pub fn end_execution(&mut self, result: Result<(), Refusal>) {
        self.executes = false;
        self.failure = result.err();
    }

    /// Takes what an execution has to send to the initiator.
    pub fn answer(&mut self, bytes: Vec<u8>) {
        if !bytes.is_empty() {
            self.failure =
                self.failure.or(self.follow(Plan::Answer(bytes)).err().map(Refusal::Check));
        }
    }

    /// The response but for its credits and sense data, and the sense.
    #[inline]
    pub fn response(&self) -> (ResponseIu<'static>, Option<Sense>) {
        let (status, transfer_len, sense) = match (self.abort, self.failure) {
            (Some(_), _) => (Status::TASK_ABORTED, 0, None),
            (None, Some(Refusal::Check(sense))) => (Status::CHECK_CONDITION, 0, Some(sense)),
            (None, Some(Refusal::Conflict)) => (Status::RESERVATION_CONFLICT, 0, None),
            (None, None) => (Status::GOOD, self.transfer_len, None),
        };
        let mut response = ResponseIu { status, ..ResponseIu::good(self.tag) };
        let residual =
            if self.is_data_out { &mut response.data_out } else { &mut response.data_in };
        *residual = Residual::between(transfer_len, self.buffer_len);
        (response, sense)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn descriptor(address: u64, len: u32) -> Descriptor {
        Descriptor { address: address.into(), key: 9.into(), len: len.into() }
    }

    fn exchange(data: Data, plan: Plan) -> Exchange {
        Exchange::new(&CommandIu { tag: 1, lun: Lun(0), cdb: [0; 16], data }, Ok(plan))
    }

    fn segments(exchange: &mut Exchange, data: &Data) -> Vec<(u32, u32, u64)> {
        let mut segments = Vec::new();
        while let Step::Move(segment) = exchange.next(data) {
            exchange.begin(segment);
            segments.push((segment.at, segment.len, segment.remote.unwrap().0));
        }
        segments
    }

    #[test]
    fn segments_follow_the_descriptors_and_stop_at_the_commands_length() {
        const K: u32 = 1024;
        let list = [descriptor(7, 100), descriptor(0, 0), descriptor(1 << 20, 200 * K)];
        let data = Data::In(&list);
        let mut read =
            exchange(data, Plan::Read { offset: 0, len: 100 + 130 * K, flush_first: false });
        let expected = [(0, 100, 7), (100, 128 * K, 1 << 20), (100 + 128 * K, 2 * K, 1152 << 10)];
        assert_eq!(segments(&mut read, &data), expected);
        assert_eq!(read.response().0.data_in, Residual::Under(70 * K));
    }

    #[test]
    fn a_forced_write_is_flushed_after_its_last_piece_and_before_its_response() {
        let data = Data::Out(&[descriptor(0, 512), descriptor(4096, 512)]);
        let mut write = exchange(data, Plan::Write { offset: 0, len: 1024, then_flush: true });
        assert_eq!(segments(&mut write, &data).len(), 2);
        for expected in [Step::Wait, Step::Flush, Step::Respond] {
            write.finish(Ok(()));
            assert_eq!(write.next(&data), expected);
        }
    }

    #[test]
    fn a_write_with_too_little_data_or_the_wrong_direction_moves_nothing() {
        for data in [Data::Out(&[descriptor(0, 511)]), Data::In(&[descriptor(0, 512)]), Data::None]
        {
            let mut write = exchange(data, Plan::Write { offset: 0, len: 512, then_flush: false });
            assert_eq!(
                (write.next(&data), write.response().1),
                (Step::Respond, Some(Sense::BAD_IU))
            );
        }
    }

    #[test]
    fn a_miscompare_names_the_first_difference_whichever_segment_ends_first() {
        let data = Data::Out(&[descriptor(0, 512); 3]);
        let plan = Plan::Compare { offset: 0, len: 1536, write_first: false, then_flush: true };
        let mut verify = exchange(data, plan);
        assert_eq!(segments(&mut verify, &data).len(), 3);
        [1100, 7, 600].into_iter().for_each(|at| verify.finish(Err(Sense::miscompare(at))));
        assert_eq!(verify.next(&data), Step::Respond);
        assert_eq!(verify.response().1, Some(Sense::miscompare(7)));
    }

    #[test]
    fn an_aborted_command_starts_nothing_more_and_ends_once_drained() {
        let data = Data::Out(&[descriptor(0, 1 << 20)]);
        let mut write = exchange(data, Plan::Write { offset: 0, len: 1 << 20, then_flush: true });
        let Step::Move(segment) = write.next(&data) else { panic!("a write starts with its data") };
        write.begin(segment);
        write.abort = Some(Abort::WithStatus);
        assert_eq!(write.next(&data), Step::Wait);
        write.finish(Ok(()));
        assert_eq!(
            (write.next(&data), write.response().0.status),
            (Step::Respond, Status::TASK_ABORTED)
        );
    }
}
