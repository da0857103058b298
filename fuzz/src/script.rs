//! Inputs for state machines that exchange MADs: an honest conversation runs, and each step of the
//! input breaks into it with one MAD.

use std::time::Duration;

use ferrib_wire::mad::{Mad, Record};

/// One MAD, and when it arrives.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    /// How many of the conversation's own MADs arrive first.
    pub turns: u8,
    /// How long the conversation then goes on: not at all, or for up to 65 s.
    pub pause: Duration,
    /// Who sends it or gets it, as the target sees fit.
    pub party: u8,
    /// The MAD.
    pub mad: Mad,
}

impl Step {
    /// The steps of `input`. Any bytes are some steps.
    pub fn all(input: &[u8]) -> impl Iterator<Item = Self> {
        input.chunks(3 + Mad::SIZE).filter_map(|bytes| {
            let (&[turns, pause, party], mad) = bytes.split_first_chunk()?;
            let pause = Duration::from_millis((1 << (pause % 18)) / 2);
            Some(Self { turns, pause, party, mad: Mad::from_prefix(mad) })
        })
    }

    /// The input of one step with no pause.
    pub fn sample(turns: u8, party: u8, mad: &Mad) -> Vec<u8> {
        [&[turns, 0, party], mad.bytes()].concat()
    }
}
