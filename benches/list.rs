//! Times `microagent list` as the number of workspaces grows tenfold, in real time.

use std::time::Instant;

use microagent_tests::Sandbox;

fn main() {
    let (sandbox, mut made) = (Sandbox::ready(), 0);
    println!("workspaces  list (ms)  each (µs)");
    for count in [10, 100, 1000] {
        (std::mem::replace(&mut made, count)..count)
            .for_each(|number| _ = sandbox.create(&format!("w{number}"), "--size-mib 16 -l all"));
        let time = |_| {
            let started = Instant::now();
            let listed = sandbox.command(&["list"]).output().unwrap();
            let elapsed = started.elapsed();
            assert_eq!(String::from_utf8_lossy(&listed.stdout).matches("prepared").count(), count);
            elapsed
        };
        let mut times = Vec::from_iter((0..9).map(time));
        times.sort();
        let ms = times[4].as_secs_f64() * 1e3;
        println!("{count:10}{ms:11.1}{:11.0}", ms * 1e3 / count as f64);
    }
    sandbox.cli("delete --filter label=all").json(0);
}
