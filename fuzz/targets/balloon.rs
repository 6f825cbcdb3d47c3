//! The balloon releases the whole pages of a report, and not a byte besides.

#![no_main]

use devices::balloon::Balloon;
use devices::mock::MockDriver;
use microagent_fuzz::driver::{Declined, Mischief, Scatter, UNTOUCHED};

const REPORTING_QUEUE: usize = 2;

fn check(driver: &mut MockDriver, scatter: &Scatter, len: usize) {
    let page = rustix::param::page_size();
    for (address, bytes) in scatter.send(driver, REPORTING_QUEUE, b"ignored", len) {
        let before = (address.wrapping_neg() as usize % page).min(bytes.len());
        let mut expected = vec![UNTOUCHED; bytes.len()];
        expected[before..].chunks_exact_mut(page).for_each(|whole| whole.fill(0));
        assert!(bytes == expected);
    }
}

libfuzzer_sys::fuzz_target!(|input: (Declined, Vec<(Scatter, u16)>, Mischief)| {
    let (declined, reports, mischief) = input;
    let mut driver = MockDriver::unstarted(Balloon::default());
    declined.start(&mut driver);
    reports.iter().take(8).for_each(|(scatter, len)| check(&mut driver, scatter, usize::from(*len)));
    mischief.play(&mut driver, 3);
    check(&mut driver, &Scatter::default(), 8192);
});
