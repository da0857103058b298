use super::*;
use crate::iu::{Residual, TaskFunction, TaskIu, TaskResult};
use crate::scsi::{Sense, Status};

const TIMEOUTS: Timeouts =
    Timeouts { command: Duration::from_secs(30), reconnect: Duration::from_secs(60) };

/// A nexus with one disk, whose target the test plays.
struct Bench {
    nexus: Nexus,
    now: Instant,
}

impl Bench {
    fn new(credits: &[i32]) -> Self {
        let mut nexus = Nexus::new(16, TIMEOUTS);
        nexus.disks.push(Binding { lun: Lun(3), needs_reset: false, stopped: None });
        let mut bench = Self { nexus, now: Instant::now() };
        bench.log_in(credits);
        bench
    }

    fn log_in(&mut self, credits: &[i32]) {
        credits.iter().for_each(|&credits| self.nexus.add_lane(credits, 16).unwrap());
        self.nexus.admit();
    }

    fn submit(&mut self, class: Class) {
        let (unit, direction) = (Unit::Disk(0), Direction::In);
        self.nexus
            .submit(Job { unit, cdb: [0; 16], class, direction, len: 512, buffers: 1 })
            .unwrap();
    }

    /// Carries out the orders, and returns the lane and tag of each command, and any management.
    fn run(&mut self) -> (Vec<(usize, u64)>, Option<TaskIu>) {
        let mut management = None;
        while let Some(order) = self.nexus.next_order() {
            match order {
                Order::Withdraw { slot, .. } => self.nexus.withdrawn(slot),
                Order::Send { iu: InitiatorIu::Task(request), .. } => management = Some(request),
                Order::Send { .. } => {}
            }
        }
        let commands = std::iter::from_fn(|| self.nexus.next_departure());
        (commands.map(|command| (command.lane, command.tag)).collect(), management)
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
        self.nexus.lose(Error::Disconnected("cut".into()), self.now);
    }

    fn failure(&mut self) -> Error {
        self.run();
        *self.nexus.take_finished().unwrap().1.error.unwrap()
    }
}

#[test]
fn commands_stop_short_of_the_last_credits_and_take_turns_on_the_lanes() {
    let mut bench = Bench::new(&[4, 3]);
    (0..6).for_each(|_| bench.submit(Class::Read));
    assert!(bench.run().0.iter().map(|(lane, _)| *lane).eq([0, 1, 0]));
    bench.nexus.receive(1, TargetIu::CreditRequest { tag: 7, credits: 1 }).unwrap();
    let answer = Order::Send { lane: 1, iu: InitiatorIu::CreditResponse { tag: 7 } };
    assert_eq!(bench.nexus.next_order(), Some(answer));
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
    let (status, sense, mut tries) = (Status::CHECK_CONDITION, &Sense::POWER_ON.emit(), 0);
    bench.submit(Class::Write);
    while let [(_, tag)] = bench.run().0[..] {
        bench.answer(ResponseIu { status, sense, ..ResponseIu::good(tag) }).unwrap();
        tries += 1;
    }
    assert_eq!((tries, bench.failure().sense()), (9, Some(Sense::POWER_ON)));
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
    assert_eq!((abort.function, abort.victim, abort.lun), (TaskFunction::ABORT_TASK, tag, Lun(3)));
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
fn a_reset_gives_up_only_the_commands_of_its_own_lane() {
    let mut bench = Bench::new(&[8, 8]);
    (0..4).for_each(|_| bench.submit(Class::Write));
    bench.run();
    bench.nexus.reset(Lun(3));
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
        bench.nexus.add_lane(8, 16).unwrap();
        assert!(bench.run().0.is_empty(), "nothing goes before the session is admitted");
        bench.nexus.admit();
        assert_eq!((bench.nexus.disks[0].needs_reset, bench.run().0.len()), (reset, resent));
    }
}

#[test]
fn without_a_path_commands_fail_with_the_cause() {
    let mut bench = Bench::new(&[8]);
    bench.sent(Class::Read);
    for _ in 0..59 {
        bench.lose();
        bench.pass(Duration::from_secs(1)).unwrap();
        bench.nexus.add_lane(8, 16).unwrap();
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
        bench.nexus.lose(fault, bench.now);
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
