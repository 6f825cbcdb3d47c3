//! Counts what the instruction model does not price, for whole commands.

use std::thread::sleep;

use anyhow::{Context, Result};
use base::os::counters::Counters;

use crate::cases::{ECHO, SETTLING_TIME, WARM_UPS, check};
use crate::inputs::BUSYBOX;
use crate::tools::Tools;

pub const NAME: &str = "counts";

pub fn report(tools: &Tools) -> Result<()> {
    let run = || check(tools.ours(&format!("run local/{BUSYBOX}")).args(ECHO));
    let ask = |line: &str| tools.ask(line);
    (0..WARM_UPS).try_for_each(|_| run())?;
    ask(&format!("create parent --image local/{BUSYBOX}"))?;
    let bundle = tools.bundle(BUSYBOX, ECHO, false)?;

    let mut counters =
        Counters::open(true).context("counting needs root, and tracefs on /sys/kernel/tracing")?;
    println!(
        "\n{:12}{}",
        "",
        String::from_iter(counters.take()?.iter().map(|(name, _)| format!("{name:>14}")))
    );
    let mut count = |title: &str, work: &dyn Fn() -> Result<()>| {
        sleep(SETTLING_TIME);
        counters.take()?;
        work()?;
        println!(
            "{title:12}{}",
            String::from_iter(counters.take()?.iter().map(|(_, count)| format!("{count:>14}")))
        );
        Ok(())
    };

    let exec = || check(tools.ours("exec parent --").args(ECHO));
    let counted = count("crun run", &|| check(&mut tools.crun(&bundle)))
        .and_then(|()| count("run", &run))
        .and_then(|()| count("start", &|| ask("start parent")))
        .and_then(|()| exec())
        .and_then(|()| count("exec", &exec))
        .and_then(|()| count("fork", &|| ask("fork parent child")));
    counted.and(ask("delete --force parent child"))
}
