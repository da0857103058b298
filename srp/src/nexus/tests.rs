use super::cache::CacheReport;
use super::*;
use crate::iu::{Residual, TaskFunction, TaskIu, TaskResult};
use crate::scsi::Status;

const TIMEOUTS: Timeouts =
    Timeouts { command: Duration::from_secs(30), reconnect: Duration::from_secs(60) };

const CACHE_ON: CacheReport = CacheReport { is_on: true, verifier: None };

/// A nexus with one disk, whose target the test plays.
struct Bench {
    nexus: Nexus,
    now: Instant,
}

impl Bench {
    fn new(credits: &[i32]) -> Self {
        let mut nexus = Nexus::new(16, TIMEOUTS);
        nexus.disks.push(DiskState { lun: Lun(3), reset: Reset::Done, ..DiskState::default() });
        nexus.disks[0].cache.update(CACHE_ON);
        let mut bench = Self { nexus, now: Instant::now() };
        bench.log_in(credits);
        bench
    }

    fn log_in(&mut self, credits: &[i32]) {
        self.attach(credits);
        self.admit();
    }

    fn attach(&mut self, credits: &[i32]) {
        self.nexus.attach(credits.iter().map(|&it| ChannelState::new(it, 16).unwrap()).collect());
    }

    fn admit(&mut self) {
        self.nexus.disks[0].is_checked = true;
        self.nexus.admit();
    }

    fn submit(&mut self, class: Class) {
        let (unit, direction) = (Unit::Disk(0), Direction::In);
        let effect = if class == Class::Read { Effect::None } else { Effect::Write };
        let command =
            ScsiCommand { unit, cdb: [0; 16], class, effect, direction, len: 512, buffers: 1 };
        self.nexus.submit(command).unwrap();
    }

    fn sent_flush(&mut self) -> u64 {
        self.nexus.submit(ScsiCommand::flush(Unit::Disk(0))).unwrap();
        self.run().0[0].1
    }

    fn succeed(&mut self, tag: u64) {
        self.answer(ResponseIu::good(tag)).unwrap();
        self.run();
        assert!(self.nexus.take_finished().unwrap().1.error.is_none());
    }

    fn refuse(&mut self, tag: u64, [key, asc, ascq]: [u8; 3]) {
        let (status, sense) = (Status::CHECK_CONDITION, &[0x72, key, asc, ascq, 0, 0, 0, 0]);
        self.answer(ResponseIu { status, sense, ..ResponseIu::good(tag) }).unwrap();
    }

    /// Carries out the actions, and returns the channel and tag of each command, and any management.
    fn run(&mut self) -> (Vec<(usize, u64)>, Option<TaskIu>) {
        let mut management = None;
        while let Some(action) = self.nexus.next_action() {
            match action {
                Action::Invalidate { slot, .. } => self.nexus.invalidated(slot),
                Action::Send { iu: InitiatorIu::Task(request), .. } => management = Some(request),
                Action::Send { .. } => {}
            }
        }
        let commands = std::iter::from_fn(|| self.nexus.next_ready_command());
        (commands.map(|command| (command.channel, command.tag)).collect(), management)
    }

    fn sent(&mut self, class: Class) -> u64 {
        self.submit(class);
        self.run().0[0].1
    }

    fn answer(&mut self, response: ResponseIu) -> Result<(), Error> {
        self.nexus.receive(0, TargetIu::Response(response))
    }

    fn answer_management(&mut self, request: TaskIu, result: TaskResult) -> Result<(), Error> {
        self.answer(ResponseIu { result: Some(result), ..ResponseIu::good(request.tag) })
    }

    fn pass(&mut self, time: Duration) -> Result<(), Error> {
        self.nexus.tick(self.now)?;
        self.now += time;
        self.nexus.tick(self.now)
    }

    fn lose(&mut self) {
        self.nexus.lose_session(Error::disconnected("cut"), self.now);
    }

    fn failure(&mut self) -> Error {
        self.run();
        *self.nexus.take_finished().unwrap().1.error.unwrap()
    }
}

#[test]
fn commands_stop_short_of_the_last_credits_and_take_turns_on_the_channels() {
    let mut bench = Bench::new(&[4, 3]);
    (0..6).for_each(|_| bench.submit(Class::Read));
    assert!(bench.run().0.iter().map(|(channel, _)| *channel).eq([0, 1, 0]));
    bench.nexus.receive(1, TargetIu::CreditRequest { tag: 7, credits: 1 }).unwrap();
    let answer = Action::Send { channel: 1, iu: InitiatorIu::CreditResponse { tag: 7 } };
    assert_eq!(bench.nexus.next_action(), Some(answer));
    assert_eq!(bench.run().0.len(), 1);
}

#[test]
fn a_command_is_not_finished_while_its_key_lives() {
    let mut bench = Bench::new(&[8]);
    let tag = bench.sent(Class::Read);
    bench.answer(ResponseIu::good(tag)).unwrap();
    assert!(bench.nexus.take_finished().is_none());
    bench.run();
    assert_eq!(bench.nexus.take_finished().unwrap().1.transferred, 512);
}

#[test]
fn endless_unit_attentions_end_in_an_error() {
    let mut bench = Bench::new(&[8]);
    let mut tries = 0;
    bench.submit(Class::Write);
    while let [(_, tag)] = bench.run().0[..] {
        bench.refuse(tag, [6, 0x2a, 0x09]);
        tries += 1;
    }
    assert_eq!((tries, bench.failure().sense().unwrap().code()), (9, (0x2a, 0x09)));
}

#[test]
fn others_resets_use_up_no_retries_but_do_not_last_for_ever() {
    let (mut bench, mut tries) = (Bench::new(&[8]), 0);
    bench.submit(Class::Write);
    while !bench.nexus.has_finished() {
        for (_, tag) in bench.run().0 {
            bench.refuse(tag, [6, 0x29, 0x03]);
            tries += 1;
        }
        bench.pass(TICK).unwrap();
    }
    assert!((100..1000).contains(&tries), "{tries}");
}

#[test]
fn a_command_that_anothers_reset_has_cleared_is_sent_again_with_no_reset_of_ours() {
    let mut bench = Bench::new(&[8]);
    let (cleared, later) = (bench.sent(Class::Write), bench.sent(Class::Read));
    bench.refuse(later, [6, 0x29, 0x03]);
    let again = bench.run().0[0].1;
    bench.succeed(again);
    bench.pass(Duration::from_secs(1)).unwrap();
    let abort = bench.run().1.unwrap();
    assert_eq!(abort.task_tag, cleared);
    bench.answer_management(abort, TaskResult::FAILED).unwrap();
    assert!(matches!(bench.run(), (resent, None) if resent.len() == 1));
}

#[test]
fn the_not_ready_codes_that_linux_retries_are_retried_and_no_others() {
    // From scsi_io_completion_action.
    let retried = [0x01, 0x04, 0x05, 0x06, 0x07, 0x08, 0x09, 0x0a, 0x11, 0x14, 0x1a, 0x1b, 0x1d];
    let other_path = [0x0b, 0x0c, 0x12];
    for ascq in 0..=0x25 {
        let mut bench = Bench::new(&[8]);
        let tag = bench.sent(Class::Read);
        bench.refuse(tag, [2, 0x04, ascq]);
        bench.run();
        bench.pass(TICK).unwrap();
        assert_eq!(bench.run().0.len(), usize::from(retried.contains(&ascq)), "{ascq:#x}");
        assert_eq!(bench.nexus.queued(), usize::from(other_path.contains(&ascq)), "{ascq:#x}");
    }
}

#[test]
fn a_flush_does_not_cover_a_write_that_was_answered_after_it_left() {
    let mut bench = Bench::new(&[8]);
    let (write, flush) = (bench.sent(Class::Write), bench.sent_flush());
    bench.succeed(write);
    bench.succeed(flush);
    assert!(bench.nexus.disks[0].cache.has_unflushed());
    let flush = bench.sent_flush();
    bench.succeed(flush);
    assert!(!bench.nexus.disks[0].cache.has_unflushed());
}

#[test]
fn accepting_a_loss_does_not_reach_a_flush_that_is_pending() {
    let mut bench = Bench::new(&[8]);
    let write = bench.sent(Class::Write);
    bench.succeed(write);
    bench.nexus.disks[0].cache.mark_uncertain();
    assert!(bench.nexus.disks[0].cache.update(CACHE_ON));
    for flush in [bench.sent_flush(), bench.sent_flush()] {
        bench.answer(ResponseIu::good(flush)).unwrap();
        assert!(matches!(bench.failure(), Error::WritesLost { .. }));
        bench.nexus.accept_loss(0);
    }
    let flush = bench.sent_flush();
    bench.succeed(flush);
}

#[test]
fn a_flush_that_succeeds_behind_a_power_on_proves_nothing() {
    let mut bench = Bench::new(&[8]);
    let write = bench.sent(Class::Write);
    bench.succeed(write);
    let (read, flush) = (bench.sent(Class::Read), bench.sent_flush());
    bench.refuse(read, [6, 0x29, 0x01]);
    bench.answer(ResponseIu::good(flush)).unwrap();
    assert!(bench.run().0.is_empty() && !bench.nexus.has_finished());
    assert!(bench.nexus.disks[0].cache.update(CACHE_ON));
    bench.admit();
    let flush = bench.run().0[0].1;
    bench.answer(ResponseIu::good(flush)).unwrap();
    assert!(matches!(bench.failure(), Error::WritesLost { .. }));
}

#[test]
fn a_busy_target_is_asked_again_after_a_pause() {
    let mut bench = Bench::new(&[8]);
    let tag = bench.sent(Class::Read);
    bench.answer(ResponseIu { status: Status::BUSY, ..ResponseIu::good(tag) }).unwrap();
    assert!(bench.run().0.is_empty());
    bench.pass(TICK).unwrap();
    assert_eq!(bench.run().0.len(), 1);
}

#[test]
fn impossible_responses_end_the_session() {
    let lies: [fn(&mut ResponseIu); 4] = [
        |response| response.tag ^= 1 << 40,
        |response| response.credits = i32::MAX,
        |response| response.data_in = Residual::Under(513),
        |response| response.data_out = Residual::Under(1),
    ];
    for lie in lies {
        let mut bench = Bench::new(&[8]);
        let mut response = ResponseIu::good(bench.sent(Class::Read));
        lie(&mut response);
        assert!(matches!(bench.answer(response), Err(Error::Protocol(_))), "{response:?}");
    }
}

#[test]
fn a_silent_command_is_aborted_then_its_lun_reset_then_the_session_ended() {
    let mut bench = Bench::new(&[8]);
    let tag = bench.sent(Class::Write);
    bench.pass(TIMEOUTS.command).unwrap();
    let abort = bench.run().1.unwrap();
    assert_eq!(
        (abort.function, abort.task_tag, abort.lun),
        (TaskFunction::ABORT_TASK, tag, Lun(3))
    );
    bench.answer_management(abort, TaskResult::FAILED).unwrap();
    let (resent, reset) = bench.run();
    assert_eq!((resent.len(), reset.unwrap().function), (0, TaskFunction::LUN_RESET));
    assert!(matches!(bench.pass(TIMEOUTS.command), Err(Error::Disconnected(_))));
}

#[test]
fn an_aborted_command_is_sent_again_and_its_late_answer_ignored() {
    let mut bench = Bench::new(&[8]);
    let first = bench.sent(Class::Write);
    bench.pass(TIMEOUTS.command).unwrap();
    let abort = bench.run().1.unwrap();
    bench.answer_management(abort, TaskResult::DONE).unwrap();
    assert_ne!(bench.run().0[0].1, first);
    bench.answer(ResponseIu::good(first)).unwrap();
    bench.run();
    assert!(bench.nexus.take_finished().is_none());
}

#[test]
fn a_reset_gives_up_only_the_commands_of_its_own_channel() {
    let mut bench = Bench::new(&[8, 8]);
    (0..4).for_each(|_| bench.submit(Class::Write));
    bench.run();
    bench.nexus.reset(Lun(3), false);
    let reset = bench.run().1.unwrap();
    bench.answer_management(reset, TaskResult::DONE).unwrap();
    assert_eq!(bench.run().0.len(), 2);
}

#[test]
fn only_a_lost_write_calls_for_a_reset_and_a_raw_command_is_never_repeated() {
    for (class, reset, resent) in
        [(Class::Read, false, 1), (Class::Write, true, 1), (Class::Raw, true, 0)]
    {
        let mut bench = Bench::new(&[8]);
        bench.sent(class);
        bench.lose();
        bench.attach(&[8]);
        assert!(bench.run().0.is_empty(), "nothing goes before the session is admitted");
        let state = std::mem::replace(&mut bench.nexus.disks[0].reset, Reset::Done);
        bench.admit();
        assert_eq!((state == Reset::Needed, bench.run().0.len()), (reset, resent));
    }
}

#[test]
fn without_a_path_commands_fail_with_the_cause() {
    let mut bench = Bench::new(&[8]);
    bench.sent(Class::Read);
    for _ in 0..59 {
        bench.lose();
        bench.pass(Duration::from_secs(1)).unwrap();
        bench.attach(&[8]);
    }
    assert!(bench.nexus.take_finished().is_none());
    bench.pass(Duration::from_secs(1)).unwrap();
    assert!(bench.failure().to_string().ends_with("60s: the SRP connection was lost: cut"));
}

#[test]
fn a_target_that_never_grants_a_credit_does_not_hang_us() {
    let mut bench = Bench::new(&[0]);
    bench.submit(Class::Read);
    for _ in 0..=MAX_RETRIES {
        let fault = bench.pass(TIMEOUTS.command).unwrap_err();
        bench.nexus.lose_session(fault, bench.now);
        bench.log_in(&[0]);
    }
    assert!(bench.failure().to_string().contains("grants no credits"));
}

#[test]
fn a_command_that_has_not_left_waits_for_the_next_session_but_not_for_ever() {
    let mut bench = Bench::new(&[8]);
    bench.submit(Class::Raw);
    for _ in 0..MAX_RETRIES {
        bench.lose();
        bench.log_in(&[8]);
        assert_eq!(bench.nexus.queued(), 1);
    }
    bench.lose();
    assert!(matches!(bench.failure(), Error::Interrupted { .. }));
}
