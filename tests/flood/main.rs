//! Whatever a peer can make us hold has a limit. Past it comes a refusal, and memory stays flat.
//!
//! Each test starts with [`gauge::Gauge::take`], so they run one at a time.

#[path = "../common/gauge.rs"]
#[doc(hidden)]
pub mod gauge;
#[path = "../common/heap.rs"]
#[doc(hidden)]
pub mod heap;
#[path = "../stack/srp/memory.rs"]
#[doc(hidden)]
pub mod memory;
#[path = "../stack/srp/puppet.rs"]
#[doc(hidden)]
pub mod puppet;
#[path = "../stack/rig.rs"]
#[doc(hidden)]
#[allow(clippy::new_without_default, clippy::should_implement_trait)]
pub mod rig;

mod cm;
mod damage;
mod datagrams;
mod ip;
mod mad;
mod srp;

use std::panic::{AssertUnwindSafe, catch_unwind};

use gauge::Gauge;

#[test]
fn the_gauge_sees_a_leak_of_heap_or_descriptors() {
    let gauge = Gauge::take();
    let is_flat =
        |wave: &mut dyn FnMut()| catch_unwind(AssertUnwindSafe(|| gauge.assert_flat(wave))).is_ok();
    let (mut boxes, mut files) = (Vec::with_capacity(3000), Vec::new());
    assert!(is_flat(&mut || drop(std::hint::black_box(vec![1_u8; 1 << 20]))));
    assert!(!is_flat(&mut || boxes.extend((0..500).map(|_| Box::new([0_u8; 16])))));
    assert!(!is_flat(&mut || files.push(std::fs::File::open("/dev/null").unwrap())));
}
