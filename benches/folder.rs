//! Times copying a large folder in, beside `cp -a`, and then `diff` after one edit. These are this machine's times.

use std::time::Instant;

use microagent_tests::Sandbox;

const FILES: usize = 50_000;
const LEN: usize = 10_000;

fn main() {
    let sandbox = Sandbox::ready();
    for number in 0..FILES {
        sandbox.write(&format!("p/{}/{number}", number / 100), format!("{number:9}\n").repeat(LEN / 10));
    }
    let seconds = |script: &str| {
        sandbox.on_host("sync");
        let started = Instant::now();
        sandbox.on_host(script);
        started.elapsed().as_secs_f64()
    };
    let microagent = microagent_tests::program();
    let create = format!("{microagent:?} create w --image local/busybox -v p:/p");
    let round = |_| {
        let copies = ["cp -a p one", "cp -a p two; sync -f two", &create].map(seconds);
        sandbox.on_host(&format!("rm -r one two; {microagent:?} delete w"));
        copies
    };
    let rounds = Vec::from_iter((0..5).map(round));
    let [plain, durable, ours] = [0, 1, 2].map(|column| {
        let mut times = Vec::from_iter(rounds.iter().map(|round| round[column]));
        times.sort_by(f64::total_cmp);
        times[2]
    });
    println!("{FILES} files, {} MB: create -v, which is durable, takes {ours:.2} s", FILES * LEN / 1_000_000);
    println!(
        "cp -a takes {plain:.2} s, ratio {:.2}; with a sync, {durable:.2} s, ratio {:.2}",
        ours / plain,
        ours / durable
    );

    sandbox.on_host(&format!("{create}; {microagent:?} start w"));
    sandbox.ask("w", "echo edit >> /p/0/0");
    let kib = || {
        sandbox
            .ask("w", "cat /sys/block/vd*/stat | awk '{ sum += $3 / 2 } END { print int(sum) }'")
            .parse::<u64>()
            .unwrap()
    };
    for time in ["first", "second"] {
        let (before, elapsed) = (kib(), seconds(&format!("{microagent:?} diff w | grep 0/0")));
        println!(
            "The {time} diff after one edit takes {elapsed:.2} s on {}, and the guest reads {} KiB",
            Sandbox::backend(),
            kib() - before
        );
    }
}
