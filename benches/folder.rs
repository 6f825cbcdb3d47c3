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
    let run = format!("{microagent:?} run --rm -v p:/p local/busybox true");
    // The copies stay till the end, since removing them can keep a disk busy for minutes.
    let round = |round| {
        sandbox.cli("delete w").json(0);
        let [plain, durable] = [format!("cp -a p one{round}"), format!("cp -a p two{round}; sync -f .")];
        [&plain, &run, &durable, &create].map(|script| seconds(script))
    };
    let rounds = Vec::from_iter((0..3).map(round));
    let [plain, run, durable, created] = [0, 1, 2, 3].map(|column| {
        let mut times = Vec::from_iter(rounds.iter().map(|round| round[column]));
        times.sort_by(f64::total_cmp);
        times[1]
    });
    println!("{FILES} files, {} MB, on {}", FILES * LEN / 1_000_000, Sandbox::backend());
    println!("A whole run --rm: {run:.2} s; cp -a: {plain:.2} s; ratio {:.2}", run / plain);
    println!(
        "create, which syncs: {created:.2} s; cp -a and sync: {durable:.2} s; ratio {:.2}",
        created / durable
    );

    sandbox.cli("start w").json(0);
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
