//! Fuzzes both sides, with messages that break into every stage of a connection's life.

use ferrib_fuzz::{Step, reached, run};
use ferrib_wire::Qpn;
use ferrib_wire::internal::cm::{IpHeader, SidrReply, SidrRequest, padded};

use super::*;

const DATAGRAMS: ServiceId = ServiceId(0x4321);
/// The length of [`Pair::act`]'s story.
const ACTS: u8 = 20;

impl Pair {
    /// What the applications do, and then the time for one message to cross.
    fn act(&mut self, act: u8) {
        let waiting = |pair: &mut Self| pair.undecided.as_mut().unwrap().pop();
        match act {
            0 | 8 | 12 => _ = self.connect(),
            2 => self.run(SECOND * 3 / 2),
            4 => waiting(self).into_iter().for_each(|id| self.accept(id)),
            10 => waiting(self).into_iter().for_each(|id| self.close(SERVER, id)),
            14 => self.close_all(CLIENT),
            17 => self.locate(),
            _ => {}
        }
        self.run(LATENCY);
    }

    fn locate(&mut self) {
        let id = self.machines[CLIENT].allocate().unwrap();
        let request = SidrRequest::new().with_request_id(id).with_service_id(DATAGRAMS);
        let header = IpHeader::new(([10, 0, 0, 1], 1).into(), [10, 0, 0, 2].into()).unwrap();
        let request = request.with_private_data(padded(&header.emit()).unwrap());
        self.machines[CLIENT].locate(self.now, SERVER, request, &Options::default());
    }
}

fn stage() -> Pair {
    let mut pair = Pair::new().undecided();
    let reply = SidrReply::new().with_service_id(DATAGRAMS).with_qpn(Qpn::new(9));
    pair.machines[SERVER].advertise(Admission::Ip([10, 0, 0, 2].into()), reply);
    pair
}

/// Each connection's events come in order, nothing is left, and the next connection is made.
fn target(input: &[u8]) {
    let (mut pair, mut acts) = (stage(), 0..ACTS);
    for Step { turns, pause, party, mad } in Step::all(input) {
        acts.by_ref().take(turns.into()).for_each(|act| pair.act(act));
        pair.run(pause);
        let side = usize::from(party & 1);
        pair.machines[side].receive(pair.now, 1 - side, &mad, &|_| true);
    }
    acts.for_each(|act| pair.act(act));
    pair.run(SECOND * 400);
    [CLIENT, SERVER].into_iter().for_each(|side| pair.close_all(side));
    pair.assert_drains();
    for seen in pair.seen.iter().flat_map(BTreeMap::values) {
        reached(match seen.end.as_ref().unwrap() {
            End::Local => "closed",
            End::Disconnected => "disconnected",
            End::Rejected(_) => "rejected",
            End::Unanswered { .. } => "unanswered",
            End::Undecided => "undecided",
            End::Stale => "stale",
            End::Located(_) => "located",
        });
    }
    pair.undecided = None;
    let id = pair.connect();
    pair.run(SECOND);
    assert!(pair.is_up(CLIENT, id));
}

#[test]
fn fuzz_both_sides() {
    let (mut pair, mut samples) = (stage(), Vec::new());
    for act in 0..ACTS {
        pair.act(act);
        for message in std::mem::take(&mut pair.sent) {
            let times = [act, act + 1, act + 3].into_iter();
            let places = times.flat_map(|turns| [(turns, 0), (turns, 1)]);
            samples.extend(places.map(|(turns, to)| Step::sample(turns, to, &message.to_mad(1))));
        }
    }
    run(target, &samples, 2000, &["disconnected", "rejected", "undecided", "stale", "located"]);
}
