//! `setup`, `doctor`, `serve`, `profiles`, `completions`, `man-pages` and `version`.

use std::io::Write;
use std::sync::Arc;

use clap::CommandFactory;
use console::style;
use microagent::frontend::{Profiles, success};
use microagent::{Finding, Host, Profile, Result, Setup, VERSION, Verdict};
use serde_json::json;

use crate::args::Globals;
use crate::progress::Bars;
use crate::render::{Format, check_stdout_write, table};

pub fn setup(host: &Host, setup: &Setup, format: Format) -> Result<u8> {
    let report = host.setup(setup)?;
    format.print(&success(&report), || {
        let images: Vec<_> = report.images.iter().map(|image| image.image_ref.as_str()).collect();
        let (backend, source) = (report.backend, &report.kernel.source);
        format!("Ready: a guest booted on {backend}.\nKernel: {source}\nImages: {}", images.join(", "))
    })?;
    Ok(0)
}

pub fn doctor(host: &Host, format: Format) -> Result<u8> {
    let diagnosis = host.doctor();
    let line = |finding: &Finding| {
        let verdict = match finding.verdict {
            Verdict::Ok => style("ok      ").green(),
            Verdict::Degraded => style("degraded").yellow(),
            _ => style("failed  ").red(),
        };
        let remedy =
            finding.remediation.as_ref().map_or(String::new(), |remedy| format!("\n{:23}{remedy}", ""));
        format!("{verdict}  {:11}  {}{remedy}", finding.check, finding.message)
    };
    let hint = "To see each step of a command that fails, add --debug.";
    format.print(&diagnosis, || {
        format!("{}\n\n{hint}", diagnosis.findings.iter().map(line).collect::<Vec<_>>().join("\n"))
    })?;
    Ok(if diagnosis.ok { 0 } else { crate::FAILED })
}

pub fn serve(globals: &Globals, protocol: server::Protocol, format: Format) -> Result<u8> {
    let announce =
        |server: &server::Listening| format.print_next(&success(server), || server.to_string()).map(drop);
    server::serve(globals.host()?, protocol, Arc::new(Bars::new(globals.is_for_programs())), announce)?;
    Ok(0)
}

pub fn profiles(format: Format) -> Result<u8> {
    let row = |profile: &Profile| {
        let size = profile.resources();
        let mark = if *profile == Profile::default() { " (default)" } else { "" };
        [
            format!("{profile}{mark}"),
            size.memory_mib.to_string(),
            size.cpus.to_string(),
            size.disk_mib.to_string(),
        ]
    };
    let headings = ["PROFILE", "MEMORY MIB", "VCPUS", "DISK MIB"];
    format.print(&Profiles::all(), || table(headings, Profile::all().iter().map(row)))?;
    Ok(0)
}

pub fn completions(shell: clap_complete::Shell) -> Result<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut crate::args::Cli::command(), "microagent", &mut script);
    check_stdout_write(std::io::stdout().write_all(&script)).map(|_| 0)
}

pub fn man_pages(folder: &std::path::Path) -> Result<u8> {
    let failed = |error| microagent::Error::io(format_args!("cannot write to {}", folder.display()), &error);
    std::fs::create_dir_all(folder).map_err(failed)?;
    clap_mangen::generate_to(crate::args::Cli::command(), folder).map_err(failed)?;
    Ok(0)
}

pub fn version(format: Format) -> Result<u8> {
    let document = json!({ "version": VERSION, "os": std::env::consts::OS, "arch": std::env::consts::ARCH });
    format.print(&document, || format!("microagent {VERSION}"))?;
    Ok(0)
}
