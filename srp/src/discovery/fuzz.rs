//! Device management: any answers to discovery, and any questions to our agent.

use ferrib_fuzz::{reached, run};
use ferrib_wire::{Gid, Guid};

use super::*;

const CONTROLLER: Controller = Controller(Guid(0x0002_c903_0000_1678));

/// The first byte chooses an attribute, and the rest is what the port answers for it.
fn answers(input: &[u8]) {
    let Some((&chosen, forged)) = input.split_first() else { return };
    let mut questions = 0;
    let get = |request: Mad| {
        questions += 1;
        let honest = CONTROLLER.answer(&request).unwrap_or(request);
        let is_forged = request.attribute_id() == IoUnitInfo::ID + u16::from(chosen % 3);
        Ok(if is_forged { honest.with_data(crate::scsi::clip(forged, 192)) } else { honest })
    };
    let mut targets = Vec::new();
    list(get, Gid([1; 16]), PKey::DEFAULT, &mut targets).unwrap();
    assert!(questions <= 1 + 255 + 64 && targets.len() <= 255);
    for target in targets {
        reached("target");
        assert_eq!(target.to_string().parse(), Ok(target));
    }
}

#[test]
fn a_ports_answers() {
    let mut samples = Vec::new();
    let get = |request: Mad| {
        let answer = CONTROLLER.answer(&request).unwrap();
        samples.push([&[samples.len() as u8], &answer.data()[..132]].concat());
        Ok(answer)
    };
    list(get, Gid([1; 16]), PKey::DEFAULT, &mut Vec::new()).unwrap();
    run(answers, &samples, 2000, &["target"]);
}

#[test]
fn a_controller_of_another_class_yields_no_string_that_cannot_be_parsed() {
    let mut profile = [0; 1 + 64];
    (profile[0], profile[1 + 28], profile[1 + 54]) = (1, 0x05, 1);
    answers(&profile);
}

#[test]
fn questions_to_the_agent() {
    fn target(input: &[u8]) {
        let [method, a, b, modifier @ ..] = crate::scsi::padded::<[u8; 7]>(input);
        let request =
            Mad::with_header(Class::DEVICE, Method::new(method), u16::from_be_bytes([a, b]));
        let request = request.with_modifier(u32::from_be_bytes(modifier));
        let Ok(answer) = CONTROLLER.answer(&request) else { return reached("refused") };
        reached("answered");
        assert_eq!(request.method(), Method::GET);
        assert_eq!(
            (answer.attribute_id(), answer.modifier()),
            (request.attribute_id(), request.modifier())
        );
    }
    let samples = [[1, 0, 0x10, 0, 0, 0, 0], [1, 0, 0x11, 0, 0, 0, 1], [1, 0, 0x12, 0, 1, 3, 0]];
    run(target, &samples, 2000, &["answered", "refused"]);
}
