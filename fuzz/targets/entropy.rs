//! The entropy device fills the first 4 KiB of a reply, and nothing else.

#![no_main]

use devices::entropy::Entropy;
use devices::mock::MockDriver;
use microagent_fuzz::driver::{Declined, Mischief, Scatter, UNTOUCHED};

fn check(driver: &mut MockDriver, scatter: &Scatter, len: usize) {
    let reply = scatter.request(driver, 0, b"ignored", len);
    let (random, rest) = reply.split_at(len.min(4096));
    assert!(!random.as_chunks().0.contains(&[UNTOUCHED; 16]), "a part of the reply was skipped");
    assert!(rest == vec![UNTOUCHED; rest.len()]);
}

libfuzzer_sys::fuzz_target!(|input: (Declined, Vec<(Scatter, u16)>, Mischief)| {
    let (declined, requests, mischief) = input;
    let mut driver = MockDriver::unstarted(Entropy::default());
    declined.start(&mut driver);
    requests.iter().take(8).for_each(|(scatter, len)| check(&mut driver, scatter, usize::from(*len)));
    mischief.play(&mut driver, 1);
    check(&mut driver, &Scatter::default(), 64);
});
